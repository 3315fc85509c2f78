// One cooperative launch in three steps. Each channel of each image is cut into chunks of pixels.
// `measure` finds each chunk's moments, `combine` those of each group, and `apply` writes the
// result as soon as its own groups are combined. What fits in shared memory stays there in between,
// and is read only once. All sums have a fixed order.

#include <cooperative_groups.h>

#include <algorithm>

#include "core/device.h"
#include "core/element.cuh"
#include "core/handoff.cuh"
#include "core/integer.h"
#include "core/prefetch.cuh"
#include "core/warp.cuh"
#include "ops/group_norm/geometry.h"
#include "ops/group_norm/walk.cuh"

namespace trtgraft::group_norm {
namespace {

// With three, registers spill, and channels-last data takes 9% longer on an H200.
constexpr int kResidentBlocks = 2;
// In pixels. The least bounds the workspace. The most bounds the digits that a chunk's variance
// loses when its first value is an outlier.
constexpr int kLeastChunk = 64, kMostChunk = 2048;

struct Plan {
  Geometry g;
  // Pixels in a chunk, and chunks in a channel.
  int chunk, chunks;
  // Channels-last: the packs of a pixel that a tile takes, and the tiles that a pixel needs.
  int width, slabs;
  // Channels-last: a tile merges the moments of 2^merged channels, for `combine` to read fewer.
  int merged;
  // A block takes one tile in each round.
  int tiles;
  // The most packs that a thread has of one tile, and how many it can keep in all.
  int packs, slots;
  // Of its group, that one pixel of the merged channels has.
  double share;
  // [N, C] and [N, C >> merged, chunks]
  Handoff* affines;
  Moments<float>* moments;

  __device__ int length_of(int index) const {
    return min(chunk, static_cast<int>(g.pixels) - index * chunk);
  }

  __device__ Affine<float> wait_for_affine(int64_t plane) const {
    const float4 values = affines[plane].wait();
    return {values.x, values.y, values.z};
  }

  // The block's shared memory beyond the slots.
  template <typename T>
  __device__ T* scratch() const {
    return reinterpret_cast<T*>(shared_memory() + slots * kSlotBytes);
  }

  __device__ Walk walk(int round, int64_t start, int step, int count) const {
    const int slot = min(round, slots) * packs;
    return {start, step, count, slot, max(min(count, slots - slot), 0)};
  }
};

// A warp takes a chunk of one channel, and a pack holds N of its pixels.
template <typename T, int N>
struct LinearTile {
  int64_t number, plane;
  int length;
  Walk walk;

  __device__ LinearTile(const Plan& p, int round) {
    const uint32_t warp = (round * gridDim.x + blockIdx.x) * kWarps + warp_index();
    const uint32_t index = warp % p.chunks;
    number = warp;
    plane = warp / p.chunks;
    const int64_t origin = plane * p.g.pixels + index * p.chunk;
    length = plane < p.g.x.shape[0] * p.g.x.shape[1] ? p.length_of(index) : 0;
    walk = p.walk(round, origin + lane_index() * N, kWarp * N,
                  divide_up(length / N - lane_index(), kWarp));
  }

  __device__ void measure(const Plan& p, Arrivals<T, N>& arrivals) const {
    if (length == 0) return;
    const T* x = p.g.x.as<const T>();
    const float first = __shfl_sync(~0u, arrivals.peek(x, walk), 0);
    float sum = 0, squares = 0;
    arrivals.read(x, walk, [&](int, float value) {
      sum += value - first;
      squares += (value - first) * (value - first);
    });
    const auto moments = Moments<float>::around(first, warp_sum(sum), warp_sum(squares), length);
    if (lane_index() == 0) p.moments[number] = moments;
  }

  __device__ void apply(const Plan& p) const {
    if (length == 0) return;
    const Affine<float> affine = p.wait_for_affine(plane);
    write_packs<T, N>(p.g, walk, [&](int, float x) { return affine(x); });
  }
};

// A block takes a chunk of up to kWarp packs of channels, in rows of threads.
template <typename T, int N>
struct ChannelsLastTile {
  int64_t first_plane, origin;
  int index, length, first_channel, channel;
  Walk walk;

  __device__ ChannelsLastTile(const Plan& p, int round) {
    const int channels = p.g.x.shape[1], stride = channels + p.g.x.channel_padding;
    const uint32_t tile = round * gridDim.x + blockIdx.x;
    const int64_t image = tile / p.slabs / p.chunks;
    const int row = threadIdx.x / p.width, rows = kThreads / p.width;
    index = tile / p.slabs % p.chunks;
    length = p.length_of(index);
    first_plane = image * channels;
    first_channel = tile % p.slabs * p.width * N;
    channel = first_channel + threadIdx.x % p.width * N;
    origin = (image * p.g.pixels + index * p.chunk) * stride;
    walk = p.walk(round, origin + row * stride + channel, rows * stride,
                  row < rows && channel < channels ? divide_up(length - row, rows) : 0);
  }

  __device__ void measure(const Plan& p, Arrivals<T, N>& arrivals) const {
    static_assert(kWarp * N <= kThreads, "each of a tile's channels needs a thread");
    const T* x = p.g.x.as<const T>();
    const int column = threadIdx.x, summed = first_channel + column;
    const bool sums = column < p.width * N && summed < p.g.x.shape[1];
    const T first = sums ? x[origin + summed] : T{};
    const auto firsts = walk.count > 0 ? load_pack<N>(x + origin + channel) : zero_pack<T, N>();
    float2 own[N] = {};
    arrivals.read(x, walk, [&](int i, float value) {
      const float distance = value - static_cast<float>(firsts.item[i]);
      own[i].x += distance;
      own[i].y += distance * distance;
    });
    // A warp's first `width` lanes gather the sums of its later rows.
    for (int reach = p.width; reach < kWarp; reach *= 2) {
      for (float2& sums : own) {
        const float2 below = {__shfl_down_sync(~0u, sums.x, reach),
                              __shfl_down_sync(~0u, sums.y, reach)};
        if (lane_index() + reach < kWarp) sums = {sums.x + below.x, sums.y + below.y};
      }
    }
    // By warp, then by element of a pack, then by pack.
    float2* totals = p.scratch<float2>();
    __syncthreads();
    if (lane_index() < p.width) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        totals[(warp_index() * N + i) * p.width + threadIdx.x % p.width] = own[i];
    }
    __syncthreads();

    const unsigned summing = __ballot_sync(~0u, sums);
    if (!sums) return;
    float sum = 0, squares = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float2 total = totals[(warp * N + column % N) * p.width + column / N];
      sum += total.x;
      squares += total.y;
    }
    auto moments = Moments<float>::around(static_cast<float>(first), sum, squares, length);
#pragma unroll 1
    for (int bit = 1; bit < 1 << p.merged; bit *= 2) {
      const float half = (__shfl_xor_sync(summing, moments.mean, bit) - moments.mean) / 2;
      const float variance = __shfl_xor_sync(summing, moments.variance, bit);
      moments = {moments.mean + half, (moments.variance + variance) / 2 + half * half};
    }
    if (column & ((1 << p.merged) - 1)) return;
    p.moments[((first_plane + summed) >> p.merged) * p.chunks + index] = moments;
  }

  __device__ void apply(const Plan& p) const {
    // Every block of an image reads the same few lines, so each does so only once. A row for each
    // element of a pack spreads the threads over the banks.
    Affine<float>* staged = p.scratch<Affine<float>>();
    const int column = threadIdx.x, last_channel = p.g.x.shape[1] - 1;
    __syncthreads();
    if (column < p.width * N) {
      staged[column % N * p.width + column / N] =
          p.wait_for_affine(first_plane + min(first_channel + column, last_channel));
    }
    __syncthreads();
    Affine<float> affines[N];
#pragma unroll
    for (int i = 0; i < N; ++i) affines[i] = staged[i * p.width + threadIdx.x % p.width];
    write_packs<T, N>(p.g, walk, [&](int i, float x) { return affines[i](x); });
  }
};

// The whole grid waits while `combine` does. The workspace counts, since the cache reads a sector
// that was written in part from memory.
__device__ void prefetch_for_combining(const Plan& p, int64_t thread) {
  constexpr int kSectorBytes = 32;
  const char* sector = reinterpret_cast<const char*>(p.affines) + thread * kSectorBytes;
  const void* end = p.moments + (p.g.x.shape[0] * p.g.x.shape[1] >> p.merged) * p.chunks;
  if (sector < end) prefetch(sector);
  if (thread >= p.g.x.shape[1]) return;
  prefetch(p.g.scale.as<const float>() + thread * p.g.scale.stride[0]);
  prefetch(p.g.bias.as<const float>() + thread * p.g.bias.stride[0]);
}

// A block takes one group of one image.
__device__ void combine(const Plan& p, int64_t group) {
  __shared__ double2 totals[kWarps];
  const int size = static_cast<int>(p.g.x.shape[1]) / p.g.groups;
  const int64_t first_plane = group * size;
  const Moments<float>* parts = p.moments + (first_plane >> p.merged) * p.chunks;
  const int first_channel = static_cast<uint32_t>(group) % p.g.groups * size;
  const double origin = parts[0].mean;
  double sum = 0, squares = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < (size >> p.merged) * p.chunks; i += kThreads) {
    const Moments<float> part = parts[i];
    const double count = p.length_of(i % p.chunks), distance = part.mean - origin;
    sum += count * distance;
    squares += count * (part.variance + distance * distance);
  }
  const double2 total = {warp_sum(sum), warp_sum(squares)};
  __syncthreads();
  if (lane_index() == 0) totals[warp_index()] = total;
  __syncthreads();

  for (int i = threadIdx.x; i < size; i += kThreads) {
    sum = squares = 0;
    for (const double2& each : totals) {
      sum += each.x;
      squares += each.y;
    }
    const auto moments = Moments<double>::around(origin, sum * p.share, squares * p.share, 1);
    const Affine<float> affine = p.g.affine<float>(first_channel + i, moments);
    p.affines[first_plane + i].give({affine.mean, affine.gain, affine.bias, 0});
  }
}

template <template <typename, int> class Tile, typename T, int N>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    normalise(const __grid_constant__ Plan p) {
  const auto grid = cooperative_groups::this_grid();
  const int rounds = divide_up(p.tiles - static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
  const int64_t planes = p.g.x.shape[0] * p.g.x.shape[1];
#pragma unroll 1
  for (int64_t plane = grid.thread_rank(); plane < planes; plane += grid.num_threads()) {
    p.affines[plane].mark_empty();
  }
  prefetch_for_combining(p, grid.thread_rank());
  // Backwards, since the first rounds are kept, and the later ones must be read again.
  Arrivals<T, N> arrivals;
  const int kept_rounds = min(rounds, divide_up(p.slots, p.packs));
  // In rounds: how far the asking is ahead of the measuring.
  const int lead = max(kAhead / p.packs, 1);
  int unasked = kept_rounds - 1;
#pragma unroll 1
  for (int round = rounds - 1; round >= 0; --round) {
#pragma unroll 1
    for (; unasked >= max(round - lead, 0); --unasked) {
      arrivals.ask(p.g.x.as<const T>(), Tile<T, N>(p, unasked).walk);
    }
    Tile<T, N>(p, round).measure(p, arrivals);
  }
  grid.sync();
  const int64_t groups = p.g.x.shape[0] * p.g.groups;
#pragma unroll 1
  for (int64_t group = blockIdx.x; group < groups; group += gridDim.x) combine(p, group);
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) Tile<T, N>(p, round).apply(p);
}

// Cuts each of `lines` into chunks, in multiples of `unit` pixels, so that `workers` have about as
// many each.
void cut(Plan& p, int64_t lines, int64_t workers, int unit) {
  const int64_t rounds = divide_up(lines * divide_up<int64_t>(p.g.pixels, kMostChunk), workers);
  const int64_t even = divide_up(p.g.pixels, rounds * workers / lines);
  p.chunk = round_up(std::clamp<int64_t>(even, kLeastChunk, kMostChunk), unit);
  p.chunks = divide_up(p.g.pixels, p.chunk);
  p.packs = p.chunk / unit;
}

template <typename T, int N>
Status launch(const Call& call, const Geometry& g, bool linear) {
  const auto kernel = linear ? normalise<LinearTile, T, N> : normalise<ChannelsLastTile, T, N>;
  const DeviceFacts device = device_facts();
  cudaFuncAttributes attributes;
  GRAFT_TRY(allow_all_shared_memory(kernel, attributes));
  Plan p{};
  if (!linear) {
    const int packs = divide_up(g.x.shape[1], N);
    p.slabs = divide_up(packs, kWarp);
    p.width = divide_up(packs, p.slabs);
    // Merged channels lie in one group, one tile and one warp.
    p.merged = __builtin_ctzll(g.group_size() | (p.width * N) | kWarp);
  }
  const int scratch = kWarps * p.width * N * sizeof(float2);
  const int room = device.multiprocessor_shared_bytes / kResidentBlocks - scratch -
                   device.reserved_shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  const int most_slots = kKeeps<T, N> ? std::max(room, 0) / kSlotBytes : 0;
  // Blocks wait for each other, so there can be no more than run at once.
  int resident = 0;
  GRAFT_TRY(check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
      &resident, kernel, kThreads, most_slots * kSlotBytes + scratch)));
  const int workers = device.multiprocessors * std::clamp(resident, 1, kResidentBlocks);

  const int64_t images = g.x.shape[0], planes = images * g.x.shape[1];
  p.g = g;
  p.share = 1.0 / ((g.group_size() >> p.merged) * g.pixels);
  p.affines = static_cast<Handoff*>(call.workspace);
  p.moments = reinterpret_cast<Moments<float>*>(p.affines + planes);
  if (linear) {
    cut(p, planes, workers * kWarps, kWarp * N);
    p.tiles = divide_up(planes * p.chunks, kWarps);
  } else {
    cut(p, images * p.slabs, workers, kThreads / p.width);
    p.tiles = images * p.slabs * p.chunks;
  }
  p.slots = std::min<int64_t>(most_slots, int64_t{p.packs} * divide_up(p.tiles, workers));
  const int blocks = std::min<int64_t>(std::max<int64_t>(p.tiles, images * g.groups), workers);
  void* arguments[] = {&p};
  const cudaError_t error = cudaLaunchCooperativeKernel(
      kernel, blocks, kThreads, arguments, p.slots * kSlotBytes + scratch, call.stream);
  // A context may hold only some of the device's multiprocessors. Nothing has run then.
  if (error == cudaErrorCooperativeLaunchTooLarge || error == cudaErrorNotSupported) {
    cudaGetLastError();
    return Status::declined();
  }
  return check_cuda(error);
}

int64_t most_chunks(const Geometry& g) {
  return g.x.shape[0] * g.x.shape[1] * divide_up(g.pixels, kLeastChunk);
}

}  // namespace

size_t tuned_workspace_size(const Geometry& g) {
  return g.x.shape[0] * g.x.shape[1] * sizeof(Handoff) + most_chunks(g) * sizeof(Moments<float>);
}

Status launch_tuned(const Call& call, const Geometry& g, Launched& launched) {
  const bool linear = g.is_linear();
  // Numbers of pixels and of chunks, and offsets within a chunk, are ints.
  constexpr int64_t kLimit = 1 << 30;
  if (!(linear || g.is_channels_last()) || std::max(g.pixels, most_chunks(g)) > kLimit ||
      (!linear && g.x.pixel_stride() > kLimit / kMostChunk)) {
    return Status::declined();
  }
  return with_tuned_type(g.x.type, [&](auto element) {
    using T = decltype(element);
    const bool packed =
        (linear ? g.pixels : g.x.pixel_stride()) % kFullPack<T> == 0 && g.is_aligned();
    launched.kernel = linear ? (packed ? "linear_packs" : "linear")
                             : (packed ? "channels_last_packs" : "channels_last");
    return packed ? launch<T, kFullPack<T>>(call, g, linear) : launch<T, 1>(call, g, linear);
  });
}

}  // namespace trtgraft::group_norm
