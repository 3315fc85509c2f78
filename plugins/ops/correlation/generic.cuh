#pragma once

#include "core/element.cuh"
#include "ops/correlation/geometry.h"

namespace trtgraft::correlation {

struct Index {
  int64_t n, c, y, x;
};

// Numbers the elements in memory order, so that neighbouring threads store side by side.
GRAFT_HD Index locate(const Tensor& tensor, int64_t number) {
  const auto take = [&](int axis) {
    const int64_t index = number % tensor.shape[axis];
    number /= tensor.shape[axis];
    return index;
  };
  Index at{};
  const bool channels_first = tensor.stride[1] != 1;
  if (!channels_first) at.c = take(1);
  at.x = take(3);
  at.y = take(2);
  if (channels_first) at.c = take(1);
  at.n = number;
  return at;
}

GRAFT_HD bool is_inside(const Tensor& image, int64_t y, int64_t x) {
  return y >= 0 && y < image.shape[2] && x >= 0 && x < image.shape[3];
}

// The gradient of one element of `a`, or of `b`. It gathers from every window that covers it.
template <typename A>
GRAFT_HD A gather_gradient(const Geometry& g, bool of_b, const Index& at) {
  const Tensor& other = of_b ? g.a : g.b;
  const int span = g.span(), radius = g.radius();
  const auto steps = [&](int64_t length) { return g.stride1 == 1 ? length : length / g.stride1; };
  // The outputs whose windows cover a position of `a` are [first(...), last(...)].
  const auto first = [&](int64_t position) {
    const int64_t low = position - g.origin() - g.kernel_size + 1;
    return low <= 0 ? 0 : steps(low + g.stride1 - 1);
  };
  const auto last = [&](int64_t position, int64_t count) {
    const int64_t high = position < g.origin() ? -1 : steps(position - g.origin());
    return high < count ? high : count - 1;
  };
  A sum = 0;
  for (int p = 0; p < span; ++p) {
    const int64_t y = at.y + int64_t{of_b ? radius - p : p - radius} * g.stride2;
    const int64_t top = first(of_b ? y : at.y), bottom = last(of_b ? y : at.y, g.costs.shape[2]);
    for (int q = 0; q < span && top <= bottom; ++q) {
      const int64_t x = at.x + int64_t{of_b ? radius - q : q - radius} * g.stride2;
      const int64_t left = first(of_b ? x : at.x), right = last(of_b ? x : at.x, g.costs.shape[3]);
      const A value = is_inside(other, y, x) ? load<A>(other, other.offset(at.n, at.c, y, x)) : 0;
      for (int64_t i = top; i <= bottom; ++i) {
        for (int64_t j = left; j <= right; ++j) {
          sum += value * load<A>(g.costs, g.costs.offset(at.n, int64_t{p} * span + q, i, j));
        }
      }
    }
  }
  return sum / g.divisor<A>();
}

}  // namespace trtgraft::correlation
