#include "ops/deform_conv/generic.cuh"

#include "core/for_each.cuh"

namespace trtgraft::deform {
namespace {

template <typename A>
struct Convolve {
  Geometry g;

  GRAFT_HD void operator()(int64_t number) const {
    const Pixel pixel(g.y, number % g.pixels());
    const OutputBlock block(g, number / g.pixels());
    const int64_t begin = block.group * g.group_channels(), end = begin + g.group_channels();
    A sums[kOutputBlock] = {};
    for (int64_t first = begin; first < end;) {
      const int64_t offset_group = first / g.offset_group_channels();
      const int64_t boundary = (offset_group + 1) * g.offset_group_channels();
      const int64_t last = boundary < end ? boundary : end;
      for (int64_t tap = 0; tap < g.taps(); ++tap) {
        const Sample<A> sample(g, pixel, offset_group * g.taps() + tap);
        const int64_t weights = weight_offset(g.weight, block.first, 0, tap);
        for (int64_t channel = first; channel < last; ++channel) {
          const A value = sample.value(g.x, channel);
          const int64_t column = weights + (channel - begin) * g.weight.stride[1];
          for (int i = 0; i < block.count; ++i) {
            sums[i] += value * load<A>(g.weight, column + i * g.weight.stride[0]);
          }
        }
      }
      first = last;
    }
    for (int i = 0; i < block.count; ++i) {
      const int64_t output = block.first + i;
      const A bias = g.bias.present() ? load<A>(g.bias, output * g.bias.stride[0]) : A(0);
      store(g.y, pixel.in(g.y, output), g.activation(sums[i] + bias));
    }
  }
};

}  // namespace

Status forward_generic(const Call& call, const Geometry& g) {
  return with_accumulator(g.x.type, [&](auto zero) {
    return for_each(call, g.pixels() * g.groups * OutputBlock::per_group(g),
                    g.group_channels() * g.taps() * kOutputBlock, Convolve<decltype(zero)>{g});
  });
}

}  // namespace trtgraft::deform
