#include "ops/resize_taps/geometry.h"

namespace trtgraft::resize_taps {
namespace {

class ResizeTaps final : public Operator {
 public:
  explicit ResizeTaps(AttributeReader& attributes)
      : align_corners_(attributes.flag("align_corners")), activation_(attributes) {}

  Signature signature() const override {
    Signature signature{{{"base"}, {"taps0"}}, {{"y"}}};
    for (const char* name : {"taps1", "taps2", "taps3", "taps4", "taps5", "taps6"}) {
      signature.inputs.push_back({name, Element::kData, Layout::kShared, Presence::kRepeated});
    }
    return signature;
  }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    const Shape& base = out[0] = in[0];
    GRAFT_REQUIRE(base.rank == 4, "'base' must be NCHW, not %s", base.text().chars);
    const bool empty = base[2].value() <= 0 || base[3].value() <= 0;
    for (int i = 0; i < kMaxLevels && in[1 + i].present(); ++i) {
      const Shape& taps = in[1 + i];
      GRAFT_REQUIRE(taps.rank == 4 && may_equal(taps[0], base[0]) &&
                        may_equal(taps[1], base[1] * (kSide * kSide)),
                    "'taps%d' must have the batch size of 'base', %s, and 9 times its channels, "
                    "not the shape %s",
                    i, base.text().chars, taps.text().chars);
      GRAFT_REQUIRE(empty || (may_be_at_least(taps[2], 1) && may_be_at_least(taps[3], 1)),
                    "the empty 'taps%d' %s cannot be resized", i, taps.text().chars);
    }
    return {};
  }

  Status run_generic(const Call& call) const override {
    return launch_generic(call, geometry(call));
  }

  Status run_tuned(const Call& call, Launched& launched) const override {
    return launch_tuned(call, geometry(call), launched);
  }

 private:
  Geometry geometry(const Call& call) const {
    Geometry g;
    g.base = call.in[0];
    g.y = call.out[0];
    for (; g.level_count < kMaxLevels && call.in[1 + g.level_count].present(); ++g.level_count) {
      g.levels[g.level_count] = call.in[1 + g.level_count];
    }
    g.align_corners = align_corners_;
    g.activation = activation_;
    return g;
  }

  bool align_corners_;
  Activation activation_;
};

GRAFT_REGISTER(ResizeTaps);

}  // namespace
}  // namespace trtgraft::resize_taps
