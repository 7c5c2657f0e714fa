"""The `hopper` dialect: instructions. Tiles have register layouts, and buffers have offsets in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from cutile.grammar.declare import Axes, declare
from cutile.grammar.dialects import stage, tiles
from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dialects.shapes import require_integer_scalar
from cutile.grammar.dialects.stage import ACCESS_ATTRIBUTES, INDEX, access_result, require_handle, shared_result
from cutile.grammar.dialects.tiles import Combiner
from cutile.grammar.dtypes import BOOL, F32, Array, convert
from cutile.grammar.errors import TileError
from cutile.grammar.layout import Layout
from cutile.grammar.nodes import Op
from cutile.grammar.types import BufferType, HandleType, Type, ValueType


def _require_indices(op: Op, first: int) -> None:
    for value in op.operands[first:]:
        require_integer_scalar(value, f"an index of {op.name}")


def _from_registers(op: Op, axis: str | None = None) -> list[Type]:
    """The stated result of an op that works on a tile's registers, and changes its size only along one axis."""
    x, result = op.operands[0].tile, op.result.tile
    if x.layout is None or (axis and axis not in x.axes) or x.sizes | {axis: 1} != result.sizes | {axis: 1}:
        raise TileError(f"{op.name} cannot make {result} from {x}", "give it a tile with a layout, and matching axes")
    return [result]


@declare("hopper.map", "into? enabled?", bodies="element")
def map_(op: Op, axes: Axes) -> list[Type]:
    """Runs its body, which is pointwise, for one register after another. All that it yields has one layout.

    It may write its one result `into` a tile's registers, and leave those as they are in a thread not `enabled`.
    """
    types = [value.type for value in op.body.yielded]
    if op.operands and [x.type for x in op.operands] != [*types, ValueType(BOOL)][: max(len(op.operands), len(types))]:
        raise TileError("hopper.map cannot write its results into these operands", "give one of its type, then a bool")
    return types


@declare("hopper.any", "x")
def any_(op: Op, axes: Axes) -> list[Type]:
    """Whether any of this thread's elements of a float tile is neither zero nor NaN."""
    return [ValueType(BOOL)]


any_.means(lambda op, x: np.asarray(np.any(abs(x) > 0)))


@declare("hopper.pack", "x", typed=True, traits="in_registers")
def pack(op: Op, axes: Axes) -> list[Type]:
    """Rounds f32 to a narrower float, or widens fp8 to f16, two registers at a time."""
    return _from_registers(op)


@pack.means
def _pack(op: Op, x: Array) -> Array:
    return convert(x, op.operands[0].dtype, op.result.dtype)


@declare("hopper.pairs", "x y", {"by": Literal["add", "sub", "mul"]}, traits="in_registers")
def pairs(op: Op, axes: Axes) -> list[Type]:
    """Arithmetic on two tiles of 16-bit floats in one layout, two registers at a time."""
    return [op.operands[0].tile]


@pairs.means
def _pairs(op: Op, x: Array, y: Array) -> Array:
    dtype = op.result.dtype
    return convert(POINTWISE[op["by"]].numpy(convert(x, dtype, F32), convert(y, dtype, F32)), F32, dtype)


@declare("hopper.pick", "x place")
def pick(op: Op, axes: Axes) -> list[Type]:
    """One element, for all of a warp, of a tile whose one axis lies along the lanes."""
    return [ValueType(op.operands[0].dtype)]


@pick.means
def _pick(op: Op, x: Array, place: Array) -> Array:
    return np.asarray(x[place])


@declare("hopper.move", "x", {"axis?": str, "offset?": int}, typed=True, traits="in_registers", since="layout")
def move(op: Op, axes: Axes) -> list[Type]:
    """A `stage.window`, or without an axis a `stage.convert`, in which each element stays with its thread."""
    return _from_registers(op, op.get("axis"))


@move.means
def _move(op: Op, x: Array) -> Array:
    return stage.shifted(op, x) if "axis" in op.attributes else x


@declare("hopper.slide", "x", {"axis": str, "offset": int}, since="layout")
def slide(op: Op, axes: Axes) -> list[Type]:
    """A `stage.window` of a tile's own size, by shuffles, along an axis that lies wholly in a warp's lanes."""
    x = op.operands[0].tile
    if x.layout is None or op["axis"] not in x.axes:
        raise TileError(
            f"hopper.slide cannot move {x} along {op['axis']}", "give it a tile with a layout and that axis"
        )
    return [x]


slide.means(stage.shifted)


@declare("hopper.permute", "x", typed=True, since="layout")
def permute(op: Op, axes: Axes) -> list[Type]:
    """A `stage.convert` by shuffles, of a vector of which each warp has a copy along its lanes."""
    if len(op.operands[0].tile.shape) != 1:
        raise TileError(f"hopper.permute cannot convert {op.operands[0].tile}", "give it a tile with one axis")
    return _from_registers(op)


permute.means(stage.unchanged)


@declare("hopper.take", "x indices*", {"axes": tuple[str, ...]}, typed=True, since="layout")
def take(op: Op, axes: Axes) -> Sequence[Type]:
    """A `tile.take` by selects and shuffles, along axes that lie in a warp. Outside the tile it gives any value."""
    if op.operands[0].tile.layout is None:
        raise TileError(f"hopper.take cannot take from {op.operands[0].tile}", "give it a tile with a layout")
    return tiles.take.rule(op, axes)


take.means(tiles.taken_from)


@declare("hopper.butterfly", "x", {"axis": str, "flips": int}, since="layout")
def butterfly(op: Op, axes: Axes) -> list[Type]:
    """Place `i` along an axis gets place `i ^ flips`. Each bit that flips is one of a register's or a lane's number."""
    x = op.operands[0].tile
    if x.layout is None or (found := x.layout.flipped(op["axis"], op["flips"])) is None or found[0] >= 32:
        raise TileError(f"hopper.butterfly cannot flip {x} within a warp", "use a tile.take")
    return [x]


@butterfly.means
def _butterfly(op: Op, x: Array) -> Array:
    type = op.result.tile
    return np.asarray(x.take(np.arange(type.sizes[op["axis"]]) ^ op["flips"], type.axes.index(op["axis"])))


@declare("hopper.fold", "x", {"over": str, "by": Combiner}, typed=True, since="layout")
def fold(op: Op, axes: Axes) -> list[Type]:
    """Reduces the places along an axis that each thread holds. The axis keeps one place for each thread along it."""
    return _from_registers(op, op["over"])


@declare("hopper.shuffle", "x", {"over": str, "by": Combiner}, typed=True, since="layout")
def shuffle(op: Op, axes: Axes) -> list[Type]:
    """Reduces the places along an axis that a warp's lanes hold. The axis keeps one place for each warp along it."""
    return _from_registers(op, op["over"])


_VECTOR_ACCESS = {**ACCESS_ATTRIBUTES, "vector": int}
_GLOBAL_ACCESS = {**_VECTOR_ACCESS, "interleaved?": bool}


@declare("hopper.load", "tensor indices*", _GLOBAL_ACCESS, effect="read", typed=True)
def load(op: Op, axes: Axes) -> list[Type]:
    """A `stage.load`, `vector` registers at a time."""
    return access_result(op, axes)


@declare("hopper.store", "value tensor indices*", _GLOBAL_ACCESS, effect="write")
def store(op: Op, axes: Axes) -> list[Type]:
    """A `stage.store`, `vector` registers at a time. Of the threads that hold one element, one stores it.

    An `interleaved` slot of a workspace holds a vector of each thread in turn, and is loaded in the same way.
    """
    return access_result(op, axes)


@declare("hopper.shared", attributes={"offset": int, "copies": int}, typed=True)
def shared(op: Op, axes: Axes) -> list[Type]:
    """Copies of a buffer, one after another from an offset in the block's shared memory."""
    return [op.result.buffer]


@declare("hopper.read", "buffer offsets*", {"vector": int, "ldmatrix?": bool}, effect="read", typed=True)
def read(op: Op, axes: Axes) -> list[Type]:
    """A `stage.read`, `vector` registers at a time. By `ldmatrix` it is the reverse of a `hopper.stmatrix`."""
    return shared_result(op, op.operands)


@declare("hopper.write", "value buffer offsets*", {"vector": int, "blocks?": int, "staggered?": bool}, effect="write")
def write(op: Op, axes: Axes) -> list[Type]:
    """A `stage.write`, `vector` registers at a time. A team of several `blocks` writes to each one's buffer.

    If it is `staggered`, the lanes that hold the odd rows of a product take the halves of each 128 bytes of their rows
    in the other order, so that they do not meet the even rows' lanes in the banks.
    """
    return shared_result(op, op.operands[1:])


@declare("hopper.stmatrix", "value buffer", effect="write")
def stmatrix(op: Op, axes: Axes) -> None:
    """Writes a 16-bit tile in the tensor cores' layout to the start of a buffer, 16 by 16 elements a warp at a time."""
    if op.operands[0].tile.dtype is not op.operands[1].buffer.dtype:
        raise TileError(f"cannot write {op.operands[0].tile} to a buffer of {op.operands[1].dtype}", "cast it first")


@declare("hopper.refresh", effect="write")
def refresh(op: Op, axes: Axes) -> None:
    """Has the ops that follow work out their threads' addresses again, and not keep earlier ones in registers."""


_WGMMA_ATTRIBUTES = {**stage.MMA_ATTRIBUTES, "afresh?": int, "overwrites?": bool}


@declare("hopper.wgmma", "a b addend?", _WGMMA_ATTRIBUTES, effect="write", typed=True)
def wgmma(op: Op, axes: Axes) -> Sequence[Type]:
    """A `stage.mma`: a fence, a wgmma for each 32 bytes of depth and 64 rows of this warpgroup's, and a commit.

    Its descriptors may be made `afresh`, by way of that lane, so that ptxas keeps no earlier product's for it. If it
    `overwrites` the addend, that only gives the result its registers.
    """
    return stage.mma.rule(op, axes)


@declare("hopper.wgmma_wait", "products*", {"pending": int}, effect="write")
def wgmma_wait(op: Op, axes: Axes) -> list[Type]:
    """A `stage.wait`."""
    return [value.type for value in op.operands]


@declare("hopper.barriers", attributes={"offset": int, "count": int, "arrivals": int}, effect="write")
def barriers(op: Op, axes: Axes) -> list[Type]:
    """`count` mbarriers, which the block's first warp initialises to expect so many arrivals in each phase."""
    return [HandleType("barriers")]


@declare("hopper.cursor", attributes={"depth": int, "parity": int}, effect="read")
def cursor(op: Op, axes: Axes) -> list[Type]:
    """A thread's place in a ring: a slot, at first 0, and a parity that flips on each lap."""
    return [HandleType("cursor")]


@declare("hopper.advance", "cursor count?", effect="write")
def advance(op: Op, axes: Axes) -> list[Type]:
    """Gives the cursor's slot and parity, and moves it on by one slot, or by `count`."""
    require_handle(op.operands[0], "cursor")
    _require_indices(op, 1)
    return [INDEX, INDEX]


def _require_barriers(op: Op) -> None:
    require_handle(op.operands[0], "barriers")
    _require_indices(op, 1)


@declare("hopper.wait", "barriers slot parity", effect="write")
def wait(op: Op, axes: Axes) -> None:
    """Waits until an mbarrier has completed its phase of that parity."""
    _require_barriers(op)


_ARRIVE_ATTRIBUTES = {"by": Literal["thread", "copies", "warp", "warpgroup"], "bytes?": int, "blocks?": int}


@declare("hopper.arrive", "barriers slot", _ARRIVE_ATTRIBUTES, effect="write")
def arrive(op: Op, axes: Axes) -> None:
    """One arrival for each thread, warp or warpgroup, or for each thread once its cp.async `copies` have landed.

    A warp may also announce `bytes` that TMA will bring. An arrival may go to all the `blocks` of the cluster.
    """
    _require_barriers(op)


@declare("hopper.fence", attributes={"of": Literal["proxy", "barriers"]}, effect="write")
def fence(op: Op, axes: Axes) -> None:
    """Orders this thread's accesses to shared memory before TMA's and wgmma's, or its new mbarriers before any use."""


@declare("hopper.sync", attributes={"of": Literal["warp", "block", "cluster"], "relaxed?": bool}, effect="write")
def sync(op: Op, axes: Axes) -> None:
    """All the threads of a warp, a block or a cluster meet.

    A cluster's `relaxed` sync saves a fence over the whole GPU. It orders no accesses but those that set up mbarriers.
    """


@declare("hopper.meet", "number", {"threads": int, "wait": bool}, effect="write")
def meet(op: Op, axes: Axes) -> None:
    """Arrives at one of the block's numbered barriers, and may `wait` until so many threads have."""
    _require_indices(op, 0)


@declare("hopper.registers", attributes={"count": int, "to": Literal["grow", "shrink"]}, effect="write")
def registers(op: Op, axes: Axes) -> None:
    """`setmaxnreg`: each thread of this warpgroup takes registers from the block's pool, or gives them to it."""


@declare("hopper.depend", effect="write")
def depend(op: Op, axes: Axes) -> None:
    """Waits for the stream's previous kernel to finish, and lets the next one set itself up."""


_MAP_ATTRIBUTES = {
    "axes": tuple[str | None, ...],
    "box": BufferType,
    "to": Literal["load", "multicast", "store", "add"],
}


@declare("hopper.tensor_map", "tensor", _MAP_ATTRIBUTES)
def tensor_map(op: Op, axes: Axes) -> list[Type]:
    """A TMA descriptor for boxes of a tensor, whose dimensions run along the box's `axes`. Made on the host."""
    _ = op.operands[0].tensor
    return [HandleType("map")]


@declare("hopper.prefetch", "map", effect="write")
def prefetch(op: Op, axes: Axes) -> None:
    """Brings a descriptor into TMA's cache."""
    require_handle(op.operands[0], "map")


def _require_box(op: Op, first_place: int) -> None:
    wanted = len(require_handle(op.operands[0], "map")["axes"]) + len(op.operands[1].buffer.shape)
    if len(op.operands) - first_place != wanted:
        raise TileError(f"{op.name} needs {wanted} places", "give an index for each dimension, then the offsets")
    _require_indices(op, min(first_place, 3))


@declare("hopper.tma_load", "map buffer barriers slot blocks places*", effect="write")
def tma_load(op: Op, axes: Axes) -> None:
    """One thread of the warp starts to copy a box into a buffer; the bytes count toward an mbarrier as they land.

    `places` are an index for each of the tensor's dimensions, then an offset along each of the buffer's axes. Under
    a multicast map, `blocks` has a bit for each block of the cluster that gets the box and the count.
    """
    require_handle(op.operands[2], "barriers")
    _require_box(op, 5)


@declare("hopper.tma_store", "map buffer places*", effect="write")
def tma_store(op: Op, axes: Axes) -> None:
    """One thread of the warp starts to copy a box out of a buffer. `places` are as for `hopper.tma_load`.

    Under a map that is made to `add`, each element is added to the tensor's atomically.
    """
    _require_box(op, 2)


@declare("hopper.store_commit", effect="write")
def store_commit(op: Op, axes: Axes) -> None:
    """Makes a group of the warp's TMA stores since the last commit."""


@declare("hopper.store_wait", attributes={"pending": int}, effect="write")
def store_wait(op: Op, axes: Axes) -> None:
    """Waits until only the warp's latest `pending` groups of TMA stores may still be reading their buffers."""


_COPY_ATTRIBUTES = {**_VECTOR_ACCESS, "by": Literal["async", "sync", "transpose"], "threads": int, "batch?": int}


@declare("hopper.copy", "buffer tensor indices*", _COPY_ATTRIBUTES, effect="write")
def copy(op: Op, axes: Axes) -> list[Type]:
    """So many threads fill a buffer from a box of a tensor, `vector` elements a thread at a time.

    It goes by cp.async, through registers, or through registers in squares of 4 by 4 bytes that it transposes. A thread
    has a `batch` of its pieces in flight at once, or the most that divides both that and their number.
    """
    return access_result(op, axes)


@declare("hopper.gather", "buffer tensor indices*", {**_VECTOR_ACCESS, "layout": Layout}, effect="write")
def gather(op: Op, axes: Axes) -> list[Type]:
    """Each thread starts a cp.async for each vector of a buffer that the layout gives it."""
    return access_result(op, axes)


@declare("hopper.bulk", "buffer barriers slot tensor indices*", ACCESS_ATTRIBUTES, effect="write")
def bulk(op: Op, axes: Axes) -> list[Type]:
    """A warp starts a bulk copy for each row of a box inside a tensor. The bytes count toward an mbarrier."""
    return access_result(op, axes)


@declare("hopper.count", "number slot parts", {"threads": int}, effect="write")
def count(op: Op, axes: Axes) -> list[Type]:
    """A `stage.arrive` of a team that has just met: one thread counts, and tells the rest at a numbered barrier."""
    return [ValueType(BOOL)]


@declare("hopper.clear", "buffer count", {"axis": str, "threads": int}, effect="write")
def clear(op: Op, axes: Axes) -> None:
    """So many threads write zeros to a buffer's places from `count` on along an axis."""
