#pragma once

#include "ops/window_attention/tuned.cuh"

// How the tensor-core kernels share tokens and scores among the four threads of a quad.

namespace trtgraft::window_attention {

using Words = Pack<uint32_t, 4>;

// Queries to a warp, and keys to one step of the second product.
inline constexpr int kTile = 16;
// Keys whose scores a quad holds as 8 to a thread.
inline constexpr int kGroup = 32;
// Keys between two rescalings of the running softmax.
inline constexpr int kStep = 2 * kGroup;

// The slot whose key and value lie in a shared row: row 8j + 2 part + c of a group has the key
// 8 part + 2j + c.
__device__ __forceinline__ int slot_in(int row) {
  return (row & ~0b11110) | (row & 0b00110) << 2 | (row & 0b11000) >> 2;
}

inline constexpr float kLog2E = 1.44269504f;

// As exp2f(), without its care for results too small to matter.
__device__ __forceinline__ float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float exponential(float x) { return power_of_two(x * kLog2E); }

__device__ __forceinline__ float quad_sum(float value) {
  value += __shfl_xor_sync(~0u, value, 1);
  return value + __shfl_xor_sync(~0u, value, 2);
}

template <typename To, typename From>
__device__ __forceinline__ To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

template <typename T>
__device__ __forceinline__ Words load_words(const T* address) {
  return load_pack<4>(reinterpret_cast<const uint32_t*>(address));
}

// One of eight elements. Kept as words until here, they need no unpacking after a load.
template <typename T>
__device__ __forceinline__ float element(const Words& words, int index) {
  const uint32_t word = words.item[index / 2];
  if constexpr (std::is_same_v<T, __half>) {
    return index % 2 ? __high2float(same_bits<__half2>(word))
                     : __low2float(same_bits<__half2>(word));
  } else {
    return __uint_as_float(index % 2 ? word & 0xffff0000 : word << 16);
  }
}

// Entry 2r + c of scores[j] is for the key first + 8 part + key(j, c).
__device__ constexpr int key(int j, int entry) { return j / 4 * kGroup + j % 4 * 2 + entry % 2; }

template <typename T, int Slices>
__device__ __forceinline__ float inverse_length(const Blocks& blocks,
                                                const Words (&token)[Slices]) {
  float squares = 0;
#pragma unroll
  for (int c = 0; c < 8 * Slices; ++c) {
    const float value = element<T>(token[c / 8], c % 8);
    squares += value * value;
  }
  return blocks.inverse_length(quad_sum(squares));
}

template <typename T, int Slices>
__device__ __forceinline__ void normalise(const Blocks& blocks, Words (&token)[Slices]) {
  const float factor = inverse_length<T>(blocks, token);
#pragma unroll
  for (Words& words : token) {
    float unit[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) unit[c] = element<T>(words, c) * factor;
    words = same_bits<Words>(round_pack<T>(unit));
  }
}

}  // namespace trtgraft::window_attention
