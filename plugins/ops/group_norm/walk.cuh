#pragma once

// How a thread reads its share of a tensor twice: first to measure it, and then to normalise it.

#include "core/async_copy.cuh"
#include "core/pack.cuh"
#include "core/warp.cuh"
#include "ops/group_norm/geometry.h"

namespace trtgraft::group_norm {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kLoadsInFlight = 4;
// How many packs a thread asks for ahead of those that it adds up. With more, the asking stalls and
// the adding starts late: on an H200, channels-last data takes 4% longer with 16, and 12% with all.
constexpr int kAhead = 8;
static_assert(kAhead % kLoadsInFlight == 0);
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

// The packs on their way to shared memory. A thread reads its walks in the order that it asked.
template <typename T, int N>
class Arrivals {
 public:
  // For the walk's first packs. `read` asks for the others.
  __device__ void ask(const T* x, const Walk& walk) {
    for (int k = 0; kKeeps<T, N> && k < min(walk.kept, kAhead); ++k, ++pending_) fetch(x, walk, k);
  }

  // The first value of the next walk, or zero if it has none.
  __device__ float peek(const T* x, const Walk& walk) const {
    if (!kKeeps<T, N> || walk.kept == 0)
      return walk.count > 0 ? static_cast<float>(x[walk.start]) : 0;
    wait(pending_ - 1);
    return static_cast<float>(*walk.place<T>(0));
  }

  // Calls add(i, x) for the i-th element of each pack: first of those that are not kept.
  template <typename Add>
  __device__ __forceinline__ void read(const T* x, const Walk& walk, Add&& add) {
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
    for (int done = 0; kKeeps<T, N> && done < walk.kept; done += kLoadsInFlight) {
      const int count = min(kLoadsInFlight, walk.kept - done);
#pragma unroll
      for (int k = 0; k < kLoadsInFlight; ++k) {
        if (done + kAhead + k >= walk.kept) break;
        fetch(x, walk, done + kAhead + k);
        ++pending_;
      }
      pending_ -= count;
      // Beyond the first packs, those of the walks to come were asked for earlier.
      wait(done < kAhead ? pending_ : min(walk.kept - done - count, kAhead));
#pragma unroll
      for (int k = 0; k < kLoadsInFlight; ++k) {
        if (k < count) add_pack(shared_pack<N>(walk.place<T>(done + k)));
      }
    }
  }

 private:
  __device__ static void fetch(const T* x, const Walk& walk, int pack) {
    copy_or_zero(walk.place<T>(pack), x + walk.offset(pack), true);
    commit_copies();
  }

  // For all but the `later` packs that were asked for last. The instruction takes only a constant.
  __device__ static void wait(int later) {
    if (later >= 16) return wait_for_copies<16>();
    if (later >= 8) return wait_for_copies<8>();
    if (later >= 4) return wait_for_copies<4>();
    wait_for_copies<0>();
  }

  int pending_ = 0;
};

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
