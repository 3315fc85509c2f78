#include "core/operator.h"

#include <algorithm>
#include <cmath>

#include "ops/roi_align/geometry.h"

namespace trtgraft::roi_align {
namespace {

constexpr int kRois = 1;
// Positions in a map are exact in float32 up to here.
constexpr int kMaxSide = 1 << 22;
constexpr int kMaxSamplingRatio = 64;

constexpr int level_port(int level) { return level == 0 ? 0 : kRois + level; }

class RoiAlign final : public Operator {
 public:
  explicit RoiAlign(AttributeReader& attributes)
      : size_(attributes.integers("output_size", {1, 1}, 1, kMaxSide)) {
    Settings& s = settings_;
    std::vector<double> scales = attributes.reals("scales");
    if (scales.empty()) scales = {1};
    s.mode = attributes.choice<Mode>("mode", {"avg", "max", "max_corner"});
    s.sampling_ratio = attributes.integer("sampling_ratio", 0, 0, kMaxSamplingRatio);
    s.aligned = attributes.flag("aligned");
    s.min_size = static_cast<float>(attributes.real("min_size", -1));
    if (!s.aligned) s.min_size = std::fmax(s.min_size, 1.0f);
    s.rotated = attributes.flag("rotated");
    s.clockwise = attributes.flag("clockwise");
    s.given_levels = attributes.flag("given_levels");
    s.finest_scale = attributes.real("finest_scale", 56);
    s.box_scale = attributes.real("box_scale", 0);
    attributes.require(scales.size() <= kMaxLevels, "'scales' must hold at most 8 values");
    attributes.require(s.finest_scale > 0, "'finest_scale' must be positive");
    level_count_ = std::min<int>(scales.size(), kMaxLevels);
    std::copy_n(scales.begin(), level_count_, s.scales);
  }

  Signature signature() const override {
    Signature signature{{{"x"}, {"rois", Element::kPosition, Layout::kLinear}},
                        {{"y", Element::kData, Layout::kFree}}};
    for (const char* name : {"x1", "x2", "x3", "x4", "x5", "x6", "x7"}) {
      signature.inputs.push_back({name, Element::kData, Layout::kShared, Presence::kRepeated});
    }
    return signature;
  }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    const Shape &x = in[0], &rois = in[kRois];
    const int width = 5 + settings_.rotated + settings_.given_levels;
    GRAFT_REQUIRE(rois.rank == 2 && may_equal(rois[1], width), "'rois' must be [R, %d], not %s",
                  width, rois.text().chars);
    int count = 0;
    for (; count < kMaxLevels && in[level_port(count)].present(); ++count) {
      const Shape& map = in[level_port(count)];
      GRAFT_REQUIRE(map.rank == 4 && may_equal(map[0], x[0]) && may_equal(map[1], x[1]),
                    "map %d must be NCHW, with the first map's batch and channels, not %s", count,
                    map.text().chars);
      GRAFT_REQUIRE(may_be_at_least(kMaxSide, map[2]) && may_be_at_least(kMaxSide, map[3]),
                    "map %d has a side of more than 2^22 pixels: %s", count, map.text().chars);
    }
    GRAFT_REQUIRE(count == level_count_, "'scales' must hold one value for each of %d map(s)",
                  count);
    out[0] = {rois[0], x[1], size_[0], size_[1]};
    return {};
  }

  size_t workspace_size(const Call& call) const override {
    return call.device == Device::kCuda ? tuned_workspace_size(geometry(call)) : 0;
  }

  Status run_generic(const Call& call) const override {
    return launch_generic(call, geometry(call));
  }

  Status run_tuned(const Call& call, Launched& launched) const override {
    return launch_tuned(call, geometry(call), launched);
  }

 private:
  Geometry geometry(const Call& call) const {
    Geometry g{settings_, {}, level_count_, call.in[kRois], call.out[0]};
    for (int i = 0; i < level_count_; ++i) g.levels[i] = call.in[level_port(i)];
    return g;
  }

  std::vector<int> size_;
  Settings settings_{};
  int level_count_;
};

GRAFT_REGISTER(RoiAlign);

}  // namespace
}  // namespace trtgraft::roi_align
