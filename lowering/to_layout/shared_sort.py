"""A list of keys in shared memory for each row of a tile, and a stable sort of it, greatest first.

Each key finds its place in a short run by counting those that precede it. Runs are then merged in fours: each key finds
by binary search how many of each other run precede it. The three searches hide one another's latency.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from cutile.grammar.dtypes import I32
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering import scratch
from cutile.lowering.rewrite import Index, Places, Rewriter, digits, product
from cutile.lowering.to_layout.sort_keys import Key, exceeds, yielding

_MOST_HELD = 4  # keys of a thread in one batch of rows


def _first_run(length: int) -> int:
    """It is 16 or 32, whichever gives the length if quadrupled often enough."""
    return min(length, 16 if length.bit_length() % 2 else 32)


def _merged_bits(length: int) -> range:
    """The logarithm of the runs' length before each merge."""
    return range(_first_run(length).bit_length() - 1, length.bit_length() - 1, 2)


def sort_cost(rows: int, length: int, team: int) -> int:
    """Roughly a thread's instructions."""
    probes = sum(3 * (bits + 1) for bits in _merged_bits(length))
    return 100 + math.ceil(rows * length / team) * (6 * _first_run(length) + 10 * probes)


class SharedList:
    """A list along the result's axis of a `tile.topk`. The first `length` keys are sorted, which is a power of two.

    The `team` meets before and after each write. Each of its `blocks` has a copy of the whole list.
    """

    def __init__(self, b: Rewriter, topk: Op, padding: Key, length: int, team: int, blocks: int) -> None:
        self.b, self.axis, self.padding, self.length = b, topk["into"], padding, length
        self.team, self.blocks, self.rows = team, blocks, topk.result.tile.sizes
        size = max(length, self.rows.pop(self.axis))
        self.sizes = self.rows | {self.axis: size}
        self.buffers = [b.value("stage.scratch", type=BufferType(x.dtype, tuple(self.sizes.items()))) for x in padding]

    @property
    def registers(self) -> int:
        """What a thread needs to sort a row: for each of its keys, three limits and three places beside the key."""
        return math.ceil(self.length / self.team) * (3 + sum(word.dtype.size for word in self.padding))

    def assign(self, keys: Key, axis: str) -> None:
        """Starts the list with the keys along an axis, and pads it."""
        if axis != self.axis:
            keys = [self.b.value("tile.rename", word, axes={axis: self.axis}) for word in keys]
        if keys[0].tile.sizes != self.sizes:
            self.clear()
        self._write(keys)
        self.b.op("stage.sync")

    def clear(self) -> None:
        """Pads the whole list, for another write to follow."""
        self._write([self.b.broadcast(word, ValueType.of(word.dtype, self.sizes)) for word in self.padding])

    def _write(self, keys: Key) -> None:
        self.b.op("stage.sync")
        for word, buffer in zip(keys, self.buffers, strict=True):
            self.b.op("stage.write", word, buffer, *scratch.offsets(self.b, buffer))

    def scatter(self, keys: Key, places: Value, starts: Places) -> None:
        """Keys whose places are outside the list are dropped. The rows count from their `starts`."""
        self.b.op("stage.sync")
        for word, buffer in zip(keys, self.buffers, strict=True):
            offsets = scratch.offsets(self.b, buffer, starts | {self.axis: places})
            self.b.op(
                "stage.scatter", word, buffer, *offsets, vector=1, blocks=self.blocks if self.blocks > 1 else None
            )
        self.b.op("stage.sync")

    def read(self, sizes: Mapping[str, int], start: int = 0) -> Key:
        return [scratch.read(self.b, x, ValueType.of(x.dtype, sizes), {self.axis: start}) for x in self.buffers]

    def sort(self) -> None:
        """A few rows at a time, so that the keys that are on the move fit in registers."""
        batch, room = {}, _MOST_HELD * self.team // self.length
        for axis, size in self.rows.items():
            batch[axis] = math.gcd(size, 1 << max(room, 1).bit_length() - 1)
            room //= batch[axis]
        counts = {axis: self.b.index(size // batch[axis]) for axis, size in self.rows.items()}

        def step(i: Index) -> None:
            _Sort(self, batch, {axis: place * batch[axis] for axis, place in digits(i, counts).items()}).build()

        self.b.loop(0, product(self.b, counts), [], step)


class _Sort:
    """Sorts so many `rows` of a list, from their `starts`."""

    def __init__(self, shared: SharedList, rows: dict[str, int], starts: Places) -> None:
        self.b, self.shared, self.starts, self.axis = shared.b, shared, starts, f"{shared.axis}.place"
        self.place = self.b.iota(self.axis, shared.length)
        self.type = ValueType.of(I32, rows | {self.axis: shared.length})

    def build(self) -> None:
        b, place, run, bits = self.b, self.place, _first_run(self.shared.length), _merged_bits(self.shared.length)
        own, first = self.at(place), place & -run

        def count(i: Index, rank: Value) -> list[Value]:
            precedes = exceeds(b, self.at(first + i), yielding(b, own, first + i < place))
            return [b.math("where", precedes, b.math("add", rank, 1), rank)]

        unroll = max(run // math.ceil(self.type.count / self.shared.team), 1)
        (rank,) = b.loop(0, run, [b.broadcast(first.value, self.type)], count, unroll=unroll)
        self.shared.scatter(own, rank, self.starts)
        b.loop(0, len(bits), [], lambda i: self.merge(2 * i + bits.start))

    def merge(self, bits: Index) -> None:
        """Merges each four neighbouring runs, whose length is 2 to the `bits`."""
        b, place, own, run = self.b, self.place, self.at(self.place), 1 << bits
        others = [b.index(b.math("xor", place & (0 - run), run * i)) for i in (1, 2, 3)]
        limits = [yielding(b, own, first < place) for first in others]

        def search(i: Index, *passed: Value) -> list[Value]:
            step = 1 << (bits - 1 - i).max(0)
            probes = [self.at(step - 1 + x) for x in passed]
            tests = [exceeds(b, probe, limit) for probe, limit in zip(probes, limits, strict=True)]
            return [b.math("where", test, step + x, x) for test, x in zip(tests, passed, strict=True)]

        passed = b.loop(0, bits + 1, [b.broadcast(first.value, self.type) for first in others], search)
        rank = place - (place & run * 3)
        for x, first in zip(passed, others, strict=True):
            rank = rank - first + x
        self.shared.scatter(own, rank.value, self.starts)

    def at(self, places: Index) -> Key:
        def look_up(buffer: Value) -> Value:
            offsets = scratch.offsets(self.b, buffer, self.starts | {self.shared.axis: places})
            return self.b.value(
                "stage.lookup", buffer, *offsets, type=self.type.with_dtype(buffer.dtype), lanes=self.axis
            )

        return [*map(look_up, self.shared.buffers)]
