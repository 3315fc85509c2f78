#include "core/means.h"

namespace trtgraft::global_mean {
namespace {

class GlobalMean final : public Operator {
 public:
  explicit GlobalMean(AttributeReader&) {}

  Signature signature() const override { return {{{"x"}}, {{"mean"}}}; }

  Status infer(const InputShapes& in, OutputShapes& out) const override {
    Shape& mean = out[0] = in[0];
    GRAFT_REQUIRE(mean.rank >= 3, "'x' must have a batch, channels and pixels, not the shape %s",
                  mean.text().chars);
    for (int axis = 2; axis < mean.rank; ++axis) mean[axis] = 1;
    return {};
  }

  size_t workspace_size(const Call& call) const override {
    if (call.device != Device::kCuda || call.in[0].rank < 3 || call.in[0].size() == 0) return 0;
    return average_workspace_size(call.in[0]);
  }

  Status run_generic(const Call& call) const override {
    return average_generic(call, call.in[0], call.out[0]);
  }

  Status run_tuned(const Call& call, Launched& launched) const override {
    return average_tuned(call, call.in[0], call.out[0], launched);
  }
};

GRAFT_REGISTER(GlobalMean);

}  // namespace
}  // namespace trtgraft::global_mean
