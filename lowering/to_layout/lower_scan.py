"""Takes a scan one digit of its axis at a time, so that only totals cross from lane to lane or from warp to warp.

    y = tile.scan (x) [over: N]
    ->  x : [N.fine in registers, N in lanes]; y = the scan along N.fine, after the totals of all that come before in N

Along registers it goes one place after another, and along lanes by shuffles at distances of 1, 2, 4 and so on. Each
warp then reads all the warps' totals from shared memory, and scans them for itself. An ordered reduction is the same
without the way back. A combine has no identity, so where places may be absent, a flag is scanned beside the tiles.
"""

from __future__ import annotations

from collections.abc import Sequence

from cutile.grammar.dialects.scans import members
from cutile.grammar.dialects.shapes import joined
from cutile.grammar.layout import Digit
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.ir import constant_of
from cutile.lowering.rewrite import Index, Replacement, Rewriter, rewrite
from cutile.lowering.to_layout.algebra import by_warp, gathered, in_runs, laid_out, layout_of, renumbered
from cutile.lowering.to_layout.building import as_words, at_place, from_words, gather, in_layout, regroup

State = Sequence[Value]  # a tile for each member, all in one layout

_MOST_GATHERED = 64  # registers


def lower_scan(kernel: Op) -> Op:
    def rule(b: Rewriter, op: Op) -> Replacement:
        return _Scan(b, op).build() if op.name in ("tile.scan", "tile.fold", "tile.cumsum") else None

    return rewrite(kernel, rule)


class _Scan:
    def __init__(self, builder: Rewriter, op: Op) -> None:
        self.b, self.op, self.axis, self.fine = builder, op, op["over"], f"{op['over']}.fine"
        self.tiles = members(op) if op.bodies else op.operands
        self.flagged = bool(op.bodies) and constant_of(op.operands[0]) is not True
        self.reverse: bool = op.get("reverse", False)

    def build(self) -> list[Value]:
        b, op, layout = self.b, self.op, layout_of(self.tiles[0])
        with in_layout(b, layout):
            state: State = [as_words(b, x) for x in self.tiles]
            if self.flagged:
                flags = b.broadcast(as_words(b, op.operands[0]), self.tiles[0].tile)
                state = [*(b.math("where", op.operands[0], x, 0) for x in state), flags]
        with in_layout(b, layout):  # those above have theirs by now
            state = self.in_any_order(state) if op.get("any_order") else self.whole(state)
            return [from_words(b, x, result.dtype) for x, result in zip(state, op.results, strict=False)]

    def whole(self, state: State) -> State:
        return self.total(state) if self.op.name == "tile.fold" else self.prefixes(state, inclusive=True)

    def in_any_order(self, state: State) -> State:
        """Numbers the places afresh, so that each thread's are neighbours."""
        layout = layout_of(state[0])
        old = [digit for digit in layout.registers + layout.threads if digit.axis == self.axis]
        new = renumbered(old, self.axis)
        return [regroup(self.b, x, new, old) for x in self.whole([regroup(self.b, x, old, new) for x in state])]

    def combine(self, earlier: State, later: State) -> State:
        b, op = self.b, self.op
        if not op.bodies:
            return [b.math("add", *earlier, *later)]
        count = len(self.tiles)
        pairs = zip([*earlier[:count], *later[:count]], op.body.arguments, strict=True)
        mapping = {argument: from_words(b, x, argument.dtype) for x, argument in pairs}
        for inner in op.body.ops[:-1]:
            b.block.ops.append(copy := inner.clone(mapping))
            copy.result.type = ValueType.of(copy.result.dtype, joined(x.tile.shape for x in copy.operands))
        both: State = [b.broadcast(as_words(b, mapping.get(x, x)), later[0].tile) for x in op.body.yielded]
        if not self.flagged:
            return both
        both = self.chosen(b.index(later[-1]).equals(0), earlier, both)
        return [*self.chosen(b.index(earlier[-1]).equals(0), later, both), b.math("or", earlier[-1], later[-1])]

    def chosen(self, condition: Index, yes: State, no: State) -> State:
        return [condition.where(x, y).value for x, y in zip(yes, no, strict=False)]

    def among_first(self, x: Value, axis: str, count: int) -> Index:
        """Whether each place is among so many that the scan meets first."""
        size = x.tile.sizes[axis]
        return self.b.iota(axis, size) >= size - count if self.reverse else self.b.iota(axis, size) < count

    def behind(self, state: State, distance: int) -> State:
        offset = distance if self.reverse else -distance
        return [self.b.value("stage.window", x, type=x.type, axis=self.fine, offset=offset) for x in state]

    def last(self, state: State) -> State:
        with in_layout(self.b, layout_of(state[0])):
            return [at_place(self.b, x, self.fine, 0 if self.reverse else x.tile.sizes[self.fine] - 1) for x in state]

    def finest(self, x: Value) -> tuple[list[Digit], list[Digit]] | None:
        """The digits that cut the finest one off the axis, unless that one lies across warps."""
        layout, whole = layout_of(x), x.tile.sizes[self.axis]
        for size, axis, stride in (*layout.registers, *by_warp(layout.threads)[0]):
            if (axis, stride) == (self.axis, 1):
                source = [Digit(size, axis, 1), Digit(whole // size, axis, size)]
                return source, [Digit(size, self.fine, 1), Digit(whole // size, axis, 1)]
        return None

    def along_fine(self, state: State) -> State:
        b, size, layout = self.b, state[0].tile.sizes[self.fine], layout_of(state[0])
        if size > 2 and Digit(size, self.fine, 1) in layout.registers:
            pair = [[Value(ValueType(x.dtype), name) for x in state] for name in ("earlier", "later")]
            with b.inside(Block(pair[0] + pair[1])) as body:
                b.finish(self.combine(*pair))
            return b.op("hopper.scan", *state, bodies=[body], over=self.fine, reverse=self.reverse or None).results
        for distance in (1 << bit for bit in range((size - 1).bit_length())):
            with in_layout(b, layout):
                both = self.combine(self.behind(state, distance), state)
                state = self.chosen(self.among_first(state[0], self.fine, distance), state, both)
        return state

    def total(self, state: State) -> State:
        while self.axis in state[0].tile.axes:
            if digits := self.finest(state[0]):
                state = self.last(self.along_fine([regroup(self.b, x, *digits) for x in state]))
            else:
                state = self.in_runs(state) or gather(self.b, state, self.axis)
        return state

    def prefixes(self, state: State, inclusive: bool) -> State:
        """Unless they are `inclusive`, each place's is of those before it, so the first's is any value."""
        b, digits = self.b, self.finest(state[0])
        if digits is None:
            return self.across_warps(state, inclusive)
        scanned = self.along_fine([regroup(b, x, *digits) for x in state])
        own = scanned if inclusive else self.behind(scanned, 1)
        if self.axis in own[0].tile.axes:
            before = self.prefixes(self.last(scanned), inclusive=False)
            with in_layout(b, layout_of(own[0])):
                both = self.combine(before, own)
                both = both if inclusive else self.chosen(self.among_first(own[0], self.fine, 1), before, both)
                own = self.chosen(self.among_first(own[0], self.axis, 1), own, both)
        return [regroup(b, x, *digits[::-1]) for x in own]

    def across_warps(self, state: State, inclusive: bool) -> State:
        b, layout = self.b, layout_of(state[0])
        if runs := self.in_runs(state):
            return [b.value("stage.convert", x, type=laid_out(x, layout)) for x in self.prefixes(runs, inclusive)]
        found = self.prefixes(gather(b, state, self.axis), inclusive)
        with in_layout(b, layout):
            own = b.iota(self.axis, layout.shape[self.axis]).value
            return [b.value("tile.take", x, own, axes=(self.axis,)) for x in found]

    def in_runs(self, state: State) -> State | None:
        """The state with each thread's places side by side, if it has too many for a warp to gather as they are."""
        layout = layout_of(state[0])
        runs = in_runs(layout, self.axis)
        if runs == layout or gathered(layout, self.axis).register_count <= _MOST_GATHERED:
            return None
        return [self.b.value("stage.convert", x, type=laid_out(x, runs)) for x in state]
