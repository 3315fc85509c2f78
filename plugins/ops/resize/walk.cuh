#pragma once

// A thread owns a few elements of an output row and walks down a strip of rows. It keeps the input
// rows that it has interpolated horizontally in registers, so an enlargement reads each only once.

#include "core/device.h"
#include "core/element.cuh"
#include "core/pack.cuh"
#include "ops/resize/walk.h"

namespace trtgraft::resize {

// These hide how a value was computed. The compiler would otherwise compute each tap's offset again
// for every row, or fold the row's offset into it in 64 bits.
template <typename T>
__device__ __forceinline__ T* opaque(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}
__device__ __forceinline__ int opaque(int offset) {
  asm volatile("" : "+r"(offset));
  return offset;
}

// A pack as it was loaded. Taking it apart any earlier than its use would wait for the load.
template <typename T, int N>
struct PendingPack {
  Word<sizeof(T) * N> bits{};

  __device__ __forceinline__ void load(const T* address) {
    bits = __ldg(reinterpret_cast<const decltype(bits)*>(address));
  }

  __device__ __forceinline__ void add_to(float* value) const {
    Pack<T, N> pack;
    memcpy(static_cast<void*>(&pack), &bits, sizeof(bits));
#pragma unroll
    for (int i = 0; i < N; ++i) value[i] += static_cast<float>(pack.item[i]);
  }
};

constexpr int taps_of(Mode mode) {
  return mode == Mode::kNearest ? 1 : mode == Mode::kLinear ? 2 : 4;
}

// The pixels from `first` on, to be clamped to the axis. When `centred`, only one has any weight.
template <int Taps>
struct TapRun {
  int first;
  bool centred = true;
  float weight[Taps] = {1};

  __device__ __forceinline__ TapRun(const Walks& walks, const Ruler& ruler, int index) {
    if constexpr (Taps == 1) {
      first = ruler.nearest(index);
    } else if constexpr (Taps == 2) {
      const auto at = clamp_position(ruler.locate(index), ruler.last);
      first = at.base;
      centred = at.fraction == 0;
      weight[0] = 1 - at.fraction;
      weight[1] = at.fraction;
    } else {
      const auto at = ruler.locate(index);
      first = at.base - 1;
      centred = at.fraction == 0;
      cubic_weights(at, ruler.last, walks.cubic_a, walks.exclude_outside, weight);
    }
  }

  static constexpr int kCentre = Taps == 4 ? 1 : 0;
};

// Taps that are all read whatever their weight. A weight of zero would spread a neighbour's NaN, so
// on a centre every tap reads that pixel, with shares that add up without rounding.
template <int Taps>
struct TapSet {
  int pixel[Taps];
  float weight[Taps];

  __device__ __forceinline__ TapSet(const Walks& walks, const Ruler& ruler, int index) {
    const TapRun<Taps> run(walks, ruler, index);
#pragma unroll
    for (int tap = 0; tap < Taps; ++tap) {
      const int at = run.first + (run.centred ? run.kCentre : tap);
      pixel[tap] = Taps == 4 ? clamp_index(at, ruler.last) : at;
      weight[tap] = run.centred ? 1.0f / (1 << (Taps - (tap ? tap : 1))) : run.weight[tap];
    }
  }
};

template <typename T, int N, int Taps>
class InnerPackColumn {
 public:
  __device__ __forceinline__ InnerPackColumn(const Walks& walks, const Walk& walk, uint32_t place) {
    const int channel = walk.column_units.split(place) * N;
    const TapSet<Taps> taps(walks, walk.column, place);
#pragma unroll
    for (int tap = 0; tap < Taps; ++tap) {
      source_[tap] = opaque(taps.pixel[tap] * walk.x_stride.column + channel);
      weight_[tap] = taps.weight[tap];
    }
    target_ = opaque(place * walk.y_stride.column + channel);
    channels_ = opaque(walk.inner_extent - channel);
  }

  __device__ __forceinline__ int first_source() const { return source_[0]; }
  __device__ __forceinline__ int target(int) const { return target_; }

  __device__ __forceinline__ void interpolate(const T* row, float (&value)[N]) const {
#pragma unroll
    for (int tap = 0; tap < Taps; ++tap) {
      const Pack<T, N> pack = load_pack<N>(row + source_[tap]);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float item = pack.item[i];
        value[i] = Taps == 1 ? item : fmaf(weight_[tap], item, tap ? value[i] : -0.0f);
      }
    }
  }

  __device__ __forceinline__ void store(T* row, float (&value)[N]) const {
    if (channels_ < N) {
#pragma unroll
      for (int i = 1; i < N; ++i) value[i] = i < channels_ ? value[i] : 0;
    }
    store_pack(row + target_, round_pack<T>(value));
  }

 private:
  int source_[Taps], target_, channels_;
  float weight_[Taps];
};

template <typename T, int N, int Taps, bool Packed>
class GatheredColumns {
 public:
  __device__ __forceinline__ GatheredColumns(const Walks& walks, const Walk& walk, uint32_t place) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int element = Packed ? place * N + i : place + i * walk.row_threads.value();
      const bool exists = Packed || element < walk.row_elements;
      uint32_t column = exists ? element : place;
      const int inner = walk.column_units.split(column);
      const TapSet<Taps> taps(walks, walk.column, column);
#pragma unroll
      for (int tap = 0; tap < Taps; ++tap) {
        source_[i][tap] =
            opaque(taps.pixel[tap] * walk.x_stride.column + inner * walk.x_stride.inner);
        weight_[i][tap] = taps.weight[tap];
      }
      if (!Packed) target_[i] = opaque(column * walk.y_stride.column + inner * walk.y_stride.inner);
      count_ += exists;
    }
    if (Packed) target_[0] = place * N;
    count_ = opaque(count_);
  }

  __device__ __forceinline__ int first_source() const { return source_[0][0]; }
  __device__ __forceinline__ int target(int piece) const { return target_[piece]; }

  __device__ __forceinline__ void interpolate(const T* row, float (&value)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int tap = 0; tap < Taps; ++tap) {
        const float item = load_pack<1>(row + source_[i][tap]).item[0];
        value[i] = Taps == 1 ? item : fmaf(weight_[i][tap], item, tap ? value[i] : -0.0f);
      }
    }
  }

  __device__ __forceinline__ void store(T* row, float (&value)[N]) const {
    if constexpr (Packed) {
      store_pack(row + target_[0], round_pack<T>(value));
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < count_) row[target_[i]] = static_cast<T>(value[i]);
      }
    }
  }

 private:
  int source_[N][Taps], target_[N], count_ = 0;
  float weight_[N][Taps];
};

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The consecutive input rows under the current output row, interpolated on the other axes.
template <typename T, int N, int Taps, bool BlendsDepth, typename Columns>
class RowWindow {
 public:
  __device__ __forceinline__ RowWindow(const Walks& walks, const Walk& walk, const Columns& columns,
                                       const T* volume, int depth)
      : walk_(walk), columns_(columns), depth_(walks, walk.depth, depth) {
    slice_ = opaque(volume + depth_.pixel[0] * walk.x_stride.depth);
  }

  __device__ __forceinline__ void prefetch_rows(int first, int last) const {
#pragma unroll 1
    for (int row = first; row <= last; ++row) prefetch(address(row) + columns_.first_source());
  }

  __device__ __forceinline__ void move_to(int first) {
    if (Taps <= 2 && first - first_ >= Taps) {
#pragma unroll
      for (int tap = 0; tap < Taps; ++tap) read(first + tap, row_[tap]);
      first_ = first;
    }
#pragma unroll 1
    for (first_ = max(first_, first - Taps); Taps > 1 && first_ < first; ++first_) {
#pragma unroll
      for (int tap = 1; tap < Taps; ++tap) {
#pragma unroll
        for (int i = 0; i < N; ++i) row_[tap - 1][i] = row_[tap][i];
      }
      read(first_ + Taps, row_[Taps - 1]);
    }
  }

  __device__ __forceinline__ void blend(const TapRun<Taps>& run, float (&value)[N]) const {
    if (run.centred) {
#pragma unroll
      for (int i = 0; i < N; ++i) value[i] = row_[run.kCentre][i];
      return;
    }
#pragma unroll
    for (int tap = 0; tap < Taps; ++tap) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        value[i] = fmaf(run.weight[tap], row_[tap][i], tap ? value[i] : -0.0f);
      }
    }
  }

 private:
  __device__ __forceinline__ const T* address(int row) const {
    return opaque(slice_ + int64_t{clamp_index(row, walk_.row.last)} * walk_.x_stride.row);
  }

  __device__ __forceinline__ void read(int row, float (&value)[N]) const {
    const T* near = address(row);
    columns_.interpolate(near, value);
    if constexpr (BlendsDepth) {
      float far[N];
      const int64_t distance = (depth_.pixel[1] - depth_.pixel[0]) * walk_.x_stride.depth;
      columns_.interpolate(opaque(near + distance), far);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        value[i] = fmaf(depth_.weight[1], far[i], depth_.weight[0] * value[i]);
      }
    }
  }

  const Walk& walk_;
  const Columns& columns_;
  const TapSet<BlendsDepth ? 2 : 1> depth_;
  const T* slice_;
  int first_ = -2 * Taps;
  float row_[Taps][N] = {};
};

template <typename T, Holding H, Mode M, bool BlendsDepth>
__global__ void __launch_bounds__(kWalkThreads) walk_kernel(const __grid_constant__ Walks walks) {
  constexpr int N = held_elements(H, M, sizeof(T)), Taps = taps_of(M);
  constexpr int Pieces = H == Holding::kScattered ? N : 1;
  using Columns = std::conditional_t<H == Holding::kInnerPack, InnerPackColumn<T, N, Taps>,
                                     GatheredColumns<T, N, Taps, H == Holding::kRowPack>>;
  int part = walks.count - 1;
  while (blockIdx.x < walks.part[part].first_block) --part;
  const Walk& walk = walks.part[part];
  uint32_t number = (blockIdx.x - walk.first_block) * kWalkThreads + threadIdx.x;
  if (number >= walk.threads) return;

  const Columns columns(walks, walk, walk.row_threads.split(number));
  const int top = walk.strips.split(number) * walk.strip_height;
  const int bottom = opaque(min(top + walk.strip_height, walk.height));
  const int depth = walk.depths.split(number);
  const int64_t plane = walk.planes.split(number), batch = number;

  const T* volume =
      static_cast<const T*>(walk.x) + batch * walk.x_stride.batch + plane * walk.x_stride.plane;
  RowWindow<T, N, Taps, BlendsDepth, Columns> window(walks, walk, columns, volume, depth);
  if (walk.prefetches) {
    window.prefetch_rows(walk.row.locate(top).base + 1,
                         walk.row.locate(bottom - 1).base + Taps / 2);
  }

  int64_t offset = batch * walk.y_stride.batch + plane * walk.y_stride.plane +
                   depth * walk.y_stride.depth + int64_t{top} * walk.y_stride.row;
  const T* const addend = static_cast<const T*>(walk.addend);
#pragma unroll 1
  for (int row = top; row < bottom; ++row, offset += walk.y_stride.row) {
    PendingPack<T, N / Pieces> pending[Pieces];
#pragma unroll
    for (int i = 0; i < Pieces; ++i) {
      if (addend) pending[i].load(addend + offset + columns.target(i));
    }
    const TapRun<Taps> run(walks, walk.row, row);
    window.move_to(run.first);
    float value[N];
    window.blend(run, value);
    if (addend) {
#pragma unroll
      for (int i = 0; i < Pieces; ++i) pending[i].add_to(value + i);
    }
    columns.store(static_cast<T*>(walk.y) + offset, value);
  }
}

template <Holding H>
Status launch_walks(const Call& call, DType type, const Walks& walks) {
  return with_tuned_type(type, [&](auto element) {
    using T = decltype(element);
    const auto kernel = walks.mode == Mode::kNearest ? walk_kernel<T, H, Mode::kNearest, false>
                        : walks.mode == Mode::kCubic ? walk_kernel<T, H, Mode::kCubic, false>
                        : walks.blends_depth         ? walk_kernel<T, H, Mode::kLinear, true>
                                                     : walk_kernel<T, H, Mode::kLinear, false>;
    kernel<<<walks.blocks, kWalkThreads, 0, call.stream>>>(walks);
    return check_launch();
  });
}

}  // namespace trtgraft::resize
