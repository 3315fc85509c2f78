#pragma once

#include <string>

#include "core/node.h"

namespace trtgraft {

// The data that an engine stores for a plugin. All numbers are little-endian.
//
//   "GRFT", u32 version, string operator, u32 attribute count, then for each attribute:
//   string name, u8 kind, u32 count, and that many i64, f64 or bytes.
//
// A string is a u32 length and its bytes.
inline constexpr uint32_t kFormatVersion = 1;

std::string serialize(const Node& node);
Status deserialize(const void* data, size_t size, Node::Pointer& node);

}  // namespace trtgraft
