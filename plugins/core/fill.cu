#include "core/fill.h"

#include <cstring>

#include "core/element.cuh"
#include "core/for_each.cuh"

namespace trtgraft {
namespace {

struct ZeroElement {
  Tensor tensor;
  int bytes;

  GRAFT_HD void operator()(int64_t number) const {
    char* element = tensor.as<char>() + tensor.offset_of(number) * bytes;
    for (int i = 0; i < bytes; ++i) element[i] = 0;
  }
};

struct ZeroPixelTail {
  char* first_tail;
  int64_t pixel_bytes, tail_bytes;

  GRAFT_HD void operator()(int64_t pixel) const {
    for (int64_t i = 0; i < tail_bytes; ++i) first_tail[pixel * pixel_bytes + i] = 0;
  }
};

template <typename A>
struct CopyElement {
  Tensor from, to;

  GRAFT_HD void operator()(int64_t number) const {
    int64_t index[kMaxRank];
    to.unravel(number, index);
    store(to, to.offset(index), load<A>(from, from.offset(index)));
  }
};

}  // namespace

Status fill_zero(const Call& call, const Tensor& tensor) {
  const int64_t count = tensor.size();
  const int element_bytes = size_of(tensor.type);
  if (count == 0) return {};
  if (!tensor.is_linear() && !tensor.is_channels_last()) {
    return for_each(call, count, 1, ZeroElement{tensor, element_bytes});
  }
  const int64_t span = tensor.is_linear() ? count : count / tensor.shape[1] * tensor.pixel_stride();
  if (call.device == Device::kCuda) {
    return check_cuda(cudaMemsetAsync(tensor.data, 0, span * element_bytes, call.stream));
  }
  std::memset(tensor.data, 0, span * element_bytes);
  return {};
}

Status zero_channel_padding(const Call& call, const Tensor& tensor) {
  if (tensor.channel_padding == 0 || tensor.size() == 0) return {};
  const int64_t bytes = size_of(tensor.type);
  const ZeroPixelTail zero{tensor.as<char>() + tensor.shape[1] * bytes,
                           tensor.pixel_stride() * bytes, tensor.channel_padding * bytes};
  return for_each(call, tensor.size() / tensor.shape[1], 1, zero);
}

Status copy_floating(const Call& call, const Tensor& from, const Tensor& to) {
  return with_accumulator(from.type, [&](auto zero) {
    return for_each(call, to.size(), 1, CopyElement<decltype(zero)>{from, to});
  });
}

}  // namespace trtgraft
