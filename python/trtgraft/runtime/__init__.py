"""Running models: engines on the GPU, or the same patched graph on the CPU."""

from trtgraft.runtime.reference import reference_model
from trtgraft.runtime.session import Session, is_engine_file
from trtgraft.runtime.specs import TensorSpec, random_inputs

__all__ = ["Session", "TensorSpec", "is_engine_file", "random_inputs", "reference_model"]
