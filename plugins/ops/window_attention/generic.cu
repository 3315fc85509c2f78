#include <cmath>

#include "core/element.cuh"
#include "core/for_each.cuh"
#include "ops/window_attention/geometry.h"

namespace trtgraft::window_attention {
namespace {

// Output channels that one call computes.
constexpr int kChunk = 32;

// The query, key and value of one position of the padded map.
struct Token {
  const Tensor& tensor;
  int64_t start;

  template <typename A>
  GRAFT_HD A at(int64_t channel) const {
    return load<A>(tensor, start + channel * tensor.stride[tensor.rank - 1]);
  }
};

GRAFT_HD Token token_at(const Geometry& g, int64_t n, int64_t y, int64_t x) {
  const bool inside = y >= 0 && x >= 0 && y < g.qkv.shape[1] && x < g.qkv.shape[2];
  return inside ? Token{g.qkv, g.qkv.offset(n, y, x, 0)} : Token{g.fill, 0};
}

// The maximum over the pool that starts at a token.
struct Query {
  const Geometry& g;
  int64_t start;

  template <typename A>
  GRAFT_HD A at(int64_t channel) const {
    const int64_t first = start + channel * g.qkv.stride[3];
    A most = load<A>(g.qkv, first);
    for (int i = 1; i < g.pool[0] * g.pool[1]; ++i) {
      const int64_t step = i / g.pool[1] * g.qkv.stride[1] + i % g.pool[1] * g.qkv.stride[2];
      const A other = load<A>(g.qkv, first + step);
      if (other > most) most = other;
    }
    return most;
  }
};

// Where a coordinate lies among the windows, along one axis.
struct Place {
  Axis<int64_t> along;
  int64_t dilation, first;
  int slot;
  bool is_last;

  GRAFT_HD Place(const Geometry& g, int axis, int64_t coordinate)
      : along(g.along<int64_t>(axis)), dilation(g.dilation(axis)) {
    const int64_t place = along.rolled(coordinate);
    slot = static_cast<int>(place / dilation % g.window[axis]);
    first = place - slot * dilation;
    is_last = first == (g.windows(axis) - 1) * g.stride(axis);
  }
  // Of another slot of the same window, which may lie beyond its sides.
  GRAFT_HD int64_t coordinate(int other) const { return along.unrolled(first + other * dilation); }
};

template <typename A>
struct Attend {
  Geometry g;
  int64_t depth, chunks;

  template <typename Vector>
  GRAFT_HD A inverse_length(const Vector& vector, int64_t first) const {
    if (!g.cosine) return 1;
    A squares = 0;
    for (int64_t c = first; c < first + depth; ++c) {
      const A value = vector.template at<A>(c);
      squares += value * value;
    }
    const A length = std::sqrt(squares);
    return 1 / (length < g.epsilon ? g.epsilon : length);
  }

  GRAFT_HD A relative(int axis, int distance, int64_t channel) const {
    const int row = g.first_distance(axis) + g.window[axis] - 1 + distance;
    return load<A>(g.relative, row * g.relative.stride[0] + channel * g.relative.stride[1]);
  }

  GRAFT_HD void operator()(int64_t number) const {
    const auto split = [&number](int64_t extent) {
      const int64_t index = number % extent;
      number /= extent;
      return index;
    };
    const int64_t chunk = split(chunks), head = split(g.heads());
    const int64_t x = split(g.y.shape[2]), y = split(g.y.shape[1]), n = number;
    const int64_t first = head * depth + chunk * kChunk;
    const int64_t count = depth - chunk * kChunk < kChunk ? depth - chunk * kChunk : kChunk;

    const Place down(g, 0, y * g.pool[0]), across(g, 1, x * g.pool[1]);
    const int slot = down.slot / g.pool[0] * g.queries(1) + across.slot / g.pool[1];
    const int edge = 2 * down.is_last + across.is_last;
    const int region = g.region(edge, down.slot, across.slot);
    const Query query{g, g.qkv.offset(n, y * g.pool[0], x * g.pool[1], 0)};
    const A scale = g.head_scale(head) * inverse_length(query, head * depth);

    A sums[kChunk] = {}, total = 0, peak = -INFINITY;
    for (int other = 0; other < g.keys(0) * g.keys(1); ++other) {
      const int i = other / g.keys(1) - g.overlap[0], j = other % g.keys(1) - g.overlap[1];
      const Token key = token_at(g, n, down.coordinate(i), across.coordinate(j));
      A score = 0;
      for (int64_t c = head * depth; c < (head + 1) * depth; ++c) {
        score += query.at<A>(c) * key.at<A>(g.channels() + c);
      }
      score *= scale * inverse_length(key, g.channels() + head * depth);
      for (int64_t c = 0; g.relative.present() && c < depth; ++c) {
        const A both = relative(0, down.slot - i, c) + relative(1, across.slot - j, c);
        score += query.at<A>(head * depth + c) * both;
      }
      if (g.has_bias()) score += load<A>(g.bias, g.bias.offset(g.table(edge), head, slot, other));
      if (g.region(edge, i, j) != region) score += g.mask;
      if (score == -INFINITY) continue;
      const A decay = score > peak ? std::exp(peak - score) : 1;
      if (score > peak) peak = score;
      const A weight = std::exp(score - peak);
      total = total * decay + weight;
      for (int c = 0; c < count; ++c) {
        sums[c] = sums[c] * decay + weight * key.at<A>(2 * g.channels() + first + c);
      }
    }
    for (int c = 0; c < count; ++c) store(g.y, g.y.offset(n, y, x, first + c), sums[c] / total);
  }
};

}  // namespace

Status launch_generic(const Call& call, const Geometry& g) {
  const int64_t depth = g.channels() / g.heads(), chunks = divide_up(depth, kChunk);
  return with_accumulator(g.y.type, [&](auto zero) {
    const Attend<decltype(zero)> body{g, depth, chunks};
    return for_each(call, g.y.size() / depth * chunks, 3 * depth * g.keys(0) * g.keys(1), body);
  });
}

}  // namespace trtgraft::window_attention
