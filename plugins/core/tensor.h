#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define GRAFT_HD __host__ __device__ __forceinline__
#else
#define GRAFT_HD inline
#endif

namespace trtgraft {

inline constexpr int kMaxRank = 8;

// The values are those of the C interface.
enum class DType : int32_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kInt32,
  kInt64,
  kInt16,
  kInt8,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kBool,
  kComplex64,
  kComplex128,
};
inline constexpr int kDTypeCount = 15;

int size_of(DType type);
const char* name_of(DType type);
inline bool is_floating(DType type) { return type <= DType::kFloat64; }

// A view of memory that the caller owns. Axes are in logical order (N, C, spatial...) whatever the
// layout, and strides count elements.
struct Tensor {
  void* data = nullptr;
  DType type = DType::kFloat32;
  int rank = -1;
  int64_t shape[kMaxRank] = {};
  int64_t stride[kMaxRank] = {};
  // Elements that follow each pixel's channels in a channels-last tensor. An input's may be loaded
  // but hold anything, NaN included. An output's must end up zero.
  int64_t channel_padding = 0;

  GRAFT_HD bool present() const { return rank >= 0; }

  GRAFT_HD int64_t size() const {
    for (int axis = 0; axis < rank; ++axis) {
      if (shape[axis] == 0) return 0;
    }
    int64_t count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
    return count;
  }

  // Splits a row-major element number into one index per axis.
  GRAFT_HD void unravel(int64_t number, int64_t* index) const {
    for (int axis = rank - 1; axis >= 0; --axis) {
      index[axis] = number % shape[axis];
      number /= shape[axis];
    }
  }

  GRAFT_HD int64_t offset(const int64_t* index) const {
    int64_t total = 0;
    for (int axis = 0; axis < rank; ++axis) total += index[axis] * stride[axis];
    return total;
  }

  GRAFT_HD int64_t offset(int64_t n, int64_t c, int64_t y, int64_t x) const {
    return n * stride[0] + c * stride[1] + y * stride[2] + x * stride[3];
  }

  // The offset of a row-major element number.
  GRAFT_HD int64_t offset_of(int64_t number) const {
    int64_t index[kMaxRank];
    unravel(number, index);
    return offset(index);
  }

  template <typename T>
  GRAFT_HD T* as() const {
    return static_cast<T*>(data);
  }

  // Dense and row-major. Strides of axes of extent 1 are ignored, here and below.
  bool is_linear() const;
  // Dense with axis 1 innermost, and pixels pixel_stride() apart.
  bool is_channels_last() const;
  int64_t pixel_stride() const { return shape[1] + channel_padding; }
  bool is_aligned(size_t bytes) const { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }

  void set_linear_strides();
  void set_channels_last_strides();
  // The same memory seen as (N, C, spatial...), for a tensor whose last axis holds the channels.
  Tensor channels_moved_first() const;
};

}  // namespace trtgraft
