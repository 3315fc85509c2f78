#include "core/for_each.cuh"
#include "ops/correlation/generic.cuh"

namespace trtgraft::correlation {
namespace {

template <typename A>
struct Backward {
  Geometry g;
  // Of each gradient. Numbers past it belong to `b`.
  int64_t count;

  GRAFT_HD void operator()(int64_t number) const {
    const bool of_b = number >= count;
    const Tensor& result = of_b ? g.grad_b : g.grad_a;
    const Index at = locate(result, of_b ? number - count : number);
    store(result, result.offset(at.n, at.c, at.y, at.x), gather_gradient<A>(g, of_b, at));
  }
};

}  // namespace

Status backward_generic(const Call& call, const Geometry& g) {
  return with_accumulator(g.a.type, [&](auto zero) {
    const int64_t count = g.a.size();
    return for_each(call, 2 * count, 2 * g.costs.shape[1], Backward<decltype(zero)>{g, count});
  });
}

}  // namespace trtgraft::correlation
