#pragma once

#include "core/operator.h"

namespace trtgraft {

// These run on the call's device and stream, for any strides.
Status fill_zero(const Call& call, const Tensor& tensor);
Status zero_channel_padding(const Call& call, const Tensor& tensor);
// Between floating-point tensors of one shape, converting the type.
Status copy_floating(const Call& call, const Tensor& from, const Tensor& to);

}  // namespace trtgraft
