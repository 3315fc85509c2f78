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
  // What the blocks on a multiprocessor have between them, and what the driver takes for each.
  int multiprocessor_shared_bytes = 0, reserved_shared_bytes = 0;
};

// Of the current device. All zero when there is none, and the launch that follows then says why.
DeviceFacts device_facts();

// Lets a kernel use all the shared memory that the device gives a block, and reads its attributes.
// The limit belongs to the kernel, so launches of different sizes must not lower it for each other.
template <typename Kernel>
Status allow_all_shared_memory(Kernel* kernel, cudaFuncAttributes& attributes) {
  const void* function = reinterpret_cast<const void*>(kernel);
  GRAFT_TRY(check_cuda(cudaFuncGetAttributes(&attributes, function)));
  const int most = device_facts().shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  if (attributes.maxDynamicSharedSizeBytes >= most) return {};
  attributes.maxDynamicSharedSizeBytes = most;
  return check_cuda(
      cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
}

// The same, only if a block's `bytes`, static ones included, pass the 48 KiB that it has unasked.
template <typename Kernel>
Status allow_shared_memory(Kernel* kernel, size_t bytes) {
  cudaFuncAttributes attributes;
  return bytes <= 48 * 1024 ? Status() : allow_all_shared_memory(kernel, attributes);
}

}  // namespace trtgraft
