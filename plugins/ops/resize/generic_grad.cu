#include "ops/resize/generic.cuh"

namespace trtgraft::resize {
namespace {

// The outputs that read one input pixel, on one axis.
template <typename A>
struct ReaderSpan {
  const Axis* axis;
  const Filter* filter;
  int64_t input;
  Readers readers;

  GRAFT_HD int64_t taps() const { return readers.end - readers.begin; }
  GRAFT_HD int64_t pixel(int64_t tap) const { return readers.begin + tap; }
  GRAFT_HD A weight(int64_t tap) const {
    const Window<A> window(*axis, *filter, pixel(tap));
    return window.extrapolated() ? 0 : window.weight_of_pixel(input);
  }
};

template <typename A>
struct GradItem {
  Part part;
  Items items;

  GRAFT_HD void operator()(int64_t item) const {
    const Geometry& geometry = part.geometry;
    const Tensor &grad = part.y, &dx = part.x;
    int64_t index[kMaxRank];
    const int lanes = items.locate(item, index);

    SeparableSum<A, ReaderSpan<A>> sum;
    int64_t origin = 0;
    bool is_read = true;
    for (int number = 0; number < geometry.rank; ++number) {
      const Axis& axis = geometry.axis[number];
      if (axis.identity) {
        origin += index[number] * grad.stride[number];
        continue;
      }
      const Readers readers = readers_of(axis, geometry.filter, index[number]);
      is_read &= readers.begin < readers.end;
      sum.span[sum.levels] = {&axis, &geometry.filter, index[number], readers};
      sum.stride[sum.levels++] = grad.stride[number];
    }

    A value[kLanes] = {};
    if (is_read) sum(grad, origin, grad.stride[items.lane_axis], lanes, value);
    for (int lane = 0; lane < lanes; ++lane, ++index[items.lane_axis]) {
      store(dx, dx.offset(index), value[lane] + 0);
    }
  }
};

}  // namespace

Status run_generic_grad(const Call& call, const Part& part) {
  const Items items(call, part.geometry, part.x);
  const int64_t cost = 8 * kLanes * (1 + part.y.size() / part.x.size());
  return with_accumulator(part.x.type, [&](auto zero) {
    return for_each(call, items.grid.size(), cost, GradItem<decltype(zero)>{part, items});
  });
}

}  // namespace trtgraft::resize
