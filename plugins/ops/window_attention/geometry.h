#pragma once

#include "core/integer.h"
#include "core/operator.h"

namespace trtgraft::window_attention {

// Swin's attention. The map is padded at the bottom and the right to whole windows, rolled up and
// left by the shift, and cut into windows, whose tokens attend to one another.
struct Geometry {
  // [N, H, W, 3C]: each token's query, key and value, and in each the heads one after another.
  Tensor qkv;
  // [1 or 4, heads, tokens, tokens], added to the scaled scores.
  Tensor bias;
  // [3C]: the query, key and value of a padding token.
  Tensor fill;
  // [N, H, W, C]
  Tensor y;
  int window[2] = {1, 1};
  int shift[2] = {0, 0};
  float scale = 1;

  GRAFT_HD int tokens() const { return window[0] * window[1]; }
  GRAFT_HD int64_t heads() const { return bias.shape[1]; }
  GRAFT_HD int64_t channels() const { return y.shape[3]; }
  GRAFT_HD int64_t windows(int axis) const { return divide_up(y.shape[1 + axis], window[axis]); }

  // Where a coordinate of the rolled map lies in the padded one.
  GRAFT_HD int64_t unrolled(int axis, int64_t coordinate) const {
    return (coordinate + shift[axis]) % (windows(axis) * window[axis]);
  }
  GRAFT_HD int64_t rolled(int axis, int64_t coordinate) const {
    const int64_t padded = windows(axis) * window[axis];
    return (coordinate + padded - shift[axis]) % padded;
  }
  // The last row and the last column of windows hold what wrapped round, so they have masks.
  GRAFT_HD int table(bool last_row, bool last_column) const {
    return bias.shape[0] == 1 ? 0 : 2 * last_row + last_column;
  }
};

Status launch_generic(const Call& call, const Geometry& geometry);
Status launch_tuned(const Call& call, const Geometry& geometry, Launched& launched);

}  // namespace trtgraft::window_attention
