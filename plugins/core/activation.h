#pragma once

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

}  // namespace trtgraft
