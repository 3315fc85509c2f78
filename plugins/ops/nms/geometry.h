#pragma once

#include "core/operator.h"

namespace trtgraft::nms {

enum class BoxFormat {
  kCorners,     // x1, y1, x2, y2; an inverted box overlaps nothing
  kAnyCorners,  // the ends of either diagonal
  kCenter,      // cx, cy, w, h; the results are corners, and a negative size inverts them
  kRotated,     // cx, cy, w, h, radians
  kGaussian,    // the same, overlapping as Gaussians; a box falls to any better one, kept or not
};

GRAFT_HD bool is_rotated(BoxFormat format) { return format >= BoxFormat::kRotated; }

struct Settings {
  BoxFormat format;
  float score_threshold, iou_threshold;
  // Added to the width and height of upright boxes when overlaps are measured.
  float extent_offset;
  int max_detections;
  // 0 is no limit.
  int max_candidates, max_class_candidates;
  int background_class;
  bool class_agnostic, best_class;
};

// A candidate is a box and a class whose score exceeds the threshold. Candidates are visited from
// the best to the worst, and one is kept unless it overlaps one that was kept before.
struct Geometry : Settings {
  // [N, B, C], whatever the order in memory.
  Tensor scores;
  // [N / sharing, B, C, 4 or 5]. Boxes that the classes share have a stride of 0.
  Tensor boxes;
  Tensor count, kept_boxes, kept_scores, kept_classes, kept_indices;
  int images, box_count, classes;
  // So many images in a row have the same boxes.
  int sharing;

  // Of one image.
  GRAFT_HD int most_candidates() const { return box_count * (best_class ? classes > 0 : classes); }
  GRAFT_HD int most_kept() const {
    return most_candidates() < max_detections ? most_candidates() : max_detections;
  }
};

size_t workspace_size(const Geometry& geometry);
Status launch_generic(const Call& call, const Geometry& geometry);
Status launch_tuned(const Call& call, const Geometry& geometry, Launched& launched);

}  // namespace trtgraft::nms
