#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace trtgraft::correlation {

template <typename T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<T*>(memory);
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// threadIdx.x, which the compiler cannot move. Otherwise it works out the addresses of every kind
// of copy before the main loop, and spills registers to keep them.
__device__ __forceinline__ unsigned pinned_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Copies the first `valid` of `Bytes` bytes to shared memory and zeroes the rest. With none valid,
// `from` may point anywhere. Before Ampere the copy is done on return.
template <int Bytes>
__device__ __forceinline__ void copy_async(void* to, const void* from, int valid) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(valid));
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                 "l"(from), "n"(Bytes), "r"(valid));
  }
#else
  using Bits =
      std::conditional_t<Bytes == 16, uint4, std::conditional_t<Bytes == 8, uint2, uint32_t> >;
  *static_cast<Bits*>(to) = valid == Bytes ? *static_cast<const Bits*>(from) : Bits{};
#pragma unroll 1
  for (int i = 0; i < valid % Bytes; ++i) {
    static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
  }
#endif
}

__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups of copies but the newest `Pending`.
template <int Pending>
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// Loads two 8x8 matrices of 16-bit elements. Each of lanes 0 to 15 points to one of their rows.
template <bool Transpose>
__device__ __forceinline__ void load_matrices(const void* row, uint32_t& first, uint32_t& second) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(first), "=r"(second)
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(first), "=r"(second)
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// The same for four, with a row from every lane.
template <bool Transpose>
__device__ __forceinline__ void load_matrices(const void* row, uint32_t (&m)[4]) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// sums (16x8) += left (16x16) * right (16x8). Lane l holds sums[i] for row l / 4 + i / 2 * 8 and
// column l % 4 * 2 + i % 2.
template <typename T>
__device__ __forceinline__ void multiply_add(float (&sums)[4], const uint32_t (&left)[4],
                                             const uint32_t (&right)[2]) {
#if __CUDA_ARCH__ >= 800
#define GRAFT_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if constexpr (std::is_same_v<T, __half>) {
    GRAFT_MMA("f16");
  } else {
    GRAFT_MMA("bf16");
  }
#undef GRAFT_MMA
#else
  // launch_tiles() declines bfloat16 for this code.
  if (!std::is_same_v<T, __half>) __trap();
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[2 * k]), "r"(left[2 * k + 1]), "r"(right[k]));
  }
#endif
}

}  // namespace trtgraft::correlation
