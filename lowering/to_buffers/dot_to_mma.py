"""Says which tiles are to be in shared memory, and puts matrix products on the tensor cores.

    d = tile.dot (x, y, acc)      ->      p = stage.mma (stage.hold (x), stage.hold (y), acc); d = stage.wait (p)

The operand with the rows stays in registers if it is computed there, unless it would crowd a whole walk. An fp8
product is added to its sum in f32.
"""

from __future__ import annotations

from cutile.grammar.dialects.tiles import Contraction
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import find
from cutile.lowering.analysis.loads import is_loaded, loaded, nearest_unit_axis
from cutile.lowering.analysis.products import is_crowded
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.scratch import hold
from cutile.lowering.target import sums_coarsely, swizzled

_ROW_BYTES = 256  # of a left operand, which then takes 32 registers of each thread


def dot_to_mma(kernel: Op) -> Op:
    crowding = {dot for loop in find(kernel, "stage.for") for dot in _crowding(loop)}
    return rewrite(kernel, lambda b, op: _product(b, op, op in crowding))


def _crowding(loop: Op) -> list[Op]:
    """The products whose left operands are the same in every step, and would take registers that the steps need."""
    dots = [op for op in loop.body.ops if op.name == "tile.dot" and op.get("tensor_cores")]
    computed = [dot for dot in dots if not is_loaded(dot.operands[0])]
    fixed = [dot for dot in computed if ancestry(dot.operands[:1]).isdisjoint(loop.body.arguments)]
    row = sum(dot.operands[0].tile.sizes[dot["over"][0]] * dot.operands[0].dtype.size for dot in fixed)
    return fixed if is_crowded(dots) or row > _ROW_BYTES else []


def _product(b: Rewriter, dot: Op, is_crowding: bool) -> Replacement:
    if dot.name != "tile.dot" or not dot.get("tensor_cores"):
        return None
    _, (rows,), (columns,), (over,) = Contraction.of(dot)
    (x, y, *addend), promoted = dot.operands, sums_coarsely(dot)
    operands = [
        _held(b, x, over) if is_crowding or is_loaded(x) else x,
        _held(b, y, over),
        *([] if promoted else addend),
    ]
    product = b.value("stage.mma", *operands, type=dot.result.type, rows=rows, columns=columns, over=over)
    product.name = "partial" if promoted and addend else dot.result.name
    result = b.value("stage.wait", product, pending=0)
    return b.math("add", *addend, result) if promoted and addend else result


def _held(b: Rewriter, value: Value, over: str) -> Value:
    """Only 16-bit operands may lie either way round. The others need their depth contiguous."""
    access = loaded(value)
    if access and access.tensor.tensor.staging not in (None, "swizzled"):
        message = f"{access.tensor.name} asks for {access.tensor.tensor.staging} staging, and the tensor cores read it"
        raise TileError(f"{message} from swizzled shared memory", "leave its staging unset", b.location)
    last = nearest_unit_axis(value) if value.dtype.size == 2 else None
    return hold(b, value, swizzled(value.dtype, *sorted(value.tile.shape, key=lambda side: side[0] == (last or over))))
