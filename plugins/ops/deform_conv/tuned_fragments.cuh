#pragma once

#include "ops/deform_conv/ptx.cuh"
#include "ops/deform_conv/tuned.h"

namespace trtgraft::deform {

// Tensor cores take 32 bytes of each row at a time.
inline constexpr int kSliceBytes = 32;

// Where a byte of a row lies in a buffer. This is wgmma's 128-byte swizzle.
__device__ __forceinline__ int swizzled(int row, int byte) {
  return row * kStepBytes + (byte ^ (row & 7) << 4);
}

__device__ __forceinline__ char* aligned_for_swizzle(char* shared) {
  return shared + (0 - shared_address(shared)) % kBufferAlignment;
}

// Floats as the sums of two TF32 numbers.
template <int N>
struct SplitFloats {
  Pack<uint32_t, N> high, low;

  SplitFloats() = default;
  __device__ explicit SplitFloats(const uint32_t* bits) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      high.item[i] = (bits[i] + 0x1000) & 0xffffe000;
      low.item[i] = __float_as_uint(__uint_as_float(bits[i]) - __uint_as_float(high.item[i]));
    }
  }
};

// One slice of a warp's product: M fragments of 16 rows times N fragments of 8 columns.
template <typename T, Product P, int M, int N>
__device__ __forceinline__ void multiply_fragments(float (*sums)[N][4], const uint32_t (&a)[M * 4],
                                                   const uint32_t (&b)[N * 2]) {
  if constexpr (P == Product::kTensor) {
#pragma unroll
    for (int i = 0; i < M * N; ++i) mma<T>(sums[i % M][i / M], a + i % M * 4, b + i / M * 2);
  } else {
    const SplitFloats<M * 4> rows(a);
#pragma unroll
    for (int n = 0; n < N; n += 2) {
      const SplitFloats<4> columns(b + 2 * n);
      // Tensor cores round their sums toward zero, so a long sum must be kept outside them.
      float slices[2 * M][4] = {};
      const auto add = [&](const auto& row_halves, const auto& column_halves) {
#pragma unroll
        for (int i = 0; i < 2 * M; ++i) {
          mma<float>(slices[i], row_halves.item + i / 2 * 4, column_halves.item + i % 2 * 2);
        }
      };
      add(rows.low, columns.high);
      add(rows.high, columns.low);
      add(rows.high, columns.high);
#pragma unroll
      for (int i = 0; i < 8 * M; ++i) sums[i / 8][n + i / 4 % 2][i % 4] += slices[i / 4][i % 4];
    }
  }
}

#if GRAFT_HAS_WGMMA

// wgmma's descriptor of a buffer's rows. Adding one moves it by 16 bytes.
__device__ __forceinline__ uint64_t describe(const char* rows) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRows = uint64_t{8 * kStepBytes / 16} << 32;
  return kSwizzle128 | kEightRows | 1 << 16 | (shared_address(rows) & 0x3ffff) / 16;
}

// Two slices of a warpgroup's split product, from `byte` on. Those at byte 0 replace the sums. `a`
// is two fragments of floats. `b` is N rows of high halves, and their low ones follow `low_bytes`
// on.
template <int N>
__device__ __forceinline__ void multiply_split_slices(float* sums, const uint32_t (&a)[8],
                                                      const char* b, int low_bytes, int byte) {
  constexpr int kNext = kSliceBytes / 16;
  SplitFloats<8> rows(a);
#pragma unroll
  for (int i = 0; i < 8; ++i) pin(rows.high.item[i]), pin(rows.low.item[i]);
  const uint64_t high = describe(b) + byte / 16, low = high + low_bytes / 16;
  wgmma_begin();
  byte == 0 ? wgmma_from_registers<N, false>(sums, rows.low.item, high)
            : wgmma_from_registers<N, true>(sums, rows.low.item, high);
  wgmma_from_registers<N, true>(sums, rows.low.item + 4, high + kNext);
  wgmma_from_registers<N, true>(sums, rows.high.item, low);
  wgmma_from_registers<N, true>(sums, rows.high.item + 4, low + kNext);
  wgmma_from_registers<N, true>(sums, rows.high.item, high);
  wgmma_from_registers<N, true>(sums, rows.high.item + 4, high + kNext);
  wgmma_commit();
  wgmma_wait<0>();
}

#endif

// The row, and the byte in its slice, that a lane names to load one fragment of 16 rows (`a`) or
// two fragments of 8 columns (`b`).
struct FragmentLane {
  int row, byte;

  static __device__ FragmentLane a(int lane) { return {lane % 16, lane / 16 * 16}; }
  static __device__ FragmentLane b(int lane) {
    return {lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16};
  }
};

// Writes a 16x8 fragment of sums whose top left element is at `to`, in rows of `pitch` floats.
__device__ __forceinline__ void store_fragment(float* to, int pitch, int lane, const float* sums) {
  float* mine = to + lane / 4 * pitch + lane % 4 * 2;
  *reinterpret_cast<float2*>(mine) = {sums[0], sums[1]};
  *reinterpret_cast<float2*>(mine + 8 * pitch) = {sums[2], sums[3]};
}

}  // namespace trtgraft::deform
