"""Symbolic extents: integer polynomials over the dimensions that only a run decides.

Two dims compare equal only when they are equal for every input that is not empty. Unequal dims
may still coincide at run time.
"""

from __future__ import annotations

import hashlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

_Monomial: TypeAlias = tuple[str, ...]
_MAX_TERMS = 12
_MAX_DEGREE = 8
_MAX_DIVISOR = 1 << 31
_MAX_COEFFICIENT = 1 << 64
# The first character of an atom says where it came from.
_NAMED, _UNSIGNED, _SIGNED = "$", "#", "~"


class _Floor(str):
    """The atom `numerator // divisor`, which remembers both so that nested floors can merge."""

    numerator: Dim
    divisor: int
    least: int


class _Derived(str):
    """An atom that is opaque to algebra, but has a value once its operands have."""

    function: Callable[[int, int], int]
    operands: tuple[Dim, Dim]


@dataclass(frozen=True, repr=False)
class Symbol:
    """A polynomial that is not a plain integer."""

    terms: tuple[tuple[_Monomial, int], ...]

    @property
    def name(self) -> str | None:
        """The model's own name for this dimension, if it has one."""
        (atoms, coefficient), *others = self.terms
        plain = not others and coefficient == 1 and len(atoms) == 1
        return atoms[0][1:] if plain and atoms[0][0] == _NAMED else None

    def __repr__(self) -> str:
        return self.name or "?"

    def __add__(self, other: Dim) -> Dim:
        total = dict(self.terms)
        for atoms, coefficient in _terms(other):
            total[atoms] = total.get(atoms, 0) + coefficient
        return _polynomial(total)

    def __mul__(self, other: Dim) -> Dim:
        total: dict[_Monomial, int] = {}
        for left, a in self.terms:
            for right, b in _terms(other):
                atoms = tuple(sorted(left + right))
                total[atoms] = total.get(atoms, 0) + a * b
        return _polynomial(total)

    def __radd__(self, other: int) -> Dim:
        return self + other

    def __rmul__(self, other: int) -> Dim:
        return self * other

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        if isinstance(other, int) and other > 0:
            rest = _polynomial({atoms: value % other for atoms, value in self.terms})
            return rest if isinstance(rest, int) else _derived(operator.mod, rest, other)
        return _derived(operator.mod, self, other, signed=not is_nonnegative(other))

    def __rmod__(self, other: int) -> Dim:
        return _derived(operator.mod, other, self, signed=not is_nonnegative(self))


Dim: TypeAlias = int | Symbol
Shape: TypeAlias = tuple[Dim, ...]


def named(name: str) -> Symbol:
    """The dimension that the model calls `name`."""
    return Symbol((((_NAMED + name,), 1),))


def opaque(*description: Dim | str | float, signed: bool = False) -> Symbol:
    """A value about which nothing is known, except that equal descriptions give equal values."""
    parts = [part.terms if isinstance(part, Symbol) else part for part in description]
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=10).hexdigest()
    return Symbol(((((_SIGNED if signed else _UNSIGNED) + digest,), 1),))


def is_static(dims: Iterable[Dim] | None) -> bool:
    return dims is not None and all(isinstance(dim, int) for dim in dims)


def differ(a: Dim, b: Dim) -> bool:
    """Whether the two are unequal for every input."""
    difference = a - b
    return isinstance(difference, int) and difference != 0


def is_nonnegative(dim: Dim) -> bool:
    return not has_unknown_sign(dim) and all(value >= 0 for _, value in _terms(dim))


def has_unknown_sign(dim: Dim) -> bool:
    """Whether the dim is built from anything but extents."""
    return any(atom[0] == _SIGNED for atoms, _ in _terms(dim) for atom in atoms)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def minimum(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(a - b):
        return b
    if is_nonnegative(b - a):
        return a
    return _derived(min, a, b, signed=not (is_nonnegative(a) and is_nonnegative(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(a - b):
        return a
    if is_nonnegative(b - a):
        return b
    return _derived(max, a, b, signed=not (is_nonnegative(a) or is_nonnegative(b)))


def truncating_divide(a: Dim, b: Dim) -> Dim:
    """ONNX's integer Div, which rounds toward zero."""
    if isinstance(a, int) and isinstance(b, int):
        return _truncated(a, b)
    if (least := _least(a)) is not None and least >= 0 and is_nonnegative(b):
        return a // b
    quotient = _exact_quotient(a, b)
    return _derived(_truncated, a, b, signed=True) if quotient is None else quotient


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _derived(function: Callable[[int, int], int], a: Dim, b: Dim, signed: bool = False) -> Symbol:
    atom = _Derived(_atom(opaque(function.__name__, a, b, signed=signed)))
    atom.function, atom.operands = function, (a, b)
    return Symbol((((atom,), 1),))


def _atom(symbol: Symbol) -> str:
    (((atom,), _),) = symbol.terms
    return atom


class Valuation:
    """What dims come to at one size of the model's inputs."""

    def __init__(self) -> None:
        self._atoms: dict[str, int] = {}

    def bind(self, extent: Symbol, value: int) -> None:
        """Give an axis of an input its value."""
        self._atoms[_atom(extent)] = value

    def __call__(self, dim: Dim) -> int | None:
        """None for a dim that depends on anything else, such as a tensor's values."""
        try:
            return self._value(dim)
        except (KeyError, ZeroDivisionError, RecursionError):
            return None

    def _value(self, dim: Dim) -> int:
        return sum(factor * math.prod(map(self._of_atom, atoms)) for atoms, factor in _terms(dim))

    def _of_atom(self, atom: str) -> int:
        if atom not in self._atoms and isinstance(atom, _Floor):
            self._atoms[atom] = self._value(atom.numerator) // atom.divisor
        elif atom not in self._atoms and isinstance(atom, _Derived):
            self._atoms[atom] = atom.function(*map(self._value, atom.operands))
        return self._atoms[atom]


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """The dim with other dims in place of some extents, simplified as far as those allow."""
    known = {_atom(extent): value for extent, value in values.items()}
    functions: dict[object, Callable[[Dim, Dim], Dim]] = {
        min: minimum,
        max: maximum,
        operator.mod: _remainder,
        operator.floordiv: operator.floordiv,
        _truncated: truncating_divide,
    }

    def of_atom(atom: str) -> Dim:
        if atom not in known and isinstance(atom, _Floor):
            known[atom] = of_dim(atom.numerator) // atom.divisor
        elif atom not in known and isinstance(atom, _Derived):
            known[atom] = functions[atom.function](*map(of_dim, atom.operands))
        return known.get(atom, Symbol((((atom,), 1),)))

    def of_dim(dim: Dim) -> Dim:
        return sum(factor * product(map(of_atom, atoms)) for atoms, factor in _terms(dim))

    try:
        return of_dim(dim)
    except ZeroDivisionError:
        return opaque("undefined", dim, signed=True)


def split(dim: Dim) -> tuple[str, Dim, Dim] | None:
    """The ONNX operator that gives the dim, and its operands. None for a number or an extent."""
    if isinstance(dim, int):
        return None
    *others, (atoms, coefficient) = dim.terms
    if others:
        return "Add", _polynomial(dict(others)), Symbol(((atoms, coefficient),))
    if coefficient != 1:
        return "Mul", Symbol(((atoms, 1),)), coefficient
    if len(atoms) > 1:
        return "Mul", Symbol(((atoms[:1], 1),)), Symbol(((atoms[1:], 1),))
    # Div rounds toward zero, which is down only for what is not negative.
    (atom,) = atoms
    if isinstance(atom, _Floor) and atom[0] != _SIGNED:
        return "Div", atom.numerator, atom.divisor
    ops: dict[object, str] = {min: "Min", max: "Max", operator.mod: "Mod", _truncated: "Div"}
    if isinstance(atom, _Derived) and atom.function in ops:
        return ops[atom.function], *atom.operands
    return None


def _remainder(a: Dim, b: Dim) -> Dim:
    fitting = (c for c in (a, a + b) if is_nonnegative(c) and is_nonnegative(b - c - 1))
    return next(fitting, a % b)


def _least(dim: Dim) -> int | None:
    """A lower bound, given that no input is empty."""
    if has_unknown_sign(dim) or any(atoms and value < 0 for atoms, value in _terms(dim)):
        return None
    return sum(
        value * math.prod(a.least if isinstance(a, _Floor) else a[0] == _NAMED for a in atoms)
        for atoms, value in _terms(dim)
    )


def _terms(dim: Dim) -> tuple[tuple[_Monomial, int], ...]:
    return dim.terms if isinstance(dim, Symbol) else (((), int(dim)),)


def _polynomial(coefficients: Mapping[_Monomial, int]) -> Dim:
    terms = tuple(sorted(term for term in coefficients.items() if term[1]))
    if not any(atoms for atoms, _ in terms):
        return terms[0][1] if terms else 0
    symbol = Symbol(terms)
    if len(terms) > _MAX_TERMS or any(
        len(atoms) > _MAX_DEGREE or abs(value) > _MAX_COEFFICIENT for atoms, value in terms
    ):
        return opaque(symbol, signed=not is_nonnegative(symbol))
    return symbol


def _exact_quotient(a: Dim, b: Dim) -> Dim | None:
    if a == b:
        return 1
    (factors, divisor), *others = _terms(b)
    if divisor == 0:
        return None
    if others:
        first = _polynomial({factors: divisor})
        parts = (_exact_quotient(_polynomial(dict([term])), first) for term in _terms(a))
        return next((part for part in parts if part is not None and part * b == a), None)
    quotient = {}
    for atoms, coefficient in _terms(a):
        if coefficient % divisor or Counter(factors) - Counter(atoms):
            return None
        rest = Counter(atoms) - Counter(factors)
        quotient[tuple(sorted(rest.elements()))] = coefficient // divisor
    return _polynomial(quotient)


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if (quotient := _exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, int) and b > 0:
        whole = _polynomial({atoms: value // b for atoms, value in _terms(a)})
        rest = _polynomial({atoms: value % b for atoms, value in _terms(a)})
        return whole if isinstance(rest, int) else whole + _floor(rest, b)
    return _derived(operator.floordiv, a, b, signed=not (is_nonnegative(a) and is_nonnegative(b)))


def _floor(numerator: Symbol, divisor: int) -> Dim:
    """One spelling for a floor whose coefficients are all below its divisor."""
    common = math.gcd(divisor, *(value for atoms, value in numerator.terms if atoms))
    if common > 1:
        reduced = _polynomial({atoms: value // common for atoms, value in numerator.terms})
        return reduced // (divisor // common)
    for atoms, value in numerator.terms:
        inner = atoms[0] if value == 1 and len(atoms) == 1 else None
        if isinstance(inner, _Floor) and inner.divisor * divisor <= _MAX_DIVISOR:
            others = numerator - Symbol(((atoms, 1),))
            return (inner.numerator + others * inner.divisor) // (inner.divisor * divisor)
    atom = _Floor(_atom(opaque("floor", numerator, divisor, signed=has_unknown_sign(numerator))))
    atom.numerator, atom.divisor = numerator, divisor
    atom.least = (_least(numerator) or 0) // divisor
    return Symbol((((atom,), 1),))
