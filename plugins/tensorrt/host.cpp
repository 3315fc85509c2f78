#include "tensorrt/host.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <string_view>

#include "core/guard.h"

namespace trtgraft {
namespace {

template <typename Result, typename... Arguments>
Result call_slot(void* object, int slot, Arguments... arguments) {
  void* const* vtable = *static_cast<void* const* const*>(object);
  return reinterpret_cast<Result (*)(void*, Arguments...)>(vtable[slot])(object, arguments...);
}

bool is_tensorrt(std::string_view path) {
  const std::string_view file = path.substr(path.rfind('/') + 1);
  for (const std::string_view stem :
       {"libnvinfer.so", "libnvinfer_lean.so", "libtensorrt_rtx.so"}) {
    if (file.substr(0, stem.size()) == stem) return true;
  }
  return false;
}

// 8.6.1 is 8601, 10.0.1 is 100001, and TensorRT-RTX 1.7 is 10700.
const nvinfer1::HostSlots* slots_of(int version) {
  if (version / 100 == 86) return &nvinfer1::kSlots8;
  if (version / 10000 == 10) return &nvinfer1::kSlots10;
  if (version / 10000 == 11 || (version >= 10700 && version < 20000)) return &nvinfer1::kSlots11;
  return nullptr;
}

}  // namespace

std::vector<std::string> Host::loaded() {
  // The loader holds its lock during the callback, so that must not throw.
  struct Found {
    const char* paths[16];
    int count = 0;
  } found;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* data) {
        Found& list = *static_cast<Found*>(data);
        if (info->dlpi_name && is_tensorrt(info->dlpi_name)) {
          list.paths[list.count++] = info->dlpi_name;
        }
        return static_cast<int>(list.count == static_cast<int>(std::size(list.paths)));
      },
      &found);
  return {found.paths, found.paths + found.count};
}

Status Host::open(const char* library, Host& host) {
  // Python's wheels open TensorRT privately, so the global scope does not have its symbols.
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  GRAFT_REQUIRE(handle, "%s is not loaded in this process", library);
  const auto version = reinterpret_cast<int32_t (*)()>(dlsym(handle, "getInferLibVersion"));
  host.registry_ = reinterpret_cast<void* (*)()>(dlsym(handle, "getPluginRegistry"));
  host.logger_ = reinterpret_cast<void* (*)()>(dlsym(handle, "getLogger"));
  dlclose(handle);
  GRAFT_REQUIRE(version && host.registry_, "%s is not a TensorRT library", library);
  host.slots_ = slots_of(version());
  GRAFT_REQUIRE(host.slots_,
                "trtgraft needs TensorRT 8.6, 10 or 11, or TensorRT-RTX 1.7 or a later 1.x, and "
                "this one has the version number %d: %s",
                version(), library);
  return {};
}

Status Host::add_creator(void* creator, const char* name) const {
  void* registry = registry_();
  GRAFT_REQUIRE(registry, "TensorRT has no plugin registry");
  int32_t count = 0;
  void* const* held = call_slot<void* const*>(registry, slots_->list_creators, &count);
  if (held && std::find(held, held + count, creator) != held + count) return {};
  GRAFT_REQUIRE(call_slot<bool>(registry, slots_->register_creator, creator, ""),
                "TensorRT refused the plugin %s: another copy of libtrtgraft.so may be loaded",
                name);
  return {};
}

bool Host::log_error(const char* message) const {
  void* logger = logger_ ? logger_() : nullptr;
  if (logger) call_slot<void>(logger, slots_->log, nvinfer1::kErrorSeverity, message);
  return logger != nullptr;
}

bool report(const char* subject, const Status& status) noexcept {
  if (status.ok()) return true;
  char message[400];
  std::snprintf(message, sizeof(message), "%.60s: %s", subject, status.message());
  // If even this fails, the host still sees the failure in the return value.
  static_cast<void>(guarded([&] {
    for (const std::string& library : Host::loaded()) {
      Host host;
      if (Host::open(library.c_str(), host).ok() && host.log_error(message)) break;
    }
    return Status();
  }));
  return false;
}

}  // namespace trtgraft
