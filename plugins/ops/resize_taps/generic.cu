#include "core/element.cuh"
#include "core/for_each.cuh"
#include "ops/resize_taps/geometry.h"

namespace trtgraft::resize_taps {
namespace {

template <typename A>
struct SumTaps {
  Geometry g;

  GRAFT_HD A sample(const Tensor& level, int64_t n, int64_t c, int64_t y, int64_t x) const {
    int64_t low[2], high[2];
    A fraction[2];
    for (int axis = 0; axis < 2; ++axis) {
      const int64_t last = level.shape[2 + axis] - 1;
      const Axis<A> mapping(last + 1, g.y.shape[2 + axis], g.align_corners);
      const A position = mapping.position(static_cast<A>(axis == 0 ? y : x));
      // Past 2^24 pixels, rounding can carry a position beyond the last one.
      low[axis] = position < last ? static_cast<int64_t>(position) : last;
      fraction[axis] = position - low[axis];
      high[axis] = low[axis] < last && fraction[axis] > 0 ? low[axis] + 1 : low[axis];
    }
    const auto row = [&](int64_t index) {
      return (1 - fraction[1]) * load<A>(level, level.offset(n, c, index, low[1])) +
             fraction[1] * load<A>(level, level.offset(n, c, index, high[1]));
    };
    return (1 - fraction[0]) * row(low[0]) + fraction[0] * row(high[0]);
  }

  GRAFT_HD void operator()(int64_t number) const {
    int64_t index[kMaxRank];
    g.y.unravel(number, index);
    A sum = load<A>(g.base, g.base.offset(index));
    for (int tap = 0; tap < kSide * kSide; ++tap) {
      const int64_t y = index[2] + tap / kSide - 1, x = index[3] + tap % kSide - 1;
      if (y < 0 || y >= g.y.shape[2] || x < 0 || x >= g.y.shape[3]) continue;
      for (int i = 0; i < g.level_count; ++i) {
        sum += sample(g.levels[i], index[0], tap * g.y.shape[1] + index[1], y, x);
      }
    }
    store(g.y, g.y.offset(index), g.activation(sum));
  }
};

}  // namespace

Status launch_generic(const Call& call, const Geometry& g) {
  return with_accumulator(g.y.type, [&](auto zero) {
    const int cost = 4 * kSide * kSide * g.level_count;
    return for_each(call, g.y.size(), cost, SumTaps<decltype(zero)>{g});
  });
}

}  // namespace trtgraft::resize_taps
