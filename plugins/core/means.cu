#include "core/means.cuh"

#include <algorithm>

#include "core/for_each.cuh"
#include "core/pack.cuh"
#include "core/warp.cuh"

namespace trtgraft {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kLoadsInFlight = 8;
// Channels-last: the packs of a pixel that a block takes, which fill a cache line.
constexpr int kMostColumns = 8;
// These bound the workspace, and the work of adding the parts up.
constexpr int kLeastChunk = 1024, kMostParts = 512;
// For each multiprocessor. It holds them all at once, so none waits for a second wave.
constexpr int kBlocks = 4;

struct Average {
  Tensor x, mean;
  int64_t pixels;

  // A channel's elements have consecutive numbers.
  GRAFT_HD void operator()(int64_t plane) const {
    double sum = 0;
    for (int64_t i = 0; i < pixels; ++i) sum += load<double>(x, x.offset_of(plane * pixels + i));
    store(mean, mean.offset_of(plane), sum / pixels);
  }
};

struct Plan {
  const void* x;
  PartialSums to;
  // Of an image, and of one part of it.
  int pixels, chunk;
  // Channels-last. The columns are a power of two.
  int stride, columns, slabs;
};

// Adds up the packs at x + i * step, for each i from `first` to below `end`, `every` apart.
template <typename T, int N>
__device__ __forceinline__ void add_packs(const T* x, int64_t step, int first, int end, int every,
                                          float (&sums)[N]) {
#pragma unroll 1
  for (int start = first; start < end; start += kLoadsInFlight * every) {
    Pack<T, N> packs[kLoadsInFlight];
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      const int at = start + k * every;
      packs[k] = at < end ? load_pack<N>(x + at * step) : zero_pack<T, N>();
    }
#pragma unroll
    for (int k = 0; k < kLoadsInFlight * N; ++k) {
      sums[k % N] += static_cast<float>(packs[k / N].item[k % N]);
    }
  }
}

// A warp takes one part of one channel.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads, kBlocks) sum_linear(const __grid_constant__ Plan p) {
  const uint32_t warp = blockIdx.x * kWarps + warp_index(), channels = p.to.mean.shape[1];
  const uint32_t part = warp % p.to.parts, plane = warp / p.to.parts;
  if (plane / channels >= p.to.mean.shape[0]) return;
  const int first = part * p.chunk;
  float sums[N] = {}, sum = 0;
  add_packs(static_cast<const T*>(p.x) + int64_t{plane} * p.pixels + first, N, lane_index(),
            min(p.chunk, p.pixels - first) / N, kWarp, sums);
  for (float each : sums) sum += each;
  sum = warp_sum(sum);
  if (lane_index() == 0) put_sum(p.to, plane / channels, part, plane % channels, sum);
}

// A block takes one part of a slab of channels, in rows of threads.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads, kBlocks)
    sum_channels_last(const __grid_constant__ Plan p) {
  __shared__ float totals[kWarps][kMostColumns * N];
  const int slab = blockIdx.x % p.slabs, part = blockIdx.x / p.slabs % p.to.parts;
  const int64_t image = blockIdx.x / p.slabs / p.to.parts;
  const int channels = p.to.mean.shape[1], first_channel = slab * p.columns * N;
  const int channel = first_channel + threadIdx.x % p.columns * N, first = part * p.chunk;
  float sums[N] = {};
  add_packs(static_cast<const T*>(p.x) + (image * p.pixels + first) * p.stride + channel, p.stride,
            threadIdx.x / p.columns, channel < channels ? min(p.chunk, p.pixels - first) : 0,
            kThreads / p.columns, sums);
  for (int bit = p.columns; bit < kWarp; bit *= 2) {
    for (float& sum : sums) sum += __shfl_xor_sync(~0u, sum, bit);
  }
  if (lane_index() < p.columns) {
#pragma unroll
    for (int i = 0; i < N; ++i) totals[warp_index()][lane_index() * N + i] = sums[i];
  }
  __syncthreads();

  const int own = threadIdx.x;
  if (own >= p.columns * N || first_channel + own >= channels) return;
  float sum = 0;
  for (const auto& row : totals) sum += row[own];
  put_sum(p.to, image, part, first_channel + own, sum);
}

void lay_columns(Plan& p, int pack, int most) {
  const int packs = divide_up(p.to.mean.shape[1], pack);
  for (p.columns = 1; p.columns < std::min(packs, most);) p.columns *= 2;
  p.slabs = divide_up(packs, p.columns);
}

int64_t pixels_of(const Tensor& x) { return x.size() / x.shape[0] / x.shape[1]; }

int64_t most_parts(const Tensor& x) {
  return std::clamp<int64_t>(pixels_of(x) / kLeastChunk, 1, kMostParts);
}

template <typename T, int N>
Status launch(const Call& call, const Tensor& x, const Tensor& mean, bool linear) {
  Plan p{};
  p.x = x.data;
  p.pixels = pixels_of(x);
  p.stride = x.pixel_stride();
  p.to = {mean, static_cast<float*>(call.workspace), 1, 1.0f / p.pixels};
  lay_columns(p, N, kMostColumns);
  const int64_t lines = x.shape[0] * (linear ? x.shape[1] : p.slabs);
  const int per_block = linear ? kWarps : 1;
  const int64_t workers = device_facts().multiprocessors * kBlocks * per_block;
  p.chunk =
      round_up(divide_up(p.pixels, std::clamp<int64_t>(workers / lines, 1, most_parts(x))), N);
  p.to.parts = divide_up(p.pixels, p.chunk);
  const unsigned blocks = divide_up(lines * p.to.parts, per_block);
  const auto kernel = linear ? sum_linear<T, N> : sum_channels_last<T, N>;
  kernel<<<blocks, kThreads, 0, call.stream>>>(p);
  GRAFT_TRY(check_launch());
  return finish_means(call, p.to);
}

}  // namespace

Status finish_means(const Call& call, const PartialSums& partial) {
  if (partial.parts == 1) return {};
  constexpr int kPack = kFullPack<float>;
  Plan p{};
  p.x = partial.sums;
  p.pixels = p.chunk = partial.parts;
  p.stride = PartialSums::pitch(partial.mean.shape[1]);
  p.to = {partial.mean, nullptr, 1, partial.share};
  // Narrow slabs, of one sector, give many parts to more threads.
  lay_columns(p, kPack, partial.parts > kThreads ? 2 : kMostColumns);
  const unsigned blocks = partial.mean.shape[0] * p.slabs;
  sum_channels_last<float, kPack><<<blocks, kThreads, 0, call.stream>>>(p);
  return check_launch();
}

Status average_generic(const Call& call, const Tensor& x, const Tensor& mean) {
  return for_each(call, mean.size(), pixels_of(x), Average{x, mean, pixels_of(x)});
}

Status average_tuned(const Call& call, const Tensor& x, const Tensor& mean, Launched& launched) {
  constexpr int64_t kLimit = 1 << 30;
  const bool linear = x.is_linear();
  const int64_t pixels = pixels_of(x);
  if (!(linear || x.is_channels_last()) || pixels == 0 ||
      std::max({pixels, mean.size(), x.pixel_stride()}) > kLimit) {
    return Status::declined();
  }
  return with_tuned_type(x.type, [&](auto element) {
    using T = decltype(element);
    const bool packed =
        (linear ? pixels : x.pixel_stride()) % kFullPack<T> == 0 && x.is_aligned(16);
    launched.kernel = linear ? (packed ? "linear_packs" : "linear")
                             : (packed ? "channels_last_packs" : "channels_last");
    return packed ? launch<T, kFullPack<T>>(call, x, mean, linear)
                  : launch<T, 1>(call, x, mean, linear);
  });
}

size_t average_workspace_size(const Tensor& x) { return PartialSums::bytes(x, most_parts(x)); }

}  // namespace trtgraft
