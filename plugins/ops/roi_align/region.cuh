#pragma once

// A box is cut into bins, and a bin pools a grid of bilinear samples. A sample up to one pixel
// beyond the map's outermost centres takes the border's value, and one further out is 0.

#include <cmath>

#include "core/element.cuh"
#include "ops/roi_align/geometry.h"

namespace trtgraft::roi_align {

// The two pixels under a sample, along one axis.
template <typename A>
struct ClampedTaps {
  int index[2];
  A share[2];

  GRAFT_HD ClampedTaps(A position, int extent) {
    const A bounded = std::fmin(std::fmax(position, A(0)), static_cast<A>(extent - 1));
    index[0] = static_cast<int>(bounded);
    index[1] = index[0] + (index[0] < extent - 1);
    share[1] = bounded - index[0];
    share[0] = 1 - share[1];
  }
};

// One side of a box.
template <typename A>
struct Side {
  struct Range {
    int begin, end;
  };

  A start, bin, step;
  // In each bin.
  int samples;
  // Samples beyond these miss the map.
  A low, high;

  GRAFT_HD void divide(const Geometry& g, A extent, int64_t bins) {
    bin = extent / bins;
    const A adaptive = std::fmin(std::fmax(std::ceil(bin), A(0)), A(1 << 24));
    samples = g.sampling_ratio ? g.sampling_ratio : static_cast<int>(adaptive);
    step = bin / samples;
  }

  GRAFT_HD A position(int index, int sample) const {
    return start + index * bin + (sample + A(0.5)) * step;
  }

  // The samples of a bin that can meet the map, and one more at each end that is cut off. So the
  // map bounds the work, however large a box is.
  GRAFT_HD Range range(int index) const {
    constexpr int kFew = 64;
    if (samples <= kFew) return {0, samples};
    const auto sample_at = [&](A place, A margin) {
      const A sample = (place - position(index, 0)) / step + margin;
      return static_cast<int>(std::fmin(std::fmax(sample, A(0)), static_cast<A>(samples)));
    };
    return {sample_at(low, -1), sample_at(high, 3)};
  }
};

// A box on its level. The sample at (u, v) along its sides lies at
// (x + u cos + v sin, y - u sin + v cos).
template <typename A>
struct Region {
  int level = 0, height, width;
  int64_t image;
  A x = 0, y = 0, cosine = 1, sine = 0;
  Side<A> rows, columns;

  GRAFT_HD Region(const Geometry& g, int64_t roi) {
    const auto read = [&](int i) {
      return load<A>(g.rois, roi * g.rois.stride[0] + i * g.rois.stride[1]);
    };
    // The first corner and the last, or the centre and the size.
    A box[4] = {read(1), read(2), read(3), read(4)};
    const A size[2] = {g.rotated ? box[2] : box[2] - box[0], g.rotated ? box[3] : box[3] - box[1]};
    A ratio = std::sqrt(size[0] * size[1]) / static_cast<A>(g.finest_scale) + A(1e-6);
    for (; ratio >= 2 && level + 1 < g.level_count; ratio /= 2) ++level;
    const A given = g.given_levels ? read(5 + g.rotated) : static_cast<A>(level);
    const bool has_level = given >= 0 && given < g.level_count;
    level = has_level ? static_cast<int>(given) : 0;
    height = static_cast<int>(g.levels[level].shape[2]);
    width = static_cast<int>(g.levels[level].shape[3]);

    const A scale = static_cast<A>(g.scales[level]), shift = g.aligned ? 0.5 : 0;
    const A growth = static_cast<A>(g.box_scale);
    A origin[2], extent[2];
    for (int i = 0; i < 2; ++i) {
      if (growth > 0 && g.rotated) {
        box[2 + i] *= growth;
      } else if (growth > 0) {
        const A center = (box[i] + box[2 + i]) / 2, half = ((size[i] + 1) * growth - 1) / 2;
        box[i] = center - half;
        box[2 + i] = center + half;
      }
      origin[i] = unfused(box[i], scale) - shift;
      extent[i] = g.rotated ? box[2 + i] * scale : unfused(box[2 + i], scale) - shift - origin[i];
      if (g.min_size >= 0 && extent[i] < g.min_size) extent[i] = g.min_size;
    }
    columns.divide(g, extent[0], g.y.shape[3]);
    rows.divide(g, extent[1], g.y.shape[2]);
    columns.start = g.rotated ? -extent[0] / 2 : origin[0];
    rows.start = g.rotated ? -extent[1] / 2 : origin[1];
    if (g.rotated) {
      const A angle = g.clockwise ? -read(5) : read(5);
      x = origin[0];
      y = origin[1];
      cosine = std::cos(angle);
      sine = std::sin(angle);
    }
    // The map lies within this reach of its pixel (0, 0), in any direction.
    const A reach = static_cast<A>(height + width + 2);
    const A u = y * sine - x * cosine, v = -x * sine - y * cosine;
    columns.low = u - reach;
    columns.high = u + reach;
    rows.low = v - reach;
    rows.high = v + reach;

    const A number = read(0);
    const bool exists =
        has_level && number >= 0 && number < g.levels[0].shape[0] && height > 0 && width > 0;
    image = exists ? static_cast<int64_t>(number) : 0;
    if (!exists) rows.samples = 0;
  }

  // Pools N channels of one bin. read(y, x) returns a pixel, as something with `item[N]`.
  template <int N, typename Read>
  GRAFT_HD void pool(Mode mode, int row, int column, A (&result)[N], Read&& read) const {
    const auto down = rows.range(row), across = columns.range(column);
    const bool averages = mode == Mode::kAverage;
    const bool empty = down.begin >= down.end || across.begin >= across.end;
    for (A& value : result) value = averages || empty ? 0 : -INFINITY;
    for (int i = down.begin; i < down.end; ++i) {
      const A v = rows.position(row, i);
      for (int j = across.begin; j < across.end; ++j) {
        const A u = columns.position(column, j);
        const A at_x = x + u * cosine + v * sine, at_y = y - u * sine + v * cosine;
        if (at_y >= -1 && at_y <= height && at_x >= -1 && at_x <= width) {
          add_sample(mode, {at_y, height}, {at_x, width}, result, read);
        } else if (!averages) {
          for (A& value : result) value = larger(value, 0);
        }
      }
    }
    if (!averages || empty) return;
    const A share = 1 / (static_cast<A>(rows.samples) * columns.samples);
    for (A& value : result) value *= share;
  }

 private:
  // A product that is rounded on its own, so that both devices count the same samples.
  static GRAFT_HD A unfused(A a, A b) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(A) == 4) return __fmul_rn(a, b);
#endif
    return a * b;
  }

  // NaN wins.
  static GRAFT_HD A larger(A a, A b) { return a > b || a != a ? a : b; }

  template <int N, typename Read>
  static GRAFT_HD void add_sample(Mode mode, const ClampedTaps<A>& row,
                                  const ClampedTaps<A>& column, A (&result)[N], Read& read) {
    decltype(read(0, 0)) pixels[4];
    A shares[4];
    for (int k = 0; k < 4; ++k) {
      pixels[k] = read(row.index[k / 2], column.index[k % 2]);
      shares[k] = row.share[k / 2] * column.share[k % 2];
    }
    for (int c = 0; c < N; ++c) {
      A sum = mode == Mode::kAverage ? result[c] : 0;
      for (int k = 0; k < 4; ++k) {
        const A term = shares[k] * static_cast<A>(pixels[k].item[c]);
        sum = mode != Mode::kMaxCorner ? sum + term : k ? larger(sum, term) : term;
      }
      result[c] = mode == Mode::kAverage ? sum : larger(result[c], sum);
    }
  }
};

}  // namespace trtgraft::roi_align
