"""The IR's nodes: values, ops and blocks. A module is one `tile.kernel` op."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from cutile.grammar.dtypes import DType
from cutile.grammar.errors import Location, TileError
from cutile.grammar.schedule import ResolvedSchedule, Schedule
from cutile.grammar.types import Axis, BufferType, RegionType, TensorType, Type, ValueType, binds

FORMAT_VERSION = 2


class LocalName(str):
    """A name from a helper function. Like a location, it is left out of the text by which tunings are stored."""


@dataclass(eq=False, slots=True)
class Value:
    """An SSA value: a result of the op that is its `source`, or else a block's argument. The name is only a hint."""

    type: Type
    name: str = ""
    source: Op | None = field(default=None, repr=False)

    @property
    def tile(self) -> ValueType:
        """The type, which must be a tile's or a scalar's."""
        if not isinstance(self.type, ValueType):
            raise self._is_not("a tile or a scalar")
        return self.type

    @property
    def tensor(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise self._is_not("a tensor")
        return self.type

    @property
    def region(self) -> RegionType:
        if not isinstance(self.type, RegionType):
            raise self._is_not("a region")
        return self.type

    @property
    def buffer(self) -> BufferType:
        if not isinstance(self.type, BufferType):
            raise self._is_not("a shared-memory buffer")
        return self.type

    @property
    def dtype(self) -> DType:
        return self.type.dtype if isinstance(self.type, TensorType | BufferType) else self.tile.dtype

    def _is_not(self, wanted: str) -> TileError:
        found = type(self.type).__name__.removesuffix("Type").lower()
        return TileError(f"{self.name or 'an operand'} is a {found} where {wanted} is needed", "check the operands")


@dataclass(eq=False, slots=True)
class Block:
    """The body of an op. A body that gives results ends in `tile.yield`; any other has no terminator."""

    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every op within, in order, each before those in its own bodies."""
        open_blocks = [iter(self.ops)]  # nested generators would hand each op up through all the levels
        while open_blocks:
            for op in open_blocks[-1]:
                yield op
                if op.bodies:
                    open_blocks += [iter(body.ops) for body in reversed(op.bodies)]
                    break
            else:
                open_blocks.pop()

    @property
    def yielded(self) -> list[Value]:
        return self.ops[-1].operands if self.ops and self.ops[-1].name == "tile.yield" else []


@dataclass(eq=False, slots=True)
class Op:
    """An operation. Attributes are None, bools, numbers, strings, and tuples and string-keyed dicts of those.

    They may also be the records of `types.py`. Attribute values are never changed in place.
    """

    name: str
    operands: list[Value] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    results: list[Value] = field(default_factory=list)
    bodies: Sequence[Block] = ()  # most ops have none, and a list for each would be more for the collector to sweep
    location: Location | None = None
    symbol: str | None = None

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def body(self) -> Block:
        return self.bodies[0]

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def add_result(self, type: Type, name: str = "") -> Value:
        self.results.append(Value(type, name, self))
        return self.results[-1]

    def clone(self, mapping: dict[Value, Value] | None = None) -> Op:
        """A deep copy that reads its operands through `mapping`, to which the new values are added."""
        values = {} if mapping is None else mapping
        operands = [values.get(operand, operand) for operand in self.operands]
        copy = Op(self.name, operands, dict(self.attributes), location=self.location, symbol=self.symbol)
        for body in self.bodies:
            arguments = [Value(argument.type, argument.name) for argument in body.arguments]
            values.update(zip(body.arguments, arguments, strict=True))
            copy.bodies = [*copy.bodies, Block(arguments, [op.clone(values) for op in body.ops])]
        for result in self.results:
            values[result] = copy.add_result(result.type, result.name)
        return copy


def axes_of(kernel: Op) -> dict[str, Axis]:
    axes: dict[str, Axis] = kernel["axes"]
    return axes


def schedule_of(kernel: Op) -> Schedule:
    return Schedule.from_attributes(kernel.attributes)


def resolved_of(kernel: Op) -> ResolvedSchedule:
    if "resolved" not in kernel.attributes:
        raise TileError("this kernel lacks its `resolved` schedule", "put it back, or lower an earlier phase")
    resolved: ResolvedSchedule = kernel["resolved"]
    return resolved


def launch_extents(kernel: Op) -> list[str]:
    """The free axes, then those too long for CuTe to read from a tensor: a compiled kernel is told their extents."""
    huge = [name for name, axis in axes_of(kernel).items() if axis.size == "huge" and axis.extent is None]
    return list(dict.fromkeys(free_axes(kernel) + huge))


def free_axes(kernel: Op) -> list[str]:
    """The axes whose extents a call supplies, because no tensor binds them."""
    tensors = [argument.type for argument in kernel.body.arguments if isinstance(argument.type, TensorType)]
    bound = {binds(dim) for tensor in tensors for dim in tensor.dims}
    return [
        name for name, axis in axes_of(kernel).items() if axis.extent is None and not axis.fuses and name not in bound
    ]
