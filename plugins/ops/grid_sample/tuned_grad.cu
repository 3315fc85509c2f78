// The gradients of bilinear sampling. The data's is summed in float32 with four channels side by
// side, so that one atomic instruction adds all four, and is then copied to its layout and type.

#include "ops/grid_sample/tuned.cuh"

namespace trtgraft::grid_sample {
namespace {

constexpr int kThreads = 256;
constexpr int kGroup = 4;

int group_of(int64_t channels) { return channels < kGroup ? 1 : kGroup; }

// The float32 sums: `group` channels side by side, with strides that count such groups.
struct Sums {
  float* data;
  int64_t image_stride, group_stride;
  int pixel_stride;
};

template <int kWidth>
__device__ void add_pack(float* address, const float (&values)[kWidth], float weight) {
#if __CUDA_ARCH__ >= 900
  if constexpr (kWidth == 4) {
    atomicAdd(reinterpret_cast<float4*>(address), float4{weight * values[0], weight * values[1],
                                                         weight * values[2], weight * values[3]});
  } else
#endif
  {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) atomicAdd(address + j, weight * values[j]);
  }
}

// 2^lane_bits adjacent threads share a point, and take its groups of channels in turn.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    scatter_kernel(const __grid_constant__ Problem p, Sums sums, void* grid_gradient,
                   int lane_bits) {
  const int lanes = 1 << lane_bits, lane = threadIdx.x % lanes;
  const int point = blockIdx.x * (kThreads >> lane_bits) + (threadIdx.x >> lane_bits);
  float by_x = 0, by_y = 0;
  if (point < p.points) {
    const auto x = p.taps<T, 2>(point, 2, 0), y = p.taps<T, 2>(point, 2, 1);
    uint32_t image = point;
    const uint32_t pixel = p.points_per_image.split(image);
    int corner[4];
    float dots[4] = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int column = x.index[k % 2], row = y.index[k / 2];
      corner[k] = (column | row) < 0 ? -1 : row * p.size[0] + column;
    }
    for (int group = lane; group * kWidth < p.channels; group += lanes) {
      const int c = group * kWidth;
      const T* grad = p.y.at<const T>(image, c) + pixel * p.y.pixel_stride;
      const T* data = p.x.at<const T>(image, c);
      float grads[kWidth] = {};
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        if (c + j >= p.channels) continue;
        grads[j] = load_pack<1>(grad + j * p.y.channel_stride).item[0];
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          if (corner[k] < 0) continue;
          const T* value = data + j * p.x.channel_stride + corner[k] * p.x.pixel_stride;
          dots[k] += grads[j] * static_cast<float>(load_pack<1>(value).item[0]);
        }
      }
      float* plane = sums.data + (image * sums.image_stride + group * sums.group_stride) * kWidth;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (corner[k] < 0) continue;
        add_pack(plane + int64_t{corner[k]} * sums.pixel_stride * kWidth, grads,
                 x.weight[k % 2] * y.weight[k / 2]);
      }
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      by_x += dots[k] * x.slope[k % 2] * y.weight[k / 2];
      by_y += dots[k] * x.weight[k % 2] * y.slope[k / 2];
    }
  }
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    by_x += __shfl_xor_sync(~0u, by_x, distance);
    by_y += __shfl_xor_sync(~0u, by_y, distance);
  }
  if (point >= p.points || lane != 0) return;
  const auto write = [&](auto* pair) {
    pair[2 * int64_t{point}] = by_x;
    pair[2 * int64_t{point} + 1] = by_y;
  };
  p.grid_type == DType::kFloat32 ? write(static_cast<float*>(grid_gradient))
                                 : write(static_cast<T*>(grid_gradient));
}

// A thread per group of the sums, which are dense with `inner` fastest.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    unpack_kernel(const float* sums, Planes to, int count, int channels, Divisor inner,
                  Divisor outer, bool channels_last) {
  const int item = blockIdx.x * kThreads + threadIdx.x;
  if (item >= count) return;
  const Pack<float, kWidth> values = load_pack<kWidth>(sums + int64_t{item} * kWidth);
  uint32_t image = item;
  const uint32_t fast = inner.split(image), slow = outer.split(image);
  const int c = (channels_last ? fast : slow) * kWidth;
  T* target = to.at<T>(image, c) + (channels_last ? slow : fast) * to.pixel_stride;
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    if (c + j < channels) target[j * to.channel_stride] = static_cast<T>(values.item[j]);
  }
}

template <typename T, int kWidth>
Status launch(const Call& call, const Problem& p, const Gradients& gradients, const Planes& dx) {
  const int groups = divide_up(p.channels, kWidth), pixels = p.size[0] * p.size[1];
  const int64_t count = gradients.x.shape[0] * groups * pixels;
  if (count > INT32_MAX - kThreads) return Status::declined();
  const bool channels_last = !gradients.x.is_linear();
  // Where the result has the very layout of the sums, it holds them.
  const bool in_place =
      std::is_same_v<T, float> && gradients.x.is_aligned(kWidth * sizeof(float)) &&
      (channels_last
           ? gradients.x.is_channels_last() && gradients.x.pixel_stride() == groups * kWidth
           : kWidth == 1);
  const Sums sums = {static_cast<float*>(in_place ? dx.data : call.workspace),
                     int64_t{groups} * pixels, channels_last ? 1 : pixels,
                     channels_last ? groups : 1};
  if (!sums.data) return Status::declined();
  GRAFT_TRY(check_cuda(cudaMemsetAsync(sums.data, 0, count * kWidth * sizeof(float), call.stream)));

  // Planar data needs a warp's lanes on different points, unless there are too few points.
  const int64_t wanted_threads = int64_t{1024} * device_facts().multiprocessors;
  int lane_bits = 0;
  while (lane_bits < 5 && 2 << lane_bits <= groups &&
         (channels_last || int64_t{p.points} << lane_bits < wanted_threads)) {
    ++lane_bits;
  }
  scatter_kernel<T, kWidth>
      <<<divide_up(p.points, kThreads >> lane_bits), kThreads, 0, call.stream>>>(
          p, sums, gradients.grid.data, lane_bits);
  if (!in_place) {
    unpack_kernel<T, kWidth><<<divide_up(count, kThreads), kThreads, 0, call.stream>>>(
        sums.data, dx, static_cast<int>(count), p.channels,
        Divisor(channels_last ? groups : pixels), Divisor(channels_last ? pixels : groups),
        channels_last);
  }
  return check_launch();
}

}  // namespace

size_t gradient_workspace_size(const Tensor& x, Device device) {
  if (x.rank < 4 || x.size() == 0 || x.type == DType::kFloat64) return 0;
  const int group = device == Device::kCuda && x.rank == 4 ? group_of(x.shape[1]) : 1;
  if (x.type == DType::kFloat32 && group == 1) return 0;
  return x.size() / x.shape[1] * round_up(x.shape[1], group) * sizeof(float);
}

Status run_tuned(const Call& call, const Geometry& g, const Gradients& gradients,
                 Launched& launched) {
  Problem problem;
  Planes dx;
  if (g.dimensions() != 2 || g.sampling.mode != Mode::kLinear || !problem.read(g) ||
      !merge_planes(gradients.x, dx) || !gradients.grid.is_linear()) {
    return Status::declined();
  }
  Call sized = call;
  if (gradient_workspace_size(g.x, call.device) == 0) sized.workspace = nullptr;
  launched = {"grid_sample_scatter"};
  return with_tuned_type(g.x.type, [&](auto zero) {
    using T = decltype(zero);
    return group_of(problem.channels) == 1 ? launch<T, 1>(sized, problem, gradients, dx)
                                           : launch<T, kGroup>(sized, problem, gradients, dx);
  });
}

}  // namespace trtgraft::grid_sample
