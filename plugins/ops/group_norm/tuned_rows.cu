// Layer normalisation of each pixel's channels, which channels-last are a row in memory.

#include <algorithm>

#include "core/device.h"
#include "core/element.cuh"
#include "core/integer.h"
#include "core/pack.cuh"
#include "core/warp.cuh"
#include "ops/group_norm/geometry.h"

namespace trtgraft::group_norm {
namespace {

constexpr int kThreads = 128;
// A row gets as few lanes as leaves each at most this many packs, which are loaded together.
constexpr int kPacksPerLane = 3;
// The short rows that a lane has a pack of.
constexpr int kRowsPerLane = 4;
// The linear layout: the threads that share a pixel, and the channels that each should have.
constexpr int kMostSlices = 16, kUsualSlice = 32;
// Of the scale and the bias.
constexpr int kFloatPack = kFullPack<float>;

// Calls visit(channel, pack) for each of a lane's packs of a row.
template <typename T, int N, typename Visit>
__device__ __forceinline__ void visit_packs(const T* row, int first, int step, int end,
                                            Visit&& visit) {
  for (int start = first; start < end; start += kPacksPerLane * step) {
    Pack<T, N> packs[kPacksPerLane];
#pragma unroll
    for (int k = 0; k < kPacksPerLane; ++k) {
      packs[k] = load_pack<N>(row + min(start + k * step, end - N));
    }
#pragma unroll
    for (int k = 0; k < kPacksPerLane; ++k) {
      if (start + k * step < end) visit(start + k * step, packs[k]);
    }
  }
}

// A few lanes share a row, and read it for its mean, its variance and its result. Only the first
// read leaves the cache.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    normalise_rows(const __grid_constant__ Geometry g, int64_t rows, int lanes) {
  const int channels = g.x.shape[1], stride = channels + g.x.channel_padding;
  const int64_t row = int64_t{blockIdx.x} * (kThreads / lanes) + threadIdx.x / lanes;
  // Lanes past the last row have no packs, but take part in the shuffles.
  const int first = threadIdx.x % lanes * N, end = row < rows ? stride : 0;
  const T* x = g.x.as<const T>() + row * stride;
  const auto average = [&](auto&& term) {
    float sum = 0;
    visit_packs<T, N>(x, first, lanes * N, end, [&](int channel, const Pack<T, N>& pack) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (channel + i < channels) sum += term(static_cast<float>(pack.item[i]));
      }
    });
    return warp_sum(sum, lanes) / channels;
  };
  const float mean = average([](float value) { return value; });
  const float variance = average([&](float value) { return (value - mean) * (value - mean); });
  const float gain = rsqrtf(variance + static_cast<float>(g.epsilon));

  visit_packs<T, N>(x, first, lanes * N, end, [&](int channel, const Pack<T, N>& pack) {
    constexpr int kPart = std::min(N, kFloatPack);
    Pack<T, N> addend = {};
    if (g.addend.present()) addend = load_pack<N>(g.addend.as<const T>() + row * stride + channel);
    float values[N];
#pragma unroll
    for (int part = 0; part < N; part += kPart) {
      const int at = min(channel + part, channels - kPart);
      const auto scale = load_pack<kPart>(g.scale.as<const float>() + at);
      const auto bias = load_pack<kPart>(g.bias.as<const float>() + at);
#pragma unroll
      for (int i = 0; i < kPart; ++i) {
        const float value = static_cast<float>(pack.item[part + i]);
        values[part + i] = (value - mean) * gain * scale.item[i] + bias.item[i];
      }
    }
    g.finish(values, [&](int i) { return static_cast<float>(addend.item[i]); });
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = channel + i < channels ? values[i] : 0;
    write_pack(g.y.as<T>() + row * stride + channel, round_pack<T>(values));
  });
}

// Rows of at most kWarp whole packs, with no padding. They are read once, and stay in registers.
template <typename T, int N = kFullPack<T>>
__global__ void __launch_bounds__(kThreads)
    normalise_short_rows(const __grid_constant__ Geometry g, int64_t rows, int lanes_log2) {
  const int channels = g.x.shape[1], lanes = 1 << lanes_log2, step = kThreads >> lanes_log2;
  const int wanted = (threadIdx.x & (lanes - 1)) * N, channel = min(wanted, channels - N);
  const int64_t first_row = int64_t{blockIdx.x} * kRowsPerLane * step + (threadIdx.x >> lanes_log2);
  // Lanes with no pack hold zeros, and take part in the shuffles.
  const auto has = [&](int k) { return wanted < channels && first_row + k * step < rows; };
  const auto offset = [&](int k) { return first_row * channels + (k * step * channels + channel); };
  Pack<T, N> packs[kRowsPerLane], addends[kRowsPerLane] = {};
#pragma unroll
  for (int k = 0; k < kRowsPerLane; ++k) {
    packs[k] = has(k) ? load_pack<N>(g.x.as<const T>() + offset(k)) : zero_pack<T, N>();
    if (g.addend.present() && has(k)) addends[k] = load_pack<N>(g.addend.as<const T>() + offset(k));
  }
  Pack<float, kFloatPack> scales[N / kFloatPack], biases[N / kFloatPack];
#pragma unroll
  for (int i = 0; i < N / kFloatPack; ++i) {
    scales[i] = load_pack<kFloatPack>(g.scale.as<const float>() + channel + i * kFloatPack);
    biases[i] = load_pack<kFloatPack>(g.bias.as<const float>() + channel + i * kFloatPack);
  }
  const float share = __frcp_rn(channels), epsilon = g.epsilon;
#pragma unroll
  for (int k = 0; k < kRowsPerLane; ++k) {
    float values[N], sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += values[i] = static_cast<float>(packs[k].item[i]);
    const float mean = warp_sum(sum, lanes) * share;
    for (float& value : values) {
      value -= mean;
      squares += value * value;
    }
    const float gain = rsqrtf(warp_sum(wanted < channels ? squares : 0, lanes) * share + epsilon);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = values[i] * gain * scales[i / kFloatPack].item[i % kFloatPack] +
                  biases[i / kFloatPack].item[i % kFloatPack];
    }
    g.finish(values, [&](int i) { return static_cast<float>(addends[k].item[i]); });
    if (has(k)) write_pack(g.y.as<T>() + offset(k), round_pack<T>(values));
  }
}

// The linear layout. A block's columns are pixels, and its rows are slices of their channels. A
// thread reads its slice twice.
template <typename T>
__global__ void __launch_bounds__(kWarp* kMostSlices)
    normalise_planes(const __grid_constant__ Geometry g, int64_t rows, int slice) {
  __shared__ float2 parts[kWarp * kMostSlices];
  // Threads past the last pixel repeat it, and write nothing.
  const uint32_t wanted = blockIdx.x * blockDim.x + threadIdx.x, pixels = g.pixels;
  const uint32_t row = min(wanted, static_cast<uint32_t>(rows - 1));
  const int channels = g.x.shape[1], begin = threadIdx.y * slice;
  const int end = min(begin + slice, channels);
  const int64_t first = int64_t{row / pixels} * channels * pixels + row % pixels;
  const auto at = [&](const Tensor& tensor, int channel) {
    return static_cast<float>(
        load_pack<1>(tensor.as<const T>() + first + channel * g.pixels).item[0]);
  };
  // Welford's running mean and sum of squared distances, and then Chan's merging of them.
  float mean = 0, squares = 0;
#pragma unroll 8
  for (int channel = begin; channel < end; ++channel) {
    const float value = at(g.x, channel), distance = value - mean;
    mean += __fdividef(distance, channel - begin + 1);
    squares += distance * (value - mean);
  }
  parts[threadIdx.y * blockDim.x + threadIdx.x] = {mean, squares};
  __syncthreads();
  if (wanted >= rows) return;
  mean = parts[threadIdx.x].x, squares = parts[threadIdx.x].y;
  for (int i = 1; i * slice < channels; ++i) {
    const float2 part = parts[i * blockDim.x + threadIdx.x];
    const int before = i * slice, count = min(slice, channels - before);
    const float distance = part.x - mean, share = __fdividef(count, before + count);
    mean += distance * share;
    squares += part.y + distance * distance * share * before;
  }
  const float gain = rsqrtf(squares / channels + static_cast<float>(g.epsilon));
  constexpr int kTogether = 8;
  for (int start = begin; start < end; start += kTogether) {
    float values[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int channel = min(start + i, end - 1);
      values[i] = (at(g.x, channel) - mean) * gain * g.scale.as<const float>()[channel] +
                  g.bias.as<const float>()[channel];
    }
    g.finish(values, [&](int i) { return at(g.addend, min(start + i, end - 1)); });
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (start + i < end) g.y.as<T>()[first + (start + i) * g.pixels] = static_cast<T>(values[i]);
    }
  }
}

template <typename T>
void launch(const Call& call, const Geometry& g, int64_t rows, Launched& launched) {
  constexpr int N = kFullPack<T>;
  const int stride = g.x.pixel_stride();
  const auto run = [&](const char* name, auto kernel, int rows_per_block, auto... arguments) {
    launched.kernel = name;
    const unsigned blocks = divide_up(rows, rows_per_block);
    kernel<<<blocks, kThreads, 0, call.stream>>>(g, rows, arguments...);
  };
  if (g.pixels > 1 && !g.is_channels_last()) {
    const int slices = std::min(divide_up(stride, kUsualSlice), kMostSlices);
    const dim3 block(std::max(kThreads / slices / kWarp, 1) * kWarp, slices);
    const unsigned blocks = divide_up(rows, block.x);
    launched.kernel = "planes";
    normalise_planes<T><<<blocks, block, 0, call.stream>>>(g, rows, divide_up(stride, slices));
    return;
  }
  const bool packed = stride % N == 0 && g.x.shape[1] % kFloatPack == 0 && g.is_aligned() &&
                      g.scale.is_aligned(16) && g.bias.is_aligned(16);
  const bool is_short = g.per_pixel && packed && stride == g.x.shape[1] && stride <= kWarp * N;
  const int per_lane = (is_short ? 1 : kPacksPerLane) * (packed ? N : 1);
  int lanes_log2 = 0;
  while (1 << lanes_log2 < kWarp && per_lane << lanes_log2 < stride) ++lanes_log2;
  const int teams = kThreads >> lanes_log2;
  if (is_short) return run("short_rows", normalise_short_rows<T>, teams * kRowsPerLane, lanes_log2);
  run(packed ? "rows_packs" : "rows", packed ? normalise_rows<T, N> : normalise_rows<T, 1>, teams,
      1 << lanes_log2);
}

}  // namespace

Status launch_rows(const Call& call, const Geometry& g, Launched& launched) {
  constexpr int64_t kLimit = 1 << 30;
  const int64_t rows = g.x.shape[0] * g.pixels;
  if (!(g.is_linear() || g.is_channels_last()) || !g.scale.is_linear() || !g.bias.is_linear() ||
      std::max(rows, g.x.pixel_stride()) > kLimit) {
    return Status::declined();
  }
  return with_tuned_type(g.x.type, [&](auto element) {
    launch<decltype(element)>(call, g, rows, launched);
    launched.zeroed_padding = true;
    return check_launch();
  });
}

}  // namespace trtgraft::group_norm
