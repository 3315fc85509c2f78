"""Holds an engine, or the CPU path, against ONNX Runtime on the unpatched model."""

from trtgraft.comparing.comparison import compare
from trtgraft.comparing.results import Comparison

__all__ = ["Comparison", "compare"]
