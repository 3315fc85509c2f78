#include "ops/resize/walk.cuh"

namespace trtgraft::resize {

template Status launch_walks<Holding::kDoubled>(const Call&, DType, const Walks&);
template Status launch_walks<Holding::kQuadrupled>(const Call&, DType, const Walks&);

}  // namespace trtgraft::resize
