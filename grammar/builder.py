"""Appends ops to a block, checking each against its declaration's rule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cutile.grammar.declare import Axes
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.dtypes import DType, Number
from cutile.grammar.errors import Location, TileError
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import Type, ValueType


class Builder:
    """Builds at the end of `block`. New ops get the current `location`."""

    def __init__(self, block: Block, axes: Axes, location: Location | None = None) -> None:
        self.block, self.axes, self.location = block, axes, location

    def op(
        self,
        name: str,
        /,
        *operands: Value,
        types: Sequence[Type] = (),
        bodies: Sequence[Block] = (),
        **attributes: Any,
    ) -> Op:
        """Appends an op. `types` are needed only where it is `typed`. Attributes that are None are left out."""
        given = {key: value for key, value in attributes.items() if value is not None}
        op = Op(name, list(operands), given, bodies=tuple(bodies), location=self.location)
        for type in types:
            op.add_result(type)
        try:
            inferred = DECLARATIONS[name].rule(op, self.axes)
        except TileError as error:
            raise error.at(self.location) from None
        if not types:
            for type in inferred:
                op.add_result(type)
        self.block.ops.append(op)
        return op

    def value(self, name: str, /, *operands: Value, type: Type | None = None, **attributes: Any) -> Value:
        """Appends an op with one result, and returns that."""
        return self.op(name, *operands, types=[type] if type else [], **attributes).result

    def constant(self, value: Number, type: DType | ValueType) -> Value:
        type = ValueType(type) if isinstance(type, DType) else type
        number = float(value) if type.dtype.is_float else value
        return self.value("tile.full", type=type, value=number)

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.value("math.cast", value, type=value.tile.with_dtype(dtype))

    def bitcast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.value("math.bitcast", value, type=value.tile.with_dtype(dtype))

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer
