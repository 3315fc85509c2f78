#pragma once

#include <cstdint>

// A thread's place in a block that has one dimension.

namespace trtgraft {

inline constexpr int kWarp = 32;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarp; }

// The shuffle tells the compiler that all lanes agree, so what follows from it needs no registers.
// All lanes must call this together.
__device__ __forceinline__ uint32_t uniform_warp_index() {
  return __shfl_sync(~0u, threadIdx.x / kWarp, 0);
}

// Over each run of `lanes` lanes, a power of two. All lanes must call this together.
template <typename A>
__device__ __forceinline__ A warp_sum(A value, int lanes = kWarp) {
#pragma unroll
  for (int bit = kWarp / 2; bit > 0; bit /= 2) {
    if (bit < lanes) value += __shfl_xor_sync(~0u, value, bit);
  }
  return value;
}

}  // namespace trtgraft
