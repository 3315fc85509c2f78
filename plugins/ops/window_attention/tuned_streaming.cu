#include <algorithm>
#include <limits>

#include "core/async_copy.cuh"
#include "core/tensor_cores.cuh"
#include "core/warp.cuh"
#include "ops/window_attention/fragments.cuh"

// For windows of any size. A warp keeps 16 queries, and the window's keys and values stream past
// through two stages of shared memory, under a running softmax. As in tuned_tensor_cores.cu, a
// thread holds the scores of 8 consecutive keys. Scores are in units of log 2.

namespace trtgraft::window_attention {
namespace {

constexpr int kMaxWarps = 8;
// A step's keys are loaded by at least so many warps, even if there are not the queries for them.
constexpr int kMinWarps = 4;
// Floats from one run of 8 key columns to the next. The 8 spare ones avoid bank conflicts.
constexpr int kRunPitch = 8 * kTile + 8;

template <int Slices>
struct Stage {
  Words keys[Slices][kStep][4], values[Slices][kStep][4];
  uint8_t regions[kStep];
};

struct Streams {
  explicit Streams(const Blocks& blocks)
      : query_width(blocks.g.queries(1)),
        key_pitch(round_up(blocks.g.keys(1), blocks.g.relative.present() ? 8 : 1)),
        slots(blocks.g.keys(0) * key_pitch.value()),
        stages(slots > kStep ? 2 : 1),
        column_floats(key_pitch.value() / 8 * kRunPitch),
        term_floats(blocks.g.relative.present()
                        ? column_floats +
                              divide_up(round_up(slots, kStep), key_pitch.value()) * kTile
                        : 0) {}

  Divisor query_width;
  // With relative positions, rows of keys are padded so that a thread's 8 keys lie in one.
  Divisor key_pitch;
  int slots, stages;
  // Of a warp's products with the relative positions: those for the keys' columns, and all.
  int column_floats, term_floats;
  // The blocks that share a window's queries.
  Divisor parts;
};

template <typename T>
__device__ __forceinline__ void keep_greater(Words& words, const Words& others) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Pair greater = __hmax2(same_bits<Pair>(words.item[i]), same_bits<Pair>(others.item[i]));
    words.item[i] = same_bits<uint32_t>(greater);
  }
}

// Thread i of a quad gets item i of each of the four.
__device__ __forceinline__ void transpose_in_quad(Words& words) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = lane_index() & bit;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint32_t &low = words.item[i * (3 - bit)], &high = words.item[i * (3 - bit) + bit];
      const uint32_t other = __shfl_xor_sync(~0u, is_upper ? low : high, bit);
      low = is_upper ? other : low;
      high = is_upper ? high : other;
    }
  }
}

// What one thread does. Index r is for the upper or the lower of its two queries.
template <typename T, int Slices, bool Relative>
class Streaming {
  using Scores = float[8][4];

 public:
  __device__ __forceinline__ Streaming(const Blocks& blocks, const Streams& streams)
      : blocks_(blocks),
        g_(blocks.g),
        streams_(streams),
        window_(blocks, streams.parts.divide(blockIdx.x)) {}

  __device__ __forceinline__ void run() {
    Stage<Slices>* const stages = shared_memory<Stage<Slices>>();
    fetch(stages[0], 0);
    const uint32_t warp = uniform_warp_index();
    uint32_t rest = blockIdx.x;
    slot_ = (streams_.parts.split(rest) * (blockDim.x / kWarp) + warp) * kTile + quad_;
    terms_ = reinterpret_cast<float*>(stages + streams_.stages) + warp * streams_.term_floats;
    const bool has_work = __any_sync(~0u, (output_pixel(0) >= 0) | (output_pixel(1) >= 0));
    load_queries();
    if (Relative && has_work) multiply_relative();
#pragma unroll 1
    for (int first = 0; first < streams_.slots; first += kStep) {
      Stage<Slices>& stage = stages[first / kStep % 2];
      wait_for_copies<0>();
      if (!Relative && g_.cosine) normalise_keys(stage);
      __syncthreads();
      if (first + kStep < streams_.slots) fetch(stages[1 - first / kStep % 2], first + kStep);
      if (has_work) step(stage, first);
    }
    if (has_work) finish();
  }

 private:
  __device__ __forceinline__ int channel(int slice) const { return slice * kSlice + 8 * part_; }
  // Eight rows of values, as ldmatrix reads them, then lie in different banks.
  static __device__ __forceinline__ int swizzled(int row, int part) {
    return part ^ (row >> 1 & 3);
  }

  // Zeros past the head's last channel.
  __device__ __forceinline__ Words load(const T* head, int slice) const {
    return channel(slice) < blocks_.depth ? load_words(head + channel(slice))
                                          : zero_pack<uint32_t, 4>();
  }

  // The row and the column of a query's first token. A slot past the last stands for the last.
  __device__ __forceinline__ uint2 place(int r) const {
    uint32_t down = min(slot_ + 8 * r, blocks_.queries - 1);
    const uint32_t across = streams_.query_width.split(down);
    return {down * g_.pool[0], across * g_.pool[1]};
  }

  __device__ __forceinline__ int output_pixel(int r) const {
    const auto [down, across] = place(r);
    return slot_ + 8 * r < blocks_.queries ? window_.pooled_pixel(down, across) : -1;
  }

  __device__ __forceinline__ void fetch(Stage<Slices>& stage, int first) const {
#pragma unroll 1
    for (int row = threadIdx.x / 4; row < kStep; row += blockDim.x / 4) {
      const int slot = first + slot_in(row);
      uint32_t down = slot;
      const uint32_t across = streams_.key_pitch.split(down);
      const bool exists =
          slot < streams_.slots && (!Relative || static_cast<int>(across) < g_.window[1]);
      const int pixel = window_.pixel(down - g_.overlap[0], across - g_.overlap[1], exists);
      const T *key = window_.input(pixel, 1), *value = window_.input(pixel, 2);
#pragma unroll
      for (int s = 0; s < Slices; ++s) {
        const bool is_real = s + 1 < Slices || channel(s) < blocks_.depth;
        const int offset = is_real ? channel(s) : 0;
        copy_or_zero(&stage.keys[s][row][part_], key + offset, exists && is_real);
        copy_or_zero(&stage.values[s][row][swizzled(row, part_)], value + offset,
                     exists && is_real);
      }
      if (!Relative && window_.is_masked() && part_ == 0)
        stage.regions[slot - first] = window_.region(slot);
    }
    commit_copies();
  }

  // Each thread takes what it fetched itself, so no barrier comes before.
  __device__ __forceinline__ void normalise_keys(Stage<Slices>& stage) const {
#pragma unroll 1
    for (int row = threadIdx.x / 4; row < kStep; row += blockDim.x / 4) {
      Words token[Slices];
#pragma unroll
      for (int s = 0; s < Slices; ++s) token[s] = stage.keys[s][row][part_];
      normalise<T>(blocks_, token);
#pragma unroll
      for (int s = 0; s < Slices; ++s) stage.keys[s][row][part_] = token[s];
    }
  }

  __device__ __forceinline__ void load_queries() {
    Words tokens[2][Slices];
    const auto each_slice = [&](int i, int j, auto&& use) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto [down, across] = place(r);
        const T* head = window_.input(window_.pixel(down + i, across + j, true), 0);
#pragma unroll
        for (int s = 0; s < Slices; ++s) use(tokens[r][s], load(head, s));
      }
    };
    each_slice(0, 0, [](Words& words, const Words& first) { words = first; });
#pragma unroll 1
    for (int i = 1; !Relative && i < g_.pool[0] * g_.pool[1]; ++i) {
      each_slice(i / g_.pool[1], i % g_.pool[1],
                 [](Words& words, const Words& others) { keep_greater<T>(words, others); });
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      scale_[r] = window_.scale() * kLog2E;
      if (!Relative && g_.cosine) scale_[r] *= inverse_length<T>(blocks_, tokens[r]);
      // Were this a plain copy, ptxas would repeat it for every product.
      const bool exists = slot_ + 8 * r < blocks_.queries;
#pragma unroll
      for (int i = 0; i < 4 * Slices; ++i) {
        query_[i / 4][i / 2 % 2].item[i % 2 * 2 + r] = exists ? tokens[r][i / 4].item[i % 4] : 0;
      }
    }
  }

  __device__ __forceinline__ void multiply(float (&sums)[4], int slice, const Words& key) const {
    mma<T>(sums, query_[slice][0].item, key.item);
    mma<T>(sums, query_[slice][1].item, key.item + 2);
  }

  // Where the term of a key's row lies for the upper query. That for the lower one follows.
  __device__ __forceinline__ float* row_term(int row) const {
    return terms_ + streams_.column_floats + row * kTile + 2 * quad_;
  }
  // The same for an even column. Four terms lie there, in the order of the scores.
  __device__ __forceinline__ float* column_term(int run, int pair) const {
    return terms_ + run * kRunPitch + pair * kWarp + 4 * quad_;
  }

  // Each query's product with each distance's vector, stored by the row or column that lies at
  // that distance. Rows and columns that have no keys keep minus infinity.
  __device__ __forceinline__ void multiply_relative() const {
    for (int i = lane_index(); i < streams_.term_floats; i += kWarp) terms_[i] = -INFINITY;
    __syncwarp();
    const uint2 places[2] = {place(0), place(1)};
#pragma unroll
    for (int axis = 0; axis < 2; ++axis) {
      const int side = g_.window[axis], count = 2 * side - 1;
      const T* vectors = g_.relative.as<const T>() + g_.first_distance(axis) * blocks_.depth;
#pragma unroll 1
      for (int first = 0; first < count; first += kGroup) {
        float products[4][4] = {};
#pragma unroll
        for (int n = 0; n < 4 * Slices; ++n) {
          const T* vector = vectors + min(first + n % 4 * 8 + quad_, count - 1) * blocks_.depth;
          multiply(products[n % 4], n / 4, load(vector, n / 4));
        }
#pragma unroll
        for (int n = 0; n < 16; ++n) {
          const int r = n / 2 % 2, own = axis == 0 ? places[r].x : places[r].y;
          const int other = own + side - 1 - (first + n / 4 * 8 + 2 * part_ + n % 2);
          if (other < 0 || other >= side) continue;
          float* term = axis == 0 ? row_term(other) + r
                                  : column_term(other >> 3, other >> 1 & 3) + 2 * r + (other & 1);
          *term = products[n / 4][n % 4] * kLog2E;
        }
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void step(const Stage<Slices>& stage, int first) {
    const int start = first + 8 * part_, left = streams_.slots - start;
    Words bias[2][2] = {};
    if (!Relative && g_.has_bias()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // Whatever a thread reads in place of keys that do not exist is never used.
        const int r = i / 2, key = i % 2 * kGroup;
        bias[r][i % 2] = load_words(window_.bias(slot_ + 8 * r, blocks_.queries) +
                                    (key < left ? start + key : 0));
      }
    }
    Scores scores = {};
#pragma unroll
    for (int n = 0; n < 8 * Slices; ++n) {
      const int s = n / 8, j = n % 8;
      multiply(scores[j], s, shared_pack<4>(stage.keys[s][8 * j + quad_][part_].item));
    }
    if constexpr (Relative) {
      scale_and_add_terms(scores, start);
    } else {
      each_score(scores, [&](float& score, int r, int) { score *= scale_[r]; });
      if (g_.has_bias()) {
        each_score(scores, [&](float& score, int r, int key) {
          score += element<T>(bias[r][key / kGroup], key % 8) * kLog2E;
        });
      }
      if (window_.is_masked()) {
        const int own[2] = {window_.region(slot_), window_.region(slot_ + 8)};
        each_score(scores, [&](float& score, int r, int key) {
          if (stage.regions[8 * part_ + key] != own[r]) score += g_.mask * kLog2E;
        });
      }
      if (first + kStep > streams_.slots) {
        each_score(scores,
                   [&](float& score, int, int key) { score = key < left ? score : -INFINITY; });
      }
    }
    mix(stage, scores);
  }

  template <typename Body>
  static __device__ __forceinline__ void each_score(Scores& scores, Body&& body) {
#pragma unroll
    for (int n = 0; n < 32; ++n) body(scores[n / 4][n % 4], n / 2 % 2, key(n / 4, n % 4));
  }

  __device__ __forceinline__ void scale_and_add_terms(Scores& scores, int start) const {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      uint32_t down = start + group * kGroup;
      const uint32_t run = streams_.key_pitch.split(down) / 8;
      const auto row = shared_pack<2>(row_term(down));
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const auto columns = shared_pack<4>(column_term(run, pair));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& score = scores[4 * group + pair][i];
          score = score * scale_[i / 2] + (row.item[i / 2] + columns.item[i]);
        }
      }
    }
  }

  __device__ __forceinline__ void mix(const Stage<Slices>& stage, const Scores& scores) {
    float base[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float peak = peak_[r];
#pragma unroll
      for (const auto& four : scores) peak = fmaxf(peak, fmaxf(four[2 * r], four[2 * r + 1]));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
      // Until a key is unmasked, every weight is zero.
      base[r] = peak == -INFINITY ? 0 : peak;
      const float decay = power_of_two(peak_[r] - base[r]);
      peak_[r] = peak;
      total_[r] *= decay;
#pragma unroll
      for (int c = 0; c < 8 * Slices; ++c) sums_[c / 8][c / 2 % 4][2 * r + c % 2] *= decay;
    }
#pragma unroll
    for (int tile = 0; tile < kStep / kTile; ++tile) {
      Words weights;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int j = 2 * tile + i / 2, r = i % 2;
        const float low = power_of_two(scores[j][2 * r] - base[r]);
        const float high = power_of_two(scores[j][2 * r + 1] - base[r]);
        total_[r] += low + high;
        weights.item[i] = same_bits<uint32_t>(round_pack<T, 2>({low, high}));
      }
      const int row = lane_index() % kTile;
#pragma unroll
      for (int i = 0; i < 2 * Slices; ++i) {
        const int s = i / 2, half = i % 2, part = swizzled(row, 2 * half + lane_index() / kTile);
        uint32_t b[4];
        load_matrices<true>(b, &stage.values[s][tile * kTile + row][part]);
        mma<T>(sums_[s][2 * half], weights.item, b);
        mma<T>(sums_[s][2 * half + 1], weights.item, b + 2);
      }
    }
  }

  __device__ __forceinline__ void finish() const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float inverse = __fdividef(1, quad_sum(total_[r]));
      const int pixel = output_pixel(r);
#pragma unroll
      for (int s = 0; s < Slices; ++s) {
        float result[8];
#pragma unroll
        for (int c = 0; c < 8; ++c) result[c] = sums_[s][c / 2][2 * r + c % 2] * inverse;
        Words words = same_bits<Words>(round_pack<T>(result));
        transpose_in_quad(words);
        if (pixel >= 0 && channel(s) < blocks_.depth) {
          write_pack(reinterpret_cast<uint32_t*>(window_.output(pixel) + channel(s)), words);
        }
      }
    }
  }

  const Blocks& blocks_;
  const Geometry& g_;
  const Streams& streams_;
  const Window<T> window_;
  const int quad_ = lane_index() / 4, part_ = lane_index() % 4;
  // Of the upper query.
  int slot_;
  float* terms_;
  Words query_[Slices][2];
  float scale_[2], peak_[2] = {-INFINITY, -INFINITY}, total_[2] = {};
  float sums_[Slices][4][4] = {};
};

template <typename T, int Slices, bool Relative>
__global__ void __launch_bounds__(kMaxWarps* kWarp, Slices <= 2 ? 2 : 1)
    attend_streaming(const __grid_constant__ Blocks blocks,
                     const __grid_constant__ Streams streams) {
  Streaming<T, Slices, Relative>(blocks, streams).run();
}

template <typename T, int Slices>
Status launch(const Call& call, const Blocks& blocks) {
  const auto kernel = blocks.g.relative.present() ? attend_streaming<T, Slices, true>
                                                  : attend_streaming<T, Slices, false>;
  cudaFuncAttributes compiled;
  GRAFT_TRY(allow_all_shared_memory(kernel, compiled));
  if (compiled.ptxVersion < 80 && !std::is_same_v<T, __half>) return Status::declined();

  Streams streams(blocks);
  const int stage_bytes = streams.stages * sizeof(Stage<Slices>);
  const int warp_bytes = streams.term_floats * sizeof(float);
  const int room = compiled.maxDynamicSharedSizeBytes - stage_bytes;
  if (room < warp_bytes) return Status::declined();
  const int fitting = std::min(kMaxWarps, room / std::max(warp_bytes, 1));
  // Of wide heads only one full block fits a multiprocessor, and nothing would hide its first
  // loads.
  const int most =
      std::min(fitting, Slices > 2 && streams.slots <= 8 * kStep ? kMinWarps : kMaxWarps);
  const int tiles = divide_up(blocks.queries, kTile), parts = divide_up(tiles, most);
  const int warps = std::max(divide_up(tiles, parts), std::min(most, kMinWarps));
  const int64_t count = blocks.count() * parts;
  if (count > std::numeric_limits<int32_t>::max()) return Status::declined();
  streams.parts = Divisor(parts);
  const size_t bytes = stage_bytes + warps * warp_bytes;
  kernel<<<static_cast<unsigned>(count), warps * kWarp, bytes, call.stream>>>(blocks, streams);
  return check_launch();
}

}  // namespace

Status launch_streaming(const Call& call, const Blocks& blocks) {
  const Geometry& g = blocks.g;
  if (g.relative.present() ? g.has_bias() || g.mask != 0 : g.has_bias() && !blocks.bias_is_packed) {
    return Status::declined();
  }
  return with_tuned_type(g.y.type, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
      constexpr std::array launches{launch<T, 1>, launch<T, 2>, launch<T, 3>, launch<T, 4>};
      static_assert(launches.size() * kSlice == kMaxStreamedDepth);
      return launches[(blocks.depth - 1) / kSlice](call, blocks);
    } else {
      return Status::declined();
    }
  });
}

}  // namespace trtgraft::window_attention
