#pragma once

#include <algorithm>

#include "core/device.h"
#include "core/integer.h"
#include "core/operator.h"
#include "core/threads.h"

namespace trtgraft {

inline constexpr int kForEachThreads = 128;

template <typename Body>
__global__ void __launch_bounds__(kForEachThreads)
    for_each_kernel(int64_t count, const __grid_constant__ Body body) {
  const int64_t step = int64_t{gridDim.x} * kForEachThreads;
  for (int64_t i = int64_t{blockIdx.x} * kForEachThreads + threadIdx.x; i < count; i += step) {
    body(i);
  }
}

// The generic path's loop: calls body(i) for each i in [0, count), in any order, on the call's
// device. `cost` is roughly the number of elements that one call reads.
template <typename Body>
Status for_each(const Call& call, int64_t count, int64_t cost, const Body& body) {
  if (count == 0) return {};
  if (call.device == Device::kCpu) {
    parallel_ranges(count, cost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(i);
    });
    return {};
  }
  const auto blocks = std::min<int64_t>(divide_up(count, kForEachThreads), 1 << 20);
  for_each_kernel<<<static_cast<unsigned>(blocks), kForEachThreads, 0, call.stream>>>(count, body);
  return check_launch();
}

}  // namespace trtgraft
