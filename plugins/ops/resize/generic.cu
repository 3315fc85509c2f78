#include "ops/resize/generic.cuh"

namespace trtgraft::resize {
namespace {

// One output position, on the axes that change.
template <typename A>
class Sampler {
 public:
  GRAFT_HD Sampler(const Geometry& geometry, const Tensor& x, const int64_t* index)
      : extrapolation_(static_cast<A>(geometry.filter.extrapolation)) {
    for (int number = 0; number < geometry.rank; ++number) {
      if (!geometry.changes(number)) {
        origin_ += index[number] * x.stride[number];
        continue;
      }
      Axis resolved;
      if (!geometry.is_fixed()) resolved = geometry.resolved(number);
      const Axis& axis = geometry.is_fixed() ? geometry.axis[number] : resolved;
      sum_.span[sum_.levels] = Window<A>(axis, geometry.filter, index[number]);
      extrapolated_ |= sum_.span[sum_.levels].extrapolated();
      sum_.stride[sum_.levels++] = x.stride[number];
    }
  }

  GRAFT_HD void operator()(const Tensor& x, int64_t offset, int64_t lane_stride, int lanes,
                           A (&value)[kLanes]) const {
    if (!extrapolated_) return sum_(x, origin_ + offset, lane_stride, lanes, value);
    for (A& lane : value) lane = extrapolation_;
  }

 private:
  SeparableSum<A, Window<A>> sum_;
  int64_t origin_ = 0;
  A extrapolation_;
  bool extrapolated_ = false;
};

template <typename A>
struct ResizeItem {
  Part part;
  Items items;

  GRAFT_HD void operator()(int64_t item) const {
    int64_t index[kMaxRank];
    const int lanes = items.locate(item, index), axis = items.lane_axis;
    A value[kLanes];
    Sampler<A>(part.geometry, part.x, index)(part.x, 0, part.x.stride[axis], lanes, value);
    for (int lane = 0; lane < lanes; ++lane, ++index[axis]) {
      if (part.addend.present()) value[lane] += load<A>(part.addend, part.addend.offset(index));
      store(part.y, part.y.offset(index), value[lane]);
    }
  }
};

template <typename A>
struct LabelPixel {
  Labelling job;

  GRAFT_HD void operator()(int64_t pixel) const {
    const Tensor& x = job.x;
    int64_t at[kMaxRank];
    job.labels.unravel(pixel, at);
    const int64_t index[kMaxRank] = {at[0], 0, at[1], at[2]};
    const Sampler<A> sampler(job.geometry, x, index);
    A best = 0;
    int64_t label = -1;
    for (int64_t first = 0; first < x.shape[1]; first += kLanes) {
      const int lanes = static_cast<int>(std::min<int64_t>(x.shape[1] - first, +kLanes));
      A value[kLanes];
      sampler(x, first * x.stride[1], x.stride[1], lanes, value);
      for (int lane = 0; lane < lanes; ++lane) {
        const A score = as_stored(value[lane]);
        if (label >= 0 && !beats(score, best, job.select_last)) continue;
        best = score;
        label = first + lane;
      }
    }
    job.labels.template as<int32_t>()[job.labels.offset(at)] = static_cast<int32_t>(label);
  }

  // Scores tie when a separate Resize would have stored the same value.
  GRAFT_HD A as_stored(A value) const {
    const auto single = static_cast<float>(value);
    if (job.x.type == DType::kFloat16) return __half2float(__float2half_rn(single));
    if (job.x.type == DType::kBFloat16) return __bfloat162float(__float2bfloat16_rn(single));
    return value;
  }
};

}  // namespace

Status run_generic(const Call& call, const Part& part) {
  const Items items(call, part.geometry, part.y);
  return with_accumulator(part.x.type, [&](auto zero) {
    return for_each(call, items.grid.size(), 4 * kLanes, ResizeItem<decltype(zero)>{part, items});
  });
}

Status run_generic(const Call& call, const Labelling& job) {
  return with_accumulator(job.x.type, [&](auto zero) {
    return for_each(call, job.labels.size(), 4 * job.x.shape[1], LabelPixel<decltype(zero)>{job});
  });
}

}  // namespace trtgraft::resize
