#pragma once

#include "core/tensor.h"

namespace trtgraft {

// Never fused into an addition, so that the CPU and every kernel decide a tie alike.
GRAFT_HD float product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}
GRAFT_HD double product(double a, double b) { return a * b; }

}  // namespace trtgraft
