"""What a model is checked, timed or run on: the user's arrays and pictures, or noise."""

from trtgraft.inputs.noise import Feeds, shapes_of
from trtgraft.inputs.sets import Inputs, InputSource, resolve_inputs

__all__ = [
    "Feeds",
    "InputSource",
    "Inputs",
    "resolve_inputs",
    "shapes_of",
]
