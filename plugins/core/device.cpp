#include "core/device.h"

namespace trtgraft {

Status check_cuda(cudaError_t error) {
  if (error == cudaSuccess) return {};
  // Or the next launch would report this error as its own.
  cudaGetLastError();
  return Status(Status::Code::kCuda, "%s: %s", cudaGetErrorName(error), cudaGetErrorString(error));
}

DeviceFacts device_facts() {
  thread_local int cached_device = -1;
  thread_local DeviceFacts cached;
  int device = 0;
  if (!check_cuda(cudaGetDevice(&device)).ok()) return {};
  if (device != cached_device) {
    const auto get = [&](cudaDeviceAttr attribute) {
      int value = 0;
      cudaDeviceGetAttribute(&value, attribute, device);
      return value;
    };
    cached.capability =
        10 * get(cudaDevAttrComputeCapabilityMajor) + get(cudaDevAttrComputeCapabilityMinor);
    cached.multiprocessors = get(cudaDevAttrMultiProcessorCount);
    cached.shared_bytes = get(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    cached.multiprocessor_shared_bytes = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    cached.reserved_shared_bytes = get(cudaDevAttrReservedSharedMemoryPerBlock);
    cached_device = device;
  }
  return cached;
}

}  // namespace trtgraft
