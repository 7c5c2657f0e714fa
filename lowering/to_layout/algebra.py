"""Makes register layouts, and works out what it takes to get from one to another."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from cutile.grammar.dialects.packing import regrouping
from cutile.grammar.layout import Digit, Layout, coordinate, weighted
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.teams import partition
from cutile.lowering.target import HOPPER, WARP, WARPGROUP

_SHORT_VECTOR = 8  # registers


def layout_of(value: Value) -> Layout:
    layout = value.tile.layout
    assert layout is not None
    return layout


def laid_out(value: Value, layout: Layout) -> ValueType:
    """The type of a tile of `value`'s elements in a layout. With no axis left it is a plain scalar."""
    return ValueType(value.dtype, tuple(layout.shape.items()), layout if layout.shape else None)


def fragment(sizes: Mapping[str, int], rows: str, columns: str, team: int, run: int = 2, parts: int = 1) -> Layout:
    """The layout of wgmma's result, or of its left operand if `run` elements make 32 bits.

    Warpgroups take 64 rows each in turn. Those for which there are no rows take one of the `parts` of the columns, and
    any that are still left repeat the work of others.
    """
    warpgroups, tiles = team // WARPGROUP, sizes[rows] // HOPPER.mma_rows
    apart, width = math.gcd(warpgroups, tiles), sizes[columns] // parts
    lanes = Digit(4, columns, run), Digit(8, rows, 1)
    threads = *lanes, Digit(4 * apart, rows, 16), Digit(parts, columns, width), Digit(warpgroups // apart // parts)
    registers = (
        Digit(run, columns, 1),
        Digit(2, rows, 8),
        Digit(width // (4 * run), columns, 4 * run),
        Digit(tiles // apart, rows, HOPPER.mma_rows * apart),
    )
    return Layout(threads, registers)


def mma_layouts(mma: Op, team: int) -> tuple[Layout, Layout | None]:
    """The layouts that a product's result, and its left operand if that is in registers, must have."""
    a, (_, parts) = mma.operands[0].type, partition(mma, team // WARPGROUP)
    result = fragment(mma.result.tile.sizes, mma["rows"], mma["columns"], team, parts=parts)
    if not isinstance(a, ValueType):
        return result, None
    return result, fragment(a.sizes, mma["rows"], mma["over"], team, 4 // a.dtype.size)


def fragment_axes(layout: Layout) -> tuple[str, str] | None:
    """The rows and the columns, if this is the layout of a wgmma's result."""
    axes = [digit.axis for digit in layout.threads[:2] if digit.axis is not None]
    if (
        layout.thread_count % WARPGROUP
        or len(set(axes)) != 2
        or len(layout.shape) != 2
        or layout.shape[axes[1]] % HOPPER.mma_rows
        or layout.shape[axes[0]] % 8
    ):
        return None
    (columns, rows), parts = axes, column_parts(layout)
    if layout.thread_count // WARPGROUP % parts or layout.shape[columns] % (8 * parts):
        return None
    return (
        (rows, columns) if layout == fragment(layout.shape, rows, columns, layout.thread_count, parts=parts) else None
    )


def column_parts(layout: Layout) -> int:
    """Among how many warpgroups the columns of a wgmma's result are dealt."""
    return math.prod(digit.size for digit in layout.threads[1:] if digit.axis == layout.threads[0].axis)


def coalesced(sizes: Mapping[str, int], unit: str, run: int, team: int, combined: Collection[str] = ()) -> Layout:
    """Each thread has `run` neighbours along `unit`, and a warp's lanes follow on.

    Warps go to the other axes first, so that a reduction along `unit` stays within a warp if it can. If only other
    axes are `combined`, those get threads last.
    """
    covered = dict.fromkeys(sizes, 1) | {unit: math.gcd(run, sizes[unit])}
    registers, threads, left = [Digit(covered[unit], unit, 1)], [], team
    others = [axis for axis in reversed(list(sizes)) if axis != unit]
    order = sorted((*others, unit), key=lambda axis: axis in combined and unit not in combined)
    even = [(unit, WARP), *((axis, team & -team) for axis in order)]
    for axis, most in even + [(axis, team) for axis in order]:
        count = math.gcd(sizes[axis] // covered[axis], left, most)
        if count.bit_count() == 1 or team // left >= WARP:
            threads.append(Digit(count, axis, covered[axis]))
            covered[axis] *= count
            left //= count
    registers += [Digit(sizes[axis] // covered[axis], axis, covered[axis]) for axis in (unit, *others)]
    return Layout((*threads, Digit(left)), tuple(registers))


def in_each_warp(tile: ValueType, team: int) -> Layout | None:
    """For a short vector, the layout that gives each warp a copy, which it can scan or rearrange with no sync."""
    if len(tile.shape) != 1 or team < WARP:
        return None
    (axis, size), lanes = tile.shape[0], math.gcd(tile.count, WARP)
    layout = Layout((Digit(lanes, axis, 1), Digit(team // lanes)), (Digit(size // lanes, axis, lanes),))
    return layout if lanes > 1 and layout.register_count <= _SHORT_VECTOR else None


def resized(layout: Layout, axis: str, size: int) -> Layout | None:
    """The layout with another size along an axis, if changing the number of registers is enough."""
    reach = max((d.size * d.stride for d in layout.threads if d.axis == axis), default=1)
    if size % reach:
        return None
    digits = list(layout.registers)
    outer = [i for i, digit in enumerate(digits) if digit.axis == axis and digit.stride >= reach]
    if len(outer) > 1:
        return None
    if outer:
        digits[outer[0]] = Digit(size // reach, axis, reach)
    else:
        digits.append(Digit(size // reach, axis, reach))
    return Layout(layout.threads, tuple(digits))


def register_sources(source: Layout, target: Layout, axis: str | None, offset: int) -> list[int | None] | None:
    """For each register of a window on a tile, the register that has its element, or None if it is outside the tile.

    There is no such list if some element would have to change threads.
    """
    if source.threads != target.threads:
        return None
    axes, sizes = list(source.shape), source.shape
    held = {tuple(coordinate(source.registers, r, a) for a in axes): r for r in range(source.register_count)}
    spread = sum((d.size - 1) * d.stride for d in source.threads if d.axis == axis)
    sources: list[int | None] = []
    for r in range(target.register_count):
        place = {a: coordinate(target.registers, r, a) + offset * (a == axis) for a in axes}
        sources.append(held.get(tuple(place.values())))
        if sources[-1] is None and (axis is None or -spread <= place[axis] < sizes[axis]):
            return None
    return sources


def regrouped(layout: Layout, source: Sequence[Digit], target: Sequence[Digit]) -> Layout:
    """The layout that has each element where it was, once each `source` digit has become its `target`.

    What becomes a digit with no axis is replicated across threads, and dropped from the registers.
    """
    parts = sorted(zip(source, target, strict=True), key=lambda pair: pair[0].stride)

    def moved(digit: Digit) -> Iterator[Digit]:
        pairs = [(old, new) for old, new in parts if old.axis == digit.axis and digit.axis is not None]
        for old, new in pairs:
            low, high = max(old.stride, digit.stride), min(old.stride * old.size, digit.stride * digit.size)
            if low < high:
                yield Digit(high // low, new.axis, new.stride * low // old.stride)
        if not pairs:
            yield digit

    threads, registers = (
        [new for digit in digits for new in moved(digit)] for digits in (layout.threads, layout.registers)
    )
    return Layout(tuple(threads), tuple(digit for digit in registers if digit.axis is not None))


def regroup_sources(op: Op) -> list[int | None]:
    """For each register of a `tile.regroup`'s result, the operand's that has its element."""
    (source, target), before, after = regrouping(op), layout_of(op.operands[0]), layout_of(op.result)
    axes = list(before.shape)
    held = {tuple(coordinate(before.registers, r, axis) for axis in axes): r for r in range(before.register_count)}

    def origin(r: int, axis: str) -> int:
        pairs = [(old, new) for old, new in zip(source, target, strict=True) if old.axis == axis]
        digits = [
            coordinate(after.registers, r, new.axis or "") // new.stride % new.size * old.stride for old, new in pairs
        ]
        return sum(digits) if pairs else coordinate(after.registers, r, axis)

    return [held[tuple(origin(r, axis) for axis in axes)] for r in range(after.register_count)]


def vectorised(layout: Layout, unit: str | None) -> Layout:
    """The layout with its registers in the order that makes the longest runs along `unit`."""
    first, reach = [], 1
    for digit in sorted(layout.registers, key=lambda digit: digit.stride):
        if digit.axis == unit and digit.stride == reach:
            first.append(digit)
            reach *= digit.size
    return Layout(layout.threads, (*first, *(digit for digit in layout.registers if digit not in first)))


def by_warp(threads: Iterable[Digit]) -> tuple[list[Digit], list[Digit]]:
    """Thread digits as those of the lane and those of the warp, with the one that spans both cut in two."""
    lanes, warps = [], []
    for weight, digit in weighted(threads):
        inside = min(digit.size, max(WARP // weight, 1))
        lanes.append(digit._replace(size=inside))
        warps.append(Digit(digit.size // inside, digit.axis, digit.stride * inside))
    return [d for d in lanes if d.size > 1], [d for d in warps if d.size > 1]


def renumbered(digits: Iterable[Digit], axis: str) -> tuple[Digit, ...]:
    """The digits with strides along an axis that number its places from 0, fastest digit first."""
    numbered, stride = [], 1
    for digit in digits:
        numbered.append(digit._replace(stride=stride) if digit.axis == axis else digit)
        stride *= digit.size if digit.axis == axis else 1
    return tuple(numbered)


def in_runs(layout: Layout, axis: str) -> Layout:
    """The layout with each thread's places along an axis side by side."""
    digits, count = renumbered(layout.registers + layout.threads, axis), len(layout.registers)
    return Layout(digits[count:], digits[:count])


def gathered(layout: Layout, axis: str) -> Layout:
    """The layout in which each warp has all of an axis: over the lanes that no other axis takes, then in registers."""
    lanes, warps = by_warp(Digit(d.size) if d.axis == axis else d for d in layout.threads)
    left, threads = layout.shape[axis], []
    for digit in lanes:
        taken = math.gcd(left, digit.size) if digit.axis is None else 1
        threads += [Digit(taken, axis), digit._replace(size=digit.size // taken)]
        left //= taken
    own, *spread = renumbered([Digit(left, axis), *threads, *warps], axis)
    return Layout(tuple(spread), (own, *(digit for digit in layout.registers if digit.axis != axis)))


def unreplicated(layout: Layout) -> Layout:
    """The layout in which the warps that would repeat one another share out the last registers instead."""
    *threads, spare = layout.threads or [Digit(1)]
    *registers, last = layout.registers or [Digit(1)]
    ways = math.gcd(spare.size, last.size) if spare.axis is None else 1
    own = last._replace(size=last.size // ways)
    shared = Digit(ways, last.axis, last.stride * own.size), spare._replace(size=spare.size // ways)
    return Layout((*threads, *shared), (*registers, own))


def folded(layout: Layout, axis: str) -> Layout:
    """What is left once each thread has reduced its own places along an axis."""
    return Layout(renumbered(layout.threads, axis), tuple(d for d in layout.registers if d.axis != axis))
