#pragma once

#include <vector>

#include "core/guard.h"
#include "core/node.h"
#include "tensorrt/host.h"

namespace trtgraft {

// One creator for each of operator_kinds(), in that order, as the pointer that a registry takes.
const std::vector<void*>& v2_creators();
const std::vector<void*>& v3_creators();

// They are never destroyed, since a registry outlives this library's statics.
template <typename Creator, typename Interface>
const std::vector<void*>& creators() {
  static const std::vector<void*>* const all = [] {
    auto* made = new std::vector<void*>;
    for (const OperatorKind& kind : operator_kinds()) {
      made->push_back(static_cast<Interface*>(new Creator(kind)));
    }
    return made;
  }();
  return *all;
}

// Null, with the reason logged, when `make_node` fails.
template <typename Plugin, typename MakeNode>
Plugin* make_plugin(const char* name, MakeNode&& make_node) {
  Plugin* plugin = nullptr;
  report(name, guarded([&]() -> Status {
           Node::Pointer node;
           GRAFT_TRY(make_node(node));
           plugin = new Plugin(std::move(node));
           return {};
         }));
  return plugin;
}

template <typename Plugin>
Plugin* clone_plugin(const char* name, const Plugin& plugin) {
  Plugin* copy = nullptr;
  report(name, guarded([&] {
           copy = new Plugin(plugin);
           return Status();
         }));
  return copy;
}

}  // namespace trtgraft
