#pragma once

#include "core/operator.h"

namespace trtgraft::frame {

inline constexpr int kMaxSide = 16384;

enum class Order { kRgb, kBgr, kGray, kNv12 };
enum class Filter { kLinear, kPilBilinear, kPilBicubic };

// One axis: the frame's `source` pixels are resized to `resized`, and the first of those lands at
// `lead` among the picture's `size`. A crop has a negative lead.
struct Axis {
  int source, resized, lead, size;

  // The picture's pixels that show the frame.
  GRAFT_HD int begin() const { return lead > 0 ? lead : 0; }
  GRAFT_HD int end() const { return lead + resized < size ? lead + resized : size; }
  GRAFT_HD int shown() const { return end() - begin(); }
  GRAFT_HD bool shows(int at) const { return at >= begin() && at < end(); }
};

// From Y, U and V to R, G and B, in fixed point.
struct YuvMatrix {
  static constexpr int kBits = 14;
  int black, luma, red_v, green_u, green_v, blue_u;
};

struct Geometry {
  Order order;
  Filter filter;
  YuvMatrix yuv;
  int fill;
  // Whether the picture's first channel is blue.
  bool bgr;
  Axis y, x;
  Tensor levels, frame, picture, placement;
};

size_t workspace_size(int64_t images, const Axis& y, const Axis& x);
Status launch(const Call& call, const Geometry& geometry, bool tuned);
// Whether each pixel is 16 bytes, which the tuned path stores at once with its padding.
bool has_packed_pixels(const Tensor& picture);

}  // namespace trtgraft::frame
