// Kernels that gather straight from global memory, and the choice between all forward kernels.

#include <algorithm>

#include "ops/grid_sample/tuned.cuh"

namespace trtgraft::grid_sample {
namespace {

constexpr int kThreads = 256;
// Up to here a thread per point writes as well as a thread per channel.
constexpr int kFewChannels = 4;

// A thread per point. For images, for huge batches of tiny maps, and for any strides.
template <typename T, typename Pixels>
__global__ void __launch_bounds__(kThreads)
    per_point_kernel(const __grid_constant__ Problem p, int block_channels) {
  const int point = blockIdx.x * kThreads + threadIdx.x;
  if (point >= p.points) return;
  const int begin = blockIdx.y * block_channels;
  Pixels::template of<T>(p, point).template sample_channels<T>(
      p, point, begin, min(begin + block_channels, p.channels));
}

// All points of the batch as rows, cut into tiles whose pixels overlap in the cache.
struct Tiling {
  int rows, columns;
  int width_bits, points;
  Divisor tiles_per_row, packs;
};

// For channels-last. A thread per point finds the pixels, then a thread per pack blends them.
template <typename T, typename Pixels, int kWidth>
__global__ void __launch_bounds__(kThreads)
    per_pack_kernel(const __grid_constant__ Problem p, const Tiling tiling) {
  __shared__ Pixels footprints[kThreads];
  __shared__ const T* sources[kThreads];
  __shared__ T* targets[kThreads];

  if (static_cast<int>(threadIdx.x) < tiling.points) {
    uint32_t tile_row = blockIdx.x;
    const uint32_t tile_column = tiling.tiles_per_row.split(tile_row);
    const int column = (tile_column << tiling.width_bits) + threadIdx.x % (1 << tiling.width_bits);
    const int row = (tile_row * tiling.points + threadIdx.x) >> tiling.width_bits;
    targets[threadIdx.x] = nullptr;
    if (row < tiling.rows && column < tiling.columns) {
      uint32_t point = row * tiling.columns + column;
      footprints[threadIdx.x] = Pixels::template of<T>(p, point);
      const uint32_t pixel = p.points_per_image.split(point);
      sources[threadIdx.x] = p.x.at<const T>(point);
      targets[threadIdx.x] = p.y.at<T>(point) + pixel * p.y.pixel_stride;
    }
  }
  __syncthreads();

  const int items = tiling.points * tiling.packs.value();
#pragma unroll 2
  for (int item = threadIdx.x; item < items; item += kThreads) {
    uint32_t slot = item;
    const int channel = tiling.packs.split(slot) * kWidth;
    if (!targets[slot]) continue;
    const Pixels footprint = footprints[slot];
    Pack<T, kWidth> pack = footprint.template blend<kWidth>(sources[slot] + channel);
    if (channel + kWidth > p.channels) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (channel + i >= p.channels) pack.item[i] = T(0.0f);
      }
    }
    store_pack(targets[slot] + channel, pack);
  }
}

bool has_whole_packs(const Tensor& tensor, const Planes& planes, int width) {
  return tensor.is_aligned(16) && tensor.pixel_stride() % width == 0 &&
         (planes.pixel_stride % width == 0 || tensor.size() == tensor.shape[0] * tensor.shape[1]) &&
         (planes.image_stride % width == 0 || tensor.shape[0] == 1);
}

template <typename T, typename Pixels, int kWidth>
Status launch_per_pack(const Call& call, const Problem& p) {
  const int packs = divide_up(p.channels, kWidth);
  const int64_t wanted_blocks = 8 * device_facts().multiprocessors;
  Tiling tiling;
  tiling.packs = Divisor(packs);
  tiling.points = kThreads;
  while (tiling.points > 1 && tiling.points * packs >= 2 * kThreads &&
         (tiling.points * packs > 8 * kThreads || p.points / tiling.points < wanted_blocks)) {
    tiling.points /= 2;
  }
  // Narrow rows would leave much of a tile empty, so they count as one long row.
  const bool flat = p.columns < 64 && p.columns % 16 != 0;
  tiling.columns = flat ? p.points : p.columns;
  tiling.rows = p.points / tiling.columns;
  const int width = flat || tiling.rows < 16 ? tiling.points : std::min(tiling.points, 16);
  tiling.width_bits = __builtin_ctz(width);
  tiling.tiles_per_row = Divisor(divide_up(tiling.columns, width));
  const unsigned blocks =
      tiling.tiles_per_row.value() * divide_up(tiling.rows, tiling.points / width);
  per_pack_kernel<T, Pixels, kWidth><<<blocks, kThreads, 0, call.stream>>>(p, tiling);
  return check_launch();
}

template <typename T, typename Pixels>
Status launch(const Call& call, const Geometry& g, const Problem& p, Launched& launched) {
  constexpr int kWidth = kFullPack<T>;
  if (p.x.channel_stride == 1 && p.y.channel_stride == 1) {
    if (has_whole_packs(g.x, p.x, kWidth) && has_whole_packs(g.y, p.y, kWidth)) {
      launched = {"grid_sample_packs", g.y.channel_padding < kWidth};
      return launch_per_pack<T, Pixels, kWidth>(call, p);
    }
    if (p.channels > kFewChannels) {
      launched = {"grid_sample_channels"};
      return launch_per_pack<T, Pixels, 1>(call, p);
    }
  }
  const int blocks = divide_up(p.points, kThreads);
  const int channels =
      channels_per_block(p.channels, 4, blocks, 16 * device_facts().multiprocessors);
  launched = {"grid_sample_points"};
  per_point_kernel<T, Pixels>
      <<<dim3(blocks, divide_up(p.channels, channels)), kThreads, 0, call.stream>>>(p, channels);
  return check_launch();
}

}  // namespace

Status run_tuned(const Call& call, const Geometry& g, Launched& launched) {
  Problem problem;
  if (!problem.read(g)) return Status::declined();
  if (g.dimensions() == 2 && g.sampling.mode == Mode::kLinear) {
    const Status status = run_staged(call, problem, g.x.type, launched);
    if (status.code() != Status::Code::kDeclined) return status;
  }
  return with_tuned_type(g.x.type, [&](auto zero) {
    return with_taps(g.sampling.mode, [&](auto taps) {
      using T = decltype(zero);
      constexpr int kTaps = decltype(taps)::value;
      if (g.dimensions() == 2) return launch<T, Footprint<2, kTaps>>(call, g, problem, launched);
      if constexpr (kTaps < 4) {
        return launch<T, Footprint<3, kTaps>>(call, g, problem, launched);
      } else {
        return Status::declined();
      }
    });
  });
}

}  // namespace trtgraft::grid_sample
