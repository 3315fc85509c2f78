#pragma once

#include "core/activation.h"
#include "core/operator.h"

namespace trtgraft::resize_taps {

inline constexpr int kMaxLevels = 7;
// The convolution is 3x3, with one pixel of zero padding.
inline constexpr int kSide = 3;

// Where the pixels of one output axis lie in a level.
template <typename A>
struct Axis {
  A step, start, last;

  GRAFT_HD Axis(int64_t in, int64_t out, bool align_corners) : last(static_cast<A>(in - 1)) {
    step = align_corners ? (out > 1 ? last / (out - 1) : 0) : static_cast<A>(in) / out;
    start = align_corners ? 0 : (step - 1) / 2;
  }

  GRAFT_HD A position(A pixel) const {
    const A unclamped = pixel * step + start;
    return unclamped < 0 ? 0 : unclamped > last ? last : unclamped;
  }
};

// A convolution of bilinearly enlarged maps, whose channels were mixed before the enlarging. A
// level holds the result of each of the nine taps, which is resized, shifted and added to the base.
struct Geometry {
  // [N, C, H, W]
  Tensor base, y;
  // [N, 9C, h, w]: the taps row by row, and the channels within each.
  Tensor levels[kMaxLevels];
  int level_count = 0;
  bool align_corners = false;
  Activation activation;
};

Status launch_generic(const Call& call, const Geometry& geometry);
Status launch_tuned(const Call& call, const Geometry& geometry, Launched& launched);

}  // namespace trtgraft::resize_taps
