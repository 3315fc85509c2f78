"""Requests that the server makes up, to warm a model up and to try it in batches."""

from collections.abc import Sequence

from trtgraft.runtime import TensorSpec, random_inputs
from trtgraft.serving.metadata import dims
from trtgraft.serving.tensors import Tensors

# A multiple of the strides of most vision models.
_EXTENT_WITHOUT_A_PROFILE = 64


def sample_request(inputs: Sequence[TensorSpec], rows: int | None = None, seed: int = 0) -> Tensors:
    """Noise of the usual shapes, with ``rows`` as the first axis if that is given."""
    shapes = {}
    for spec in inputs:
        guessed = [
            extent if extent >= 0 else _EXTENT_WITHOUT_A_PROFILE if axis else 1
            for axis, extent in enumerate(dims(spec))
        ]
        usual = spec.opt_shape or guessed
        shapes[spec.name] = usual if rows is None else (rows, *usual[1:])
    return random_inputs(inputs, shapes, seed)


def is_guesswork(inputs: Sequence[TensorSpec]) -> bool:
    """Whether a sound model might refuse a sample: its sizes are unknown, or it takes integers."""
    return any(
        spec.dtype.kind in "iu"
        or not spec.has_rank
        or (spec.opt_shape is None and -1 in dims(spec)[1:])
        for spec in inputs
    )
