#include "ops/correlation/backward_half.cuh"

namespace trtgraft::correlation {
namespace {

struct Narrow {
  static constexpr int kRadius = kNarrowRadius, kDilation = 1, kShifts = 3;
  static constexpr int kRows = 6, kChannels = 64, kResidentBlocks = 2;
};

// A dilation of 2 takes every column of a planar row, to copy it in wide accesses.
template <int Dilation>
struct Wide {
  static constexpr int kRadius = kWideRadius, kDilation = Dilation, kShifts = 1;
  static constexpr int kRows = 4, kChannels = 64, kResidentBlocks = 3;
};

template <bool Planar>
Status dispatch(const Call& call, const Geometry& g, Launched& launched) {
  if (g.radius() <= kNarrowRadius) {
    return launch_backward<HalfBackward<Narrow, Planar>>(call, g, "half_narrow", launched);
  }
  if (Planar && g.stride2 == 2) {
    return launch_backward<HalfBackward<Wide<2>, true>>(call, g, "half_dilated", launched);
  }
  return launch_backward<HalfBackward<Wide<1>, Planar>>(call, g, "half_wide", launched);
}

}  // namespace

Status backward_half(const Call& call, const Geometry& g, Launched& launched) {
  return is_planar(g.b) ? dispatch<true>(call, g, launched) : dispatch<false>(call, g, launched);
}

}  // namespace trtgraft::correlation
