#pragma once

#include "core/operator.h"

namespace trtgraft::pad {

enum class Mode { kConstant, kReflect, kEdge, kWrap };

// The output indices that hold one input index, in rising order.
template <typename I>
struct Copies {
  I at, end, step, next_step;

  GRAFT_HD bool done() const { return at >= end; }
  GRAFT_HD void advance() {
    const I taken = step;
    at += taken;
    step = next_step;
    next_step = taken;
  }
};

// Negative pads crop first. The `kept` elements from input index `first` then start at output index
// `lead`, and the border is made of them alone.
template <typename I>
struct Axis {
  I in = 1, out = 1, first = 0, kept = 1, lead = 0;

  GRAFT_HD bool is_identity() const { return in == out && kept == in; }

  // The input index, or -1 for the constant.
  GRAFT_HD I source(Mode mode, I index) const {
    I at = index - lead;
    if (at >= 0 && at < kept) return first + at;
    if (mode == Mode::kConstant) return -1;
    if (mode == Mode::kEdge || kept == 1) return at < 0 ? first : first + kept - 1;
    const I period = mode == Mode::kWrap ? kept : 2 * (kept - 1);
    if (at < -period || at >= 2 * period) at %= period;
    at += at < 0 ? period : at >= period ? -period : 0;
    return first + (at < kept ? at : period - at);
  }

  GRAFT_HD Copies<I> copies(Mode mode, I index) const {
    const I at = index - first, own = lead + at;
    if (at < 0 || at >= kept) return {0, 0, 1, 1};
    if (mode == Mode::kConstant) return {own, own + 1, 1, 1};
    if (mode == Mode::kEdge || kept == 1) {
      return {at == 0 ? 0 : own, at == kept - 1 ? out : own + 1, 1, 1};
    }
    const I period = mode == Mode::kWrap ? kept : 2 * (kept - 1);
    const bool mirrored = mode == Mode::kReflect && at != 0 && at != kept - 1;
    Copies<I> result{own, out, mirrored ? period - 2 * at : period, mirrored ? 2 * at : period};
    while (result.at >= result.next_step) {
      result = {result.at - result.next_step, out, result.next_step, result.step};
    }
    return result;
  }
};

struct Geometry {
  Mode mode = Mode::kConstant;
  int rank = 0;
  Axis<int64_t> axis[kMaxRank];
};

// One element of any type: in `bytes`, unless the call gives it in the memory of its device.
struct Constant {
  alignas(16) unsigned char bytes[16] = {};
  const unsigned char* given = nullptr;

  GRAFT_HD const unsigned char* get() const { return given ? given : bytes; }
};

// Returns false when the type cannot hold the value.
bool encode(double value, DType type, Constant& constant);

Status run_generic(const Call& call, const Geometry& geometry, const Constant& constant);
Status run_generic_grad(const Call& call, const Geometry& geometry);
Status run_tuned(const Call& call, const Geometry& geometry, const Constant& constant,
                 Launched& launched);
Status run_tuned_grad(const Call& call, const Geometry& geometry, Launched& launched);

}  // namespace trtgraft::pad
