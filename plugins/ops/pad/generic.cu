#include <cmath>
#include <cstring>
#include <limits>

#include "core/element.cuh"
#include "core/for_each.cuh"
#include "ops/pad/geometry.h"

namespace trtgraft::pad {
namespace {

// One item is a stretch of the last axis, so that a CPU splits few element numbers into indices.
struct PadStretch {
  Geometry geometry;
  Tensor x, y, items;
  Constant constant;
  int element_bytes, length;

  GRAFT_HD void operator()(int64_t item) const {
    int64_t index[kMaxRank];
    items.unravel(item, index);
    const int last = y.rank - 1;
    int64_t row = 0;
    bool is_constant = false;
    for (int number = 0; number < last; ++number) {
      const int64_t source = geometry.axis[number].source(geometry.mode, index[number]);
      is_constant |= source < 0;
      row += source * x.stride[number];
    }
    const int64_t end = std::min((index[last] + 1) * length, y.shape[last]);
    for (index[last] *= length; index[last] < end; ++index[last]) {
      const int64_t source = geometry.axis[last].source(geometry.mode, index[last]);
      const unsigned char* from =
          is_constant || source < 0
              ? constant.get()
              : x.as<unsigned char>() + (row + source * x.stride[last]) * element_bytes;
      memcpy(y.as<unsigned char>() + y.offset(index) * element_bytes, from, element_bytes);
    }
  }
};

template <typename T>
bool put(T value, Constant& constant) {
  std::memcpy(constant.bytes, &value, sizeof(value));
  return true;
}

template <typename T>
bool put_integer(double value, Constant& constant) {
  using Limits = std::numeric_limits<T>;
  const bool fits = value >= Limits::min() && value < std::ldexp(1.0, Limits::digits);
  return fits && put(static_cast<T>(value), constant);
}

}  // namespace

bool encode(double value, DType type, Constant& constant) {
  switch (type) {
    case DType::kFloat16:
      return put(__double2half(value), constant);
    case DType::kBFloat16:
      return put(__double2bfloat16(value), constant);
    case DType::kFloat32:
    case DType::kComplex64:
      return put(static_cast<float>(value), constant);
    case DType::kFloat64:
    case DType::kComplex128:
      return put(value, constant);
    case DType::kBool:
      return put(value != 0, constant);
    case DType::kInt8:
      return put_integer<int8_t>(value, constant);
    case DType::kInt16:
      return put_integer<int16_t>(value, constant);
    case DType::kInt32:
      return put_integer<int32_t>(value, constant);
    case DType::kInt64:
      return put_integer<int64_t>(value, constant);
    case DType::kUInt8:
      return put_integer<uint8_t>(value, constant);
    case DType::kUInt16:
      return put_integer<uint16_t>(value, constant);
    case DType::kUInt32:
      return put_integer<uint32_t>(value, constant);
    case DType::kUInt64:
      return put_integer<uint64_t>(value, constant);
  }
  return false;
}

Status run_generic(const Call& call, const Geometry& geometry, const Constant& constant) {
  Tensor y = call.out[0];
  // A scalar is a vector of one.
  if (y.rank == 0) y.shape[y.rank++] = 1;
  const int length = call.device == Device::kCpu ? 256 : 1;
  Tensor items = y;
  items.shape[y.rank - 1] = divide_up(y.shape[y.rank - 1], length);
  const PadStretch body{geometry, call.in[0], y, items, constant, size_of(y.type), length};
  return for_each(call, items.size(), y.size() / items.size(), body);
}

}  // namespace trtgraft::pad
