#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/attributes.h"
#include "core/shape.h"
#include "core/status.h"
#include "core/tensor.h"

struct CUstream_st;

namespace trtgraft {

inline constexpr int kMaxInputs = 10;
inline constexpr int kMaxOutputs = 5;

enum class Element {
  kData,      // the type of input 0
  kPosition,  // float32 or the type of input 0, and in TensorRT always float32; one for all ports
  kFloat32,
  kInt32,
  kShapeOnly,  // any type: only the dimensions are read
  kBytes,      // 0 to 255 in float32 or float16, or outside TensorRT in uint8
};

// What TensorRT may choose. Through the C interface a tensor can have any strides.
enum class Layout {
  kLinear,
  kShared,        // linear or channels-last, the same for every such port
  kFree,          // linear or channels-last, whatever the other ports are
  kChannelsLast,  // for an operator that is far slower in any other
};

enum class Presence {
  kRequired,
  kOptional,  // present when the attribute `optional_inputs` names it
  kRepeated,  // present when there are inputs to spare
};

struct Port {
  const char* name;
  Element element = Element::kData;
  Layout layout = Layout::kShared;
  Presence presence = Presence::kRequired;
};

struct Signature {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  // Otherwise data is floating-point.
  bool any_data_type = false;
};

// Indexed like the signature's ports. An absent input is not present().
using InputShapes = std::array<Shape, kMaxInputs>;
using OutputShapes = std::array<Shape, kMaxOutputs>;

enum class Device { kCpu, kCuda };

struct Call {
  std::array<Tensor, kMaxInputs> in;
  std::array<Tensor, kMaxOutputs> out;
  Device device = Device::kCpu;
  CUstream_st* stream = nullptr;
  // At least workspace_size() bytes, aligned to 256.
  void* workspace = nullptr;
};

// What a tuned path tells its caller.
struct Launched {
  const char* kernel = "generic";
  // Otherwise the caller zeroes the outputs' channel padding.
  bool zeroed_padding = false;
};

// An operator is immutable and knows nothing of its host. Its launches enqueue work on the call's
// stream, and never allocate, synchronise or print. They run only after infer() has accepted the
// call's shapes, and only when some output is not empty.
class Operator {
 public:
  virtual ~Operator() = default;

  virtual Signature signature() const = 0;
  // Checks the input shapes and gives the output shapes.
  virtual Status infer(const InputShapes& in, OutputShapes& out) const = 0;
  // Bytes for either path. TensorRT asks once, with null pointers and the largest extents, which
  // infer() may not have seen: the answer must not fall when an extent grows.
  virtual size_t workspace_size(const Call&) const { return 0; }
  // Any strides, type and mode, on either device.
  virtual Status run_generic(const Call& call) const = 0;
  // On CUDA only. It returns Status::declined() before it launches anything, or does the whole job.
  virtual Status run_tuned(const Call&, Launched&) const { return Status::declined(); }
};

// Whether the attribute `optional_inputs` names this input.
bool has_optional_input(AttributeReader& attributes, const char* name);

using OperatorFactory = std::unique_ptr<Operator> (*)(AttributeReader&);
bool register_operator(const char* name, OperatorFactory factory);

}  // namespace trtgraft

// Exposes the class, which is constructed from an AttributeReader, as "Graft" + its name.
#define GRAFT_REGISTER(Class)                                                                \
  static const bool registered_##Class = ::trtgraft::register_operator(                      \
      "Graft" #Class,                                                                        \
      [](::trtgraft::AttributeReader& attributes) -> std::unique_ptr<::trtgraft::Operator> { \
        return std::make_unique<Class>(attributes);                                          \
      })
