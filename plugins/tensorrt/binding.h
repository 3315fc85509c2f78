#pragma once

// What both adapters do with a node, in TensorRT's terms. `Int` is the host's type of a dimension.

#include <algorithm>
#include <limits>
#include <optional>

#include "core/integer.h"
#include "core/node.h"
#include "tensorrt/abi.h"

namespace trtgraft::binding {

using nvinfer1::DataType;
using nvinfer1::TensorFormat;

inline constexpr std::pair<DataType, DType> kTypes[] = {
    {DataType::kFLOAT, DType::kFloat32}, {DataType::kHALF, DType::kFloat16},
    {DataType::kBF16, DType::kBFloat16}, {DataType::kINT32, DType::kInt32},
    {DataType::kINT64, DType::kInt64},
};

inline std::optional<DType> to_dtype(DataType type) {
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == type) return ours;
  }
  return std::nullopt;
}

inline Status read_type(DataType given, DType& type) {
  GRAFT_REQUIRE(to_dtype(given), "TensorRT's data type %d is not supported",
                static_cast<int>(given));
  type = *to_dtype(given);
  return {};
}

inline Status infer_types(const Node& node, const DataType* inputs, int count, DataType* outputs) {
  std::array<int, kMaxInputs> ports;
  GRAFT_TRY(node.map_inputs(count, ports));
  // A weakly typed builder mixes precisions here and converts them afterwards, so this checks
  // nothing: supports() does.
  for (int i = 0; i < node.output_count(); ++i) {
    const Element element = node.signature().outputs[i].element;
    outputs[i] = element == Element::kData    ? inputs[0]
                 : element == Element::kInt32 ? DataType::kINT32
                                              : DataType::kFLOAT;
  }
  return {};
}

template <typename Int>
class Symbols final : public SymbolBuilder {
 public:
  using Expression = nvinfer1::IDimensionExpr<Int>;

  explicit Symbols(nvinfer1::IExprBuilder<Int>& builder) : builder_(*builder.mImpl) {}

  const void* constant(int64_t value) override {
    return value == static_cast<Int>(value) ? builder_.constant(static_cast<Int>(value)) : nullptr;
  }

  const void* apply(ExtentOp op, const void* a, const void* b) override {
    using Op = nvinfer1::DimensionOperation;
    // In the order of ExtentOp.
    constexpr Op kOps[] = {Op::kSUM,      Op::kSUB, Op::kPROD, Op::kFLOOR_DIV,
                           Op::kCEIL_DIV, Op::kMIN, Op::kMAX};
    if (!a || !b) return nullptr;
    return builder_.operation(kOps[static_cast<int>(op)], *static_cast<const Expression*>(a),
                              *static_cast<const Expression*>(b));
  }

  Extent extent(const Expression* expression) {
    if (expression && expression->mImpl->isConstant()) return expression->mImpl->getConstantValue();
    return Extent(this, expression);
  }

 private:
  nvinfer1::VExprBuilder<Int>& builder_;
};

template <typename Int>
Status infer_shapes(const Node& node, const nvinfer1::DimsExprs<Int>* inputs, int count,
                    nvinfer1::IExprBuilder<Int>& builder, nvinfer1::DimsExprs<Int>* outputs) {
  GRAFT_TRY(node.check_counts(count, node.output_count()));
  Symbols<Int> symbols(builder);
  InputShapes given;
  for (int i = 0; i < count; ++i) {
    given[i].rank = inputs[i].nbDims;
    GRAFT_REQUIRE(given[i].rank >= 0 && given[i].rank <= kMaxRank, "input %d has no rank", i);
    for (int axis = 0; axis < given[i].rank; ++axis) {
      given[i][axis] = symbols.extent(inputs[i].d[axis]);
    }
  }
  OutputShapes shapes;
  GRAFT_TRY(node.infer_shapes(given.data(), count, shapes));
  for (int i = 0; i < node.output_count(); ++i) {
    outputs[i].nbDims = shapes[i].rank;
    for (int axis = 0; axis < shapes[i].rank; ++axis) {
      const void* symbol = shapes[i][axis].symbol(symbols);
      GRAFT_REQUIRE(symbol, "the output %s is too large for this TensorRT", shapes[i].text().chars);
      outputs[i].d[axis] = static_cast<const nvinfer1::IDimensionExpr<Int>*>(symbol);
    }
  }
  return {};
}

// The one channels-last format that TensorRT has for this type and rank.
template <typename Int>
std::optional<TensorFormat> channels_last_format(const nvinfer1::PluginTensorDesc<Int>& desc) {
  const int rank = desc.dims.nbDims;
  if (rank != 4 && rank != 5) return std::nullopt;
  if (desc.type == DataType::kFLOAT) return rank == 4 ? TensorFormat::kHWC : TensorFormat::kDHWC;
  if (desc.type != DataType::kHALF && desc.type != DataType::kBF16) return std::nullopt;
  return rank == 4 ? TensorFormat::kHWC8 : TensorFormat::kDHWC8;
}

template <typename Int>
bool supports_type(const Signature& signature, const Port& port,
                   const nvinfer1::PluginTensorDesc<Int>& desc, DataType data) {
  switch (port.element) {
    case Element::kData: {
      const std::optional<DType> type = to_dtype(desc.type);
      return desc.type == data && type && (signature.any_data_type || is_floating(*type));
    }
    case Element::kInt32:
      return desc.type == DataType::kINT32;
    case Element::kBytes:
      return desc.type == DataType::kFLOAT || desc.type == DataType::kHALF;
    case Element::kShapeOnly: {
      // One type for an empty carrier, or the builder would time every plugin twice.
      const bool carrier = desc.dims.nbDims > 0 && desc.dims.d[0] == 0;
      return desc.type == DataType::kFLOAT || (desc.type == data && !carrier);
    }
    default:
      return desc.type == DataType::kFLOAT;
  }
}

// `desc(i)` gives the tensors, inputs first. Only those up to `position` are decided.
template <typename Descs>
bool supports(const Node& node, int position, int input_count, int output_count, Descs&& desc) {
  std::array<int, kMaxInputs> ports;
  if (!node.map_inputs(input_count, ports).ok() || output_count != node.output_count() ||
      position < 0 || position >= input_count + output_count) {
    return false;
  }
  const Signature& signature = node.signature();
  const auto layout = [](const Port& port) {
    return port.element == Element::kShapeOnly ? Layout::kLinear : port.layout;
  };
  const auto port = [&](int i) -> const Port& {
    return i < input_count ? signature.inputs[ports[i]] : signature.outputs[i - input_count];
  };
  const auto& tensor = desc(position);
  if (!supports_type(signature, port(position), tensor, desc(0).type)) return false;

  const bool linear = tensor.format == TensorFormat::kLINEAR;
  // A builder that times nothing would choose linear. Only in fp16 does every TensorRT have the
  // other format: 8.6 gives a plugin no channels-last float32.
  if (linear && layout(port(position)) == Layout::kChannelsLast && tensor.type == DataType::kHALF &&
      channels_last_format(tensor) && tensor.dims.d[1] > 0) {
    return false;
  }
  if (!linear && (layout(port(position)) == Layout::kLinear ||
                  tensor.format != channels_last_format(tensor) || tensor.dims.d[1] <= 0)) {
    return false;
  }
  for (int i = 0; i < position && layout(port(position)) == Layout::kShared; ++i) {
    if (layout(port(i)) == Layout::kShared) {
      return linear == (desc(i).format == TensorFormat::kLINEAR);
    }
  }
  return true;
}

template <typename Int>
Status read_tensor(const nvinfer1::PluginTensorDesc<Int>& desc, const void* data, Tensor& tensor) {
  GRAFT_TRY(read_type(desc.type, tensor.type));
  tensor.data = const_cast<void*>(data);
  tensor.rank = desc.dims.nbDims;
  GRAFT_REQUIRE(tensor.rank >= 0 && tensor.rank <= kMaxRank, "a tensor has no rank");
  std::copy_n(desc.dims.d, tensor.rank, tensor.shape);
  if (desc.format == TensorFormat::kLINEAR) {
    tensor.set_linear_strides();
    return {};
  }
  GRAFT_REQUIRE(desc.format == channels_last_format(desc), "tensor format %d is not supported",
                static_cast<int>(desc.format));
  if (desc.type != DataType::kFLOAT) tensor.channel_padding = (8 - tensor.shape[1] % 8) % 8;
  tensor.set_channels_last_strides();
  return {};
}

// A host's tensors, ready for a node. The pointers may be left out.
struct Tensors {
  Tensor inputs[kMaxInputs];
  Call call;

  template <typename Int>
  Status read(const Node& node, const nvinfer1::PluginTensorDesc<Int>* input_descs, int count,
              const nvinfer1::PluginTensorDesc<Int>* output_descs,
              const void* const* input_data = nullptr, void* const* output_data = nullptr) {
    GRAFT_TRY(node.check_counts(count, node.output_count()));
    call.device = Device::kCuda;
    for (int i = 0; i < count; ++i) {
      GRAFT_TRY(read_tensor(input_descs[i], input_data ? input_data[i] : nullptr, inputs[i]));
    }
    for (int i = 0; i < node.output_count(); ++i) {
      GRAFT_TRY(read_tensor(output_descs[i], output_data ? output_data[i] : nullptr, call.out[i]));
    }
    return {};
  }
};

// The tensors of a plugin at the largest shapes of its profile.
template <typename Int>
struct Largest {
  int input_count = 0;
  nvinfer1::PluginTensorDesc<Int> inputs[kMaxInputs] = {}, outputs[kMaxOutputs] = {};

  Status read(const Node& node, const nvinfer1::DynamicPluginTensorDesc<Int>* given_inputs,
              int given_count, const nvinfer1::DynamicPluginTensorDesc<Int>* given_outputs,
              int output_count) {
    GRAFT_TRY(node.check_counts(given_count, output_count));
    const auto largest = [](const nvinfer1::DynamicPluginTensorDesc<Int>& tensor) {
      nvinfer1::PluginTensorDesc<Int> desc = tensor.desc;
      desc.dims = tensor.max;
      return desc;
    };
    input_count = given_count;
    std::transform(given_inputs, given_inputs + input_count, inputs, largest);
    std::transform(given_outputs, given_outputs + output_count, outputs, largest);
    return {};
  }

  Status workspace_size(const Node& node, size_t& bytes) const {
    Tensors tensors;
    GRAFT_TRY(tensors.read(node, inputs, input_count, outputs));
    return node.workspace_size(tensors.inputs, input_count, tensors.call, bytes);
  }
};

template <typename Int>
Status enqueue(const Node& node, const nvinfer1::PluginTensorDesc<Int>* input_descs, int count,
               const nvinfer1::PluginTensorDesc<Int>* output_descs, const void* const* inputs,
               void* const* outputs, void* workspace, CUstream_st* stream) {
  Tensors tensors;
  GRAFT_TRY(tensors.read(node, input_descs, count, output_descs, inputs, outputs));
  tensors.call.workspace = workspace;
  tensors.call.stream = stream;
  Launched launched;
  return node.run(tensors.inputs, count, tensors.call, Path::kAuto, launched);
}

}  // namespace trtgraft::binding
