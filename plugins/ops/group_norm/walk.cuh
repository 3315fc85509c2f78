#pragma once

// How a thread reads its share of a tensor twice: first to measure it, and then to normalise it.

#include "core/async_copy.cuh"
#include "core/pack.cuh"
#include "core/warp.cuh"
#include "ops/group_norm/geometry.h"

namespace trtgraft::group_norm {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kLoadsInFlight = 4;
// A slot of shared memory holds one pack for each thread. Only whole packs are kept.
constexpr int kSlotBytes = 16 * kThreads;
template <typename T, int N>
constexpr bool kKeeps = N == kFullPack<T>;

// A thread's packs of one chunk: `count` of them, `step` elements apart. It may have none. The
// first `kept` of them stay in shared memory, from `slot` on.
struct Walk {
  int64_t start;
  int step, count, slot, kept;

  __device__ int64_t offset(int pack) const { return start + pack * step; }

  template <typename T>
  __device__ T* place(int pack) const {
    return shared_memory<T>() + ((slot + pack) * kThreads + threadIdx.x) * kFullPack<T>;
  }
};

template <typename T, int N>
__device__ __forceinline__ void keep_packs(const T* x, const Walk& walk) {
  if constexpr (kKeeps<T, N>) {
    for (int k = 0; k < walk.kept; ++k) copy_or_zero(walk.place<T>(k), x + walk.offset(k), true);
    commit_copies();
  }
}

// Zero for a thread with no packs.
template <typename T, int N>
__device__ __forceinline__ float first_value(const T* x, const Walk& walk) {
  if (!kKeeps<T, N> || walk.kept == 0)
    return walk.count > 0 ? static_cast<float>(x[walk.start]) : 0;
  wait_for_copies<0>();
  return static_cast<float>(*walk.place<T>(0));
}

// Calls add(i, x) for the i-th element of each pack, from the last pack to the first.
template <typename T, int N, typename Add>
__device__ __forceinline__ void read_packs(const T* x, const Walk& walk, Add&& add) {
  const auto add_pack = [&](const Pack<T, N>& pack) {
#pragma unroll
    for (int i = 0; i < N; ++i) add(i, static_cast<float>(pack.item[i]));
  };
  for (int last = walk.count - 1; last >= walk.kept; last -= kLoadsInFlight) {
    Pack<T, N> packs[kLoadsInFlight];
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      packs[k] = load_pack<N>(x + walk.offset(max(last - k, walk.kept)));
    }
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (last - k >= walk.kept) add_pack(packs[k]);
    }
  }
  if (!kKeeps<T, N> || walk.kept == 0) return;
  wait_for_copies<0>();
#pragma unroll 2
  for (int k = walk.kept - 1; k >= 0; --k) add_pack(shared_pack<N>(walk.place<T>(k)));
}

// Goes forwards, since what was measured last is the likeliest to be in the cache still.
template <typename T, int N, typename Normalise>
__device__ __forceinline__ void write_packs(const Geometry& g, const Walk& walk,
                                            Normalise&& normalise) {
  for (int done = 0; done < walk.count; done += kLoadsInFlight) {
    Pack<T, N> packs[kLoadsInFlight], addends[kLoadsInFlight] = {};
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      const int pack = min(done + k, walk.count - 1);
      packs[k] = kKeeps<T, N> && pack < walk.kept
                     ? shared_pack<N>(walk.place<T>(pack))
                     : load_pack<N>(g.x.as<const T>() + walk.offset(pack));
      if (g.addend.present()) addends[k] = load_pack<N>(g.addend.as<const T>() + walk.offset(pack));
    }
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (done + k >= walk.count) break;
      float values[N];
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = normalise(i, static_cast<float>(packs[k].item[i]));
      g.finish(values, [&](int i) { return static_cast<float>(addends[k].item[i]); });
      write_pack(g.y.as<T>() + walk.offset(done + k), round_pack<T>(values));
    }
  }
}

}  // namespace trtgraft::group_norm
