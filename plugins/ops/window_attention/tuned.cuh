#pragma once

#include "core/device.h"
#include "core/element.cuh"
#include "core/pack.cuh"
#include "ops/window_attention/geometry.h"

namespace trtgraft::window_attention {

// Every size of Swin has heads of 32 channels, and windows of 7x7 to 12x12.
inline constexpr int kDepth = 32;
inline constexpr int kMaxTokens = 144;

// One block attends within one window, for one head.
struct Blocks {
  explicit Blocks(const Geometry& geometry)
      : g(geometry),
        heads(g.heads()),
        rows(g.windows(0)),
        columns(g.windows(1)),
        width(g.window[1]) {}

  int64_t count() const { return g.y.shape[0] * g.windows(0) * g.windows(1) * g.heads(); }

  Geometry g;
  Divisor heads, rows, columns, width;
};

template <typename T>
class Window {
 public:
  __device__ explicit Window(const Blocks& blocks) : blocks_(blocks), g_(blocks.g) {
    uint32_t rest = blockIdx.x;
    head_ = blocks.heads.split(rest);
    column_ = blocks.columns.split(rest);
    row_ = blocks.rows.split(rest);
    first_pixel_ = rest * g_.y.shape[1] * g_.y.shape[2];
  }

  // The pixel in one of the window's slots, or -1 for padding and for a slot past the last.
  __device__ int64_t pixel(uint32_t slot) const {
    if (slot >= static_cast<uint32_t>(g_.tokens())) return -1;
    const uint32_t across = blocks_.width.split(slot);
    const uint32_t y = unrolled(0, row_, slot, blocks_.rows);
    const uint32_t x = unrolled(1, column_, across, blocks_.columns);
    return y < g_.y.shape[1] && x < g_.y.shape[2] ? first_pixel_ + y * g_.y.shape[2] + x : -1;
  }

  // This head's query (part 0), key (1) or value (2).
  __device__ const T* input(int64_t pixel, int part) const {
    const T* token =
        pixel < 0 ? g_.fill.as<const T>() : g_.qkv.as<const T>() + pixel * 3 * g_.channels();
    return token + part * g_.channels() + head_ * kDepth;
  }

  __device__ T* output(int64_t pixel) const {
    return g_.y.as<T>() + pixel * g_.channels() + head_ * kDepth;
  }

  // The bias of one query's scores. A slot past the last reads the last one's.
  __device__ const T* bias(int slot) const {
    const int table =
        g_.table(row_ + 1 == blocks_.rows.value(), column_ + 1 == blocks_.columns.value());
    const int tokens = g_.tokens();
    return g_.bias.as<const T>() +
           ((table * g_.heads() + head_) * tokens + min(slot, tokens - 1)) * tokens;
  }

 private:
  __device__ uint32_t unrolled(int axis, uint32_t window, uint32_t within,
                               const Divisor& windows) const {
    const uint32_t padded = windows.value() * g_.window[axis];
    const uint32_t coordinate = window * g_.window[axis] + within + g_.shift[axis];
    return coordinate < padded ? coordinate : coordinate - padded;
  }

  const Blocks& blocks_;
  const Geometry& g_;
  uint32_t head_, row_, column_;
  int64_t first_pixel_;
};

// It declines float32, and code compiled for a GPU older than Ampere.
Status launch_tensor_cores(const Call& call, const Blocks& blocks);
Status launch_scalar(const Call& call, const Blocks& blocks);

}  // namespace trtgraft::window_attention
