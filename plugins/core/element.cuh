#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/status.h"
#include "core/tensor.h"

namespace trtgraft {

// The generic path reads the element type at run time, so it is compiled once per accumulator type
// and takes tensors of mixed types.
template <typename A>
GRAFT_HD A load(const Tensor& tensor, int64_t offset) {
  switch (tensor.type) {
    case DType::kFloat16:
      return __half2float(tensor.as<const __half>()[offset]);
    case DType::kBFloat16:
      return __bfloat162float(tensor.as<const __nv_bfloat16>()[offset]);
    case DType::kFloat64:
      return static_cast<A>(tensor.as<const double>()[offset]);
    default:
      return tensor.as<const float>()[offset];
  }
}

template <typename A>
GRAFT_HD void store(const Tensor& tensor, int64_t offset, A value) {
  switch (tensor.type) {
    case DType::kFloat16:
      tensor.as<__half>()[offset] = __float2half_rn(static_cast<float>(value));
      break;
    case DType::kBFloat16:
      tensor.as<__nv_bfloat16>()[offset] = __float2bfloat16_rn(static_cast<float>(value));
      break;
    case DType::kFloat64:
      tensor.as<double>()[offset] = value;
      break;
    default:
      tensor.as<float>()[offset] = static_cast<float>(value);
  }
}

// For float and double, on either device. The order of additions is not fixed.
template <typename A>
GRAFT_HD void atomic_add(A* address, A value) {
#ifdef __CUDA_ARCH__
  atomicAdd(address, value);
#else
  A seen, sum;
  __atomic_load(address, &seen, __ATOMIC_RELAXED);
  do {
    sum = seen + value;
  } while (
      !__atomic_compare_exchange(address, &seen, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
#endif
}

// Calls `body` with a zero of the type in which sums of `type` are kept.
template <typename Body>
Status with_accumulator(DType type, Body&& body) {
  return type == DType::kFloat64 ? body(0.0) : body(0.0f);
}

// Calls `body` with a value of the element type, for the three types that kernels are tuned for.
template <typename Body>
Status with_tuned_type(DType type, Body&& body) {
  switch (type) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat16:
      return body(__half{});
    case DType::kBFloat16:
      return body(__nv_bfloat16{});
    default:
      return Status::declined();
  }
}

}  // namespace trtgraft
