#include "ops/resize/walk.h"

#include <algorithm>

#include "core/device.h"
#include "ops/resize/volume.h"

namespace trtgraft::resize {
namespace {

constexpr int64_t kMaxThreads = (int64_t{1} << 31) - 1;

// A taller strip shares its set-up among more rows. A shorter one keeps the rows that are being
// written close together in memory, and makes more threads.
struct Tuning {
  const char* name;
  Status (*launch)(const Call&, DType, const Walks&);
  int tallest_strip, threads_per_multiprocessor;
  bool prefetches;
};

// In the order of Holding.
constexpr Tuning kTunings[] = {
    {"walk_inner_pack", launch_walks<Holding::kInnerPack>, 8, 512, false},
    {"walk_row_pack", launch_walks<Holding::kRowPack>, 16, 256, true},
    {"walk_scattered", launch_walks<Holding::kScattered>, 16, 256, true},
    {"walk_doubled", launch_walks<Holding::kDoubled>, 8, 512, true},
    {"walk_quadrupled", launch_walks<Holding::kQuadrupled>, 16, 512, true},
};
constexpr int kHoldings = std::size(kTunings);

bool can_walk(const Volume& volume, Mode mode) {
  for (const Axis* axis : {&volume.depth.axis, &volume.row.axis, &volume.column.axis}) {
    if (axis->narrowing < 1) return false;
  }
  if (std::max(std::abs(volume.row.x_stride), std::abs(volume.row.y_stride)) > INT32_MAX)
    return false;
  return mode != Mode::kCubic || volume.depth.axis.identity;
}

bool is_enlarged_by(int factor, const Volume& volume, const Part& part) {
  const Axis& axis = volume.column.axis;
  const int loaded = 8 / factor;
  for (const auto* outer : {&volume.batch, &volume.plane, &volume.depth, &volume.row}) {
    if (outer->x_stride % loaded) return false;
  }
  return part.geometry.filter.mode == Mode::kLinear && size_of(part.x.type) == 2 &&
         axis.step == 1.0 / factor && axis.origin == axis.step / 2 - 0.5 &&
         axis.out == axis.in * factor && volume.inner.axis.in == 1 && volume.column.x_stride == 1 &&
         part.x.is_aligned(2 * loaded);
}

// One of several parts does without the fixed factors, which would each need a launch.
Holding holding_for(const Volume& volume, const Part& part, bool is_alone) {
  if (volume.has_inner_packs) return Holding::kInnerPack;
  const int length =
      held_elements(Holding::kRowPack, part.geometry.filter.mode, size_of(part.x.type));
  // A reduction is bound by its loads, and those of neighbouring threads should be neighbours.
  if (volume.column.axis.step > 1 || !volume.has_row_packs(part, length))
    return Holding::kScattered;
  if (is_alone && is_enlarged_by(2, volume, part)) return Holding::kDoubled;
  if (is_alone && is_enlarged_by(4, volume, part)) return Holding::kQuadrupled;
  return Holding::kRowPack;
}

Walk::Strides strides_of(const Volume& volume, int64_t Volume::Dimension::* stride) {
  return {volume.batch.*stride,
          volume.plane.*stride,
          volume.depth.*stride,
          static_cast<int>(volume.row.*stride),
          static_cast<int>(volume.column.*stride),
          static_cast<int>(volume.inner.*stride)};
}

// Returns false when the part has too many threads.
bool add_walk(const Volume& volume, const Part& part, Holding holding, int multiprocessors,
              Walks& walks) {
  const Filter& filter = part.geometry.filter;
  const int held = held_elements(holding, filter.mode, size_of(part.x.type));
  const int64_t inner = volume.inner.axis.out, width = volume.column.axis.out;
  const int64_t height = volume.row.axis.out;
  const bool by_pixel = holding == Holding::kInnerPack;
  const int64_t units = by_pixel ? divide_up(inner, held) : inner;
  const int64_t row_threads = by_pixel ? width * units : divide_up(width * inner, held);
  const int64_t strip_threads =
      volume.batch.axis.out * volume.plane.axis.out * volume.depth.axis.out * row_threads;

  const Tuning& tuning = kTunings[static_cast<int>(holding)];
  const int64_t wanted_threads = int64_t{multiprocessors} * tuning.threads_per_multiprocessor;
  int strip_height = tuning.tallest_strip;
  // Cubic rereads three rows for each strip, and a long gather is slow to set up.
  const bool gathers_long =
      holding == Holding::kRowPack && held > 4 && volume.row.axis.step <= 0.25;
  if (gathers_long || (by_pixel && filter.mode == Mode::kCubic)) strip_height *= 2;
  while (strip_height > 1 && strip_threads * height < wanted_threads * strip_height) {
    strip_height /= 2;
  }
  const int64_t strips = divide_up(height, strip_height);
  if (strip_threads * strips > kMaxThreads) return false;

  Walk& walk = walks.part[walks.count++];
  walk.x = part.x.data;
  walk.addend = part.addend.data;
  walk.y = part.y.data;
  walk.x_stride = strides_of(volume, &Volume::Dimension::x_stride);
  walk.y_stride = strides_of(volume, &Volume::Dimension::y_stride);
  walk.depth = volume.depth.axis.ruler;
  walk.row = volume.row.axis.ruler;
  walk.column = volume.column.axis.ruler;
  walk.planes = Divisor(volume.plane.axis.out);
  walk.depths = Divisor(volume.depth.axis.out);
  walk.strips = Divisor(strips);
  walk.row_threads = Divisor(row_threads);
  walk.column_units = Divisor(units);
  walk.inner_extent = static_cast<int>(inner);
  walk.row_elements = static_cast<int>(width * inner);
  walk.height = static_cast<int>(height);
  walk.strip_height = strip_height;
  walk.prefetches = tuning.prefetches && strip_height > 1 && volume.row.axis.step <= 1;
  walk.threads = static_cast<uint32_t>(strip_threads * strips);
  walk.first_block = walks.blocks;

  walks.blocks += divide_up(walk.threads, kWalkThreads);
  walks.mode = filter.mode;
  walks.blends_depth |= !volume.depth.axis.identity;
  walks.exclude_outside = filter.exclude_outside;
  walks.cubic_a = static_cast<float>(filter.cubic_a);
  return true;
}

}  // namespace

// Parts that are held alike share a launch.
Status run_walk(const Call& call, const Part* parts, int count, Launched& launched) {
  const DType type = parts[0].x.type;
  if (type == DType::kFloat64) return Status::declined();
  const int multiprocessors = divide_up(device_facts().multiprocessors, count);

  Walks walks[kHoldings] = {};
  for (int i = 0; i < count; ++i) {
    const std::optional<Volume> volume = volume_of(parts[i]);
    if (!volume || !can_walk(*volume, parts[i].geometry.filter.mode)) return Status::declined();
    const Holding holding = holding_for(*volume, parts[i], count == 1);
    const int kind = static_cast<int>(holding);
    if (!add_walk(*volume, parts[i], holding, multiprocessors, walks[kind])) {
      return Status::declined();
    }
    launched.kernel = kTunings[kind].name;
    launched.zeroed_padding = holding == Holding::kInnerPack && volume->y_padding > 0 &&
                              volume->y_padding < 16 / size_of(type);
  }

  for (int kind = 0; kind < kHoldings; ++kind) {
    if (walks[kind].count) GRAFT_TRY(kTunings[kind].launch(call, type, walks[kind]));
  }
  return {};
}

}  // namespace trtgraft::resize
