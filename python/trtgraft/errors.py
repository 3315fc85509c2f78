"""The exceptions that trtgraft raises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx_patch.report import Obstacle


class TrtgraftError(Exception):
    """The base of every error below."""


class InputError(TrtgraftError, ValueError):
    """An argument, tensor or file is not acceptable."""


class RunError(InputError):
    """TensorRT refused to run an engine on inputs that are within its profile."""


class MissingError(TrtgraftError, RuntimeError):
    """The machine lacks something: a library, a driver or a GPU."""


class BuildError(TrtgraftError, RuntimeError):
    """TensorRT could not parse the model or build its engine. `details` is its own text."""

    def __init__(
        self,
        message: str,
        details: str = "",
        obstacles: Sequence[Obstacle] = (),
        nodes: Sequence[str] = (),
    ) -> None:
        super().__init__(message)
        self.details = details or message
        self.obstacles = tuple(obstacles)
        """The nodes that this TensorRT is known to refuse or misread."""
        self.nodes = tuple(nodes)
        """The names of all the nodes that the message blames."""


class CheckError(TrtgraftError, RuntimeError):
    """An engine had to agree with ONNX Runtime, and none was shown to."""

    def __init__(self, message: str, inconclusive: bool = False) -> None:
        super().__init__(message)
        self.inconclusive = inconclusive
        """Whether the engine may well be right, and these inputs cannot tell."""


class CudaError(TrtgraftError, RuntimeError):
    """A CUDA call failed. After a `fatal` error the process cannot use the GPU again."""

    def __init__(self, message: str, fatal: bool = False) -> None:
        super().__init__(message)
        self.fatal = fatal
