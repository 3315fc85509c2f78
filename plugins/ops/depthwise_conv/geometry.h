#pragma once

#include <cmath>

#include "core/activation.h"
#include "core/operator.h"

// v = each channel of x convolved with its own square kernel, plus its bias
//
// y = inner(v), or with a norm, inner(layer_norm(v) * scale + shift) over each pixel's channels,
// or with a gate, inner(the first half of v's channels) * the second half.

namespace trtgraft::depthwise_conv {

enum class Inner { kNone, kRelu, kRelu6, kSilu, kHardSwish, kGelu, kGeluTanh };

struct Geometry {
  // [N, C, H, W]
  Tensor x, y;
  // In float32: [K, K, C], [C], and the scale and the shift as [2, C]. The norm may be absent.
  Tensor weight, bias, norm;
  // Of each channel of y. It may be absent.
  Tensor mean;
  int stride = 1, pad_top = 0, pad_left = 0;
  bool gate = false;
  double epsilon = 0;
  Inner inner = Inner::kNone;

  // NaN passes through.
  template <typename A, int N>
  GRAFT_HD void activate(A (&values)[N]) const {
    const auto map = [&](auto&& function) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = function(values[i]);
    };
    const auto clamp = [](A v, A most) { return v < 0 ? 0 : v > most ? most : v; };
    switch (inner) {
      case Inner::kNone:
        return;
      case Inner::kRelu:
      case Inner::kRelu6:
        return map([&](A v) { return clamp(v, inner == Inner::kRelu ? INFINITY : 6); });
      case Inner::kSilu:
        return map([](A v) { return times_sigmoid(v, v); });
      case Inner::kHardSwish:
        return map([&](A v) { return v * clamp(v * A(1.0 / 6) + A(0.5), 1); });
      case Inner::kGelu:
        return map([](A v) { return v * (A(0.5) + A(0.5) * std::erf(v * A(M_SQRT1_2))); });
      case Inner::kGeluTanh:
        // (1 + tanh(u)) / 2 = sigmoid(2 u)
        constexpr A kSlope = M_SQRT2 * M_2_SQRTPI, kCubic = kSlope * 0.044715;
        return map([](A v) { return times_sigmoid(v, v * (kSlope + kCubic * v * v)); });
    }
  }
};

Status launch_generic(const Call& call, const Geometry& geometry);
Status launch_tuned(const Call& call, const Geometry& geometry, Launched& launched);
size_t tuned_workspace_size(const Geometry& geometry);

}  // namespace trtgraft::depthwise_conv
