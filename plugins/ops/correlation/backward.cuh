#pragma once

#include <algorithm>

#include "ops/correlation/generic.cuh"
#include "ops/correlation/tile.cuh"

// The backward kernel, around a core that does the arithmetic. Either input's gradient at a pixel
// is a weighted sum of the other input's neighbouring pixels, and the weights are elements of the
// arriving gradient. A warp has 32 pixels of one row. The block steps through the vertical
// displacements, and so the other input's rows pass through a ring in shared memory.
namespace trtgraft::correlation {

struct BackwardPlan {
  Grid grid;
  // Indexed by the input whose gradient is computed.
  Image others[2], results[2];
  Image weights;
  int radius, span, origin;
  float scale;
  bool bfloat, planar_weights;
  Geometry geometry;
};

// Gathers a warp's weights for one vertical displacement, with zeros where there is no such cost.
template <typename Core>
struct WeightReader {
  using T = typename Core::Element;
  static constexpr int kTaps = 2 * Core::kRadius + 1;
  // From an interleaved gradient, a warp reads all the taps of this many pixels at once.
  static constexpr int kPixels = kWarp / kTaps;
  static constexpr int kReads = divide_up(kWarp, kPixels);
  static_assert(kReads >= kTaps);

  const BackwardPlan& plan;
  Place row;
  bool of_b;

  // Calls visit(number of the read, offset in shared memory, address, whether it exists).
  template <typename Visit>
  __device__ __forceinline__ void walk(int shift, Visit&& visit) const {
    const Image& image = plan.weights;
    const int lane = pinned_thread_index() % kWarp;
    // `b` finds its weight at the neighbour, under the opposite displacement.
    const int sign = of_b ? -1 : 1, travel = of_b ? plan.geometry.stride2 : 0;
    const int down = shift - plan.radius, y = row.y - plan.origin + down * travel;
    const int centre = (plan.radius + sign * down) * plan.span + plan.radius;
    const int radius = shift < plan.span && image.has_row(y) ? plan.radius : -1;
    const int left = row.x - plan.origin, step = plan.grid.column_step();
    if (plan.planar_weights) {
      int x = left + lane * step - Core::kRadius * travel;
      const T* address = image.at<T>(row.n, centre - sign * Core::kRadius, y, x);
      const int64_t jump =
          int64_t{sign} * image.channel_stride + int64_t{travel} * image.column_stride;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap, x += travel, address += jump) {
        visit(tap, Core::weight_offset(tap, lane), address,
              abs(tap - Core::kRadius) <= radius && image.has_column(x));
      }
      return;
    }
    const int tap = lane % kTaps, across = tap - Core::kRadius;
    const T* line = image.at<T>(row.n, centre + sign * across, y, 0);
#pragma unroll
    for (int read = 0; read < kReads; ++read) {
      const int pixel = lane / kTaps + read * kPixels;
      if (lane >= kPixels * kTaps || pixel >= kWarp) continue;
      // Rotated, so that neighbouring lanes read from one pixel of the gradient.
      const int column = (pixel - (of_b ? tap * Core::kDilation : 0)) & (kWarp - 1);
      const int x = left + column * step + across * travel;
      visit(read, Core::weight_offset(tap, column), line + int64_t{x} * image.column_stride,
            abs(across) <= radius && image.has_column(x));
    }
  }
};

// The cores also multiply by weights of zero that stand for no displacement, which turns an
// infinity into a NaN in sums that it has no part in. So every NaN is computed again, exactly.
template <typename Core>
__device__ __forceinline__ void recompute_nans(const BackwardPlan& plan, bool of_b, Place place,
                                               int first_channel) {
  const Tensor& result = of_b ? plan.geometry.grad_b : plan.geometry.grad_a;
  Index at{place.n, first_channel, place.y + warp_index() * plan.grid.row_step(),
           place.x + lane_index() * plan.grid.column_step()};
  if (!is_inside(result, at.y, at.x)) return;
  for (; at.c < first_channel + Core::kChannels && at.c < result.shape[1]; ++at.c) {
    const int64_t offset = result.offset(at.n, at.c, at.y, at.x);
    if (isnan(load<float>(result, offset))) {
      store(result, offset, gather_gradient<float>(plan.geometry, of_b, at));
    }
  }
}

template <typename Core>
struct Ring {
  static constexpr int kFirstRows = Core::kRows + Core::kShifts - 1;
  static constexpr int kSlots = kFirstRows + Core::kShifts;
  static constexpr int kStartOfWeights = kSlots * Core::Rows::kRowPitch;
  static constexpr int kSize = kStartOfWeights + Core::kRows * Core::kWeightsPerWarp;
};

template <typename Core>
__global__ void __launch_bounds__(Core::kThreads, Core::kResidentBlocks)
    backward_kernel(const __grid_constant__ BackwardPlan plan) {
  using T = typename Core::Element;
  using Rows = typename Core::Rows;
  using R = Ring<Core>;
  int part;
  const Place place = plan.grid.place(blockIdx.x, Core::kRows, kWarp, part);
  const bool of_b = part % 2;
  const int first_channel = part / 2 * Core::kChannels, row_step = plan.grid.row_step();
  const auto rows_from = [&](int row) {
    const Place first{place.n, place.y + (row - plan.radius) * row_step,
                      place.x - Core::kReach * plan.grid.column_step()};
    return Region{plan.others[of_b], plan.grid, first, first_channel, row};
  };
  T* ring = shared_memory<T>();
  T* weights = ring + R::kStartOfWeights + warp_index() * Core::kWeightsPerWarp;
  const WeightReader<Core> reader{
      plan, {place.n, place.y + warp_index() * row_step, place.x}, of_b};

  Core core;
  load_tile<Rows, R::kFirstRows, Core::kThreads, R::kSlots>(ring, rows_from(0));
  core.request_weights(reader, weights, 0);
  for (int shift = 0; shift < plan.span; shift += Core::kShifts) {
    commit_copies();
    core.receive_weights(reader, weights);
    await_copies<0>();
    __syncthreads();
    if (shift + Core::kShifts < plan.span) {
      load_tile<Rows, Core::kShifts, Core::kThreads, R::kSlots>(ring,
                                                                rows_from(R::kFirstRows + shift));
      core.request_weights(reader, weights, shift + Core::kShifts);
    }
#pragma unroll
    for (int i = 0; i < Core::kShifts; ++i) {
      if (shift + i >= plan.span) break;
      const int slot = (warp_index() + shift + i) % unsigned{R::kSlots};
      core.accumulate(ring + slot * Rows::kRowPitch, weights, shift + i, plan);
    }
  }

  using Results = typename Core::Results;
  __syncthreads();
  const bool has_nan = core.stage(ring + warp_index() * Results::kRowPitch,
                                  plan.others[of_b].channels - first_channel, plan);
  const bool any_nan = __syncthreads_or(has_nan);
  store_tile<Results, Core::kRows, Core::kThreads>(
      ring, {plan.results[of_b], plan.grid, place, first_channel});
  if (any_nan) {
    __syncthreads();
    recompute_nans<Core>(plan, of_b, place, first_channel);
  }
}

template <typename Core>
Status launch_backward(const Call& call, const Geometry& g, const char* name, Launched& launched) {
  constexpr bool kPlanar = Core::Rows::kPlanar;
  const int64_t channels = std::max(g.grad_a.pixel_stride(), g.grad_b.pixel_stride());
  BackwardPlan plan;
  plan.grid = Grid(g.a, Core::kRows, kWarp, g.stride2, g.stride2 / Core::kDilation,
                   2 * static_cast<int>(divide_up(channels, Core::kChannels)));
  plan.others[0] = image_to_read(g.b, kPlanar, plan.grid, Core::kReach);
  plan.others[1] = image_to_read(g.a, kPlanar, plan.grid, Core::kReach);
  plan.results[0] = image_to_write(g.grad_a, kPlanar, plan.grid);
  plan.results[1] = image_to_write(g.grad_b, kPlanar, plan.grid);
  plan.planar_weights = is_planar(g.costs);
  plan.weights = image_to_read(g.costs, plan.planar_weights, plan.grid, 0);
  plan.radius = g.radius();
  plan.span = g.span();
  plan.origin = g.origin();
  plan.scale = 1 / g.divisor<float>();
  plan.bfloat = g.a.type == DType::kBFloat16;
  plan.geometry = g;
  launched.kernel = name;
  return launch_tiles(backward_kernel<Core>, plan, Core::kThreads,
                      Ring<Core>::kSize * sizeof(typename Core::Element), call);
}

}  // namespace trtgraft::correlation
