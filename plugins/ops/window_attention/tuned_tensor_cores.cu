#include "core/tensor_cores.cuh"
#include "core/warp.cuh"
#include "ops/window_attention/fragments.cuh"

// A warp takes 16 queries at a time. A sum does not mind its order, so each thread of a quad holds
// 8 consecutive channels of two tokens and the scores of 8 consecutive keys, not the scattered ones
// that the instruction expects. Keys and values are shuffled to suit on their way to shared memory.
// Every global access is then 16 bytes wide.

namespace trtgraft::window_attention {
namespace {

// A small window has no more than one step of keys, and needs no rescaling.
constexpr int kSmallWarps = kStep / kTile;
// Wider heads take more registers, so their blocks are smaller.
template <int Slices>
constexpr int kLargeWarps = 8 / Slices;
// Words from one shared value row to the next. The four spare ones avoid bank conflicts.
constexpr int kValuePitch = kSlice / 2 + 4;

// What one thread does. Index r is for the upper or the lower of its two rows of a tile.
template <typename T, int Slices, bool Small>
class Attention {
  struct Tokens {
    Words words[2][Slices];
  };
  struct Queries {
    int slot[2];
    int pixel[2];
    Tokens tokens;
  };
  struct Bias {
    Words keys[2][kStep / kGroup];
  };
  struct Running {
    Words query[Slices][2];
    float scale[2], peak[2] = {-INFINITY, -INFINITY}, total[2] = {};
    float sums[Slices][4][4] = {};
  };

 public:
  static GRAFT_HD int rows(int tokens) { return Small ? kStep : round_up(tokens, kGroup); }
  static size_t shared_bytes(int tokens) {
    return rows(tokens) * (Slices * (4 * sizeof(Words) + kValuePitch * sizeof(uint32_t)) + 1);
  }

  __device__ __forceinline__ explicit Attention(const Blocks& blocks)
      : blocks_(blocks), window_(blocks), tokens_(blocks.g.tokens()), rows_(rows(tokens_)) {
    keys_ = shared_memory<Words>();
    values_ = reinterpret_cast<uint32_t*>(keys_ + Slices * rows_ * 4);
    regions_ = reinterpret_cast<uint8_t*>(values_ + Slices * rows_ * kValuePitch);
  }

  // All of a warp's loads are in flight together.
  __device__ __forceinline__ void run_small() {
    const int row = warp_index() * kTile + quad_;
    const Queries queries = load_queries(slot_in(row), slot_in(row + 8));
    const Tokens keys = load(queries.slot, queries.pixel, 1);
    const Tokens values = load(queries.slot, queries.pixel, 2);
    const Bias bias = load_bias(queries, 0);
    Running running;
    stage(row, keys, values);
    begin(queries, running);
    __syncthreads();
    last_step<2>(queries, bias, 0, running);
    finish(queries.pixel, running);
  }

  // What a step or a tile reads is asked for during the one before.
  __device__ __forceinline__ void run_large() {
    const int stride = blockDim.x / kWarp * kTile, start = uniform_warp_index() * kTile;
    Queries queries = load_queries(start + quad_, start + quad_ + 8);
#pragma unroll 2
    for (int top = start; top < rows_; top += stride) {
      const int slot[2] = {slot_in(top + quad_), slot_in(top + quad_ + 8)};
      const int pixel[2] = {window_.pixel(slot[0]), window_.pixel(slot[1])};
      stage(top + quad_, load(slot, pixel, 1), load(slot, pixel, 2));
    }
    Bias bias = load_bias(queries, 0);
    __syncthreads();
    for (int top = start;;) {
      Running running;
      begin(queries, running);
      int first = 0;
#pragma unroll 1
      for (; first + kStep <= tokens_; first += kStep) {
        float scores[8][4] = {};
        score<2>(scores, queries, bias, first, running);
        if (first + kStep < tokens_) bias = load_bias(queries, first + kStep);
        mix<2>(scores, first, running);
      }
#pragma unroll 1
      for (; first < tokens_; first += kGroup) {
        last_step<1>(queries, bias, first, running);
        for (auto& row : bias.keys) row[0] = row[1];
      }
      const int pixel[2] = {queries.pixel[0], queries.pixel[1]};
      top += stride;
      if (top < tokens_) {
        queries = load_queries(top + quad_, top + quad_ + 8);
        bias = load_bias(queries, 0);
      }
      finish(pixel, running);
      if (top >= tokens_) return;
    }
  }

 private:
  __device__ __forceinline__ int channel(int slice) const { return slice * kSlice + 8 * part_; }

  // Zeros past the last slot and past the head's last channel.
  __device__ __forceinline__ Tokens load(const int (&slot)[2], const int (&pixel)[2],
                                         int which) const {
    Tokens tokens;
#pragma unroll
    for (int i = 0; i < 2 * Slices; ++i) {
      const int r = i / Slices, s = i % Slices;
      const T* address = window_.input(pixel[r], which) + channel(s);
      tokens.words[r][s] = slot[r] < tokens_ && channel(s) < blocks_.depth
                               ? load_words(address)
                               : zero_pack<uint32_t, 4>();
    }
    return tokens;
  }

  __device__ __forceinline__ Queries load_queries(int upper, int lower) const {
    Queries queries{{upper, lower}, {window_.pixel(upper), window_.pixel(lower)}, {}};
    queries.tokens = load(queries.slot, queries.pixel, 0);
    return queries;
  }

  __device__ __forceinline__ Bias load_bias(const Queries& queries, int first) const {
    Bias bias;
    const int start = first + 8 * part_, left = tokens_ - start;
    const T* const row[2] = {window_.bias(queries.slot[0]) + start,
                             window_.bias(queries.slot[1]) + start};
    if (blocks_.bias_is_packed) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // Whatever a thread reads in place of keys that do not exist is never used.
        const int r = i / 2, key = i % 2 * kGroup;
        bias.keys[r][i % 2] = load_words(row[r] + (key < left ? key : -start));
      }
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int r = i / 8, group = i / 4 % 2, key = group * kGroup + i % 4 * 2;
        const auto* const bits = reinterpret_cast<const uint16_t*>(row[r]);
        const uint32_t low = key < left ? __ldg(bits + key) : 0;
        const uint32_t high = key + 1 < left ? __ldg(bits + key + 1) : 0;
        bias.keys[r][group].item[i % 4] = __byte_perm(low, high, 0x5410);
      }
    }
    return bias;
  }

  __device__ __forceinline__ void stage(int upper_row, Tokens keys, const Tokens& values) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = upper_row + 8 * r;
      if (blocks_.g.cosine) normalise<T>(blocks_, keys.words[r]);
#pragma unroll
      for (int s = 0; s < Slices; ++s) {
        keys_[(s * rows_ + row) * 4 + part_] = keys.words[r][s];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          values_[(s * rows_ + row) * kValuePitch + 4 * i + part_] = values.words[r][s].item[i];
        }
      }
      if (window_.is_masked() && part_ == 0) regions_[row] = window_.region(row);
    }
  }

  __device__ __forceinline__ void begin(const Queries& queries, Running& running) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      running.scale[r] = window_.scale();
      if (blocks_.g.cosine) running.scale[r] *= inverse_length<T>(blocks_, queries.tokens.words[r]);
      // The padding's results are dropped. Were this a plain copy, ptxas would repeat it for every
      // product, which adds a tenth to a step. Small windows have no registers to spare.
#pragma unroll
      for (int i = 0; i < 4 * Slices; ++i) {
        const uint32_t word = queries.tokens.words[r][i / 4].item[i % 4];
        running.query[i / 4][i / 2 % 2].item[i % 2 * 2 + r] =
            !Small && queries.pixel[r] < 0 ? 0 : word;
      }
    }
  }

  template <int Groups>
  __device__ __forceinline__ void score(float (&scores)[4 * Groups][4], const Queries& queries,
                                        const Bias& bias, int first, const Running& running) const {
#pragma unroll
    for (int j = 0; j < 4 * Groups; ++j) {
#pragma unroll
      for (int s = 0; s < Slices; ++s) {
        const Words b = keys_[(s * rows_ + first + 8 * j + quad_) * 4 + part_];
#pragma unroll
        for (int w = 0; w < 4; w += 2) {
          mma<T>(scores[j], running.query[s][w / 2].item, b.item + w);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float offset = element<T>(bias.keys[i / 2][j / 4], key(j, i) % 8);
        scores[j][i] = scores[j][i] * running.scale[i / 2] + offset;
      }
    }
    if (window_.is_masked()) {
      const int own[2] = {regions_[queries.slot[0]], regions_[queries.slot[1]]};
#pragma unroll
      for (int group = 0; group < Groups; ++group) {
        const auto others = shared_pack<8>(regions_ + first + 8 * part_ + group * kGroup);
#pragma unroll
        for (int n = 0; n < 16; ++n) {
          const int j = 4 * group + n / 4, i = n % 4;
          if (others.item[key(j, i) % 8] != own[i / 2]) scores[j][i] += blocks_.g.mask;
        }
      }
    }
  }

  // A step that may reach past the last key.
  template <int Groups>
  __device__ __forceinline__ void last_step(const Queries& queries, const Bias& bias, int first,
                                            Running& running) const {
    float scores[4 * Groups][4] = {};
    score<Groups>(scores, queries, bias, first, running);
    const int left = tokens_ - first - 8 * part_;
#pragma unroll
    for (int n = 0; n < 16 * Groups; ++n) {
      if (key(n / 4, n % 4) >= left) scores[n / 4][n % 4] = -INFINITY;
    }
    mix<Groups>(scores, first, running);
  }

  template <int Groups>
  __device__ __forceinline__ void mix(const float (&scores)[4 * Groups][4], int first,
                                      Running& running) const {
    float base[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float peak = running.peak[r];
#pragma unroll
      for (const auto& four : scores) peak = fmaxf(peak, fmaxf(four[2 * r], four[2 * r + 1]));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
      base[r] = peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
      if constexpr (!Small) {
        // Until a key is unmasked, every weight is zero.
        if (peak == -INFINITY) base[r] = 0;
        const float decay = exponential(running.peak[r] - base[r]);
        running.peak[r] = peak;
        running.total[r] *= decay;
#pragma unroll
        for (int c = 0; c < 8 * Slices; ++c) running.sums[c / 8][c / 2 % 4][2 * r + c % 2] *= decay;
      }
    }
#pragma unroll
    for (int tile = 0; tile < 2 * Groups; ++tile) {
      Words weights;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int j = 2 * tile + i / 2, r = i % 2;
        const float low = exponential(scores[j][2 * r] - base[r]);
        const float high = exponential(scores[j][2 * r + 1] - base[r]);
        running.total[r] += low + high;
        weights.item[i] = same_bits<uint32_t>(round_pack<T, 2>({low, high}));
      }
      const int row = first + tile * kTile + lane_index() % 16;
#pragma unroll
      for (int i = 0; i < 2 * Slices; ++i) {
        const int s = i / 2, half = i % 2, word = 8 * half + lane_index() / 16 * 4;
        uint32_t b[4];
        load_matrices<true>(b, values_ + (s * rows_ + row) * kValuePitch + word);
        mma<T>(running.sums[s][2 * half], weights.item, b);
        mma<T>(running.sums[s][2 * half + 1], weights.item, b + 2);
      }
    }
  }

  __device__ __forceinline__ void finish(const int (&pixel)[2], const Running& running) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float inverse = __fdividef(1, quad_sum(running.total[r]));
#pragma unroll
      for (int s = 0; s < Slices; ++s) {
        float result[8];
#pragma unroll
        for (int c = 0; c < 8; ++c) result[c] = running.sums[s][c / 2][2 * r + c % 2] * inverse;
        if (pixel[r] >= 0 && channel(s) < blocks_.depth) {
          store_pack(window_.output(pixel[r]) + channel(s), round_pack<T>(result));
        }
      }
    }
  }

  const Blocks& blocks_;
  const Window<T> window_;
  const int tokens_, rows_;
  const int quad_ = lane_index() / 4, part_ = lane_index() % 4;
  // [Slices, rows, 4], [Slices, rows, kValuePitch], and by slot.
  Words* keys_;
  uint32_t* values_;
  uint8_t* regions_;
};

template <typename T, int Slices, bool Small>
__global__ void __launch_bounds__((Small ? kSmallWarps : kLargeWarps<Slices>)*kWarp,
                                  Small ? 6 / Slices : 1 + Slices)
    attend_tensor_cores(const __grid_constant__ Blocks blocks) {
  Attention<T, Slices, Small> attention(blocks);
  if constexpr (Small) {
    attention.run_small();
  } else {
    attention.run_large();
  }
}

template <typename T, int Slices, bool Small>
Status launch(const Call& call, const Blocks& blocks) {
  const auto kernel = attend_tensor_cores<T, Slices, Small>;
  cudaFuncAttributes compiled;
  GRAFT_TRY(check_cuda(cudaFuncGetAttributes(&compiled, kernel)));
  if (compiled.ptxVersion < 80) return Status::declined();
  const size_t bytes = Attention<T, Slices, Small>::shared_bytes(blocks.g.tokens());
  GRAFT_TRY(allow_shared_memory(kernel, bytes));
  const int tiles = divide_up(blocks.g.tokens(), kTile);
  const int warps = Small ? kSmallWarps : divide_up(tiles, divide_up(tiles, kLargeWarps<Slices>));
  kernel<<<static_cast<unsigned>(blocks.count()), warps * kWarp, bytes, call.stream>>>(blocks);
  return check_launch();
}

template <typename T, int Slices>
Status launch(const Call& call, const Blocks& blocks) {
  return blocks.g.tokens() <= kStep ? launch<T, Slices, true>(call, blocks)
                                    : launch<T, Slices, false>(call, blocks);
}

}  // namespace

Status launch_tensor_cores(const Call& call, const Blocks& blocks) {
  return with_tuned_type(blocks.g.y.type, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
      return blocks.depth <= kSlice ? launch<T, 1>(call, blocks) : launch<T, 2>(call, blocks);
    } else {
      return Status::declined();
    }
  });
}

}  // namespace trtgraft::window_attention
