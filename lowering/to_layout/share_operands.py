"""Has the tensor cores read a left operand from shared memory, if it would pass through there to change threads.

    d = stage.mma (stage.convert (x), b)      ->      s = stage.scratch; stage.write (x, s); d = stage.mma (s, b)

So it is where a product sums over the rows of the one that feeds it, and where that one is dealt out by columns.
"""

from __future__ import annotations

from cutile.grammar.nodes import Op, Value
from cutile.lowering import scratch
from cutile.lowering.analysis.ir import made_by
from cutile.lowering.diagnostics import note
from cutile.lowering.rewrite import Rewriter, rewrite
from cutile.lowering.target import swizzled
from cutile.lowering.to_layout.algebra import fragment_axes, layout_of, register_sources
from cutile.lowering.transforms.dce import dce


def share_operands(kernel: Op) -> Op:
    def rule(b: Rewriter, mma: Op) -> None:
        convert = made_by(mma.operands[0], "stage.convert") if mma.name == "stage.mma" else None
        if convert is None or convert not in b.block.ops:
            return
        x, layout = convert.operands[0], layout_of(convert.operands[0])
        if register_sources(layout, layout_of(convert.result), None, 0) is not None:
            return
        axes = fragment_axes(layout)
        last = axes[1] if axes and x.dtype.size == 2 else mma["over"]  # only 16-bit operands may lie either way round
        buffer = swizzled(x.dtype, *sorted(x.tile.shape, key=lambda side: side[0] == last))
        if convert not in shared:
            note(kernel, f"{x.name or 'a tile'} : {x.tile} reaches the tensor cores through shared memory")
            (shared[convert],) = scratch.share(b, [(x, buffer)], publish=True)
        mma.operands[0] = shared[convert]

    shared: dict[Op, Value] = {}
    return dce(rewrite(kernel, rule))
