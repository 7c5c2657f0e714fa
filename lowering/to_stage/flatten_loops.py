"""Makes one loop of a loop that holds only another, or only a branch, so that a pipeline runs through all their steps.

    for i: n = count(i); for j < n: step(i, j)

    ->  total = the sum of count(i); i, j, n = the first place that has a step
        for total steps: step(i, j); i, j, n = j + 1 < n ? (i, j + 1, n) : the next place that has a step

A branch counts as a loop of one step or none. Only loops of products whose rings a producer fills are flattened.
"""

from __future__ import annotations

from cutile.grammar.dtypes import I32, I64
from cutile.grammar.nodes import Block, Op, Value, resolved_of
from cutile.lowering.analysis.ir import is_plain, is_tile, within
from cutile.lowering.analysis.products import products
from cutile.lowering.analysis.uses import ancestry, inputs, leading_to, users
from cutile.lowering.diagnostics import note, walk_name
from cutile.lowering.rewrite import Index, Replacement, Rewriter, check_bounds, rewrite
from cutile.lowering.transforms.dce import dce

_COUNTED_AT_ONCE = 16  # outer steps, whose loads are then in flight together


def flatten_loops(kernel: Op) -> Op:
    def rule(b: Rewriter, outer: Op) -> Replacement:
        working = [op for op in outer.body.ops if not is_plain(op)] if outer.name == "stage.for" else []
        if len(working) != 1 or not working[0].bodies or not products(working[0].body.ops):
            return None
        nest = outer.clone()
        place = outer.body.ops.index(working[0])
        if working[0].name == "tile.if" and not _branch_to_loop(kernel, nest, place):
            return None
        inner = next(op for op in nest.body.ops if not is_plain(op))
        if not _is_perfect_nest(nest, inner):
            return None
        note(kernel, f"{walk_name(outer)} and the steps inside it run as one loop")
        return _Nest(b, nest, inner).build()

    return dce(rewrite(kernel, rule)) if resolved_of(kernel).producer else kernel


def _branch_to_loop(kernel: Op, outer: Op, place: int) -> bool:
    """Replaces a branch whose other arm only passes carried values on, and says whether it was one."""
    branch = outer.body.ops[place]
    then, otherwise = branch.bodies
    if len(otherwise.ops) > bool(branch.results) or not set(otherwise.yielded) <= set(outer.body.arguments[1:]):
        return False
    b = Rewriter.of(kernel, Block())
    b.location = outer.location

    def step(_: Index, *carried: Value) -> list[Value]:
        b.copy(then.ops, mapping := dict(zip(otherwise.yielded, carried, strict=True)))
        return [mapping.get(value, value) for value in then.yielded]

    results = b.loop(0, b.cast(branch.operands[0], I32), otherwise.yielded, step)
    b.copy(outer.body.ops[place + 1 :], mapping := dict(zip(branch.results, results, strict=True)))
    b.finish([mapping.get(value, value) for value in outer.body.yielded])
    outer.body.ops[place:] = b.block.ops
    return True


def _is_perfect_nest(outer: Op, inner: Op) -> bool:
    """Whether the inner loop takes all that the outer one carries and gives it back, and the rest is cheap to redo."""
    if inner.name != "stage.for" or "unroll" in inner.attributes or "unroll" in outer.attributes:
        return False
    uses, carried = users(outer), outer.body.arguments[1:]
    passed = dict(zip(inner.operands[2:], inner.results, strict=True))
    if [passed.get(x) for x in carried] != outer.body.yielded or any(uses[x] != [inner] for x in carried):
        return False
    own = [x for x in inner.operands[2:] if x not in carried]
    before = [op for other in outer.body.ops if other is not inner for op in within(other)]
    heavy = [op for op in before if (op.bodies or op.name == "stage.load") and any(is_tile(x.type) for x in op.results)]
    return not heavy and not any(is_tile(x.type) for x in own)


class _Nest:
    """A *place* is the outer counter, the inner one, and the inner loop's own carried values, stop and other inputs.

    The flat loop carries the outer loop's values, a place, and what the next outer step loads first.
    """

    def __init__(self, builder: Rewriter, outer: Op, inner: Op) -> None:
        self.b, self.outer, self.inner = builder, outer, inner
        self.before = outer.body.ops[: outer.body.ops.index(inner)]
        self.tiles = [op for op in self.before if any(is_tile(x.type) for x in op.results)]
        counter, *carried = outer.body.arguments
        self.shared = [inner.operands[2:].index(x) for x in carried]
        self.own = [i for i, x in enumerate(inner.operands[2:]) if x not in carried]
        used = [x for op in (*self.tiles, *inner.body.ops) for x in inputs(op) if not is_tile(x.type)]
        self.kept = [inner.operands[1], *dict.fromkeys(x for x in used if x.source in self.before)]
        loads = [op for op in self.before if op.name == "stage.load"]
        self.loaded = [op.result for op in loads if not leading_to(op.operands, loads)]
        self.start, self.stop = (builder.index(bound) for bound in outer.operands[:2])
        self.is_even = counter not in ancestry(inner.operands[:2])

    def build(self) -> list[Value]:
        b = self.b
        b.location = self.inner.location
        first = dict(zip(self.loaded, self.at(self.start, self.loaded, {}), strict=True))  # to land during the count
        total, place = self.total().named("steps"), self.first_from(self.start, first)
        state = [*self.outer.operands[2:], *place, *self.at(b.index(place[0]) + 1, self.loaded, {})]
        return b.loop(0, total, state, self.step, **self.inner.attributes)[: len(self.shared)]

    def at(self, counter: Index, values: list[Value], known: dict[Value, Value]) -> list[Value]:
        """Values as an outer step would compute them. It may be no step of the loop, so its loads check bounds."""
        b, first = self.b, len(self.b.block.ops)
        b.copy(leading_to(values, self.before), mapping := {self.outer.body.arguments[0]: counter.value, **known})
        for op in (op for copy in b.block.ops[first:] for op in within(copy)):
            check_bounds(op)
        return [mapping.get(value, value) for value in values]

    def enter(self, counter: Index, known: dict[Value, Value]) -> list[Value]:
        """The first place of an outer step."""
        start, _, *carried = self.inner.operands
        return [counter.value, *self.at(counter, [start, *(carried[i] for i in self.own), *self.kept], known)]

    def steps_from(self, place: list[Value]) -> Index:
        return self.b.index(place[-len(self.kept)]) - place[1]

    def total(self) -> Index:
        b, count = self.b, (self.stop - self.start).max(0)
        if self.is_even:
            return count.widened() * self.steps_from(self.enter(self.start, {})).max(0)

        def add_some(lap: Index, total: Value) -> list[Value]:
            def add_one(offset: Index, total: Value) -> list[Value]:
                number = lap * _COUNTED_AT_ONCE + offset
                steps = self.steps_from(self.enter(self.start + number, {})).max(0)
                return [((number < count).where(steps, 0).widened() + total).value]

            return b.loop(0, _COUNTED_AT_ONCE, [total], add_one, unroll=_COUNTED_AT_ONCE)

        return b.index(b.loop(0, count.ceil_divide(_COUNTED_AT_ONCE), [b.constant(0, I64)], add_some)[0])

    def first_from(self, counter: Index, known: dict[Value, Value]) -> list[Value]:
        """The first place that has a step, from an outer step on. Mostly that is its own."""
        b, place = self.b, self.enter(counter, known)

        def search() -> list[Value]:
            with b.inside(Block([Value(counter.value.type, "later")])) as body:
                b.finish([(self.steps_from(self.enter(b.index(body.arguments[0]), {})) > 0).value])
            found = b.value("stage.find", (counter + 1).value, self.stop.value, bodies=[body])
            return self.enter(b.index(found).named("later"), {})

        return place if self.is_even else b.branch(self.steps_from(place) > 0, lambda: place, search)

    def step(self, number: Index, *state: Value) -> list[Value]:
        b, inner, (counter, *arguments) = self.b, self.inner, self.inner.body.arguments
        olds = [*(arguments[i] for i in self.shared), self.outer.body.arguments[0], counter]
        olds += [*(arguments[i] for i in self.own), *self.kept]
        place, ahead = state[len(self.shared) : len(olds)], dict(zip(self.loaded, state[len(olds) :], strict=True))
        mapping = {old: new for old, new in zip(olds, state, strict=False) if old.source in (None, *self.before)}
        for old, new in mapping.items():
            new.name = old.name.replace("_step", "_place") or new.name
        number.named(counter.name)
        b.copy(self.tiles + inner.body.ops, mapping)
        yielded = [mapping.get(value, value) for value in inner.body.yielded]
        onward = [place[0], (b.index(place[1]) + 1).value, *(yielded[i] for i in self.own), *place[-len(self.kept) :]]
        b.location = inner.location
        after = b.branch(
            self.steps_from(onward) > 0, lambda: onward, lambda: self.first_from(b.index(place[0]) + 1, ahead)
        )
        return [*(yielded[i] for i in self.shared), *after, *self.at(b.index(after[0]) + 1, self.loaded, {})]
