#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/pack.cuh"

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

// The same for a value that addresses are made from.
__device__ __forceinline__ int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Hides how a pointer to global memory was made, so that indexing it takes one instruction.
template <typename T>
__device__ __forceinline__ T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Sixteen bits, or zero when `exists` is, without a branch around the address's arithmetic.
__device__ __forceinline__ uint16_t load_if(const uint16_t* from, uint32_t exists) {
  uint16_t value = 0;
  asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.L2::128B.u16 %0, [%1]; }"
      : "+h"(value)
      : "l"(from), "r"(exists));
  return value;
}

// Copies to shared memory, or writes zeros there, and then `from` may point anywhere. Before Ampere
// the copy is done on return.
template <int Bytes>
__device__ __forceinline__ void copy_async(void* to, const void* from, uint32_t exists) {
#if __CUDA_ARCH__ >= 800
#define GRAFT_COPY(cache)                                                                \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %3, 0; cp.async." cache                   \
               ".shared.global.L2::128B [%0], [%1], %2, p; }" ::"r"(shared_address(to)), \
               "l"(from), "n"(Bytes), "r"(exists))
  if constexpr (Bytes == 16) {
    GRAFT_COPY("cg");
  } else {
    GRAFT_COPY("ca");
  }
#undef GRAFT_COPY
#else
  *static_cast<Word<Bytes>*>(to) = exists ? *static_cast<const Word<Bytes>*>(from) : Word<Bytes>{};
#endif
}

// The same for the first `bytes` of 16, with zeros after them.
__device__ __forceinline__ void copy_part_async(void* to, const void* from, int bytes) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(from), "r"(bytes));
#else
  copy_async<16>(to, from, bytes == 16);
#pragma unroll 1
  for (int i = 0; i < bytes % 16; ++i)
    static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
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
