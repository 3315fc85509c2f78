"""The installed TensorRT: finding it, hearing its errors and giving it the plugins."""

from trtgraft.tensorrt.installed import TensorRT, find_tensorrt, installed_kinds
from trtgraft.tensorrt.plugins import load_plugins

__all__ = ["TensorRT", "find_tensorrt", "installed_kinds", "load_plugins"]
