"""Tiles in registers."""

import functools
from collections.abc import Callable, Sequence

import cutlass
from cutlass import Boolean, Float32, Int32, Numeric, Uint32, cute
from cutlass._mlir.dialects import llvm, vector

from cutile.lowering.emit.prelude.arithmetic import execute, where


def pinned(x: Numeric) -> Numeric:
    """Keeps the compiler from moving what is computed from `x` to an earlier place, such as out of a loop."""
    constraints = "=f,0" if isinstance(x, Float32) else "=r,0"
    return type(x)(llvm.inline_asm(type(x).mlir_type, [x.ir_value()], "", constraints, has_side_effects=True))


def thread_afresh(thread: Int32) -> Int32:
    """The thread's index, by a shuffle from itself. ptxas would know any other way for what it is."""
    return cute.arch.shuffle_sync(thread, thread)


def unrolled(*bounds: int) -> Callable[[Callable[[Int32], None]], None]:
    """Runs a function over a range. It is traced once and unrolled by LLVM, like a `for` with `unroll_full`.

    A `for` costs the DSL several times as much to trace, as it carries every tile that its body touches.
    """

    def run(body: Callable[[Int32], None]) -> None:
        for counter in cutlass.for_generate(*bounds, unroll=cutlass.LoopUnroll(full=True)):
            body(counter)
            cutlass.yield_out()

    return run


def registers(count: int, kind: type[Numeric]) -> cute.Tensor:
    return cute.make_rmem_tensor(count, kind)


def filled(count: int, value: Numeric) -> cute.Tensor:
    tile = registers(count, type(value))
    tile.fill(value)
    return tile


def move(to: cute.Tensor, tile: cute.Tensor) -> None:
    to.store(tile.load().to(to.element_type))


def viewed(tile: cute.Tensor, kind: type[Numeric]) -> cute.Tensor:
    """The same registers as another type."""
    count = cute.size(tile) * tile.element_type.width // kind.width
    return cute.make_tensor(cute.recast_ptr(tile.iterator, dtype=kind), count)


def copy_of(tile: cute.Tensor) -> cute.Tensor:
    return picked(tile, range(cute.size(tile)))


def picked(tile: cute.Tensor, sources: Sequence[int | None]) -> cute.Tensor:
    """Some of a tile's registers, in a new order. None stands for a zero."""
    values, copy = tile.load(), registers(len(sources), tile.element_type)
    chosen = vector.shuffle(values, cute.zeros_like(values), [cute.size(tile) if r is None else r for r in sources])
    copy.store(cute.TensorSSA(chosen, len(sources), tile.element_type))
    return copy


def across_lanes(x: Numeric, distances: tuple[int, ...], combine: Callable[[Numeric, Numeric], Numeric]) -> Numeric:
    """A butterfly reduction, which leaves its result in every lane."""
    for distance in distances:
        x = combine(x, cute.arch.shuffle_sync_bfly(x, distance))
    return x


def from_lanes(tile: cute.Tensor, lanes: int, own: Int32, most: int, places: Sequence[int]) -> cute.Tensor:
    """A vector's elements at `own` plus each place, where `own <= most`. Each register holds a run of `lanes`."""
    found = registers(len(places), tile.element_type)
    for r, place in enumerate(places):
        found[r] = cute.arch.shuffle_sync(tile[place // lanes], (own + place) & (lanes - 1))
        for later in range(place // lanes + 1, (place + most) // lanes + 1):
            other = cute.arch.shuffle_sync(tile[later], (own + place) & (lanes - 1))
            found[r] = where(own >= later * lanes - place, other, found[r])
    return found


def selected(tile: cute.Tensor, first: Int32, steps: Sequence[int], step: Int32, lane: Int32 | None = None) -> Numeric:
    """The register that is one of some steps after the first, in this lane or another."""
    found = None
    for each in steps:
        held = tile[first + each] if lane is None else cute.arch.shuffle_sync(tile[first + each], lane)
        found = held if found is None else where(step == each, held, found)
    return found


def any_nonzero(tile: cute.Tensor) -> Boolean:
    """NaN does not count. The tile is settled, or it would be worked out again on each side of the branch."""
    settle(tile)
    return functools.reduce(Boolean.__or__, (cute.math.abs(tile[r]) > 0 for r in range(cute.size(tile))))


def settle(tile: cute.Tensor) -> None:
    """Keeps the uses of a product after the wait that has just covered it."""

    @unrolled(cute.size(tile))
    def _(r: Int32) -> None:
        tile[r] = pinned(tile[r])


def anchor(tile: cute.Tensor) -> None:
    """A side effect that hangs on every register of a tile. If it ever happens, it is a sleep of no time.

    The warp votes on it, as a predicate that could differ between lanes takes the whole loop off the uniform datapath.
    """
    view = viewed(tile, Uint32)
    words = [view[r] for r in range(cute.size(view))]
    while len(words) > 1:
        three = [word.ir_value() for word in (*words, Uint32(0))[:3]]
        words = [
            *words[3:],
            Uint32(llvm.inline_asm(Uint32.mlir_type, three, "lop3.b32 $0, $1, $2, $3, 0x96;", "=r,r,r,r")),
        ]
    execute("nanosleep.u32 0;", [], cute.arch.vote_any_sync(words[0] == 1))
