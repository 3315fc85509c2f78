#include "core/operator.h"

#include <algorithm>
#include <cmath>

#include "ops/frame/geometry.h"

namespace trtgraft::frame {
namespace {

enum Input { kLevels, kFrame };
enum class Fit { kStretch, kLetterbox, kCrop };

YuvMatrix read_matrix(AttributeReader& attributes) {
  const bool bt709 = attributes.choice<int>("matrix", {"bt601", "bt709"});
  const bool full = attributes.choice<int>("range", {"limited", "full"});
  const double red = bt709 ? 0.2126 : 0.299, blue = bt709 ? 0.0722 : 0.114, green = 1 - red - blue;
  const double chroma = 2 * (full ? 1 : 255.0 / 224);
  const auto fixed = [](double value) {
    return static_cast<int>(std::lround(value * (1 << YuvMatrix::kBits)));
  };
  return {full ? 0 : 16,
          fixed(full ? 1 : 255.0 / 219),
          fixed(chroma * (1 - red)),
          fixed(-chroma * (1 - blue) * blue / green),
          fixed(-chroma * (1 - red) * red / green),
          fixed(chroma * (1 - blue))};
}

// a / b, rounded half to even.
int64_t nearest(int64_t a, int64_t b) {
  const int64_t up = (2 * a + b) / (2 * b);
  return (2 * a + b) % (2 * b) == 0 ? up - up % 2 : up;
}

class Frame final : public Operator {
 public:
  explicit Frame(AttributeReader& attributes)
      : order_(attributes.choice<Order>("order", {"rgb", "bgr", "gray", "nv12"})),
        fit_(attributes.choice<Fit>("fit", {"stretch", "letterbox", "crop"})),
        filter_(attributes.choice<Filter>("filter", {"linear", "pil-bilinear", "pil-bicubic"})),
        size_(attributes.integers("size", {1, 1}, 1, kMaxSide)),
        cover_(attributes.integers("cover", {1, 1}, 1, kMaxSide)),
        fill_(attributes.integer("fill", 114, 0, 255)),
        bgr_(attributes.flag("bgr")),
        yuv_(read_matrix(attributes)) {
    // It is only stored, so that an engine can tell what its inputs and outputs mean.
    attributes.text("job");
  }

  Signature signature() const override {
    return {
        {{"levels", Element::kData, Layout::kLinear}, {"frame", Element::kBytes, Layout::kLinear}},
        {{"picture", Element::kData, Layout::kFree},
         {"placement", Element::kFloat32, Layout::kLinear}}};
  }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    const Shape &levels = in[kLevels], &frame = in[kFrame];
    GRAFT_REQUIRE(may_equal(levels, {1, 1, 1, 256}) || may_equal(levels, {1, 3, 1, 256}),
                  "'levels' must be [1, 1 or 3, 1, 256], not %s", levels.text().chars);
    if (order_ == Order::kNv12) {
      GRAFT_REQUIRE(frame.rank == 3, "an NV12 frame must be [N, H * 3 / 2, W], not %s",
                    frame.text().chars);
      GRAFT_REQUIRE(may_equal(floor_divide(frame[1], 3) * 3, frame[1]) &&
                        may_equal(floor_divide(frame[2], 2) * 2, frame[2]),
                    "an NV12 frame has an even height and width, and so a multiple of 3 rows, but "
                    "this one is %s",
                    frame.text().chars);
    } else {
      const int channels = order_ == Order::kGray ? 1 : 3;
      GRAFT_REQUIRE(frame.rank == 4 && may_equal(frame[3], channels),
                    "the frame must be [N, H, W, %d], not %s", channels, frame.text().chars);
    }
    for (const Extent& side : {height(frame[1]), frame[2]}) {
      GRAFT_REQUIRE(may_be_at_least(side, 1) && may_be_at_least(kMaxSide, side),
                    "a frame's sides must be from 1 to %d, but it is %s", kMaxSide,
                    frame.text().chars);
    }
    out[0] = {frame[0], levels[1], size_[0], size_[1]};
    out[1] = {4, 2};
    return {};
  }

  size_t workspace_size(const Call& call) const override {
    if (filter_ == Filter::kLinear) return 0;
    const Geometry g = geometry(call);
    return frame::workspace_size(g.frame.shape[0], g.y, g.x);
  }

  Status run_generic(const Call& call) const override {
    return launch(call, geometry(call), false);
  }

  Status run_tuned(const Call& call, Launched& launched) const override {
    launched = {filter_ == Filter::kLinear ? "frame_linear" : "frame_pillow",
                has_packed_pixels(call.out[0])};
    return launch(call, geometry(call), true);
  }

 private:
  Extent height(const Extent& rows) const {
    return order_ == Order::kNv12 ? floor_divide(rows, 3) * 2 : rows;
  }

  // `other` is the frame's extent on the other axis.
  Axis fit_axis(int axis, int source, int other) const {
    const int size = size_[axis];
    if (fit_ == Fit::kStretch) return {source, size, 0, size};
    if (fit_ == Fit::kLetterbox) {
      const int64_t alike = nearest(int64_t{source} * size_[1 - axis], other);
      const int resized = static_cast<int>(std::clamp<int64_t>(alike, 1, size));
      return {source, resized, (size - resized) / 2, size};
    }
    const auto cover = [&](int each) { return std::max(cover_[each], size_[each]); };
    const int resized = std::max(cover(axis), source * cover(1 - axis) / other);
    return {source, resized, -static_cast<int>(nearest(resized - size, 2)), size};
  }

  Geometry geometry(const Call& call) const {
    const Tensor& frame = call.in[kFrame];
    // The largest extents of a profile need not pass infer().
    const auto side = [](const Extent& extent) {
      return static_cast<int>(std::clamp<int64_t>(extent.value(), 1, kMaxSide));
    };
    const int h = side(height(frame.shape[1])), w = side(frame.shape[2]);
    return {order_,
            filter_,
            yuv_,
            fill_,
            bgr_,
            fit_axis(0, h, w),
            fit_axis(1, w, h),
            call.in[kLevels],
            frame,
            call.out[0],
            call.out[1]};
  }

  Order order_;
  Fit fit_;
  Filter filter_;
  std::vector<int> size_, cover_;
  int fill_;
  bool bgr_;
  YuvMatrix yuv_;
};

GRAFT_REGISTER(Frame);

}  // namespace
}  // namespace trtgraft::frame
