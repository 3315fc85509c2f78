#pragma once

#include <cmath>

#include "core/activation.h"
#include "core/operator.h"

// y = activation(addend + inner((x - mean) / sqrt(variance + epsilon) * scale + bias))
//
// The mean and the variance are over one image's pixels and one group's channels, or with
// `per_pixel` over one pixel's channels.

namespace trtgraft::group_norm {

enum class Inner { kNone, kRelu, kSilu };

template <typename A>
struct alignas(2 * sizeof(A)) Moments {
  A mean, variance;

  // From the sums of `count` values' distances from `origin`, and of their squares. With an origin
  // among the values, a large mean costs the variance no digits.
  GRAFT_HD static Moments around(A origin, A sum, A squares, A count) {
    const A shift = sum / count, variance = squares / count - shift * shift;
    return {origin + shift, variance < 0 ? 0 : variance};
  }
};

// What one channel of one image does to its values. The mean is subtracted first: folded into the
// bias, a large one would cancel the result's digits.
template <typename A>
struct alignas(4 * sizeof(A)) Affine {
  A mean, gain, bias;

  GRAFT_HD A operator()(A x) const { return (x - mean) * gain + bias; }
};

struct Geometry {
  // [N, C, ...]. The addend may be absent.
  Tensor x, addend, y;
  // [C], in float32.
  Tensor scale, bias;
  // Of one channel of one image.
  int64_t pixels = 0;
  int groups = 1;
  bool per_pixel = false;
  double epsilon = 0;
  Inner inner = Inner::kNone;
  Activation activation;

  GRAFT_HD int64_t group_size() const { return x.shape[1] / groups; }

  bool is_rows() const { return per_pixel || (pixels == 1 && groups == 1); }

  // Of the data, the addend and the result.
  template <typename Test>
  bool all(Test&& test) const {
    return test(x) && test(y) && (!addend.present() || test(addend));
  }
  bool is_linear() const {
    return all([](const Tensor& t) { return t.is_linear(); });
  }
  bool is_channels_last() const {
    return all([&](const Tensor& t) {
      return t.is_channels_last() && t.channel_padding == x.channel_padding;
    });
  }
  bool is_aligned() const {
    return all([](const Tensor& t) { return t.is_aligned(16); });
  }

  template <typename A>
  GRAFT_HD Affine<A> affine(int64_t channel, const Moments<double>& moments) const {
    const A gain = scale.as<const float>()[channel * scale.stride[0]];
    return {static_cast<A>(moments.mean),
            gain / std::sqrt(static_cast<A>(moments.variance + epsilon)),
            bias.as<const float>()[channel * bias.stride[0]]};
  }

  // Takes N normalised values to results. add(i) is the addend of the i-th.
  template <typename A, int N, typename Add>
  GRAFT_HD void finish(A (&values)[N], Add&& add) const {
    if (inner == Inner::kRelu) {
      for (A& value : values) value = value < 0 ? 0 : value;
    } else if (inner == Inner::kSilu) {
      for (A& value : values) value = times_sigmoid(value, value);
    }
    if (addend.present()) {
      for (int i = 0; i < N; ++i) values[i] += add(i);
    }
    if (activation.kind != Activation::Kind::kNone) {
      for (A& value : values) value = activation(value);
    }
  }
};

Status launch_generic(const Call& call, const Geometry& geometry);
Status launch_tuned(const Call& call, const Geometry& geometry, Launched& launched);
size_t tuned_workspace_size(const Geometry& geometry);
// For a geometry that is_rows(). It needs no workspace.
Status launch_rows(const Call& call, const Geometry& geometry, Launched& launched);

}  // namespace trtgraft::group_norm
