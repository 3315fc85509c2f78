#include "core/element.cuh"
#include "ops/deform_conv/launch.h"
#include "ops/deform_conv/tuned_fragments.cuh"
#include "ops/deform_conv/tuned_grad.h"
#include "ops/deform_conv/tuned_sample.cuh"

namespace trtgraft::deform {
namespace {

constexpr int kWarps = kGradThreads / kWarp;

template <typename T, Product P>
class BackwardBlock {
 public:
  __device__ explicit BackwardBlock(const Backward& b) : b_(b), s_(b.sampling) {
    uint32_t number = blockIdx.x;
    tap_ = s_.taps.split(number);
    chunk_ = b.chunks.split(number);
    const int output = b.output_tiles.split(number) * b.outputs, group = b.groups.split(number);
    split_ = number;
    first_channel_ = group * s_.group_channels + chunk_ * kGradChannels;
    channels_ = min(kGradChannels, s_.group_channels - chunk_ * kGradChannels);
    first_output_ = group * s_.group_outputs + output;
    outputs_ = min(b.outputs, s_.group_outputs - output);
  }

  __device__ void run() const {
    // A warp has the outputs from 16 * warp and from 16 * (warp + kWarps), and all channels.
    float weight_sums[2][kGradChannels / 8][4] = {};
    load_weights();
    // The blocks that see the same outputs take turns at the bias.
    int turn = chunk_ * s_.taps.value() + tap_;
    for (int first = split_ * kPixels; first < s_.pixels; first += b_.splits * kPixels) {
      load_grads(first);
      locate_samples(first);
      wait_for_copies<0>();
      __syncthreads();
      multiply_by_weights();
      if (turn == 0) sum_bias();
      turn = (turn == 0 ? b_.chunks.value() * s_.taps.value() : turn) - 1;
      __syncthreads();
      if (b_.pack == 4) {
        scatter<4>(first);
      } else if (b_.pack == 2) {
        scatter<2>(first);
      } else {
        scatter<1>(first);
      }
      __syncthreads();
      multiply_by_samples(weight_sums);
      __syncthreads();
    }
    store_weight_sums(weight_sums);
  }

 private:
  static constexpr int kPixels = GradBuffers::pixels(sizeof(T));
  static constexpr int kValuePitch = GradBuffers::kValuePitch;
  static constexpr int kSampleRowBytes = GradBuffers::sample_row_bytes(sizeof(T));

  static __device__ int lane() { return threadIdx.x % kWarp; }
  static __device__ int warp() { return threadIdx.x / kWarp; }
  __device__ char* weights(int channel) const {
    return dynamic_shared() + channel * b_.buffers.row_bytes;
  }
  __device__ char* grads(int pixel) const {
    return dynamic_shared() + b_.buffers.grads + pixel * b_.buffers.row_bytes;
  }
  __device__ float* values(int pixel) const {
    return reinterpret_cast<float*>(dynamic_shared() + b_.buffers.values) + pixel * kValuePitch;
  }
  __device__ T* samples(int pixel) const {
    return reinterpret_cast<T*>(dynamic_shared() + b_.buffers.samples + pixel * kSampleRowBytes);
  }
  __device__ SamplePoint* points() const {
    return reinterpret_cast<SamplePoint*>(dynamic_shared() + b_.buffers.points);
  }
  __device__ int offset_group(int channel) const {
    return s_.offset_group_channels.divide(first_channel_ + channel);
  }

  __device__ void load_weights() const {
    uint32_t tap_y = tap_;
    const int tap_x = s_.kernel_width.split(tap_y), channel = threadIdx.x % kGradChannels;
    const T* from = b_.weight.as<const T>() +
                    b_.weight.offset(first_output_, chunk_ * kGradChannels + channel, tap_y, tap_x);
#pragma unroll 4
    for (int output = threadIdx.x / kGradChannels * 4; output < b_.outputs; output += 16) {
      float row[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (channel < channels_ && output + i < outputs_) {
          row[i] = operand(__ldg(from + (output + i) * b_.weight.stride[0]));
        }
      }
      store_pack(reinterpret_cast<T*>(weights(channel)) + output, round_pack<T>(row));
    }
  }

  static __device__ float operand(float value) {
    return sizeof(T) == 4 && P == Product::kTensor ? round_to_tf32(value) : value;
  }

  __device__ void load_grads(int first) const {
    constexpr int kLanes = kGradThreads / 32;
    for (int pixel = threadIdx.x / kLanes; pixel < kPixels; pixel += 32) {
      const T* from =
          static_cast<const T*>(b_.grad) + int64_t{first + pixel} * b_.grad_pitch + first_output_;
      T* to = reinterpret_cast<T*>(grads(pixel));
      const int count = first + pixel < s_.pixels ? outputs_ : 0;
#pragma unroll 1
      for (int i = threadIdx.x % kLanes * kFullPack<T>; i < b_.outputs;
           i += kLanes * kFullPack<T>) {
        b_.grad_aligned ? copy_or_zero(to + i, from + i, i < count)
                        : copy_unaligned(to + i, from + i, count - i);
      }
    }
    commit_copies();
  }

  __device__ void locate_samples(int first) const {
    const int pixel = threadIdx.x % kPixels, first_group = offset_group(0);
    const int groups = offset_group(channels_ - 1) - first_group + 1;
    if (static_cast<int>(threadIdx.x) / kPixels >= groups) return;
    uint32_t n = min(first + pixel, s_.pixels - 1), y = s_.image_pixels.split(n);
    const int x = b_.output_width.split(y);
    const Locator<T> locator(s_, {static_cast<int>(n), static_cast<int>(y), x});
    for (int group = threadIdx.x / kPixels; group < groups; group += kGradThreads / kPixels) {
      const SamplePoint point = locator.locate(locator.load(first_group + group, tap_), tap_);
      points()[group * kPixels + pixel] = first + pixel < s_.pixels ? point : SamplePoint{};
    }
  }

  // values = grads times weights. A warp has half the pixels and 16 channels.
  __device__ void multiply_by_weights() const {
    constexpr int kM = kPixels / 32;
    const int pixel = warp() / 4 * 16 * kM, channel = warp() % 4 * 16;
    if (channel >= channels_) return;
    const FragmentLane a_lane = FragmentLane::a(lane()), b_lane = FragmentLane::b(lane());
    const char* rows = grads(pixel + a_lane.row) + a_lane.byte;
    const char* columns = weights(channel + b_lane.row) + b_lane.byte;
    float sums[kM][2][4] = {};
#pragma unroll 4
    for (int byte = 0; byte < b_.outputs * static_cast<int>(sizeof(T)); byte += kSliceBytes) {
      uint32_t a[kM * 4], b[4];
#pragma unroll
      for (int m = 0; m < kM; ++m) {
        load_matrices(a + 4 * m, rows + 16 * m * b_.buffers.row_bytes + byte);
      }
      load_matrices(b, columns + byte);
      multiply_fragments<T, P, kM, 2>(sums, a, b);
    }
#pragma unroll
    for (int i = 0; i < 2 * kM; ++i) {
      store_fragment(values(pixel + i / 2 * 16) + channel + i % 2 * 8, kValuePitch, lane(),
                     sums[i / 2][i % 2]);
    }
  }

  __device__ void sum_bias() const {
    if (static_cast<int>(threadIdx.x) >= outputs_) return;
    float sum = 0;
#pragma unroll 8
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      sum += static_cast<float>(reinterpret_cast<const T*>(grads(pixel))[threadIdx.x]);
    }
    atomicAdd(b_.bias_sums + first_output_ + threadIdx.x, sum);
  }

  // A thread keeps the same N channels, and walks down the pixels two at a time.
  template <int N>
  __device__ void scatter(int first) const {
    const int lanes_log2 = max(32 - __clz(channels_ / N - 1), kPixels == 64 ? 3 : 4);
    const int channel = (threadIdx.x & ((1 << lanes_log2) - 1)) * N,
              step = kGradThreads >> lanes_log2;
    const bool active = channel < channels_;
    const int group = offset_group(active ? channel : 0);
    const SamplePoint* point = points() + (group - offset_group(0)) * kPixels;
    const char* x = s_.x + (first_channel_ + channel) * static_cast<int>(sizeof(T));
    float* point_sums =
        b_.point_sums + 4 * (int64_t{group * s_.taps.value() + tap_} * s_.pixels + first);
    // This many neighbouring lanes always share a point.
    const int run = s_.offset_group_channels.value() / N;
    const int bounds =
        kWarp | 1 << lanes_log2 |
        (offset_group(0) == offset_group(channels_ - 1) ? 0 : run | first_channel_ / N);
    const int team = bounds & -bounds;
#pragma unroll 1
    for (int top = threadIdx.x >> lanes_log2; top < kPixels; top += 2 * step) {
      CornerValues<T, N> corners[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        corners[i].load(s_, x, active ? point[top + i * step].corners : Corners{0});
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int pixel = top + i * step;
        float sums[4] = {};
        if (active) scatter_pack(pixel, channel, point[pixel], corners[i], sums);
        for (int distance = 1; distance < team; distance *= 2) {
#pragma unroll
          for (int j = 0; j < 3; ++j) sums[j] += __shfl_xor_sync(~0u, sums[j], distance);
        }
        if (active && (threadIdx.x & (team - 1)) == 0 && first + pixel < s_.pixels) {
          add_atomically(point_sums + 4 * pixel, sums);
        }
      }
    }
  }

  template <int N>
  __device__ void scatter_pack(int pixel, int channel, const SamplePoint point,
                               const CornerValues<T, N>& corners, float (&point_sums)[4]) const {
    const auto gradient = *reinterpret_cast<const Pack<float, N>*>(values(pixel) + channel);
    const Pack<float, 4> shares = point.shares();
    store_pack(samples(pixel) + channel, corners.template blend<P>(shares));
    float* top =
        b_.x_sums + int64_t{point.corners.first_pixel()} * b_.channels + first_channel_ + channel;
    float dots[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float x[N], parts[N], dot = 0;
      corners.unpack(i, x);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        dot = fmaf(gradient.item[j], x[j], dot);
        parts[j] = gradient.item[j] * shares.item[i];
      }
      dots[i] = point.corners.inside(i) ? dot : 0;
      if (point.corners.inside(i)) {
        add_atomically(top + int64_t{i / 2 * s_.width + i % 2} * b_.channels, parts);
      }
    }
    const float upper = dots[0] * (1 - point.right) + dots[1] * point.right;
    const float lower = dots[2] * (1 - point.right) + dots[3] * point.right;
    point_sums[0] = point.mask * (lower - upper);
    point_sums[1] =
        point.mask * ((dots[1] - dots[0]) * (1 - point.down) + (dots[3] - dots[2]) * point.down);
    point_sums[2] = upper * (1 - point.down) + lower * point.down;
  }

  // sums += grads, transposed, times samples.
  __device__ void multiply_by_samples(float (&sums)[2][kGradChannels / 8][4]) const {
    constexpr int kN = kGradChannels / 8, kDepth = kSliceBytes / sizeof(T);
    if (16 * warp() >= outputs_) return;
#pragma unroll 1
    for (int pixel = 0; pixel < kPixels; pixel += kDepth) {
      uint32_t b[kN * 2];
#pragma unroll
      for (int n = 0; n < kN; n += 2) load_sample_fragments(b + 2 * n, pixel, 8 * n);
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const int output = 16 * (warp() + m * kWarps);
        if (output >= outputs_) break;
        uint32_t a[4];
        load_grad_fragment(a, pixel, output);
        multiply_fragments<T, P, 1, kN>(sums + m, a, b);
      }
    }
  }

  // ldmatrix cannot transpose floats. There a lane takes the pixels 2t and 2t + 1 of both factors,
  // in place of t and t + 4, which avoids bank conflicts and leaves the sum the same.
  __device__ void load_grad_fragment(uint32_t* a, int pixel, int output) const {
    if constexpr (sizeof(T) == 2) {
      const FragmentLane place = FragmentLane::b(lane());
      load_matrices<true>(a, grads(pixel + place.row) + 2 * output + place.byte);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto* row = reinterpret_cast<const uint32_t*>(grads(pixel + lane() % 4 * 2 + i / 2));
        a[i] = row[output + lane() / 4 + i % 2 * 8];
      }
    }
  }

  __device__ void load_sample_fragments(uint32_t* b, int pixel, int channel) const {
    if constexpr (sizeof(T) == 2) {
      const FragmentLane place = FragmentLane::a(lane());
      load_matrices<true>(b, samples(pixel + place.row) + channel + place.byte / 2);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        b[i] = __float_as_uint(
            samples(pixel + lane() % 4 * 2 + i % 2)[channel + lane() / 4 + i / 2 * 8]);
      }
    }
  }

  __device__ void store_weight_sums(const float (&sums)[2][kGradChannels / 8][4]) const {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const int output = 16 * (warp() + row / 2 * kWarps) + row % 2 * 8 + lane() / 4;
      if (output >= outputs_) break;
      float* to = b_.weight_sums + chunk_ * kGradChannels +
                  ((first_output_ + output) * s_.taps.value() + tap_) * s_.group_channels;
#pragma unroll
      for (int n = 0; n < kGradChannels / 8; ++n) {
        const int channel = 8 * n + lane() % 4 * 2;
        const float pair[2] = {sums[row / 2][n][row % 2 * 2], sums[row / 2][n][row % 2 * 2 + 1]};
        if (s_.group_channels % 2 == 0) {
          if (channel < channels_) add_atomically(to + channel, pair);
        } else {
          if (channel < channels_) atomicAdd(to + channel, pair[0]);
          if (channel + 1 < channels_) atomicAdd(to + channel + 1, pair[1]);
        }
      }
    }
  }

  const Backward& b_;
  const Sampling& s_;
  int tap_, chunk_, split_, first_channel_, channels_, first_output_, outputs_;
};

template <typename T, Product P>
__global__ void __launch_bounds__(kGradThreads, 2)
    backward_kernel(const __grid_constant__ Backward b) {
  BackwardBlock<T, P>(b).run();
}

}  // namespace

Status launch_backward(const Call& call, const Geometry& g, const Backward& backward,
                       int64_t blocks, Launched& launched) {
  return with_tuned_type(g.x.type, [&](auto element) {
    const bool split = g.x.type == DType::kFloat32 && !g.tf32;
    const auto kernel = split ? backward_kernel<float, Product::kSplit>
                              : backward_kernel<decltype(element), Product::kTensor>;
    cudaFuncAttributes attributes;
    GRAFT_TRY(prepare(kernel, attributes));
    launched.kernel = split ? "split_scatter" : "tensor_scatter";
    const LaunchShape shape{dim3(static_cast<unsigned>(blocks)), kGradThreads,
                            backward.buffers.bytes};
    return launch(kernel, shape, call, backward);
  });
}

}  // namespace trtgraft::deform
