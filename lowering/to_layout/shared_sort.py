"""A list of keys in shared memory for each row of a tile, which can be sorted, greatest first."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cutile.grammar.dialects.shapes import joined
from cutile.grammar.dtypes import I32
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering import scratch
from cutile.lowering.rewrite import Index, Places, Rewriter, digits, product
from cutile.lowering.target import swizzled
from cutile.lowering.to_layout.bitonic_sort import BitonicSort, bitonic_cost
from cutile.lowering.to_layout.sort_keys import Key

_MOST_HELD = 16  # keys in a thread's run


def _power_below(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


def _held(rows: int, length: int, team: int) -> int:
    return min(_power_below(rows * length // team), length, _MOST_HELD)


def sort_cost(rows: int, length: int, team: int, key_bytes: int) -> int:
    """Roughly a thread's instructions."""
    return 100 + math.ceil(rows * length / team) * bitonic_cost(length, _held(rows, length, team), key_bytes)


class SharedList:
    """A list along the result's axis of a `tile.topk`. The first `length` keys are sorted, which is a power of two.

    The `team` meets before and after each write. Each of its `blocks` has a copy of the whole list.
    """

    def __init__(self, b: Rewriter, topk: Op, padding: Key, length: int, team: int, blocks: int) -> None:
        self.b, self.axis, self.padding, self.length = b, topk["into"], padding, length
        self.team, self.blocks, self.rows = team, blocks, topk.result.tile.sizes
        size = max(length, self.rows.pop(self.axis))
        self.sizes = self.rows | {self.axis: size}
        self.held, shape = _held(math.prod(self.rows.values()), length, team), tuple(self.sizes.items())
        types = [swizzled(x.dtype, *shape) if self.held > 2 else BufferType(x.dtype, shape) for x in padding]
        self.buffers = [b.value("stage.scratch", type=type) for type in types]

    @property
    def registers(self) -> int:
        """What a thread needs to sort a row: each of its keys, and a partner for it."""
        return max(self.held, self.length // self.team) * sum(word.dtype.size for word in self.padding) // 2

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

    def scatter(self, keys: Sequence[Key], places: Sequence[Value], starts: Places) -> None:
        """Keys whose places are outside the list are dropped. The rows count from their `starts`."""
        b, blocks = self.b, self.blocks if self.blocks > 1 else None
        b.op("stage.sync")
        for key, place in zip(keys, places, strict=True):
            for word, buffer in zip(key, self.buffers, strict=True):
                offsets = scratch.offsets(b, buffer, starts | {self.axis: place})
                b.op("stage.scatter", word, buffer, *offsets, vector=1, blocks=blocks)
        b.op("stage.sync")

    def read(self, sizes: Mapping[str, int], start: int = 0) -> Key:
        return [scratch.read(self.b, x, ValueType.of(x.dtype, sizes), {self.axis: start}) for x in self.buffers]

    def sort(self) -> None:
        """A few rows at a time, so that the keys that are on the move fit in registers."""
        batch, room = {}, self.held * self.team // self.length
        for axis, size in self.rows.items():
            batch[axis] = math.gcd(size, _power_below(room))
            room //= batch[axis]
        counts = {axis: self.b.index(size // batch[axis]) for axis, size in self.rows.items()}

        def step(i: Index) -> None:
            rows = _Batch(self, batch, {axis: place * batch[axis] for axis, place in digits(i, counts).items()})
            BitonicSort(self.b, rows, self.axis, self.length, self.held, len(self.padding)).build()

        self.b.loop(0, product(self.b, counts), [], step)


class _Batch(NamedTuple):
    """So many `rows` of a list, from their `starts`."""

    shared: SharedList
    rows: dict[str, int]
    starts: Places

    def for_each_row(self, places: Index) -> Value:
        sizes = joined([tuple(self.rows.items()), places.value.tile.shape])
        return self.shared.b.broadcast(places.value, ValueType.of(I32, sizes))

    def look_up(self, places: Index, lanes: str) -> Key:
        b, wanted = self.shared.b, self.for_each_row(places)
        offsets = scratch.offsets(b, self.shared.buffers[0], self.starts | {self.shared.axis: wanted})
        along = lanes if lanes in wanted.tile.axes else None
        return [
            b.value("stage.lookup", buffer, *offsets, type=wanted.tile.with_dtype(buffer.dtype), lanes=along)
            for buffer in self.shared.buffers
        ]

    def scatter(self, keys: Sequence[Key], places: Sequence[Index]) -> None:
        self.shared.scatter(keys, [self.for_each_row(x) for x in places], self.starts)
