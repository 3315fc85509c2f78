"""From an ONNX model to a TensorRT engine."""

from trtgraft.building.builder import BuildResult, build, build_bytes
from trtgraft.building.options import BuildOptions, default_timing_cache
from trtgraft.building.profile import Profile, parse_shapes, resolve_profile
from trtgraft.building.progress import Progress

__all__ = [
    "BuildOptions",
    "BuildResult",
    "Profile",
    "Progress",
    "build",
    "build_bytes",
    "default_timing_cache",
    "parse_shapes",
    "resolve_profile",
]
