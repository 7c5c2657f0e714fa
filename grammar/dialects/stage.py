"""The `stage` dialect: who does the work and when. Regions have become scalars, and operands pass through rings."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from cutile.grammar.declare import Axes, declare
from cutile.grammar.dialects.regions import WALK_FIELDS, require_yields
from cutile.grammar.dialects.shapes import aligned, require_integer_scalar
from cutile.grammar.dtypes import BOOL, I32, I64, Array
from cutile.grammar.errors import TileError
from cutile.grammar.layout import Layout
from cutile.grammar.nodes import Op, Value
from cutile.grammar.schedule import Scope, Spread
from cutile.grammar.types import BufferType, Delivery, HandleType, Type, ValueType

INDEX = ValueType(I32)
ACCESS_ATTRIBUTES = {
    "axes": tuple[str | None, ...],
    "limits?": tuple[str, ...],
    "checked?": bool,
    "again?": bool,
    "alone?": bool,
    "anywhere?": bool,
    "astray?": bool,
    "sizes?": dict[str, int],
    "unread?": str,
}


class Access(NamedTuple):
    """The part of a tensor that an op reads or writes, from its last operands: tensor, indices, then counts.

    Each dimension is indexed by a scalar or a tile, plus 0, 1, 2 and so on along its entry in `axes`, if it has one.
    Along each axis in `limits`, only the first `count` places are written, or read as other than zero. An op
    whose `checked` is false is known to stay inside the array. A gather may leave any values past the limit of its
    `unread` axis.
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
            raise TileError(
                f"{op.name} needs a tensor, an index for each dimension and a count for each limit",
                "check the operands",
            )
        counts = dict(zip(limits, operands[1 + len(axes) :], strict=True))
        return Access(operands[0], tuple(operands[1 : 1 + len(axes)]), axes, counts)

    @property
    def operands(self) -> list[Value]:
        return [self.tensor, *self.indices, *self.counts.values()]

    @property
    def attributes(self) -> dict[str, Any]:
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


_FOR_ATTRIBUTES: dict[str, Any] = {"unroll?": int, "edge?": bool, "even?": bool, "until?": bool}
_FOR_ATTRIBUTES |= {f"{name}?": object for name in WALK_FIELDS}


@declare("stage.for", "start stop carried*", _FOR_ATTRIBUTES, bodies="step", arguments=_for_arguments)
def for_(op: Op, axes: Axes) -> list[Type]:
    """Counts from `start` up to `stop`, carrying values from step to step.

    An `edge` loop has the steps that were split off another because they need its masks. An `even` one has
    about as many steps wherever it runs, whatever its bounds depend on. With `until`, it ends once its first carried
    value is true.
    """
    for bound in op.operands[:2]:
        require_integer_scalar(bound, "a loop's bound")
    types = [value.type for value in op.operands[2:]]
    if op.get("until") and types[:1] != [ValueType(BOOL)]:
        raise TileError("a loop that runs until something holds must carry that first, as a bool", "drop until")
    require_yields(op.body, types)
    return types


@declare("stage.find", "start stop", bodies="test", arguments=lambda op, axes: [op.operands[0].tile], since="stage")
def find(op: Op, axes: Axes) -> list[Type]:
    """The first count from `start` up to `stop` for which the body yields true. If there is none, the later bound."""
    for bound in op.operands:
        require_integer_scalar(bound, "a search's bound")
    require_yields(op.body, [ValueType(BOOL)])
    return [op.operands[0].type]


@declare(
    "stage.level",
    "counts*",
    {"scope": Scope, "axes": tuple[str, ...], "spread?": Spread, "most?": int},
    effect="write",
    bodies="each",
    arguments=lambda op, axes: [count.tile for count in op.operands],
    until="stage",
)
def level(op: Op, axes: Axes) -> None:
    """Runs its body for each position in a grid of tiles, in parallel. The grid has at `most` so many."""


_RUN_ATTRIBUTES = {"axis": str, "size": int, "rest?": bool, "packed?": bool}


@declare("stage.run", "ends position", _RUN_ATTRIBUTES, until="stage")
def run(op: Op, axes: Axes) -> list[Type]:
    """For a level that is cut at runs: the group of the tile at a position, the tile's start, and the end of its run.

    The tiles of group g take the positions from its start // `size` + g on. At those left over, the start is not
    before the end. If it is `packed`, running such a tile has no effect, and blocks may number the tiles as they like.
    """
    require_integer_scalar(op.operands[1], "a tile's position")
    if op["axis"] not in axes or len(op.operands[0].tensor.dims) != 1 or op["size"] < 1:
        raise TileError("stage.run needs a vector of ends, an axis and a tile's size", "check the operands")
    return [INDEX, *[ValueType(axes[op["axis"]].index_dtype)] * 2]


@declare("stage.team", attributes={"threads": int}, bodies="each", since="stage")
def team(op: Op, axes: Axes) -> list[Type]:
    """Each run of so many threads does the body as a team of its own, with its own tiles, buffers and rings.

    It may yield scalars, which must be the same in every team.
    """
    if any(value.tile.shape for value in op.body.yielded):
        raise TileError("a team yields a tile, which the threads around it could not share", "yield only scalars")
    return [value.type for value in op.body.yielded]


@declare("stage.share", "steps", {"split?": object}, until="stage")
def share(op: Op, axes: Axes) -> list[Type]:
    """This block's part of a split walk: its first step, its stop, its number, and how many parts there are.

    Then the workspace slot of part 0, and the slots from one part to the next. `split` is as in a schedule. Until
    the blocks are dealt out, there is one part.
    """
    return [op.operands[0].tile, op.operands[0].tile, *[INDEX] * 4]


@declare("stage.workspace", "slots?", effect="read", typed=True)
def workspace(op: Op, axes: Axes) -> list[Type]:
    """A tensor of the runtime's, with `slots` as its first extent, in which the parts of split walks wait."""
    return [op.result.tensor]


@declare("stage.arrive", "slot parts", effect="write", until="hopper")
def arrive(op: Op, axes: Axes) -> list[Type]:
    """Counts this team in at a slot's counter, and gives whether it is the last of so many.

    The last one sees all that the others stored, and the counter is then zero again.
    """
    return [ValueType(BOOL)]


_LAUNCH_ATTRIBUTES = {"warps": int, "cluster": int, "team": int, "resident?": int, "shared?": int}


@declare("stage.launch", "clusters", _LAUNCH_ATTRIBUTES, effect="write", bodies="device", since="stage")
def launch(op: Op, axes: Axes) -> None:
    """Runs its body on the device, in clusters of blocks of `warps` warps. The ops before it run on the host.

    A `team` of that many threads holds each tile. It is some or all of a block's threads, or else all of a cluster's.
    Registers are budgeted so that `resident` blocks can share a multiprocessor.
    """


@declare("stage.position", attributes={"of": Literal["cluster", "block", "warpgroup", "warp", "thread"]}, since="stage")
def position(op: Op, axes: Axes) -> list[Type]:
    """The position of this cluster in the grid, this block in its cluster, or a smaller part in its block."""
    return [INDEX]


@declare("stage.dimension", "tensor", {"number": int})
def dimension(op: Op, axes: Axes) -> list[Type]:
    """The extent of one of a tensor's dimensions."""
    if not 0 <= op["number"] < len(op.operands[0].tensor.dims):
        raise TileError(f"{op.operands[0].name} has no dimension {op['number']}", "count them from 0")
    return [ValueType(I64)]


@declare("stage.processors", since="stage")
def processors(op: Op, axes: Axes) -> list[Type]:
    """How many multiprocessors the device has."""
    return [INDEX]


@declare("stage.roles", attributes={"consumers": int, "producers": int}, bodies="consumer producer", since="stage")
def roles(op: Op, axes: Axes) -> None:
    """The block's first `consumers` warps run one body while the next `producers` warps run the other."""


def access_result(op: Op, axes: Axes) -> list[Type]:
    Access.of(op)
    return [result.type for result in op.results]


@declare(
    "stage.load", "tensor indices*", ACCESS_ATTRIBUTES, effect="read", typed=True, traits="fillable", until="hopper"
)
def load(op: Op, axes: Axes) -> list[Type]:
    """A tile from global memory, zero outside the array. A dimension's index grows along its entry in `axes`.

    Where it has been padded, `sizes` are the places that matter.
    """
    return access_result(op, axes)


@declare("stage.store", "value tensor indices*", ACCESS_ATTRIBUTES, effect="write", traits="observable", until="hopper")
def store(op: Op, axes: Axes) -> list[Type]:
    """Stores or atomically adds a tile, skipping what lies outside the array or past the counts of its `limits`.

    It is marked `again` if another step of a walk around it may store to the same places, `alone` if no other
    access does, `anywhere` if its indices may be negative, and `astray` if only scalars with no entry in `axes` may be.
    """
    return access_result(op, axes)


@declare(
    "stage.window", "x", {"axis": str, "offset": int}, typed=True, traits="crosses_threads may_alias", until="layout"
)
def window(op: Op, axes: Axes) -> list[Type]:
    """Place `i` along `axis` is place `i + offset` of `x`. Where `x` has no such place, it holds any value."""
    if op["axis"] not in op.operands[0].tile.axes:
        raise TileError(f"{op.operands[0].tile} has no axis {op['axis']}", "name one of the tile's own axes")
    return [op.result.type]


@window.means
def shifted(op: Op, x: Array) -> Array:
    source, result, axis = op.operands[0].tile, op.result.tile, op["axis"]
    places = np.arange(result.sizes.get(axis, 1)) + op["offset"]
    taken = np.take(x, places, axis=source.axes.index(axis), mode="clip")
    return np.reshape(taken, [size for _, size in result.shape])


@declare("stage.convert", "x", typed=True, traits="crosses_threads", until="layout")
def convert(op: Op, axes: Axes) -> list[Type]:
    """`x` in another register layout."""
    return [op.result.type]


@convert.means
def unchanged(op: Op, x: Array) -> Array:
    return aligned(x, op.operands[0].tile.axes, op.result.tile.axes)


@declare("stage.hold", "x", {"computed?": bool}, typed=True, since="buffers", until="buffers")
def hold(op: Op, axes: Axes) -> list[Type]:
    """A tile in shared memory, however it gets there. It may be asked that a fill have `computed` it."""
    return [op.result.buffer]


_SOURCE_ATTRIBUTES = {
    **ACCESS_ATTRIBUTES,
    "buffer": BufferType,
    "delivery": Delivery,
    "multicast?": tuple[str, ...],
    "piece?": int,
    "layout?": Layout,
}


@declare("stage.source", "tensor indices*", _SOURCE_ATTRIBUTES, since="buffers", until="hopper")
def source(op: Op, axes: Axes) -> list[Type]:
    """Where a buffer's contents come from, and how. The blocks along the `multicast` axes of a cluster share them.

    With `piece`, the buffer's rows come in boxes of that many, and the index tiles have one place for each box. The
    threads that copy any other gather share it out by `layout`.
    """
    Access.of(op)
    return [HandleType("source")]


@declare("stage.computed", "x", {"buffer": BufferType}, since="buffers", until="hopper")
def computed(op: Op, axes: Axes) -> list[Type]:
    """A source whose contents the filling threads hold in their registers."""
    return [HandleType("source")]


_RING_ATTRIBUTES = {
    "buffers": tuple[BufferType, ...],
    "readers": tuple[Literal["threads", "tensor_cores"], ...],
    "depth?": int,
    "least?": int,
    "most?": int,
    "idle?": bool,
    "late?": bool,
    "owners?": int,
    "meeting?": Literal["barrier", "block", "warpgroup", "warp"],
}


@declare("stage.ring", attributes=_RING_ATTRIBUTES, effect="read", since="buffers", until="hopper")
def ring(op: Op, axes: Axes) -> list[Type]:
    """A queue of `depth` slots in shared memory, each with some buffers.

    The schedule allows from `least` to `most` slots, and the allocation of shared memory picks the depth. An `idle`
    ring's slot may be released with nothing having read it, and a `late` one's only in the step after its own.
    Each of its `owners` has a queue of its own.
    Fills and reads meet at mbarriers, or else by syncs of a scope: then a put begins with a sync, which also publishes
    the puts before it.
    """
    return [HandleType("ring")]


def _buffers(op: Op) -> list[Type]:
    return list(require_handle(op.operands[0], "ring")["buffers"])


@declare("stage.take", "ring sources*", effect="write", since="buffers", until="stage")
def take(op: Op, axes: Axes) -> list[Type]:
    """A `stage.put` and a `stage.acquire` in one, before there are roles."""
    return _buffers(op)


@declare("stage.put", "ring sources*", {"free?": bool}, effect="write", since="stage", until="hopper")
def put(op: Op, axes: Axes) -> None:
    """Waits for the ring's next slot, unless it is known to be `free`, and fills its buffers from the sources."""
    _buffers(op)


@declare("stage.publish", "ring", effect="write", since="stage", until="hopper")
def publish(op: Op, axes: Axes) -> None:
    """Makes the puts so far visible to the ring's readers. Where they meet at mbarriers, each put has done so."""
    _buffers(op)


@declare("stage.acquire", "ring", effect="write", since="stage", until="hopper")
def acquire(op: Op, axes: Axes) -> list[Type]:
    """Waits for the ring's next slot to be published, and gives its buffers."""
    return _buffers(op)


@declare("stage.reacquire", "ring", effect="write", since="stage", until="hopper")
def reacquire(op: Op, axes: Axes) -> list[Type]:
    """Gives the buffers of a slot that this reader still holds. Slots are reacquired once each, in their order."""
    return _buffers(op)


@declare("stage.release", "ring", effect="write", since="buffers", until="hopper")
def release(op: Op, axes: Axes) -> None:
    """Frees the oldest slot that this reader holds."""
    _buffers(op)


@declare("stage.skip", "ring count", effect="write", since="stage", until="hopper")
def skip(op: Op, axes: Axes) -> None:
    """Passes over slots that another warpgroup reads."""
    _buffers(op)


@declare("stage.anchor", "x", effect="write", since="stage")
def anchor(op: Op, axes: Axes) -> None:
    """Does nothing, but needs all of `x` to do it, so that no later compiler can put off computing that."""
    _ = op.operands[0].tile


@declare("stage.turn", attributes={"to": Literal["take", "pass"]}, effect="write", since="stage", until="hopper")
def turn(op: Op, axes: Axes) -> None:
    """Waits for this warpgroup's turn at the tensor cores, or passes it to the next. The first warpgroup starts."""


@declare(
    "stage.scratch",
    attributes={"copies?": int, "private?": bool},
    effect="read",
    typed=True,
    since="buffers",
    until="hopper",
)
def scratch(op: Op, axes: Axes) -> list[Type]:
    """A buffer of the team's. Unless it is `private`, other buffers may use its memory before and after it."""
    return [op.result.buffer]


@declare("stage.slot", "buffer index", since="hopper")
def slot(op: Op, axes: Axes) -> list[Type]:
    """One of the copies of a buffer."""
    require_integer_scalar(op.operands[1], "a slot's index")
    return [op.operands[0].buffer]


@declare("stage.view", "buffer", {"first?": int}, typed=True, since="buffers")
def view(op: Op, axes: Axes) -> list[Type]:
    """The same memory as a buffer, under other names for its axes, or with rows of another element type.

    With `first`, it is only some whole panels of a swizzled buffer, from that column on.
    """
    old, new, first = op.operands[0].buffer, op.result.buffer, op.get("first")
    if len({(x.dimensions[:-1], x.bytes if first is None else x.dtype, x.swizzle, x.padded) for x in (old, new)}) > 1:
        raise TileError("stage.view changes the rows of a buffer", "give it the buffer's rows, bytes and swizzle")
    if first is not None and not is_run_of_panels(new, old, first):
        raise TileError("stage.view takes other than whole panels of a buffer", "correct its first column or its width")
    return [new]


def is_run_of_panels(part: BufferType, whole: BufferType, first: int) -> bool:
    """Whether a buffer could lie in another with the same rows from a column on, where a swizzle's pattern starts."""
    width, rows = part.dimensions[-1], math.prod(whole.dimensions[:-1])
    aligned = whole.swizzle > 0 and rows % 8 == first % whole.panel == width % whole.panel == 0
    return aligned and 0 <= first <= whole.dimensions[-1] - width


def view_offset(view: Op) -> int:
    """The bytes from a buffer's start to that of a `stage.view` of it."""
    type = view.operands[0].buffer
    return int(view.get("first", 0)) * math.prod(type.dimensions[:-1]) * type.dtype.size


@declare("stage.write", "value buffer offsets*", effect="write", since="buffers", until="hopper")
def write(op: Op, axes: Axes) -> list[Type]:
    """Writes a tile into a buffer, at an offset along each of the buffer's axes."""
    return shared_result(op, op.operands[1:])


@declare("stage.read", "buffer offsets*", effect="read", typed=True, since="buffers", until="hopper")
def read(op: Op, axes: Axes) -> list[Type]:
    """Reads a tile from a buffer, at an offset along each of the buffer's axes."""
    return shared_result(op, op.operands)


@declare("stage.lookup", "buffer offsets*", {"vector?": int, "lanes?": str}, effect="read", typed=True, since="buffers")
def lookup(op: Op, axes: Axes) -> list[Type]:
    """A `stage.read` whose offsets may be tiles. Along an axis that the result lacks, they are the places read.

    It may name the axis along which a warp's `lanes` had best lie.
    """
    if len(op.operands) != 1 + len(op.operands[0].buffer.shape) or not all(x.dtype.is_integer for x in op.operands[1:]):
        raise TileError("stage.lookup needs an integer offset for each axis of its buffer", "check the operands")
    if op.get("vector", 1) > 1 and looks_up_singly(op):
        raise TileError("stage.lookup reads vectors, but its offsets vary within them", "give it vector: 1")
    return [op.result.type]


def looks_up_singly(lookup: Op) -> bool:
    """Whether neighbours along a buffer's rows may have different offsets."""
    return any(axis in x.tile.axes for axis, _ in lookup.operands[0].buffer.shape[-1:] for x in lookup.operands[1:])


def shared_result(op: Op, place: list[Value]) -> list[Type]:
    if len(place) != 1 + len(place[0].buffer.shape):
        raise TileError(f"{op.name} needs an offset for each axis of its buffer", "check the operands")
    for offset in place[1:]:
        require_integer_scalar(offset, "an offset in a buffer")
    return [result.type for result in op.results]


@declare("stage.sync", "reused*", {"publish?": bool}, effect="write", since="buffers", until="hopper")
def sync(op: Op, axes: Axes) -> None:
    """The team meets. With `publish`, what it wrote to shared memory becomes visible to the tensor cores too.

    A sync that names `reused` scratch buffers is there only to wait for the earlier readers of their memory.
    """


MMA_ATTRIBUTES = {"rows": str, "columns": str, "over": str, "whole?": bool}


@declare("stage.mma", "a b addend?", MMA_ATTRIBUTES, effect="write", typed=True, since="buffers", until="hopper")
def mma(op: Op, axes: Axes) -> list[Type]:
    """Starts a product on the tensor cores. Its result and operands are in use until a `stage.wait` covers it.

    `a` is a tile or a buffer with axes `rows` and `over`. `b` is a buffer with `columns` and `over`. A `whole` product
    is not dealt out by columns.
    """
    (a, b, *addend), result = op.operands, op.result.tile
    left, right = (a.type if isinstance(a.type, BufferType) else a.tile).sizes, b.buffer.sizes
    depth, fits = {op["over"]: right.get(op["over"])}, all(value.tile.shape == result.shape for value in addend)
    if not fits or [left, right] != [depth | {op[side]: result.sizes.get(op[side])} for side in ("rows", "columns")]:
        raise TileError(f"the operands of {op.name} do not give {result}", "match their axes to its attributes")
    return [op.result.tile]


@declare("stage.wait", "products*", {"pending": int}, effect="write", since="buffers", until="hopper")
def wait(op: Op, axes: Axes) -> list[Type]:
    """Waits until only the latest `pending` products may be unfinished, and hands on the given results."""
    return [value.type for value in op.operands]
