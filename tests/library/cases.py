"""One valid call of each operator, with as many of its attributes and inputs as go together."""

from typing import NamedTuple

import numpy as np

IMAGE = (2, 12, 9, 10)
RESIZE = {"axes": [2, 3], "mode": "linear", "coordinate_transformation_mode": "align_corners"}
PAD = {"axes": [2, 3], "pads": [1, 2, 3, -1], "mode": "reflect"}
SAMPLE = {"mode": "cubic", "padding_mode": "reflection", "align_corners": 1}
CORRELATION = {"max_displacement": 2, "pad": 2, "stride2": 1, "reduction": "sum"}
DEFORM = {"strides": [2, 1], "pads": [1, 0, 1, 0], "group": 2, "offset_group": 3}
DCN = {"strides": [2, 1], "pads": [1, 0], "group": 2, "offset_scale": 1.5, "remove_center": 1}
WEIGHT, OFFSET, MASK, CONVOLVED = (4, 6, 3, 3), (2, 54, 5, 8), (2, 27, 5, 8), (2, 4, 5, 8)


class Case(NamedTuple):
    attributes: dict
    shapes: list
    # Inputs that stay float32 whatever the data's type.
    float32: tuple = ()
    int32: tuple = ()

    def inputs(self, dtype=np.float32, shapes=None):
        """The same values in every release and with every NumPy."""
        types = dict.fromkeys(self.float32, np.float32) | dict.fromkeys(self.int32, np.int32)
        return [
            (np.sin(np.arange(np.prod(shape)) * (0.37 + index)) * (3 if index in self.int32 else 1))
            .reshape(shape)
            .astype(types.get(index, dtype))
            for index, shape in enumerate(shapes or self.shapes)
        ]


CASES = {
    "GraftResize": Case(
        {**RESIZE, "optional_inputs": "size,addend"}, [IMAGE, (0, 13, 7), (2, 12, 13, 7)], (1,)
    ),
    "GraftResizeArgMax": Case({**RESIZE, "scales": [2.0, 1.5], "keepdims": 0}, [IMAGE]),
    "GraftResizeConcat": Case({"mode": "linear", "sizes": [11, 12]}, [IMAGE, (2, 5, 3, 4)]),
    "GraftResizeGrad": Case(RESIZE, [(2, 12, 13, 7), IMAGE]),
    "GraftPad": Case(PAD, [IMAGE]),
    "GraftPadGrad": Case(PAD, [(2, 12, 13, 11), IMAGE]),
    "GraftGridSample": Case(SAMPLE, [IMAGE, (2, 5, 6, 2)], (1,)),
    "GraftGridSampleGrad": Case(SAMPLE, [IMAGE, (2, 5, 6, 2), (2, 12, 5, 6)], (1,)),
    "GraftResampler": Case({}, [IMAGE, (2, 7, 2)], (1,)),
    "GraftResamplerGrad": Case({}, [IMAGE, (2, 7, 2), (2, 7, 10)], (1,)),
    "GraftCorrelation": Case(
        {**CORRELATION, "activation": "leaky_relu", "alpha": 0.125}, [IMAGE, IMAGE]
    ),
    "GraftCorrelationGrad": Case(CORRELATION, [IMAGE, IMAGE, (2, 25, 9, 10)]),
    "GraftDeformAttention": Case(
        {"points": [3, 2], "softmax": 1, "optional_inputs": "offsets,scale"},
        [(2, 26, 2, 8), (2, 7, 1, 2, 4), (2, 7, 2, 5), (0, 4, 5, 2, 3), (2, 7, 2, 5, 2), (5, 2)],
        (1, 3, 5),
    ),
    "GraftDeformAttentionGrad": Case(
        {"points": [3, 2], "shapes": [4, 5, 2, 3]},
        [(2, 26, 2, 8), (2, 7, 2, 5, 2), (2, 7, 2, 5), (2, 7, 16)],
        (1,),
    ),
    "GraftDCN": Case({**DCN, "softmax": 1}, [(2, 7, 6, 16), (2, 4, 4, 48)]),
    "GraftDCNGrad": Case(
        {**DCN, "optional_inputs": "mask"},
        [(2, 7, 6, 16), (2, 4, 4, 32), (2, 4, 4, 16), (2, 4, 4, 16)],
    ),
    "GraftDeformConv": Case(
        {**DEFORM, "activation": "relu", "optional_inputs": "bias,mask"},
        [IMAGE, WEIGHT, OFFSET, (4,), MASK],
    ),
    "GraftDeformConvGrad": Case(
        {**DEFORM, "optional_inputs": "mask"}, [IMAGE, WEIGHT, OFFSET, CONVOLVED, MASK]
    ),
    "GraftScatter": Case({"reduction": "add", "axis": 1}, [IMAGE] * 3, int32=(1,)),
    "GraftTopK": Case(
        {"axis": 1, "largest": 0, "optional_inputs": "size"}, [IMAGE, (0, 7)], (0, 1)
    ),
    "GraftDft": Case({"axis": 1, "length": 20, "inverse": 1, "onesided": 1}, [(2, 12, 9, 2)]),
    "GraftNonZero": Case({}, [(70,)], int32=(0,)),
    "GraftBarrier": Case({}, [IMAGE]),
    "GraftNms": Case(
        {"box_format": "any_corners", "iou_threshold": 0.25, "max_detections": 12},
        [(2, 9, 3), (2, 9, 4)],
        (1,),
    ),
    "GraftFrame": Case(
        {"bgr": 1, "fit": "letterbox", "filter": "pil-bicubic", "size": [8, 7], "job": "{}"},
        [(1, 3, 1, 256), (2, 9, 10, 3)],
        (1,),
    ),
    "GraftFramePoints": Case({"kind": "keypoints"}, [(2, 6, 9), (2, 5), (4, 2)], (0, 2), (1,)),
    "GraftFrameMasks": Case(
        {}, [IMAGE, (2, 12, 9), (2, 5, 4), (2, 5), (4, 2), (0, 13, 37)], (2, 4, 5), (3,)
    ),
    "GraftFrameMap": Case({}, [IMAGE, (4, 2), (0, 13, 7)], (1, 2)),
    "GraftFrameLabels": Case({}, [IMAGE, (4, 2), (0, 13, 7)], (1, 2)),
    "GraftRoiAlign": Case(
        {"output_size": [3, 2], "scales": [4.0, 2.0], "finest_scale": 0.25},
        [IMAGE, (17, 5), (2, 12, 4, 5)],
        (1,),
    ),
    "GraftGroupNorm": Case(
        {
            "groups": 3,
            "inner_activation": "silu",
            "activation": "relu",
            "optional_inputs": "addend",
        },
        [IMAGE, (12,), (12,), IMAGE],
        (1, 2),
    ),
    "GraftDepthwiseConv": Case(
        {"pads": [1, 0, 2, 1], "stride": 2, "inner_activation": "gelu", "gate": 1, "mean": 1},
        [IMAGE, (3, 3, 12), (12,)],
        (1, 2),
    ),
    "GraftConcatConv": Case(
        {"optional_inputs": "addend", "scale": 0.5, "activation": "leaky_relu", "alpha": 0.25},
        [(2, 16, 7, 9), (3, 3, 8, 24), (8,), (2, 8, 7, 9), (2, 8, 7, 9)],
        (2,),
    ),
    "GraftGlobalMean": Case({}, [IMAGE]),
    "GraftCorrelationLookup": Case(
        {"radius": 2, "optional_inputs": "query"},
        [(2, 6, 7, 8), (2, 2, 3, 5), (2, 3, 3, 8), (2, 3, 5, 8)],
        (1,),
    ),
    "GraftResizeTaps": Case(
        {"align_corners": 1, "activation": "relu"}, [IMAGE, (2, 108, 4, 5), (2, 108, 2, 2)]
    ),
    "GraftWindowAttention": Case(
        {"window": [3, 2], "shift": [1, 1], "scale": 0.25}, [(2, 4, 5, 192), (4, 2, 6, 6), (192,)]
    ),
}
