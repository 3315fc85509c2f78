"""The flags that become keywords of `build` and its like, in groups that commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer

from trtgraft.errors import InputError

Command = Callable[..., None]
Device = Literal["cuda", "cpu"]
Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
ModelOrEngine = Annotated[
    Path, typer.Argument(metavar="MODEL_OR_ENGINE", help="An ONNX file or a TensorRT engine.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
AllowHostCode = Annotated[
    bool,
    typer.Option(
        "--allow-host-code",
        help="Open an engine built with --embed-plugins. This runs code from the file.",
    ),
]


class Flag(NamedTuple):
    """`usage` is the flag and its metavar. It sets `option`, if not the one of its own name."""

    usage: str
    kind: Any
    help: str
    convert: Callable[[Any], Any] = lambda value: value
    option: str = ""

    @property
    def name(self) -> str:
        return self.usage.split()[0].removeprefix("--").replace("-", "_")


def _switch(usage: str, option: str, value: object, help: str) -> Flag:
    return Flag(usage, bool, help, lambda given: value, option)


def _shapes(usage: str, help: str) -> Flag:
    def read(texts: list[str]) -> dict[str, Any]:
        from trtgraft.building.profile import parse_shapes

        return {name: shape for text in texts for name, shape in parse_shapes(text).items()}

    return Flag(f"{usage} SHAPES", list[str], help, read)


def _numbers(usage: str, help: str) -> Flag:
    def read(text: str) -> list[float]:
        try:
            return [float(number) for number in text.split(",")]
        except ValueError:
            raise InputError(f"{usage} takes numbers such as 0.5,0.5,0.5, not {text!r}") from None

    return Flag(f"{usage} R,G,B", str, help, read)


_GROUPS = {
    "Rewriting": (
        Flag(
            "--plugins POLICY",
            Literal["auto", "all", "required", "none"],
            "Where to use plugins: where needed or faster (auto, the default), wherever one "
            "applies (all), only where needed (required), or nowhere (none).",
        ),
        Flag("--keep NAME", list[str], "A rule or a node to leave alone. May be repeated."),
        _switch("--no-fuse", "fuse", False, "Do not merge plugins with their neighbours."),
        Flag(
            "--legacy-half-pixel",
            bool,
            "Read linear Upsample and Resize of opsets 9 and 10 as half-pixel, as PyTorch meant.",
        ),
        Flag(
            "--frame ORDER:WxH",
            list[str],
            "Take a camera's bytes, as in bgr:1920x1080, and answer in its pixels. ORDER is rgb, "
            "bgr, gray or nv12. Settings may follow, as in rgb:640x480,fit=crop.",
            lambda texts: texts[0] if len(texts) == 1 else texts,
        ),
        Flag("--outputs TENSOR", list[str], "Cut the model at this tensor. May be repeated."),
        Flag(
            "--nms LAYOUT",
            str,
            "End a detector in detections. Its outputs' layout is auto, yolov8, yolov8-obb, "
            "yolov5, corners, centers, final, final-obb, final-detr, detr or detr-sigmoid. "
            "Settings may follow, as in auto,score=0.25,iou=0.45,max=100.",
        ),
    ),
    "Pictures": (
        _numbers("--mean", "Subtract this from pictures."),
        _numbers("--std", "Then divide them by this."),
        Flag("--bgr", bool, "The model takes blue first, as OpenCV reads pictures."),
    ),
    "Shapes": (
        _shapes("--min-shapes", "Smallest input shapes, as x:1x3x256x256,y:1x8, like trtexec's."),
        _shapes("--opt-shapes", "The shapes to optimise for."),
        _shapes("--max-shapes", "Largest shapes."),
    ),
    "Builder": (
        _switch("--fp16", "precision", "fp16", "Compute in float16."),
        _switch("--bf16", "precision", "bf16", "Compute in bfloat16."),
        _switch(
            "--int8",
            "precision",
            "int8",
            "Calibrate on --inputs, and compute in int8 where that is accurate and faster, and "
            "in float16 elsewhere.",
        ),
        Flag(
            "--fp32 NODE", list[str], "A node to keep in float32; * is any text. May be repeated."
        ),
        Flag(
            "--barrier TENSOR",
            list[str],
            "Stop TensorRT from fusing across this tensor. May be repeated.",
            option="barriers",
        ),
        _switch("--no-tf32", "tf32", False, "Keep float32 products exact."),
        Flag("--optimization-level N", int, "From 0, which builds soonest, to 5."),
        Flag("--workspace MIB", float, "The most scratch memory that one layer may take."),
        Flag("--aux-streams N", int, "More streams, for branches to run side by side."),
        Flag("--timing-cache FILE", Path, "Where layer timings are kept, if not in your cache."),
        _switch("--no-timing-cache", "timing_cache", None, "Time every layer afresh."),
    ),
    "Inputs": (
        Flag(
            "--inputs [NAME=]PATH",
            list[str],
            "An .npz file of arrays by input name, an .npy file, a picture, or a folder of them. "
            "May be repeated.",
        ),
    ),
    "Int8": (
        Flag(
            "--max-loss SHARE",
            float,
            "The share of confident answers that int8 may change, or an output's relative "
            "error: 0.02 by default.",
        ),
        Flag(
            "--judge OUTPUT=KIND",
            list[str],
            "Take an output for classes, detections or values, or ignore it. May be repeated.",
            lambda texts: dict(text.rpartition("=")[::2] for text in texts),
        ),
        Flag(
            "--no-int8 NODE",
            list[str],
            "A node or an operator to keep out of int8; * is any text. May be repeated.",
        ),
    ),
    "Checking": (
        Flag(
            "--check MODE",
            Literal["auto", "warn", "require", "off"],
            "Compare the engine with ONNX Runtime, and repair it if it is wrong. Refuse one that "
            "stays wrong or inconclusive (auto, the default), also one that cannot be checked "
            "(require), or only say so (warn). off skips the check.",
        ),
        Flag("--repair-seconds S", float, "How long to search for a repair: 1800, or 0 for none."),
        Flag("--tune", bool, "Time every choice of plugins, and keep the fastest that is right."),
        _switch(
            "--no-tune", "tune", False, "Do not time the engine against one with no speed-ups."
        ),
    ),
}
BUILDING = ("Rewriting", "Pictures", "Shapes", "Builder", "Inputs", "Int8")


def takes(*groups: str) -> Callable[[Command], Command]:
    """Gives a command these groups' flags. It receives those that were given as `options`."""
    flags = {flag: group for group in groups for flag in _GROUPS[group]}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {flag: arguments.pop(flag.name) for flag in flags}
            command(**arguments, options=_collected(given))

        own = inspect.signature(command, eval_str=True).parameters
        listed = [each for each in own.values() if each.name != "options"]
        listed += map(_parameter, flags, flags.values())
        run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in listed]
        )
        return run

    return decorate


def _parameter(flag: Flag, group: str) -> inspect.Parameter:
    spelling, _, metavar = flag.usage.partition(" ")
    option = typer.Option(spelling, metavar=metavar or None, help=flag.help, rich_help_panel=group)
    annotation = Annotated[flag.kind | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(
        flag.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _collected(values: dict[Flag, Any]) -> dict[str, Any]:
    setters: dict[str, Flag] = {}
    for flag, value in values.items():
        is_given = value is not None and value is not False and value != []
        if is_given and (other := setters.setdefault(flag.option or flag.name, flag)) is not flag:
            raise InputError(f"choose one of {other.usage.split()[0]} and {flag.usage.split()[0]}")
    return {option: flag.convert(values[flag]) for option, flag in setters.items()}
