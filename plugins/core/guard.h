#pragma once

#include <exception>

#include "core/status.h"

namespace trtgraft {

// No exception may cross into a host. The standard library's, such as bad_alloc, stop here.
template <typename Body>
Status guarded(Body&& body) noexcept {
  try {
    return body();
  } catch (const std::exception& error) {
    return Status(Status::Code::kInternal, "%s", error.what());
  }
}

}  // namespace trtgraft
