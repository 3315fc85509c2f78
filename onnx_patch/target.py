"""What a model is rewritten for."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from onnx_patch.releases import Release

PerChannel = float | Sequence[float] | None


@dataclass(frozen=True)
class Options:
    """The options that the passes read. docs/python.md describes each."""

    plugins: str = "auto"
    precision: str = "fp32"
    tf32: bool = True
    keep: Collection[str] = ()
    legacy_half_pixel: bool = False
    fuse: bool = True
    fp32: Collection[str] = ()
    barriers: Collection[str] = ()
    outputs: Sequence[str] = ()
    frame: str | Sequence[str] | None = None
    mean: PerChannel = None
    std: PerChannel = None
    bgr: bool = False
    nms: str | None = None
    no_int8: Collection[str] = ()
    ranges: Mapping[str, float] | None = field(default=None, repr=False)
    """For int8, the largest magnitude to keep of each tensor. Calibration fills it in."""

    @property
    def changes_ends(self) -> bool:
        """Whether the model gets other inputs or outputs than its file has."""
        return bool(self.outputs) or self.frame is not None or self.nms is not None


@dataclass(frozen=True)
class Target:
    options: Options = field(default_factory=Options)
    release: Release | None = None
    """The TensorRT that will parse the result. None for a file that must suit them all."""
    for_tensorrt: bool = True
    """False for ONNX Runtime, which needs none of TensorRT's workarounds."""
    marked: Collection[str] = ()
    """Inner tensors to mark as outputs, in order to look at their values."""
    capability: tuple[int, int] | None = None
    """The compute capability of the GPU that will run the engine, if that is known."""

    @property
    def optimises(self) -> bool:
        """Whether standard nodes are rewritten for speed, which needs a known TensorRT."""
        options = self.options
        return self.release is not None and options.fuse and options.plugins in ("auto", "all")

    @property
    def is_weakly_typed(self) -> bool:
        """Whether the builder chooses types, within what its flags allow."""
        return self.release is not None and not self.release.is_strongly_typed
