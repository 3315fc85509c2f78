#include <algorithm>
#include <limits>

#include "core/device.h"
#include "core/element.cuh"
#include "core/integer.h"
#include "core/pack.cuh"
#include "ops/resize_taps/geometry.h"

namespace trtgraft::resize_taps {
namespace {

constexpr int kThreads = 128;
// Output rows and channels to a thread.
constexpr int kRows = 8;
constexpr int kPack = 4;
// Neighbouring threads that share a channels-last pixel. The rest of a block are the next columns,
// which read the same source pixels from L1.
constexpr int kLanes = 16;
// Float32 holds every pixel number below this.
constexpr int64_t kMaxExtent = 1 << 24;

struct View {
  View() = default;
  explicit View(const Tensor& t)
      : data(t.data),
        image(t.stride[0]),
        channel(static_cast<int>(t.stride[1])),
        row(static_cast<int>(t.stride[2])),
        column(static_cast<int>(t.stride[3])) {}

  template <typename T>
  __device__ T* at(uint32_t n, int c) const {
    return static_cast<T*>(data) + n * image + c * channel;
  }

  void* data;
  int64_t image;
  int channel, row, column;
};

struct Level {
  View view;
  Axis<float> rows{1, 1, false}, columns{1, 1, false};
};

struct Problem {
  View base, y;
  Level levels[kMaxLevels];
  int level_count, channels, height;
  Activation activation;
  // From the fastest to the slowest part of a thread's number. The image is what remains.
  Divisor lanes, width, strips, groups;
  uint32_t threads;
};

// Adds one level to a column of outputs. Each source row is first blended across, once for each
// row of taps, and then spread over the output rows that it reaches.
template <typename T, int N>
__device__ __forceinline__ void add_level(const Problem& p, const Level& level, const T* source,
                                          int top, int x, float (&sums)[kRows][N]) {
  const int tap_step = p.channels * level.view.channel;
  int left[kSide], right[kSide];
  float fraction[kSide];
  bool inside[kSide];
#pragma unroll
  for (int k = 0; k < kSide; ++k) {
    inside[k] = static_cast<uint32_t>(x + k - 1) < p.width.value();
    const float position = level.columns.position(x + k - 1);
    const int low = static_cast<int>(position);
    fraction[k] = position - low;
    left[k] = k * tap_step + low * level.view.column;
    right[k] = fraction[k] > 0 ? left[k] + level.view.column : left[k];
  }
  // A row of the zero padding is put where no source row reaches it.
  float positions[kRows + 2];
#pragma unroll
  for (int i = 0; i < kRows + 2; ++i) {
    const int y = top + i - 1;
    positions[i] = y >= 0 && y < p.height ? level.rows.position(y) : -2;
  }

  const int first = static_cast<int>(level.rows.position(top - 1));
  const int last = static_cast<int>(ceilf(level.rows.position(top + kRows)));
  for (int row = first; row <= last; ++row) {
    Pack<T, N> lefts[kSide][kSide], rights[kSide][kSide];
#pragma unroll
    for (int ky = 0; ky < kSide; ++ky) {
      const T* line = source + row * level.view.row + ky * kSide * tap_step;
#pragma unroll
      for (int kx = 0; kx < kSide; ++kx) {
        lefts[ky][kx] = inside[kx] ? load_pack<N>(line + left[kx]) : zero_pack<T, N>();
        rights[ky][kx] = inside[kx] ? load_pack<N>(line + right[kx]) : zero_pack<T, N>();
      }
    }
    float blended[kSide][N] = {};
#pragma unroll
    for (int tap = 0; tap < kSide * kSide; ++tap) {
      const int ky = tap / kSide, kx = tap % kSide;
#pragma unroll
      for (int c = 0; c < N; ++c) {
        blended[ky][c] += (1 - fraction[kx]) * static_cast<float>(lefts[ky][kx].item[c]);
        blended[ky][c] += fraction[kx] * static_cast<float>(rights[ky][kx].item[c]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows + 2; ++i) {
      const float weight = 1 - fabsf(positions[i] - row);
      if (weight <= 0) continue;
#pragma unroll
      for (int ky = 0; ky < kSide; ++ky) {
        if (i - ky < 0 || i - ky >= kRows) continue;
#pragma unroll
        for (int c = 0; c < N; ++c) sums[i - ky][c] += weight * blended[ky][c];
      }
    }
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) sum_taps(const __grid_constant__ Problem p) {
  uint32_t rest = blockIdx.x * kThreads + threadIdx.x;
  if (rest >= p.threads) return;
  const int lane = p.lanes.split(rest);
  const int x = p.width.split(rest);
  const int top = p.strips.split(rest) * kRows;
  const int channel = (p.groups.split(rest) * p.lanes.value() + lane) * N;
  if (channel >= p.channels) return;

  float sums[kRows][N];
  const T* base = p.base.at<const T>(rest, channel) + x * p.base.column;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const Pack<T, N> pack = load_pack<N>(base + min(top + i, p.height - 1) * p.base.row);
#pragma unroll
    for (int c = 0; c < N; ++c) sums[i][c] = static_cast<float>(pack.item[c]);
  }
  for (int i = 0; i < p.level_count; ++i) {
    add_level(p, p.levels[i], p.levels[i].view.at<const T>(rest, channel), top, x, sums);
  }
  T* y = p.y.at<T>(rest, channel) + x * p.y.column;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int c = 0; c < N; ++c) sums[i][c] = p.activation(sums[i][c]);
    if (top + i < p.height) store_pack(y + (top + i) * p.y.row, round_pack<T>(sums[i]));
  }
}

bool fits_int(const Tensor& t) {
  const bool dense = t.is_linear() || t.is_channels_last();
  return dense && std::max(t.shape[2], t.shape[3]) < kMaxExtent &&
         t.pixel_stride() * t.shape[2] * t.shape[3] <= std::numeric_limits<int32_t>::max();
}

bool is_packed(const Tensor& t) {
  return t.is_channels_last() && t.pixel_stride() % kPack == 0 && t.is_aligned(16);
}

}  // namespace

Status launch_tuned(const Call& call, const Geometry& g, Launched& launched) {
  const auto all = [&g](bool (*holds)(const Tensor&)) {
    return holds(g.base) && holds(g.y) && std::all_of(g.levels, g.levels + g.level_count, holds);
  };
  if (!all(fits_int)) return Status::declined();
  const int64_t channels = g.y.shape[1], height = g.y.shape[2], width = g.y.shape[3];
  const bool packed = channels % kPack == 0 && all(is_packed);
  const int64_t units = packed ? channels / kPack : channels;
  const int64_t lanes = g.y.is_channels_last() ? std::min<int64_t>(units, kLanes) : 1;
  const int64_t strips = divide_up(height, kRows), groups = divide_up(units, lanes);
  const int64_t threads = g.y.shape[0] * groups * strips * width * lanes;
  if (threads > std::numeric_limits<int32_t>::max()) return Status::declined();

  Problem p;
  p.base = View(g.base);
  p.y = View(g.y);
  for (int i = 0; i < g.level_count; ++i) {
    const Tensor& t = g.levels[i];
    p.levels[i] = {
        View(t), {t.shape[2], height, g.align_corners}, {t.shape[3], width, g.align_corners}};
  }
  p.level_count = g.level_count;
  p.channels = static_cast<int>(channels);
  p.height = static_cast<int>(height);
  p.activation = g.activation;
  p.lanes = Divisor(lanes);
  p.width = Divisor(width);
  p.strips = Divisor(strips);
  p.groups = Divisor(groups);
  p.threads = static_cast<uint32_t>(threads);
  return with_tuned_type(g.y.type, [&](auto element) {
    using T = decltype(element);
    launched.kernel = packed ? "taps_packs" : "taps_channels";
    const auto kernel = packed ? sum_taps<T, kPack> : sum_taps<T, 1>;
    kernel<<<divide_up(p.threads, kThreads), kThreads, 0, call.stream>>>(p);
    return check_launch();
  });
}

}  // namespace trtgraft::resize_taps
