#include "core/node.h"

#include <algorithm>
#include <sstream>

#include "core/fill.h"

namespace trtgraft {
namespace {

// Far beyond any memory, and low enough that sums and small multiples of offsets cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 48;

Status check_names(const OperatorKind& kind, const Attributes& given, const AttributeReader& read) {
  const auto declared = [&](const std::string& name) {
    return std::any_of(kind.attributes.begin(), kind.attributes.end(),
                       [&](const AttributeSpec& spec) { return spec.name == name; });
  };
  for (auto attribute = given.begin(); attribute != given.end(); ++attribute) {
    const char* name = attribute->name.c_str();
    const auto same = [&](const Attribute& other) { return other.name == attribute->name; };
    GRAFT_REQUIRE(declared(attribute->name), "there is no attribute '%s'", name);
    GRAFT_REQUIRE(std::none_of(given.begin(), attribute, same), "attribute '%s' is repeated", name);
  }
  // TensorRT's parser would drop such an attribute without a word.
  for (const AttributeSpec& spec : read.specs()) {
    if (declared(spec.name)) continue;
    return Status(Status::Code::kInternal, "attribute '%s' is not always read", spec.name.c_str());
  }
  return {};
}

Status check_extents(const char* name, const Shape& shape) {
  Extent elements = 1;
  bool empty = false;
  for (int axis = 0; axis < shape.rank; ++axis) {
    const Extent& extent = shape[axis];
    GRAFT_REQUIRE(
        !extent.invalid() && may_be_at_least(extent, 0) && may_be_at_least(kMaxElements, extent),
        "'%s' has the impossible shape %s", name, shape.text().chars);
    if (!extent.known()) continue;
    empty |= extent.value() == 0;
    elements = elements * extent;
  }
  GRAFT_REQUIRE(empty || (!elements.invalid() && elements.value() <= kMaxElements),
                "'%s' is too large: %s", name, shape.text().chars);
  return {};
}

Status check_memory(const Port& port, const Tensor& tensor) {
  if (!tensor.present() || port.element == Element::kShapeOnly || tensor.size() == 0) return {};
  GRAFT_REQUIRE(tensor.data, "'%s' is a null pointer", port.name);
  GRAFT_REQUIRE(tensor.is_aligned(std::min(size_of(tensor.type), 8)) ||
                    (tensor.type == DType::kComplex64 && tensor.is_aligned(4)),
                "'%s' is not aligned to its element type", port.name);
  GRAFT_REQUIRE(tensor.channel_padding == 0 || tensor.is_channels_last(),
                "'%s' has channel padding but is not channels-last", port.name);
  return {};
}

}  // namespace

std::vector<std::string> optional_input_names(AttributeReader& attributes) {
  std::istringstream list(attributes.text("optional_inputs"));
  std::vector<std::string> names;
  for (std::string name; std::getline(list, name, ',');) names.push_back(name);
  return names;
}

bool has_optional_input(AttributeReader& attributes, const char* name) {
  const std::vector<std::string> names = optional_input_names(attributes);
  return std::find(names.begin(), names.end(), name) != names.end();
}

Status Node::create(const std::string& name, Attributes attributes, Pointer& node) {
  std::shared_ptr<Node> made(new Node);
  made->kind_ = find_operator_kind(name);
  GRAFT_REQUIRE(made->kind_, "there is no operator '%s' in this release", name.c_str());
  made->attributes_ = std::move(attributes);

  AttributeReader reader(made->attributes_);
  const std::vector<std::string> optional = optional_input_names(reader);
  made->operator_ = made->kind_->factory(reader);
  GRAFT_TRY(check_names(*made->kind_, made->attributes_, reader));
  GRAFT_TRY(reader.status());
  made->signature_ = made->operator_->signature();

  const std::vector<Port>& ports = made->signature_.inputs;
  auto port = ports.begin();
  for (const std::string& wanted : optional) {
    port = std::find_if(port, ports.end(), [&](const Port& candidate) {
      return candidate.presence == Presence::kOptional && wanted == candidate.name;
    });
    GRAFT_REQUIRE(port != ports.end(), "optional input '%s' is unknown, repeated or out of order",
                  wanted.c_str());
    made->named_[port++ - ports.begin()] = true;
  }
  node = std::move(made);
  return {};
}

Status Node::map_inputs(int count, std::array<int, kMaxInputs>& ports) const {
  const int port_count = static_cast<int>(signature_.inputs.size());
  int least = 0, repeated = 0;
  for (int port = 0; port < port_count; ++port) {
    least += signature_.inputs[port].presence == Presence::kRequired || named_[port];
    repeated += signature_.inputs[port].presence == Presence::kRepeated;
  }
  GRAFT_REQUIRE(count >= least, "it takes at least %d inputs, not %d", least, count);
  GRAFT_REQUIRE(count <= least + repeated, "it takes at most %d inputs, not %d", least + repeated,
                count);
  int spare = count - least, position = 0;
  for (int port = 0; port < port_count; ++port) {
    const Presence presence = signature_.inputs[port].presence;
    if (presence == Presence::kRepeated ? spare-- > 0
                                        : presence == Presence::kRequired || named_[port]) {
      ports[position++] = port;
    }
  }
  return {};
}

Status Node::check_counts(int inputs, int outputs) const {
  std::array<int, kMaxInputs> ports;
  GRAFT_TRY(map_inputs(inputs, ports));
  GRAFT_REQUIRE(outputs == output_count(), "it has %d output(s), not %d", output_count(), outputs);
  return {};
}

Status Node::infer_shapes(const Shape* inputs, int count, OutputShapes& outputs) const {
  std::array<int, kMaxInputs> ports;
  GRAFT_TRY(map_inputs(count, ports));
  InputShapes shapes;
  for (int i = 0; i < count; ++i) {
    GRAFT_TRY(check_extents(signature_.inputs[ports[i]].name, inputs[i]));
    shapes[ports[i]] = inputs[i];
  }
  GRAFT_TRY(operator_->infer(shapes, outputs));
  for (int i = 0; i < output_count(); ++i) {
    GRAFT_TRY(check_extents(signature_.outputs[i].name, outputs[i]));
  }
  return {};
}

Status Node::infer_types(const DType* inputs, int count, DType* outputs) const {
  std::array<int, kMaxInputs> ports;
  GRAFT_TRY(map_inputs(count, ports));
  const DType data = inputs[0];
  GRAFT_REQUIRE(signature_.any_data_type || is_floating(data),
                "'%s' must be floating-point, not %s", signature_.inputs[0].name, name_of(data));
  DType position = DType::kFloat32;
  const auto type_of = [&](const Port& port) {
    return port.element == Element::kPosition  ? position
           : port.element == Element::kFloat32 ? DType::kFloat32
           : port.element == Element::kInt32   ? DType::kInt32
                                               : data;
  };
  for (int i = 0; i < count; ++i) {
    const Port& port = signature_.inputs[ports[i]];
    if (port.element == Element::kPosition && inputs[i] == data) position = data;
    if (port.element == Element::kBytes) {
      GRAFT_REQUIRE(inputs[i] == DType::kUInt8 || inputs[i] <= DType::kFloat16,
                    "'%s' must be uint8, float16 or float32, not %s", port.name,
                    name_of(inputs[i]));
      continue;
    }
    GRAFT_REQUIRE(port.element == Element::kShapeOnly || inputs[i] == type_of(port),
                  "'%s' must be %s when '%s' is %s, not %s", port.name, name_of(type_of(port)),
                  signature_.inputs[0].name, name_of(data), name_of(inputs[i]));
  }
  for (int i = 0; i < output_count(); ++i) outputs[i] = type_of(signature_.outputs[i]);
  return {};
}

Status Node::infer(const Tensor* inputs, int count, Tensor* outputs) const {
  std::array<int, kMaxInputs> ports;
  GRAFT_TRY(map_inputs(count, ports));
  InputShapes input_shapes;
  DType input_types[kMaxInputs] = {};
  for (int i = 0; i < count; ++i) {
    input_shapes[i] = Shape(inputs[i]);
    input_types[i] = inputs[i].type;
  }
  OutputShapes shapes;
  DType types[kMaxOutputs];
  GRAFT_TRY(infer_types(input_types, count, types));
  GRAFT_TRY(infer_shapes(input_shapes.data(), count, shapes));

  const bool channels_last = inputs[0].is_channels_last() && !inputs[0].is_linear();
  for (int i = 0; i < output_count(); ++i) {
    Tensor& output = outputs[i] = Tensor();
    output.type = types[i];
    output.rank = shapes[i].rank;
    for (int axis = 0; axis < output.rank; ++axis) output.shape[axis] = shapes[i][axis].value();
    const bool follows =
        signature_.outputs[i].layout != Layout::kLinear && output.rank == inputs[0].rank;
    (channels_last && follows) ? output.set_channels_last_strides() : output.set_linear_strides();
  }
  return {};
}

Status Node::check(const Tensor* inputs, int count, const Tensor* outputs) const {
  Tensor expected[kMaxOutputs];
  GRAFT_TRY(infer(inputs, count, expected));
  for (int i = 0; i < output_count(); ++i) {
    const Shape wanted(expected[i]), given(outputs[i]);
    GRAFT_REQUIRE(outputs[i].type == expected[i].type && may_equal(given, wanted),
                  "output '%s' must be %s %s, not %s %s", signature_.outputs[i].name,
                  name_of(expected[i].type), wanted.text().chars, name_of(outputs[i].type),
                  given.text().chars);
  }
  return {};
}

Status Node::bind(const Tensor* inputs, int count, Call& call) const {
  std::array<int, kMaxInputs> ports;
  GRAFT_TRY(map_inputs(count, ports));
  for (int i = 0; i < count; ++i) call.in[ports[i]] = inputs[i];
  return {};
}

Status Node::workspace_size(const Tensor* inputs, int count, Call& call, size_t& bytes) const {
  GRAFT_TRY(bind(inputs, count, call));
  bytes = operator_->workspace_size(call);
  return {};
}

Status Node::run(const Tensor* inputs, int count, Call& call, Path path, Launched& launched) const {
  GRAFT_TRY(check(inputs, count, call.out.data()));
  GRAFT_TRY(bind(inputs, count, call));
  for (size_t i = 0; i < signature_.inputs.size(); ++i) {
    GRAFT_TRY(check_memory(signature_.inputs[i], call.in[i]));
  }
  bool empty = true;
  for (int i = 0; i < output_count(); ++i) {
    GRAFT_TRY(check_memory(signature_.outputs[i], call.out[i]));
    empty &= call.out[i].size() == 0;
  }
  if (empty) return {};

  Status status = Status::declined();
  if (call.device == Device::kCuda && path != Path::kGeneric) {
    status = operator_->run_tuned(call, launched);
  }
  if (status.is_declined() && path != Path::kTuned) {
    launched = Launched();
    status = operator_->run_generic(call);
  }
  GRAFT_TRY(status);
  for (int i = 0; i < output_count() && !launched.zeroed_padding; ++i) {
    GRAFT_TRY(zero_channel_padding(call, call.out[i]));
  }
  return {};
}

}  // namespace trtgraft
