#pragma once

#include <vector>

#include "core/node.h"
#include "tensorrt/abi.h"

namespace trtgraft {

inline constexpr char kPluginVersion[] = "1";
// The one field that a V3 plugin stores in an engine: the bytes of core/serialization.h.
inline constexpr char kStateField[] = "trtgraft_state";

// What a creator's getFieldNames() returns. The ONNX parser passes only these attributes.
class FieldNames {
 public:
  explicit FieldNames(const OperatorKind& kind);
  FieldNames(const FieldNames&) = delete;

  const nvinfer1::PluginFieldCollection* get() const { return &collection_; }

 private:
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_;
};

// From a node's attributes, or from a stored state.
Status node_from_fields(const OperatorKind& kind, const nvinfer1::PluginFieldCollection* fields,
                        Node::Pointer& node);
Status node_from_state(const OperatorKind& kind, const void* data, size_t size,
                       Node::Pointer& node);

}  // namespace trtgraft
