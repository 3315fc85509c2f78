#pragma once

// How a frame's pixels are read, and a picture's written. All is in integers, so every device and
// the standard form give the same levels.

#include "core/element.cuh"
#include "ops/frame/geometry.h"

namespace trtgraft::frame {

GRAFT_HD int clamp_byte(int value) { return value < 0 ? 0 : value > 255 ? 255 : value; }

struct Colour {
  int red, green, blue;

  GRAFT_HD uint32_t packed() const { return red | green << 8 | blue << 16; }

  static GRAFT_HD Colour unpack(uint32_t word) {
    return {static_cast<int>(word & 255), static_cast<int>(word >> 8 & 255),
            static_cast<int>(word >> 16)};
  }
};

template <typename Byte>
GRAFT_HD int read_byte(const Tensor& frame, int64_t offset) {
  return static_cast<int>(fminf(fmaxf(static_cast<float>(frame.as<const Byte>()[offset]), 0), 255));
}

// For a picture of one channel, all three are the brightness.
template <typename Byte>
GRAFT_HD Colour read_pixel(const Geometry& g, int64_t image, int y, int x) {
  const int64_t* stride = g.frame.stride;
  const int64_t first = image * stride[0], at = first + y * stride[1] + x * stride[2];
  const int value = read_byte<Byte>(g.frame, at);
  constexpr int kBits = YuvMatrix::kBits, kHalf = 1 << (kBits - 1);
  Colour c{value, value, value};
  if (g.order == Order::kNv12) {
    const int64_t pair = first + (g.y.source + y / 2) * stride[1] + (x & ~1) * stride[2];
    const int u = read_byte<Byte>(g.frame, pair) - 128;
    const int v = read_byte<Byte>(g.frame, pair + stride[2]) - 128;
    const int luma = clamp_byte(value - g.yuv.black) * g.yuv.luma + kHalf;
    c = {clamp_byte((luma + g.yuv.red_v * v) >> kBits),
         clamp_byte((luma + g.yuv.green_u * u + g.yuv.green_v * v) >> kBits),
         clamp_byte((luma + g.yuv.blue_u * u) >> kBits)};
  } else if (g.order != Order::kGray) {
    const int green = read_byte<Byte>(g.frame, at + stride[3]);
    const int last = read_byte<Byte>(g.frame, at + 2 * stride[3]);
    c = g.order == Order::kRgb ? Colour{value, green, last} : Colour{last, green, value};
  }
  if (g.picture.shape[1] != 1) return c;
  // 0.299, 0.587 and 0.114.
  const int gray = (4899 * c.red + 9617 * c.green + 1868 * c.blue + kHalf) >> kBits;
  return {gray, gray, gray};
}

GRAFT_HD void write_placement(const Geometry& g) {
  const auto row = [&](int index, int x, int y) {
    float* values = g.placement.as<float>() + index * g.placement.stride[0];
    values[0] = static_cast<float>(x);
    values[g.placement.stride[1]] = static_cast<float>(y);
  };
  row(0, g.x.lead, g.y.lead);
  row(1, g.x.resized, g.y.resized);
  row(2, g.x.source, g.y.source);
  row(3, g.x.size, g.y.size);
}

// Each item is a pixel: the fill, or what `sample` gives. The first writes the placement too.
template <typename Sample>
struct WritePicture {
  Geometry g;
  Sample sample;
  bool packed;

  GRAFT_HD void operator()(int64_t item) const {
    const int64_t pixels = g.picture.shape[0] * g.y.size * g.x.size;
    if (item == 0) write_placement(g);
    if (item >= pixels) return;
    const int64_t row = item / g.x.size, image = row / g.y.size;
    const int x = static_cast<int>(item - row * g.x.size);
    const int y = static_cast<int>(row - image * g.y.size);
    Colour c{g.fill, g.fill, g.fill};
    if (g.y.shows(y) && g.x.shows(x)) c = sample(g, image, y, x);
    if (g.bgr) c = {c.blue, c.green, c.red};
    const int64_t at = g.picture.offset(image, 0, y, x);
    switch (size_of_level()) {
      case 2:
        return packed ? write_packed(at, c) : write<uint16_t>(at, c);
      case 4:
        return write<uint32_t>(at, c);
      default:
        return write<uint64_t>(at, c);
    }
  }

 private:
  GRAFT_HD int size_of_level() const {
    return g.levels.type == DType::kFloat64 ? 8 : g.levels.type == DType::kFloat32 ? 4 : 2;
  }

  template <typename Bits>
  GRAFT_HD Bits level(int channel, int byte) const {
    return g.levels.as<const Bits>()[g.levels.offset(0, channel, 0, byte)];
  }

  template <typename Bits>
  GRAFT_HD void write(int64_t at, const Colour& c) const {
    Bits* pixel = g.picture.as<Bits>() + at;
    pixel[0] = level<Bits>(0, c.red);
    if (g.picture.shape[1] == 1) return;
    pixel[g.picture.stride[1]] = level<Bits>(1, c.green);
    pixel[2 * g.picture.stride[1]] = level<Bits>(2, c.blue);
  }

  GRAFT_HD void write_packed(int64_t at, const Colour& c) const {
    uint4 pixel{level<uint16_t>(0, c.red), 0, 0, 0};
    if (g.picture.shape[1] == 3) {
      pixel.x |= uint32_t{level<uint16_t>(1, c.green)} << 16;
      pixel.y = level<uint16_t>(2, c.blue);
    }
    *reinterpret_cast<uint4*>(g.picture.as<uint16_t>() + at) = pixel;
  }
};

}  // namespace trtgraft::frame
