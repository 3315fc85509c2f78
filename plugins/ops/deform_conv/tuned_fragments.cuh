#pragma once

#include "ops/deform_conv/ptx.cuh"
#include "ops/deform_conv/tuned.h"

namespace trtgraft::deform {

// Tensor cores take 32 bytes of each row at a time.
inline constexpr int kSliceBytes = 32;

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
