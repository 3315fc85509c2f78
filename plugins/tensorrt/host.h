#pragma once

#include <string>
#include <vector>

#include "core/status.h"
#include "tensorrt/abi.h"

namespace trtgraft {

// A TensorRT library that the process has loaded.
class Host {
 public:
  // The paths of those that are loaded. None is ever loaded from here.
  static std::vector<std::string> loaded();
  static Status open(const char* library, Host& host);

  // TensorRT 8.6 takes the V2 adapter, and every later host the V3 one.
  bool takes_v2() const { return slots_ == &nvinfer1::kSlots8; }
  // A creator that the registry holds already is left alone.
  Status add_creator(void* creator, const char* name) const;
  bool log_error(const char* message) const;

 private:
  const nvinfer1::HostSlots* slots_ = nullptr;
  void* (*registry_)() = nullptr;
  void* (*logger_)() = nullptr;
};

// Sends a failure to the application's TensorRT logger. Returns whether the status was ok.
bool report(const char* subject, const Status& status) noexcept;

}  // namespace trtgraft
