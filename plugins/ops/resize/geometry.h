#pragma once

#include "core/operator.h"
#include "ops/resize/axis.h"

namespace trtgraft::resize {

inline constexpr int kMaxParts = 8;

struct Geometry {
  Filter filter;
  int rank = 0;
  Axis axis[kMaxRank];

  // Inputs that only the device can read, with one entry for each of `listed`.
  Tensor scales, roi;
  int listed[kMaxRank] = {};
  int listed_count = 0;

  GRAFT_HD bool is_fixed() const { return !scales.present() && !roi.present(); }

  // The axis, with what those inputs say of it.
  GRAFT_HD Axis resolved(int number) const {
    Axis result = axis[number];
    for (int slot = 0; slot < listed_count; ++slot) {
      if (listed[slot] != number) continue;
      if (scales.present()) result.scale = scales.as<const float>()[slot * scales.stride[0]];
      if (roi.present()) {
        result.roi_start = roi.as<const float>()[slot * roi.stride[0]];
        result.roi_end = roi.as<const float>()[(listed_count + slot) * roi.stride[0]];
      }
      result.prepare(filter);
    }
    return result;
  }

  GRAFT_HD bool changes(int number) const {
    for (int slot = 0; slot < listed_count && !is_fixed(); ++slot) {
      if (listed[slot] == number) return true;
    }
    return !axis[number].identity;
  }
};

// y = resize(x) + addend. Concat is several, each with some of the channels of one tensor as its y.
struct Part {
  Geometry geometry;
  Tensor x, y, addend;
};

// `labels` is [N, H, W].
struct Labelling {
  Geometry geometry;
  Tensor x, labels;
  bool select_last = false;
};

// Whether a later channel takes the label. NaN is the largest score, as in NumPy and PyTorch.
template <typename A>
GRAFT_HD bool beats(A score, A best, bool select_last) {
  if (select_last) return score != score || score >= best;
  return best == best && !(score <= best);
}

Status run_generic(const Call& call, const Part& part);
Status run_generic(const Call& call, const Labelling& labelling);
// The gradient reads y and writes x.
Status run_generic_grad(const Call& call, const Part& part);

// Nearest, linear and cubic.
Status run_walk(const Call& call, const Part* parts, int count, Launched& launched);
// Windows of any width: antialiasing, and every gradient.
Status run_filter(const Call& call, const Part& part, bool gradient, Launched& launched);
Status run_argmax(const Call& call, const Labelling& labelling, Launched& launched);

}  // namespace trtgraft::resize
