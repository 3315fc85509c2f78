#pragma once

#include "core/activation.h"
#include "core/operator.h"

// y = activation(scale * (a 3x3 convolution of the maps, joined by their channels) + addend)

namespace trtgraft::concat_conv {

inline constexpr int kMaxMaps = 7;
// With one pixel of zero padding.
inline constexpr int kSide = 3;

struct Geometry {
  // [N, C, H, W], each with its own C.
  Tensor maps[kMaxMaps];
  int map_count = 0;
  // [3, 3, M, all channels], and [M] in float32.
  Tensor weight, bias;
  // [N, M, H, W]. The addend may be absent.
  Tensor addend, y;
  float scale = 1;
  Activation activation;
};

Status launch_generic(const Call& call, const Geometry& geometry);
Status launch_tuned(const Call& call, const Geometry& geometry, Launched& launched);

}  // namespace trtgraft::concat_conv
