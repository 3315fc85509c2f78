// A separable filter with windows of any width, from weight tables that each block builds in shared
// memory. Antialiasing is one. So is a gradient, with the forward weights transposed: it gathers,
// and so is deterministic.

#include <algorithm>

#include "core/device.h"
#include "core/element.cuh"
#include "core/integer.h"
#include "core/pack.cuh"
#include "ops/resize/volume.h"

namespace trtgraft::resize {
namespace {

constexpr int kThreads = 128;
// A thread writes up to this many rows, which share their horizontal sums.
constexpr int kStripRows = 4;
// Horizontal taps are loaded this many at a time.
constexpr int kChunk = 4;
// Without packs of channels, a thread takes the same pixel of this many planes.
constexpr int kPlaneLanes = 4;
constexpr int kMaxColumns = 64;
constexpr int kMaxStrips = 8;
constexpr int kTableFloats = 3584;
constexpr int kItemsPerThread = 8;
constexpr int kBlocksPerMultiprocessor = 8;

// One axis, seen from the tensor that is written.
struct Line {
  Axis axis;
  int64_t source_stride, target_stride;
  int targets;
  // The most sources of one target, or on the row axis of one strip.
  int taps;
};

struct Job {
  const void* source;
  const void* addend;
  void* target;
  Filter filter;
  bool gradient;
  Line depth, row, column;
  int64_t source_batch, source_plane, source_inner, target_batch, target_plane, target_inner;
  int plane_count, inner_extent, strip_rows;
  // Blocks are numbered [stack, depth, tile row, tile column].
  Divisor depths, tile_rows, tile_columns;
  // A block's items are numbered [layer, strip, column, unit], and layers [batch, plane group].
  Divisor strips, columns, units, plane_groups;
  uint32_t layers, stack_layers;
};

struct Span {
  int first, count;
};

__device__ __noinline__ Span sources_of(const Job& job, const Line& line, int target) {
  if (job.gradient) {
    const Readers readers = readers_of(line.axis, job.filter, target);
    return {static_cast<int>(readers.begin), static_cast<int>(readers.end - readers.begin)};
  }
  const Window<float> window(line.axis, job.filter, target);
  const int first = static_cast<int>(window.pixel(0));
  return {first, static_cast<int>(window.pixel(window.taps() - 1)) - first + 1};
}

__device__ __noinline__ float weight_of(const Job& job, const Line& line, int target, int source) {
  return Window<float>(line.axis, job.filter, job.gradient ? source : target)
      .weight_of_pixel(job.gradient ? target : source);
}

struct Tables {
  Span* column_span;
  Span* strip_span;
  Span* depth_span;
  float* column;  // [column][tap]
  float* row;     // [strip][tap][row]
  float* depth;   // [tap]
};

// Drops the taps of no weight at both ends.
__device__ void trim(Span& span, float* weight) {
  int skipped = 0;
  while (span.count > 0 && weight[span.count - 1] == 0) --span.count;
  while (skipped < span.count && weight[skipped] == 0) ++skipped;
  for (int tap = 0; tap < span.count && skipped; ++tap) {
    weight[tap] = tap + skipped < span.count ? weight[tap + skipped] : 0;
  }
  span = {span.first + skipped, span.count - skipped};
}

__device__ void build_tables(const Job& job, const Tables& tables, int depth, int top, int left) {
  const int thread = threadIdx.x, columns = job.columns.value(), strips = job.strips.value();
  if (thread < columns) {
    const bool exists = left + thread < job.column.targets;
    tables.column_span[thread] = exists ? sources_of(job, job.column, left + thread) : Span{0, 0};
  } else if (const int strip = thread - kMaxColumns; strip >= 0 && strip < strips) {
    const int first = top + strip * job.strip_rows;
    int low = INT32_MAX, high = 0;
    // A window on a pixel's centre is narrower than its neighbours, so any row may be the
    // outermost.
    for (int row = first; row < min(first + job.strip_rows, job.row.targets); ++row) {
      const Span span = sources_of(job, job.row, row);
      low = min(low, span.first);
      high = max(high, span.first + span.count);
    }
    tables.strip_span[strip] = low < high ? Span{low, high - low} : Span{0, 0};
  } else if (thread == kThreads - 1) {
    *tables.depth_span = sources_of(job, job.depth, depth);
  }
  __syncthreads();

  for (int entry = thread; entry < columns * job.column.taps; entry += kThreads) {
    const int column = entry / job.column.taps, tap = entry % job.column.taps;
    const Span span = tables.column_span[column];
    tables.column[entry] =
        tap < span.count ? weight_of(job, job.column, left + column, span.first + tap) : 0;
  }
  for (int entry = thread; entry < strips * job.row.taps * kStripRows; entry += kThreads) {
    const int strip = entry / kStripRows / job.row.taps, tap = entry / kStripRows % job.row.taps;
    const int place = entry % kStripRows, row = top + strip * job.strip_rows + place;
    const Span span = tables.strip_span[strip];
    const bool exists = tap < span.count && place < job.strip_rows && row < job.row.targets;
    tables.row[entry] = exists ? weight_of(job, job.row, row, span.first + tap) : 0;
  }
  for (int tap = kThreads - 1 - thread; tap < tables.depth_span->count; tap += kThreads) {
    tables.depth[tap] = weight_of(job, job.depth, depth, tables.depth_span->first + tap);
  }
  __syncthreads();

  if (thread < columns) trim(tables.column_span[thread], tables.column + thread * job.column.taps);
  __syncthreads();
}

// The N elements of a thread: a pack of channels, or one pixel of `count` planes.
template <typename T, bool Packed>
struct Lanes {
  static constexpr int N = Packed ? kFullPack<T> : kPlaneLanes;
  using Values = std::conditional_t<Packed, Pack<T, N>, Pack<float, N>>;

  int count;

  __device__ __forceinline__ Values load(const T* address, int64_t stride, bool wanted) const {
    if constexpr (Packed) {
      return wanted ? load_pack<N>(address) : zero_pack<T, N>();
    } else {
      Values values;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const bool exists = wanted && i < count;
        values.item[i] = (exists ? load_pack<1>(address + i * stride) : zero_pack<T, 1>()).item[0];
      }
      return values;
    }
  }

  __device__ __forceinline__ void store(T* address, int64_t stride, float (&value)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (Packed && i >= count) value[i] = 0;
      if (!Packed && i < count) address[i * stride] = static_cast<T>(value[i]);
    }
    if constexpr (Packed) store_pack(address, round_pack<T>(value));
  }
};

// Taps of no weight are not read, here and below: they may be NaN, or beyond the tensor.
template <typename T, bool Packed, int N>
__device__ __forceinline__ void sum_row(const Job& job, const Lanes<T, Packed>& lanes, const T* row,
                                        const float* weights, int taps, float (&sum)[N]) {
  const int stride = static_cast<int>(job.column.source_stride);
#pragma unroll 1
  for (int first = 0; first < taps; first += kChunk) {
    const auto weight = *reinterpret_cast<const Pack<float, kChunk>*>(weights + first);
    typename Lanes<T, Packed>::Values values[kChunk];
#pragma unroll
    for (int tap = 0; tap < kChunk; ++tap) {
      values[tap] =
          lanes.load(row + (first + tap) * stride, job.source_plane, weight.item[tap] != 0);
    }
#pragma unroll
    for (int tap = 0; tap < kChunk; ++tap) {
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] = fmaf(weight.item[tap], values[tap].item[i], sum[i]);
    }
  }
}

template <typename T, bool Packed, int N>
__device__ __forceinline__ void sum_strip(const Job& job, const Tables& tables,
                                          const Lanes<T, Packed>& lanes, const T* volume, int strip,
                                          int column, float (&total)[kStripRows][N]) {
  const Span depths = *tables.depth_span, rows = tables.strip_span[strip];
  const Span columns = tables.column_span[column];
  const auto* row_weights =
      reinterpret_cast<const Pack<float, kStripRows>*>(tables.row) + strip * job.row.taps;
#pragma unroll 1
  for (int slice = 0; slice < depths.count; ++slice) {
    const float depth_weight = tables.depth[slice];
    const T* row = volume + (depths.first + slice) * job.depth.source_stride +
                   rows.first * job.row.source_stride + columns.first * job.column.source_stride;
#pragma unroll 1
    for (int tap = 0; tap < rows.count && depth_weight != 0; ++tap, row += job.row.source_stride) {
      const Pack<float, kStripRows> weight = row_weights[tap];
      bool is_used = false;
#pragma unroll
      for (int place = 0; place < kStripRows; ++place) is_used |= weight.item[place] != 0;
      if (!is_used) continue;
      float sum[N] = {};
      sum_row(job, lanes, row, tables.column + column * job.column.taps, columns.count, sum);
#pragma unroll
      for (int place = 0; place < kStripRows; ++place) {
        if (weight.item[place] == 0) continue;
#pragma unroll
        for (int i = 0; i < N; ++i) {
          total[place][i] = fmaf(weight.item[place] * depth_weight, sum[i], total[place][i]);
        }
      }
    }
  }
}

template <typename T, bool Packed>
__global__ void __launch_bounds__(kThreads) filter_kernel(const __grid_constant__ Job job) {
  constexpr int N = Lanes<T, Packed>::N;
  __shared__ Span spans[kMaxColumns + kMaxStrips + 1];
  extern __shared__ float4 weights[];
  Tables tables{spans, spans + kMaxColumns, spans + kMaxColumns + kMaxStrips, {}, {}, {}};
  tables.column = reinterpret_cast<float*>(weights);
  tables.row = tables.column + job.columns.value() * job.column.taps;
  tables.depth = tables.row + job.strips.value() * job.row.taps * kStripRows;

  uint32_t block = blockIdx.x;
  const int left = job.tile_columns.split(block) * job.columns.value();
  const int top = job.tile_rows.split(block) * job.strips.value() * job.strip_rows;
  const int depth = job.depths.split(block);
  build_tables(job, tables, depth, top, left);

  const uint32_t first_layer = block * job.stack_layers;
  const uint32_t items = min(job.stack_layers, job.layers - first_layer) * job.strips.value() *
                         job.columns.value() * job.units.value();
#pragma unroll 1
  for (uint32_t item = threadIdx.x; item < items; item += kThreads) {
    uint32_t number = item;
    const int inner = job.units.split(number) * (Packed ? N : 1);
    const int column = job.columns.split(number), strip = job.strips.split(number);
    number += first_layer;
    const int plane = job.plane_groups.split(number) * (Packed ? 1 : N);
    const int row = top + strip * job.strip_rows;
    if (left + column >= job.column.targets || row >= job.row.targets) continue;

    const Lanes<T, Packed> lanes{Packed ? job.inner_extent - inner : job.plane_count - plane};
    const T* volume = static_cast<const T*>(job.source) + number * job.source_batch +
                      plane * job.source_plane + inner * job.source_inner;
    float total[kStripRows][N] = {};
    sum_strip(job, tables, lanes, volume, strip, column, total);

    int64_t offset = number * job.target_batch + plane * job.target_plane +
                     depth * job.depth.target_stride + row * job.row.target_stride +
                     (left + column) * job.column.target_stride + inner * job.target_inner;
#pragma unroll
    for (int place = 0; place < kStripRows; ++place, offset += job.row.target_stride) {
      if (place >= job.strip_rows || row + place >= job.row.targets) break;
      if (job.addend) {
        const auto addend =
            lanes.load(static_cast<const T*>(job.addend) + offset, job.target_plane, true);
#pragma unroll
        for (int i = 0; i < N; ++i) total[place][i] += static_cast<float>(addend.item[i]);
      }
      lanes.store(static_cast<T*>(job.target) + offset, job.target_plane, total[place]);
    }
  }
}

// `targets` neighbours share the taps.
Line line_of(const Volume::Dimension& dimension, const Job& job, int targets) {
  const Axis& axis = dimension.axis;
  // With room for a window's rounding to whole pixels.
  const double width = 2 * reach_of(axis, job.filter);
  const double taps =
      job.gradient ? (width + targets - 1) / axis.step + 2 : width + (targets - 1) * axis.step + 3;
  const auto sources = static_cast<double>(job.gradient ? axis.out : axis.in);
  return {axis, job.gradient ? dimension.y_stride : dimension.x_stride,
          job.gradient ? dimension.x_stride : dimension.y_stride,
          static_cast<int>(job.gradient ? axis.in : axis.out),
          static_cast<int>(std::fmin(taps, sources))};
}

Job job_of(const Part& part, const Volume& volume, bool gradient) {
  using Dimension = Volume::Dimension;
  const auto source = gradient ? &Dimension::y_stride : &Dimension::x_stride;
  const auto target = gradient ? &Dimension::x_stride : &Dimension::y_stride;
  Job job{};
  job.source = gradient ? part.y.data : part.x.data;
  job.target = gradient ? part.x.data : part.y.data;
  job.addend = part.addend.data;
  job.filter = part.geometry.filter;
  job.gradient = gradient;
  job.depth = line_of(volume.depth, job, 1);
  job.row = line_of(volume.row, job, 1);
  job.column = line_of(volume.column, job, 1);
  job.column.taps = round_up(job.column.taps, kChunk);
  job.source_batch = volume.batch.*source;
  job.source_plane = volume.plane.*source;
  job.source_inner = volume.inner.*source;
  job.target_batch = volume.batch.*target;
  job.target_plane = volume.plane.*target;
  job.target_inner = volume.inner.*target;
  job.inner_extent = static_cast<int>(volume.inner.axis.in);
  return job;
}

// Splits `extent` into equal tiles of at most `most`, and returns the size of one.
int64_t even_tile(int64_t extent, int64_t most) {
  return divide_up(extent, divide_up(extent, std::max<int64_t>(most, 1)));
}

// Returns the number of blocks, or 0 when the tables or the counts are too large.
int64_t plan_tiles(const Volume& volume, int pack, Job& job) {
  const int64_t units = divide_up(job.inner_extent, pack), planes = volume.plane.axis.in;
  const int64_t groups = volume.has_inner_packs ? planes : divide_up(planes, kPlaneLanes);
  const int64_t layers = groups * volume.batch.axis.in;
  const int64_t width = job.column.targets, height = job.row.targets;
  const int64_t pixels = layers * job.depth.targets * height * width * units;
  const int64_t resident =
      std::max(device_facts().multiprocessors, 1) * kBlocksPerMultiprocessor * kThreads;

  job.strip_rows = pixels >= resident * 2 ? kStripRows : pixels >= resident ? 2 : 1;
  job.row = line_of(volume.row, job, job.strip_rows);
  const int64_t strip_floats = job.row.taps * kStripRows;
  if (std::max<int64_t>({job.column.taps, strip_floats, job.depth.taps}) > kTableFloats) return 0;

  const int64_t items =
      kThreads * std::clamp<int64_t>(pixels / job.strip_rows / resident, 1, kItemsPerThread);
  const int64_t columns = even_tile(
      width, std::min<int64_t>({kMaxColumns, kTableFloats / job.column.taps, items / units}));
  const int64_t all_strips = divide_up(height, job.strip_rows);
  const int64_t strips = even_tile(
      all_strips,
      std::min<int64_t>({kMaxStrips, kTableFloats / strip_floats, items / (units * columns)}));
  const int64_t stack_layers = even_tile(layers, items / (units * columns * strips));

  job.plane_count = static_cast<int>(planes);
  job.depths = Divisor(job.depth.targets);
  job.tile_rows = Divisor(divide_up(all_strips, strips));
  job.tile_columns = Divisor(divide_up(width, columns));
  job.strips = Divisor(strips);
  job.columns = Divisor(columns);
  job.units = Divisor(units);
  job.plane_groups = Divisor(groups);
  job.layers = static_cast<uint32_t>(layers);
  job.stack_layers = static_cast<uint32_t>(stack_layers);
  return divide_up(layers, stack_layers) * job.depth.targets * job.tile_rows.value() *
         job.tile_columns.value();
}

}  // namespace

Status run_filter(const Call& call, const Part& part, bool gradient, Launched& launched) {
  constexpr int64_t kMaxCount = (int64_t{1} << 31) - 1;
  const std::optional<Volume> volume = volume_of(part);
  if (!volume || volume->batch.axis.in * volume->plane.axis.in > kMaxCount) {
    return Status::declined();
  }
  return with_tuned_type(part.x.type, [&](auto element) {
    using T = decltype(element);
    const bool packed = volume->has_inner_packs;
    Job job = job_of(part, *volume, gradient);
    const int64_t blocks = plan_tiles(*volume, packed ? kFullPack<T> : 1, job);
    if (blocks == 0 || blocks > kMaxCount) return Status::declined();

    const int64_t padding = gradient ? volume->x_padding : volume->y_padding;
    launched.kernel = packed ? "filter_inner_pack" : "filter_planes";
    launched.zeroed_padding = packed && padding > 0 && padding < kFullPack<T>;
    const size_t bytes = sizeof(float) * (job.columns.value() * job.column.taps + job.depth.taps +
                                          job.strips.value() * job.row.taps * kStripRows);
    const auto kernel = packed ? filter_kernel<T, true> : filter_kernel<T, false>;
    kernel<<<static_cast<unsigned>(blocks), kThreads, bytes, call.stream>>>(job);
    return check_launch();
  });
}

}  // namespace trtgraft::resize
