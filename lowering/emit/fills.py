"""Translates the ops in which threads fill a buffer with a box of a tensor, or clear part of one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Op
from cutile.grammar.types import BufferType
from cutile.lowering.emit.memory import bounds_checks, shared_address, start_copy
from cutile.lowering.emit.writer import Writer, digit_of, grouped, kind, times, total, translates
from cutile.lowering.target import HOPPER


def _deal(w: Writer, type: BufferType, piece: Mapping[str, int], fastest: str, number: str) -> dict[str, str]:
    """Where in a buffer the piece of that number starts."""
    at, weight, count = {}, 1, _pieces(type, piece)
    for axis in sorted(type.sizes, key=lambda axis: axis != fastest):
        size = type.sizes[axis] // piece.get(axis, 1)
        at[axis] = w.assign(axis.lower(), times(digit_of(number, weight, size, count), piece.get(axis, 1)))
        weight *= size
    return at


def _pieces(type: BufferType, piece: Mapping[str, int]) -> int:
    return math.prod(size // piece.get(axis, 1) for axis, size in type.shape)


class _Copy:
    """A box that some threads copy in pieces, one piece each at a time."""

    def __init__(self, w: Writer, op: Op) -> None:
        self.w, self.op, self.buffer, self.access = w, op, op.operands[0], Access.of(op)
        self.last, self.thread = self.buffer.buffer.shape[-1][0], digit_of("thread", 1, op["threads"], w.threads)
        self.unit, self.tensor = self.access.unit_axis or self.last, w[self.access.tensor]
        self.piece = {self.unit: op["vector"]} | ({self.last: HOPPER.vector_bytes} if op["by"] == "transpose" else {})
        self.count = _pieces(self.buffer.buffer, self.piece)
        self.laps = -(-self.count // op["threads"])
        self.batch = math.gcd(self.laps, op["batch"])
        self.loop, self.own = f"for lap in cutlass.range({self.laps}, unroll={self.batch}):", self.first_place()
        starts = [total(w[i], self.own.get(axis or "", "")) for i, axis in zip(*self.access[1:3], strict=True)]
        self.base = w.assign("base", f"address({', '.join([self.tensor, *starts])})")

    def first_place(self) -> dict[str, str]:
        """The place of this thread's first piece, if those of its later laps lie at the same steps from it in all."""
        sides = [size // self.piece.get(axis, 1) for axis, size in self.buffer.buffer.shape]
        if self.laps == 1 or not all(n.bit_count() == 1 for n in (*sides, self.op["threads"])):
            return {}
        return _deal(self.w, self.buffer.buffer, self.piece, self.unit, self.thread)

    @contextmanager
    def at_piece(self, lap: str) -> Iterator[dict[str, str]]:
        """The steps from `own` to this thread's piece in a lap, if it has one."""
        w, threads = self.w, self.op["threads"]
        number = w.assign("piece", total(times(lap, threads), "" if self.own else self.thread))
        with w.indented(f"if {number} < {self.count}:") if self.count % threads else nullcontext():
            yield _deal(w, self.buffer.buffer, self.piece, self.unit, number)

    def place(self, steps: Mapping[str, str]) -> dict[str, str]:
        return {axis: grouped(total(self.own.get(axis, ""), step)) for axis, step in steps.items()}

    def target(self, steps: Mapping[str, str]) -> str:
        return shared_address(self.w, self.buffer, self.place(steps))

    def source(self, steps: Mapping[str, str]) -> tuple[str, str]:
        """A piece's address, and whether it is to be read."""
        at, (_, starts, axes, _) = self.place(steps), self.access
        index = [total(self.w[start], at.get(axis or "", "")) for start, axis in zip(starts, axes, strict=True)]
        enabled = " & ".join(bounds_checks(self.w, self.access, index, at, self.op.get("checked", True))) or "True"
        return f"{self.base} + offset({', '.join([self.tensor, *(steps.get(a or '', '0') for a in axes)])})", enabled

    def load(self, line: str, first: str, at: Mapping[str, str]) -> None:
        self.w.line(f'load(units({line}, {first}, {self.op["vector"]}), "global", {", ".join(self.source(at))})')

    def by_async(self) -> None:
        with self.w.indented(self.loop), self.at_piece("lap") as at:
            start_copy(self.w, self.op, self.place(at), self.target(at), *self.source(at))

    def by_sync(self) -> None:
        """All the loads of a batch come before its stores, so that they are in flight together."""
        w, vector, batch = self.w, self.op["vector"], self.batch
        with w.indented(f"for lap in cutlass.range(0, {self.laps}, {batch}, unroll=1):"):
            line = w.assign("line", f"registers({batch * vector}, {kind(self.buffer.dtype)})")
            with w.unrolled(batch), self.at_piece("lap + r") as at:
                self.load(line, times("r", vector), at)
            with w.unrolled(batch), self.at_piece("lap + r") as at:
                w.line(f'store(units({line}, {times("r", vector)}, {vector}), "shared", {self.target(at)})')

    def by_transpose(self) -> None:
        w = self.w
        with w.indented(self.loop), self.at_piece("lap") as at:
            line = w.assign("line", f"registers({4 * HOPPER.vector_bytes}, {kind(self.buffer.dtype)})")
            with w.unrolled(HOPPER.vector_bytes):
                self.load(line, "r * 4", at | {self.last: f"{at[self.last]} + r"})
            with w.unrolled(4):  # lanes differ, to use all the banks
                byte = w.assign("byte", "(r + (thread >> 1)) & 3")
                address = self.target(at | {self.unit: f"{at[self.unit]} + {byte}"})
                w.line(f'store(column_of_bytes({line}, {byte}), "shared", {address})')


@translates("hopper.copy")
def _copy(w: Writer, op: Op) -> None:
    copy = _Copy(w, op)
    {"async": copy.by_async, "sync": copy.by_sync, "transpose": copy.by_transpose}[op["by"]]()


@translates("hopper.bulk")
def _bulk(w: Writer, op: Op) -> None:
    (buffer, barriers, slot), access = op.operands[:3], Access.of(op)
    type, (last, width), row = buffer.buffer, buffer.buffer.shape[-1], w.fresh("row")
    with w.indented(f"for {row} in cutlass.range(thread & 31, {_pieces(type, {last: width})}, 32, unroll=1):"):
        at = _deal(w, type, {last: width}, last, row) | {last: "0"}
        index = [total(w[i], at[axis] if axis else "") for i, axis in zip(access.indices, access.axes, strict=True)]
        source, barrier = f"address({', '.join([w[access.tensor], *index])})", total(w[barriers], w.number(slot))
        w.line(f"copy_bulk({shared_address(w, buffer, at)}, {source}, {width * type.dtype.size}, {barrier})")


@translates("hopper.clear")
def _clear(w: Writer, op: Op) -> None:
    (buffer, count), axis, threads = op.operands, op["axis"], op["threads"]
    type, last = buffer.buffer, buffer.buffer.shape[-1][0]
    piece = {last: 1 if axis == last else HOPPER.vector_bytes // type.dtype.size}
    other = next((name for name in type.sizes if name != axis), axis)
    zeros, number = w.assign("zeros", f"filled({piece[last]}, {kind(type.dtype)}(0))"), w.fresh("piece")
    first = f"maximum({w[count]}, Int32(0)) * {_pieces(type, piece) // type.sizes[axis]} + (thread & {threads - 1})"
    with w.indented(f"for {number} in cutlass.range({first}, {_pieces(type, piece)}, {threads}, unroll=1):"):
        address = shared_address(w, buffer, _deal(w, type, piece, other, number))
        w.line(f'store(units({zeros}, 0, {piece[last]}), "shared", {address})')
