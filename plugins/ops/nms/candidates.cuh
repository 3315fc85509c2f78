#pragma once

// How candidates are ordered, read and written out.

#include <cstring>

#include "core/element.cuh"
#include "ops/nms/geometry.h"

namespace trtgraft::nms {

// The larger key is the better candidate: the higher score, then the lower box, then the lower
// class. No candidate's key is 0.
using Key = unsigned long long;

// Rises with the score, and is the same for both zeros.
GRAFT_HD uint32_t ordered_bits(float score) {
  uint32_t bits;
  memcpy(&bits, &score, sizeof(bits));
  return score < 0 ? ~bits : bits | 0x80000000u;
}

struct Candidate {
  int box, label;

  GRAFT_HD Candidate(int box, int label) : box(box), label(label) {}

  GRAFT_HD Candidate(const Geometry& g, Key key) {
    const uint32_t number = ~static_cast<uint32_t>(key);
    box = number / g.classes;
    label = number % g.classes;
  }

  GRAFT_HD Key key(const Geometry& g, float score) const {
    return Key{ordered_bits(score)} << 32 | ~static_cast<uint32_t>(box * g.classes + label);
  }

  GRAFT_HD int group(const Geometry& g) const { return g.class_agnostic ? 0 : label; }

  GRAFT_HD int64_t score_offset(const Geometry& g, int image) const {
    return image * g.scores.stride[0] + box * g.scores.stride[1] + label * g.scores.stride[2];
  }
};

// A box's best class that is not the background: the first of equals, and -1 if none passes.
struct BestClass {
  float score;
  int label = -1;

  // read(label) returns a score.
  template <typename Read>
  GRAFT_HD BestClass(const Geometry& g, Read&& read) : score(g.score_threshold) {
#ifdef __CUDA_ARCH__
#pragma unroll 16
#endif
    for (int i = 0; i < g.classes; ++i) {
      const float value = read(i);
      if (value > score && i != g.background_class) {
        score = value;
        label = i;
      }
    }
  }
};

// A box as the results give it.
template <typename A>
class Coordinates {
 public:
  GRAFT_HD Coordinates(const Geometry& g, int image, const Candidate& candidate) {
    const int64_t first = g.boxes.offset(image / g.sharing, candidate.box, candidate.label, 0);
    for (int i = 0; i < 5; ++i) {
      const bool present = i < 4 || is_rotated(g.format);
      values_[i] = present ? load<A>(g.boxes, first + i * g.boxes.stride[3]) : 0;
    }
    for (int i = 0; i < 2 && g.format == BoxFormat::kCenter; ++i) {
      const A center = values_[i], half = values_[2 + i] / 2;
      values_[i] = center - half;
      values_[2 + i] = center + half;
    }
  }

  GRAFT_HD A operator[](int i) const { return values_[i]; }

 private:
  A values_[5];
};

// Fills one place of the results. The key 0 marks it as empty.
template <typename A>
GRAFT_HD void write_result(const Geometry& g, int image, int place, Key key) {
  const auto at = [&](const Tensor& t) { return image * t.stride[0] + place * t.stride[1]; };
  const auto write = [&](const Candidate& candidate, A score, const auto& coordinates) {
    for (int i = 0; i < 5; ++i) {
      if (i == g.kept_boxes.shape[2]) break;
      store<A>(g.kept_boxes, at(g.kept_boxes) + i * g.kept_boxes.stride[2], coordinates[i]);
    }
    store(g.kept_scores, at(g.kept_scores), score);
    g.kept_classes.as<int32_t>()[at(g.kept_classes)] = candidate.label;
    g.kept_indices.as<int32_t>()[at(g.kept_indices)] = candidate.box;
  };
  if (key == 0) {
    const A zeros[5] = {};
    return write({-1, -1}, 0, zeros);
  }
  const Candidate candidate(g, key);
  write(candidate, load<A>(g.scores, candidate.score_offset(g, image)),
        Coordinates<A>(g, image, candidate));
}

GRAFT_HD void write_count(const Geometry& g, int image, int count) {
  g.count.as<int32_t>()[image * g.count.stride[0]] = count;
}

}  // namespace trtgraft::nms
