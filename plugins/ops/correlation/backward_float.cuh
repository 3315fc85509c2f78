#pragma once

#include "ops/correlation/backward.cuh"

namespace trtgraft::correlation {

// Plain fp32 arithmetic. A thread has 8 pixels and an eighth of the block's channels, and the eight
// lanes that share those pixels read their weights in one broadcast.
//
// A Policy has kRadius, kRows, kChannels and kResidentBlocks.
template <typename Policy, bool Planar>
struct FloatBackward : Policy {
  using Element = float;
  using Policy::kChannels;
  static constexpr int kThreads = kWarp * Policy::kRows;
  static constexpr int kShifts = 1, kDilation = 1, kPixels = 8, kOwnChannels = kChannels / 8;
  static constexpr int kReach = Policy::kRadius, kTaps = 2 * kReach + 1;
  // The taps whose weights are in registers at once.
  static constexpr int kHeldTaps = kTaps <= 9 ? kTaps : 8;
  static constexpr int kTapPitch = staggered(kWarp, sizeof(float));
  static constexpr int kWeightsPerShift = kTaps * kTapPitch, kWeightsPerWarp = 2 * kWeightsPerShift;
  static constexpr Stagger kStagger = Planar ? Stagger::kRuns : Stagger::kNothing;
  using Rows = Tile<float, Planar, kWarp + 2 * kReach, kChannels, kStagger>;
  using Results = Tile<float, Planar, kWarp, kChannels, kStagger>;

  float sums[kOwnChannels][kPixels] = {};

  __device__ static int first_pixel() { return lane_index() / 8 * kPixels; }
  __device__ static int channel(int own) {
    const int lane = lane_index() % 8;
    return Planar ? own * 8 + lane : own / 4 * 32 + lane * 4 + own % 4;
  }
  __device__ static int weight_offset(int tap, int pixel) { return tap * kTapPitch + pixel; }

  template <typename Reader>
  __device__ void request_weights(const Reader& reader, float* weights, int shift) const {
    weights += shift % 2 * kWeightsPerShift;
    reader.walk(shift, [&](int, int offset, const float* from, uint32_t exists) {
      copy_async<4>(weights + offset, from, exists);
    });
  }

  template <typename Reader>
  __device__ void receive_weights(const Reader&, float*) const {}

  __device__ void accumulate(const float* row, const float* weights, int shift,
                             const BackwardPlan&) {
    weights += shift % 2 * kWeightsPerShift + first_pixel();
    row += Rows::offset(channel(0), 0, first_pixel());
#pragma unroll 1
    for (int tap = 0; tap + kHeldTaps <= kTaps; tap += kHeldTaps) {
      add_taps<kHeldTaps>(row + Rows::offset(0, 0, tap), weights + tap * kTapPitch);
    }
    if constexpr (constexpr int kRest = kTaps % kHeldTaps; kRest > 0) {
      add_taps<kRest>(row + Rows::offset(0, 0, kTaps - kRest),
                      weights + (kTaps - kRest) * kTapPitch);
    }
  }

  template <int Taps>
  __device__ __forceinline__ void add_taps(const float* row, const float* weights) {
    Pack<float, 4> held[Taps][kPixels / 4];
#pragma unroll
    for (int i = 0; i < Taps * 2; ++i) {
      held[i / 2][i % 2] = shared_pack<4>(weights + weight_offset(i / 2, i % 2 * 4));
    }
    // One read gives four columns of a channel, or four channels of a column.
#pragma unroll
    for (int own = 0; own < kOwnChannels; own += Planar ? 1 : 4) {
#pragma unroll
      for (int column = 0; column < kPixels + Taps - 1; column += Planar ? 4 : 1) {
        const Pack<float, 4> values = shared_pack<4>(row + Rows::offset(own * 8, 0, column));
#pragma unroll
        for (int i = 0; i < 4 * kPixels; ++i) {
          const int item = i / kPixels, pixel = i % kPixels;
          const int tap = column + (Planar ? item : 0) - pixel;
          if (tap < 0 || tap >= Taps) continue;
          sums[own + (Planar ? 0 : item)][pixel] +=
              held[tap][pixel / 4].item[pixel % 4] * values.item[item];
        }
      }
    }
  }

  // Returns whether there was a NaN. Channels from `channels` on are padding.
  __device__ bool stage(float* staged, int channels, const BackwardPlan& plan) const {
    bool has_nan = false;
#pragma unroll
    for (int own = 0; own < kOwnChannels; own += Planar ? 1 : 4) {
#pragma unroll
      for (int pixel = 0; pixel < kPixels; pixel += Planar ? 4 : 1) {
        Pack<float, 4> pack;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float sum = Planar ? sums[own][pixel + i] : sums[own + i][pixel];
          has_nan |= isnan(sum);
          pack.item[i] = channel(Planar ? own : own + i) < channels ? sum * plan.scale : 0;
        }
        store_pack(staged + Results::offset(channel(own), 0, first_pixel() + pixel), pack);
      }
    }
    return has_nan;
  }
};

}  // namespace trtgraft::correlation
