#pragma once

#include <cmath>

#include "core/attributes.h"
#include "core/tensor.h"

namespace trtgraft {

// An activation fused into an operator's last step. NaN passes through.
struct Activation {
  enum class Kind { kNone, kRelu, kLeakyRelu };

  Kind kind = Kind::kNone;
  float alpha = 0;

  Activation() = default;
  explicit Activation(AttributeReader& attributes)
      : kind(attributes.choice<Kind>("activation", {"none", "relu", "leaky_relu"})),
        alpha(static_cast<float>(attributes.real("alpha", 0.01))) {}

  template <typename A>
  GRAFT_HD A operator()(A value) const {
    if (kind == Kind::kNone || !(value < 0)) return value;
    return kind == Kind::kRelu ? A(0) : value * alpha;
  }
};

template <typename A>
GRAFT_HD A times_sigmoid(A value, A of) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(A) == sizeof(float)) {
    // __expf() spends three more instructions on results that the sum would drop.
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(of * float(-M_LOG2E)));
    return __fdividef(value, 1 + power);
  }
#endif
  return value / (1 + std::exp(-of));
}

}  // namespace trtgraft
