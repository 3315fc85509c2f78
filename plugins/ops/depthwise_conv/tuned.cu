// Channels-last. A thread takes a pack of channels along a run of pixels in one row, and reads the
// input through the cache. A block is a grid of threads: its columns are a slab of channels, and
// its rows are runs that lie below each other, so that they share what they read.
//
// That kernel branches on the filter's size, so that what follows the convolution is compiled only
// once. Its instructions bound it, so a large map under a 3x3 filter has another with fewer: each
// thread slides down a strip of pixels, and loads and converts each row once.

#include <algorithm>

#include "core/compiler_barriers.cuh"
#include "core/device.h"
#include "core/layout.h"
#include "core/means.cuh"
#include "core/pack.cuh"
#include "core/prefetch.cuh"
#include "core/shared_memory.cuh"
#include "core/warp.cuh"
#include "ops/depthwise_conv/geometry.h"

namespace trtgraft::depthwise_conv {
namespace {

constexpr int kPack = 4, kRun = 8, kShortRun = 7;
// A norm needs all of a pixel's channels in one block. Other blocks are nearer the usual size.
constexpr int kMostThreads = 256, kUsualThreads = 128;
// Without a norm. The columns fill a cache line in 16 bits.
constexpr int kMostColumns = 16, kLeastRows = 8;
// Of an image. It bounds the workspace, and the work of adding the tiles' sums up.
constexpr int kMostTiles = 4096;
// A block takes several rounds only while each multiprocessor gets this many, to end on time.
constexpr int kLeastBlocks = 32, kMostRounds = 8;
// The threads that add up one pixel's moments.
constexpr int kTeam = 8;

// Of a strip, in pixels. A low one would mostly read its neighbours' rows.
constexpr int kStripWidth = 4, kLeastStrip = 8, kMostStrip = 64;
// The blocks of strips that a multiprocessor holds, and how many rows ahead they ask L2 for.
constexpr int kStripBlocks = 3, kRowsAhead = 4;

// By pixel, then by channel.
template <int Run>
using Values = float[Run * kPack];

struct Plan {
  Geometry g;
  PartialSums sums;
  int size, height, width, channels, stride;
  int out_height, out_width, out_channels, out_stride;
  // With a gate, the columns after the `writers` take the second half of the channels.
  int writers, rows, rounds, run;
  // Of an image. A tile is what a block takes in all its rounds.
  int runs;
  // A strip's height. Where there are strips, they count as the runs.
  int strip;
  // A band is the runs in `rows` rows of pixels, or the strips that lie side by side.
  Divisor columns, slabs, tiles, band;
};

// A pack as it was loaded. Choosing between Packs and zeros would take each element apart.
template <typename T>
using Bits = Word<kPack * sizeof(T)>;

template <typename T>
__device__ __forceinline__ float item_of(const Bits<T>& bits, int i) {
  const uint32_t word = (&bits.x)[i * sizeof(T) / 4];
  if constexpr (std::is_same_v<T, __half>) {
    const auto pair = reinterpret_cast<const __half2&>(word);
    return i % 2 ? __high2float(pair) : __low2float(pair);
  } else {
    return __uint_as_float(sizeof(T) == 4 ? word : i % 2 ? word & 0xffff0000 : word << 16);
  }
}

// `steps` times `step` elements on, in one instruction.
template <typename T>
__device__ __forceinline__ T* ahead(T* start, int steps, int step) {
  T* result;
  asm("mad.wide.s32 %0, %1, %2, %3;"
      : "=l"(result)
      : "r"(step), "r"(steps * static_cast<int>(sizeof(T))), "l"(start));
  __builtin_assume(__isGlobal(result));
  return result;
}

// A bit for each of the `Span` pixels from `left` on that lies in the image.
template <int Span>
__device__ __forceinline__ uint32_t columns_inside(const Plan& p, int left) {
  const auto below = [](int count) { return (1u << min(max(count, 0), Span)) - 1; };
  return below(p.width - left) & ~below(-left);
}

// Pixels with no bit in `columns` are zeros.
template <typename T, int Span>
__device__ __forceinline__ void load_row(const T* row, int stride, uint32_t columns,
                                         Bits<T> (&packs)[Span]) {
  const uint32_t inside = pinned(static_cast<int>(columns));
#pragma unroll
  for (int j = 0; j < Span; ++j) {
    const auto* from = reinterpret_cast<const Bits<T>*>(ahead(row, j, stride));
    packs[j] = {};
    if (inside & 1 << j) packs[j] = __ldg(from);
  }
}

// Adds the products of a K x K filter at stride S. `x` and `taps` point at the thread's channels.
template <typename T, int Run, int K, int S>
__device__ __forceinline__ void convolve(const Plan& p, const T* x, const float* taps, int top,
                                         int left, bool active, Values<Run>& values) {
  constexpr int kSpan = (Run - 1) * S + K;
  // The rows that are loaded together. Memory bounds the 3x3 filter, and registers the others.
  constexpr int kRows = K == 3 && S == 1 && sizeof(T) == 2 ? K : 1;
  const uint32_t columns = active ? columns_inside<kSpan>(p, left) : 0;
#pragma unroll 1
  for (int first = 0; first < K; first += kRows) {
    Bits<T> packs[kRows][kSpan];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int y = top + first + r;
      load_row(ahead(x, 1, (y * p.width + left) * p.stride), p.stride,
               y >= 0 && y < p.height ? columns : 0, packs[r]);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int k = 0; k < K; ++k) {
        const auto tap = load_pack<kPack>(ahead(taps, r * K + k, p.channels));
#pragma unroll
        for (int i = 0; i < Run * kPack; ++i) {
          values[i] += item_of<T>(packs[r][i / kPack * S + k], i % kPack) * tap.item[i % kPack];
        }
      }
    }
    taps = ahead(taps, kRows * K, p.channels);
  }
}

template <typename T, int Run, int K = 1, typename... Arguments>
__device__ __forceinline__ void convolve_any(const Plan& p, Arguments&&... arguments) {
  if (p.size != K) {
    if constexpr (K < 9) convolve_any<T, Run, K + 2>(p, arguments...);
  } else if (K == 1 || p.g.stride == 1) {
    convolve<T, Run, K, 1>(p, arguments...);
  } else {
    convolve<T, Run, K, 2>(p, arguments...);
  }
}

// Of the moments that threads leave in shared memory. Teams then read different banks.
GRAFT_HD int moments_pitch(int threads) { return threads + kTeam; }

// Each row of threads holds all the channels of its pixels. The whole block must call this.
template <int Run>
__device__ __forceinline__ void normalise(const Plan& p, int row, int channel,
                                          Values<Run>& values) {
  const int pitch = moments_pitch(blockDim.x), columns = p.columns.value();
  // For each pixel of the run and each thread, a mean and a sum of squared distances from it. Then
  // for each of the block's pixels, a mean and a gain.
  float2 *parts = shared_memory<float2>(), *wholes = parts + Run * pitch;
#pragma unroll
  for (int pixel = 0; pixel < Run; ++pixel) {
    const float* own = values + pixel * kPack;
    float mean = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) mean += own[i] * (1.0f / kPack);
#pragma unroll
    for (int i = 0; i < kPack; ++i) squares += (own[i] - mean) * (own[i] - mean);
    parts[pixel * pitch + threadIdx.x] = {mean, squares};
  }
  const auto scale = load_pack<kPack>(p.g.norm.as<const float>() + channel);
  const auto shift = load_pack<kPack>(p.g.norm.as<const float>() + p.channels + channel);
  __syncthreads();

  // A warp's teams must leave the loop together, so the last ones may repeat a pixel.
  const int pixels = p.rows * Run, turns = round_up(pixels, kWarp / kTeam);
  const float share = __frcp_rn(columns);
#pragma unroll 1
  for (int turn = threadIdx.x / kTeam; turn < turns; turn += blockDim.x / kTeam) {
    const int pixel = min(turn, pixels - 1);
    const float2* own = parts + pixel % Run * pitch + pixel / Run * columns;
    float mean = 0, squares = 0;
#pragma unroll 4
    for (int i = threadIdx.x % kTeam; i < columns; i += kTeam) mean += own[i].x;
    mean = warp_sum(mean, kTeam) * share;
#pragma unroll 4
    for (int i = threadIdx.x % kTeam; i < columns; i += kTeam) {
      squares += own[i].y * (1.0f / kPack) + (own[i].x - mean) * (own[i].x - mean);
    }
    const float gain = rsqrtf(warp_sum(squares, kTeam) * share + static_cast<float>(p.g.epsilon));
    if (threadIdx.x % kTeam == 0 && turn < pixels) wholes[pixel] = {mean, gain};
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < Run * kPack; ++i) {
    const float2 whole = wholes[min(row, p.rows - 1) * Run + i / kPack];
    values[i] = (values[i] - whole.x) * whole.y * scale.item[i % kPack] + shift.item[i % kPack];
  }
}

// A thread's work. Threads with nothing to do read no pixels, but take part in the shuffles and the
// barriers.
struct Place {
  uint32_t image = blockIdx.x, row = threadIdx.x;
  int slab, tile, column, channel;
  bool is_writer, exists;

  __device__ explicit Place(const Plan& p) {
    slab = p.slabs.split(image), tile = p.tiles.split(image), column = p.columns.split(row);
    is_writer = column < p.writers;
    const int wanted = (slab * p.writers + column - (is_writer ? 0 : p.writers)) * kPack;
    exists = wanted < p.out_channels && static_cast<int>(row) < p.rows;
    channel = (exists ? wanted : 0) + (is_writer ? 0 : p.out_channels);
  }

  template <typename T>
  __device__ T* first_of(const Tensor& tensor) const {
    return tensor.as<T>() + image * tensor.stride[0] + channel;
  }
};

using Sums = Pack<float, kPack>;

// The whole warp must call this.
template <int N>
__device__ __forceinline__ void activate_and_gate(const Plan& p, bool is_writer,
                                                  float (&values)[N]) {
  if (is_writer) p.g.activate(values);
  if (p.g.gate) {
    for (float& value : values) value *= __shfl_down_sync(~0u, value, p.writers);
  }
}

// At most `count` of them.
template <typename T, int N>
__device__ __forceinline__ void write_pixels(const Plan& p, T* to, int count,
                                             const float (&values)[N], Sums& sums) {
#pragma unroll
  for (int pixel = 0; pixel < N / kPack; ++pixel) {
    if (pixel >= count) break;
    float results[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) sums.item[i] += results[i] = values[pixel * kPack + i];
    write_pack(ahead(to, pixel, p.out_stride), round_pack<T>(results));
  }
}

// Each thread has left its Sums in shared memory. One for each of the slab's channels adds them up.
__device__ __forceinline__ void add_columns(const Plan& p, const Place& at) {
  __syncthreads();
#pragma unroll 1
  for (int own = threadIdx.x; own < p.writers * kPack; own += blockDim.x) {
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < p.rows; ++i)
      sum += shared_memory<float>()[i * p.columns.value() * kPack + own];
    const int summed = at.slab * p.writers * kPack + own;
    if (summed < p.out_channels) put_sum(p.sums, at.image, at.tile, summed, sum);
  }
}

template <typename T, int Run>
__global__ void __launch_bounds__(kMostThreads, 2) convolve_runs(const __grid_constant__ Plan p) {
  // Otherwise each row of a filter would wait for memory in turn.
  constexpr int kLine = 128 / sizeof(float);
  const int64_t line = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kLine;
  if (line < p.size * p.size * p.channels) prefetch(p.g.weight.as<const float>() + line);

  const Place at(p);
  // In shared memory, since the filters need every register.
  if (p.g.mean.present()) shared_memory<Sums>()[threadIdx.x] = {};

#pragma unroll 1
  for (int round = 0; round < p.rounds; ++round) {
    // Runs are numbered band by band, and in a band downwards first.
    const int run = (at.tile * p.rounds + round) * p.rows + at.row;
    const bool active = at.exists && run < p.runs;
    uint32_t band = min(run, p.runs - 1);
    const uint32_t place = p.band.split(band);
    const uint32_t band_height = min(p.rows, p.out_height - static_cast<int>(band) * p.rows);
    const int x = place / band_height * Run, y = band * p.rows + place % band_height;

    Values<Run> values;
    const auto bias = load_pack<kPack>(p.g.bias.as<const float>() + at.channel);
#pragma unroll
    for (int i = 0; i < Run * kPack; ++i) values[i] = bias.item[i % kPack];
    convolve_any<T, Run>(p, at.first_of<const T>(p.g.x), p.g.weight.as<const float>() + at.channel,
                         y * p.g.stride - p.g.pad_top, x * p.g.stride - p.g.pad_left, active,
                         values);
    if (p.g.norm.present()) normalise<Run>(p, at.row, at.channel, values);
    activate_and_gate(p, at.is_writer, values);

    Sums sums = p.g.mean.present() ? shared_memory<Sums>()[threadIdx.x] : Sums{};
    write_pixels(p, at.first_of<T>(p.g.y) + (y * p.out_width + x) * p.out_stride,
                 active && at.is_writer ? p.out_width - x : 0, values, sums);
    if (p.g.mean.present()) shared_memory<Sums>()[threadIdx.x] = sums;
  }
  if (p.g.mean.present()) add_columns(p, at);
}

// A 3x3 filter at stride 1, with no norm.
template <typename T>
__global__ void __launch_bounds__(kUsualThreads, kStripBlocks)
    convolve_strips(const __grid_constant__ Plan p) {
  constexpr int K = 3, kSpan = kStripWidth + K - 1, kValues = kStripWidth * kPack;
  const Place at(p);
  const int run = at.tile * p.rows + at.row;
  const bool active = at.exists && run < p.runs;
  uint32_t band = min(run, p.runs - 1);
  const int x = p.band.split(band) * kStripWidth, first_y = band * p.strip;
  const int left = x - p.g.pad_left, top = first_y - p.g.pad_top;
  const int bottom = min(top + p.strip + K - 1, p.height), pitch = p.width * p.stride;
  const uint32_t columns = active ? columns_inside<kSpan>(p, left) : 0;
  const T* from = ahead(at.first_of<const T>(p.g.x), 1, top * pitch + left * p.stride);
  T* to = at.first_of<T>(p.g.y) + (first_y * p.out_width + x) * p.out_stride;

  // Four threads share a sector, so each asks for one of the strip's pixels.
  const int asked = 1 + at.column % kStripWidth;
  const auto ask = [&](int y, int rows) {
    if (y + rows >= 0 && y + rows < bottom && (columns >> asked & 1)) {
      prefetch(ahead(from, rows, pitch) + asked * p.stride);
    }
  };
  Bits<T> packs[kSpan];
  const auto load = [&](int y) {
    load_row(from, p.stride, y >= 0 && y < bottom ? columns : 0, packs);
    ask(y, kRowsAhead);
    from = ahead(from, 1, pitch);
  };
#pragma unroll
  for (int rows = 1; rows < kRowsAhead; ++rows) ask(top, rows);
  load(top);
  const auto bias = load_pack<kPack>(p.g.bias.as<const float>() + at.channel);
  Pack<float, kPack> taps[K * K];
#pragma unroll
  for (int i = 0; i < K * K; ++i) {
    taps[i] = load_pack<kPack>(p.g.weight.as<const float>() + i * p.channels + at.channel);
  }

  // Results that have met one of the filter's rows, and those that have met two.
  float once[kValues] = {}, twice[kValues] = {};
  Sums sums{};
#pragma unroll 1
  for (int step = 1 - K; step < p.strip; ++step) {
    float inputs[kSpan * kPack], values[kValues];
#pragma unroll
    for (int i = 0; i < kSpan * kPack; ++i) inputs[i] = item_of<T>(packs[i / kPack], i % kPack);
    load(top + step + K);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const auto plus_row = [&](float sum, int row) {
#pragma unroll
        for (int k = 0; k < K; ++k) {
          sum += inputs[i + k * kPack] * taps[row * K + k].item[i % kPack];
        }
        return sum;
      };
      values[i] = plus_row(twice[i], 2);
      twice[i] = plus_row(once[i], 1);
      once[i] = plus_row(bias.item[i % kPack], 0);
    }
    if (step < 0) continue;
    activate_and_gate(p, at.is_writer, values);
    const bool writes = active && at.is_writer && first_y + step < p.out_height;
    write_pixels(p, to, writes ? p.out_width - x : 0, values, sums);
    to = ahead(to, 1, p.out_width * p.out_stride);
  }
  if (!p.g.mean.present()) return;
  shared_memory<Sums>()[threadIdx.x] = sums;
  add_columns(p, at);
}

int64_t runs_of(const Tensor& y) { return y.shape[2] * divide_up(y.shape[3], kRun); }

int64_t most_tiles(const Tensor& y) {
  return std::min<int64_t>(divide_up(runs_of(y), kLeastRows), kMostTiles);
}

bool is_tuned(const Geometry& g) {
  const int64_t size = g.weight.shape[0];
  const auto is_packed = [](const Tensor& t) {
    return t.is_channels_last() && t.is_aligned(kPack * size_of(t.type)) &&
           t.shape[1] % kPack == 0 && t.channel_padding % kPack == 0;
  };
  const auto is_dense = [](const Tensor& t) {
    return !t.present() || (t.is_linear() && t.is_aligned(16));
  };
  // Offsets within an image are ints, also those of the padding and of a last run's overhang.
  const auto reach = [&](int axis) {
    return std::max(g.x.shape[axis], g.y.shape[axis] * g.stride) + 4.0 * kRun;
  };
  return size % 2 == 1 && size <= 9 && (size > 1 || g.stride == 1) && is_packed(g.x) &&
         is_packed(g.y) && is_dense(g.weight) && is_dense(g.bias) && is_dense(g.norm) &&
         (g.x.type == DType::kFloat32 || size_of(g.x.type) == 2) &&
         g.y.size() / kPack <= INT32_MAX &&
         (!g.norm.present() || g.x.shape[1] <= kMostThreads * kPack) &&
         (reach(2) + g.pad_top) * (reach(3) + g.pad_left) *
                 std::max(g.x.pixel_stride(), g.y.pixel_stride()) <
             INT32_MAX;
}

// In the workspace, a tensor in another layout gets a channels-last copy. They follow the sums.
struct Staging {
  Geometry g;
  size_t bytes;

  Staging(const Geometry& given, void* workspace)
      : g(given), bytes(g.mean.present() ? PartialSums::bytes(g.y, most_tiles(g.y)) : 0) {
    for (Tensor* tensor : {&g.x, &g.y}) {
      if (tensor->is_channels_last()) continue;
      const size_t start = round_up(bytes, 256);
      tensor->data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(workspace) + start);
      tensor->set_channels_last_strides();
      bytes = start + tensor->size() * size_of(tensor->type);
    }
  }
};

// Each of these shares out `lines` slabs, of all images, and sets the rows, runs, band and tiles.
void cut_into_runs(Plan& p, int64_t lines, int multiprocessors) {
  const int columns = p.columns.value();
  // The maps of a picture of 224 pixels are multiples of 7 wide.
  const bool is_shorter = divide_up(p.out_width, kShortRun) == divide_up(p.out_width, kRun);
  p.run = is_shorter && p.g.x.type == DType::kFloat16 ? kShortRun : kRun;
  p.runs = runs_of(p.g.y);
  p.rows = std::min(std::max(kUsualThreads / columns, p.g.norm.present() ? 1 : kLeastRows), p.runs);
  const int64_t steps = divide_up(p.runs, p.rows);
  p.rounds = std::clamp<int64_t>(lines * steps / (multiprocessors * kLeastBlocks), 1, kMostRounds);
  p.rounds = std::clamp<int64_t>(p.rounds, divide_up(steps, kMostTiles), steps);
  p.tiles = Divisor(divide_up(steps, p.rounds));
  p.band = Divisor(p.rows * divide_up(p.out_width, kRun));
}

// The blocks fill whole waves. It returns whether strips suit the problem.
bool cut_into_strips(Plan& p, int64_t lines, int multiprocessors) {
  if (p.size != 3 || p.g.stride != 1 || p.g.norm.present()) return false;
  const int64_t across = divide_up(p.out_width, kStripWidth);
  p.rows = kUsualThreads / p.columns.value();
  const int64_t least_tiles = divide_up(across * divide_up(p.out_height, kMostStrip), p.rows);
  const int64_t blocks = round_up(lines * least_tiles, multiprocessors * kStripBlocks);
  p.strip = divide_up(p.out_height, blocks / lines * p.rows / across);
  p.runs = across * divide_up(p.out_height, p.strip);
  p.tiles = Divisor(divide_up(p.runs, p.rows));
  p.band = Divisor(across);
  return p.strip >= kLeastStrip && p.runs >= p.rows && p.tiles.value() <= most_tiles(p.g.y);
}

Status launch(const Call& call, const Geometry& g, Launched& launched) {
  Plan p{};
  p.g = g;
  p.size = g.weight.shape[0];
  p.channels = g.x.shape[1], p.height = g.x.shape[2], p.width = g.x.shape[3];
  p.out_channels = g.y.shape[1], p.out_height = g.y.shape[2], p.out_width = g.y.shape[3];
  p.stride = g.x.pixel_stride(), p.out_stride = g.y.pixel_stride();

  const int packs = p.out_channels / kPack;
  if (g.norm.present()) {
    p.writers = packs;
  } else if (g.gate) {
    // A power of two, so that both halves are in one warp.
    p.writers = (packs - 1) % kMostColumns < kMostColumns / 2 ? kMostColumns / 2 : kMostColumns;
  } else {
    // Even slabs of whole sectors.
    p.writers = round_up(divide_up(packs, divide_up(packs, kMostColumns)), 4);
  }
  const int columns = g.gate ? 2 * p.writers : p.writers, slabs = divide_up(packs, p.writers);
  p.columns = Divisor(columns), p.slabs = Divisor(slabs);
  const int64_t lines = g.x.shape[0] * slabs;
  const int multiprocessors = std::max(device_facts().multiprocessors, 1);
  const bool slides = cut_into_strips(p, lines, multiprocessors);
  if (!slides) cut_into_runs(p, lines, multiprocessors);
  const int tiles = p.tiles.value();
  p.sums = {g.mean, static_cast<float*>(call.workspace), tiles,
            1.0f / (p.out_height * p.out_width)};

  const unsigned blocks = lines * tiles, threads = round_up(columns * p.rows, kWarp);
  const size_t shared = g.norm.present() ? kRun * (moments_pitch(threads) + p.rows) * sizeof(float2)
                        : g.mean.present() ? threads * kPack * sizeof(float)
                                           : 0;
  return with_tuned_type(g.x.type, [&](auto element) {
    using T = decltype(element);
    launched.kernel = slides ? "strips" : "runs";
    const auto kernel = slides               ? convolve_strips<T>
                        : p.run == kShortRun ? convolve_runs<__half, kShortRun>
                                             : convolve_runs<T, kRun>;
    kernel<<<blocks, threads, shared, call.stream>>>(p);
    GRAFT_TRY(check_launch());
    return g.mean.present() ? finish_means(call, p.sums) : Status();
  });
}

}  // namespace

size_t tuned_workspace_size(const Geometry& g) { return Staging(g, nullptr).bytes; }

Status launch_tuned(const Call& call, const Geometry& given, Launched& launched) {
  const Geometry g = Staging(given, call.workspace).g;
  if (!is_tuned(g)) return Status::declined();
  GRAFT_TRY(change_layouts(call, {{given.x, g.x}}));
  GRAFT_TRY(launch(call, g, launched));
  return change_layouts(call, {{g.y, given.y}});
}

}  // namespace trtgraft::depthwise_conv
