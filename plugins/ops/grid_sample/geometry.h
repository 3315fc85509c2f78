#pragma once

#include <cmath>

#include "core/operator.h"
#include "core/product.h"

namespace trtgraft::grid_sample {

enum class Mode { kLinear, kNearest, kCubic };
enum class Padding { kZeros, kBorder, kReflection };
// ONNX rounds a position and then reflects it, and PyTorch reflects first. Only ties differ.
enum class NearestTies { kOnnx, kPyTorch };

struct Sampling {
  Mode mode = Mode::kLinear;
  Padding padding = Padding::kZeros;
  bool align_corners = false;
  // The grid runs from -1 to 1. Otherwise it holds pixel positions, as the resampler's does.
  bool normalized = true;
  NearestTies ties = NearestTies::kOnnx;
};

// GridSample and Resampler in one form. x is (N, C, two or three spatial axes), grid is
// (N, points..., coordinates with x first), and y, the output or its gradient, is (N, C,
// points...).
struct Geometry {
  Sampling sampling;
  Tensor x, grid, y;

  GRAFT_HD int dimensions() const { return x.rank - 2; }
  GRAFT_HD int64_t point_count() const { return grid.size() / dimensions(); }
};

struct Gradients {
  Tensor x, grid;
};

Status run_generic(const Call& call, const Geometry& geometry);
Status run_tuned(const Call& call, const Geometry& geometry, Launched& launched);

size_t gradient_workspace_size(const Tensor& x, Device device);
Status run_generic(const Call& call, const Geometry& geometry, const Gradients& gradients);
Status run_tuned(const Call& call, const Geometry& geometry, const Gradients& gradients,
                 Launched& launched);

// The pixels along one axis that a position reads: 1 for nearest, 2 for linear and 4 for cubic.
template <typename A, typename Index, int kTaps>
struct AxisTaps {
  // Negative for a pixel of the zero padding.
  Index index[kTaps];
  A weight[kTaps];
  // The derivative of the weight by the grid's coordinate.
  A slope[kTaps];
};

// Folds a position into the image, and negates `slope` at each reflection.
template <typename A>
GRAFT_HD A reflect(A position, A size, bool align_corners, A& slope) {
  const A low = align_corners ? A(0) : A(-0.5), span = align_corners ? size - 1 : size;
  if (position < low) slope = -slope;
  A distance = std::fabs(position - low);
  if (distance > 2 * span) distance = std::fmod(distance, 2 * span);
  if (!(distance <= 2 * span) || !(span > 0)) return slope = 0;
  if (distance <= span) return low + distance;
  slope = -slope;
  return low + (2 * span - distance);
}

// For a cubic tap, which is at most a few pixels outside.
template <typename Index>
GRAFT_HD Index pad_index(Index index, Index size, const Sampling& sampling) {
  if (sampling.padding == Padding::kZeros || size == 0) return index;
  if (sampling.padding == Padding::kBorder || size == 1) {
    return index < 0 ? 0 : index < size ? index : size - 1;
  }
  const Index skip = sampling.align_corners ? 0 : 1;
  while (index < 0 || index >= size)
    index = index < 0 ? -index - skip : 2 * size - 2 + skip - index;
  return index;
}

template <int kTaps, typename A, typename Index>
GRAFT_HD AxisTaps<A, Index, kTaps> axis_taps(A coordinate, Index size, const Sampling& sampling) {
  const A extent = static_cast<A>(size);
  A position = coordinate, slope = 1;
  if (sampling.normalized) {
    slope = (sampling.align_corners ? extent - 1 : extent) / 2;
    position = product(coordinate + 1, slope) - (sampling.align_corners ? A(0) : A(0.5));
  }
  if (sampling.padding == Padding::kReflection) {
    if (kTaps == 1 && sampling.ties == NearestTies::kOnnx) position = std::rint(position);
    position = reflect(position, extent, sampling.align_corners, slope);
  }
  // Past these bounds the result is constant. They also keep NaN and huge values from the cast.
  const bool clips = kTaps != 4 && sampling.padding != Padding::kZeros;
  const A low = clips ? A(0) : A(-3), high = clips ? extent - 1 : extent + 2;
  if (!(position > low && position < high)) {
    position = position > low ? high : low;
    slope = 0;
  }

  AxisTaps<A, Index, kTaps> taps;
  const A whole = kTaps == 1 ? std::rint(position) : std::floor(position);
  const A t = position - whole;
  if constexpr (kTaps == 1) {
    taps.weight[0] = 1;
    taps.slope[0] = 0;
  } else if constexpr (kTaps == 2) {
    taps.weight[0] = 1 - t;
    taps.weight[1] = t;
    taps.slope[0] = -slope;
    taps.slope[1] = slope;
  } else {
    constexpr A a = -0.75;
    const A distance[4] = {1 + t, t, 1 - t, 2 - t};
    for (int i = 0; i < 4; ++i) {
      const A d = distance[i];
      const bool outer = i == 0 || i == 3;
      taps.weight[i] =
          outer ? a * (((d - 5) * d + 8) * d - 4) : ((a + 2) * d - (a + 3)) * d * d + 1;
      const A derivative = outer ? a * ((3 * d - 10) * d + 8) : (3 * (a + 2) * d - 2 * (a + 3)) * d;
      taps.slope[i] = i < 2 ? derivative * slope : -derivative * slope;
    }
  }
  for (int i = 0; i < kTaps; ++i) {
    Index index = static_cast<Index>(whole) + i - (kTaps == 4);
    if constexpr (kTaps == 4) index = pad_index(index, size, sampling);
    taps.index[i] = index < size ? index : -1;
  }
  return taps;
}

// Calls `body` with the number of taps per axis as a compile-time constant.
template <typename Body>
Status with_taps(Mode mode, Body&& body) {
  if (mode == Mode::kNearest) return body(std::integral_constant<int, 1>());
  if (mode == Mode::kLinear) return body(std::integral_constant<int, 2>());
  return body(std::integral_constant<int, 4>());
}

}  // namespace trtgraft::grid_sample
