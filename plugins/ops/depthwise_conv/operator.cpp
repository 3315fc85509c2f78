#include "ops/depthwise_conv/geometry.h"

namespace trtgraft::depthwise_conv {
namespace {

constexpr int kMostPad = 255;

class DepthwiseConv final : public Operator {
 public:
  explicit DepthwiseConv(AttributeReader& attributes)
      : pads_(attributes.integers("pads", {0, 0, 0, 0}, 0, kMostPad)),
        averages_(attributes.flag("mean")) {
    settings_.stride = attributes.integer("stride", 1, 1, 2);
    settings_.pad_top = pads_[0];
    settings_.pad_left = pads_[1];
    settings_.gate = attributes.flag("gate");
    settings_.epsilon = attributes.real("epsilon", 1e-5);
    settings_.inner = attributes.choice<Inner>(
        "inner_activation", {"none", "relu", "relu6", "silu", "hard_swish", "gelu", "gelu_tanh"});
    attributes.require(!has_optional_input(attributes, "norm") || !(settings_.gate || averages_),
                       "a norm goes with neither a gate nor a mean");
  }

  Signature signature() const override {
    Signature signature{{{"x", Element::kData, Layout::kChannelsLast},
                         {"weight", Element::kFloat32, Layout::kLinear},
                         {"bias", Element::kFloat32, Layout::kLinear},
                         {"norm", Element::kFloat32, Layout::kLinear, Presence::kOptional}},
                        {{"y", Element::kData, Layout::kChannelsLast}}};
    if (averages_) signature.outputs.push_back({"mean", Element::kData, Layout::kChannelsLast});
    return signature;
  }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    const Shape &x = in[0], &weight = in[1];
    GRAFT_REQUIRE(x.rank == 4, "'x' must be [N, C, H, W], not %s", x.text().chars);
    GRAFT_REQUIRE(weight.rank == 3 && may_equal(weight, Shape{weight[1], weight[0], x[1]}) &&
                      may_be_at_least(weight[0], 1),
                  "'weight' must be [K, K, C] for 'x', %s, not %s", x.text().chars,
                  weight.text().chars);
    GRAFT_REQUIRE(may_equal(in[2], Shape{x[1]}), "'bias' must be [C] for 'x', %s, not %s",
                  x.text().chars, in[2].text().chars);
    GRAFT_REQUIRE(!in[3].present() || may_equal(in[3], Shape{2, x[1]}),
                  "'norm' must be [2, C] for 'x', %s, not %s", x.text().chars, in[3].text().chars);
    GRAFT_REQUIRE(!settings_.gate || !x[1].known() || x[1].value() % 2 == 0,
                  "a gate cannot halve the channels of 'x', %s", x.text().chars);
    Shape& y = out[0] = x;
    if (settings_.gate) y[1] = floor_divide(x[1], 2);
    for (int axis : {2, 3}) {
      const Extent room = x[axis] + (pads_[axis - 2] + pads_[axis]) - weight[0];
      GRAFT_REQUIRE(may_be_at_least(room, 0), "'x', %s, is too small for 'weight', %s",
                    x.text().chars, weight.text().chars);
      y[axis] = floor_divide(room, settings_.stride) + 1;
    }
    if (averages_) out[1] = {y[0], y[1], 1, 1};
    return {};
  }

  size_t workspace_size(const Call& call) const override {
    const Tensor &x = call.in[0], &y = call.out[0];
    if (call.device != Device::kCuda || x.rank != 4 || y.rank != 4 || y.size() == 0) return 0;
    return tuned_workspace_size(geometry(call));
  }

  Status run_generic(const Call& call) const override {
    return launch_generic(call, geometry(call));
  }

  Status run_tuned(const Call& call, Launched& launched) const override {
    return launch_tuned(call, geometry(call), launched);
  }

 private:
  Geometry geometry(const Call& call) const {
    Geometry g = settings_;
    g.x = call.in[0];
    g.weight = call.in[1];
    g.bias = call.in[2];
    g.norm = call.in[3];
    g.y = call.out[0];
    if (averages_) g.mean = call.out[1];
    return g;
  }

  std::vector<int> pads_;
  bool averages_;
  Geometry settings_;
};

GRAFT_REGISTER(DepthwiseConv);

}  // namespace
}  // namespace trtgraft::depthwise_conv
