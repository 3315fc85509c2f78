"""Starts a model at a camera's bytes: each picture input gives way to a frame of any size."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnx_patch.colours import levels
from onnx_patch.errors import ModelError
from onnx_patch.graph.dims import named
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import DATA_TYPES, FLOAT16, FLOAT32, Tensor
from onnx_patch.graph.messages import tensor_type
from onnx_patch.graph.profile import Profile
from onnx_patch.graph.protos import Dimension, declared_shape, fed_inputs
from onnx_patch.ops.frame.spec import CHOICES, FILL, FRAME, MAX_SIDE
from onnx_patch.passes.ends.metadata import Metadata, job_of, record
from onnx_patch.passes.ends.settings import Setting, read_setting
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.nodes import add_results
from onnx_patch.plugin.spec import Choice
from onnx_patch.report import Entry
from onnx_patch.target import Options, Target

_SETTINGS: dict[str, Setting] = {
    **{name: CHOICES[name] for name in ("fit", "filter", "matrix", "range")},
    "fill": (int, 0, 255),
    "crop": (float, 0.1, 1),
    "maps": Choice(("none", "values", "labels")),
}
# The settings that mean something only beside another.
_NEEDS = {
    "fill": ("fit", "letterbox"),
    "crop": ("fit", "crop"),
    "matrix": ("order", "nv12"),
    "range": ("order", "nv12"),
}
_NV12 = {name: CHOICES[name].options[0] for name in ("matrix", "range")}
_FORM = re.compile(r"(?:(?P<input>[^,]+)=)?(?P<order>\w+):(?P<w>\d{1,9})[xX](?P<h>\d{1,9})(,.*)?")


@dataclass(frozen=True)
class _Request:
    input: str | None
    width: int
    height: int
    settings: Mapping[str, Any]
    """The order, and whatever else was given."""

    @classmethod
    def parse(cls, text: str) -> _Request:
        form = _FORM.fullmatch(str(text).strip())
        if not form:
            raise ModelError(f"--frame takes ORDER:WxH, as in bgr:1920x1080, not {text!r}")
        width, height = int(form["w"]), int(form["h"])
        settings = {"order": read_setting("--frame", "ORDER", form["order"], CHOICES["order"])}
        if not 1 <= min(width, height) <= max(width, height) <= MAX_SIDE:
            raise ModelError(f"--frame: the sides go from 1 to {MAX_SIDE}, not {width}x{height}")
        if form["order"] == "nv12" and (width % 2 or height % 2):
            raise ModelError(f"--frame: an NV12 frame has even sides, not {width}x{height}")
        for part in (form[5] or "").split(",")[1:]:
            name, _, value = part.strip().partition("=")
            if name not in _SETTINGS:
                raise ModelError(f"--frame has the settings {', '.join(_SETTINGS)}, not {part!r}")
            settings[name] = read_setting("--frame", name, value, _SETTINGS[name])
        return cls(form["input"], width, height, settings)


def _requests(model: onnx.ModelProto, options: Options) -> dict[str, _Request]:
    """By the name of the picture's input."""
    shapes = {value.name: declared_shape(value) for value in fed_inputs(model.graph)}
    listed = ", ".join(f"'{name}' {list(shape or ())}" for name, shape in shapes.items())
    pictures = [name for name, shape in shapes.items() if shape is None or len(shape) == 4]
    found: dict[str, _Request] = {}
    for text in [options.frame] if isinstance(options.frame, str) else options.frame or ():
        request = _Request.parse(text)
        names = [name for name in pictures if request.input in (None, name)]
        if len(names) != 1 or names[0] in found:
            raise ModelError(
                f"--frame {text} needs an input of its own with four axes, and the model has "
                f"{listed}. Among several, name each, as in --frame INPUT=bgr:1920x1080"
            )
        found[names[0]] = request
    return found


def _channel_axis(name: str, shape: tuple[Dimension, ...]) -> int:
    """Three channels beat one."""
    for count in (3, 1):
        for axis in (1, 3):
            if len(shape) == 4 and shape[axis] == count:
                return axis
    raise ModelError(
        f"--frame: '{name}' {list(shape)} is not [N, C, H, W] or [N, H, W, C] with 1 or 3 "
        f"channels. If its shape is open, give it, as in --opt-shapes {name}:1x3x640x640"
    )


def refuse_second_frames(model: onnx.ModelProto, options: Options) -> None:
    is_asked = options.frame or options.bgr or options.mean is not None or options.std is not None
    if is_asked and "frames" in job_of({e.key: e.value for e in model.metadata_props}):
        raise ModelError("the model takes frames already: leave out --frame, --mean, --std, --bgr")


def with_fixed_pictures(model: onnx.ModelProto, options: Options, profile: Profile) -> Profile:
    """Frames of any size are fitted to one, so the network behind them is static but for N."""
    requests, fixed = _requests(model, options), dict(profile)
    for value in (each for each in fed_inputs(model.graph) if each.name in requests):
        name = value.name
        if name in profile:
            if len({corner[1:] for corner in profile[name]}) > 1:
                raise ModelError(
                    f"--frame fits every frame to one size, so of '{name}' only the batch may "
                    "differ between --min-shapes, --opt-shapes and --max-shapes"
                )
            continue
        shape = declared_shape(value) or ()
        size = Metadata.read({e.key: e.value for e in model.metadata_props}).size or (None, None)
        hints = (1, 0, *size) if _channel_axis(name, shape) == 1 else (1, *size, 0)
        extents = [d if isinstance(d, int) else hint for d, hint in zip(shape, hints, strict=True)]
        if None in extents:
            example = "x".join(str(extent or 640) for extent in extents)
            raise ModelError(
                f"--frame needs the size that the network works at, as in --opt-shapes "
                f"{name}:{example}"
            )
        usual = tuple(extent or 0 for extent in extents)
        fixed[name] = (usual, usual, usual)
    return fixed


def prepend(graph: Graph, target: Target) -> Iterator[Entry]:
    requests, metadata = _requests(graph.model, target.options), Metadata.read(graph.metadata)
    frames = {}
    for name, request in requests.items():
        picture = next(tensor for tensor in graph.main.inputs if tensor.name == name)
        if graph.is_output(picture) or not graph.is_read(picture):
            raise ModelError(f"--frame: the model does not compute anything from '{name}'")
        settings, assumed = _settings(request, metadata)
        graph.work_in_main("frame")
        frame = _replace_input(graph, picture, request, keeps_name=len(requests) > 1)
        told = _fit(graph, frame, picture, settings, target.options)
        frames[frame.name] = settings | {"shapes": graph.profile[frame.name]}
        for reason in (told, assumed):
            if reason:
                yield Entry(name, "input", "", True, reason, FRAME, ())
    if frames:
        record(graph, task=metadata.task, names=metadata.names, frames=frames)


def _settings(request: _Request, metadata: Metadata) -> tuple[dict[str, Any], str]:
    """All that apply, and a sentence about those that were not given."""
    given, task = request.settings, metadata.task
    fit = "stretch" if task in (None, "depth") or metadata.is_detr else "letterbox"
    fit = given.get("fit", "crop" if task == "classify" else fit)
    is_opencv = fit == "letterbox" or task not in (None, "classify")
    usual = {"fit": fit, "filter": "linear" if is_opencv else "pil-bilinear"}
    settings = usual | {"fill": FILL.default, "crop": 1.0, **_NV12} | dict(given)
    for name, (other, value) in _NEEDS.items():
        if settings[other] != value:
            if name in given:
                raise ModelError(f"--frame: {name} applies only to {value}, not {settings[other]}")
            del settings[name]
    if task in ("semantic", "depth"):
        settings.setdefault("maps", "labels" if task == "semantic" else "values")
    assumed = ", ".join(f"{name}={value}" for name, value in settings.items() if name not in given)
    why = f", as the metadata names the task {task}" if task else ""
    return settings, f"assumed {assumed}{why}" if assumed else ""


def _replace_input(graph: Graph, picture: Tensor, request: _Request, *, keeps_name: bool) -> Tensor:
    old, order = picture.name, request.settings["order"]
    name = old if keeps_name or old == "frame" else graph.tensor_names.fresh("frame")
    picture.name = graph.tensor_names.fresh("frame/picture") if name == old else old

    def shape(batch: Any, height: Any, width: Any) -> tuple[Any, ...]:
        if order == "nv12":
            return (batch, height * 3 // 2 if isinstance(height, int) else height, width)
        return (batch, height, width, 1 if order == "gray" else 3)

    sides = (named(f"{name}_rows"), named(f"{name}_columns"))
    frame = gs.Variable(name, np.dtype(np.uint8), shape(picture.shape[0], *sides))
    least, most = 2 if order == "nv12" else 1, max(request.width, request.height)
    profile = dict(graph.profile)
    low, usual, high = (corner[0] for corner in profile.pop(old))
    corners = (
        shape(low, least, least),
        shape(usual, request.height, request.width),
        shape(high, most, most),
    )
    graph.profile = profile | {name: corners}
    for side, extent in zip(sides, corners[1][1:], strict=False):
        graph.usual.bind(side, extent)

    graph.main.inputs = [frame if tensor is picture else tensor for tensor in graph.main.inputs]
    del graph.declared_inputs[old], graph.facts.declared[old]
    declared = onnx.helper.make_value_info(name, tensor_type(frame, lambda symbol: symbol.name))
    graph.declared_inputs[name] = graph.facts.declared[name] = declared
    return frame


def _fit(
    graph: Graph, frame: Tensor, picture: Tensor, settings: Mapping[str, Any], options: Options
) -> str:
    """Computes the picture from the frame, and says how."""
    axis = _channel_axis(picture.name, tuple(picture.shape))
    size = picture.shape[2:] if axis == 1 else picture.shape[1:3]
    channels = picture.shape[axis]
    table, told = levels(picture.name, picture.dtype, channels, options.mean, options.std)
    table = table[None, :, None].astype(picture.dtype if picture.dtype in DATA_TYPES else FLOAT32)
    attributes = {key: settings[key] for key in (*CHOICES, "fill") if key in settings}
    attributes |= {"size": tuple(size), "bgr": int(options.bgr)}
    if "crop" in settings:
        attributes["cover"] = tuple(math.floor(side / settings["crop"]) for side in size)
    # TensorRT takes bytes only into a Cast. In float16 they are exact, and half as much to move.
    widened = Expression(graph, frame).cast(FLOAT32 if options.precision == "fp32" else FLOAT16)
    plugin = Plugin(FRAME, (graph.add_constant(table), widened.tensor), attributes)
    fitted = Expression(graph, add_results(graph, plugin)[0])
    fitted = fitted if axis == 1 else fitted.transpose(0, 2, 3, 1)
    graph.redefine(picture, fitted.cast(picture.dtype).tensor)
    colours = "grey" if channels == 1 else "BGR" if options.bgr else "RGB"
    return f"'{frame.name}' ({settings['order']}) becomes {size[1]}x{size[0]} {colours}, {told}"
