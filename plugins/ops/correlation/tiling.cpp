#include "ops/correlation/tiling.h"

#include <algorithm>
#include <cstdlib>

namespace trtgraft::correlation {
namespace {

// Leaves an int room for a tile's overhang.
constexpr int64_t kMaxExtent = int64_t{1} << 30;
// Beyond it, tiles would lie mostly outside the image.
constexpr int kMaxStep = 8;

bool fits_an_image(const Tensor& tensor) {
  if (!tensor.present()) return true;
  int64_t reach = tensor.channel_padding;
  for (int axis = 0; axis < 4; ++axis) {
    if (tensor.shape[axis] == 0 || tensor.shape[axis] > kMaxExtent) return false;
    if (axis > 0) reach += (tensor.shape[axis] - 1) * std::abs(tensor.stride[axis]);
  }
  return reach <= INT32_MAX && tensor.channel_padding < 8;
}

// `multiple_of` must be a whole number of accesses too.
int widest_access(const Tensor& tensor, int axis, int64_t multiple_of) {
  const int element = size_of(tensor.type);
  for (const int bytes : {16, 8}) {
    const int count = bytes / element;
    bool fits = tensor.stride[axis] == 1 && tensor.is_aligned(bytes) && multiple_of % count == 0;
    for (int other = 0; other < 4; ++other) {
      fits &= other == axis || tensor.shape[other] == 1 || tensor.stride[other] % count == 0;
    }
    if (fits) return bytes;
  }
  return element;
}

Image image_of(const Tensor& tensor, int access_bytes) {
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  return {tensor.data,
          tensor.stride[0],
          narrow(tensor.stride[1]),
          narrow(tensor.stride[2]),
          narrow(tensor.stride[3]),
          narrow(tensor.shape[1]),
          narrow(tensor.shape[2]),
          narrow(tensor.shape[3]),
          access_bytes};
}

int widest_planar_access(const Tensor& tensor, const Grid& grid, int shift) {
  if (grid.column_step() != 1) return size_of(tensor.type);
  return widest_access(tensor, 3, tensor.shape[3] | std::abs(shift));
}

}  // namespace

bool can_tile(const Geometry& g) {
  const auto tensors = {&g.a, &g.b, &g.costs, &g.grad_a, &g.grad_b};
  const bool window_fits = g.grad_a.present()
                               ? g.kernel_size == 1
                               : g.channels() <= kMaxExtent / (g.kernel_size * g.kernel_size);
  return window_fits && g.stride1 == 1 && g.stride2 <= kMaxStep && g.radius() <= kWideRadius &&
         g.a.type != DType::kFloat64 &&
         std::all_of(tensors.begin(), tensors.end(), [](auto* t) { return fits_an_image(*t); });
}

bool is_planar(const Tensor& tensor) {
  return tensor.channel_padding == 0 && (tensor.stride[1] != 1 || tensor.shape[1] == 1);
}

Grid::Grid(const Tensor& covered, int rows, int columns, int row_step, int column_step,
           int part_count)
    : parts(part_count),
      step_x(column_step),
      tiles_x(divide_up(covered.shape[3], columns * column_step)),
      tiles_y(divide_up(covered.shape[2], rows * row_step)),
      step_y(row_step),
      blocks(covered.shape[0]) {
  for (const Divisor& factor : {parts, step_x, tiles_x, tiles_y, step_y}) {
    blocks = std::min(blocks * factor.value(), int64_t{1} << 31);
  }
}

Image image_to_read(const Tensor& tensor, bool planar_tiles, const Grid& grid, int shift) {
  if (planar_tiles) return image_of(tensor, widest_planar_access(tensor, grid, shift));
  // Only a copy of 16 bytes can stop short at the last channel.
  const int bytes = widest_access(tensor, 1, 0);
  return image_of(tensor, bytes == 16 ? bytes : widest_access(tensor, 1, tensor.shape[1]));
}

Image image_to_write(const Tensor& tensor, bool planar_tiles, const Grid& grid) {
  Image image = image_of(tensor, planar_tiles ? widest_planar_access(tensor, grid, 0)
                                              : widest_access(tensor, 1, tensor.pixel_stride()));
  image.channels = static_cast<int>(tensor.pixel_stride());
  // A lone channel's stride can be anything, but its padding follows it.
  if (tensor.channel_padding > 0) image.channel_stride = 1;
  return image;
}

CostLayout::CostLayout(const Tensor& costs, const Grid& grid, int rows, int columns, int channels) {
  const int element = size_of(costs.type), word = 16 / element;
  if (is_planar(costs)) {
    runs = Runs::kColumns;
    column_pitch = 1;
    row_pitch = costs.type == DType::kFloat32 ? staggered(columns, element) : columns;
    channel_pitch = staggered(rows * row_pitch, element);
    size = channels * channel_pitch;
    return;
  }
  const int pixel = static_cast<int>(costs.pixel_stride());
  const bool whole_rows = grid.parts.value() == 1 && grid.column_step() == 1 &&
                          costs.is_channels_last() && costs.is_aligned(16) &&
                          costs.shape[3] * pixel % word == 0;
  runs = whole_rows ? Runs::kRows : Runs::kChannels;
  channel_pitch = 1;
  column_pitch = whole_rows ? pixel : channels | 1;
  row_pitch = staggered(columns * column_pitch, element);
  size = rows * row_pitch;
}

}  // namespace trtgraft::correlation
