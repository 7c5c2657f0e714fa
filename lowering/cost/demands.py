"""How long one op keeps each unit of a multiprocessor busy."""

from __future__ import annotations

from cutile.grammar.dtypes import BOOL, F32, F64
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering.analysis.ir import has_trait, is_pointwise, is_tile, made_by
from cutile.lowering.cost.work import Demand
from cutile.lowering.target import HOPPER, is_paired


def demands_of(op: Op) -> list[Demand]:
    """For the whole of its tile. An op on global memory, or with a body, asks for nothing itself."""
    if op.name == "stage.mma":
        return _product(op)
    tiles = [value.tile for value in (*op.results, *op.operands) if isinstance(value.type, ValueType)]
    if not tiles:
        return []
    tile = max(tiles, key=lambda tile: tile.count)
    axes = frozenset(tile.axes)
    buffered = any(isinstance(value.type, BufferType) for value in op.operands)
    if buffered or op.name == "stage.convert":
        crossings = tile.count * tile.dtype.size * (1 if buffered else 2)
        return [Demand("shared memory", crossings / HOPPER.shared_bytes_a_cycle, axes, op)]
    if is_pointwise(op):
        axes = _varying(op.result)
        tile = ValueType.of(tile.dtype, {axis: size for axis, size in tile.shape if axis in axes})
    ordinary, special = instructions_of(op)
    found = [
        Demand("arithmetic", tile.count * ordinary / HOPPER.lanes, axes, op),
        Demand("special functions", tile.count * special / HOPPER.special_lanes, axes, op),
    ]
    return [demand for demand in found if demand.cycles]


def _varying(value: Value, depth: int = 2) -> frozenset[str]:
    """The axes along which a tile's elements differ. What is broadcast is computed only once."""
    op = value.source
    if not depth or op is None or not is_pointwise(op):
        return frozenset(value.tile.axes)
    return frozenset().union(*(_varying(x, depth - 1) for x in op.operands))


def instructions_of(op: Op) -> tuple[float, float]:
    """The ordinary and the special-function instructions for one element."""
    if op.name in HOPPER.instructions:
        ordinary, special = HOPPER.instructions[op.name]
        return (4 * ordinary + 40 * special, 0) if op.results[0].dtype is F64 else (ordinary, special)
    if not (is_pointwise(op) or op.name == "tile.reduce") or _is_masking(op):
        return 0, 0
    if op.name == "math.add" and op.result.dtype is F32 and any(_is_product(x, op.result) for x in op.operands):
        return 0, 0  # the two are fused
    if op.name == "math.cast" and op.result.dtype.size < op.operands[0].dtype.size:
        return 0.5 * op.operands[0].dtype.is_float, 0  # floats narrow in pairs
    return 0.5 if is_paired(op) else 2 if op.result.dtype is F64 else 1, 0


def _is_product(value: Value, like: Value) -> bool:
    return value.type == like.type and made_by(value, "math.mul") is not None


def _is_masking(op: Op) -> bool:
    """Whether an op tests places in a tile, or selects by that, which only the steps at a walk's edges do."""
    test = op.operands[0] if op.name == "math.where" else op.result
    return test.dtype is BOOL and is_tile(test.type) and _is_index(test)


def _is_index(value: Value, depth: int = 8) -> bool:
    op = value.source
    if not is_tile(value.type) or (op and has_trait(op, "generator")):
        return True
    return bool(op and depth and is_pointwise(op) and all(_is_index(x, depth - 1) for x in op.operands))


def _product(mma: Op) -> list[Demand]:
    """Each 64 rows read the whole right operand from shared memory, and their own part of the left if it is there."""
    left, right = mma.operands[0].type, mma.operands[1].buffer
    result, depth = mma.result.tile, right.sizes[mma["over"]] * right.dtype.size
    axes, rows = frozenset((*result.axes, mma["over"])), result.sizes[mma["rows"]]
    reads = {axes: result.count // HOPPER.mma_rows, axes - {mma["columns"]}: rows * isinstance(left, BufferType)}
    return [
        Demand("tensor cores", result.count * depth / HOPPER.mma_bytes_a_cycle, axes, mma),
        *(Demand("operand reads", n * depth / HOPPER.shared_bytes_a_cycle, along, mma) for along, n in reads.items()),
    ]
