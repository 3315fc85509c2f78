"""What a model is checked, timed or run on: the user's arrays and pictures, or made-up ones."""

from trtgraft.inputs.made_up import Feeds, shapes_of
from trtgraft.inputs.sets import Inputs, InputSource, resolve_inputs

__all__ = [
    "Feeds",
    "InputSource",
    "Inputs",
    "resolve_inputs",
    "shapes_of",
]
