#pragma once

// The part of TensorRT's binary interface that the adapters use: layouts, values and the order of
// virtual functions. tests/native/abi_test.cpp holds each against NVIDIA's headers.
//
// The classes keep TensorRT's names because run-time type information is compared by name.
// `Int` is the type of a dimension: int32_t in TensorRT 8, and int64_t from 10 on.

#include <cstddef>
#include <cstdint>

struct CUstream_st;

namespace nvinfer1 {

enum class DataType : int32_t { kFLOAT = 0, kHALF = 1, kINT32 = 3, kBF16 = 7, kINT64 = 8 };
enum class TensorFormat : int32_t { kLINEAR = 0, kHWC8 = 2, kDHWC8 = 6, kHWC = 8, kDHWC = 12 };
enum class DimensionOperation : int32_t {
  kSUM = 0,
  kPROD = 1,
  kMAX = 2,
  kMIN = 3,
  kSUB = 4,
  kFLOOR_DIV = 7,
  kCEIL_DIV = 8,
};
enum class PluginFieldType : int32_t {
  kFLOAT32 = 1,
  kFLOAT64 = 2,
  kINT32 = 5,
  kCHAR = 6,
  kUNKNOWN = 8,
  kINT64 = 10,
};

inline constexpr int32_t kErrorSeverity = 1;

struct PluginField {
  const char* name;
  const void* data;
  PluginFieldType type;
  int32_t length;
};

struct PluginFieldCollection {
  int32_t nbFields;
  const PluginField* fields;
};

template <typename Int>
struct Dims {
  int32_t nbDims;
  Int d[8];
};

template <typename Int>
struct PluginTensorDesc {
  Dims<Int> dims;
  DataType type;
  TensorFormat format;
  float scale;
};

template <typename Int>
struct DynamicPluginTensorDesc {
  PluginTensorDesc<Int> desc;
  Dims<Int> min, max, opt;
};

template <>
struct DynamicPluginTensorDesc<int32_t> {
  PluginTensorDesc<int32_t> desc;
  Dims<int32_t> min, max;
};

template <typename Int>
struct VDimensionExpr {
  virtual ~VDimensionExpr() = default;
  virtual bool isConstant() const = 0;
  virtual Int getConstantValue() const = 0;
};

template <typename Int>
struct IDimensionExpr {
  const void* vtable;
  VDimensionExpr<Int>* mImpl;
};

template <typename Int>
struct VExprBuilder {
  virtual ~VExprBuilder() = default;
  virtual const IDimensionExpr<Int>* constant(Int value) = 0;
  virtual const IDimensionExpr<Int>* operation(DimensionOperation op, const IDimensionExpr<Int>& a,
                                               const IDimensionExpr<Int>& b) = 0;
};

template <typename Int>
struct IExprBuilder {
  const void* vtable;
  VExprBuilder<Int>* mImpl;
};

template <typename Int>
struct DimsExprs {
  int32_t nbDims;
  const IDimensionExpr<Int>* d[8];
};

// The virtual functions that move between releases.
struct HostSlots {
  int register_creator;
  // The function that lists the creators of the kind that `register_creator` takes.
  int list_creators;
  int log;
};
inline constexpr HostSlots kSlots8 = {0, 1, 0};
inline constexpr HostSlots kSlots10 = {12, 13, 0};
inline constexpr HostSlots kSlots11 = {8, 9, 4};

}  // namespace nvinfer1
