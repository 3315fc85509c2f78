#include "ops/concat_conv/geometry.h"

namespace trtgraft::concat_conv {
namespace {

enum Input { kWeight = 1, kBias, kAddend = kBias + kMaxMaps };

int map_input(int map) { return map == 0 ? 0 : kBias + map; }

class ConcatConv final : public Operator {
 public:
  explicit ConcatConv(AttributeReader& attributes) {
    settings_.scale = static_cast<float>(attributes.real("scale", 1));
    settings_.activation = Activation(attributes);
  }

  Signature signature() const override {
    constexpr Layout kLast = Layout::kChannelsLast;
    Signature signature{{{"x0", Element::kData, kLast},
                         {"weight", Element::kData, Layout::kLinear},
                         {"bias", Element::kFloat32, Layout::kLinear}},
                        {{"y", Element::kData, kLast}}};
    for (const char* name : {"x1", "x2", "x3", "x4", "x5", "x6"}) {
      signature.inputs.push_back({name, Element::kData, kLast, Presence::kRepeated});
    }
    signature.inputs.push_back({"addend", Element::kData, kLast, Presence::kOptional});
    return signature;
  }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    const Shape &first = in[0], &weight = in[kWeight];
    Extent channels = 0;
    for (int i = 0; i < kMaxMaps && in[map_input(i)].present(); ++i) {
      const Shape& x = in[map_input(i)];
      GRAFT_REQUIRE(x.rank == 4 && may_equal(x, {first[0], x[1], first[2], first[3]}),
                    "'x%d' must be [N, C, H, W], with the N, H and W of 'x0', not %s", i,
                    x.text().chars);
      channels = channels + x[1];
    }
    GRAFT_REQUIRE(weight.rank == 4 && may_equal(weight, {kSide, kSide, weight[2], channels}),
                  "'weight' must be [3, 3, M, the maps' channels], not %s", weight.text().chars);
    GRAFT_REQUIRE(may_equal(in[kBias], Shape{weight[2]}), "'bias' must be [M], not %s",
                  in[kBias].text().chars);
    out[0] = {first[0], weight[2], first[2], first[3]};
    GRAFT_REQUIRE(!in[kAddend].present() || may_equal(in[kAddend], out[0]),
                  "'addend' must be %s, not %s", out[0].text().chars, in[kAddend].text().chars);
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
    Geometry g = settings_;
    for (; g.map_count < kMaxMaps && call.in[map_input(g.map_count)].present(); ++g.map_count) {
      g.maps[g.map_count] = call.in[map_input(g.map_count)];
    }
    g.weight = call.in[kWeight];
    g.bias = call.in[kBias];
    g.addend = call.in[kAddend];
    g.y = call.out[0];
    return g;
  }

  Geometry settings_;
};

GRAFT_REGISTER(ConcatConv);

}  // namespace
}  // namespace trtgraft::concat_conv
