"""Times NMS alone in an engine, in fp16: python -m benchmarks.nms

Each node is built twice: as it is, which gives NVIDIA's EfficientNMS_TRT or TensorRT's own layer,
and with trtgraft's plugin. The scores are those of `benchmarks.scenes`.
"""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

import trtgraft
from benchmarks.scenes import crowds
from trtgraft import cuda
from trtgraft.tensorrt import find_tensorrt

BOXES, CLASSES, KEPT, IOU = 8400, 80, 100, 0.65
HALF, INT32, INT64 = onnx.TensorProto.FLOAT16, onnx.TensorProto.INT32, onnx.TensorProto.INT64


def efficient(threshold: float) -> tuple[list[onnx.NodeProto], dict[str, int]]:
    outputs = {"count": INT32, "found": HALF, "confidence": HALF, "labels": INT32}
    node = helper.make_node(
        "EfficientNMS_TRT",
        ["boxes", "scores"],
        list(outputs),
        domain="TRT",
        score_threshold=threshold,
        iou_threshold=IOU,
        max_output_boxes=KEPT,
        background_class=-1,
        score_activation=0,
        box_coding=0,
    )
    return [node], outputs


def standard(threshold: float) -> tuple[list[onnx.NodeProto], dict[str, int]]:
    settings = {"most": np.int64(KEPT), "iou": np.float32(IOU), "least": np.float32(threshold)}
    nodes = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array([value])))
        for name, value in settings.items()
    ]
    nodes += [
        helper.make_node("Cast", [name], [f"{name}32"], to=onnx.TensorProto.FLOAT)
        for name in ("boxes", "scores")
    ]
    nodes.append(helper.make_node("NonMaxSuppression", ["boxes32", "scores32", *settings], ["y"]))
    return nodes, {"y": INT64}


NODES = {"EfficientNMS_TRT": efficient, "NonMaxSuppression": standard}


def model_of(op_type: str, threshold: float, feeds: dict[str, NDArray[Any]]) -> onnx.ModelProto:
    nodes, results = NODES[op_type](threshold)
    inputs = [helper.make_tensor_value_info(name, HALF, x.shape) for name, x in feeds.items()]
    outputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in results.items()]
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("TRT", 1)]
    graph = helper.make_graph(nodes, op_type, inputs, outputs)
    return helper.make_model(graph, opset_imports=imports, ir_version=9)


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=Path, default=scratch, help="keep and reuse engines here")
    parser.add_argument("--level", type=int, default=3, help="TensorRT's optimisation level")
    options = parser.parse_args()
    options.engines.mkdir(parents=True, exist_ok=True)
    print(f"{cuda.device_info().name}, {find_tensorrt()}\n")
    print("| Node | Batch | Threshold | TensorRT ms | Plugin ms | Speed-up |")
    print("| --- | --- | --- | --- | --- | --- |")
    for batch in (1, 16):
        boxes, scores = (each.astype(np.float16) for each in crowds(batch, BOXES, CLASSES))
        for op_type, threshold in itertools.product(NODES, (0.25, 0.001)):
            laid_out = scores.transpose(0, 2, 1) if op_type == "NonMaxSuppression" else scores
            feeds, times = {"boxes": boxes, "scores": np.ascontiguousarray(laid_out)}, []
            for plugins in ("none", "all"):
                path = options.engines / f"{op_type}_{batch}_{threshold}_{plugins}.engine"
                if not path.exists():
                    model = model_of(op_type, threshold, feeds)
                    settings = {"precision": "fp16", "optimization_level": options.level}
                    trtgraft.build(
                        model, path, plugins=plugins, check="off", timing_cache=None, **settings
                    )
                with trtgraft.Session(path) as session:
                    times.append(statistics.median(session.time(feeds, 0.05)))
            cells = [f"{ms:.4f}" for ms in times] + [f"{times[0] / times[1]:.1f}x"]
            print(f"| {op_type} | {batch} | {threshold} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="trtgraft-") as temporary:
        main(Path(temporary))
