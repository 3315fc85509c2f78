#pragma once

#include "core/integer.h"
#include "ops/nms/boxes.cuh"

namespace trtgraft::nms {

// The tuned path first sorts each image's candidates into this many ranges of scores.
inline constexpr int kBuckets = 1024;

// Each array holds its items image by image.
struct Workspace {
  // kBuckets each: the candidates in a bucket, and those that have been put there so far.
  int *bucket_sizes, *bucket_fills;
  // One for each class if their candidates are limited: those visited so far.
  int* class_visits;
  // The arrays above start at zero.
  size_t zeroed_bytes;
  // One for each box with `best_class`.
  float* best_scores;
  int* best_labels;
  // most_candidates()
  Key* keys;
  // most_kept() boxes of any kind.
  RotatedBox* kept;
  // most_candidates() if the boxes are Gaussian: all that were visited so far.
  GaussianBox* visited;
  size_t bytes = 0;

  Workspace(const Geometry& g, void* memory) {
    const auto take = [&](auto*& array, size_t each) {
      using Pointer = std::remove_reference_t<decltype(array)>;
      array = reinterpret_cast<Pointer>(reinterpret_cast<uintptr_t>(memory) + bytes);
      bytes += round_up(sizeof(*array) * each * g.images, 256);
    };
    take(bucket_sizes, kBuckets);
    take(bucket_fills, kBuckets);
    take(class_visits, g.max_class_candidates ? g.classes : 0);
    zeroed_bytes = bytes;
    take(best_scores, g.best_class ? g.box_count : 0);
    take(best_labels, g.best_class ? g.box_count : 0);
    take(keys, g.most_candidates());
    take(kept, g.most_kept());
    take(visited, g.format == BoxFormat::kGaussian ? g.most_candidates() : 0);
  }

  template <typename Box>
  GRAFT_HD Box* kept_of(const Geometry& g, int image) const {
    static_assert(sizeof(Box) <= sizeof(*kept));
    return reinterpret_cast<Box*>(kept + int64_t{image} * g.most_kept());
  }

  GRAFT_HD GaussianBox* visited_of(const Geometry& g, int image) const {
    return visited + int64_t{image} * g.most_candidates();
  }

  GRAFT_HD Key* keys_of(const Geometry& g, int image) const {
    return keys + int64_t{image} * g.most_candidates();
  }

  GRAFT_HD int* class_visits_of(const Geometry& g, int image) const {
    return class_visits + int64_t{image} * (g.max_class_candidates ? g.classes : 0);
  }
};

}  // namespace trtgraft::nms
