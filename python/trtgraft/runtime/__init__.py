"""Running models: engines on the GPU, or the same patched graph on the CPU."""

from trtgraft.runtime.engine import is_engine_file
from trtgraft.runtime.session import BaseSession
from trtgraft.runtime.specs import TensorSpec, random_inputs

__all__ = ["BaseSession", "TensorSpec", "is_engine_file", "random_inputs"]
