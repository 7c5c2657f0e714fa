"""Axes, index expressions over them, and the specs that say how an operand is indexed and used."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from cutile.grammar.dialects.packing import Field, field_bits
from cutile.grammar.dtypes import DType
from cutile.grammar.errors import TileError
from cutile.grammar.types import Access, Accumulation, Delivery, Projection, Staging, TensorType

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_INDEX_FORM = "write a dimension as (2*A + B - 1) // 4, with whole numbers that are known at compile time"


class Index:
    """Arithmetic on axes, which gives the projection of one dimension of an operand."""

    @property
    def projection(self) -> Projection:
        raise NotImplementedError

    def __add__(self, other: Index | int) -> Expression:
        left, right = self.projection, _projection(other)
        if left.divisor < right.divisor:
            left, right = right, left
        if right.divisor != 1:
            raise TileError("a dimension adds two quotients", _INDEX_FORM)
        terms = dict(left.terms)
        for axis, coefficient in right.terms:
            terms[axis] = terms.get(axis, 0) + coefficient * left.divisor
        return _expression(terms, left.offset + right.offset * left.divisor, left.divisor)

    def __mul__(self, factor: int) -> Expression:
        own, factor = self.projection, _whole(factor)
        if own.divisor != 1 and factor != 1:
            raise TileError(f"a dimension multiplies a quotient by {factor}", _INDEX_FORM)
        return _expression({axis: n * factor for axis, n in own.terms}, own.offset * factor, own.divisor)

    def __floordiv__(self, divisor: int) -> Expression:
        own, divisor = self.projection, _whole(divisor)
        if divisor < 1:
            raise TileError(f"a dimension is divided by {divisor}", "divide by a positive number")
        return _expression(dict(own.terms), own.offset, own.divisor * divisor)

    def __neg__(self) -> Expression:
        return self * -1

    def __sub__(self, other: Index | int) -> Expression:
        return self + -Expression(_projection(other))

    def __rsub__(self, other: int) -> Expression:
        return -self + other

    def __mod__(self, other: object) -> Expression:
        raise TileError("a dimension can only add, multiply and floor-divide axes", _INDEX_FORM)

    __radd__, __rmul__, __truediv__ = __add__, __mul__, __mod__


@dataclass(frozen=True)
class Expression(Index):
    """The result of arithmetic on axes."""

    value: Projection

    @property
    def projection(self) -> Projection:
        return self.value


@dataclass(frozen=True, eq=False)
class Axis(Index):
    """A named axis. It equals any axis or string of the same name."""

    name: str
    fuses: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Axis | str) and self.name == str(other)

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def projection(self) -> Projection:
        if self.fuses:
            raise TileError(f"the fused axis {self} indexes an operand", f"use {', '.join(self.fuses)} in its spec")
        return Projection(((self.name, 1),))


AxisLike = Axis | str


def name_of(axis: object) -> str:
    if isinstance(axis, Axis):
        return axis.name
    if isinstance(axis, int):
        raise TileError(f"{axis} is not an axis, as axes have names and no order", "name one, as in x.sum(N)")
    if not isinstance(axis, str) or not _NAME.fullmatch(axis):
        raise TileError(f"{axis!r} is not an axis", 'make axes with ct.axes("M N"), from letters, digits and _')
    return axis


def names_of(axes: object) -> tuple[str, ...]:
    """The names of one axis, or of a sequence of distinct ones."""
    names = tuple(map(name_of, axes)) if isinstance(axes, tuple | list) else (name_of(axes),)
    if len(set(names)) != len(names):
        raise TileError(f"the axes {', '.join(names)} repeat a name", "name each axis once")
    return names


def axes(names: str) -> tuple[Axis, ...]:
    """An axis for each of the names, which spaces or commas separate."""
    if not isinstance(names, str):
        raise TileError(f"ct.axes was given {names!r}", 'give one string, as in ct.axes("M N K")')
    return tuple(Axis(name) for name in names_of(names.replace(",", " ").split()))


def fuse(*members: AxisLike) -> Axis:
    """An axis that runs over all of `members`, the last fastest, so that they are tiled as one."""
    names = names_of([name for axis in members for name in getattr(axis, "fuses", ()) or (axis,)])
    if len(names) < 2:
        raise TileError("ct.fuse needs two axes or more", "use the axis itself")
    return Axis("_".join(names), names)


def _whole(number: object) -> int:
    if not isinstance(number, int | np.integer):
        raise TileError(f"a dimension uses {number!r} where a whole number is needed", _INDEX_FORM)
    return int(number)


def _projection(index: object) -> Projection:
    if isinstance(index, str):
        index = Axis(name_of(index))
    return index.projection if isinstance(index, Index) else Projection((), _whole(index))


def _expression(terms: dict[str, int], offset: int, divisor: int) -> Expression:
    return Expression(Projection(tuple((axis, n) for axis, n in terms.items() if n), offset, divisor))


Dim = str | Projection
Boundary = Literal["zero", "clamp"] | float
Checks = Literal["any", "every", "unchecked"]


def dimension(index: object) -> Dim:
    """One dimension of an operand: an axis's name if it is just that, and else its projection."""
    dim = _projection(index)
    return dim.terms[0][0] if dim.terms and dim == Projection(((dim.terms[0][0], 1),)) else dim


def axes_in(dim: Dim) -> tuple[str, ...]:
    return (dim,) if isinstance(dim, str) else tuple(axis for axis, _ in dim.terms)


def as_quotient(dim: Dim) -> tuple[str, int] | None:
    """The axis and the divisor of a dimension such as `K` or `K // 32`."""
    if isinstance(dim, str):
        return dim, 1
    return (dim.terms[0][0], dim.divisor) if dim.is_quotient else None


class Piece(NamedTuple):
    """A digit of a value's place in storage: `size` steps of `stride` along the dimension at `position`."""

    position: int
    size: int
    stride: int = 1


@dataclass(frozen=True)
class TileSpec:
    """The compile-time half of an operand. Make one with `read`, `write`, `update` or `accumulate`.

    `dims` count values. `boundary`, `pieces` and `paged` know them by position: the first has those that are not zero.
    `pieces` lay out one word, or under `tiled` one stored tile, finest first.
    """

    dims: tuple[Dim, ...]
    access: Access = "read"
    delivery: Delivery | None = None
    staging: Staging | None = None
    checks: Checks = "any"
    boundary: tuple[tuple[int, Boundary], ...] = ()
    field: Field | None = None
    pieces: tuple[Piece, ...] = ()
    tiled: bool = False
    paged: int | None = None
    table: str | None = None
    dtype: DType | None = None
    codebook: str | None = None
    zero: str | float | None = None
    scales: tuple[str, ...] = ()
    staged: bool = False
    op: Accumulation = "add"

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(axis for dim in self.dims for axis in axes_in(dim)))

    @property
    def is_plain(self) -> bool:
        """Whether the IR's tensor type says all of it."""
        return self == TileSpec(self.dims, self.access, self.delivery, self.staging, self.checks, op=self.op)

    @property
    def is_biased(self) -> bool:
        """Whether a stored 0 may decode to something else."""
        return bool(self.codebook or self.zero or self.field == "ue8m0")

    @property
    def fields(self) -> int:
        """The values in one element of the array."""
        return 32 // field_bits(self.field) if self.field else 1

    @property
    def stored_tile(self) -> dict[int, int]:
        """How many values the pieces span in each dimension that they cut."""
        sizes: dict[int, int] = {}
        for position, count, _ in self.pieces:
            sizes[position] = sizes.get(position, 1) * count
        return sizes

    def own_axes(self, name: str) -> dict[int, Axis]:
        """The axes that the array of the operand `name` gets, for the dimensions whose index the tracer computes."""
        clamped = {self.dims[position] for position, boundary in self.boundary if boundary == "clamp"}
        own = {}
        for position, dim in enumerate(self.dims):
            is_tested = position in dict(self.boundary) or (self.is_biased and not as_quotient(dim))
            is_projected = isinstance(dim, Projection) and (is_tested or not clamped.isdisjoint(axes_in(dim)))
            if is_projected or position in self.stored_tile or position == self.paged:
                own[position] = own_axis(name, dim if isinstance(dim, str) else f"dim{position}")
        return own

    def tensor_type(self, dtype: DType, name: str = "x") -> TensorType:
        """The type of the array that the operand `name` is passed as."""
        own, dims = self.own_axes(name), list[Dim]()
        for position, dim in enumerate(self.dims):
            dims += [own_axis(name, "page").name] if position == self.paged else []
            dims.append(own[position].name if position in own else dim)
        dims += [own_axis(name, "cell").name] if self.tiled else []
        checked = self.checks != "unchecked"
        return TensorType(
            dtype, tuple(dims), self.access, delivery=self.delivery, staging=self.staging, checked=checked, op=self.op
        )


def own_axis(operand: str, part: str) -> Axis:
    return Axis(f"{operand}_{part}")
