#pragma once

#include "core/operator.h"

namespace trtgraft::roi_align {

inline constexpr int kMaxLevels = 8;

enum class Mode {
  kAverage,
  kMax,        // the largest sample
  kMaxCorner,  // ONNX's max: the largest of the four weighted pixels of any sample
};

struct Settings {
  Mode mode;
  // Samples along each side of a bin. With 0, about one to a pixel.
  int sampling_ratio;
  bool aligned, rotated, clockwise;
  // Whether a last column of the boxes names their levels, which their sizes decide otherwise.
  bool given_levels;
  // The least width and height, in a map's pixels. If it is negative, a box may be inverted.
  float min_size;
  double finest_scale, box_scale;
  double scales[kMaxLevels];
};

struct Geometry : Settings {
  // [N, C, H, W] each.
  Tensor levels[kMaxLevels];
  int level_count;
  // [R, 5 to 7] and [R, C, h, w]
  Tensor rois, y;
};

Status launch_generic(const Call& call, const Geometry& geometry);
size_t tuned_workspace_size(const Geometry& geometry);
Status launch_tuned(const Call& call, const Geometry& geometry, Launched& launched);

}  // namespace trtgraft::roi_align
