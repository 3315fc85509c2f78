#include "core/element.cuh"
#include "core/fill.h"
#include "core/pack.cuh"
#include "ops/deform_conv/launch.h"
#include "ops/deform_conv/tuned.h"

namespace trtgraft::deform {
namespace {

constexpr int kSide = 64, kThreads = 256, kRun = 4, kMaxJobs = 6;
constexpr int kRunsPerThread = kSide * kSide / kRun / kThreads;

// A tensor as a batch of matrices of channels by pixels, walked along its denser axis.
struct Matrices {
  void* data;
  int64_t batch_stride, line_stride, item_stride;
  bool along_channels, packed;
};

struct Job {
  Matrices from, to;
  int channels, pixels;
  Divisor channel_tiles, pixel_tiles;
  uint32_t first_block;
};

struct Jobs {
  Job job[kMaxJobs];
  int count = 0;
};

// One thread's run of neighbouring elements in a tile.
struct Run {
  int64_t offset;
  // Elements that exist, and where the first lies in the tile, and the step to the next.
  int length, place, step;

  __device__ Run(const Job& job, const Matrices& side, int batch, int channel, int pixel, int i) {
    const int line = threadIdx.x / 8 + i / 2 * 32, item = (threadIdx.x % 8 + i % 2 * 8) * kRun;
    const bool swap = side.along_channels;
    const int at_line = (swap ? pixel : channel) + line, at_item = (swap ? channel : pixel) + item;
    offset = batch * side.batch_stride + at_line * side.line_stride + at_item * side.item_stride;
    length = at_line < (swap ? job.pixels : job.channels)
                 ? (swap ? job.channels : job.pixels) - at_item
                 : 0;
    step = swap ? kSide + 1 : 1;
    place = line * (swap ? 1 : kSide + 1) + item * step;
  }
};

template <typename From, typename To>
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ Jobs jobs) {
  __shared__ float tile[kSide * (kSide + 1)];
  int index = jobs.count - 1;
  while (blockIdx.x < jobs.job[index].first_block) --index;
  const Job& job = jobs.job[index];
  uint32_t batch = blockIdx.x - job.first_block;
  const int channel = job.channel_tiles.split(batch) * kSide;
  const int pixel = job.pixel_tiles.split(batch) * kSide;

  Pack<From, kRun> packs[kRunsPerThread];
#pragma unroll
  for (int i = 0; i < kRunsPerThread; ++i) {
    const Run run(job, job.from, batch, channel, pixel, i);
    const From* from = static_cast<const From*>(job.from.data) + run.offset;
    packs[i] = zero_pack<From, kRun>();
    if (job.from.packed) {
      if (run.length > 0) packs[i] = load_pack<kRun>(from);
    } else {
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        if (j < run.length) packs[i].item[j] = from[j * job.from.item_stride];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kRunsPerThread; ++i) {
    const Run run(job, job.from, batch, channel, pixel, i);
#pragma unroll
    for (int j = 0; j < kRun; ++j) tile[run.place + j * run.step] = packs[i].item[j];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRunsPerThread; ++i) {
    const Run run(job, job.to, batch, channel, pixel, i);
    if (run.length <= 0) continue;
    float values[kRun];
#pragma unroll
    for (int j = 0; j < kRun; ++j) values[j] = tile[run.place + j * run.step];
    const Pack<To, kRun> pack = round_pack<To>(values);
    To* to = static_cast<To*>(job.to.data) + run.offset;
    if (job.to.packed) {
      store_pack(to, pack);
    } else {
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        if (j < run.length) to[j * job.to.item_stride] = pack.item[j];
      }
    }
  }
}

bool has_even_pixels(const Tensor& t) {
  return t.shape[2] == 1 || t.shape[3] == 1 || t.stride[2] == t.shape[3] * t.stride[3];
}

Matrices as_matrices(const Tensor& t) {
  const int64_t pixels = t.shape[2] * t.shape[3], pixel_stride = t.stride[t.shape[3] == 1 ? 2 : 3];
  const bool swap = pixels == 1 || (t.shape[1] > 1 && t.stride[1] < pixel_stride);
  Matrices m{t.data, t.stride[0], t.stride[1], pixel_stride, swap, false};
  if (swap) std::swap(m.line_stride, m.item_stride);
  m.packed = m.item_stride == 1 && t.is_aligned(kRun * size_of(t.type)) &&
             (m.batch_stride | m.line_stride | (swap ? t.shape[1] : pixels)) % kRun == 0;
  return m;
}

}  // namespace

Status copy_tensors(const Call& call, std::initializer_list<Copy> copies) {
  Jobs jobs;
  int64_t blocks = 0;
  DType from_type{}, to_type{};
  for (const auto& [from, to] : copies) {
    if (!to.present() || from.data == to.data) continue;
    const int64_t channels = to.shape[1], pixels = to.shape[2] * to.shape[3];
    const int64_t channel_tiles = divide_up(channels, kSide),
                  pixel_tiles = divide_up(pixels, kSide);
    const int64_t tiles = to.shape[0] * channel_tiles * pixel_tiles;
    if (!has_even_pixels(from) || !has_even_pixels(to) || jobs.count == kMaxJobs ||
        blocks + tiles > INT32_MAX) {
      GRAFT_TRY(copy_floating(call, from, to));
      continue;
    }
    jobs.job[jobs.count++] = {as_matrices(from),
                              as_matrices(to),
                              static_cast<int>(channels),
                              static_cast<int>(pixels),
                              Divisor(channel_tiles),
                              Divisor(pixel_tiles),
                              static_cast<uint32_t>(blocks)};
    blocks += tiles;
    from_type = from.type;
    to_type = to.type;
  }
  if (blocks == 0) return {};
  return with_tuned_type(to_type, [&](auto element) {
    using To = decltype(element);
    const auto kernel = from_type == to_type ? copy_kernel<To, To> : copy_kernel<float, To>;
    return launch(kernel, {dim3(static_cast<unsigned>(blocks)), kThreads}, call, jobs);
  });
}

int compiled_architecture() {
  cudaFuncAttributes attributes{};
  const void* kernel = reinterpret_cast<const void*>(copy_kernel<float, float>);
  return check_cuda(cudaFuncGetAttributes(&attributes, kernel)).ok() ? attributes.ptxVersion : 0;
}

}  // namespace trtgraft::deform
