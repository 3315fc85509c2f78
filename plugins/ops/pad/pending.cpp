#include "ops/pad/geometry.h"

namespace trtgraft::pad {

Status run_tuned(const Call&, const Geometry&, const Constant&, Launched&) {
  return Status::declined();
}
Status run_tuned_grad(const Call&, const Geometry&, Launched&) { return Status::declined(); }

}  // namespace trtgraft::pad
