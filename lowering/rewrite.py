"""What passes are written with: a builder with operators for index arithmetic, and a rewrite driver."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from cutile.grammar.builder import Builder
from cutile.grammar.dtypes import I32, I64, Number
from cutile.grammar.nodes import Block, Op, Value, axes_of
from cutile.grammar.types import ValueType


class Rewriter(Builder):
    """A builder that takes Python numbers and `Index` as operands of pointwise ops."""

    @staticmethod
    def of(kernel: Op, block: Block | None = None) -> Rewriter:
        return Rewriter(block or kernel.body, axes_of(kernel), kernel.location)

    def math(self, name: str, *operands: Operand) -> Value:
        """A pointwise op, with its operands brought to the widest of their types."""
        given = [operand.value if isinstance(operand, Index) else operand for operand in operands]
        condition = [given.pop(0)] if name == "where" else []
        dtype = max((v.dtype for v in given if isinstance(v, Value)), key=lambda dtype: dtype.size, default=I32)
        values = [self.cast(v, dtype) if isinstance(v, Value) else self.constant(v, dtype) for v in given]
        return self.value(f"math.{name}", *(v for v in condition if isinstance(v, Value)), *values)

    def index(self, value: Operand) -> Index:
        if isinstance(value, Index):
            return value
        return Index(self, value if isinstance(value, Value) else self.constant(value, I32))

    def position(self, of: str) -> Index:
        return self.index(self.value("stage.position", of=of)).named(of)

    def extent(self, axis: str) -> Index:
        fixed, dtype = self.axes[axis].extent, self.axes[axis].index_dtype
        return self.index(self.value("tile.extent", axis=axis) if fixed is None else self.constant(fixed, dtype))

    def iota(self, axis: str, size: int) -> Index:
        return self.index(self.value("tile.iota", type=ValueType(I32, ((axis, size),))) if size > 1 else 0)

    def broadcast(self, value: Value, like: ValueType) -> Value:
        type = like.with_dtype(value.dtype)
        return value if value.tile.shape == type.shape else self.value("tile.broadcast", value, type=type)

    def loop(
        self, start: Operand, stop: Operand, carried: Sequence[Value], step: Step, **attributes: Any
    ) -> list[Value]:
        """A `stage.for` whose body is built by `step(counter, *carried)`, which returns what it yields."""
        last = self.index(stop).value
        first = self.cast(self.index(start).value, last.dtype)
        body = Block([Value(last.type), *(Value(value.type, value.name) for value in carried)])
        with self.inside(body):
            self.finish(step(self.index(body.arguments[0]), *body.arguments[1:]))
        op = self.op("stage.for", first, last, *carried, bodies=[body], **attributes)
        body.arguments[0].name = body.arguments[0].name or "i"
        for result, argument in zip(op.results, body.arguments[1:], strict=True):
            result.name = argument.name
        return list(op.results)

    def branch(self, condition: Operand, then: Arm, otherwise: Arm = lambda: None) -> list[Value]:
        bodies = [Block(), Block()]
        for body, arm in zip(bodies, (then, otherwise), strict=True):
            with self.inside(body):
                self.finish(arm())
        return self.op("tile.if", self.index(condition).value, bodies=bodies).results[:]

    @contextmanager
    def when(self, condition: Operand) -> Iterator[None]:
        with self.inside(Block()) as body:
            yield
        self.op("tile.if", self.index(condition).value, bodies=[body, Block()])

    def copy(self, ops: Iterable[Op], mapping: dict[Value, Value]) -> None:
        """Appends clones of `ops`, less any yield. An op whose results are all in `mapping` already is left out."""
        for op in ops:
            if op.name != "tile.yield" and not (op.results and all(result in mapping for result in op.results)):
                self.block.ops.append(op.clone(mapping))

    def finish(self, yielded: Sequence[Value] | None) -> None:
        if yielded:
            self.op("tile.yield", *yielded)


def _operator(name: str, swapped: bool = False) -> Callable[[Index, Operand], Index]:
    def apply(self: Index, other: Operand) -> Index:
        return Index(self.builder, self.builder.math(name, *((other, self) if swapped else (self, other))))

    return apply


@dataclass(frozen=True, eq=False)
class Index:
    """An integer value with Python's operators, which append ops. `//` and `%` are for what is not negative."""

    builder: Rewriter
    value: Value

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("quot"), _operator("quot", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__ = _operator("and"), _operator("or")
    __rlshift__ = _operator("shl", swapped=True)
    equals, min, max, floor_divide = _operator("eq"), _operator("min"), _operator("max"), _operator("floordiv")

    def __mod__(self, other: Operand) -> Index:
        if isinstance(other, int) and other.bit_count() == 1:
            return self & (other - 1)
        return self - self // other * other

    def ceil_divide(self, other: Index | int) -> Index:
        return (self + (other - 1)) // other

    def where(self, yes: Operand, no: Operand) -> Index:
        return Index(self.builder, self.builder.math("where", self, yes, no))

    def narrowed(self) -> Index:
        return Index(self.builder, self.builder.cast(self.value, I32))

    def widened(self) -> Index:
        return Index(self.builder, self.builder.cast(self.value, I64))

    def signed(self) -> Index:
        """In the narrower of the two index types that holds any value of its own type."""
        return self.narrowed() if self.value.dtype.arithmetic is I32 else self.widened()

    def named(self, name: str) -> Index:
        self.value.name = self.value.name or name
        return self


Operand = Value | Index | Number
Step = Callable[..., Sequence[Value] | None]
Arm = Callable[[], Sequence[Value] | None]
Replacement = Value | Sequence[Value] | None


def rewrite(kernel: Op, rule: Callable[[Rewriter, Op], Replacement], root: Block | None = None) -> Op:
    """Offers each op to `rule`, inner ops first. The rule returns None to keep it, or what replaces its results.

    Whatever the rule builds stands where the op stood, or before it if the op is kept.
    """
    builder = Rewriter.of(kernel)
    replaced: dict[Value, Value] = {}

    def visit(block: Block) -> None:
        ops, block.ops = block.ops, []
        for op in ops:
            if replaced:
                op.operands = [*map(replaced.get, op.operands, op.operands)]
            for body in op.bodies:
                visit(body)
            builder.block, builder.location = block, op.location
            new = rule(builder, op)
            if new is None:
                block.ops.append(op)
                continue
            for old, value in zip(op.results, [new] if isinstance(new, Value) else new, strict=True):
                replaced[old] = value
                value.name = value.name or old.name

    visit(root or kernel.body)
    return kernel


def check_bounds(op: Op) -> None:
    """Has an access test its bounds, as it will run where the kernel has promised nothing of them."""
    op.attributes.pop("checked", None)


Places = dict[str, Index]


def product(b: Rewriter, counts: Places) -> Index:
    return math.prod(counts.values(), start=b.index(1))


def digits(number: Index, counts: Places) -> Places:
    found = {}
    for place, (axis, count) in reversed(list(enumerate(counts.items()))):
        found[axis], number = (number % count, number // count) if place else (number, number)
    return found
