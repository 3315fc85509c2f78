#include "tensorrt/fields.h"

#include <cstring>

#include "core/serialization.h"

namespace trtgraft {
namespace {

using nvinfer1::PluginField;
using nvinfer1::PluginFieldType;

// The storage of a field need not be aligned.
template <typename Stored, typename Wide>
void read_values(const PluginField& field, std::vector<Wide>& values) {
  for (int64_t i = 0; i < field.length; ++i) {
    Stored value;
    std::memcpy(&value, static_cast<const char*>(field.data) + i * sizeof(value), sizeof(value));
    values.push_back(value);
  }
}

Status read_field(const PluginField& field, Attribute& attribute) {
  attribute.name = field.name;
  switch (field.type) {
    case PluginFieldType::kINT32:
      read_values<int32_t>(field, attribute.ints);
      return {};
    case PluginFieldType::kINT64:
      read_values<int64_t>(field, attribute.ints);
      return {};
    case PluginFieldType::kFLOAT32:
      attribute.kind = AttributeKind::kFloats;
      read_values<float>(field, attribute.floats);
      return {};
    case PluginFieldType::kFLOAT64:
      attribute.kind = AttributeKind::kFloats;
      read_values<double>(field, attribute.floats);
      return {};
    case PluginFieldType::kCHAR:
      // The length may or may not count a NUL.
      attribute.kind = AttributeKind::kString;
      if (const auto* text = static_cast<const char*>(field.data)) {
        attribute.text.assign(text, strnlen(text, field.length));
      }
      return {};
    default:
      return Status(Status::Code::kInvalid, "attribute '%s' has the unsupported field type %d",
                    field.name, static_cast<int>(field.type));
  }
}

}  // namespace

FieldNames::FieldNames(const OperatorKind& kind) {
  for (const AttributeSpec& spec : kind.attributes) {
    const PluginFieldType type = spec.kind == AttributeKind::kInts     ? PluginFieldType::kINT32
                                 : spec.kind == AttributeKind::kFloats ? PluginFieldType::kFLOAT32
                                                                       : PluginFieldType::kCHAR;
    fields_.push_back({spec.name.c_str(), nullptr, type, 0});
  }
  collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
}

Status node_from_fields(const OperatorKind& kind, const nvinfer1::PluginFieldCollection* fields,
                        Node::Pointer& node) {
  const int count = fields ? fields->nbFields : 0;
  GRAFT_REQUIRE(count == 0 || (count > 0 && fields->fields), "the field collection is damaged");
  Attributes attributes;
  for (int i = 0; i < count; ++i) {
    const PluginField& field = fields->fields[i];
    GRAFT_REQUIRE(field.name && field.length >= 0 && (field.data || field.length == 0),
                  "field %d has no name, no data or a negative length", i);
    if (std::strcmp(field.name, kStateField) == 0) {
      return node_from_state(kind, field.data, field.length, node);
    }
    // Some parsers pass a field without data for each attribute that the node lacks.
    if (field.data) GRAFT_TRY(read_field(field, attributes.emplace_back()));
  }
  return Node::create(kind.name, std::move(attributes), node);
}

Status node_from_state(const OperatorKind& kind, const void* data, size_t size,
                       Node::Pointer& node) {
  GRAFT_TRY(deserialize(data, size, node));
  GRAFT_REQUIRE(std::strcmp(node->name(), kind.name) == 0, "the plugin data is that of %s",
                node->name());
  return {};
}

}  // namespace trtgraft
