// A mask is where the prototypes, weighted by a detection's coefficients and enlarged, exceed 0.
// After the output is zeroed, one pass sums the cells under each box, and one writes its words.

#include "core/fill.h"
#include "core/for_each.cuh"
#include "ops/answers/launch.h"
#include "ops/answers/placement.cuh"

namespace trtgraft::answers {
namespace {

// The host does not know how many places are filled, so each team of threads takes every
// kTeams-th place, and passes over the empty ones.
constexpr int kTeams = 16, kTeamThreads = 8192;

// On one axis: the frame's pixels inside a box, and the cells that they read.
struct Stretch {
  Cells cells;
  int begin, end, first_cell, last_cell;

  GRAFT_HD Stretch(const Cells& cells, float from, float to, int pixels) : cells(cells) {
    begin = static_cast<int>(within(ceilf(from), 0, static_cast<float>(pixels)));
    end = static_cast<int>(within(ceilf(to), 0, static_cast<float>(pixels)));
    first_cell = cells.taps(begin).low;
    last_cell = cells.taps(end - 1).high;
  }

  GRAFT_HD bool empty() const { return end <= begin || last_cell < first_cell; }
};

struct Detection {
  int64_t image, place, index;
  Stretch y, x;
  // [h, w], of which only the cells under the box are written.
  float* sums;
};

struct Masks {
  Tensor prototypes, coefficients, boxes, indices, placement, words;
  int width, team_threads;
  float* sums;

  // Calls visit(detection, lane) for each filled place of the item's team.
  template <typename Visit>
  GRAFT_HD void for_detections(int64_t item, const Visit& visit) const {
    const int lane = static_cast<int>(item % team_threads);
    const int64_t team = item / team_threads, image = team / kTeams;
    const int64_t h = prototypes.shape[2], w = prototypes.shape[3];
    for (int64_t place = team % kTeams; place < indices.shape[1]; place += kTeams) {
      const int64_t index =
          indices.as<const int32_t>()[image * indices.stride[0] + place * indices.stride[1]];
      if (index < 0 || index >= coefficients.shape[2]) continue;
      const float* box =
          boxes.as<const float>() + image * boxes.stride[0] + place * boxes.stride[1];
      const int64_t step = boxes.stride[2];
      const Stretch y({placement, kY, h}, box[step], box[3 * step],
                      static_cast<int>(words.shape[2]));
      const Stretch x({placement, kX, w}, box[0], box[2 * step], width);
      if (y.empty() || x.empty()) continue;
      visit(Detection{image, place, index, y, x, sums + (image * indices.shape[1] + place) * h * w},
            lane);
    }
  }
};

template <typename T>
struct SumCells {
  Masks m;

  GRAFT_HD void operator()(int64_t item) const {
    m.for_detections(item, [&](const Detection& d, int lane) {
      const int64_t* stride = m.coefficients.stride;
      const T* weights = m.coefficients.as<const T>() + d.image * stride[0] + d.index * stride[2];
      const int columns = d.x.last_cell - d.x.first_cell + 1;
      const int count = (d.y.last_cell - d.y.first_cell + 1) * columns;
      for (int i = lane; i < count; i += m.team_threads) {
        const int y = d.y.first_cell + i / columns, x = d.x.first_cell + i % columns;
        const T* cell = m.prototypes.as<const T>() + m.prototypes.offset(d.image, 0, y, x);
        float sum = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 16
#endif
        for (int64_t c = 0; c < m.prototypes.shape[1]; ++c) {
          sum += static_cast<float>(weights[c * stride[1]]) *
                 static_cast<float>(cell[c * m.prototypes.stride[1]]);
        }
        d.sums[y * m.prototypes.shape[3] + x] = sum;
      }
    });
  }
};

struct WriteWords {
  Masks m;

  GRAFT_HD void operator()(int64_t item) const {
    m.for_detections(item, [&](const Detection& d, int lane) {
      const int first = d.x.begin / 32, columns = (d.x.end - 1) / 32 - first + 1;
      const int rows = d.y.end - d.y.begin;
      // Neighbouring lanes take one column of words, so they move to the next cell together.
      for (int i = lane; i < rows * columns; i += m.team_threads) {
        const int y = d.y.begin + i % rows, column = first + i / rows;
        m.words.as<uint32_t>()[m.words.offset(d.image, d.place, y, column)] = word(d, y, column);
      }
    });
  }

  GRAFT_HD uint32_t word(const Detection& d, int y, int column) const {
    const Taps down = d.y.cells.taps(y);
    const float* above = d.sums + down.low * m.prototypes.shape[3];
    const float* below = d.sums + down.high * m.prototypes.shape[3];
    const int begin = 32 * column > d.x.begin ? 32 * column : d.x.begin;
    const int end = 32 * column + 32 < d.x.end ? 32 * column + 32 : d.x.end;
    uint32_t bits = 0;
    int cell = -1;
    float left = 0, right = 0;
    for (int x = begin; x < end; ++x) {
      const Taps across = d.x.cells.taps(x);
      if (across.low != cell) {
        cell = across.low;
        left = down.blend(above[across.low], below[across.low]);
        right = down.blend(above[across.high], below[across.high]);
      }
      bits |= uint32_t{across.blend(left, right) > 0} << (x & 31);
    }
    return bits;
  }
};

}  // namespace

Status launch_masks(const Call& call, int width) {
  const auto& in = call.in;
  const int team_threads = call.device == Device::kCuda ? kTeamThreads : 1;
  const Masks masks{in[0], in[1],        in[2],
                    in[3], in[4],        call.out[0],
                    width, team_threads, static_cast<float*>(call.workspace)};
  const int64_t items = masks.words.shape[0] * kTeams * team_threads;
  const int64_t cost = masks.words.shape[2] * width;
  GRAFT_TRY(fill_zero(call, masks.words));
  GRAFT_TRY(with_element(masks.prototypes.type, [&](auto element) {
    return for_each(call, items, cost, SumCells<decltype(element)>{masks});
  }));
  return for_each(call, items, cost, WriteWords{masks});
}

}  // namespace trtgraft::answers
