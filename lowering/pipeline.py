"""The passes in their order, and the driver that runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op
from cutile.lowering.passes.algebra import algebra
from cutile.lowering.passes.allocate import allocate
from cutile.lowering.passes.chain import chain
from cutile.lowering.passes.choose import choose
from cutile.lowering.passes.contract import contract
from cutile.lowering.passes.decode import decode
from cutile.lowering.passes.defer import defer
from cutile.lowering.passes.distribute import distribute
from cutile.lowering.passes.early import early
from cutile.lowering.passes.epilogue import epilogue
from cutile.lowering.passes.exchange import exchange
from cutile.lowering.passes.fold import fold
from cutile.lowering.passes.fuse import fuse
from cutile.lowering.passes.gathers import gathers, repeats
from cutile.lowering.passes.halos import halos
from cutile.lowering.passes.hoist import hoist
from cutile.lowering.passes.layouts import layouts
from cutile.lowering.passes.meetings import meetings
from cutile.lowering.passes.multiply import multiply
from cutile.lowering.passes.narrow import narrow, saturate
from cutile.lowering.passes.order import order
from cutile.lowering.passes.pad import pad
from cutile.lowering.passes.prefetch import prefetch
from cutile.lowering.passes.products import products
from cutile.lowering.passes.rings import rings
from cutile.lowering.passes.roles import roles
from cutile.lowering.passes.rotate import rotate
from cutile.lowering.passes.scan import scan
from cutile.lowering.passes.select import select
from cutile.lowering.passes.shapes import shapes
from cutile.lowering.passes.share import share
from cutile.lowering.passes.split import split
from cutile.lowering.passes.unmask import unmask
from cutile.lowering.passes.widen import widen
from cutile.lowering.passes.windows import windows
from cutile.lowering.rewrite import find

Pass = Callable[[Op], Op]

# fmt: off
_TO_STAGE: list[Pass] = [
    narrow, windows, fold, gathers, saturate, fold, share, contract, shapes, pad, repeats, fold, unmask, hoist,
    products, multiply, halos, early, fold, hoist, rings, decode, widen, algebra, order, fold, hoist,
    choose, rotate, chain, prefetch, split, distribute, roles, fold,
]
_TO_HOPPER: list[Pass] = [layouts, defer, scan, exchange, epilogue, allocate, meetings, fold, select, fold, fuse]
# fmt: on

PASSES: dict[str, Pass] = {step.__name__: step for step in _TO_STAGE + _TO_HOPPER}
LEVELS = {"tile": [], "stage": _TO_STAGE, "hopper": _TO_STAGE + _TO_HOPPER}


def level_of(kernel: Op) -> str:
    if find(kernel, "tile.level"):
        return "tile"
    return "hopper" if any("shared" in launch.attributes for launch in find(kernel, "stage.launch")) else "stage"


def lower(
    kernel: Op,
    to: str = "hopper",
    passes: Sequence[str] | None = None,
    after: Callable[[str, Op], None] | None = None,
) -> Op:
    """A copy of `kernel`, taken from its own level down `to` another, or through just the named `passes`."""
    for name in passes or ():
        if name not in PASSES:
            raise TileError(f"there is no pass {name}", f"use some of {', '.join(PASSES)}")
    steps = LEVELS[to][len(LEVELS[level_of(kernel)]) :] if passes is None else [PASSES[name] for name in passes]
    kernel = kernel.clone()
    for step in steps:
        try:
            kernel = step(kernel)
        except (LookupError, ValueError, AssertionError, StopIteration) as error:
            if passes is None:
                raise
            order = ", ".join(step.__name__ for step in LEVELS["hopper"])
            raise TileError(f"{step.__name__} needs passes before it that have not run", f"keep to {order}") from error
        kernel.attributes.setdefault("notes", ())
        if after:
            after(step.__name__, kernel)
    return kernel
