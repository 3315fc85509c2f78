// What a network says about its picture, in the pixels of the frame that GraftFrame was given.

#include "core/operator.h"

#include "ops/answers/launch.h"

namespace trtgraft::answers {
namespace {

// Pixels and cells of one map are counted in 32 bits.
constexpr int kMaxSide = 16384;

constexpr Port kIndices{"indices", Element::kInt32, Layout::kLinear};
constexpr Port kPlacement{"placement", Element::kFloat32, Layout::kLinear};
constexpr Port kSize{"size", Element::kShapeOnly, Layout::kLinear};

Status check_placement(const Shape& placement) {
  GRAFT_REQUIRE(may_equal(placement, {4, 2}), "'placement' must be [4, 2], not %s",
                placement.text().chars);
  return {};
}

Status check_enlargement(const char* name, const Shape& map, const Shape& placement,
                         const Shape& size) {
  GRAFT_TRY(check_placement(placement));
  GRAFT_TRY(check_carrier("size", size, 2));
  GRAFT_REQUIRE(map.rank == 4 && may_be_at_least(map[1], 1) && may_be_at_least(INT32_MAX, map[1]),
                "'%s' must be [N, C, h, w] with at least one channel, not %s", name,
                map.text().chars);
  for (const Extent& side : {map[2], map[3], size[1], size[2]}) {
    GRAFT_REQUIRE(may_be_at_least(side, 1) && may_be_at_least(kMaxSide, side),
                  "the sides of '%s' %s and of 'size' %s must be from 1 to %d", name,
                  map.text().chars, size.text().chars, kMaxSide);
  }
  return {};
}

// Of 32-bit values, one for each cell of a map.
size_t plane_bytes(const Tensor& map) { return size_t{4} * map.shape[2] * map.shape[3]; }

class FramePoints final : public Operator {
 public:
  explicit FramePoints(AttributeReader& attributes)
      : kind_(attributes.choice<Points>("kind", {"corners", "rotated", "keypoints"})),
        point_width_(attributes.integer("point_width", 3, 2, 3)) {}

  Signature signature() const override {
    return {{{"values", Element::kPosition, Layout::kLinear}, kIndices, kPlacement},
            {{"mapped", Element::kPosition, Layout::kLinear}}};
  }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    const Shape &values = in[0], &indices = in[1];
    GRAFT_TRY(check_placement(in[2]));
    GRAFT_REQUIRE(indices.rank == 2, "'indices' must be [N, K], not %s", indices.text().chars);
    if (kind_ != Points::kKeypoints) {
      out[0] = {indices[0], indices[1], kind_ == Points::kRotated ? 5 : 4};
      GRAFT_REQUIRE(may_equal(values, out[0]), "'values' must be %s, not %s", out[0].text().chars,
                    values.text().chars);
      return {};
    }
    const Extent points = floor_divide(values[1], point_width_);
    GRAFT_REQUIRE(may_equal(values, {indices[0], points * point_width_, values[2]}),
                  "'values' must be [N, P * %d, B] for 'indices' %s, not %s", point_width_,
                  indices.text().chars, values.text().chars);
    out[0] = {indices[0], indices[1], points, point_width_};
    return {};
  }

  Status run_generic(const Call& call) const override { return launch_points(call, kind_); }

 private:
  Points kind_;
  int point_width_;
};

class FrameMasks final : public Operator {
 public:
  explicit FrameMasks(AttributeReader&) {}

  Signature signature() const override {
    return {{{"prototypes", Element::kData, Layout::kLinear},
             {"coefficients", Element::kData, Layout::kLinear},
             {"boxes", Element::kFloat32, Layout::kLinear},
             kIndices,
             kPlacement,
             kSize},
            {{"masks", Element::kInt32, Layout::kLinear}}};
  }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    const Shape &prototypes = in[0], &coefficients = in[1], &boxes = in[2], &indices = in[3];
    const Shape& size = in[5];
    GRAFT_TRY(check_enlargement("prototypes", prototypes, in[4], size));
    GRAFT_REQUIRE(may_equal(coefficients, {prototypes[0], prototypes[1], coefficients[2]}),
                  "'coefficients' must be [N, C, B] for 'prototypes' %s, not %s",
                  prototypes.text().chars, coefficients.text().chars);
    GRAFT_REQUIRE(may_equal(indices, {prototypes[0], indices[1]}) &&
                      may_equal(boxes, {prototypes[0], indices[1], 4}),
                  "'boxes' and 'indices' must be [N, K, 4] and [N, K], not %s and %s",
                  boxes.text().chars, indices.text().chars);
    out[0] = {indices[0], indices[1], size[1], floor_divide(size[2] + 31, 32)};
    return {};
  }

  size_t workspace_size(const Call& call) const override {
    return plane_bytes(call.in[0]) * call.in[3].shape[0] * call.in[3].shape[1];
  }

  Status run_generic(const Call& call) const override {
    return launch_masks(call, static_cast<int>(call.in[5].shape[2]));
  }
};

class FrameMap final : public Operator {
 public:
  explicit FrameMap(AttributeReader&) {}

  Signature signature() const override {
    return {{{"map", Element::kData, Layout::kFree}, kPlacement, kSize},
            {{"enlarged", Element::kData, Layout::kLinear}}};
  }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    GRAFT_TRY(check_enlargement("map", in[0], in[1], in[2]));
    out[0] = {in[0][0], in[0][1], in[2][1], in[2][2]};
    return {};
  }

  Status run_generic(const Call& call) const override { return launch_map(call); }
};

class FrameLabels final : public Operator {
 public:
  explicit FrameLabels(AttributeReader&) {}

  Signature signature() const override {
    return {{{"scores", Element::kData, Layout::kFree}, kPlacement, kSize},
            {{"labels", Element::kInt32, Layout::kLinear}}};
  }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    GRAFT_TRY(check_enlargement("scores", in[0], in[1], in[2]));
    out[0] = {in[0][0], in[2][1], in[2][2]};
    return {};
  }

  size_t workspace_size(const Call& call) const override {
    return plane_bytes(call.in[0]) * call.in[0].shape[0];
  }

  Status run_generic(const Call& call) const override { return launch_labels(call); }
};

GRAFT_REGISTER(FramePoints);
GRAFT_REGISTER(FrameMasks);
GRAFT_REGISTER(FrameMap);
GRAFT_REGISTER(FrameLabels);

}  // namespace
}  // namespace trtgraft::answers
