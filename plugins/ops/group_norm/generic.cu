#include "core/element.cuh"
#include "core/for_each.cuh"
#include "ops/group_norm/geometry.h"

namespace trtgraft::group_norm {
namespace {

struct NormaliseGroup {
  Geometry g;

  GRAFT_HD static double at(const Tensor& tensor, int64_t number) {
    return load<double>(tensor, tensor.offset_of(number));
  }

  // A group is `size` channels with `pixels` consecutive numbers in each.
  GRAFT_HD void operator()(int64_t group) const {
    const int64_t size = g.group_size(), pixels = g.per_pixel ? 1 : g.pixels;
    const int64_t first_plane = (g.per_pixel ? group / g.pixels : group) * size;
    const int64_t first = first_plane * g.pixels + (g.per_pixel ? group % g.pixels : 0);
    const double origin = at(g.x, first);
    double sum = 0, squares = 0;
    for (int64_t i = 0; i < size * pixels; ++i) {
      const double distance = at(g.x, first + (g.per_pixel ? i * g.pixels : i)) - origin;
      sum += distance;
      squares += distance * distance;
    }
    const auto moments =
        Moments<double>::around(origin, sum, squares, static_cast<double>(size * pixels));
    for (int64_t channel = 0; channel < size; ++channel) {
      const auto affine = g.affine<double>((first_plane + channel) % g.x.shape[1], moments);
      const int64_t start = first + channel * g.pixels;
      for (int64_t i = start; i < start + pixels; ++i) {
        double value[] = {affine(at(g.x, i))};
        g.finish(value, [&](int) { return at(g.addend, i); });
        store(g.y, g.y.offset_of(i), value[0]);
      }
    }
  }
};

}  // namespace

Status launch_generic(const Call& call, const Geometry& g) {
  const int64_t groups = g.x.shape[0] * (g.per_pixel ? g.pixels : g.groups);
  return for_each(call, groups, 2 * g.x.size() / groups, NormaliseGroup{g});
}

}  // namespace trtgraft::group_norm
