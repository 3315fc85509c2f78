// The target is written in aligned 16-byte packs, wherever its rows begin. Most packs are a stretch
// of one source row, shifted in registers from two aligned loads. The few that touch a border are
// queued, and the block then shares out their units, so that no warp waits for one slow thread.

#include <algorithm>

#include "core/device.h"
#include "core/element.cuh"
#include "core/pack.cuh"
#include "ops/pad/rows.h"

namespace trtgraft::pad {
namespace {

constexpr int kThreads = 128;
constexpr int kPacksPerThread = 4;
constexpr int kBlockPacks = kThreads * kPacksPerThread;
constexpr int kUnitsInFlight = 4;

// In place of a source offset.
constexpr int kConstant = -1, kBorder = -2, kNothing = -3;

struct Job {
  Rows rows;
  const void* source;
  void* target;
  // Units from the 16-byte boundary before each tensor.
  int source_lead, target_lead;
  // The constant, repeated, unless `given` points to it.
  uint4 constant;
  const unsigned char* given;
  int element_bytes;
  // What to keep of the last pack of a pixel, when that holds channel padding.
  bool masks;
  Divisor pixel_packs;
  uint4 mask;
};

GRAFT_HD uint4 repeated(const unsigned char* element, int element_bytes) {
  uint32_t word[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    word[i / 4] |= uint32_t{element[i & (element_bytes - 1)]} << 8 * (i % 4);
  }
  return {word[0], word[1], word[2], word[3]};
}

__device__ __forceinline__ uint4 masked(const Job& job, uint32_t pack, uint4 value) {
  if (!job.masks || job.pixel_packs.split(pack) + 1 != job.pixel_packs.value()) return value;
  return {value.x & job.mask.x, value.y & job.mask.y, value.z & job.mask.z, value.w & job.mask.w};
}

// The outermost index is what remains of the row number.
__device__ __forceinline__ int outer_index(const Rows& rows, int level, uint32_t& row) {
  return level + 1 < kOuterAxes ? rows.outer[level].targets.split(row) : row;
}

template <int Bytes>
struct Copying {
  using Unit = Word<Bytes>;

  // The row's source offset, or kConstant.
  __device__ __forceinline__ static int row_source(const Rows& rows, uint32_t row) {
    int offset = 0;
    bool is_constant = false;
#pragma unroll
    for (int level = 0; level < kOuterAxes; ++level) {
      const int source = rows.outer[level].axis.source(rows.mode, outer_index(rows, level, row));
      is_constant |= source < 0;
      offset += source * rows.outer[level].source_stride;
    }
    return is_constant ? kConstant : offset;
  }

  __device__ __forceinline__ static Unit unit(const Job& job, uint32_t number, uint4 constant) {
    const Rows& rows = job.rows;
    const int inner = rows.inner.split(number);
    const int column = rows.column.axis.source(rows.mode, rows.column.targets.split(number));
    const int row = row_source(rows, number);
    Unit value;
    memcpy(&value, &constant, sizeof(value));
    if (row < 0 || column < 0) return value;
    return __ldg(static_cast<const Unit*>(job.source) +
                 (row + column * rows.inner.value() + inner));
  }
};

template <typename T>
struct Folding {
  using Unit = T;

  // The row's source offset, or kBorder when it has several.
  __device__ __forceinline__ static int row_source(const Rows& rows, uint32_t row) {
    int offset = 0;
    bool is_plain = true;
#pragma unroll
    for (int level = 0; level < kOuterAxes; ++level) {
      const Rows::Dimension& outer = rows.outer[level];
      const int index = outer_index(rows, level, row);
      is_plain &= index >= outer.plain_begin && index < outer.plain_end;
      offset += is_plain ? (index + outer.shift) * outer.source_stride : 0;
    }
    return is_plain ? offset : kBorder;
  }

  __device__ __noinline__ static Unit unit(const Job& job, uint32_t number, uint4) {
    const Rows& rows = job.rows;
    const T* source = static_cast<const T*>(job.source) + rows.inner.split(number);
    Copies<int> copies[kOuterAxes + 1];
    copies[0] = rows.column.axis.copies(rows.mode, rows.column.targets.split(number));
#pragma unroll
    for (int level = 0; level < kOuterAxes; ++level) {
      copies[level + 1] =
          rows.outer[level].axis.copies(rows.mode, outer_index(rows, level, number));
    }
    float sum = 0;
    add<kOuterAxes>(rows, copies, source, sum);
    return static_cast<T>(sum);
  }

 private:
  template <int Level>
  __device__ __forceinline__ static void add(const Rows& rows, const Copies<int>* copies,
                                             const T* source, float& sum) {
#pragma unroll 1
    for (Copies<int> copy = copies[Level]; !copy.done(); copy.advance()) {
      if constexpr (Level == 0) {
        sum += static_cast<float>(load_pack<1>(source + copy.at * rows.inner.value()).item[0]);
      } else {
        add<Level - 1>(rows, copies, source + copy.at * rows.outer[Level - 1].source_stride, sum);
      }
    }
  }
};

// The source offset, from the boundary before the tensor, of the pack that starts at this unit.
template <typename Policy, int N>
__device__ __forceinline__ int pack_source(const Job& job, int first) {
  const Rows& rows = job.rows;
  if (first >= rows.target_units) return kNothing;
  if (first < 0) return kBorder;
  uint32_t row = first;
  const int place = rows.row_units.split(row), inner = rows.inner.value();
  if (place + N > static_cast<int>(rows.row_units.value())) return kBorder;
  const int row_offset = Policy::row_source(rows, row);
  if (row_offset < 0) return row_offset;

  const int begin = rows.column.plain_begin * inner, end = rows.column.plain_end * inner;
  if (place < begin || place + N > end) {
    const bool is_outside = place + N <= begin || place >= end;
    return rows.mode == Mode::kConstant && is_outside ? kConstant : kBorder;
  }
  const int offset = row_offset + place + rows.column.shift * inner + job.source_lead;
  // Aligned loads must not reach beyond the tensor.
  const bool is_inside = (offset & -N) >= job.source_lead &&
                         ((offset + N - 1) | (N - 1)) < rows.source_units + job.source_lead;
  return is_inside ? offset : kBorder;
}

// The 16 bytes that start `bytes` into `low`.
template <int UnitBytes>
__device__ __forceinline__ uint4 shifted(uint4 low, uint4 high, int bytes) {
  uint32_t word[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6 && UnitBytes <= 8; ++i) word[i] = bytes & 8 ? word[i + 2] : word[i];
#pragma unroll
  for (int i = 0; i < 5 && UnitBytes <= 4; ++i) word[i] = bytes & 4 ? word[i + 1] : word[i];
#pragma unroll
  for (int i = 0; i < 4 && UnitBytes <= 2; ++i) {
    word[i] = __funnelshift_r(word[i], word[i + 1], 8 * bytes);
  }
  return {word[0], word[1], word[2], word[3]};
}

template <typename Policy>
__global__ void __launch_bounds__(kThreads) pad_kernel(const __grid_constant__ Job job) {
  using Unit = typename Policy::Unit;
  constexpr int N = kFullPack<Unit>;
  __shared__ int queue[kBlockPacks];
  __shared__ int queued;
  if (threadIdx.x == 0) queued = 0;
  __syncthreads();

  const auto* source_packs =
      reinterpret_cast<const uint4*>(static_cast<const Unit*>(job.source) - job.source_lead);
  Unit* const target = static_cast<Unit*>(job.target);
  const int first_pack = blockIdx.x * kBlockPacks + threadIdx.x;
  const uint4 constant = job.given ? repeated(job.given, job.element_bytes) : job.constant;

  int source[kPacksPerThread];
  uint4 low[kPacksPerThread], high[kPacksPerThread];
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    const int first = (first_pack + i * kThreads) * N - job.target_lead;
    source[i] = pack_source<Policy, N>(job, first);
    low[i] = high[i] = constant;
    const uint4* address = source_packs + static_cast<uint32_t>(source[i]) / N;
    if (source[i] >= 0) low[i] = __ldg(address);
    if (source[i] >= 0 && (source[i] & (N - 1))) high[i] = __ldg(address + 1);
    if (source[i] == kBorder) queue[atomicAdd(&queued, 1)] = first;
  }
  __syncthreads();

  const int border_units = queued * N;
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    if (source[i] < kConstant) continue;
    const int pack = first_pack + i * kThreads, skipped = max(source[i], 0) & (N - 1);
    const uint4 value = shifted<sizeof(Unit)>(low[i], high[i], skipped * sizeof(Unit));
    *reinterpret_cast<uint4*>(target + (pack * N - job.target_lead)) =
        N == 1 ? masked(job, pack, value) : value;
  }

#pragma unroll 1
  for (int item = threadIdx.x; item < border_units; item += kThreads * kUnitsInFlight) {
    uint32_t number[kUnitsInFlight];
    Unit value[kUnitsInFlight];
    const auto end = static_cast<uint32_t>(job.rows.target_units);
#pragma unroll
    for (int i = 0; i < kUnitsInFlight; ++i) {
      const uint32_t own = item + i * kThreads;
      number[i] = own < static_cast<uint32_t>(border_units) ? queue[own / N] + own % N : end;
      value[i] = number[i] < end ? Policy::unit(job, number[i], constant) : Unit{};
    }
#pragma unroll
    for (int i = 0; i < kUnitsInFlight; ++i) {
      if constexpr (N == 1) value[i] = masked(job, number[i], value[i]);
      if (number[i] < end) target[number[i]] = value[i];
    }
  }
}

template <typename Policy>
Status launch(const Call& call, Job job) {
  constexpr int kBytes = sizeof(typename Policy::Unit);
  job.source = call.in[0].data;
  job.target = call.out[0].data;
  job.source_lead = reinterpret_cast<uintptr_t>(job.source) % 16 / kBytes;
  job.target_lead = reinterpret_cast<uintptr_t>(job.target) % 16 / kBytes;
  const int blocks = divide_up(job.target_lead + job.rows.target_units, kBlockPacks * 16 / kBytes);
  const auto kernel = pad_kernel<Policy>;
  kernel<<<blocks, kThreads, 0, call.stream>>>(job);
  return check_launch();
}

void mask_channel_padding(const Tensor& y, Job& job) {
  const int64_t padding_bytes = y.channel_padding * job.element_bytes;
  const int64_t pixel_bytes = y.pixel_stride() * job.element_bytes;
  job.masks =
      padding_bytes > 0 && padding_bytes < 16 && job.rows.unit_bytes == 16 && pixel_bytes % 16 == 0;
  if (!job.masks) return;
  unsigned char mask[16] = {};
  std::fill_n(mask, 16 - padding_bytes, 0xFF);
  job.mask = repeated(mask, 16);
  job.pixel_packs = Divisor(pixel_bytes / 16);
}

}  // namespace

Status run_tuned(const Call& call, const Geometry& geometry, const Constant& constant,
                 Launched& launched) {
  const std::optional<Rows> rows = rows_of(geometry, call.in[0], call.out[0], false);
  if (!rows) return Status::declined();
  Job job{};
  job.rows = *rows;
  job.element_bytes = size_of(call.in[0].type);
  job.constant = repeated(constant.bytes, job.element_bytes);
  job.given = constant.given;
  mask_channel_padding(call.out[0], job);
  launched = {"pad_packs", job.masks};
  switch (rows->unit_bytes) {
    case 1:
      return launch<Copying<1>>(call, job);
    case 2:
      return launch<Copying<2>>(call, job);
    case 4:
      return launch<Copying<4>>(call, job);
    case 8:
      return launch<Copying<8>>(call, job);
    default:
      return launch<Copying<16>>(call, job);
  }
}

Status run_tuned_grad(const Call& call, const Geometry& geometry, Launched& launched) {
  // The gradient of a constant pad is the opposite pad.
  if (geometry.mode == Mode::kConstant) {
    Geometry opposite = geometry;
    for (Axis<int64_t>& axis : opposite.axis) {
      axis = {axis.out, axis.in, axis.lead, axis.kept, axis.first};
    }
    return run_tuned(call, opposite, Constant(), launched);
  }
  const std::optional<Rows> rows = rows_of(geometry, call.in[0], call.out[0], true);
  if (!rows) return Status::declined();
  Job job{};
  job.rows = *rows;
  launched.kernel = "fold_packs";
  return with_tuned_type(
      call.in[0].type, [&](auto element) { return launch<Folding<decltype(element)>>(call, job); });
}

}  // namespace trtgraft::pad
