"""In a step with no product, does before a reduction what frees registers, and starts loads in the room that is left.

    for i: a = reduce(load x); g = load y; b = reduce(g * a); ...; sum += g
    ->  for i: g = load y; a = reduce(load x); t = g * a; sum += g; b = reduce(t); ...

Threads wait for one another in a reduction, and the compilers after ours move little across that.
"""

from __future__ import annotations

from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import find, is_movable, is_pointwise, is_tile
from cutile.lowering.analysis.liveness import registers_in_layout
from cutile.lowering.analysis.uses import leading_to


def hoist_over_reductions(kernel: Op) -> Op:
    for loop in find(kernel, "stage.for"):
        ops = loop.body.ops
        if not _has_reduction(ops) or any(op.bodies or op.name in ("stage.mma", "stage.acquire") for op in ops):
            continue
        for op in [op for op in ops if is_pointwise(op)]:
            _free_early(loop, op)
        for op in [op for op in ops if op.name == "stage.load" and is_movable(op) and is_tile(op.result.type)]:
            _load_early(loop, op)
    return kernel


def _has_reduction(ops: list[Op]) -> bool:
    return any(op.name == "tile.reduce" for op in ops)


def _lives(loop: Op) -> dict[Value, range]:
    """For each value of a step, the places of the ops before which it holds registers."""
    ops = loop.body.ops
    starts = dict.fromkeys(loop.body.arguments, 0) | {x: i + 1 for i, op in enumerate(ops) for x in op.results}
    return {x: range(starts[x], i + 1) for i, op in enumerate(ops) for x in op.operands if x in starts}


def _free_early(loop: Op, op: Op) -> None:
    """Moves an op that is the last to use more registers than it fills to just after their other uses."""
    ops, lives = loop.body.ops, _lives(loop)
    place = ops.index(op)
    freed = {x for x in op.operands if x in lives and lives[x][-1] == place and registers_in_layout(x)}
    if sum(map(registers_in_layout, freed)) <= registers_in_layout(op.result):
        return
    needs = [i + 1 for i, x in enumerate(ops[:place]) if freed & {*x.operands} or {*x.results} & {*op.operands}]
    if _has_reduction(ops[(first := max(needs, default=0)) : place]):
        ops.insert(first, ops.pop(place))


def _load_early(loop: Op, load: Op) -> None:
    """Moves a load up beside the step's first, unless the step would then need more registers."""
    ops, lives = loop.body.ops, _lives(loop)
    first, place = next(i for i, op in enumerate(ops) if op.name == "stage.load"), ops.index(load)
    moved = leading_to(load.results, ops[first:])
    is_free = all(is_movable(op) and not any(map(registers_in_layout, op.results)) for op in moved[:-1])
    if not is_free or not _has_reduction(ops[first:place]) or _has_reduction(moved):
        return
    sizes = {x: count for x in lives if (count := registers_in_layout(x))}
    taken = [sum(n for x, n in sizes.items() if i in lives[x]) for i in range(len(ops))]
    if max(taken[first:place]) + registers_in_layout(load.result) <= max(taken):
        ops[first:] = [*moved, *(op for op in ops[first:] if op not in moved)]
