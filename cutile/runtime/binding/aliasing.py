"""Refuses outputs that cannot be written safely, and finds those that replace an input in place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cutile.grammar.dtypes import Array
from cutile.grammar.errors import TileError
from cutile.grammar.levels import cut_by, cutters_of
from cutile.grammar.nodes import Block, Op, Value, axes_of
from cutile.grammar.phases import is_lowered
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.binding.specialization import Call, all_extents

_MOST_WORK = 1_000_000  # candidate solutions that NumPy tries before two views are taken to overlap

Aliases = tuple[tuple[int, int], ...]  # by position, each input that is the same view as an output, and that output

# An output, another array, `low` and `high`. Their spans meet if `low` < other's address - output's address < `high`.
Pair = tuple[int, int, int, int]


def _share(first: Array, second: Array) -> bool:
    return np.may_share_memory(first, second, max_work=_MOST_WORK)  # type: ignore[arg-type]


def _overlaps_itself(info: ArrayInfo) -> bool:
    """Two indices of one element first differ in some dimension, so its first slice then meets the later ones."""
    view: Array = info.shadow()
    for _ in info.shape:
        if _share(view[:1], view[1:]):
            return True
        view = view[0, ...]
    return False


def check_outputs(kernel: Op, call: Call) -> tuple[list[Pair], Aliases]:
    """Checks a call's outputs. The pairs need checking again when the same views lie at other addresses."""
    arrays = {index: info for index, info in call.arrays.items() if not info.is_empty}
    outputs = [index for index in arrays if kernel.body.arguments[index].tensor.access != "read"]
    pairs = []
    for output in outputs:
        name, info = call.names[output], arrays[output]
        if _overlaps_itself(info):
            raise TileError(
                f"the output {name} overlaps itself: it has shape {info.shape} and strides {info.strides}",
                "write to an array that is not a broadcast or sliding view",
            )
        if not info.writable:
            raise TileError(f"the output {name} is read-only", "pass a writable array, such as a copy")
        start, end = info.span()
        for other, array in arrays.items():
            if other > output or other not in outputs:
                other_start, other_end = array.span()
                pairs.append((output, other, start - other_end, end - other_start))
    aliases = [
        (other, output)
        for output, other, low, high in pairs
        if low < arrays[other].address - arrays[output].address < high and _is_alias(kernel, call, output, other)
    ]
    if _may_race(kernel):
        from cutile.simulator.races import refuse_plain_races

        shapes = {index: info.shape for index, info in call.arrays.items()}
        refuse_plain_races(kernel, shapes, all_extents(kernel, call.extents))
    return pairs, tuple(aliases)


def _may_race(kernel: Op) -> bool:
    """Whether a first-level kernel can reach an `update` operand outside the tile that is its own."""
    ops = [] if is_lowered(kernel) else list(kernel.body.walk())
    regions = [
        (op.operands[0].tensor, op.operands[1].region)
        for op in ops
        if op.name in ("tile.load", "tile.store") and op.operands[0].tensor.access == "update"
    ]
    gathers = any(axis in tensor.axes for tensor, region in regions for axis, _ in region.routes)
    return gathers or (bool(regions) and sum(op.name == "tile.level" for op in ops) > 1)


def in_place(kernel: Op, aliases: Aliases) -> Op:
    """The kernel reading its outputs in place of their inputs, so that lowering orders the loads and the stores."""
    copy = kernel.clone()
    arguments = copy.body.arguments
    for read, written in aliases:
        arguments[written].type = replace(arguments[written].tensor, access="update")
        for op in copy.body.walk():
            op.operands[:] = [arguments[written] if x is arguments[read] else x for x in op.operands]
    return copy


def _elements(info: ArrayInfo) -> tuple[object, ...]:
    strides = [stride if extent > 1 else 0 for extent, stride in zip(info.shape, info.strides, strict=True)]
    return info.address, info.dtype, info.shape, strides


def _is_alias(kernel: Op, call: Call, output: int, other: int) -> bool:
    """Whether two arrays share memory. That is refused unless the kernel can run in place."""
    first, second = call.arrays[output], call.arrays[other]
    if not _share(first.shadow(), second.shadow()):
        return False
    written, read = kernel.body.arguments[output], kernel.body.arguments[other]
    names = call.names[output], call.names[other]
    if read.tensor.access != "read":
        raise TileError(f"the outputs {names[0]} and {names[1]} overlap", "give each its own memory")
    if _elements(first) != _elements(second):
        reason = "is not the same view of it"
    elif not _can_run_in_place(kernel, read, written):
        reason = f"a tile may read a part of {names[1]} that is written before or at the same time"
    else:
        return True
    raise TileError(
        f"the output {names[0]} overlaps the input {names[1]}, and {reason}",
        f"write to a separate array, or pass a copy as {names[1]}",
    )


class _Access(NamedTuple):
    op: Op
    loops: tuple[Op, ...]  # the level and the walks around it


def _accesses(block: Block, tensors: tuple[Value, Value], loops: tuple[Op, ...] = ()) -> Iterator[_Access]:
    for op in block.ops:
        if any(operand in tensors for operand in op.operands):
            yield _Access(op, loops)
        for body in op.bodies:
            yield from _accesses(body, tensors, (*loops, op) if op.name in ("tile.level", "tile.walk") else loops)


def _can_run_in_place(kernel: Op, read: Value, written: Value) -> bool:
    """Whether every element of one array, bound to both operands, is loaded before it is stored, by the same block."""
    if written.tensor.access == "accumulate":
        return False
    if read.tensor.dims != written.tensor.dims or not all(isinstance(dim, str) for dim in read.tensor.dims):
        return False
    accesses = list(_accesses(kernel.body, (read, written)))
    if any(op.name not in ("tile.load", "tile.store") for op, _ in accesses):
        return False
    own = set(read.tensor.axes)
    own |= {name for name, axis in axes_of(kernel).items() if axis.fuses and own.issuperset(axis.fuses)}
    steps = cutters_of(kernel)
    loads = [access for access in accesses if access.op.operands[0] is read]
    for position, store in enumerate(accesses):
        if store.op.name == "tile.store":
            earlier = accesses[:position]
            if not all(load in earlier and _kept_apart(load, store, own, steps) for load in loads):
                return False
    return True


def _kept_apart(load: _Access, store: _Access, own: set[str], steps: dict[Value, Op]) -> bool:
    """Whether each loop around both gives every one of its steps a part of the array to itself."""
    shared = [loop for loop in store.loops if loop in load.loops]
    if not shared or any(not own.issuperset(loop["tiles"]) for loop in shared):
        return False
    return all(
        not any(axis in own for axis, _ in region.region.routes) and set(shared) <= set(cut_by(region, steps))
        for region in (load.op.operands[1], store.op.operands[1])
    )
