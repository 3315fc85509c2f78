from typing import Any, Literal

from trtgraft.ops._call import call


def correlation(
    a: Any,
    b: Any,
    *,
    max_displacement: int,
    kernel_size: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    pad: int = 0,
    reduction: Literal["mean", "sum"] = "mean",
    input_layout: Literal["NCHW", "NHWC"] = "NCHW",
    output_layout: Literal["NCHW", "NHWC"] = "NCHW",
    activation: Literal["none", "relu", "leaky_relu"] = "none",
    alpha: float = 0.01,
    stream: Any = None,
) -> Any:
    """The cost volume of two feature maps, as in FlowNet and PWC-Net.

    Each output channel compares `a` with `b` at one displacement, the vertical one varying
    slowest. With `kernel_size=1` and `pad=max_displacement`, the output has the inputs' size.
    """
    attributes = {
        "max_displacement": max_displacement,
        "kernel_size": kernel_size,
        "stride1": stride1,
        "stride2": stride2,
        "pad": pad,
        "reduction": reduction,
        "input_layout": input_layout,
        "output_layout": output_layout,
        "activation": activation,
        "alpha": alpha,
    }
    return call("GraftCorrelation", [a, b], attributes, stream=stream)[0]
