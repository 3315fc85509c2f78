#pragma once

#include "core/integer.h"
#include "ops/correlation/geometry.h"

// With a stride2 of s, a pixel meets only pixels a multiple of s away. So a tile takes every s-th
// row and column, and then its neighbours are its displacements.
namespace trtgraft::correlation {

// The radii that kernels are compiled for. Each also serves the radii below it.
inline constexpr int kNarrowRadius = 4;
inline constexpr int kWideRadius = 10;

// Whether the tiled kernels can take the case.
bool can_tile(const Geometry& geometry);

// Planar tensors have neighbouring columns side by side, and interleaved ones channels.
bool is_planar(const Tensor& tensor);

// A tensor as tiles see it.
struct Image {
  void* data;
  int64_t batch_stride;
  int channel_stride, row_stride, column_stride;
  int channels, height, width;
  // The widest access that a tile can make along its innermost axis: 16, 8 or one element.
  int access_bytes;

  // Within one image. The position may lie outside, so these sums wrap instead of overflowing.
  GRAFT_HD uint32_t offset(uint32_t c, uint32_t y, uint32_t x) const {
    return c * channel_stride + y * row_stride + x * column_stride;
  }
  template <typename T>
  GRAFT_HD T* start(int n) const {
    return static_cast<T*>(data) + n * batch_stride;
  }
  GRAFT_HD bool has_row(int y) const {
    return static_cast<unsigned>(y) < static_cast<unsigned>(height);
  }
  GRAFT_HD bool has_column(int x) const {
    return static_cast<unsigned>(x) < static_cast<unsigned>(width);
  }
};

// A tile's first pixel.
struct Place {
  int n, y, x;
};

// Gives each block one part of one tile's work. Blocks that share data are numbered together.
struct Grid {
  Divisor parts, step_x, tiles_x, tiles_y, step_y;
  int64_t blocks;

  Grid() = default;
  Grid(const Tensor& covered, int rows, int columns, int row_step, int column_step, int part_count);

  GRAFT_HD int row_step() const { return static_cast<int>(step_y.value()); }
  GRAFT_HD int column_step() const { return static_cast<int>(step_x.value()); }

  GRAFT_HD Place place(uint32_t block, int rows, int columns, int& part) const {
    part = static_cast<int>(parts.split(block));
    uint32_t x = step_x.split(block);
    x += tiles_x.split(block) * columns * step_x.value();
    uint32_t y = tiles_y.split(block) * rows * step_y.value();
    y += step_y.split(block);
    return {static_cast<int>(block), static_cast<int>(y), static_cast<int>(x)};
  }
};

// For tiles that start `shift` columns from a multiple of 8.
Image image_to_read(const Tensor& tensor, bool planar_tiles, const Grid& grid, int shift);
// Its channels include the padding, which the kernels write as zeros.
Image image_to_write(const Tensor& tensor, bool planar_tiles, const Grid& grid);

// How a block lays out its costs in shared memory, to store them in the output's own order.
struct CostLayout {
  enum class Runs {
    kColumns,   // planar
    kChannels,  // interleaved, a pixel at a time
    kRows,      // interleaved, where a row of the tile is one run of memory
  };

  Runs runs;
  int channel_pitch, row_pitch, column_pitch;
  int size;

  CostLayout() = default;
  // `channels` is the most that one block computes.
  CostLayout(const Tensor& costs, const Grid& grid, int rows, int columns, int channels);

  GRAFT_HD int offset(int channel, int row, int column) const {
    return channel * channel_pitch + row * row_pitch + column * column_pitch;
  }
};

// Rounds a run of elements up to an odd number of 16-byte words, so that eight such runs start in
// different banks of shared memory.
GRAFT_HD constexpr int staggered(int elements, int element_bytes) {
  return (divide_up(elements * element_bytes, 16) | 1) * 16 / element_bytes;
}

// These take the cases that can_tile() accepts, unless the GPU has too little shared memory.
Status forward_float(const Call& call, const Geometry& geometry, Launched& launched);
Status forward_half(const Call& call, const Geometry& geometry, Launched& launched);
Status backward_float(const Call& call, const Geometry& geometry, Launched& launched);
Status backward_half(const Call& call, const Geometry& geometry, Launched& launched);

}  // namespace trtgraft::correlation
