#include "capi/describe.h"

#include <charconv>

namespace trtgraft {
namespace {

// In the order of their enumerations.
constexpr const char* kRoles[] = {"data", "position", "float32", "int32", "shape_only", "bytes"};
constexpr const char* kPresences[] = {"required", "optional", "repeated"};
constexpr const char* kKinds[] = {"integers", "reals", "text"};

// Every name is written in the source, and none needs escaping.
std::string json(const std::string& name) { return '"' + name + '"'; }

std::string json(double number) {
  char digits[32];
  return {digits, std::to_chars(digits, digits + sizeof digits, number).ptr};
}

std::string json(const Port& port) {
  return R"({"name":)" + json(port.name) + R"(,"role":)" +
         json(kRoles[static_cast<int>(port.element)]) + R"(,"presence":)" +
         json(kPresences[static_cast<int>(port.presence)]) + "}";
}

std::string json(const AttributeSpec& spec);

template <typename Item>
std::string json(const std::vector<Item>& items) {
  std::string text;
  for (const Item& item : items) text += (text.empty() ? "" : ",") + json(item);
  return "[" + text + "]";
}

std::string json(const AttributeSpec& spec) {
  return R"({"name":)" + json(spec.name) + R"(,"kind":)" +
         json(kKinds[static_cast<int>(spec.kind)]) + R"(,"default":)" + json(spec.fallback) +
         R"(,"low":)" + std::to_string(spec.low) + R"(,"high":)" + std::to_string(spec.high) +
         R"(,"choices":)" + json(spec.choices) + "}";
}

}  // namespace

std::string describe(const Node& node) {
  return R"({"inputs":)" + json(node.signature().inputs) + R"(,"outputs":)" +
         json(node.signature().outputs) + R"(,"attributes":)" + json(node.kind().attributes) + "}";
}

}  // namespace trtgraft
