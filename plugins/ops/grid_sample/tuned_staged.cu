// Bilinear sampling of planar feature maps through shared memory.
//
// A warp that gathers from global memory pays for every cache line that its lanes touch, once per
// channel. Here a block finds the window that its tile of points reads, and copies it to shared
// memory a few channels at a time, as 16-byte cells. One load then fetches several channels.

#include <algorithm>
#include <climits>

#include "ops/grid_sample/tuned.cuh"

namespace trtgraft::grid_sample {
namespace {

// A thread copies the window in strips of this many adjacent pixels.
constexpr int kStrip = 4;

// Kept as plain words: splitting them into elements any earlier would wait for the load.
template <typename T>
using Strip = Word<kStrip * sizeof(T)>;

// One block fills a multiprocessor. 16-bit data needs more arithmetic per byte, so more threads.
template <typename T>
struct Policy {
  static constexpr int kWidth = 64, kHeight = 32;
  static constexpr int kThreads = sizeof(T) == 2 ? 1024 : 512;
  // The largest window. A tile whose points spread further gathers from global memory.
  static constexpr int kCells = 4096;
  static constexpr int kStrips = kCells / kStrip / kThreads;
  static constexpr int kPoints = kWidth * kHeight / kThreads;
  static constexpr int kRowStep = kThreads / kWidth;
};

struct Window {
  int left, top, right, bottom;
};

// A point's four pixels as cells of the window, in the order in which its thread reads them.
struct Corners {
  unsigned short cell[4];
  float weight[4];

  __device__ void swap_if(bool condition, int i, int j) {
    const unsigned short cell_i = cell[i];
    const float weight_i = weight[i];
    cell[i] = condition ? cell[j] : cell_i;
    cell[j] = condition ? cell_i : cell[j];
    weight[i] = condition ? weight[j] : weight_i;
    weight[j] = condition ? weight_i : weight[j];
  }
};

using Taps = AxisTaps<float, int, 2>;

__device__ void include(Window& window, const Taps& x, const Taps& y) {
  const int right = max(x.index[0], x.index[1]), bottom = max(y.index[0], y.index[1]);
  if (right < 0 || bottom < 0) return;
  window.left = min(window.left, max(x.index[0], 0));
  window.top = min(window.top, max(y.index[0], 0));
  window.right = max(window.right, right);
  window.bottom = max(window.bottom, bottom);
}

__device__ void merge_across_block(Window window, Window& shared) {
  for (int distance = 16; distance > 0; distance /= 2) {
    window.left = min(window.left, __shfl_xor_sync(~0u, window.left, distance));
    window.top = min(window.top, __shfl_xor_sync(~0u, window.top, distance));
    window.right = max(window.right, __shfl_xor_sync(~0u, window.right, distance));
    window.bottom = max(window.bottom, __shfl_xor_sync(~0u, window.bottom, distance));
  }
  if (threadIdx.x % 32 == 0) {
    atomicMin(&shared.left, window.left);
    atomicMin(&shared.top, window.top);
    atomicMax(&shared.right, window.right);
    atomicMax(&shared.bottom, window.bottom);
  }
  __syncthreads();
}

// With a pitch of 4 modulo 8, the four corners differ in bits 0 and 2 of their cell. Each lane
// starts at the corner that matches those bits of its own number, so at most two lanes meet in a
// bank.
__device__ Corners find_corners(const Taps& x, const Taps& y, const Window& window, int pitch,
                                int zero_cell) {
  Corners corners;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int column = x.index[i % 2], row = y.index[i / 2];
    const bool inside = (column | row) >= 0;
    corners.cell[i] = inside ? (row - window.top) * pitch + column - window.left : zero_cell;
    corners.weight[i] = x.weight[i % 2] * y.weight[i / 2];
  }
  const bool odd = (corners.cell[0] ^ threadIdx.x) & 1;
  corners.swap_if(odd, 0, 1);
  corners.swap_if(odd, 2, 3);
  corners.swap_if((corners.cell[0] ^ threadIdx.x) & 4, 0, 2);
  corners.swap_if((corners.cell[1] ^ threadIdx.x) & 4, 1, 3);
  return corners;
}

// Turns channels of pixels into pixels of channels. Neighbouring lanes store their cells in
// different orders, so that eight of them cover all banks.
template <typename T>
__device__ void store_strip(uint4* cells, const Strip<T> (&strips)[kFullPack<T>]) {
  Pack<T, kStrip> channels[kFullPack<T>];
  memcpy(channels, strips, sizeof(channels));
  uint4 pixels[kStrip];
#pragma unroll
  for (int i = 0; i < kStrip; ++i) {
    Pack<T, kFullPack<T>> cell;
#pragma unroll
    for (int j = 0; j < kFullPack<T>; ++j) cell.item[j] = channels[j].item[i];
    memcpy(&pixels[i], &cell, sizeof(cell));
  }
  const int order = threadIdx.x / 2 % kStrip;
  const auto swap_if = [&](bool condition, int i, int j) {
    const uint4 a = pixels[i], b = pixels[j];
    pixels[i] = {condition ? b.x : a.x, condition ? b.y : a.y, condition ? b.z : a.z,
                 condition ? b.w : a.w};
    pixels[j] = {condition ? a.x : b.x, condition ? a.y : b.y, condition ? a.z : b.z,
                 condition ? a.w : b.w};
  };
  swap_if(order & 1, 0, 1);
  swap_if(order & 1, 2, 3);
  swap_if(order & 2, 0, 2);
  swap_if(order & 2, 1, 3);
#pragma unroll
  for (int i = 0; i < kStrip; ++i) cells[i ^ order] = pixels[i];
}

template <typename T>
__device__ Pack<T, kFullPack<T>> blend(const uint4* cells, const Corners& corners) {
  float sums[kFullPack<T>] = {};
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const uint4 bits = cells[corners.cell[k]];
    Pack<T, kFullPack<T>> cell;
    memcpy(&cell, &bits, sizeof(bits));
#pragma unroll
    for (int j = 0; j < kFullPack<T>; ++j)
      sums[j] += corners.weight[k] * static_cast<float>(cell.item[j]);
  }
  return round_pack<T>(sums);
}

template <typename T, typename P = Policy<T>>
__global__ void __launch_bounds__(P::kThreads, 1)
    staged_kernel(const __grid_constant__ Problem p, Divisor tile_columns, Divisor tile_rows,
                  int block_channels) {
  constexpr int kDepth = kFullPack<T>;
  extern __shared__ uint4 cells[];
  __shared__ Window shared_window;

  uint32_t image = blockIdx.x;
  const int column = tile_columns.split(image) * P::kWidth + threadIdx.x % P::kWidth;
  const int first_row = tile_rows.split(image) * P::kHeight + threadIdx.x / P::kWidth;
  const int begin = blockIdx.y * block_channels, end = min(begin + block_channels, p.channels);
  const auto exists = [&](int i) {
    return column < p.columns && first_row + i * P::kRowStep < p.rows;
  };
  const auto point = [&](int i) {
    return (image * p.rows + first_row + i * P::kRowStep) * p.columns + column;
  };

  Window window = {INT_MAX, INT_MAX, -1, -1};
  if (threadIdx.x == 0) {
    shared_window = window;
    cells[P::kCells] = {};
  }
  __syncthreads();
  Taps x[P::kPoints], y[P::kPoints];
#pragma unroll
  for (int i = 0; i < P::kPoints; ++i) {
    x[i] = y[i] = {{-1, -1}, {}, {}};
    if (exists(i)) {
      x[i] = p.taps<T, 2>(point(i), 2, 0);
      y[i] = p.taps<T, 2>(point(i), 2, 1);
    }
    include(window, x[i], y[i]);
  }
  merge_across_block(window, shared_window);
  window = shared_window;

  window.left -= window.left % kStrip;
  const int width = window.right - window.left + 1, height = window.bottom - window.top + 1;
  const int pitch = (width + 3) / 8 * 8 + 4;
  // The launch has checked that a cell's channels lie within 31 bits of each other.
  const int from_step = static_cast<int>(p.x.channel_stride);
  const int to_step = static_cast<int>(p.y.channel_stride);
  const T* from = p.x.at<const T>(image, begin);
  T* to = p.y.at<T>(image, begin) + int64_t{first_row} * p.columns + column;

  if (window.right < 0 || int64_t{pitch} * height > P::kCells) {
    Footprint<2, 2> footprints[P::kPoints];
#pragma unroll
    for (int i = 0; i < P::kPoints; ++i)
      footprints[i] = Footprint<2, 2>::of<T>(p, exists(i) ? point(i) : 0);
    for (int c = begin; c < end; ++c, from += from_step, to += to_step) {
      T values[P::kPoints];
#pragma unroll
      for (int i = 0; i < P::kPoints; ++i)
        values[i] = footprints[i].template blend<1>(from).item[0];
#pragma unroll
      for (int i = 0; i < P::kPoints; ++i) {
        if (exists(i)) to[i * P::kRowStep * p.columns] = values[i];
      }
    }
    return;
  }

  // Negative for a strip outside the window.
  int offsets[P::kStrips];
#pragma unroll
  for (int i = 0; i < P::kStrips; ++i) {
    const int cell = (threadIdx.x + i * P::kThreads) * kStrip, row = cell / pitch,
              left = cell % pitch;
    offsets[i] =
        row < height && left < width ? (window.top + row) * p.size[0] + window.left + left : -1;
  }
  // The next channels travel while the present ones are blended.
  Strip<T> strips[P::kStrips][kDepth] = {};
  const auto fetch = [&](int c) {
#pragma unroll
    for (int i = 0; i < P::kStrips; ++i) {
#pragma unroll
      for (int j = 0; j < kDepth; ++j) {
        if (offsets[i] < 0 || c + j >= end) continue;
        strips[i][j] =
            __ldg(reinterpret_cast<const Strip<T>*>(from + (offsets[i] + j * from_step)));
      }
    }
    from += kDepth * from_step;
  };
  fetch(begin);
  Corners corners[P::kPoints];
#pragma unroll
  for (int i = 0; i < P::kPoints; ++i)
    corners[i] = find_corners(x[i], y[i], window, pitch, P::kCells);

  for (int c = begin; c < end; c += kDepth, to += kDepth * to_step) {
#pragma unroll
    for (int i = 0; i < P::kStrips; ++i) {
      if (offsets[i] >= 0)
        store_strip<T>(cells + (threadIdx.x + i * P::kThreads) * kStrip, strips[i]);
    }
    fetch(c + kDepth);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < P::kPoints; ++i) {
      if (!exists(i)) continue;
      const Pack<T, kDepth> result = blend<T>(cells, corners[i]);
#pragma unroll
      for (int j = 0; j < kDepth; ++j) {
        // Streaming stores leave the cache to the borders that neighbouring windows share.
        if (c + j < end) __stcs(to + (i * P::kRowStep * p.columns + j * to_step), result.item[j]);
      }
    }
    __syncthreads();
  }
}

template <typename T, typename P = Policy<T>>
Status launch(const Call& call, const Problem& p) {
  constexpr int kBytes = (P::kCells + 1) * sizeof(uint4);
  const DeviceFacts device = device_facts();
  if (kBytes + static_cast<int>(sizeof(Window)) > device.shared_bytes) return Status::declined();
  const Divisor tile_columns(divide_up(p.columns, P::kWidth)),
      tile_rows(divide_up(p.rows, P::kHeight));
  const int tiles =
      p.points / p.points_per_image.value() * tile_columns.value() * tile_rows.value();
  const int channels =
      channels_per_block(p.channels, kFullPack<T>, tiles, device.multiprocessors * 9 / 10);
  GRAFT_TRY(allow_shared_memory(staged_kernel<T, P>, kBytes));
  staged_kernel<T, P>
      <<<dim3(tiles, divide_up(p.channels, channels)), P::kThreads, kBytes, call.stream>>>(
          p, tile_columns, tile_rows, channels);
  return check_launch();
}

}  // namespace

Status run_staged(const Call& call, const Problem& p, DType type, Launched& launched) {
  const auto planar = [](const Planes& planes) {
    return planes.pixel_stride == 1 && planes.channel_stride >= 0 &&
           planes.channel_stride < INT32_MAX / 16;
  };
  const bool whole_strips = reinterpret_cast<uintptr_t>(p.x.data) % 16 == 0 &&
                            p.size[0] % kStrip == 0 && p.x.channel_stride % kStrip == 0 &&
                            p.x.image_stride % kStrip == 0;
  // Little work does not repay the search for the window, and narrow maps leave tiles empty.
  const bool large = p.channels >= 8 && p.columns >= 48 && p.rows >= 24 &&
                     int64_t{p.points} * p.channels >= 1 << 21;
  if (!planar(p.x) || !planar(p.y) || !whole_strips || !large) return Status::declined();
  launched = {"grid_sample_staged"};
  return with_tuned_type(type, [&](auto zero) { return launch<decltype(zero)>(call, p); });
}

}  // namespace trtgraft::grid_sample
