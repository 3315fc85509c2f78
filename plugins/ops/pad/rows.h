#pragma once

#include <optional>

#include "core/integer.h"
#include "ops/pad/geometry.h"

namespace trtgraft::pad {

inline constexpr int kOuterAxes = 3;

// A call as the tuned kernel sees it: a dense target of [outer axes, column, inner], counted in
// units of 1 to 16 bytes. A gradient's target is dx, and its source the padded tensor.
struct Rows {
  struct Dimension {
    Axis<int> axis;
    Divisor targets;
    int source_stride = 0;
    // The targets [plain_begin, plain_end) are each a copy of the source `shift` further on.
    int plain_begin = 0, plain_end = 1, shift = 0;
    // In a forward pad those before and after are lines too: slope * target + before, or + after.
    int slope = 0, before = -1, after = -1;

    // The source index, or -1 for the constant.
    GRAFT_HD int source(int target) const {
      const int border = slope * target + (target < plain_begin ? before : after);
      return target >= plain_begin && target < plain_end ? target + shift : border;
    }
  };

  Mode mode;
  int unit_bytes;
  // From the innermost to the outermost.
  Dimension outer[kOuterAxes], column;
  Divisor inner, row_units;
  int target_units, source_units;
};

// Nothing for tensors that the tuned kernel cannot index. The target's channel padding gets filled
// with anything.
std::optional<Rows> rows_of(const Geometry& geometry, const Tensor& source, const Tensor& target,
                            bool gradient);

}  // namespace trtgraft::pad
