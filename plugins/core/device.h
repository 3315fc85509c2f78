#pragma once

#include <cuda_runtime_api.h>

#include "core/status.h"

namespace trtgraft {

Status check_cuda(cudaError_t error);
inline Status check_launch() { return check_cuda(cudaGetLastError()); }

struct DeviceFacts {
  // Such as 90 for Hopper.
  int capability = 0;
  int multiprocessors = 0;
  // The most that a block may ask for.
  int shared_bytes = 0;
};

// Of the current device. All zero when there is none, and the launch that follows then says why.
DeviceFacts device_facts();

// A kernel needs this before it is launched with more than 48 KiB of dynamic shared memory.
template <typename Kernel>
Status allow_shared_memory(Kernel* kernel, size_t bytes) {
  if (bytes <= 48 * 1024) return {};
  // The limit belongs to the kernel, so launches of different sizes must not lower it for each
  // other.
  cudaFuncAttributes attributes;
  const void* function = reinterpret_cast<const void*>(kernel);
  GRAFT_TRY(check_cuda(cudaFuncGetAttributes(&attributes, function)));
  if (bytes <= static_cast<size_t>(attributes.maxDynamicSharedSizeBytes)) return {};
  const int most = device_facts().shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  return check_cuda(
      cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
}

}  // namespace trtgraft
