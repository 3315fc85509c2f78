#include "ops/resize/geometry.h"

namespace trtgraft::resize {

Status run_walk(const Call&, const Part*, int, Launched&) { return Status::declined(); }
Status run_filter(const Call&, const Part&, bool, Launched&) { return Status::declined(); }
Status run_argmax(const Call&, const Labelling&, Launched&) { return Status::declined(); }

}  // namespace trtgraft::resize
