"""What a plugin takes and returns. Each spec mirrors an `Operator` of the C++ library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeAlias

from onnx_patch.errors import ModelError
from onnx_patch.plugin import checks
from onnx_patch.plugin.checks import INT32_MAX, Attributes, Output
from onnx_patch.plugin.form import Input, Plugin


class Role(Enum):
    """What a port holds, which decides its type when a model goes to 16 bits."""

    DATA = "data"
    """The type of the first input."""
    POSITION = "position"
    """float32, as is the arithmetic that leads to it, even in a file that has it in 16 bits."""
    FLOAT32 = "float32"
    INT32 = "int32"
    SHAPE_ONLY = "shape_only"
    """Only its dimensions are read."""
    BYTES = "bytes"
    """0 to 255, in float32 or float16 whatever the data's type."""


class Presence(Enum):
    REQUIRED = "required"
    OPTIONAL = "optional"
    """An input that the attribute `optional_inputs` names, or an output that depends on one."""
    REPEATED = "repeated"
    """Present when there are inputs to spare."""


@dataclass(frozen=True)
class Port:
    name: str
    role: Role = Role.DATA
    presence: Presence = Presence.REQUIRED


def optional(name: str, role: Role = Role.DATA) -> Port:
    return Port(name, role, Presence.OPTIONAL)


def repeated(stem: str, most: int) -> tuple[Port, ...]:
    """One to `most` ports of data, numbered from 0."""
    more = (Port(f"{stem}{index}", presence=Presence.REPEATED) for index in range(1, most))
    return (Port(f"{stem}0"), *more)


@dataclass(frozen=True)
class Choice:
    """A string whose default is the first option."""

    options: tuple[str, ...]

    @property
    def default(self) -> str:
        return self.options[0]

    def check(self, attributes: Attributes, name: str) -> None:
        checks.choice(attributes, name, self.options)


@dataclass(frozen=True)
class Integer:
    default: int
    least: int = 0
    most: int = INT32_MAX

    def check(self, attributes: Attributes, name: str) -> None:
        checks.integer(attributes, name, self.default, self.least, self.most)


@dataclass(frozen=True)
class Integers:
    """A list as long as its default, or of any length if that is empty."""

    default: tuple[int, ...] = ()
    least: int = 0
    most: int = INT32_MAX

    def check(self, attributes: Attributes, name: str) -> None:
        length = self.default or [0] * _length(attributes[name])
        checks.integers(attributes, name, length, self.least, self.most)


@dataclass(frozen=True)
class Number:
    default: float

    def check(self, attributes: Attributes, name: str) -> None:
        checks.number(attributes, name, self.default)


@dataclass(frozen=True)
class Numbers:
    default: tuple[()] = ()

    def check(self, attributes: Attributes, name: str) -> None:
        checks.numbers(attributes[name], name, _length(attributes[name]))


@dataclass(frozen=True)
class Text:
    default: str = ""

    def check(self, attributes: Attributes, name: str) -> None:
        if not isinstance(attributes[name], str):
            raise ModelError(f"{name} is not text")


def _length(value: object) -> int:
    return len(value) if isinstance(value, list | tuple) else 1


Attribute: TypeAlias = Choice | Integer | Integers | Number | Numbers | Text

FLAG = Integer(0, most=1)
ACTIVATION: dict[str, Attribute] = {
    "activation": Choice(("none", "relu", "leaky_relu")),
    "alpha": Number(0.01),
}
"""A plugin with these attributes absorbs the Relu or LeakyRelu that follows it."""


@dataclass(frozen=True)
class Spec:
    name: str
    inputs: Sequence[Port]
    """Optional ones come last."""
    outputs: Sequence[Port]
    infer: Callable[[Plugin], list[Output]]
    """The type and shape of each result. Raises `ModelError` if the inputs do not agree."""
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    takes_integers: bool = False
    keeps_meaning: bool = False
    """It only moves or blends values, so positions that pass through it are positions still."""

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """Lists of any length have none."""
        return {name: each.default for name, each in self.attributes.items() if each.default != ()}

    @functools.cached_property
    def optional_names(self) -> list[str]:
        return [port.name for port in self.inputs if port.presence is Presence.OPTIONAL]

    def check_attributes(self, attributes: Attributes) -> None:
        for name in attributes:
            if name in self.attributes:
                self.attributes[name].check(attributes, name)

    def bind(self, plugin: Plugin) -> list[tuple[Port, Input]]:
        """Each input with its port, in the order of the plugin's node."""
        plain = [port for port in self.inputs if port.presence is not Presence.OPTIONAL]
        least = sum(port.presence is Presence.REQUIRED for port in plain)
        if not least <= len(plugin.inputs) <= len(plain):
            raise ModelError(f"it cannot take {len(plugin.inputs)} inputs")
        named = [port for port in self.inputs[len(plain) :] if port.name in plugin.optional]
        return [
            *zip(plain, plugin.inputs, strict=False),
            *((port, plugin.optional[port.name]) for port in named),
        ]


SPECS: dict[str, Spec] = {}
"""Every plugin by name. `onnx_patch.catalogue` fills it."""
