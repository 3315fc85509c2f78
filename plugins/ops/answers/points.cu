#include "core/for_each.cuh"
#include "ops/answers/launch.h"
#include "ops/answers/placement.cuh"

namespace trtgraft::answers {
namespace {

struct MapCoordinate {
  Tensor values, indices, placement, mapped;
  Points kind;

  GRAFT_HD void operator()(int64_t number) const {
    const bool keypoints = kind == Points::kKeypoints;
    const int64_t width = mapped.shape[mapped.rank - 1], each = values.shape[keypoints ? 1 : 2];
    const int64_t row = number / each, column = number % each, part = column % width;
    const int64_t image = row / mapped.shape[1], place = row % mapped.shape[1];
    const int64_t index =
        indices.as<const int32_t>()[image * indices.stride[0] + place * indices.stride[1]];
    float value = 0;
    if (index >= 0 && (!keypoints || index < values.shape[2])) {
      const int64_t at[] = {image, keypoints ? column : place, keypoints ? index : column};
      value = load<float>(
          values, at[0] * values.stride[0] + at[1] * values.stride[1] + at[2] * values.stride[2]);
      if (part < (keypoints ? 2 : 4)) value = to_frame(value, static_cast<int>(part));
    }
    store(mapped, mapped.offset_of(number), value);
  }

  GRAFT_HD float to_frame(float value, int part) const {
    const Placement p(placement, part % 2);
    const bool is_size = kind == Points::kRotated && part >= 2;
    value = (is_size ? value : value - p.lead) / (p.resized / p.source);
    if (kind == Points::kRotated) return value;
    // A NaN stays one, so that the check sees it.
    return value < 0 ? 0 : value > p.source ? p.source : value;
  }
};

}  // namespace

Status launch_points(const Call& call, Points kind) {
  const MapCoordinate body{call.in[0], call.in[1], call.in[2], call.out[0], kind};
  return for_each(call, call.out[0].size(), 4, body);
}

}  // namespace trtgraft::answers
