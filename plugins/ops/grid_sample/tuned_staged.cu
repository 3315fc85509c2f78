// Bilinear sampling of planar feature maps through shared memory.
//
// A warp that gathers from global memory pays for every cache line that its lanes touch, once per
// channel. Here a block finds the window that its tile of points reads, and copies it to shared
// memory a few channels at a time, as 16-byte cells. One load then fetches several channels.

#include <algorithm>
#include <climits>
#include <cstdlib>

#include "ops/grid_sample/tuned.cuh"

namespace trtgraft::grid_sample {
namespace {

template <int Width, int Height, int Threads, int Cells, int Blocks, int Batch>
struct Policy {
  static constexpr int kWidth = Width, kHeight = Height, kThreads = Threads;
  // The largest window. A tile whose points spread further gathers from global memory.
  static constexpr int kCells = Cells;
  static constexpr int kBlocksPerMultiprocessor = Blocks;
  // Loads that a thread has in flight while it fills the window.
  static constexpr int kBatch = Batch;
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

template <typename T, typename P>
__global__ void __launch_bounds__(P::kThreads, P::kBlocksPerMultiprocessor)
    staged_kernel(const __grid_constant__ Problem p, Divisor tile_columns, Divisor tile_rows,
                  int block_channels) {
  constexpr int kDepth = kFullPack<T>;
  using Cell = Pack<T, kDepth>;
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

  const int width = window.right - window.left + 1, height = window.bottom - window.top + 1;
  const int pitch = (width + 3) / 8 * 8 + 4;
  if (window.right < 0 || int64_t{pitch} * height > P::kCells) {
#pragma unroll 1
    for (int i = 0; i < P::kPoints && exists(i); ++i) {
      Footprint<2, 2>::of<T>(p, point(i)).template sample_channels<T>(p, point(i), begin, end);
    }
    return;
  }
  Corners corners[P::kPoints];
#pragma unroll
  for (int i = 0; i < P::kPoints; ++i)
    corners[i] = find_corners(x[i], y[i], window, pitch, P::kCells);

  // Exact for the few thousand cells of a window.
  const unsigned reciprocal = 0xFFFFFFFFu / pitch + 1;
  const int cell_count = pitch * height;
  const T* from = p.x.at<const T>(image, begin) + window.top * p.size[0] + window.left;
  T* to = p.y.at<T>(image, begin) + int64_t{first_row} * p.columns + column;
  // The launch has checked that a cell's channels lie within 31 bits of each other.
  const int from_step = static_cast<int>(p.x.channel_stride);
  const int to_step = static_cast<int>(p.y.channel_stride);
  for (int c = begin; c < end; c += kDepth, from += kDepth * from_step, to += kDepth * to_step) {
    const int depth = min(kDepth, end - c);
    constexpr int kCellBatch = P::kBatch / kDepth;
#pragma unroll 1
    for (int first = threadIdx.x; first < cell_count; first += kCellBatch * P::kThreads) {
      Cell loaded[kCellBatch];
#pragma unroll
      for (int i = 0; i < kCellBatch; ++i) {
        const int cell = min(first + i * P::kThreads, cell_count - 1);
        const int row = __umulhi(cell, reciprocal);
        const int offset = row * p.size[0] + min(cell - row * pitch, width - 1);
#pragma unroll
        for (int j = 0; j < kDepth; ++j) {
          loaded[i].item[j] = load_pack<1>(from + (offset + min(j, depth - 1) * from_step)).item[0];
        }
      }
#pragma unroll
      for (int i = 0; i < kCellBatch; ++i) {
        const int cell = first + i * P::kThreads;
        if (cell < cell_count) store_pack(reinterpret_cast<T*>(cells + cell), loaded[i]);
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < P::kPoints; ++i) {
      if (!exists(i)) continue;
      float sums[kDepth] = {};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const uint4 bits = cells[corners[i].cell[k]];
        Cell cell;
        memcpy(&cell, &bits, sizeof(bits));
#pragma unroll
        for (int j = 0; j < kDepth; ++j) {
          sums[j] += corners[i].weight[k] * static_cast<float>(cell.item[j]);
        }
      }
      const Cell result = round_pack<T>(sums);
#pragma unroll
      for (int j = 0; j < kDepth; ++j) {
        if (j < depth) to[i * P::kRowStep * p.columns + j * to_step] = result.item[j];
      }
    }
    __syncthreads();
  }
}

template <typename T, typename P>
Status launch(const Call& call, const Problem& p, int waves) {
  constexpr int kBytes = (P::kCells + 1) * sizeof(uint4);
  const DeviceFacts device = device_facts();
  if (kBytes + static_cast<int>(sizeof(Window)) > device.shared_bytes) return Status::declined();
  const Divisor tile_columns(divide_up(p.columns, P::kWidth)),
      tile_rows(divide_up(p.rows, P::kHeight));
  const int tiles =
      p.points / p.points_per_image.value() * tile_columns.value() * tile_rows.value();
  const int resident = device.multiprocessors * P::kBlocksPerMultiprocessor;
  const int channels =
      channels_per_block(p.channels, kFullPack<T>, tiles, waves * resident * 9 / 10);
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
  // Few channels do not repay the search for the window, and narrow maps leave tiles empty.
  if (!planar(p.x) || !planar(p.y) || p.channels < 8 || p.columns < 48 || p.rows < 24) {
    return Status::declined();
  }
  launched = {"grid_sample_staged"};
  return with_tuned_type(type, [&](auto zero) {
    using T = decltype(zero);
#ifdef GRAFT_SWEEP
    const int variant = std::atoi(std::getenv("VARIANT")), waves = std::atoi(std::getenv("WAVES"));
    if constexpr (!std::is_same_v<T, __nv_bfloat16>) {
      if (variant == 0) return Status::declined();
      if (variant == 1) return launch<T, Policy<64, 32, 512, 4600, 2, 16>>(call, p, waves);
      if (variant == 2) return launch<T, Policy<32, 32, 256, 3000, 4, 16>>(call, p, waves);
      if (variant == 3) return launch<T, Policy<32, 32, 256, 3000, 3, 32>>(call, p, waves);
      if (variant == 4) return launch<T, Policy<32, 32, 512, 3000, 3, 16>>(call, p, waves);
      if (variant == 5) return launch<T, Policy<64, 32, 256, 4600, 2, 56>>(call, p, waves);
      if (variant == 6) return launch<T, Policy<64, 64, 1024, 7200, 1, 24>>(call, p, waves);
    }
#endif
    return launch<T, Policy<32, 32, 256, 3000, 4, 16>>(call, p, 1);
  });
}

}  // namespace trtgraft::grid_sample
