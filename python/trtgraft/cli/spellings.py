"""Flags as trtexec and Polygraphy spell them. As real options they would double the help."""

import re
from collections.abc import Sequence

_FLAGS = {
    "--minShapes": "--min-shapes",
    "--optShapes": "--opt-shapes",
    "--maxShapes": "--max-shapes",
    "--shapes": "--opt-shapes",
    "--saveEngine": "--output",
    "--loadEngine": "--engine",
    "--noTF32": "--no-tf32",
    "--builderOptimizationLevel": "--optimization-level",
    "--maxAuxStreams": "--aux-streams",
    "--timingCacheFile": "--timing-cache",
    "--trt-min-shapes": "--min-shapes",
    "--trt-opt-shapes": "--opt-shapes",
    "--trt-max-shapes": "--max-shapes",
}
_SHAPE_FLAGS = ("--min-shapes", "--opt-shapes", "--max-shapes")
_BRACKETED_SHAPE = re.compile(r"[^-].*:\[[\d, ]*\]")


def rewrite(arguments: Sequence[str]) -> list[str]:
    """The same arguments in trtgraft's own spelling."""
    ours: list[str] = []
    for index, argument in enumerate(arguments):
        flag, equals, value = argument.partition("=")
        if argument == "--":
            return [*ours, *arguments[index:]]
        if flag == "--onnx":
            ours += [value] if equals else []
        elif argument == "--verbose":
            # It belongs to no one command, and is taken after any.
            ours.insert(0, argument)
        elif len(ours) > 1 and ours[-2] in _SHAPE_FLAGS and _BRACKETED_SHAPE.fullmatch(argument):
            # Polygraphy lists several shapes after one flag.
            ours += [ours[-2], argument]
        else:
            ours.append(_FLAGS.get(flag, flag) + equals + value)
    return ours
