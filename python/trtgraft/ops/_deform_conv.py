from collections.abc import Sequence
from typing import Any, Literal

from trtgraft.errors import InputError
from trtgraft.ops._call import call, with_optional


def deform_conv2d(
    x: Any,
    offset: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    mask: Any = None,
    activation: Literal["none", "relu", "leaky_relu"] = "none",
    alpha: float = 0.01,
    tf32: bool = False,
    stream: Any = None,
) -> Any:
    """Deformable convolution of NCHW `x` with OIHW `weight`, as torchvision defines it.

    The numbers of groups and offset groups follow from the shapes. `padding` may also be
    (top, left, bottom, right). `tf32` lets a GPU round the factors of float32 products to TF32.
    """
    channels = _shape("x", x)[1]
    _, group_channels, height, width = _shape("weight", weight)
    pads = _numbers("padding", padding, (2, 4))
    # Shapes that do not divide are refused by the operator, which names the shape it wants.
    attributes = {
        "strides": _numbers("stride", stride),
        "pads": pads * 2 if len(pads) == 2 else pads,
        "dilations": _numbers("dilation", dilation),
        "group": _quotient(channels, group_channels),
        "offset_group": _quotient(_shape("offset", offset)[1], 2 * height * width),
        "activation": activation,
        "alpha": float(alpha),
        "tf32": int(tf32),
    }
    inputs, attributes = with_optional([x, weight, offset], attributes, bias=bias, mask=mask)
    return call("GraftDeformConv", inputs, attributes, stream=stream)[0]


def _shape(name: str, array: Any) -> tuple[int, ...]:
    shape = tuple(getattr(array, "shape", ()))
    if len(shape) != 4:
        raise InputError(f"deform_conv2d: '{name}' must be a 4-D array, not one of shape {shape}")
    return shape


def _numbers(name: str, value: Any, lengths: Sequence[int] = (2,)) -> list[int]:
    numbers = list(value) if hasattr(value, "__len__") else [value, value]
    if len(numbers) not in lengths:
        counts = " or ".join(map(str, lengths))
        raise InputError(f"deform_conv2d: '{name}' must be one integer or {counts}, not {value!r}")
    return numbers


def _quotient(total: int, part: int) -> int:
    return max(total // part, 1) if part else 1
