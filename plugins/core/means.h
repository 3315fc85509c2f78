#pragma once

#include "core/integer.h"
#include "core/operator.h"

// The mean of each channel of each image: from [N, C, ...] to [N, C, 1, ...]. All sums have a fixed
// order.

namespace trtgraft {

// Where a kernel leaves its sums, for each of the parts into which it cuts an image.
struct PartialSums {
  Tensor mean;
  // [N, parts, pitch()]. With one part, the means are written at once.
  float* sums;
  int parts;
  // Of its channel, that one pixel has.
  float share;

  GRAFT_HD static int64_t pitch(int64_t channels) { return round_up(channels, 4); }
  static size_t bytes(const Tensor& x, int64_t parts) {
    return x.shape[0] * parts * pitch(x.shape[1]) * sizeof(float);
  }
};

// Adds the parts up, if there are several.
Status finish_means(const Call& call, const PartialSums& partial);

Status average_generic(const Call& call, const Tensor& x, const Tensor& mean);
Status average_tuned(const Call& call, const Tensor& x, const Tensor& mean, Launched& launched);
size_t average_workspace_size(const Tensor& x);

}  // namespace trtgraft
