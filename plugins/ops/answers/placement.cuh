#pragma once

// From the network's pixels to the frame's and back, by the `placement` that GraftFrame gives.

#include <cmath>

#include "core/element.cuh"

namespace trtgraft::answers {

enum AxisName { kX, kY };

// A NaN becomes `low`.
GRAFT_HD float within(float value, float low, float high) { return fminf(fmaxf(value, low), high); }

// The frame's `source` pixels became `resized`, the first at `lead` among the network's `size`.
struct Placement {
  float lead, resized, source, size;

  GRAFT_HD Placement(const Tensor& placement, int axis) {
    const float* column = placement.as<const float>() + axis * placement.stride[1];
    lead = column[0];
    resized = column[placement.stride[0]];
    source = column[2 * placement.stride[0]];
    size = column[3 * placement.stride[0]];
  }
};

struct Taps {
  int low, high;
  float weight;

  GRAFT_HD float blend(float at_low, float at_high) const {
    return at_low + (at_high - at_low) * weight;
  }
};

// One axis of a map whose cells span the network's input. Cells in the padding are never read.
class Cells {
 public:
  GRAFT_HD Cells(const Tensor& placement, int axis, int64_t count) {
    const Placement p(placement, axis);
    const float cells = static_cast<float>(count);
    const float from = p.lead * cells / p.size, span = p.resized * cells / p.size;
    first_ = within(floorf(from), 0, cells - 1);
    last_ = within(ceilf((p.lead + p.resized) * cells / p.size) - 1, first_, cells - 1);
    step_ = span / p.source;
    origin_ = from - 0.5f;
  }

  // For one of the frame's pixels. With fmaf(), every kernel rounds it alike.
  GRAFT_HD Taps taps(int pixel) const {
    const float position = within(fmaf(pixel + 0.5f, step_, origin_), first_, last_);
    const float low = floorf(position);
    return {static_cast<int>(low), static_cast<int>(fminf(low + 1, last_)), position - low};
  }

 private:
  float first_, last_, step_, origin_;
};

// Calls `body` with a value of the element type.
template <typename Body>
Status with_element(DType type, Body&& body) {
  return type == DType::kFloat64 ? body(0.0) : with_tuned_type(type, body);
}

}  // namespace trtgraft::answers
