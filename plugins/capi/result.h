#pragma once

#include "capi/trtgraft.h"
#include "core/status.h"

namespace trtgraft {

// Keeps a failure's message for trtgraft_last_error(), with the operator's name in front.
trtgraft_status to_result(const Status& status, const char* subject = nullptr);

}  // namespace trtgraft
