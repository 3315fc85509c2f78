#pragma once

#include "core/device.h"
#include "core/element.cuh"
#include "core/pack.cuh"
#include "ops/window_attention/geometry.h"

namespace trtgraft::window_attention {

// Kernels are compiled for heads of whole slices. Narrower heads leave zeros in the last.
inline constexpr int kSlice = 32;
inline constexpr int kMaxStreamedDepth = 4 * kSlice;
// Of the kernels that give a whole window to one block.
inline constexpr int kMaxDepth = 2 * kSlice;
inline constexpr int kMaxTokens = 256;

// A block attends within one window, for one head. Counts of pixels and of biases fit an int.
struct Blocks {
  explicit Blocks(const Geometry& geometry)
      : g(geometry),
        heads(g.heads()),
        rows(g.windows(0)),
        columns(g.windows(1)),
        window_width(g.window[1]),
        down(g.along<uint32_t>(0)),
        across(g.along<uint32_t>(1)),
        height(static_cast<uint32_t>(g.qkv.shape[1])),
        width(static_cast<uint32_t>(g.qkv.shape[2])),
        stride{static_cast<uint32_t>(g.stride(0)), static_cast<uint32_t>(g.stride(1))},
        dilation{static_cast<uint32_t>(g.dilation(0)), static_cast<uint32_t>(g.dilation(1))},
        queries(g.queries(0) * g.queries(1)),
        channels(static_cast<int>(g.channels())),
        depth(static_cast<int>(g.channels() / g.heads())),
        bias_pitch(static_cast<int>(g.bias.shape[3])),
        bias_is_packed(bias_pitch % 8 == 0 && g.bias.is_aligned(16)),
        inverse_epsilon(1 / g.epsilon) {}

  int64_t count() const { return g.y.shape[0] * g.windows(0) * g.windows(1) * g.heads(); }
  __device__ float inverse_length(float squares) const {
    return fminf(rsqrtf(squares), inverse_epsilon);
  }

  Geometry g;
  Divisor heads, rows, columns, window_width;
  Axis<uint32_t> down, across;
  uint32_t height, width, stride[2], dilation[2];
  int queries, channels, depth, bias_pitch;
  bool bias_is_packed;
  float inverse_epsilon;
};

template <typename T>
class Window {
 public:
  __device__ explicit Window(const Blocks& blocks, uint32_t number = blockIdx.x)
      : blocks_(blocks), g_(blocks.g) {
    uint32_t rest = number;
    head_ = blocks.heads.split(rest);
    column_ = blocks.columns.split(rest);
    row_ = blocks.rows.split(rest);
    image_ = rest;
    first_line_ = rest * blocks.height;
    edge_ = 2 * (row_ + 1 == blocks.rows.value()) + (column_ + 1 == blocks.columns.value());
  }

  __device__ float scale() const { return g_.head_scale(head_); }
  __device__ bool is_masked() const { return edge_ != 0 && g_.mask != 0; }
  __device__ int region(uint32_t slot) const {
    const uint32_t across = blocks_.window_width.split(slot);
    return g_.region(edge_, slot, across);
  }

  // The pixel in one of the window's slots, or -1 for padding and for a slot past the last. This is
  // not for grids, whose products would take registers that the whole-window kernels lack.
  __device__ int pixel(uint32_t slot) const {
    const bool exists = slot < static_cast<uint32_t>(g_.tokens());
    const uint32_t across = blocks_.window_width.split(slot);
    const uint32_t y = blocks_.down.unrolled(row_ * g_.window[0] + slot);
    return number(y, blocks_.across.unrolled(column_ * g_.window[1] + across), exists);
  }

  // The same by row and column, which may lie beyond the window's sides, and for grids too.
  __device__ int pixel(uint32_t down, uint32_t across, bool exists) const {
    return number(line(down), column(across), exists);
  }

  // The output's pixel for the pool that starts there, or -1.
  __device__ int pooled_pixel(uint32_t down, uint32_t across) const {
    const uint32_t y = line(down) / g_.pool[0], x = column(across) / g_.pool[1];
    const uint32_t height = g_.y.shape[1], width = g_.y.shape[2];
    return y < height && x < width ? static_cast<int>((image_ * height + y) * width + x) : -1;
  }

  // This head's query (part 0), key (1) or value (2).
  __device__ const T* input(int pixel, int part) const {
    const T* token = g_.qkv.as<const T>() + int64_t{pixel} * (3 * blocks_.channels);
    const T* head = (pixel < 0 ? g_.fill.as<const T>() : token) + head_ * blocks_.depth;
    return head + part * blocks_.channels;
  }

  __device__ T* output(int pixel) const {
    return g_.y.as<T>() + int64_t{pixel} * blocks_.channels + head_ * blocks_.depth;
  }

  // The bias of one query's scores. A slot past the last reads the last one's.
  __device__ const T* bias(int slot) const { return bias(slot, g_.tokens()); }
  __device__ const T* bias(int slot, int queries) const {
    const uint32_t table = g_.table(edge_) * blocks_.heads.value() + head_;
    return g_.bias.as<const T>() + (table * queries + min(slot, queries - 1)) * blocks_.bias_pitch;
  }

 private:
  __device__ int number(uint32_t y, uint32_t x, bool exists) const {
    const int pixel = (first_line_ + y) * blocks_.width + x;
    return (exists & (y < blocks_.height) & (x < blocks_.width)) ? pixel : -1;
  }
  __device__ uint32_t line(uint32_t down) const {
    return blocks_.down.unrolled(row_ * blocks_.stride[0] + down * blocks_.dilation[0]);
  }
  __device__ uint32_t column(uint32_t across) const {
    return blocks_.across.unrolled(column_ * blocks_.stride[1] + across * blocks_.dilation[1]);
  }

  const Blocks& blocks_;
  const Geometry& g_;
  uint32_t head_, row_, column_, image_, first_line_, edge_;
};

// It declines float32, and code compiled for a GPU older than Ampere.
Status launch_tensor_cores(const Call& call, const Blocks& blocks);
Status launch_scalar(const Call& call, const Blocks& blocks);
// It declines float32, a bias whose rows are not packed, and `relative` beside a bias or a mask.
Status launch_streaming(const Call& call, const Blocks& blocks);

}  // namespace trtgraft::window_attention
