// With few outputs, an implicit GEMM spends its time on reading each pixel once for every tap. Here
// a block reads its tile and the border once, and a row in registers serves three rows of results.

#include <algorithm>

#include "core/async_copy.cuh"
#include "core/device.h"
#include "core/integer.h"
#include "core/tensor_cores.cuh"
#include "core/warp.cuh"
#include "ops/concat_conv/geometry.h"

namespace trtgraft::concat_conv {
namespace {

// A block is 2x2 warps, each with 16 pixels of 4 rows, and has 32 of the outputs. On Hopper, 8 rows
// gained 5% at best, and lost a third on maps of 128x128.
constexpr int kThreads = 4 * kWarp, kRows = 4, kWidth = 32, kHeight = 2 * kRows, kOutputs = 32;
// A step takes 32 channels of one map, in chunks of 16 bytes. Steps of 16 lost a tenth.
constexpr int kChunk = 8, kChunks = 4, kDepth = kChunks * kChunk;
static_assert(kThreads / kChunks == kWidth && kWidth == kOutputs, "a pass copies a row or a tap");

// A stage holds a step's pixels, with their border, and its weights.
constexpr int kLineBytes = (kWidth + 2) * kChunks * 16, kPixelBytes = (kHeight + 2) * kLineBytes;
constexpr int kTapBytes = kOutputs * kChunks * 16;
constexpr int kStageBytes = kPixelBytes + kSide * kSide * kTapBytes, kSharedBytes = 2 * kStageBytes;

// One chunk of any eight neighbouring pixels, or outputs, lies in distinct banks.
__device__ int place(int item, int chunk) {
  return 16 * (item * kChunks + (chunk ^ item / 2 % kChunks));
}

struct Corner {
  int64_t image;
  int output, top, left;
};

// Copies the steps into shared memory, one after the other.
class Loader {
 public:
  __device__ Loader(const Geometry& g, const Corner& corner) : g_(g), corner_(corner) {}

  __device__ bool is_done() const { return map_ == g_.map_count; }

  __device__ void next(char* stage) {
    const Tensor& map = g_.maps[map_];
    const int channels = static_cast<int>(map.shape[1]), channel = channel_ + chunk() * kChunk;
    copy_pixels(stage, map, channel, channel < channels);
    copy_weights(stage + kPixelBytes, before_ + channel, channel < channels);
    commit_copies();
    if ((channel_ += kDepth) >= channels) {
      before_ += channels;
      channel_ = 0;
      ++map_;
    }
  }

 private:
  static __device__ int chunk() { return threadIdx.x % kChunks; }
  static __device__ int item() { return threadIdx.x / kChunks; }

  __device__ void copy_pixels(char* to, const Tensor& map, int channel, bool exists) const {
    const __half* from = map.as<const __half>() + corner_.image * map.stride[0] + channel;
    const int height = static_cast<int>(g_.y.shape[2]), width = static_cast<int>(g_.y.shape[3]);
    const int step = static_cast<int>(map.shape[1]);
    const auto copy = [&](int row, int column) {
      const unsigned y = corner_.top + row - 1, x = corner_.left + column - 1;
      copy_async<16>(to + row * kLineBytes + place(column, chunk()), from + (y * width + x) * step,
                     exists && y < height && x < width);
    };
#pragma unroll
    for (int row = 0; row < kHeight + 2; ++row) copy(row, item());
    if (item() < 2 * (kHeight + 2)) copy(item() / 2, kWidth + item() % 2);
  }

  // The outputs are in the order that leaves each lane with the sums of eight neighbours.
  __device__ void copy_weights(char* to, int channel, bool exists) const {
    const int row = item(), outputs = static_cast<int>(g_.y.shape[1]);
    const int output = corner_.output + row % 8 / 2 * 8 + row / 8 * 2 + row % 2;
    const int step = static_cast<int>(g_.weight.shape[3]);
#pragma unroll
    for (int tap = 0; tap < kSide * kSide; ++tap) {
      copy_async<16>(to + tap * kTapBytes + place(row, chunk()),
                     g_.weight.as<const __half>() + ((tap * outputs + output) * step + channel),
                     exists && output < outputs);
    }
  }

  const Geometry& g_;
  const Corner& corner_;
  int map_ = 0, channel_ = 0, before_ = 0;
};

// A warp's results, as [row][eight outputs][mma's four sums].
class Sums {
 public:
  __device__ void add(const char* stage) {
    const char* pixels = stage + first_row() * kLineBytes;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      const char* weights =
          stage + kPixelBytes +
          place(lane_index() / 16 * 8 + lane_index() % 8, chunk + lane_index() / 8 % 2);
#pragma unroll
      for (int across = 0; across < kSide; ++across) {
        uint32_t a[4], b[kSide][8];
#pragma unroll
        for (int down = 0; down < kSide; ++down) {
          const char* tap = weights + (down * kSide + across) * kTapBytes;
          load_matrices(b[down], tap);
          load_matrices(b[down] + 4, tap + kTapBytes / 2);
        }
        const int start =
            place(first_column() + across + lane_index() % 16, chunk + lane_index() / 16);
#pragma unroll
        for (int line = 0; line < kRows + 2; ++line) {
          load_matrices(a, pixels + line * kLineBytes + start);
#pragma unroll
          for (int down = 0; down < kSide; ++down) {
            if (line < down || line - down >= kRows) continue;
#pragma unroll
            for (int n = 0; n < 4; ++n) mma<__half>(sums_[line - down][n], a, b[down] + 2 * n);
          }
        }
      }
    }
  }

  __device__ void store(const Geometry& g, const Corner& corner) const {
    const int output = corner.output + lane_index() % 4 * kChunk;
    if (output >= g.y.shape[1]) return;
    float bias[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) bias[i] = g.bias.as<const float>()[output + i];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int top = corner.top + first_row();
      const int x = corner.left + first_column() + lane_index() / 4 + 8 * half;
      const int rows = x < g.y.shape[3] ? static_cast<int>(g.y.shape[2]) - top : 0;
      const int64_t at = g.y.offset(corner.image, output, top, x);
      Pack<__half, kChunk> addends[kRows] = {};
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row >= rows || !g.addend.present()) break;
        addends[row] = load_pack<kChunk>(g.addend.as<const __half>() + at + row * g.y.stride[2]);
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row >= rows) break;
        float y[kChunk];
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          const float sum = sums_[row][i / 2][2 * half + i % 2] + bias[i];
          y[i] = g.activation(sum * g.scale + __half2float(addends[row].item[i]));
        }
        write_pack(g.y.as<__half>() + at + row * g.y.stride[2], round_pack<__half>(y));
      }
    }
  }

 private:
  static __device__ int first_row() { return warp_index() / 2 * kRows; }
  static __device__ int first_column() { return warp_index() % 2 * 16; }

  float sums_[kRows][4][4] = {};
};

// Blocks that share a tile are neighbours, so that L2 serves all but the first.
__global__ void __launch_bounds__(kThreads, 2)
    concat_conv_kernel(const __grid_constant__ Geometry g, int groups) {
  const int column = blockIdx.x / groups, group = blockIdx.x % groups, row = blockIdx.y;
  const Corner corner{blockIdx.z, group * kOutputs, row * kHeight, column * kWidth};
  Loader loader(g, corner);
  Sums sums;
  loader.next(shared_memory());
  bool is_last = false;
#pragma unroll 1
  for (int stage = 0; !is_last; stage ^= 1) {
    wait_for_copies<0>();
    __syncthreads();
    is_last = loader.is_done();
    if (!is_last) loader.next(shared_memory() + (stage ^ 1) * kStageBytes);
    sums.add(shared_memory() + stage * kStageBytes);
  }
  sums.store(g, corner);
}

// Offsets within one image have 32 bits.
bool is_packed(const Tensor& map) {
  return map.is_channels_last() && map.channel_padding == 0 && map.is_aligned(16) &&
         map.shape[1] > 0 && map.shape[1] % kChunk == 0 && map.size() / map.shape[0] <= INT32_MAX;
}

}  // namespace

Status launch_tuned(const Call& call, const Geometry& g, Launched& launched) {
  const bool has_maps = std::all_of(g.maps, g.maps + g.map_count, is_packed) && is_packed(g.y) &&
                        (!g.addend.present() || is_packed(g.addend));
  const bool has_weights = g.weight.is_linear() && g.weight.is_aligned(16) &&
                           g.weight.size() <= INT32_MAX && g.bias.is_linear();
  constexpr int kMostBlocks = 65535;
  const int64_t rows = divide_up(g.y.shape[2], kHeight), groups = divide_up(g.y.shape[1], kOutputs);
  if (g.y.type != DType::kFloat16 || !has_maps || !has_weights ||
      std::max(rows, g.y.shape[0]) > kMostBlocks || device_facts().shared_bytes < kSharedBytes) {
    return Status::declined();
  }
  launched = {"concat_conv", true};
  const dim3 blocks(groups * divide_up(g.y.shape[3], kWidth), rows, g.y.shape[0]);
  GRAFT_TRY(allow_shared_memory(concat_conv_kernel, kSharedBytes));
  concat_conv_kernel<<<blocks, kThreads, kSharedBytes, call.stream>>>(g, static_cast<int>(groups));
  return check_launch();
}

}  // namespace trtgraft::concat_conv
