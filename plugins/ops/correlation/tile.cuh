#pragma once

#include "core/device.h"
#include "core/pack.cuh"
#include "ops/correlation/instructions.cuh"
#include "ops/correlation/tiling.h"

namespace trtgraft::correlation {

inline constexpr int kWarp = 32;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarp; }

// fp16 and bf16 share one kernel, which moves them as bits and branches only around arithmetic.
using HalfBits = uint16_t;

template <typename Body>
__device__ __forceinline__ void with_half_type(bool bfloat, Body&& body) {
  if (bfloat) {
    body(__nv_bfloat16{});
  } else {
    body(__half{});
  }
}

template <int N, typename T>
__device__ __forceinline__ Pack<T, N> shared_pack(const T* address) {
  const auto bits = *reinterpret_cast<const Word<sizeof(T) * N>*>(address);
  Pack<T, N> pack;
  memcpy(&pack, &bits, sizeof(bits));
  return pack;
}

// Which neighbours the lanes of a warp read at once, and so must find in different banks.
enum class Stagger { kNothing, kRows, kRuns };

// Rows of an image in shared memory, in the image's own order: a run is a channel's columns when
// planar, and a pixel's channels otherwise.
template <typename T, bool Planar, int Columns, int Channels, Stagger Lanes>
struct Tile {
  using Element = T;
  static constexpr bool kPlanar = Planar;
  static constexpr int kColumns = Columns, kChannels = Channels;
  static constexpr int kRun = Planar ? Columns : Channels;
  static constexpr int kRunPitch = Lanes == Stagger::kRuns ? staggered(kRun, sizeof(T)) : kRun;
  static constexpr int kRow = kRunPitch * (Planar ? Channels : Columns);
  static constexpr int kRowPitch = Lanes == Stagger::kRows ? staggered(kRow, sizeof(T)) : kRow;

  GRAFT_HD static constexpr int offset(int channel, int row, int column) {
    return row * kRowPitch + (Planar ? channel * kRunPitch + column : column * kRunPitch + channel);
  }

  // This lane's address for load_matrices(), in the 8x8 matrix that starts at the position.
  __device__ static int matrix_row(int channel, int column) {
    return offset(channel, 0, column) + lane_index() % 8 * kRunPitch;
  }
};

// The rows of an image that go to or from a tile.
struct Region {
  const Image& image;
  const Grid& grid;
  Place place;
  int first_channel;
  // Where the first row goes, when the tile is a ring.
  int first_slot = 0;
};

// Shares out accesses of `Width` elements. A thread works out an address once for `Batch` of them,
// and calls visit(offsets in the tile, addresses, counts of elements that exist).
template <typename Tile, int Rows, int Slots, int Threads, int Width, int Batch, typename Visit>
__device__ __forceinline__ void walk_tile(const Region& region, Visit&& visit) {
  using T = typename Tile::Element;
  constexpr int kAlong = Tile::kRun / Width;
  constexpr int kGroups = (Tile::kPlanar ? Tile::kChannels : Tile::kColumns) / Batch;
  static_assert(kAlong * Width * kGroups * Batch == Tile::kColumns * Tile::kChannels);
  const Image& image = region.image;
  const int column_step = region.grid.column_step();
  const int64_t jump = Tile::kPlanar ? int64_t{image.channel_stride} * kGroups
                                     : int64_t{image.column_stride} * (column_step * kGroups);
#pragma unroll 1
  for (unsigned item = pinned_thread_index(); item < Rows * kGroups * kAlong; item += Threads) {
    const int along = item % kAlong * Width, run = item / kAlong % kGroups;
    const int row = item / (kAlong * kGroups);
    const int channel = Tile::kPlanar ? run : along, column = Tile::kPlanar ? along : run;
    const int c = region.first_channel + channel, x = region.place.x + column * column_step;
    const int y = region.place.y + row * region.grid.row_step();
    const int slot = Slots == Rows ? row : (region.first_slot + row) % unsigned{Slots};
    T* address = image.at<T>(region.place.n, c, y, x);
    const bool exists = image.has_row(y) && (!Tile::kPlanar || image.has_column(x));
    const int channels_left = exists ? max(image.channels - c, 0) : 0;

    int offsets[Batch], counts[Batch];
    T* addresses[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i, address += jump) {
      offsets[i] = Tile::offset(channel, slot, column) + i * kGroups * Tile::kRunPitch;
      addresses[i] = address;
      if constexpr (Tile::kPlanar) {
        counts[i] = i * kGroups < channels_left ? Width : 0;
      } else {
        counts[i] = image.has_column(x + i * kGroups * column_step) ? min(channels_left, Width) : 0;
      }
    }
    visit(offsets, addresses, counts);
  }
}

// Calls body(width) with the image's access, in elements, as a constant.
template <typename T, typename Body>
__device__ __forceinline__ void with_access_width(const Image& image, Body&& body) {
  if (image.access_bytes == 16) {
    body(std::integral_constant<int, 16 / sizeof(T)>{});
  } else if (image.access_bytes == 8) {
    body(std::integral_constant<int, 8 / sizeof(T)>{});
  } else {
    body(std::integral_constant<int, 1>{});
  }
}

// Starts to copy rows into a tile, with zeros for whatever lies outside the image.
template <typename Tile, int Rows, int Threads, int Slots = Rows>
__device__ __forceinline__ void load_tile(typename Tile::Element* tile, const Region& region) {
  using T = typename Tile::Element;
  with_access_width<T>(region.image, [&](auto width) {
    constexpr int kWidth = decltype(width)::value, kBytes = kWidth * sizeof(T);
    // Two bytes cannot be copied asynchronously, so many loads must be in flight instead.
    constexpr int kBatch = kBytes == 2                 ? (Tile::kPlanar ? 16 : 8)
                           : Tile::kPlanar && Rows > 1 ? 8
                                                       : 4;
    walk_tile<Tile, Rows, Slots, Threads, kWidth, kBatch>(
        region, [&](auto& offsets, auto& addresses, auto& counts) {
          if constexpr (kBytes == 2) {
            T values[kBatch];
#pragma unroll
            for (int i = 0; i < kBatch; ++i) values[i] = counts[i] ? __ldg(addresses[i]) : T{};
#pragma unroll
            for (int i = 0; i < kBatch; ++i) tile[offsets[i]] = values[i];
          } else {
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
              copy_async<kBytes>(tile + offsets[i], addresses[i], counts[i] * int{sizeof(T)});
            }
          }
        });
  });
}

template <typename Tile, int Rows, int Threads>
__device__ __forceinline__ void store_tile(const typename Tile::Element* tile,
                                           const Region& region) {
  with_access_width<typename Tile::Element>(region.image, [&](auto width) {
    constexpr int kWidth = decltype(width)::value, kBatch = 4;
    walk_tile<Tile, Rows, Rows, Threads, kWidth, kBatch>(
        region, [&](auto& offsets, auto& addresses, auto& counts) {
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const auto pack = shared_pack<kWidth>(tile + offsets[i]);
            if (counts[i]) store_pack(addresses[i], pack);
          }
        });
  });
}

// Declines when the GPU, or the code that was built for it, cannot run the kernel.
template <typename Plan>
Status launch_tiles(void (*kernel)(Plan), const Plan& plan, int threads, size_t shared_bytes,
                    const Call& call) {
  if (plan.grid.blocks > INT32_MAX ||
      shared_bytes > static_cast<size_t>(device_facts().shared_bytes)) {
    return Status::declined();
  }
  if (plan.bfloat) {
    cudaFuncAttributes attributes;
    GRAFT_TRY(check_cuda(cudaFuncGetAttributes(&attributes, kernel)));
    if (attributes.ptxVersion < 80) return Status::declined();
  }
  GRAFT_TRY(allow_shared_memory(kernel, shared_bytes));
  kernel<<<static_cast<unsigned>(plan.grid.blocks), threads, shared_bytes, call.stream>>>(plan);
  return check_launch();
}

inline bool is_declined(const Status& status) { return status.code() == Status::Code::kDeclined; }

}  // namespace trtgraft::correlation
