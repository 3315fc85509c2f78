#include "ops/correlation/forward_half.cuh"

namespace trtgraft::correlation {
namespace {

template <bool Planar>
struct Large {
  static constexpr int kRadius = kNarrowRadius, kDilation = 1, kShifts = 9;
  static constexpr int kRows = Planar ? 4 : 8, kColumns = Planar ? 32 : 8, kWarpRows = 2;
  static constexpr int kChannels = Planar ? 32 : 64, kStages = Planar ? 2 : 1;
  static constexpr int kResidentBlocks = Planar ? 2 : 4;
};

// For maps too small to fill the GPU: many little blocks that ask for all their channels at once.
struct Small {
  static constexpr int kRadius = kNarrowRadius, kDilation = 1, kShifts = 3;
  static constexpr int kRows = 2, kColumns = 16, kWarpRows = 1;
  static constexpr int kChannels = 64, kStages = 3, kResidentBlocks = 4;
};

struct Wide {
  static constexpr int kRadius = kWideRadius, kDilation = 1, kShifts = 3;
  static constexpr int kRows = 4, kColumns = 32, kWarpRows = 2;
  static constexpr int kChannels = 16, kStages = 2, kResidentBlocks = 2;
};

// Every other column of a planar row cannot be copied in wide accesses. Taking them all wastes
// products, which costs less.
struct Dilated {
  static constexpr int kRadius = kWideRadius, kDilation = 2, kShifts = 3;
  static constexpr int kRows = 4, kColumns = 32, kWarpRows = 2;
  static constexpr int kChannels = 16, kStages = 3, kResidentBlocks = 2;
};

template <bool Planar>
Status dispatch(const Call& call, const Geometry& g, Launched& launched) {
  if (g.radius() > kNarrowRadius) {
    if (Planar && g.stride2 == 2) {
      return launch_forward<HalfForward<Dilated, true>>(call, g, "half_dilated", launched);
    }
    return launch_forward<HalfForward<Wide, Planar>>(call, g, "half_wide", launched);
  }
  using LargeCore = HalfForward<Large<Planar>, Planar>;
  if (2 * forward_grid<LargeCore>(g).blocks > device_facts().multiprocessors) {
    const Status status = launch_forward<LargeCore>(call, g, "half_large", launched);
    if (!is_declined(status)) return status;
  }
  return launch_forward<HalfForward<Small, Planar>>(call, g, "half_small", launched);
}

}  // namespace

Status forward_half(const Call& call, const Geometry& g, Launched& launched) {
  return is_planar(g.b) ? dispatch<true>(call, g, launched) : dispatch<false>(call, g, launched);
}

}  // namespace trtgraft::correlation
