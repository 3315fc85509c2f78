#include "core/operator.h"

#include <algorithm>
#include <cmath>

#include "ops/nms/geometry.h"

namespace trtgraft::nms {
namespace {

enum Input { kScores, kBoxes };
enum class ScoreLayout { kBoxesFirst, kClassesFirst };

// Candidates are numbered in 32 bits, with room to round their count up.
constexpr int64_t kMaxScores = int64_t{1} << 30;

Settings read_settings(AttributeReader& attributes) {
  Settings s;
  s.format = attributes.choice<BoxFormat>(
      "box_format", {"corners", "any_corners", "center", "rotated", "gaussian"});
  s.score_threshold = static_cast<float>(attributes.real("score_threshold", 0));
  s.iou_threshold = static_cast<float>(attributes.real("iou_threshold", 0.5));
  s.extent_offset = attributes.flag("inclusive_corners");
  s.max_detections = attributes.integer("max_detections", 100, 0);
  s.max_candidates = attributes.integer("max_candidates", 0, 0);
  s.max_class_candidates = attributes.integer("max_class_candidates", 0, 0);
  s.background_class = attributes.integer("background_class", -1, -1);
  s.class_agnostic = attributes.flag("class_agnostic");
  s.best_class = attributes.flag("best_class");
  attributes.require(!std::isnan(s.score_threshold) && !std::isnan(s.iou_threshold),
                     "'score_threshold' and 'iou_threshold' must not be NaN");
  attributes.require(s.extent_offset == 0 || !is_rotated(s.format),
                     "'inclusive_corners' is for upright boxes");
  attributes.require(s.max_class_candidates == 0 || s.format != BoxFormat::kGaussian,
                     "'max_class_candidates' is not for Gaussian boxes");
  return s;
}

class Nms final : public Operator {
 public:
  explicit Nms(AttributeReader& attributes)
      : settings_(read_settings(attributes)),
        box_axis_(attributes.choice<ScoreLayout>("score_layout", {"NBC", "NCB"}) ==
                          ScoreLayout::kBoxesFirst
                      ? 1
                      : 2) {}

  Signature signature() const override {
    const Port scores{"scores", Element::kData, Layout::kLinear};
    const Port boxes{"boxes", Element::kPosition, Layout::kLinear};
    const auto integers = [](const char* name) {
      return Port{name, Element::kInt32, Layout::kLinear};
    };
    return {{scores, boxes},
            {integers("count"),
             {"kept_boxes", Element::kPosition, Layout::kLinear},
             {"kept_scores", Element::kData, Layout::kLinear},
             integers("classes"),
             integers("indices")}};
  }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    const Shape &scores = in[kScores], &boxes = in[kBoxes];
    GRAFT_REQUIRE(scores.rank == 3, "'scores' must be %s, not %s",
                  box_axis_ == 1 ? "[N, B, C]" : "[N, C, B]", scores.text().chars);
    const int width = is_rotated(settings_.format) ? 5 : 4;
    const bool per_class = boxes.rank == 4;
    const Extent sharing = floor_divide(scores[0], larger(boxes[0], 1));
    GRAFT_REQUIRE(
        (boxes.rank == 3 || per_class) && may_equal(boxes[0] * sharing, scores[0]) &&
            may_equal(boxes[1], scores[box_axis_]) && may_equal(boxes[boxes.rank - 1], width) &&
            (!per_class || may_equal(boxes[2], 1) || may_equal(boxes[2], scores[3 - box_axis_])),
        "'boxes' must be [N, B, %d] or [N, B, 1 or C, %d] for 'scores' of shape %s, not %s", width,
        width, scores.text().chars, boxes.text().chars);
    const Extent each = larger(scores[1], 1) * larger(scores[2], 1);
    GRAFT_REQUIRE(may_be_at_least(kMaxScores, each) && !each.invalid() &&
                      may_be_at_least(kMaxScores, scores[0]),
                  "'scores' %s has more than 2^30 images, or scores to an image",
                  scores.text().chars);
    out[0] = {scores[0], 1};
    const Extent places =
        settings_.max_detections ? settings_.max_detections : scores[1] * scores[2];
    out[1] = {scores[0], places, width};
    out[2] = out[3] = out[4] = {scores[0], places};
    return {};
  }

  size_t workspace_size(const Call& call) const override {
    return nms::workspace_size(geometry(call));
  }

  Status run_generic(const Call& call) const override {
    return launch_generic(call, geometry(call));
  }

  Status run_tuned(const Call& call, Launched& launched) const override {
    return launch_tuned(call, geometry(call), launched);
  }

 private:
  Geometry geometry(const Call& call) const {
    Tensor scores = call.in[kScores], boxes = call.in[kBoxes];
    std::swap(scores.shape[1], scores.shape[box_axis_]);
    std::swap(scores.stride[1], scores.stride[box_axis_]);
    if (boxes.rank == 3) boxes.stride[3] = boxes.stride[2];
    if (boxes.rank == 3 || boxes.shape[2] == 1) boxes.stride[2] = 0;
    // The largest extents of a profile need not pass infer().
    const auto bounded = [](int64_t extent, int64_t most) {
      return static_cast<int>(std::clamp<int64_t>(extent, 0, most));
    };
    const int box_count = bounded(scores.shape[1], kMaxScores);
    const auto& out = call.out;
    Settings settings = settings_;
    settings.max_detections = bounded(out[2].shape[1], INT32_MAX);
    return {settings,
            scores,
            boxes,
            out[0],
            out[1],
            out[2],
            out[3],
            out[4],
            bounded(scores.shape[0], kMaxScores),
            box_count,
            bounded(scores.shape[2], kMaxScores / std::max(box_count, 1)),
            bounded(scores.shape[0] / std::max<int64_t>(boxes.shape[0], 1), kMaxScores)};
  }

  Settings settings_;
  int box_axis_;
};

GRAFT_REGISTER(Nms);

}  // namespace
}  // namespace trtgraft::nms
