#pragma once

#include "core/integer.h"
#include "core/operator.h"

namespace trtgraft::window_attention {

// Which map is rolled. Clamping leaves an axis that is no longer than the shift as it is.
enum class Roll { kPadded, kUnpadded, kUnpaddedClamped };

// The way between a coordinate of the map and its place among the windows, along one axis.
template <typename Index>
struct Axis {
  // The first `period` places are rolled by `steps`. Any others are padding.
  Index period, steps;

  GRAFT_HD Index unrolled(Index place) const {
    const Index moved = place + steps < period ? place + steps : place + steps - period;
    return place < period ? moved : place;
  }
  GRAFT_HD Index rolled(Index coordinate) const {
    return coordinate < steps ? coordinate + period - steps : coordinate - steps;
  }
};

// Swin's attention. The map is padded at the bottom and the right to whole windows, rolled up and
// left by the shift, and cut into windows, whose tokens attend to one another.
struct Geometry {
  // [N, H, W, 3C]: each token's query, key and value, and in each the heads one after another.
  Tensor qkv;
  // [1 or 4, heads, queries, keys or more], added to the scaled scores. [1, heads, 1, 1] is none.
  Tensor bias;
  // [3C]: the query, key and value of a padding token.
  Tensor fill;
  // [heads] in float32, or absent: a further factor on each head's scores.
  Tensor scales;
  // [2 window[0] - 1 + 2 window[1] - 1, depth], or absent: a vector for each distance from a key
  // down to a query, and then for each across. Their products with the query add to the score.
  Tensor relative;
  // [N, H / pool[0], W / pool[1], C]
  Tensor y;
  int window[2] = {1, 1};
  int shift[2] = {0, 0};
  // The keys reach this far beyond each side of the window.
  int overlap[2] = {0, 0};
  // A query is the maximum of those of so many tokens.
  int pool[2] = {1, 1};
  // A window's tokens are spread evenly over the padded map.
  bool grid = false;
  Roll roll = Roll::kPadded;
  float scale = 1;
  // Added to the score of two tokens in different regions.
  float mask = 0;
  // Queries and keys are divided by their lengths, or by `epsilon` if that is more.
  bool cosine = false;
  float epsilon = 0;

  GRAFT_HD int tokens() const { return window[0] * window[1]; }
  GRAFT_HD int queries(int axis) const { return window[axis] / pool[axis]; }
  GRAFT_HD int keys(int axis) const { return window[axis] + 2 * overlap[axis]; }
  GRAFT_HD bool has_bias() const { return bias.shape[3] > 1; }
  GRAFT_HD int64_t heads() const { return bias.shape[1]; }
  GRAFT_HD int64_t channels() const { return y.shape[3]; }
  GRAFT_HD int64_t windows(int axis) const { return divide_up(qkv.shape[1 + axis], window[axis]); }
  // The places from one window to the next, and from one of its tokens to the next.
  GRAFT_HD int64_t stride(int axis) const { return grid ? 1 : window[axis]; }
  GRAFT_HD int64_t dilation(int axis) const { return grid ? windows(axis) : 1; }
  // The first row of `relative` for an axis.
  GRAFT_HD int first_distance(int axis) const { return axis * (2 * window[0] - 1); }

  template <typename Index>
  GRAFT_HD Axis<Index> along(int axis) const {
    const int64_t period =
        roll == Roll::kPadded ? windows(axis) * window[axis] : qkv.shape[1 + axis];
    const bool still = roll == Roll::kUnpaddedClamped && shift[axis] >= period;
    return {static_cast<Index>(period), static_cast<Index>(still ? 0 : shift[axis] % period)};
  }

  // The last row and the last column of windows hold what wrapped round, so they have masks. An
  // edge is 2 in the last row, plus 1 in the last column.
  GRAFT_HD int table(int edge) const { return bias.shape[0] == 1 ? 0 : edge; }
  GRAFT_HD int region(int edge, int down, int across) const {
    return edge & (2 * (down >= window[0] - shift[0]) + (across >= window[1] - shift[1]));
  }

  GRAFT_HD float head_scale(int64_t head) const {
    return scales.present() ? scale * scales.as<const float>()[head * scales.stride[0]] : scale;
  }
};

Status launch_generic(const Call& call, const Geometry& geometry);
Status launch_tuned(const Call& call, const Geometry& geometry, Launched& launched);

}  // namespace trtgraft::window_attention
