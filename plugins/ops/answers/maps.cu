// A map without its padding, enlarged bilinearly to the frame: its values, or its best channel.

#include "core/for_each.cuh"
#include "ops/answers/launch.h"
#include "ops/answers/placement.cuh"

namespace trtgraft::answers {
namespace {

// The four cells around one of the frame's pixels.
struct Neighbours {
  Taps down, across;

  GRAFT_HD Neighbours(const Tensor& map, const Tensor& placement, int64_t y, int64_t x)
      : down(Cells(placement, kY, map.shape[2]).taps(static_cast<int>(y))),
        across(Cells(placement, kX, map.shape[3]).taps(static_cast<int>(x))) {}

  template <typename T>
  GRAFT_HD float blend(const Tensor& map, int64_t image, int64_t channel) const {
    const auto row = [&](int y) {
      const T* cells = map.as<const T>() + map.offset(image, channel, y, 0);
      return across.blend(static_cast<float>(cells[across.low * map.stride[3]]),
                          static_cast<float>(cells[across.high * map.stride[3]]));
    };
    return down.blend(row(down.low), row(down.high));
  }
};

struct Pixel {
  int64_t image, y, x;

  GRAFT_HD Pixel(int64_t number, int64_t height, int64_t width)
      : image(number / width / height), y(number / width % height), x(number % width) {}
};

// The first of equals. score(channel) gives a float.
template <typename Score>
GRAFT_HD int best_channel(const Tensor& map, const Score& score) {
  int best = 0;
  float highest = score(0);
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
  for (int channel = 1; channel < map.shape[1]; ++channel) {
    const float value = score(channel);
    if (value > highest) {
      highest = value;
      best = channel;
    }
  }
  return best;
}

template <typename T>
struct EnlargeValues {
  Tensor map, placement, enlarged;

  GRAFT_HD void operator()(int64_t number) const {
    const Pixel p(number, enlarged.shape[2], enlarged.shape[3]);
    const Neighbours around(map, placement, p.y, p.x);
    for (int64_t channel = 0; channel < map.shape[1]; ++channel) {
      store(enlarged, enlarged.offset(p.image, channel, p.y, p.x),
            around.blend<T>(map, p.image, channel));
    }
  }
};

template <typename T>
struct LabelCells {
  Tensor map;
  int* labels;

  GRAFT_HD void operator()(int64_t number) const {
    const Pixel p(number, map.shape[2], map.shape[3]);
    labels[number] = best_channel(map, [&](int channel) {
      return static_cast<float>(map.as<const T>()[map.offset(p.image, channel, p.y, p.x)]);
    });
  }
};

// A channel that is best in all four cells is best between them, so most pixels read no score.
template <typename T>
struct LabelPixels {
  Tensor map, placement, labels;
  const int* cell_labels;

  GRAFT_HD void operator()(int64_t number) const {
    const Pixel p(number, labels.shape[1], labels.shape[2]);
    const Neighbours around(map, placement, p.y, p.x);
    const int* above = cell_labels + (p.image * map.shape[2] + around.down.low) * map.shape[3];
    const int* below = cell_labels + (p.image * map.shape[2] + around.down.high) * map.shape[3];
    const int left = around.across.low, right = around.across.high;
    int label = above[left];
    if ((label != above[right]) | (label != below[left]) | (label != below[right])) {
      label =
          best_channel(map, [&](int channel) { return around.blend<T>(map, p.image, channel); });
    }
    const int64_t* stride = labels.stride;
    labels.as<int32_t>()[p.image * stride[0] + p.y * stride[1] + p.x * stride[2]] = label;
  }
};

}  // namespace

Status launch_map(const Call& call) {
  const Tensor &map = call.in[0], &enlarged = call.out[0];
  return with_element(map.type, [&](auto element) {
    return for_each(call, enlarged.size() / map.shape[1], 4 * map.shape[1],
                    EnlargeValues<decltype(element)>{map, call.in[1], enlarged});
  });
}

Status launch_labels(const Call& call) {
  const Tensor &map = call.in[0], &labels = call.out[0];
  int* cell_labels = static_cast<int*>(call.workspace);
  return with_element(map.type, [&](auto element) {
    using T = decltype(element);
    const int64_t channels = map.shape[1];
    GRAFT_TRY(for_each(call, map.size() / channels, channels, LabelCells<T>{map, cell_labels}));
    return for_each(call, labels.size(), 8, LabelPixels<T>{map, call.in[1], labels, cell_labels});
  });
}

}  // namespace trtgraft::answers
