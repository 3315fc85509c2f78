#pragma once

#include "ops/deform_conv/tuned_tile.cuh"

namespace trtgraft::deform {

// The sample points of a warp's 32 pixels.
struct PointTable {
  Pack<float, 4> shares[kWarp];
  Corners corners[kWarp];
};

// One warp's part of the sampling. Each lane locates one pixel's sample, so that offsets are read
// along pixels. Then the lanes regroup along channels, so that the input is read in whole lines.
template <typename T, Product P, typename TileT>
class Sampler {
 public:
  __device__ Sampler(const Forward& f, const Work& work, const SampleRing<TileT>& ring,
                     PointTable* tables, uint32_t warp)
      : f_(f),
        s_(f.sampling),
        work_(work),
        ring_(ring),
        table_(tables[warp]),
        lane_(threadIdx.x % kWarp),
        first_row_(warp * kWarp % TileT::kPixels),
        team_(warp * kWarp / TileT::kPixels) {}

  __device__ void run() const {
    // Rows past the last pixel repeat it, and are never stored.
    const int pixel = min(work_.first_pixel + first_row_ + lane_, s_.pixels - 1);
    const Locator<T> locator(s_, f_.order.pixel(s_, pixel));
    if (team_ >= work_.steps) return;
    Run next = first_run(team_);
    Deformation<T> deformation = locator.load(next.offset_group, next.tap);
    while (next.step < work_.steps) {
      const Run run = next;
      const SamplePoint point = locator.locate(deformation, run.tap);
      __syncwarp();
      table_.shares[lane_] = point.shares();
      table_.corners[lane_] = point.corners;
      __syncwarp();

      next = run.end < run.step_end ? following_run(run) : first_run(run.step + TileT::kTeams);
      if (next.step < work_.steps) deformation = locator.load(next.offset_group, next.tap);

      if (run.end - run.begin == kStepChannels && s_.run_alignment == 16) {
        fill_whole_step(run);
      } else {
        fill_part_of_step(run);
      }
      if (run.end == run.step_end) {
        publish_to_wgmma();
        ring_.mark_full(run.step);
      }
    }
  }

 private:
  static constexpr int kStepChannels = kStepBytes / sizeof(T);

  // The channels of a step that lie in one offset group.
  struct Run {
    int step, tap, offset_group, begin, end, step_begin, step_end;
  };

  __device__ Run first_run(int step) const {
    uint32_t chunk = work_.first_step + step;
    const int tap = s_.taps.split(chunk), group_begin = work_.group * s_.group_channels;
    const int begin = group_begin + chunk * kStepChannels;
    const int step_end = min(begin + kStepChannels, group_begin + s_.group_channels);
    const int offset_group = s_.offset_group_channels.divide(begin);
    const int end = (offset_group + 1) * s_.offset_group_channels.value();
    return {step, tap, offset_group, begin, min(end, step_end), begin, step_end};
  }

  __device__ Run following_run(Run run) const {
    ++run.offset_group;
    run.begin = run.end;
    run.end = min(run.end + static_cast<int>(s_.offset_group_channels.value()), run.step_end);
    return run;
  }

  __device__ char* rows(const Run& run) const {
    return ring_.buffer(run.step) + first_row_ * kStepBytes;
  }

  __device__ void fill_whole_step(const Run& run) const {
    constexpr int kSamples = 8, kAhead = TileT::kLoadsAhead;
    const int row = lane_ / 8, byte = lane_ % 8 * 16;
    const char* channels = s_.x + (run.begin * static_cast<int>(sizeof(T)) + byte);
    CornerValues<T, kFullPack<T>> values[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) values[i].load(s_, channels, table_.corners[row + 4 * i]);
    ring_.wait_until_free(run.step);
    char* const places[2] = {rows(run) + swizzled(row, byte), rows(run) + swizzled(row + 4, byte)};
#pragma unroll
    for (int i = 0; i < kSamples; ++i) {
      const Pack<float, 4> shares = table_.shares[row + 4 * i];
      const auto sample = values[i % kAhead].template blend<P>(shares);
      if (i + kAhead < kSamples) {
        values[i % kAhead].load(s_, channels, table_.corners[row + 4 * (i + kAhead)]);
      }
      store_pack(reinterpret_cast<T*>(places[i % 2] + i / 2 * 8 * kStepBytes), sample);
    }
  }

  __device__ void fill_part_of_step(const Run& run) const {
    if (run.begin == run.step_begin) {
      ring_.wait_until_free(run.step);
      if (run.step_end - run.step_begin < kStepChannels) {
#pragma unroll
        for (int i = 0; i < kStepBytes / 16; ++i) {
          reinterpret_cast<uint4*>(rows(run))[i * kWarp + lane_] = {};
        }
        __syncwarp();
      }
    }
    if (s_.run_alignment == 16) {
      fill_run<kFullPack<T>, 2>(run);
    } else if (sizeof(T) == 2 && s_.run_alignment >= 4) {
      fill_run<4 / sizeof(T), 3>(run);
    } else {
      fill_run<1, 3>(run);
    }
  }

  // In packs of N channels, a batch of them in flight per lane.
  template <int N, int Batch>
  __device__ void fill_run(const Run& run) const {
    constexpr int kBytes = N * sizeof(T);
    const int packs = (run.end - run.begin) / N;
    // Divides every number below 32 * 64 by `packs` exactly.
    const int reciprocal = static_cast<int>(__fdividef(1 << 20, packs)) + 2;
    const char* channels = s_.x + run.begin * static_cast<int>(sizeof(T));
    const int first_byte = (run.begin - run.step_begin) * sizeof(T);
    char* const buffer = rows(run);
#pragma unroll 1
    for (int first = 0; first < packs; first += Batch) {
      CornerValues<T, N> values[Batch];
      int row[Batch], byte[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const int number = (first + i) * kWarp + lane_;
        row[i] = number * reciprocal >> 20;
        byte[i] = (number - row[i] * packs) * kBytes;
        values[i].load(s_, channels + byte[i],
                       first + i < packs ? table_.corners[row[i]] : Corners{0});
      }
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (first + i >= packs) break;
        const Pack<float, 4> shares = table_.shares[row[i]];
        store_pack(reinterpret_cast<T*>(buffer + swizzled(row[i], first_byte + byte[i])),
                   values[i].template blend<P>(shares));
      }
    }
  }

  const Forward& f_;
  const Sampling& s_;
  const Work& work_;
  const SampleRing<TileT>& ring_;
  PointTable& table_;
  int lane_, first_row_, team_;
};

}  // namespace trtgraft::deform
