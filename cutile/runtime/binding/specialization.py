"""What a call's arguments say about a kernel: its extents, and the facts that form its compile key."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cutile.common.dtypes import dtype_of
from cutile.grammar.dtypes import BOOL, F32, I32, I64, U64, DType, Number
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, axes_of
from cutile.grammar.types import SIZE_CLASSES, Axis, Projection, SizeClass, TensorType, ValueType, binds
from cutile.runtime.arrays import describe, is_array
from cutile.runtime.arrays.device import WIDEST_ALIGNMENT
from cutile.runtime.arrays.memory import HOST, ArrayInfo

LEAST_POSITIVE, GREATEST_POSITIVE = 2.0**-60, 2.0**60

Parameter = TensorType | ValueType
ABSENT = ValueType(BOOL)  # an operand that is None keeps its place in the IR, as a bool that nothing reads


@dataclass
class Call:
    """The arguments of one call, bound to a kernel's parameters. Tensor types carry the arrays' own facts."""

    names: Sequence[str]
    types: tuple[Parameter, ...]
    values: Sequence[ArrayInfo | Number]
    extents: dict[str, int]
    python_floats: tuple[int, ...] = ()  # the positions of the scalars that have no type of their own

    @property
    def arrays(self) -> dict[int, ArrayInfo]:
        return {index: value for index, value in enumerate(self.values) if isinstance(value, ArrayInfo)}

    @property
    def positive(self) -> tuple[int, ...]:
        wide = [index for index, type in enumerate(self.types) if type.dtype.is_float and type.dtype.size >= 4]
        scalars = {index: x for index in wide if not isinstance(x := self.values[index], ArrayInfo)}
        return tuple(index for index, value in scalars.items() if LEAST_POSITIVE <= value <= GREATEST_POSITIVE)

    def device(self) -> int:
        places = {info.device: f"{self.names[index]} is on {info.place}" for index, info in self.arrays.items()}
        if len(places) > 1:
            raise TileError(
                f"the arrays are on different devices: {', '.join(places.values())}",
                "move them all to one, with ct.to_device(array) or tensor.to(device)",
            )
        return next(iter(places), HOST)

    def axes(self) -> dict[str, Axis]:
        widest = dict.fromkeys(self.extents, 1)
        for type in self.types:
            if isinstance(type, TensorType) and type.unit is not None and isinstance(dim := type.dims[type.unit], str):
                widest[dim] = max(widest[dim], WIDEST_ALIGNMENT // type.dtype.size)
        return {
            name: Axis(None, math.gcd(extent, widest[name]), size_class(extent)) if extent else Axis(0, size="small")
            for name, extent in self.extents.items()
        }


def size_class(extent: int) -> SizeClass:
    for name, most in SIZE_CLASSES.items():
        if extent <= most:
            return name
    raise TileError(f"an extent of {extent} is too large", "keep extents, and those of fused axes, at or below 2^62")


class Described(NamedTuple):
    """Stands for an array in a call that is only traced."""

    info: ArrayInfo


def describe_operand(name: str, array: Any) -> ArrayInfo:
    if type(array) is Described:
        return array.info
    try:
        info = describe(array)
    except TileError as error:
        raise TileError(f"{name}: {error.message}", error.fix) from None
    if info.address % info.dtype.size and not info.is_empty:
        raise TileError(
            f"{name} starts at address {info.address:#x}, so its {info.dtype.size}-byte elements are misaligned",
            "pass a copy of it",
        )
    return info


def alignment(info: ArrayInfo, unit: int | None) -> int:
    """The alignment of an array's address and of each stride that counts, other than that of `unit`."""
    steps = [step * info.dtype.size for dim, step in enumerate(info.strides) if dim != unit and info.shape[dim] > 1]
    return math.gcd(WIDEST_ALIGNMENT, info.address, *steps)


def tensor_facts(name: str, declared: TensorType, info: ArrayInfo) -> TensorType:
    """The declared type with the array's own unit dimension, alignment and direction."""
    if len(info.shape) != len(declared.dims):
        listed = ", ".join(dim if isinstance(dim, str) else "…" for dim in declared.dims)
        raise TileError(
            f"{name} has shape {info.shape}, but is declared with {len(declared.dims)} dimensions, [{listed}]",
            "reshape the array, or give its spec one axis for each dimension",
        )
    if info.is_empty:  # libraries disagree on an empty array's strides, and nothing of it is moved
        return replace(declared, unit=None, align=info.dtype.size, forward=False, delivery=None)
    strides = {dim: stride for dim, stride in enumerate(info.strides) if info.shape[dim] > 1}
    last = len(info.shape) - 1
    fallback = last if last >= 0 and last not in strides else None
    unit = max((dim for dim, stride in strides.items() if stride == 1), default=fallback)
    forward = min(strides.values(), default=1) > 0
    dims = tuple(_measured(dim, f"{name}.{place}", info.shape[place]) for place, dim in enumerate(declared.dims))
    return replace(declared, dims=dims, unit=unit, align=alignment(info, unit), forward=forward)


def _measured(dim: str | Projection, name: str, length: int) -> str | Projection:
    """A projected dimension that 32 bits cannot index gets an axis of its own, for its length."""
    return dim if isinstance(dim, str) or dim.length or size_class(length) != "huge" else replace(dim, length=name)


def scalar(name: str, value: Any) -> tuple[DType, Number]:
    """The type that a run-time scalar has by itself, and its value as a Python number."""
    if isinstance(value, np.generic):
        return dtype_of(value.dtype), value.item()
    if isinstance(value, bool):
        return BOOL, value
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**64:
            raise TileError(f"the scalar {name} does not fit 64 bits", "pass a float, or a smaller integer")
        return I32 if -(2**31) <= int(value) < 2**31 else I64 if int(value) < 2**63 else U64, int(value)
    if isinstance(value, numbers.Real):
        return F32, float(value)
    fix = f"declare it, as in {name}=ct.read(M)" if is_array(value) else "make it keyword-only to pass any constant"
    raise TileError(f"{name} has no spec, so is a run-time scalar, but was given {type(value).__name__}", fix)


def python_floats(args: Sequence[Any]) -> tuple[int, ...]:
    typed = np.generic | numbers.Integral
    return tuple(index for index, x in enumerate(args) if isinstance(x, numbers.Real) and not isinstance(x, typed))


def stated_scalar(name: str, dtype: DType, value: Any) -> Number:
    """A scalar for a parameter whose type is fixed."""
    _, number = scalar(name, value)
    if dtype.is_float:
        return float(number)
    least, greatest = dtype.limits
    if isinstance(number, float) or not least <= number <= greatest:
        raise TileError(f"{name} is {number}, which is not a value of {dtype}", f"pass one from {least} to {greatest}")
    return bool(number) if dtype is BOOL else int(number)


def bind(
    names: Sequence[str], declared: Sequence[Parameter], values: Sequence[ArrayInfo | Number], given: Mapping[str, Any]
) -> Call:
    """Finds each axis's extent, from the arrays or else from the keyword arguments `given`."""
    types = list(declared)
    extents: dict[str, int] = {}
    sources: dict[str, str] = {}

    def settle(axis: str, extent: int, source: str) -> None:
        if extents.setdefault(axis, extent) != extent:
            raise TileError(
                f"axis {axis} is {extents[axis]} in {sources[axis]} but {extent} in {source}",
                f"pass arrays that agree along {axis}, transposing one if need be, or give the two dimensions two axes",
            )
        sources.setdefault(axis, source)

    for index, (name, type, value) in enumerate(zip(names, declared, values, strict=True)):
        if isinstance(type, TensorType) and isinstance(value, ArrayInfo):
            types[index] = found = tensor_facts(name, type, value)
            for position, (dim, extent) in enumerate(zip(found.dims, value.shape, strict=True)):
                if (bound := binds(dim)) is not None:
                    settle(bound, extent, f"{name} (dimension {position} of {value.shape})")
    for axis, extent in given.items():
        if isinstance(extent, bool) or not isinstance(extent, numbers.Integral) or int(extent) < 0:
            raise TileError(f"the extent of axis {axis} is given as {extent!r}", "give a whole number, 0 or more")
        settle(axis, int(extent), f"the call ({axis}={extent})")
    for type in types:
        require_extents(type.axes if isinstance(type, TensorType) else (), extents)
    return Call(names, tuple(types), values, extents)


def require_extents(axes: Sequence[str], extents: Mapping[str, int]) -> None:
    for axis in axes:
        if axis not in extents:
            raise TileError(f"no dimension of an array gives the extent of axis {axis}", f"pass it, as in {axis}=64")


def all_extents(kernel: Op, extents: Mapping[str, int]) -> dict[str, int]:
    """A call's extents, with those of the kernel's fused axes, and of those that it fixes and no array has."""
    fixed = {name: axis.extent for name, axis in axes_of(kernel).items() if axis.extent is not None}
    extents = {**fixed, **extents}
    fused = {name: axis.fuses for name, axis in axes_of(kernel).items() if axis.fuses}
    return {**extents, **{name: math.prod(extents[part] for part in parts) for name, parts in fused.items()}}


def block_level(kernel: Op) -> Op | None:
    """None once it has been lowered."""
    return next((op for op in kernel.body.ops if op.name == "tile.level"), None)


def tiles_along(level: Op, extents: Mapping[str, int]) -> dict[str, int]:
    counts = {axis: -(-extents[axis] // size) for axis, size in level["tiles"].items()}
    if level.operands:  # each run may end in a partial tile
        counts[level["runs"]] += extents[level.operands[0].tensor.axes[0]]
    return counts


def count_tiles(kernel: Op, extents: Mapping[str, int]) -> int | None:
    """How many tiles the block level has at most, or None if lowering has distributed it. Refuses too large a call."""
    if (level := block_level(kernel)) is None:
        return None
    counts = tiles_along(level, extents)
    tiles: int = math.prod(counts.values())
    ops = [kernel, *kernel.body.walk()]
    parts = max([1, *(op["split"] for op in ops if isinstance(op.get("split"), int))])
    if tiles * parts > SIZE_CLASSES["large"]:
        raise TileError(
            f"this call has {tiles} tiles ({' × '.join(f'{n} along {axis}' for axis, n in counts.items())})"
            f"{f' in {parts} parts each' * (parts > 1)}, and a launch takes at most 2^31 - 2^24",
            "use larger tiles, or walk an axis inside the block",
            level.location,
        )
    for op in ops:
        _require_64_bits(op, extents)
    return tiles


def _require_64_bits(op: Op, extents: Mapping[str, int]) -> None:
    """Refuses the extents at which even 64-bit arithmetic on an op's indices, or on its steps, would wrap."""
    dims = op.operands[0].tensor.projections if op.name in ("tile.load", "tile.store", "tile.atomic") else ()
    for dim in [op["map"]] if op.name == "tile.project" else dims:
        for axis, factor in dim.terms:
            if extents.get(axis, 0) > dim.limit(factor):
                message = f"a projection multiplies {axis} by {factor}, which at its extent of {extents[axis]} needs"
                raise TileError(f"{message} over 62 bits", "reduce the ratio to its lowest terms", op.location)
    if "tiles" in op.attributes and op.get("scope") != "block":
        spans = {**extents, **dict(op.operands[0].region.cuts)}
        if (steps := math.prod(-(-spans[axis] // size) for axis, size in op["tiles"].items())) > SIZE_CLASSES["huge"]:
            raise TileError(f"this loop has {steps} tiles, which is over 2^62", "nest two loops", op.location)
