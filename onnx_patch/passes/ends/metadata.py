"""What a file says that it is for, and the record of that which goes into its engine."""

from __future__ import annotations

import ast
import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnx_patch.graph.editing import Graph
from onnx_patch.ops.frame.spec import FRAME

JOB_KEY = "trtgraft.job"
DETECTION_TASKS = ("detect", "segment", "pose", "obb")
_TASKS = (*DETECTION_TASKS, "classify", "semantic", "depth")


@dataclass(frozen=True)
class Metadata:
    """As Ultralytics' exporter writes it. What is missing or unreadable is empty."""

    task: str | None
    names: tuple[str, ...]
    size: tuple[int, ...]
    keypoints: tuple[int, ...]
    """How many there are, and the values of each."""
    is_final: bool
    """Whether the rows need no NMS."""
    is_detr: bool

    @classmethod
    def read(cls, texts: Mapping[str, str]) -> Metadata:
        names, arguments = _literal(texts, "names", dict), _literal(texts, "args", dict)
        task = texts["task"] if texts.get("task") in _TASKS else None
        is_detr = "DETR" in texts.get("head", "")
        return cls(
            task,
            tuple(str(names.get(index, index)) for index in range(len(names))),
            _pair(texts, "imgsz"),
            _pair(texts, "kpt_shape"),
            is_detr or texts.get("end2end") == "True" or arguments.get("nms") is True,
            is_detr,
        )


def value_of(text: str) -> Any:
    """Ultralytics writes each value as Python prints it."""
    with contextlib.suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        if text.startswith(("[", "{", "(")) or text.isdigit() or text in ("True", "False"):
            return ast.literal_eval(text)
    return text


def _literal(texts: Mapping[str, str], key: str, kind: type) -> Any:
    value = value_of(texts.get(key, ""))
    return value if isinstance(value, kind) else kind()


def _pair(texts: Mapping[str, str], key: str) -> tuple[int, ...]:
    values = _literal(texts, key, list)
    return tuple(values) if [type(v) is int and v > 0 for v in values] == [True, True] else ()


def job_of(metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        value = json.loads(metadata.get(JOB_KEY, ""))
    except (RecursionError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def record(graph: Graph, **fields: Any) -> None:
    """An engine keeps no metadata, so the first frame's plugin holds a copy."""
    job = job_of(graph.metadata) | fields
    text = graph.metadata[JOB_KEY] = json.dumps(job, separators=(",", ":"))
    if node := next((n for n in graph.main.nodes if n.op == FRAME and not n.removed), None):
        node.attrs["job"] = f"{JOB_KEY}:{text}"
