#include "core/element.cuh"
#include "core/for_each.cuh"
#include "ops/concat_conv/geometry.h"

namespace trtgraft::concat_conv {
namespace {

template <typename A>
struct Convolve {
  Geometry g;

  GRAFT_HD void operator()(int64_t item) const {
    int64_t at[kMaxRank];
    g.y.unravel(item, at);
    A sum = load<A>(g.bias, at[1] * g.bias.stride[0]);
#pragma unroll 1
    for (int tap = 0; tap < kSide * kSide; ++tap) {
      const int64_t y = at[2] + tap / kSide - 1, x = at[3] + tap % kSide - 1;
      if (y < 0 || y >= g.y.shape[2] || x < 0 || x >= g.y.shape[3]) continue;
      int64_t weight = g.weight.offset(tap / kSide, tap % kSide, at[1], 0);
      for (const Tensor* map = g.maps; map < g.maps + g.map_count; ++map) {
        int64_t value = map->offset(at[0], 0, y, x);
        for (int64_t channel = 0; channel < map->shape[1]; ++channel) {
          sum += load<A>(*map, value) * load<A>(g.weight, weight);
          value += map->stride[1];
          weight += g.weight.stride[3];
        }
      }
    }
    sum *= g.scale;
    if (g.addend.present()) sum += load<A>(g.addend, g.addend.offset(at));
    store(g.y, g.y.offset(at), g.activation(sum));
  }
};

}  // namespace

Status launch_generic(const Call& call, const Geometry& g) {
  return with_accumulator(g.y.type, [&](auto zero) {
    const int64_t cost = kSide * kSide * g.weight.shape[3];
    return for_each(call, g.y.size(), cost, Convolve<decltype(zero)>{g});
  });
}

}  // namespace trtgraft::concat_conv
