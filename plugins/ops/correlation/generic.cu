#include "core/for_each.cuh"
#include "ops/correlation/generic.cuh"

namespace trtgraft::correlation {
namespace {

template <typename A>
struct Forward {
  Geometry g;

  // The padding is multiplied like any other value, so an infinity beside it gives NaN.
  GRAFT_HD A dot(int64_t n, int64_t y, int64_t x, int64_t dy, int64_t dx) const {
    const bool in_a = is_inside(g.a, y, x), in_b = is_inside(g.b, y + dy, x + dx);
    if (!in_a && !in_b) return 0;
    const int64_t a = in_a ? g.a.offset(n, 0, y, x) : 0;
    const int64_t b = in_b ? g.b.offset(n, 0, y + dy, x + dx) : 0;
    A sum = 0;
    for (int64_t c = 0; c < g.channels(); ++c) {
      sum += (in_a ? load<A>(g.a, a + c * g.a.stride[1]) : 0) *
             (in_b ? load<A>(g.b, b + c * g.b.stride[1]) : 0);
    }
    return sum;
  }

  GRAFT_HD void operator()(int64_t number) const {
    const Index at = locate(g.costs, number);
    const int64_t dy = (at.c / g.span() - g.radius()) * g.stride2;
    const int64_t dx = (at.c % g.span() - g.radius()) * g.stride2;
    const int64_t top = at.y * g.stride1 + g.origin(), left = at.x * g.stride1 + g.origin();
    A sum = 0;
    for (int64_t y = top; y < top + g.kernel_size; ++y) {
      for (int64_t x = left; x < left + g.kernel_size; ++x) sum += dot(at.n, y, x, dy, dx);
    }
    store(g.costs, g.costs.offset(at.n, at.c, at.y, at.x), g.activation(sum / g.divisor<A>()));
  }
};

}  // namespace

Status forward_generic(const Call& call, const Geometry& g) {
  return with_accumulator(g.a.type, [&](auto zero) {
    const int64_t cost = 2 * (g.channels() + 1) * g.kernel_size;
    return for_each(call, g.costs.size(), cost, Forward<decltype(zero)>{g});
  });
}

}  // namespace trtgraft::correlation
