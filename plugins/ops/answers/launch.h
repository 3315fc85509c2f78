#pragma once

#include "core/operator.h"

namespace trtgraft::answers {

enum class Points {
  kCorners,    // [N, K, 4]: x1, y1, x2, y2, clipped to the frame
  kRotated,    // [N, K, 5]: cx, cy, w, h, radians
  kKeypoints,  // [N, P * 2 or 3, B], picked by the indices: x, y, clipped, and perhaps a score
};

Status launch_points(const Call& call, Points kind);
Status launch_masks(const Call& call, int width);
Status launch_map(const Call& call);
Status launch_labels(const Call& call);

}  // namespace trtgraft::answers
