"""y = softmax(scale * q k^T + bias + mask) v, among the tokens of each padded and rolled window."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

from onnx_patch.errors import ModelError
from onnx_patch.graph.dims import differ
from onnx_patch.plugin import checks
from onnx_patch.plugin.checks import Output
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.spec import FLAG, Choice, Integers, Number, Port, Role, Spec, optional

ROLLS = ("padded", "unpadded", "unpadded_clamped")
MAX_SIDE = 1024


@dataclass(frozen=True)
class Windows:
    """The attributes that say which tokens meet. Each pair is for the height and the width."""

    window: tuple[int, ...]
    shift: tuple[int, ...] = (0, 0)
    overlap: tuple[int, ...] = (0, 0)
    pool: tuple[int, ...] = (1, 1)
    grid: int = 0
    roll: str = ROLLS[0]

    @staticmethod
    def of(plugin: Plugin) -> Windows:
        given = plugin.attributes
        if "window" not in given:
            raise ModelError("the attribute window is missing")
        window, shift, overlap, pool = (
            tuple(checks.integers(given, name, [least] * 2, least))
            for name, least in (("window", 1), ("shift", 0), ("overlap", 0), ("pool", 1))
        )
        grid, roll = checks.flag(given, "grid"), checks.choice(given, "roll", ROLLS)
        windows = Windows(window, shift, overlap, pool, grid, roll)
        if fault := windows.fault():
            raise ModelError(fault)
        if "relative" in plugin.optional and (
            windows.queries != windows.keys or given.get("cosine")
        ):
            raise ModelError("relative positions do not go with overlap, pool or cosine")
        return windows

    def fault(self) -> str | None:
        if not all(0 <= steps < side for steps, side in zip(self.shift, self.window, strict=True)):
            return f"shift {list(self.shift)} must be smaller than window {list(self.window)}"
        if any(map(operator.mod, self.window, self.pool)):
            return f"pool {list(self.pool)} must divide window {list(self.window)}"
        if any(self.shift) + any(self.overlap) + (max(self.pool) > 1) + self.grid > 1:
            return "only one of shift, overlap, pool and grid may be set"
        return None

    @property
    def queries(self) -> tuple[int, ...]:
        return tuple(map(operator.floordiv, self.window, self.pool))

    @property
    def keys(self) -> tuple[int, ...]:
        return tuple(side + 2 * more for side, more in zip(self.window, self.overlap, strict=True))


def _outputs(plugin: Plugin) -> list[Output]:
    (qkv, bias, fill), windows = plugin.inputs, Windows.of(plugin)
    batch, *image, channels = checks.shape_of(qkv, 4, "qkv")
    tables, heads, rows, pitch = checks.shape_of(bias, 4, "the bias")
    if differ(rows, 1) or differ(pitch, 1):
        pitch = max(pitch, math.prod(windows.keys)) if isinstance(pitch, int) else pitch
        checks.expect_shape(bias, (tables, heads, math.prod(windows.queries), pitch), "the bias")
    if "scales" in plugin.optional:
        checks.expect_shape(plugin.optional["scales"], (heads,), "the scales")
    checks.expect_shape(fill, (channels,), "the fill")
    if differ(tables, 1) and differ(tables, 4):
        raise ModelError(f"the bias has {tables} tables, but must have 1 or 4")
    if heads == 0 or differ(channels % (3 * heads), 0):
        raise ModelError(f"{channels} channels are not queries, keys and values of {heads} heads")
    data = list(plugin.inputs)
    if "relative" in plugin.optional:
        data.append(plugin.optional["relative"])
        shape = (2 * sum(windows.window) - 2, channels // (3 * heads))
        checks.expect_shape(data[-1], shape, "the relative positions")
    pooled = map(operator.floordiv, image, windows.pool)
    return [(checks.common_type(data), (batch, *pooled, channels // 3))]


SPECS = (
    Spec(
        "GraftWindowAttention",
        [
            Port("qkv"),
            Port("bias"),
            Port("fill"),
            optional("scales", Role.FLOAT32),
            optional("relative"),
        ],
        [Port("y")],
        _outputs,
        {
            "window": Integers((1, 1), 1, MAX_SIDE),
            "shift": Integers((0, 0), 0, MAX_SIDE),
            "overlap": Integers((0, 0), 0, MAX_SIDE),
            "pool": Integers((1, 1), 1, MAX_SIDE),
            "grid": FLAG,
            "roll": Choice(ROLLS),
            "scale": Number(1.0),
            "mask": Number(0.0),
            "cosine": FLAG,
            "epsilon": Number(1e-12),
        },
    ),
)
