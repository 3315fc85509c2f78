// One pixel and one group, which is layer normalisation of each row of [N, C]. A few lanes share a
// row, and read it for its mean, its variance and its result. Only the first read leaves the cache.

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

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    normalise_rows(const __grid_constant__ Geometry g, int lanes) {
  const int channels = g.x.shape[1], stride = channels + g.x.channel_padding;
  const int64_t row = int64_t{blockIdx.x} * (kThreads / lanes) + threadIdx.x / lanes;
  // Lanes past the last row have no packs, but take part in the shuffles.
  const int first = threadIdx.x % lanes * N, end = row < g.x.shape[0] ? stride : 0;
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

template <typename T, int N>
Status launch(const Call& call, const Geometry& g) {
  int lanes = 1;
  while (lanes < kWarp && lanes * kPacksPerLane * N < g.x.pixel_stride()) lanes *= 2;
  const unsigned blocks = divide_up(g.x.shape[0], kThreads / lanes);
  normalise_rows<T, N><<<blocks, kThreads, 0, call.stream>>>(g, lanes);
  return check_launch();
}

}  // namespace

Status launch_rows(const Call& call, const Geometry& g, Launched& launched) {
  constexpr int64_t kLimit = 1 << 30;
  if (!(g.is_linear() || g.is_channels_last()) || !g.scale.is_linear() || !g.bias.is_linear() ||
      std::max(g.x.shape[0], g.x.pixel_stride()) > kLimit) {
    return Status::declined();
  }
  return with_tuned_type(g.x.type, [&](auto element) {
    using T = decltype(element);
    const bool packed = g.x.pixel_stride() % kFullPack<T> == 0 && g.x.shape[1] % kFloatPack == 0 &&
                        g.is_aligned() && g.scale.is_aligned(16) && g.bias.is_aligned(16);
    launched.kernel = packed ? "rows_packs" : "rows";
    launched.zeroed_padding = true;
    return packed ? launch<T, kFullPack<T>>(call, g) : launch<T, 1>(call, g);
  });
}

}  // namespace trtgraft::group_norm
