"""Sorts rows of keys that lie in shared memory, greatest first, by a bitonic network.

Each thread holds a run of neighbouring keys, and sorts it in registers. Runs are then merged in pairs, in one loop for
all the levels: keys are exchanged with other warps through shared memory, then with other lanes by shuffles, and last
within the thread. A run that must come out the other way round has its keys inverted, so every exchange is alike.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from cutile.grammar.nodes import Value
from cutile.lowering.rewrite import Index, Rewriter
from cutile.lowering.target import WARP
from cutile.lowering.to_layout.sort_keys import Key, exceeds

Run = list[Key]  # a thread's keys, each in tiles of its own
Count = Index | int

_MOST_UNROLLED = 256  # keys. With few in each thread, a loop's own steps would be most of the time.


class Rows(Protocol):
    """The shared memory that holds the rows."""

    def look_up(self, places: Index, lanes: str) -> Key: ...

    def scatter(self, keys: Sequence[Key], places: Sequence[Index]) -> None: ...


def bitonic_cost(length: int, held: int, key_bytes: int) -> int:
    """Roughly the instructions for each key, if a thread holds so many."""
    levels, merges = length.bit_length() - 1, (length // held).bit_length() - 1
    return key_bytes // 4 * (levels * (levels + 1) + merges * (merges + 1) + 12)


class BitonicSort:
    """The threads that share a row lie along two new axes, which are named after `axis`. A key has some `words`."""

    def __init__(self, b: Rewriter, rows: Rows, axis: str, length: int, held: int, words: int) -> None:
        self.b, self.rows, self.held, self.threads = b, rows, held, length // held
        self.is_unrolled = held <= 2 and length <= _MOST_UNROLLED and words == 1
        self.lanes, self.lane_axis = min(self.threads, WARP), f"{axis}.lane"
        self.lane = b.iota(self.lane_axis, self.lanes)
        self.thread = b.iota(f"{axis}.warp", self.threads // self.lanes) * self.lanes + self.lane
        self.parked = [self.thread + r * self.threads for r in range(held)]  # where the lanes share no bank

    def build(self) -> None:
        run = [self.rows.look_up(place, self.lane_axis) for place in self.parked]
        run = self.network(self.inverted(run, self.thread), _odd_even_sort(self.held))
        run = self.repeated(self.threads.bit_length() - 1, run, self.merge)
        self.rows.scatter(run, [self.thread * self.held + r for r in range(self.held)])

    def merge(self, level: Count, run: Run) -> Run:
        """Of pairs of sorted stretches of 2 to the `level` threads. The second of each pair is inverted."""
        b, near = self.b, self.lanes.bit_length() - 1
        bits = b.math("shr", self.thread, level)
        run = self.inverted(run, b.index(b.math("xor", bits, b.math("shr", bits, 1))))
        if self.threads > self.lanes:
            run = self.exchanges(run, self.from_warps, level + 1, near)
        run = self.exchanges(
            run, self.from_lanes, min(level + 1, near) if isinstance(level, int) else (level + 1).min(near), 0
        )
        return self.network(run, _bitonic_merge(self.held))

    def from_warps(self, run: Run, distance: Count) -> Run:
        self.rows.scatter(run, self.parked)
        partners = [self.b.index(self.b.math("xor", place, distance)) for place in self.parked]
        return [self.rows.look_up(place, self.lane_axis) for place in partners]

    def from_lanes(self, run: Run, distance: Count) -> Run:
        partner = self.b.math("and", self.b.math("xor", self.lane, distance), self.lanes - 1)
        return [[self.b.value("tile.take", word, partner, axes=(self.lane_axis,)) for word in key] for key in run]

    def exchanges(self, run: Run, fetch: Callable[[Run, Count], Run], high: Count, low: int) -> Run:
        """With the threads whose numbers differ in one bit, for each bit below `high` down to `low`."""
        b = self.b

        def step(i: Count, run: Run) -> Run:
            distance = 1 << (high - 1 - i)
            is_second = b.math("ne", self.thread & distance, 0)
            pairs = list(zip(run, fetch(run, distance), strict=True))
            return [_chosen(b, b.math("xor", exceeds(b, *pair), is_second), *pair) for pair in pairs]

        return self.repeated(high - low, run, step)

    def repeated(self, count: Count, run: Run, step: Callable[[Count, Run], Run]) -> Run:
        def keys(words: Sequence[Value]) -> Run:
            return [words[first : first + len(run[0])] for first in range(0, len(words), len(run[0]))]

        def on_words(i: Index, *words: Value) -> list[Value]:
            return [word for key in step(i, keys(words)) for word in key]

        if isinstance(count, int) and (self.is_unrolled or count == 0):
            return functools.reduce(lambda run, i: step(i, run), range(count), run)
        return keys(self.b.loop(0, count, [word for key in run for word in key], on_words))

    def inverted(self, run: Run, if_odd: Index) -> Run:
        mask = 0 - (if_odd & 1)
        return [[self.b.math("xor", word, mask) for word in key] for key in run]

    def network(self, run: Run, pairs: Iterable[tuple[int, int]]) -> Run:
        b, run = self.b, list(run)
        for i, j in pairs:
            x, y = run[i], run[j]
            if len(x) == 1 and x[0].dtype.size == 4:
                run[i], run[j] = [b.math("max", *x, *y)], [b.math("min", *x, *y)]
            else:
                test = exceeds(b, x, y)
                run[i], run[j] = _chosen(b, test, x, y), _chosen(b, test, y, x)
        return run


def _chosen(b: Rewriter, condition: Value, yes: Key, no: Key) -> Key:
    return [b.math("where", condition, x, y) for x, y in zip(yes, no, strict=True)]


def _bitonic_merge(size: int) -> Iterator[tuple[int, int]]:
    for bit in reversed(range(size.bit_length() - 1)):
        yield from ((i, i | 1 << bit) for i in range(size) if not i >> bit & 1)


def _odd_even_sort(size: int) -> Iterator[tuple[int, int]]:
    """Batcher's network, which has fewer pairs than a bitonic one."""
    for level in range(size.bit_length() - 1):
        for distance in (1 << bit for bit in range(level, -1, -1)):
            for start in range(distance % (1 << level), size - distance, 2 * distance):
                firsts = range(start, start + distance)
                yield from ((i, i + distance) for i in firsts if i >> level + 1 == i + distance >> level + 1)
