"""When values are live, and how many registers the live tiles take."""

from __future__ import annotations

from collections.abc import Iterable, Set

from cutile.grammar.nodes import Op, Value, resolved_of
from cutile.lowering.analysis.ir import enclosing, find, has_trait, inner_scope, is_pointwise, is_tile
from cutile.lowering.analysis.rings import unviewed
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.target import HOPPER, WARPGROUP

SPARE_REGISTERS = 28  # what a thread needs beside its tiles, for addresses, counters and temporaries


class Liveness:
    """Numbers the ops within one in program order, and gives each value the numbers at which it is live.

    A value is live from its definition to its last use. One that a loop uses from outside is live all through it.
    A buffer lives as long as its views. It is quicker to follow `only` some values.
    """

    def __init__(self, root: Op, only: Set[Value] | None = None) -> None:
        self._only = only
        self.times: dict[Op, int] = {}
        self.lives: dict[Value, range] = {}
        self._depths: dict[Value, int] = {}
        self._visit(root, [])

    def _visit(self, op: Op, around: list[list[Value]]) -> None:
        """`around` has, for each enclosing op, the values from outside that it uses."""
        self.times[op] = len(self.times)
        for value in map(unviewed, op.operands):
            if self._only is None or value in self._only:
                self._use(value, around)
        if op.bodies:
            around.append([])
            for body in op.bodies:
                self._define(body.arguments, len(around))
                for inner in body.ops:
                    self._visit(inner, around)
            for value in dict.fromkeys(around.pop()):
                self._use(value, around)
        if self._only is None or not self._only.isdisjoint(op.results):
            self._define(op.results, len(around))

    def _define(self, values: list[Value], depth: int) -> None:
        for value in values:
            self.lives[value], self._depths[value] = range(len(self.times) - 1, len(self.times)), depth

    def _use(self, value: Value, around: list[list[Value]]) -> None:
        if self._depths.get(value, 0) < len(around):
            around[self._depths.get(value, 0)].append(value)
        else:
            self.lives[value] = range(self.lives.get(value, range(0)).start, len(self.times))

    def pressure(self, mma: Op, threads: int) -> int:
        """The registers that each of so many threads needs for tiles while a product runs."""
        live = {value for value, life in self.lives.items() if self.times[mma] in life} - set(mma.operands[2:])
        return registers_of((value for value in live if not _is_recomputed(value)), threads)


def _is_recomputed(value: Value) -> bool:
    """Whether a value is a constant or an index, which is made where it is needed."""
    seen, pending = {value}, [value]
    for op in (x.source for x in pending if is_tile(x.type)):
        if op is None or not (is_pointwise(op) or has_trait(op, "generator")):
            return False
        pending += set(op.operands) - seen
        seen.update(op.operands)
    return True


def registers_of(values: Iterable[Value], threads: int) -> int:
    """What the tiles among some values take of each of the threads that share them."""
    return sum(x.tile.count * x.dtype.size // (4 * threads) for x in values if is_tile(x.type))


def registers_in_layout(value: Value) -> int:
    """What a value takes of each thread, once it has a layout. A scalar or an index counts for nothing."""
    layout = value.tile.layout if is_tile(value.type) else None
    return -(-layout.register_count * value.dtype.size // 4) if layout and not _is_recomputed(value) else 0


def largest_tile(kernel: Op) -> int:
    """Of those that a whole block holds in its registers."""
    paths, sources = enclosing(kernel), ancestry(source.result for source in find(kernel, "stage.computed"))
    own = [
        value for op, path in paths.items() if len(path) > 1 and inner_scope(path) == "block" for value in op.results
    ]
    return max((value.tile.count for value in own if is_tile(value.type) and value not in sources), default=1)


def held_across_reductions(kernel: Op, liveness: Liveness) -> int:
    """The registers, of all threads together, that keep tiles from before one of a block's reductions until after it.

    A long vector counts as the largest tile does, as the threads of each of that one's rows hold a copy.
    """
    paths, largest = enclosing(kernel), largest_tile(kernel)
    times = [liveness.times[op] for op in find(kernel, "tile.reduce") if inner_scope(paths[op]) == "block"]
    tiles = [x for x in liveness.lives if is_tile(x.type) and x.tile.count * 32 >= largest and not _is_recomputed(x)]
    lives = [(liveness.lives[x][1:-1], x.dtype.size * largest // 4) for x in tiles]
    return max((sum(words for life, words in lives if time in life) for time in times), default=0)


def register_split(kernel: Op) -> tuple[int, int] | None:
    """What `setmaxnreg` gives each consumer and each producer thread, if the even share is too little."""
    resolved, sources = resolved_of(kernel), find(kernel, "stage.source", "stage.computed")
    splits = HOPPER.register_splits.get(resolved.warpgroups) if resolved.producer else None
    return splits and splits[any(source.get("delivery") != "tma" or "piece" in source.attributes for source in sources)]


def consumer_registers(kernel: Op) -> int:
    split, threads = register_split(kernel), WARPGROUP * resolved_of(kernel).warpgroups
    return split[0] if split else min(HOPPER.thread_registers, HOPPER.processor_registers // threads)
