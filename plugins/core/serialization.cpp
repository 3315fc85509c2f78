#include "core/serialization.h"

#include <cstring>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

namespace trtgraft {
namespace {

constexpr uint32_t kMagic = 'G' | 'R' << 8 | 'F' << 16 | 'T' << 24;

class Writer {
 public:
  template <typename T>
  void value(T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }

  template <typename List>
  void list(const List& items) {
    value(static_cast<uint32_t>(items.size()));
    for (const auto item : items) value(item);
  }

  std::string bytes;
};

class Reader {
 public:
  Reader(const void* data, size_t size) : next_(static_cast<const char*>(data)), left_(size) {}

  template <typename T>
  bool value(T& value) {
    if (left_ < sizeof(value)) return false;
    std::memcpy(&value, next_, sizeof(value));
    next_ += sizeof(value);
    left_ -= sizeof(value);
    return true;
  }

  template <typename List>
  bool list(List& items) {
    uint32_t count = 0;
    if (!value(count) || count > left_ / sizeof(items[0])) return false;
    items.resize(count);
    for (auto& item : items) value(item);
    return true;
  }

  bool attribute(Attribute& attribute) {
    if (!list(attribute.name) || !value(attribute.kind)) return false;
    switch (attribute.kind) {
      case AttributeKind::kInts:
        return list(attribute.ints);
      case AttributeKind::kFloats:
        return list(attribute.floats);
      case AttributeKind::kString:
        return list(attribute.text);
    }
    return false;
  }

  bool finished() const { return left_ == 0; }

 private:
  const char* next_;
  size_t left_;
};

}  // namespace

std::string serialize(const Node& node) {
  Writer writer;
  writer.value(kMagic);
  writer.value(kFormatVersion);
  writer.list(std::string(node.name()));
  writer.value(static_cast<uint32_t>(node.attributes().size()));
  for (const Attribute& attribute : node.attributes()) {
    writer.list(attribute.name);
    writer.value(attribute.kind);
    if (attribute.kind == AttributeKind::kInts) writer.list(attribute.ints);
    if (attribute.kind == AttributeKind::kFloats) writer.list(attribute.floats);
    if (attribute.kind == AttributeKind::kString) writer.list(attribute.text);
  }
  return std::move(writer.bytes);
}

Status deserialize(const void* data, size_t size, Node::Pointer& node) {
  Reader reader(data, data ? size : 0);
  uint32_t magic = 0, version = 0, count = 0;
  GRAFT_REQUIRE(reader.value(magic) && magic == kMagic && reader.value(version) && version > 0,
                "this is not trtgraft's plugin data");
  GRAFT_REQUIRE(version <= kFormatVersion,
                "the plugin data has format version %u, and this release reads up to %u: upgrade "
                "trtgraft",
                version, kFormatVersion);
  std::string name;
  Attributes attributes;
  bool whole = reader.list(name) && reader.value(count);
  while (whole && attributes.size() < count) whole = reader.attribute(attributes.emplace_back());
  GRAFT_REQUIRE(whole && reader.finished(), "the plugin data is truncated or damaged");
  return Node::create(name, std::move(attributes), node);
}

}  // namespace trtgraft
