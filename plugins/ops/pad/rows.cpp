#include "ops/pad/rows.h"

#include <algorithm>

namespace trtgraft::pad {
namespace {

// With room for a block's overhang, and for twice the period of a reflection.
constexpr int64_t kMaxUnits = (int64_t{1} << 31) - (1 << 20);
constexpr int64_t kMaxPaddedExtent = int64_t{1} << 28;

struct Dimension {
  Axis<int64_t> axis;
  int64_t targets = 1, sources = 1, target_stride = 0, source_stride = 0;
};

Axis<int64_t> identity(int64_t extent) { return {extent, extent, 0, extent, 0}; }

struct Dimensions {
  Dimension item[kMaxRank];
  int count = 0;
};

// An axis of extent 1 has the stride of the axis outside it.
bool is_inside(const Dimension& a, const Dimension& b) {
  if (a.target_stride != b.target_stride) return a.target_stride < b.target_stride;
  return a.source_stride != b.source_stride ? a.source_stride < b.source_stride
                                            : a.sources <= b.sources;
}

// Innermost first. Nothing when the two tensors' channel padding differs.
std::optional<Dimensions> in_target_order(const Geometry& geometry, const Tensor& source,
                                          const Tensor& target, bool gradient) {
  Dimensions list;
  for (int number = 0; number < geometry.rank; ++number) {
    Dimension next{geometry.axis[number], target.shape[number], source.shape[number],
                   target.stride[number], source.stride[number]};
    if (number == 1 && target.channel_padding) {
      next.targets = target.pixel_stride();
      next.target_stride = 1;
      if (next.axis.is_identity()) {
        if (source.channel_padding != target.channel_padding) return {};
        next = {identity(next.targets), next.targets, next.targets, 1, 1};
      } else if (!gradient) {
        next.axis.out = next.targets;
      }
    }
    if (next.targets == 1 && next.axis.is_identity()) continue;
    int place = list.count++;
    for (; place > 0 && is_inside(next, list.item[place - 1]); --place) {
      list.item[place] = list.item[place - 1];
    }
    list.item[place] = next;
  }
  return list;
}

// Nothing when the target is not dense, or the source runs backwards.
std::optional<Dimensions> merged(const Dimensions& given) {
  Dimensions list;
  int64_t dense_stride = 1;
  for (int i = 0; i < given.count; ++i) {
    const Dimension& next = given.item[i];
    if ((next.targets > 1 && next.target_stride != dense_stride) || next.source_stride < 0) {
      return {};
    }
    if (!next.axis.is_identity() && std::max(next.targets, next.sources) > kMaxPaddedExtent) {
      return {};
    }
    dense_stride *= next.targets;
    Dimension& inner = list.item[std::max(list.count - 1, 0)];
    if (list.count && next.axis.is_identity() && inner.axis.is_identity() &&
        next.source_stride == inner.source_stride * inner.sources) {
      inner.sources = inner.targets *= next.targets;
      inner.axis = identity(inner.targets);
    } else {
      list.item[list.count++] = next;
    }
  }
  return list;
}

// Whether the border holds at most one copy of what is kept, or only constants and edges.
bool has_straight_border(const Axis<int64_t>& axis, Mode mode) {
  if (mode == Mode::kConstant || mode == Mode::kEdge || axis.kept == 1) return true;
  return std::max(axis.lead, axis.out - axis.lead - axis.kept) <=
         axis.kept - (mode == Mode::kReflect);
}

void describe_forward(Mode mode, Rows::Dimension& dimension) {
  const Axis<int>& axis = dimension.axis;
  const int begin = dimension.plain_begin = axis.lead;
  const int end = dimension.plain_end = axis.lead + axis.kept;
  dimension.shift = axis.first - axis.lead;
  if (mode == Mode::kConstant || axis.is_identity()) return;
  dimension.slope = mode == Mode::kEdge || axis.kept == 1 ? 0 : mode == Mode::kWrap ? 1 : -1;
  dimension.before = axis.source(mode, begin - 1) - dimension.slope * (begin - 1);
  dimension.after = axis.source(mode, end) - dimension.slope * end;
}

void describe_gradient(Mode mode, Rows::Dimension& dimension) {
  const Axis<int>& axis = dimension.axis;
  const int trail = axis.out - axis.lead - axis.kept;
  // How many elements at one end have a copy in the border.
  const auto depth = [&](int own, int opposite) {
    if (mode == Mode::kWrap) return opposite;
    return own == 0 ? 0 : mode == Mode::kEdge ? 1 : own + 1;
  };
  dimension.plain_begin = axis.first + std::min(depth(axis.lead, trail), axis.kept);
  dimension.plain_end = axis.first + std::max(axis.kept - depth(trail, axis.lead), 0);
  dimension.shift = axis.lead - axis.first;
}

Rows::Dimension narrowed(const Dimension& wide, Mode mode, bool gradient, int unit_elements) {
  Rows::Dimension dimension;
  dimension.axis = {static_cast<int>(wide.axis.in), static_cast<int>(wide.axis.out),
                    static_cast<int>(wide.axis.first), static_cast<int>(wide.axis.kept),
                    static_cast<int>(wide.axis.lead)};
  dimension.targets = Divisor(wide.targets);
  if (wide.sources > 1)
    dimension.source_stride = static_cast<int>(wide.source_stride / unit_elements);
  gradient ? describe_gradient(mode, dimension) : describe_forward(mode, dimension);
  return dimension;
}

}  // namespace

std::optional<Rows> rows_of(const Geometry& geometry, const Tensor& source, const Tensor& target,
                            bool gradient) {
  if (source.size() == 0) return {};
  std::optional<Dimensions> list = in_target_order(geometry, source, target, gradient);
  if (list) list = merged(*list);
  if (!list) return {};

  const Dimension* next = list->item;
  const Dimension* const end = next + list->count;
  const bool has_inner = next != end && next->axis.is_identity() && next->source_stride == 1;
  const int64_t inner = has_inner ? next++->targets : 1;
  if (end - next > kOuterAxes + 1) return {};
  if (next != end && next->sources > 1 && next->source_stride != inner) return {};

  const int element_bytes = size_of(target.type);
  int64_t target_elements = inner, source_elements = inner;
  uint64_t offsets = reinterpret_cast<uintptr_t>(source.data) |
                     reinterpret_cast<uintptr_t>(target.data) | inner * element_bytes | 16;
  for (const Dimension* outer = next; outer != end; ++outer) {
    if (!gradient && !has_straight_border(outer->axis, geometry.mode)) return {};
    target_elements *= outer->targets;
    source_elements += (outer->sources - 1) * outer->source_stride;
    if (outer->sources > 1) offsets |= outer->source_stride * element_bytes;
  }
  const int widest = static_cast<int>(offsets & -offsets);
  // A gradient has kernels for single elements and for whole packs only.
  const int unit_bytes = gradient && widest < 16 ? element_bytes : widest;
  const int unit_elements = unit_bytes / element_bytes;
  if (unit_elements == 0) return {};
  if (std::max(target_elements, source_elements) / unit_elements > kMaxUnits) return {};

  const auto take = [&] {
    return narrowed(next != end ? *next++ : Dimension(), geometry.mode, gradient, unit_elements);
  };
  Rows rows;
  rows.mode = geometry.mode;
  rows.unit_bytes = unit_bytes;
  rows.column = take();
  for (Rows::Dimension& outer : rows.outer) outer = take();
  rows.inner = Divisor(inner / unit_elements);
  rows.row_units = Divisor(inner / unit_elements * rows.column.targets.value());
  rows.target_units = static_cast<int>(target_elements / unit_elements);
  rows.source_units = static_cast<int>(source_elements / unit_elements);
  return rows;
}

}  // namespace trtgraft::pad
