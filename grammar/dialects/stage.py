"""The `stage` dialect: who does the work and when. Regions have become scalars, and operands pass through rings."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from cutile.grammar.declare import Axes, declare
from cutile.grammar.dialects.regions import require_yields
from cutile.grammar.dialects.shapes import aligned, require_integer_scalar
from cutile.grammar.dtypes import I32, Array
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType, Delivery, HandleType, Type, ValueType

INDEX = ValueType(I32)
ACCESS_ATTRIBUTES = {"axes": tuple[str | None, ...], "limits?": tuple[str, ...]}


class Access(NamedTuple):
    """The part of a tensor that an op reads or writes, from its last operands: tensor, indices, then counts.

    Each dimension is indexed by a scalar or a tile, plus 0, 1, 2 and so on along its entry in `axes`, if it has one.
    Along each axis in `limits`, only the first `count` places are written, or read as other than zero.
    """

    tensor: Value
    indices: tuple[Value, ...]
    axes: tuple[str | None, ...]
    counts: dict[str, Value]

    @staticmethod
    def of(op: Op) -> Access:
        axes, limits = op["axes"], op.get("limits", ())
        operands = op.operands[-1 - len(axes) - len(limits) :]
        if len(operands) <= len(axes) + len(limits) or len(operands[0].tensor.dims) != len(axes):
            raise TileError(f"{op.name} needs a tensor, an index for each dimension and a count for each limit")
        counts = dict(zip(limits, operands[1 + len(axes) :], strict=True))
        return Access(operands[0], tuple(operands[1 : 1 + len(axes)]), axes, counts)

    @property
    def operands(self) -> list[Value]:
        return [self.tensor, *self.indices, *self.counts.values()]

    @property
    def attributes(self) -> dict[str, tuple[str | None, ...] | None]:
        return {"axes": self.axes, "limits": tuple(self.counts) or None}

    @property
    def unit_axis(self) -> str | None:
        """The axis along which neighbours in the tile are neighbours in memory."""
        unit = self.tensor.tensor.unit
        axis = None if unit is None else self.axes[unit]
        elsewhere = self.axes.count(axis) > 1 or any(axis in index.tile.axes for index in self.indices)
        return None if elsewhere else axis

    @property
    def is_box(self) -> bool:
        """Whether it is a rectangle of the array."""
        named = [axis for axis in self.axes if axis is not None]
        return len(named) == len(set(named)) and not any(index.tile.shape for index in self.indices)


def require_handle(value: Value, kind: str) -> Op:
    """The op that made a handle."""
    if value.type != HandleType(kind) or value.source is None:
        raise TileError(f"{value.name or 'an operand'} is not a {kind}", "check the operands")
    return value.source


def _for_arguments(op: Op, axes: Axes) -> list[Type]:
    return [op.operands[0].tile, *(value.tile for value in op.operands[2:])]


@declare(
    "stage.for",
    "start stop carried*",
    {"depth?": int, "unroll?": int, "edge?": bool},
    effect="body",
    bodies="step",
    arguments=_for_arguments,
)
def for_(op: Op, axes: Axes) -> list[Type]:
    """Counts from `start` up to `stop`, carrying values from step to step.

    An `edge` loop has the steps that were split off another because they need its masks.
    """
    for bound in op.operands[:2]:
        require_integer_scalar(bound, "a loop's bound")
    types = [value.type for value in op.operands[2:]]
    require_yields(op.body, types)
    return types


@declare(
    "stage.level",
    "counts*",
    {"axes": tuple[str, ...]},
    effect="body",
    bodies="each",
    arguments=lambda op, axes: [INDEX] * len(op.operands),
)
def level(op: Op, axes: Axes) -> list[Type]:
    """Runs its body for each position in a grid of tiles, in parallel."""
    return []


_LAUNCH_ATTRIBUTES = {"warps": int, "cluster": int, "team": int, "shared?": int}


@declare("stage.launch", "clusters", _LAUNCH_ATTRIBUTES, effect="write", bodies="device", arguments=lambda op, axes: [])
def launch(op: Op, axes: Axes) -> list[Type]:
    """Runs its body on the device, in clusters of blocks of `warps` warps. The ops before it run on the host.

    A `team` of that many threads holds each tile. It is some or all of a block's threads, or else all of a cluster's.
    """
    return []


@declare("stage.position", attributes={"of": Literal["cluster", "block", "warpgroup", "warp"]})
def position(op: Op, axes: Axes) -> list[Type]:
    """The position of this cluster in the grid, this block in its cluster, or this warpgroup or warp in its block."""
    return [INDEX]


@declare("stage.processors")
def processors(op: Op, axes: Axes) -> list[Type]:
    """How many multiprocessors the device has."""
    return [INDEX]


@declare(
    "stage.roles",
    attributes={"consumers": int, "producers": int},
    effect="body",
    bodies="consumer producer",
    arguments=lambda op, axes: [],
)
def roles(op: Op, axes: Axes) -> list[Type]:
    """The block's first `consumers` warps run one body while the next `producers` warps run the other."""
    return []


def access_result(op: Op, axes: Axes) -> list[Type]:
    Access.of(op)
    return [result.type for result in op.results]


@declare("stage.load", "tensor indices*", ACCESS_ATTRIBUTES, effect="read", typed=True)
def load(op: Op, axes: Axes) -> list[Type]:
    """A tile from global memory, zero outside the array. A dimension's index grows along its entry in `axes`."""
    return access_result(op, axes)


@declare("stage.store", "value tensor indices*", ACCESS_ATTRIBUTES, effect="write")
def store(op: Op, axes: Axes) -> list[Type]:
    """Stores or atomically adds a tile, skipping what lies outside the array or past the counts of its `limits`."""
    return access_result(op, axes)


@declare("stage.window", "x", {"axis": str, "offset": int}, typed=True)
def window(op: Op, axes: Axes) -> list[Type]:
    """Place `i` along `axis` is place `i + offset` of `x`. Where `x` has no such place, it holds any value."""
    return [op.result.type]


@window.means
def shifted(op: Op, x: Array) -> Array:
    source, result, axis = op.operands[0].tile, op.result.tile, op["axis"]
    places = np.arange(result.sizes.get(axis, 1)) + op["offset"]
    taken = np.take(x, places, axis=source.axes.index(axis), mode="clip")
    return taken.reshape([size for _, size in result.shape])


@declare("stage.convert", "x", typed=True)
def convert(op: Op, axes: Axes) -> list[Type]:
    """`x` in another register layout."""
    return [op.result.type]


@convert.means
def unchanged(op: Op, x: Array) -> Array:
    return aligned(x, op.operands[0].tile.axes, op.result.tile.axes)


_SOURCE_ATTRIBUTES = {**ACCESS_ATTRIBUTES, "delivery": Delivery, "multicast?": tuple[str, ...]}


@declare("stage.source", "tensor indices*", _SOURCE_ATTRIBUTES)
def source(op: Op, axes: Axes) -> list[Type]:
    """Where a buffer's contents come from, and how. The blocks along the `multicast` axes of a cluster share them."""
    Access.of(op)
    return [HandleType("source")]


_RING_ATTRIBUTES = {"buffers": tuple[BufferType, ...], "depth?": int, "least": int, "most": int}


@declare("stage.ring", attributes=_RING_ATTRIBUTES, effect="read")
def ring(op: Op, axes: Axes) -> list[Type]:
    """A queue of `depth` slots in shared memory, each with some buffers. Allocation picks from `least` to `most`."""
    return [HandleType("ring")]


def _buffers(op: Op) -> list[Type]:
    return list(require_handle(op.operands[0], "ring")["buffers"])


@declare("stage.take", "ring sources*", effect="write")
def take(op: Op, axes: Axes) -> list[Type]:
    """A `stage.put` and a `stage.acquire` in one, before there are roles."""
    return _buffers(op)


@declare("stage.put", "ring sources*", effect="write")
def put(op: Op, axes: Axes) -> list[Type]:
    """Waits for the ring's next slot to be free, fills its buffers from the sources, and publishes it."""
    _buffers(op)
    return []


@declare("stage.acquire", "ring", effect="write")
def acquire(op: Op, axes: Axes) -> list[Type]:
    """Waits for the ring's next slot to be published, and gives its buffers."""
    return _buffers(op)


@declare("stage.release", "ring", effect="write")
def release(op: Op, axes: Axes) -> list[Type]:
    """Frees the oldest slot that this warpgroup holds."""
    _buffers(op)
    return []


@declare("stage.skip", "ring count", effect="write")
def skip(op: Op, axes: Axes) -> list[Type]:
    """Passes over slots that another warpgroup reads."""
    _buffers(op)
    return []


@declare("stage.turn", attributes={"to": Literal["take", "pass"]}, effect="write")
def turn(op: Op, axes: Axes) -> list[Type]:
    """Waits for this warpgroup's turn at the tensor cores, or passes it to the next. The first warpgroup starts."""
    return []


@declare("stage.scratch", attributes={"copies?": int, "private?": bool}, effect="read", typed=True)
def scratch(op: Op, axes: Axes) -> list[Type]:
    """A buffer of the team's. Unless it is `private`, other buffers may use its memory before and after it."""
    return [op.result.buffer]


@declare("stage.slot", "buffer index")
def slot(op: Op, axes: Axes) -> list[Type]:
    """One of the copies of a buffer."""
    require_integer_scalar(op.operands[1], "a slot's index")
    return [op.operands[0].buffer]


@declare("stage.write", "value buffer offsets*", effect="write")
def write(op: Op, axes: Axes) -> list[Type]:
    """Writes a tile into a buffer, at an offset along each of the buffer's axes."""
    return shared_result(op, op.operands[1:])


@declare("stage.read", "buffer offsets*", effect="read", typed=True)
def read(op: Op, axes: Axes) -> list[Type]:
    """Reads a tile from a buffer, at an offset along each of the buffer's axes."""
    return shared_result(op, op.operands)


def shared_result(op: Op, place: list[Value]) -> list[Type]:
    if len(place) != 1 + len(place[0].buffer.shape):
        raise TileError(f"{op.name} needs an offset for each axis of its buffer")
    for offset in place[1:]:
        require_integer_scalar(offset, "an offset in a buffer")
    return [result.type for result in op.results]


@declare("stage.sync", attributes={"publish?": bool}, effect="write")
def sync(op: Op, axes: Axes) -> list[Type]:
    """The team meets. With `publish`, what it wrote to shared memory becomes visible to the tensor cores too."""
    return []


MMA_ATTRIBUTES = {"rows": str, "columns": str, "over": str}


@declare("stage.mma", "a b addend?", MMA_ATTRIBUTES, effect="write", typed=True)
def mma(op: Op, axes: Axes) -> list[Type]:
    """Starts a product on the tensor cores. Its result and operands are in use until a `stage.wait` covers it.

    `a` is a tile or a buffer with axes `rows` and `over`. `b` is a buffer with `columns` and `over`.
    """
    (a, b, *addend), result = op.operands, op.result.tile
    left, right = (a.type if isinstance(a.type, BufferType) else a.tile).sizes, b.buffer.sizes
    depth, fits = {op["over"]: right.get(op["over"])}, all(value.tile.shape == result.shape for value in addend)
    if not fits or [left, right] != [depth | {op[side]: result.sizes.get(op[side])} for side in ("rows", "columns")]:
        raise TileError(f"the operands of {op.name} do not give {result}", "match their axes to its attributes")
    return [op.result.tile]


@declare("stage.wait", "products*", {"pending": int}, effect="write")
def wait(op: Op, axes: Axes) -> list[Type]:
    """Waits until only the latest `pending` products may be unfinished, and hands on the given results."""
    return [value.type for value in op.operands]
