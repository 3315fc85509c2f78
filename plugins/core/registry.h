#pragma once

#include <string>
#include <vector>

#include "core/operator.h"

namespace trtgraft {

struct OperatorKind {
  const char* name;
  OperatorFactory factory;
  std::vector<AttributeSpec> attributes;
};

const std::vector<OperatorKind>& operator_kinds();
const OperatorKind* find_operator_kind(const std::string& name);

}  // namespace trtgraft
