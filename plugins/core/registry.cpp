#include "core/registry.h"

#include <algorithm>

#include "core/node.h"

namespace trtgraft {
namespace {

std::vector<OperatorKind>& kinds() {
  // Never destroyed: TensorRT may still hold these names while the process exits.
  static auto* const all = new std::vector<OperatorKind>;
  return *all;
}

}  // namespace

bool register_operator(const char* name, OperatorFactory factory) {
  const Attributes none;
  AttributeReader reader(none);
  optional_input_names(reader);
  factory(reader);

  std::vector<AttributeSpec> distinct;
  for (const AttributeSpec& spec : reader.specs()) {
    const auto same = [&](const AttributeSpec& other) { return other.name == spec.name; };
    if (std::none_of(distinct.begin(), distinct.end(), same)) distinct.push_back(spec);
  }
  kinds().push_back({name, factory, std::move(distinct)});
  return true;
}

const std::vector<OperatorKind>& operator_kinds() { return kinds(); }

const OperatorKind* find_operator_kind(const std::string& name) {
  for (const OperatorKind& kind : kinds()) {
    if (name == kind.name) return &kind;
  }
  return nullptr;
}

}  // namespace trtgraft
