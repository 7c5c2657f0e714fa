"""Holds the facts that a kernel's text states against the arguments of a call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cutile.grammar.dtypes import Number
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, Value, axes_of
from cutile.grammar.types import Axis, TensorType
from cutile.lowering.analysis.index_widths import Widths
from cutile.runtime.arrays import is_array
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.binding import specialization
from cutile.runtime.binding.specialization import Call


def bind(kernel: Op, args: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
    """Binds arguments to a kernel whose element types, ranks and static extents are fixed."""
    names = [argument.name for argument in kernel.body.arguments]
    axes = {name: axis for name, axis in axes_of(kernel).items() if not axis.fuses}
    for keyword in keywords.keys() - axes.keys():
        raise TileError(
            f"{kernel.symbol} has no parameter or axis {keyword}",
            f"its constants were fixed when it was traced; it takes {', '.join(names)}",
        )
    types = [value.type if isinstance(value.type, TensorType) else value.tile for value in kernel.body.arguments]
    values = [_value(kernel, argument, given) for argument, given in zip(kernel.body.arguments, args, strict=True)]
    bound = {dim for type in types if isinstance(type, TensorType) for dim in type.dims}
    static = {name: axis.extent for name, axis in axes.items() if axis.extent is not None}
    unbound = {name: extent for name, extent in static.items() if name not in bound}
    call = specialization.bind(names, types, values, {**unbound, **keywords})
    specialization.require_extents(list(axes), call.extents)
    for name, extent in static.items():
        if call.extents[name] != extent:
            raise TileError(
                f"axis {name} is {call.extents[name]} in this call, but {kernel.symbol} fixes it at {extent}",
                "pass arrays of that extent, or trace the kernel again on these",
            )
    return call


def _value(kernel: Op, argument: Value, given: Any) -> ArrayInfo | Number:
    name, type = argument.name, argument.type
    if given is None or (type == specialization.ABSENT and is_array(given)):
        is_absent = type == specialization.ABSENT and all(argument not in op.operands for op in kernel.body.walk())
        if is_absent != (given is None):
            traced = "None" if is_absent else "a value"
            raise TileError(f"{kernel.symbol} was traced with {traced} for {name}", f"pass {traced}, or trace it again")
        if is_absent:
            return False
    if not isinstance(type, TensorType):
        return specialization.stated_scalar(name, argument.dtype, given)
    info = specialization.describe_operand(name, given)
    if info.dtype is not type.dtype:
        raise TileError(
            f"{name} holds {info.dtype}, but the kernel declares {type.dtype}",
            f"convert the array to {type.dtype}, or trace the kernel again on it",
        )
    return info


def specialise(kernel: Op, call: Call) -> Op:
    """A first-level kernel with the facts of this call in place of those that it states."""
    extents, found = specialization.all_extents(kernel, call.extents), call.axes()
    copy = kernel.clone()
    for argument, type in zip(copy.body.arguments, call.types, strict=True):
        argument.type = type
    lengths = {name: axis for name, axis in found.items() if name not in axes_of(kernel)}  # of huge projections
    copy.attributes["axes"] = lengths | {
        name: _axis_facts(name, axis, found.get(name), extents[name]) for name, axis in axes_of(kernel).items()
    }
    state_facts(copy, call)
    return copy


def state_facts(kernel: Op, call: Call) -> None:
    """Adds to a first-level kernel which of its scalars are positive, and the bounds that keep its indices narrow."""
    kernel.attributes["axes"] = Widths(kernel).bounded_axes(specialization.all_extents(kernel, call.extents))
    kernel.attributes.pop("positive", None)
    if call.positive:
        kernel.attributes["positive"] = call.positive


def _axis_facts(name: str, stated: Axis, found: Axis | None, extent: int) -> Axis:
    if stated.extent is not None:
        return stated
    size = specialization.size_class(extent)
    if size == "huge" != stated.size:
        raise TileError(
            f"axis {name} has the extent {extent}, too large for the 32-bit indices that the kernel gives it",
            "declare it as tile.axis<size: huge>, or trace the kernel again on these arrays",
        )
    actual = found or Axis(None if extent else 0, fuses=stated.fuses)
    return replace(actual, size="huge" if stated.size == "huge" else size)  # the ops' index types follow from it


def axis_holds(axis: Axis, extent: int) -> bool:
    if axis.extent is not None:
        return axis.extent == extent
    return 0 < extent <= axis.greatest and extent % axis.multiple == 0


def axes_hold(kernel: Op, call: Call) -> bool:
    extents = specialization.all_extents(kernel, call.extents)
    return all(axis_holds(axis, extents[name]) for name, axis in axes_of(kernel).items())


def require_facts(kernel: Op, call: Call, done: str, fix: str) -> None:
    """Refuses a call that the stated facts do not cover, for a kernel that has been `done` relying on them."""
    if broken := list(broken_facts(kernel, call)):
        raise TileError(f"{kernel.symbol} was {done} for calls in which {', and '.join(broken)}", fix)


def broken_facts(kernel: Op, call: Call) -> Iterator[str]:
    """Each fact that the kernel states and the call's arguments do not bear out."""
    for name, extent in specialization.all_extents(kernel, call.extents).items():
        if (axis := axes_of(kernel).get(name)) is None:
            yield f"32 bits index the projected dimension {name} (its length is {extent})"
        elif not axis_holds(axis, extent):
            yield f"axis {name} is a multiple of {axis.multiple} from 1 to {axis.greatest} (it is {extent})"
    for index, info in call.arrays.items():
        name, stated, found = call.names[index], kernel.body.arguments[index].tensor, call.types[index]
        assert isinstance(found, TensorType)
        if stated.unit is not None and info.shape[stated.unit] != 1 and info.strides[stated.unit] != 1:
            yield f"dimension {stated.unit} of {name} is contiguous (its strides are {info.strides})"
        elif (align := specialization.alignment(info, stated.unit)) < stated.align:
            yield f"{name} is aligned to {stated.align} bytes (it is aligned to {align})"
        if stated.forward and not found.forward:
            yield f"the strides of {name} are positive (they are {info.strides})"
    for index in set(kernel.get("positive", ())) - set(call.positive):
        yield f"{call.names[index]} lies between 2^-60 and 2^60 (it is {call.values[index]})"
