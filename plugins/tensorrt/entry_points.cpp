// How hosts find the plugins. Opening the library registers nothing, because a registry's
// loadLibrary() fails on creators that it holds already.

#include <mutex>

#include "capi/result.h"
#include "tensorrt/adapters.h"

namespace trtgraft {
namespace {

Status register_with(const char* library) {
  Host host;
  GRAFT_TRY(Host::open(library, host));
  const std::vector<void*>& made = host.takes_v2() ? v2_creators() : v3_creators();
  for (size_t i = 0; i < made.size(); ++i) {
    GRAFT_TRY(host.add_creator(made[i], operator_kinds()[i].name));
  }
  return {};
}

Status register_with_all() {
  const std::vector<std::string> libraries = Host::loaded();
  GRAFT_REQUIRE(!libraries.empty(), "no TensorRT library is loaded in this process");
  for (const std::string& library : libraries) GRAFT_TRY(register_with(library.c_str()));
  return {};
}

bool v2_host_is_loaded() {
  for (const std::string& library : Host::loaded()) {
    Host host;
    if (Host::open(library.c_str(), host).ok() && host.takes_v2()) return true;
  }
  return false;
}

template <typename List>
void* const* hand_out(int32_t& count, List&& list) {
  void* const* first = nullptr;
  count = 0;
  report("trtgraft", guarded([&] {
           if (const std::vector<void*>* made = list()) {
             first = made->data();
             count = static_cast<int32_t>(made->size());
           }
           return Status();
         }));
  return first;
}

}  // namespace
}  // namespace trtgraft

using namespace trtgraft;

trtgraft_status trtgraft_register_plugins(const char* library) {
  static std::mutex mutex;
  return to_result(guarded([&] {
    const std::lock_guard<std::mutex> lock(mutex);
    return library ? register_with(library) : register_with_all();
  }));
}

extern "C" {

// Hosts require this symbol. Errors go to the logger that the host's getLogger() gives.
TRTGRAFT_API void setLoggerFinder(void*) {}

TRTGRAFT_API void* const* getCreators(int32_t& count) {
  return hand_out(count, [] { return &v3_creators(); });
}

// Later hosts know this name too, but lay the V2 interface out differently.
TRTGRAFT_API void* const* getPluginCreators(int32_t& count) {
  return hand_out(count, [] { return v2_host_is_loaded() ? &v2_creators() : nullptr; });
}

}  // extern "C"
