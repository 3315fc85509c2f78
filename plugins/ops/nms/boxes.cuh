#pragma once

// The kinds of box. Each is made from a Geometry and a Candidate, and has `group`, within which
// boxes compete, overlap(), and may_overlap(): a test with no branch, which is never false for
// boxes that overlap by more than a threshold above 0.

#include <cmath>
#include <type_traits>

#include "core/product.h"
#include "ops/nms/candidates.cuh"

namespace trtgraft::nms {

template <typename Box>
GRAFT_HD float intersection_over_union(const Box& a, const Box& b) {
  const float shared = a.intersection(b);
  return shared > 0 ? shared / (a.area() + b.area() - shared) : 0;
}

struct alignas(8) UprightBox {
  float left, top, right, bottom, size;
  int group;

  UprightBox() = default;

  GRAFT_HD UprightBox(const Geometry& g, int image, const Candidate& candidate)
      : group(candidate.group(g)) {
    const Coordinates<float> at(g, image, candidate);
    const bool orders = g.format == BoxFormat::kAnyCorners;
    const int x = orders && at[0] > at[2] ? 1 : 0, y = orders && at[1] > at[3] ? 1 : 0;
    left = x ? at[2] : at[0];
    top = y ? at[3] : at[1];
    right = (x ? at[0] : at[2]) + g.extent_offset;
    bottom = (y ? at[1] : at[3]) + g.extent_offset;
    size = product(right - left, bottom - top);
  }

  GRAFT_HD float area() const { return size; }
  GRAFT_HD float overlap(const UprightBox& other) const {
    return intersection_over_union(*this, other);
  }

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
  GRAFT_HD float overlap(const RotatedBox& other) const {
    return intersection_over_union(*this, other);
  }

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

// The Gaussian with a box's mean and covariance. Two overlap by 1 less their Hellinger distance.
struct alignas(16) GaussianBox {
  float x, y, xx, yy, xy, root_determinant;
  int group;

  GaussianBox() = default;

  GRAFT_HD GaussianBox(const Geometry& g, int image, const Candidate& candidate)
      : group(candidate.group(g)) {
    const Coordinates<float> at(g, image, candidate);
    const float along = at[2] * at[2] / 12, across = at[3] * at[3] / 12;
    const float cosine = cosf(at[4]), sine = sinf(at[4]);
    x = at[0];
    y = at[1];
    xx = along * cosine * cosine + across * sine * sine;
    yy = along * sine * sine + across * cosine * cosine;
    xy = (along - across) * cosine * sine;
    root_determinant = fabsf(at[2] * at[3]) / 12;
  }

  GRAFT_HD float overlap(const GaussianBox& other) const {
    const float a = xx + other.xx, b = yy + other.yy, c = xy + other.xy;
    const float dx = other.x - x, dy = other.y - y, determinant = a * b - c * c;
    const float apart = (b * dx * dx + a * dy * dy - 2 * c * dx * dy) / (4 * determinant);
    const float alike = sqrtf(4 * root_determinant * other.root_determinant / determinant);
    const float coefficient = alike * expf(-apart);
    return coefficient > 0 ? 1 - sqrtf(fmaxf(1 - coefficient, 0)) : 0;
  }

  // `apart` is at least the squared distance over four times the trace, and -log(1 - q) is at
  // most q / (1 - q).
  GRAFT_HD bool may_overlap(const GaussianBox& other, float threshold) const {
    const float dx = other.x - x, dy = other.y - y, q = (1 - threshold) * (1 - threshold);
    return (dx * dx + dy * dy) * (1 - q) < 4.1f * q * (xx + yy + other.xx + other.yy);
  }
};

// Whether a box falls to better ones that fell themselves.
template <typename Box>
inline constexpr bool kFallsToAny = std::is_same_v<Box, GaussianBox>;

// A box with a NaN overlaps nothing.
template <typename Box>
GRAFT_HD bool overlaps(const Box& kept, const Box& box, float iou_threshold) {
  return kept.group == box.group && kept.overlap(box) > iou_threshold;
}

// Calls `body` with a value of the type of box.
template <typename Body>
Status with_box(BoxFormat format, Body&& body) {
  if (format == BoxFormat::kGaussian) return body(GaussianBox{});
  return format == BoxFormat::kRotated ? body(RotatedBox{}) : body(UprightBox{});
}

}  // namespace trtgraft::nms
