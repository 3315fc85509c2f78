#pragma once

// The two kinds of box. Each is made from a Geometry and a Candidate, and has `group`, within which
// boxes compete, intersection() and area() for overlaps(), and may_overlap(): a test with no
// branch, which is never false for boxes that overlap by more than a threshold above 0.

#include <cmath>

#include "core/product.h"
#include "ops/nms/candidates.cuh"

namespace trtgraft::nms {

struct alignas(8) UprightBox {
  float left, top, right, bottom, size;
  int group;

  UprightBox() = default;

  GRAFT_HD UprightBox(const Geometry& g, int image, const Candidate& candidate)
      : group(candidate.group(g)) {
    const Coordinates<float> at(g, image, candidate);
    const bool orders = g.format != BoxFormat::kCorners;
    const int x = orders && at[0] > at[2] ? 1 : 0, y = orders && at[1] > at[3] ? 1 : 0;
    left = x ? at[2] : at[0];
    top = y ? at[3] : at[1];
    right = (x ? at[0] : at[2]) + g.extent_offset;
    bottom = (y ? at[1] : at[3]) + g.extent_offset;
    size = product(right - left, bottom - top);
  }

  GRAFT_HD float area() const { return size; }

  GRAFT_HD float intersection(const UprightBox& other) const {
    const float width = fminf(right, other.right) - fmaxf(left, other.left);
    const float height = fminf(bottom, other.bottom) - fmaxf(top, other.top);
    return width > 0 && height > 0 ? product(width, height) : 0;
  }

  GRAFT_HD bool may_overlap(const UprightBox& other, float threshold) const {
    constexpr float kMargin = 0.99f;
    const float shared = intersection(other);
    return shared > kMargin * threshold * (size + other.size - shared);
  }
};

struct alignas(16) RotatedBox {
  float x, y, half_width, half_height, cosine, sine, radius;
  int group;

  RotatedBox() = default;

  GRAFT_HD RotatedBox(const Geometry& g, int image, const Candidate& candidate)
      : group(candidate.group(g)) {
    const Coordinates<float> at(g, image, candidate);
    x = at[0];
    y = at[1];
    half_width = fabsf(at[2]) / 2;
    half_height = fabsf(at[3]) / 2;
    cosine = cosf(at[4]);
    sine = sinf(at[4]);
    radius = sqrtf(half_width * half_width + half_height * half_height);
  }

  GRAFT_HD float area() const { return 4 * half_width * half_height; }

  GRAFT_HD bool may_overlap(const RotatedBox& other, float = 0) const {
    const float dx = other.x - x, dy = other.y - y, reach = radius + other.radius;
    return dx * dx + dy * dy < reach * reach;
  }

  // In this box's frame, clamping the other's outline to the box gives the outline of what they
  // share, whose area is the integral of v du around it. Shared edges need no special case.
  GRAFT_HD float intersection(const RotatedBox& other) const {
    if (!may_overlap(other)) return 0;
    const float dx = other.x - x, dy = other.y - y;
    const float u = dx * cosine + dy * sine, v = dy * cosine - dx * sine;
    const float c = other.cosine * cosine + other.sine * sine;
    const float s = other.sine * cosine - other.cosine * sine;
    // From its centre to one corner, and to the next.
    float au = other.half_width * c - other.half_height * s;
    float av = other.half_width * s + other.half_height * c;
    float bu = other.half_width * c + other.half_height * s;
    float bv = other.half_width * s - other.half_height * c;
    float sum = 0;
#pragma unroll 1
    for (int edge = 0; edge < 4; ++edge) {
      sum += under_edge(u + au, v + av, u + bu, v + bv);
      const float next_u = -au, next_v = -av;
      au = bu;
      av = bv;
      bu = next_u;
      bv = next_v;
    }
    // Around boxes that are apart, the edges cancel only to within rounding.
    return sum > 1e-6f * area() ? sum : 0;
  }

 private:
  static GRAFT_HD float within(float value, float limit) {
    return fminf(fmaxf(value, -limit), limit);
  }

  GRAFT_HD float under_edge(float u0, float v0, float u1, float v1) const {
    const float from = within(u0, half_width), to = within(u1, half_width);
    if (from == to) return 0;
    const float first = v0 + (v1 - v0) * ((from - u0) / (u1 - u0));
    const float last = v0 + (v1 - v0) * ((to - u0) / (u1 - u0));
    const float low = within(first, half_height), high = within(last, half_height);
    if (low == high) return (to - from) * low;
    // The shares of the edge that run along the box's border, before and after it crosses the box.
    const float before = (low - first) / (last - first), after = (last - high) / (last - first);
    return (to - from) * (before * low + (1 - before - after) * (low + high) / 2 + after * high);
  }
};

// A box with a NaN overlaps nothing.
template <typename Box>
GRAFT_HD bool overlaps(const Box& kept, const Box& box, float iou_threshold) {
  if (kept.group != box.group) return false;
  const float shared = kept.intersection(box);
  return (shared > 0 ? shared / (kept.area() + box.area() - shared) : 0) > iou_threshold;
}

// Calls `body` with a value of the type of box.
template <typename Body>
Status with_box(BoxFormat format, Body&& body) {
  return format == BoxFormat::kRotated ? body(RotatedBox{}) : body(UprightBox{});
}

}  // namespace trtgraft::nms
