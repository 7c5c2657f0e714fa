"""Splits a walk among blocks. Each parks its state and counts itself in; the last merges them all and goes on.

    state = stage.for (0, steps) { ... }; rest(state)
    ->  first, stop, part, parts, ... = stage.share (steps); state = stage.for (first, stop) { ... }
        stage.store (state, workspace); if stage.arrive (...): rest(the parts from the workspace, merged in order)

The first part starts from the walk's first values, and the others from a neutral state. No block waits for another,
and the order of the merge is fixed, so the result is too. With `atomic`, each block runs the rest on its own part.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import BOOL, U8, Number
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, Value, axes_of
from cutile.grammar.types import Axis, Projection, TensorType
from cutile.lowering.folds import adds_linearly, neutral, operators
from cutile.lowering.neutral import Merging
from cutile.lowering.rewrite import (
    Index,
    Replacement,
    Rewriter,
    ancestry,
    constant_of,
    enclosing,
    find,
    inputs,
    is_hollow,
    is_movable,
    leading_to,
    note,
    refusal,
    rewrite,
    together,
    walk_name,
    within,
)

_PARTS_IN_FLIGHT = 5
_SMALL_STATE = 4096


def share(kernel: Op) -> Op:
    if loop := _split_walk(kernel):
        kernel.attributes["split"] = loop.attributes.pop("split", kernel.get("split"))
        _Sharing(kernel, loop).build()
    elif kernel.get("atomic") and not is_hollow(kernel):
        raise refusal(kernel, "atomic", "no walk is split", "set split too")
    return rewrite(kernel, _forget)


def _forget(b: Rewriter, op: Op) -> Replacement:
    op.attributes.pop("split", None)
    return op.operands if op.name == "tile.merge" else None


def _split_walk(kernel: Op) -> Op | None:
    paths, loops = enclosing(kernel), find(kernel, "stage.for")
    outermost = [loop for loop in loops if loop.results and _is_outermost(paths[loop]) and not _is_search(loop, kernel)]
    asked = [loop for loop in loops if loop.get("split", 1) != 1]
    if not asked and kernel.get("split", 1) != 1:
        asked = [loop for loop in outermost if "split" not in loop.attributes]
        if not asked and not is_hollow(kernel):
            raise refusal(kernel, "split", "no walk directly in the level over blocks carries a value")
    if len(asked) > 1 or (asked and asked[0] not in outermost):
        reason = "only one walk can be split, which lies directly in the level over blocks and carries a value"
        raise refusal(kernel, "split", reason, "give split= to one such walk alone", asked[-1])
    return next(iter(asked), None)


def _is_outermost(path: tuple[Op, ...]) -> bool:
    """Directly in the level, or in the branch that skips its idle positions."""
    return all(op.name == "tile.if" and op is above.body.ops[-1] for above, op in itertools.pairwise(path[1:]))


def _is_search(loop: Op, kernel: Op) -> bool:
    return (
        loop.location == find(kernel, "stage.level")[0].location
        and len(loop.results) == 1
        and not loop.result.tile.shape
    )


class _Sharing:
    def __init__(self, kernel: Op, loop: Op) -> None:
        self.kernel, self.loop = kernel, loop
        self.home = next(body for body in enclosing(kernel)[loop][-1].bodies if loop in body.ops)
        spot = self.home.ops.index(loop)
        self.before, self.rest = self.home.ops[:spot], self.home.ops[spot + 1 :]
        self.combiners = operators(loop)
        mergers = (op for op in self.rest if op.name == "tile.merge" and op.operands[0] in loop.results)
        self.merger = next(mergers, None) if None in self.combiners else None

    def refusal(self, reason: str, fix: str = "", field: str = "split") -> TileError:
        return refusal(self.kernel, field, reason, fix, self.loop)

    def check(self) -> None:
        after = set(within(together(self.rest)))
        repeated = set(within(self.kernel)) - after - set(within(self.loop))
        loads = [op for op in find(self.kernel, "stage.load") if op not in after]
        if any(op.name in ("stage.store", "tile.print") for op in repeated) or not all(map(is_movable, loads)):
            raise self.refusal("each block would repeat the effects before the walk, or read what another writes")
        for op in self.loop.body.ops:
            effects = find(op, "stage.store", "tile.print")
            if effects and not ancestry(inputs(op)).isdisjoint(self.loop.body.arguments[1:]):
                raise self.refusal("a step stores or prints what depends on the steps before it")
            if any(effect.get("again") and effect.operands[1].tensor.access != "accumulate" for effect in effects):
                raise self.refusal("steps may store to the same place, and the blocks keep no order")
        if self.kernel.get("atomic"):
            return self.check_atomic()
        if self.merger and set(self.merger.operands) != set(self.loop.results):
            raise self.refusal("its merge= leaves out a value that the walk carries", "merge them all")
        if not self.merger and None in self.combiners:
            name = self.loop.body.arguments[1 + self.combiners.index(None)].name or "a carried value"
            raise self.refusal(f"{name} is not a plain sum, product, max or min", "give the walk a merge= function")

    def check_atomic(self) -> None:
        fix = "leave atomic unset, so that the last block merges the parts"
        if set(self.combiners) != {"add"}:
            raise self.refusal(
                f"the walk carries a {min(c or 'state' for c in self.combiners if c != 'add')}, not a sum",
                fix,
                "atomic",
            )
        if not adds_linearly(self.rest, self.loop.results):
            reason = "what follows the walk is not just adding multiples of its sums into ct.accumulate operands"
            raise self.refusal(reason, fix, "atomic")

    def neutral_state(self) -> list[Number | None] | None:
        """What the later parts start from, with None for a first value that will do. None if no state is found."""
        if self.merger is None:
            return [neutral(by or "", x.dtype) for by, x in zip(self.combiners, self.loop.results, strict=True)]
        order = [self.loop.results.index(value) for value in self.merger.operands]
        merging = Merging(self.merger, [self.loop.operands[2 + i] for i in order])
        if (state := merging.neutral_state()) is not None:
            return [state[order.index(i)] for i in range(len(order))]
        if merging.surely_counts():
            reason = "each part would count the walk's first values again, and its merge= shows no neutral ones"
            raise self.refusal(reason, "start from a state that the merge ignores, and merge yours in after the walk")
        return None

    def build(self) -> None:
        self.check()
        if (state := self.neutral_state()) is None:
            self.kernel.attributes["split"] = 1
            return note(self.kernel, f"{walk_name(self.loop)} has one part, as no state is known to be neutral for it")
        loop, b = self.loop, Rewriter.of(self.kernel, self.home)
        self.home.ops, b.location, start = self.before, loop.location, loop.operands[0]
        steps = (b.index(loop.operands[1]) - start).max(0)
        results = b.op("stage.share", steps.value).results
        names = ("first_step", "stop_step", "part", "parts", "first_slot", "slot_step")
        first, stop, part, parts, slot, stride = (
            b.index(x).named(name) for x, name in zip(results, names, strict=True)
        )
        with b.when(part < parts):
            loop.operands[:2] = (first + start).value, (stop + start).value
            for i, (initial, nothing) in enumerate(zip(loop.operands[2:], state, strict=True)):
                if nothing is not None and constant_of(initial) != nothing:
                    loop.operands[2 + i] = b.math("where", part.equals(0), initial, nothing)
            b.block.ops.append(loop)
            if self.kernel.get("atomic"):
                b.block.ops += self.rest
            else:
                self.finish(b, slot, stride, part, parts)
        how = "added atomically" if self.kernel.get("atomic") else "merged by the last block to arrive"
        note(self.kernel, f"{walk_name(loop)} is split among blocks, and its parts are {how}")

    def finish(self, b: Rewriter, slot: Index, stride: Index, part: Index, parts: Index) -> None:
        state = self.loop.results
        spaces = [self.workspace(value) for value in state]

        def place(i: int, number: Index) -> tuple[list[Value], tuple[str | None, ...]]:
            axes = (None, *(axis for axis, _ in self.parked_shape(state[i])))
            return [spaces[i], (slot + number * stride).value, *(b.index(0).value for _ in axes[1:])], axes

        def park() -> list[Value]:
            for i, value in enumerate(state):
                operands, axes = place(i, part)
                b.op("stage.store", b.cast(value, spaces[i].dtype), *operands, axes=axes)
            return [b.value("stage.arrive", slot.value, parts.value)]

        def parked(number: Index) -> list[Value]:
            values = []
            for i, value in enumerate(state):
                operands, axes = place(i, number)
                stored = b.value("stage.load", *operands, type=value.tile.with_dtype(spaces[i].dtype), axes=axes)
                values.append(b.cast(stored, value.dtype))
            return values

        def merge_all() -> list[Value]:
            unroll = _PARTS_IN_FLIGHT if sum(value.tile.count for value in state) <= _SMALL_STATE else None
            return b.loop(
                1, parts, parked(b.index(0)), lambda i, *sofar: self.merged(b, sofar, parked(i)), unroll=unroll
            )

        (last,) = b.branch(parts > 1, park, lambda: [b.constant(True, BOOL)])
        with b.when(last):
            whole = b.branch(parts > 1, merge_all, lambda: list(state))
            b.copy(self.rest, dict(zip(state, whole, strict=True)))

    def merged(self, b: Rewriter, earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        if self.merger is None:
            return [b.math(by or "", x, y) for by, x, y in zip(self.combiners, earlier, later, strict=True)]
        order, body = [self.loop.results.index(value) for value in self.merger.operands], self.merger.body
        mapping = dict(zip(body.arguments, [state[i] for state in (earlier, later) for i in order], strict=True))
        b.copy(leading_to(inputs(self.merger)[len(order) :], self.rest[: self.rest.index(self.merger)]), mapping)
        b.copy(body.ops, mapping)
        results = [mapping.get(value, value) for value in body.yielded]
        return [results[order.index(i)] for i in range(len(order))]

    def parked_shape(self, value: Value) -> list[tuple[str, int]]:
        """The axis that is contiguous in the result comes last, as threads are likely to hold runs along it."""
        units = [Access.of(store).unit_axis for op in self.rest for store in find(op, "stage.store")]
        return sorted(value.tile.shape, key=lambda side: side[0] in units[:1])

    def workspace(self, value: Value) -> Value:
        """Each tile's axes get fixed twins, so that any padding lies outside the workspace and is not moved."""
        shape = self.parked_shape(value)
        sides = {f"{axis}.part{size}": Axis(extent=size) for axis, size in shape}
        self.kernel.attributes["axes"] = axes_of(self.kernel) | sides | {"part.slot": Axis(extent=1)}
        dtype = U8 if value.dtype is BOOL else value.dtype
        row = math.gcd(16, shape[-1][1] * dtype.size if sides else dtype.size)
        type = TensorType(dtype, (Projection((("part.slot", 1),)), *sides), "update", len(sides), row)
        space = Op("stage.workspace", location=self.loop.location)
        self.kernel.body.ops.insert(0, space)
        return space.add_result(type, f"{value.name}_parts")
