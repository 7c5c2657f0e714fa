"""Questions about one op or value, and ways to find ops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from cutile.grammar.declare import DECLARATIONS
from cutile.grammar.dtypes import Number
from cutile.grammar.nodes import Block, Op, Value, axes_of
from cutile.grammar.types import Type, ValueType


def together(ops: Iterable[Op]) -> Op:
    """An op with these as its body, for asking about them all."""
    return Op("tile.kernel", bodies=[Block(ops=list(ops))])


def within(op: Op) -> Iterator[Op]:
    """An op and all those inside it."""
    return Block(ops=[op]).walk() if op.bodies else iter((op,))


def find(root: Op, *names: str) -> list[Op]:
    return [op for op in within(root) if op.name in names]


def has_trait(op: Op, trait: str) -> bool:
    return trait in DECLARATIONS[op.name].traits


def find_with(root: Op, trait: str) -> list[Op]:
    return [op for op in within(root) if has_trait(op, trait)]


def is_pointwise(op: Op) -> bool:
    return has_trait(op, "pointwise")


def enclosing(root: Op) -> dict[Op, tuple[Op, ...]]:
    """For each op, the ops around it, outermost first."""
    paths: dict[Op, tuple[Op, ...]] = {root: ()}
    for op in within(root):
        for body in op.bodies:
            paths.update(dict.fromkeys(body.ops, (*paths[op], op)))
    return paths


def inner_scope(path: Iterable[Op]) -> str:
    """The scope of the innermost level among the ops around one."""
    return str([op["scope"] for op in path if op.name == "stage.level"][-1])


def is_movable(op: Op) -> bool:
    """Whether an op gives the same results wherever it stands, and does nothing else."""
    if op.name in ("tile.load", "stage.load", "hopper.load"):
        return op.operands[0].tensor.access == "read"
    return DECLARATIONS[op.name].effect == "pure"


def is_plain(op: Op) -> bool:
    """Whether an op is movable, or is a branch, a loop or a scan of such ops."""
    control = ("tile.if", "tile.walk", "stage.for", "stage.find", "tile.yield")
    return all(x.name in control or has_trait(x, "combines") or is_movable(x) for x in within(op))


def is_tile(type: Type) -> bool:
    return isinstance(type, ValueType) and bool(type.shape)


def made_by(value: Value, *names: str) -> Op | None:
    return value.source if value.source is not None and value.source.name in names else None


def maker(value: Value) -> Op:
    """The op that made a value which is known not to be an argument, such as a ring."""
    assert value.source is not None
    return value.source


def constant_of(value: Value) -> Number | None:
    op = value.source
    return op.attributes["value"] if op is not None and op.name == "tile.full" else None


def is_hollow(kernel: Op) -> bool:
    """Whether an empty axis may have taken with it the work that the schedule speaks of."""
    return any(axis.extent == 0 for axis in axes_of(kernel).values())
