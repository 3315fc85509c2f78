#include "core/element.cuh"
#include "core/for_each.cuh"
#include "ops/pad/geometry.h"

namespace trtgraft::pad {
namespace {

template <typename A>
struct FoldElement {
  Geometry geometry;
  Tensor grad, dx;

  GRAFT_HD void operator()(int64_t number) const {
    int64_t index[kMaxRank];
    dx.unravel(number, index);
    Copies<int64_t> first[kMaxRank], copy[kMaxRank];
    bool more = true;
    for (int axis = 0; axis < dx.rank; ++axis) {
      copy[axis] = first[axis] = geometry.axis[axis].copies(geometry.mode, index[axis]);
      more &= !first[axis].done();
    }
    A sum = 0;
    while (more) {
      int64_t offset = 0;
      for (int axis = 0; axis < dx.rank; ++axis) offset += copy[axis].at * grad.stride[axis];
      sum += load<A>(grad, offset);
      more = false;
      for (int axis = dx.rank - 1; axis >= 0 && !more; --axis) {
        copy[axis].advance();
        more = !copy[axis].done();
        if (!more) copy[axis] = first[axis];
      }
    }
    store(dx, dx.offset(index), sum);
  }
};

}  // namespace

Status run_generic_grad(const Call& call, const Geometry& geometry) {
  const Tensor &grad = call.in[0], &dx = call.out[0];
  return with_accumulator(dx.type, [&](auto zero) {
    return for_each(call, dx.size(), 4, FoldElement<decltype(zero)>{geometry, grad, dx});
  });
}

}  // namespace trtgraft::pad
