#pragma once

#include "core/element.cuh"
#include "core/means.h"

namespace trtgraft {

__device__ __forceinline__ void put_sum(const PartialSums& to, int64_t image, int part, int channel,
                                        float sum) {
  if (to.parts == 1) {
    store(to.mean, image * to.mean.stride[0] + channel * to.mean.stride[1], sum * to.share);
  } else {
    to.sums[(image * to.parts + part) * PartialSums::pitch(to.mean.shape[1]) + channel] = sum;
  }
}

}  // namespace trtgraft
