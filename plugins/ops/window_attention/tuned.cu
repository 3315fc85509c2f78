#include <limits>

#include "ops/window_attention/tuned.cuh"

namespace trtgraft::window_attention {

Status launch_tuned(const Call& call, const Geometry& g, Launched& launched) {
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  const auto packed = [](const Tensor& t) { return t.is_linear() && t.is_aligned(16); };
  const int64_t depth = g.channels() / g.heads();
  if (depth % 8 != 0 || depth > kMaxStreamedDepth ||
      (g.relative.present() && !packed(g.relative)) || !packed(g.qkv) || !packed(g.fill) ||
      !packed(g.y) || !g.bias.is_linear() || g.qkv.size() / (3 * depth) > kMost ||
      g.bias.size() > kMost || g.fill.size() > kMost) {
    return Status::declined();
  }
  const Blocks blocks(g);
  // For a window of one token, a bias of one number is a whole table.
  const bool has_table = g.has_bias() || g.tokens() == 1;
  const bool is_plain =
      has_table && !g.grid && !g.relative.present() && blocks.queries == g.keys(0) * g.keys(1);
  if (!is_plain || depth > kMaxDepth || g.tokens() > kMaxTokens) {
    launched.kernel = "streaming";
    return launch_streaming(call, blocks);
  }
  launched.kernel = "tensor_cores";
  const Status status = launch_tensor_cores(call, blocks);
  if (!status.is_declined()) return status;
  launched.kernel = "scalar";
  return launch_scalar(call, blocks);
}

}  // namespace trtgraft::window_attention
