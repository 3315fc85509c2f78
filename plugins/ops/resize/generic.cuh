#pragma once

#include "core/element.cuh"
#include "core/for_each.cuh"
#include "ops/resize/geometry.h"
#include "ops/resize/window.h"

namespace trtgraft::resize {

// On the CPU one item is a few neighbours along an unchanged axis, which share their weights. On a
// GPU it is one element: a stack of over 1 KiB would make the driver allocate memory at the launch.
inline constexpr int kCpuLanes = 8;
#ifdef __CUDA_ARCH__
constexpr int kLanes = 1;
#else
constexpr int kLanes = kCpuLanes;
#endif

struct Items {
  // The written tensor, with the lane axis counted in items.
  Tensor grid;
  int lane_axis = 0;
  int lanes = 1;
  int64_t lane_extent = 0;

  Items(const Call& call, const Geometry& geometry, const Tensor& written) : grid(written) {
    for (int number = 0; number < written.rank && call.device == Device::kCpu; ++number) {
      const int64_t usable = std::min<int64_t>(written.shape[number], kCpuLanes);
      if (geometry.changes(number) || usable < lanes) continue;
      lane_axis = number;
      lanes = static_cast<int>(usable);
    }
    lane_extent = written.shape[lane_axis];
    grid.shape[lane_axis] = divide_up(lane_extent, lanes);
  }

  // Gives the first element's index, and returns the number of elements.
  GRAFT_HD int locate(int64_t item, int64_t* index) const {
    grid.unravel(item, index);
    index[lane_axis] *= lanes;
    const int64_t left = lane_extent - index[lane_axis];
    return left < lanes ? static_cast<int>(left) : lanes;
  }
};

// A weighted sum over several axes, one axis at a time and the last one first. A Span has taps(),
// pixel(tap) and weight(tap).
template <typename A, typename Span>
struct SeparableSum {
  Span span[kMaxRank];
  int64_t stride[kMaxRank];
  int levels = 0;

  GRAFT_HD void operator()(const Tensor& tensor, int64_t origin, int64_t lane_stride, int lanes,
                           A (&value)[kLanes]) const {
    int64_t tap[kMaxRank];
    A sum[kMaxRank][kLanes];
    for (int level = 0; level < levels; ++level) restart(tap[level], sum[level]);
    for (int level = 0; level >= 0;) {
      int64_t offset = origin;
      for (int i = 0; i < levels; ++i) offset += span[i].pixel(tap[i]) * stride[i];
      for (int lane = 0; lane < lanes; ++lane) {
        value[lane] = load<A>(tensor, offset + lane * lane_stride);
      }
      for (level = levels - 1; level >= 0; --level) {
        const A weight = span[level].weight(tap[level]);
        // A pixel of no weight may hold NaN.
        for (int lane = 0; lane < lanes && weight != 0; ++lane) {
          sum[level][lane] = std::fma(weight, value[lane], sum[level][lane]);
        }
        if (++tap[level] < span[level].taps()) break;
        for (int lane = 0; lane < lanes; ++lane) value[lane] = sum[level][lane];
        restart(tap[level], sum[level]);
      }
    }
  }

 private:
  GRAFT_HD static void restart(int64_t& tap, A (&sum)[kLanes]) {
    tap = 0;
    // Unlike +0, adding to it keeps the sign of a zero.
    for (A& lane : sum) lane = A(-0.0);
  }
};

}  // namespace trtgraft::resize
