#include "ops/group_norm/geometry.h"

namespace trtgraft::group_norm {
namespace {

class GroupNorm final : public Operator {
 public:
  explicit GroupNorm(AttributeReader& attributes) {
    settings_.groups = attributes.integer("groups", 1, 1);
    settings_.per_pixel = attributes.flag("per_pixel");
    attributes.require(!settings_.per_pixel || settings_.groups == 1, "per_pixel takes one group");
    settings_.epsilon = attributes.real("epsilon", 1e-5);
    settings_.inner = attributes.choice<Inner>("inner_activation", {"none", "relu", "silu"});
    settings_.activation = Activation(attributes);
  }

  Signature signature() const override {
    return {{{"x"},
             {"scale", Element::kFloat32, Layout::kLinear},
             {"bias", Element::kFloat32, Layout::kLinear},
             {"addend", Element::kData, Layout::kShared, Presence::kOptional}},
            {{"y"}}};
  }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    const Shape& x = out[0] = in[0];
    GRAFT_REQUIRE(x.rank >= 2, "'x' must have a batch and channels, not the shape %s",
                  x.text().chars);
    GRAFT_REQUIRE(!x[1].known() || x[1].value() % settings_.groups == 0,
                  "the channels of 'x', %s, do not divide into %d groups", x.text().chars,
                  settings_.groups);
    for (int port : {1, 2}) {
      GRAFT_REQUIRE(may_equal(in[port], Shape{x[1]}),
                    "'%s' must have one value for each channel of 'x', %s, not the shape %s",
                    port == 1 ? "scale" : "bias", x.text().chars, in[port].text().chars);
    }
    GRAFT_REQUIRE(!in[3].present() || may_equal(in[3], x),
                  "'addend' must have the shape of 'x', %s, not %s", x.text().chars,
                  in[3].text().chars);
    return {};
  }

  size_t workspace_size(const Call& call) const override {
    if (call.device != Device::kCuda || call.in[0].rank < 2 || call.in[0].size() == 0) return 0;
    const Geometry g = geometry(call);
    return g.is_rows() ? 0 : tuned_workspace_size(g);
  }

  Status run_generic(const Call& call) const override {
    return launch_generic(call, geometry(call));
  }

  Status run_tuned(const Call& call, Launched& launched) const override {
    const Geometry g = geometry(call);
    return g.is_rows() ? launch_rows(call, g, launched) : launch_tuned(call, g, launched);
  }

 private:
  Geometry geometry(const Call& call) const {
    Geometry g = settings_;
    g.x = call.in[0];
    g.scale = call.in[1];
    g.bias = call.in[2];
    g.addend = call.in[3];
    g.y = call.out[0];
    g.pixels = g.x.size() / g.x.shape[0] / g.x.shape[1];
    return g;
  }

  Geometry settings_;
};

GRAFT_REGISTER(GroupNorm);

}  // namespace
}  // namespace trtgraft::group_norm
