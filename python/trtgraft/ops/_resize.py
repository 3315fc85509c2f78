"""Resize, as ONNX defines it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtgraft.errors import InputError
from trtgraft.ops._axes import from_front, rank_of
from trtgraft.ops._call import call, with_optional


def resize(
    x: Any,
    *,
    sizes: Sequence[int] | None = None,
    scales: Sequence[float] | None = None,
    axes: Sequence[int] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    keep_aspect_ratio_policy: str = "stretch",
    roi: Sequence[float] | None = None,
    extrapolation_value: float = 0.0,
    addend: Any = None,
    stream: Any = None,
) -> Any:
    """Resizes `x` to `sizes` or by `scales`, and adds `addend` to the result.

    The arguments are those of ONNX's Resize. Without `axes`, `sizes` or `scales` apply to the last
    axes. With neither, `x` takes the shape of `addend`.
    """
    if sizes is not None and scales is not None:
        raise InputError("give 'sizes' or 'scales', not both")
    name, given = ("sizes", sizes) if scales is None else ("scales", scales)
    if given is None and addend is None:
        raise InputError("give 'sizes' or 'scales'")
    rank = rank_of(x)
    if given is not None and (np.ndim(given) != 1 or not 0 < len(given) <= rank):
        raise InputError(f"'{name}' must be a list of 1 to {rank} numbers, not {given!r}")
    if axes is None:
        axes = range(0 if given is None else rank - len(given), rank)
    attributes = {
        "axes": from_front(axes, rank),
        "sizes": sizes,
        "scales": scales,
        "mode": mode,
        "coordinate_transformation_mode": coordinate_transformation_mode,
        "nearest_mode": nearest_mode,
        "cubic_coeff_a": cubic_coeff_a,
        "exclude_outside": exclude_outside,
        "antialias": antialias,
        "keep_aspect_ratio_policy": keep_aspect_ratio_policy,
        "roi": roi,
        "extrapolation_value": extrapolation_value,
    }
    inputs, attributes = with_optional([x], attributes, addend=addend)
    return call("GraftResize", inputs, attributes, stream=stream)[0]
