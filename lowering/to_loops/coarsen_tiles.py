"""Has a block take several neighbouring tiles at once, and jams their walks into one, so that they share their loads.

    stage.level (ms, ns) { acc = stage.for { dot (a[m], b[n], acc) }; store (acc) }
    ->  stage.level (ms, ceil(ns / 2)) {
          acc, other = stage.for { x = a[m]; dot (x, b[2n], acc); dot (x, b[2n + 1], other) }
          store (acc); store (other) }

A tile past the last one runs like the others, to no effect.
"""

from __future__ import annotations

import itertools
from collections import Counter

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.grid import Grid
from cutile.lowering.analysis.ir import find, is_hollow
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.diagnostics import note, refusal
from cutile.lowering.rewrite import Index, Rewriter
from cutile.lowering.spare_tiles import silence
from cutile.lowering.transforms.canonicalize import canonicalize

Copies = list[dict[Value, Value]]  # for each of the tiles, what stands for the old values


def coarsen_tiles(kernel: Op) -> Op:
    for axis, count in kernel.get("coarsen", {}).items():
        level = find(kernel, "stage.level")[0]
        if count == 1 or is_hollow(kernel):
            continue
        if reason := _obstacle(level, axis):
            raise refusal(kernel, "coarsen", reason)
        _coarsen(kernel, level, axis, count)
        note(canonicalize(kernel), f"a block takes {count} tiles along {axis} at once, which share their loads")
    return kernel


def _obstacle(level: Op, axis: str) -> str | None:
    if axis not in level["axes"]:
        return f"the blocks are laid out along {', '.join(level['axes'])}, not {axis}"
    return "the tiles are cut at runs, or their walk is split" if find(level, "stage.run", "stage.share") else None


def _coarsen(kernel: Op, level: Op, axis: str, count: int) -> None:
    b, place = Rewriter.of(kernel, Block()), level["axes"].index(axis)
    b.location, tiles, position = level.location, b.index(level.operands[place]), level.body.arguments[place]
    level.operands[place] = tiles.ceil_divide(count).named(tiles.value.name).value
    kernel.body.ops[-1:-1] = b.block.ops
    grid, accesses = Grid(kernel), Counter(Access.of(op).tensor for op in find(level, "stage.load", "stage.store"))
    stores = find(level, "stage.store")
    for store in stores:
        if accesses[store.operands[1]] == 1 and not store.get("again"):
            store.attributes["alone"] = True  # its copies write different tiles, so need not keep their order
    silence(kernel, level.body, lambda b: b.index(position) < tiles, [x for x in stores if grid.falls_outside(x, axis)])
    with b.inside(Block()) as body:
        copies = [{position: (b.index(position) * count + i).value} for i in range(count)]
        _Jam(b, kernel, position).block(level.body, copies)
    level.body.ops = body.ops


class _Jam:
    def __init__(self, builder: Rewriter, kernel: Op, position: Value) -> None:
        self.b = builder
        self.own = {position, *(x for loop in find(kernel, "stage.for") for x in loop.body.arguments[1:])}

    def is_common(self, op: Op) -> bool:
        """Whether an op is a loop that takes the same steps in all the tiles. What a loop carries may differ."""
        return op.name == "stage.for" and not op.get("until") and self.own.isdisjoint(ancestry(op.operands[:2]))

    def block(self, block: Block, copies: Copies) -> None:
        for is_common, run in itertools.groupby(block.ops, self.is_common):
            ops = list(run)
            for loop in ops if is_common else ():
                self.loop(loop, copies)
            for copy in () if is_common else copies:
                self.b.copy(ops, copy)

    def loop(self, loop: Op, copies: Copies) -> None:
        counter, *carried = loop.body.arguments

        def each(values: list[Value]) -> list[Value]:
            return [copy.get(x, x) for copy in copies for x in values]

        def define(olds: list[Value], news: tuple[Value, ...] | list[Value]) -> None:
            for (copy, old), new in zip(itertools.product(copies, olds), news, strict=True):
                copy[old], new.name = new, old.name

        def step(number: Index, *state: Value) -> list[Value]:
            define([counter], [number.value] * len(copies))
            define(carried, state)
            self.block(loop.body, copies)
            self.b.location = loop.location
            return each(loop.body.yielded)

        self.b.location = loop.location
        start, stop = each(loop.operands[:2])[:2]
        define(loop.results, self.b.loop(start, stop, each(loop.operands[2:]), step, **loop.attributes))
