"""Passing tiles between a team's threads, or to the tensor cores, through shared memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering.analysis.ir import made_by
from cutile.lowering.analysis.loads import unmasked
from cutile.lowering.rewrite import Operand, Rewriter


def offsets(b: Rewriter, buffer: Value, along: Mapping[str, Operand] | None = None) -> list[Value]:
    return [b.index((along or {}).get(axis, 0)).value for axis, _ in buffer.buffer.shape]


def share(
    b: Rewriter,
    tiles: Sequence[tuple[Value, BufferType]],
    at: Mapping[str, int] | None = None,
    *,
    publish: bool = False,
    private: bool = False,
) -> list[Value]:
    """Buffers that hold the tiles, for all the team to read.

    The team first meets to be sure that the memory's last readers are done, unless it is `private` and written once.
    """
    buffers = [b.value("stage.scratch", type=type, private=private or None) for _, type in tiles]
    if not private:
        b.op("stage.sync", *buffers)
    for (tile, _), buffer in zip(tiles, buffers, strict=True):
        b.op("stage.write", tile, buffer, *offsets(b, buffer, at))
    b.op("stage.sync", publish=publish or None)
    return buffers


def copy_for(b: Rewriter, hold: Op, readers: Sequence[Op]) -> list[Value]:
    """A scratch buffer in the place of a `stage.hold`."""
    return share(b, [(hold.operands[0], hold.result.buffer)], publish=any(op.name == "stage.mma" for op in readers))


def read(b: Rewriter, buffer: Value, type: ValueType, at: Mapping[str, Operand] | None = None) -> Value:
    return b.value("stage.read", buffer, *offsets(b, buffer, at), type=type)


def hold(b: Rewriter, value: Value, type: BufferType) -> Value:
    return b.value("stage.hold", value, type=type, computed=bool(made_by(unmasked(value)[0], "tile.staged")) or None)
