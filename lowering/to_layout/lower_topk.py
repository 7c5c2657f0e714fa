"""Takes a top-k by the cheapest of three methods. Each is made of loops, so that the size of its code has a bound.

    v, i = tile.topk (x, indices, present) [over: N, into: J, k: 50]
    ->  sort:       all of x goes to shared memory, and is sorted by a bitonic network
        threshold:  the best of each of 2k groups or more are sorted. The k-th of those is a threshold that few
                    elements of x pass, and those few are packed into shared memory and sorted.
        rounds:     stage.for (0, k) { the best of what is left, by two reductions }

Rounds are all that is open to a single thread, or where shared memory is short.
"""

from __future__ import annotations

import math

from cutile.grammar.dialects.ranking import last_ranked
from cutile.grammar.dialects.tiles import identity
from cutile.grammar.dtypes import BOOL
from cutile.grammar.layout import Digit
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import find
from cutile.lowering.analysis.liveness import registers_of
from cutile.lowering.analysis.shared_memory import spare_bytes, team_counts
from cutile.lowering.analysis.teams import teams
from cutile.lowering.analysis.uses import users
from cutile.lowering.diagnostics import note
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.target import HOPPER, WARP
from cutile.lowering.to_buffers.unroll_topk import by_rounds, reduced, width_of
from cutile.lowering.to_layout.shared_sort import SharedList, sort_cost
from cutile.lowering.to_layout.sort_keys import Key, Keys, exceeds, yielding
from cutile.lowering.transforms.canonicalize import canonicalize

_NEIGHBOURS = 4  # that go into one group, as a thread loads them together
_SPARE_REGISTERS = 88  # that a thread needs beside its keys, mostly for their places


def lower_topk(kernel: Op) -> Op:
    if not find(kernel, "tile.topk"):
        return kernel
    (launch,), sizes, uses = find(kernel, "stage.launch"), teams(kernel), users(kernel)
    counts = team_counts(kernel, sizes, find(kernel, "tile.topk"))
    spare = spare_bytes(kernel) * 3 // 4  # the rest is for reductions and conversions

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name != "tile.topk":
            return None
        room = spare // counts[op] // (len(counts) if counts[op] > 1 else 1)  # teams cannot reuse one another's buffers
        whole, few = Keys(b, op, indexed=bool(uses[op.results[1]])), Keys(b, op, indexed=True)
        length = _list_length(op, sizes[op], room, whole.bytes, few.bytes)
        subject = f"the top {op['k']} of {op.operands[0].tile}"
        if length is None:
            note(kernel, f"{subject} are found one by one, by reductions")
            return by_rounds(b, op)
        note(
            kernel,
            f"{subject} are found by {'a threshold and ' * (length < width_of(op))}sorting {length} in shared memory",
        )
        return _by_sorting(b, op, few if length < width_of(op) else whole, length, launch, sizes[op])

    return canonicalize(rewrite(kernel, rule))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _list_length(op: Op, team: int, room: int, whole_key: int, distinct_key: int) -> int | None:
    """How many keys of each row to sort, or None if rounds are cheaper. Costs are roughly a thread's instructions.

    A key has so many bytes in a sort of the whole, and so many under a threshold, for which no two may be equal.
    """
    width, size = width_of(op), op.result.tile.sizes[op["into"]]
    rows = op.result.tile.count // size
    held, whole, few = math.ceil(rows * width / team), _power_of_two(width), _power_of_two(max(2 * op["k"], WARP))
    costs: dict[int | None, int] = {None: min(op["k"], width) * (9 * held + 100)}
    if team >= WARP and width > 1 and max(whole, size) * rows * whole_key <= room:
        costs[whole] = sort_cost(rows, whole, team, whole_key)
    partials = few * min(_NEIGHBOURS, math.ceil(rows / 8))  # if lanes lie along the rows, neighbours are in other warps
    if team >= WARP and few < whole == width and partials * rows * distinct_key <= room:
        costs[few] = 2 * sort_cost(rows, few, team, distinct_key) + 25 * held + 400
    return min(costs, key=costs.__getitem__)


def _by_sorting(b: Rewriter, op: Op, coding: Keys, length: int, launch: Op, team: int) -> list[Value]:
    (x, indices, present), threads = op.operands, launch["warps"] * WARP
    nowhere = b.constant(identity("min", indices.dtype), indices.dtype)
    padding = coding.encode(b.constant(last_ranked(x.dtype, coding.ascending), x.dtype), nowhere)
    keys = [b.math("where", present, *pair) for pair in zip(coding.encode(x, indices), padding, strict=True)]
    by_threshold = length < width_of(op)
    first = _greatest_of_groups(b, keys, op["over"], length) if by_threshold else keys
    shared = SharedList(b, op, padding, length, team, team // threads)
    shared.assign(first, op["over"])
    shared.sort()
    if by_threshold:
        _sort_passing(b, op, keys, shared)
    registers = _SPARE_REGISTERS + shared.registers + registers_of(keys, team) * by_threshold
    launch.attributes["resident"] = max(
        min(launch.get("resident", 1), HOPPER.processor_registers // threads // registers), 1
    )
    return coding.decode(shared.read(op.result.tile.sizes))


def _greatest_of_groups(b: Rewriter, keys: Key, axis: str, groups: int) -> Key:
    """Deals the keys along an axis out to so many groups, a few neighbours at a time."""
    members = keys[0].tile.sizes[axis] // groups
    run, within = min(_NEIGHBOURS, members), f"{axis}.member"
    source = Digit(run, axis, 1), Digit(groups, axis, run), Digit(members // run, axis, groups * run)
    target = Digit(run, within, 1), Digit(groups, axis, 1), Digit(members // run, within, run)
    digits = {"source": source, "target": target} if members > run else {"source": source[:2], "target": target[:2]}
    high, *lows = (b.value("tile.regroup", word, **digits) for word in keys)
    greatest = reduced(b, high, [within], "max")
    tied = [b.math("where", b.math("eq", high, greatest), low, low.dtype.limits[0]) for low in lows]
    return [greatest, *(reduced(b, low, [within], "max") for low in tied)]


def _sort_passing(b: Rewriter, op: Op, keys: Key, shared: SharedList) -> None:
    """The list's k-th key is the threshold. If more pass than it has room for, those that fit give the next one."""
    k, over, length = op["k"], op["over"], shared.length

    def attempt() -> list[Value]:
        threshold = shared.read(shared.rows, k - 1)
        passes = exceeds(b, keys, yielding(b, threshold, exceeds(b, threshold, shared.padding)))
        ones = b.math("where", passes, 1, 0)
        numbers, count = b.value("tile.cumsum", ones, over=over, any_order=True), reduced(b, ones, [over], "add")
        shared.clear()
        shared.scatter([keys], [b.math("where", passes, b.index(numbers) - 1, -1)], {})
        shared.sort()
        return [b.math("lt", length, reduced(b, count, list(shared.rows), "max"))]

    most = k * width_of(op) // length  # that can pass at first, as they lie in k groups
    attempts = math.ceil((most - k) / (length - k))
    b.loop(0, attempts, [b.constant(True, BOOL)], lambda _, again: b.branch(again, attempt, lambda: [again]))
