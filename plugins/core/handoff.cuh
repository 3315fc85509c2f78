#pragma once

#include <cstdint>

// Hands four floats from one block to others that run at the same time. Their place is first marked
// as empty, and a barrier of the grid must follow that. Each word then shows its own arrival.

namespace trtgraft {

class Handoff {
 public:
  __device__ void mark_empty() { words_ = {kEmpty, kEmpty, kEmpty, kEmpty}; }

  __device__ void give(float4 values) {
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(&words_),
                 "r"(word_of(values.x)), "r"(word_of(values.y)), "r"(word_of(values.z)),
                 "r"(word_of(values.w))
                 : "memory");
  }

  __device__ float4 wait() const {
    uint32_t x, y, z, w;
    do {
      asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                   : "l"(&words_)
                   : "memory");
    } while (x == kEmpty || y == kEmpty || z == kEmpty || w == kEmpty);
    return {__uint_as_float(x), __uint_as_float(y), __uint_as_float(z), __uint_as_float(w)};
  }

 private:
  // A NaN. One with these very bits is handed over as another NaN.
  static constexpr uint32_t kEmpty = ~0u;

  __device__ static uint32_t word_of(float value) {
    const uint32_t word = __float_as_uint(value);
    return word == kEmpty ? kEmpty >> 1 : word;
  }

  uint4 words_;
};

}  // namespace trtgraft
