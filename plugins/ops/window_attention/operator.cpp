#include <cmath>

#include "ops/window_attention/geometry.h"

namespace trtgraft::window_attention {
namespace {

// Bounds a window's sides, so that its tokens fit an int.
constexpr int kMaxSide = 1 << 10;

class WindowAttention final : public Operator {
 public:
  explicit WindowAttention(AttributeReader& attributes)
      : window_(attributes.integers("window", {1, 1}, 1, kMaxSide)),
        shift_(attributes.integers("shift", {0, 0}, 0, kMaxSide)),
        overlap_(attributes.integers("overlap", {0, 0}, 0, kMaxSide)),
        pool_(attributes.integers("pool", {1, 1}, 1, kMaxSide)),
        grid_(attributes.flag("grid")),
        roll_(attributes.choice<Roll>("roll", {"padded", "unpadded", "unpadded_clamped"})),
        scale_(static_cast<float>(attributes.real("scale", 1))),
        mask_(static_cast<float>(attributes.real("mask", 0))),
        cosine_(attributes.flag("cosine")),
        epsilon_(static_cast<float>(attributes.real("epsilon", 1e-12))) {
    attributes.require(attributes.has("window"), "attribute 'window' is required");
    attributes.require(shift_[0] < window_[0] && shift_[1] < window_[1],
                       "attribute 'shift' must be smaller than 'window'");
    attributes.require(window_[0] % pool_[0] == 0 && window_[1] % pool_[1] == 0,
                       "attribute 'pool' must divide 'window'");
    const bool overlaps = overlap_[0] + overlap_[1] > 0, pools = pool_[0] * pool_[1] > 1;
    attributes.require(
        is_shifted() + overlaps + pools + grid_ <= 1,
        "only one of the attributes 'shift', 'overlap', 'pool' and 'grid' may be set");
    attributes.require(
        !has_optional_input(attributes, "relative") || !(overlaps || pools || cosine_),
        "the input 'relative' does not go with 'overlap', 'pool' or 'cosine'");
    attributes.require(std::isfinite(scale_), "attribute 'scale' must be finite");
    attributes.require(mask_ < INFINITY, "attribute 'mask' must be finite or minus infinity");
    attributes.require(std::isnormal(epsilon_) && epsilon_ > 0,
                       "attribute 'epsilon' must be positive and finite");
  }

  Signature signature() const override {
    const auto port = [](const char* name) { return Port{name, Element::kData, Layout::kLinear}; };
    const Port scales{"scales", Element::kFloat32, Layout::kLinear, Presence::kOptional};
    const Port relative{"relative", Element::kData, Layout::kLinear, Presence::kOptional};
    return {{port("qkv"), port("bias"), port("fill"), scales, relative}, {port("y")}};
  }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    const Shape &qkv = in[0], &bias = in[1], &fill = in[2], &scales = in[3], &relative = in[4];
    const Geometry g = geometry({});
    const int queries = g.queries(0) * g.queries(1), keys = g.keys(0) * g.keys(1);
    GRAFT_REQUIRE(qkv.rank == 4, "'qkv' must have 4 dimensions, not the shape %s",
                  qkv.text().chars);
    GRAFT_REQUIRE(
        bias.rank == 4 && (may_equal(bias[0], 1) || may_equal(bias[0], 4)) &&
            may_be_at_least(bias[1], 1) &&
            ((may_equal(bias[2], queries) && may_be_at_least(bias[3], keys)) ||
             (may_equal(bias[2], 1) && may_equal(bias[3], 1))),
        "'bias' must have the shape [1 or 4, heads, %d, %d or more] or [1, heads, 1, 1], not %s",
        queries, keys, bias.text().chars);
    const Extent channels = floor_divide(qkv[3], 3), depth = floor_divide(channels, bias[1]);
    GRAFT_REQUIRE(may_equal(depth * bias[1] * 3, qkv[3]),
                  "the last axis of 'qkv', %s, must be a multiple of 3 times the %lld heads",
                  qkv.text().chars, bias[1].value());
    GRAFT_REQUIRE(fill.rank == 1 && may_equal(fill[0], qkv[3]),
                  "'fill' must have the shape [%lld], not %s", qkv[3].value(), fill.text().chars);
    GRAFT_REQUIRE(!scales.present() || (scales.rank == 1 && may_equal(scales[0], bias[1])),
                  "'scales' must have the shape [%lld], not %s", bias[1].value(),
                  scales.text().chars);
    const int distances = 2 * (window_[0] + window_[1] - 1);
    GRAFT_REQUIRE(!relative.present() || (relative.rank == 2 && may_equal(relative[0], distances) &&
                                          may_equal(relative[1], depth)),
                  "'relative' must have the shape [%d, %lld], not %s", distances, depth.value(),
                  relative.text().chars);
    const auto pooled = [&](int axis) {
      return pool_[axis] == 1 ? qkv[1 + axis] : floor_divide(qkv[1 + axis], pool_[axis]);
    };
    out[0] = Shape{qkv[0], pooled(0), pooled(1), channels};
    return {};
  }

  Status run_generic(const Call& call) const override {
    return launch_generic(call, geometry(call));
  }

  Status run_tuned(const Call& call, Launched& launched) const override {
    return launch_tuned(call, geometry(call), launched);
  }

 private:
  bool is_shifted() const { return shift_[0] + shift_[1] > 0; }

  Geometry geometry(const Call& call) const {
    Geometry g{call.in[0], call.in[1], call.in[2], call.in[3], call.in[4], call.out[0]};
    for (int axis = 0; axis < 2; ++axis) {
      g.window[axis] = window_[axis];
      g.shift[axis] = shift_[axis];
      g.overlap[axis] = overlap_[axis];
      g.pool[axis] = pool_[axis];
    }
    g.grid = grid_;
    g.roll = roll_;
    g.scale = scale_;
    g.mask = is_shifted() ? mask_ : 0;
    g.cosine = cosine_;
    g.epsilon = epsilon_;
    return g;
  }

  std::vector<int> window_, shift_, overlap_, pool_;
  bool grid_;
  Roll roll_;
  float scale_, mask_;
  bool cosine_;
  float epsilon_;
};

GRAFT_REGISTER(WindowAttention);

}  // namespace
}  // namespace trtgraft::window_attention
