#include "core/element.cuh"
#include "core/for_each.cuh"
#include "core/means.h"
#include "ops/depthwise_conv/geometry.h"

namespace trtgraft::depthwise_conv {
namespace {

struct ConvolvePixel {
  Geometry g;

  GRAFT_HD double convolved(int64_t image, int64_t channel, int64_t top, int64_t left) const {
    const int64_t* step = g.weight.stride;
    const float* taps = g.weight.as<const float>() + channel * step[2];
    double sum = g.bias.as<const float>()[channel * g.bias.stride[0]];
#pragma unroll 1
    for (int64_t y = top < 0 ? 0 : top; y < top + g.weight.shape[0] && y < g.x.shape[2]; ++y) {
#pragma unroll 1
      for (int64_t x = left < 0 ? 0 : left; x < left + g.weight.shape[1] && x < g.x.shape[3]; ++x) {
        sum += load<double>(g.x, g.x.offset(image, channel, y, x)) *
               taps[(y - top) * step[0] + (x - left) * step[1]];
      }
    }
    return sum;
  }

  GRAFT_HD void operator()(int64_t pixel) const {
    const int64_t channels = g.y.shape[1], height = g.y.shape[2], width = g.y.shape[3];
    const int64_t x = pixel % width, y = pixel / width % height, image = pixel / width / height;
    const auto at = [&](int64_t channel) {
      return convolved(image, channel, y * g.stride - g.pad_top, x * g.stride - g.pad_left);
    };
    // Welford's running mean and sum of squared distances.
    double mean = 0, squares = 0;
    for (int64_t channel = 0; g.norm.present() && channel < channels; ++channel) {
      const double value = at(channel), distance = value - mean;
      mean += distance / (channel + 1);
      squares += distance * (value - mean);
    }
    for (int64_t channel = 0; channel < channels; ++channel) {
      double value[] = {at(channel)};
      if (g.norm.present()) {
        const float* affine = g.norm.as<const float>() + channel * g.norm.stride[1];
        value[0] = (value[0] - mean) / std::sqrt(squares / channels + g.epsilon) * affine[0] +
                   affine[g.norm.stride[0]];
      }
      g.activate(value);
      if (g.gate) value[0] *= at(channels + channel);
      store(g.y, g.y.offset(image, channel, y, x), value[0]);
    }
  }
};

}  // namespace

Status launch_generic(const Call& call, const Geometry& g) {
  GRAFT_TRY(for_each(call, g.y.size() / g.y.shape[1], g.weight.size(), ConvolvePixel{g}));
  return g.mean.present() ? average_generic(call, g.y, g.mean) : Status();
}

}  // namespace trtgraft::depthwise_conv
