"""Says why a model got no engine: everything that is known to be in its way, at once."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from onnx_patch import PatchResult
from onnx_patch.catalogue import import_graph
from onnx_patch.passes.bounded import walk as bounded
from onnx_patch.passes.ends import outputs
from onnx_patch.report import Obstacle, describe_obstacles
from onnx_patch.target import Options, Target
from trtgraft.errors import BuildError
from trtgraft.tensorrt import TensorRT

UNCOMPILED = re.compile(r"could not find any implementation for node (.*)", re.IGNORECASE)
# What TensorRT wraps around the sentence that says something, from the outside in.
_WRAPPING = tuple(
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"Error Code \d+: [\w ]+ \((.*)\)",
        r"(.*?) In \w+ at \S+:\d+",
        r'&& "(.*?)"',
        r"Assertion failed: .*?: (.*)",
        r"(?:CHECK\(.*?\)|Assertion .*?) failed\.(.*)",
    )
)
_NO_SENTENCE = re.compile(r"Assertion failed|Invalid Node|\W*\w*\W*$")
_MOST_SUGGESTED = 16
_UNEXPLAINED = "it gives no reason"
# With no GPU, RTX reports the driver's absence whenever it makes one of its own plugins.
_ECHO = re.compile(r"Cuda Error|CUDA driver|ModelImporter\.cpp", re.IGNORECASE)


def refuse_misread(tensorrt: TensorRT, prepared: PatchResult) -> None:
    if any(obstacle.silent for obstacle in prepared.report.obstacles):
        raise _failure(f"{tensorrt} would give wrong values", _known(tensorrt, prepared), [])


def parse_failure(
    tensorrt: TensorRT, prepared: PatchResult, started: float, errors: Sequence[Any], thrown: str
) -> BuildError:
    known, logged = _known(tensorrt, prepared), tensorrt.log.all_since(started)
    named = {obstacle.node for obstacle in known}
    reasons = [text for text in (*logged, thrown) if not _ECHO.search(text)]
    others: dict[str, Obstacle] = {}
    for error in errors:
        if (node := _node_of(error, prepared.model)) and node[0] not in named:
            # One of our plugins logs its own reason, under its name.
            own = [text for text in reasons if text.startswith(f"{node[1]}: ")]
            why = _sentence([*own, error.desc(), *reasons])
            # The node that reads a refused input fails too, with no reason of its own.
            if why != _UNEXPLAINED or all(obstacle.op_type for obstacle in known):
                others.setdefault(node[0], Obstacle(*node, f"The parser refuses it: {why}", ""))
    raw = [*(error.desc() for error in errors), thrown, *logged]
    why = "" if known or others else _sentence([*(error.desc() for error in errors), *reasons])
    return _failure(f"{tensorrt} could not read the model", known, raw, [*others.values()], why)


def build_failure(tensorrt: TensorRT, prepared: PatchResult, started: float) -> BuildError:
    known, logged = _known(tensorrt, prepared), tensorrt.log.all_since(started)
    if known:
        why = ""
    elif region := UNCOMPILED.search("\n".join(logged)):
        names = re.sub(r"^\{ForeignNode\[|[\]}.)\s]*$", "", region[1].split(" In ")[0])
        why = f"it has no kernel for the nodes {names!r}. A --barrier between them may help"
    else:
        why = _sentence(logged)
    return _failure(f"{tensorrt} could not build the model", known, logged, why=why)


def _failure(
    heading: str,
    known: Sequence[Obstacle],
    raw: Sequence[str],
    others: Sequence[Obstacle] = (),
    why: str = "",
) -> BuildError:
    message = (
        f"{heading}: {why}." if why else f"{heading}:\n{describe_obstacles([*known, *others])}"
    )
    nodes = [obstacle.node for obstacle in (*known, *others) if obstacle.op_type]
    return BuildError(message, "\n".join(dict.fromkeys(filter(None, raw))), known, nodes)


@contextlib.contextmanager
def suggesting_outputs(
    original: onnx.ModelProto, prepared: PatchResult, options: Options
) -> Iterator[None]:
    """Adds to a failure the `--outputs` that cut the model before the nodes that it blames."""
    try:
        yield
    except BuildError as error:
        stops = [e for e in prepared.report.entries if e.rule == bounded.RULE and not e.replaced]
        blamed = {*error.nodes, *(entry.node for entry in stops)}
        doubts = [Obstacle(e.node, e.op_type, e.reason, "") for e in stops]
        doubts = [each for each in doubts if each.node not in error.nodes]
        lines = ["These may be the cause:", describe_obstacles(doubts)] if doubts else []
        if blamed:
            graph = import_graph(original)
            list(outputs.cut(graph, Target(options)))
            if 0 < len(names := outputs.before(graph, blamed)) <= _MOST_SUGGESTED:
                flags = " ".join(f"--outputs {shlex.quote(name)}" for name in names)
                lines.append(f"To build the part before, and do the rest yourself, add: {flags}")
        error.args = ("\n".join([str(error), *lines]),)
        raise


def _known(tensorrt: TensorRT, prepared: PatchResult) -> list[Obstacle]:
    """An operator that a loaded plugin supplies is no obstacle."""
    registry = tensorrt.module.get_plugin_registry()
    creators = registry.plugin_creator_list if tensorrt.release.is_8_6 else registry.all_creators
    supplied = {creator.name for creator in creators if not onnx.defs.has(creator.name)}
    return [obstacle for obstacle in prepared.report.obstacles if obstacle.op_type not in supplied]


def _node_of(error: Any, model: onnx.ModelProto) -> tuple[str, str] | None:
    """Its name and its operator."""
    if hasattr(error, "node_name"):
        return (error.node_name(), error.node_operator()) if error.node_operator() else None
    # 8.6 gives an input's index in the same way.
    if error.func() != "importInput" and 0 <= error.node() < len(model.graph.node):
        node = model.graph.node[error.node()]
        return node.name, node.op_type
    return None


def _sentence(texts: Sequence[str]) -> str:
    """The first reason that is in words."""
    for text in texts:
        for pattern in _WRAPPING:
            text = found[1] if (found := pattern.search(text)) else text
        if not _NO_SENTENCE.match(text):
            return " ".join(text.split()).rstrip(".!?")
    return _UNEXPLAINED
