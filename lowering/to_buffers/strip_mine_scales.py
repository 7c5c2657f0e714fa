"""Stages for several steps at once the columns that a walk takes one by one from a matrix, as it does block scales.

    for i: d = mma (...); acc += d * stage.load (scales, m, i) [axes: [M, none]]
    ->  for j: columns = stage.hold (stage.load (scales, m, 8 * j) [axes: [M, columns]])
               for i in the jth 8: d = mma (...); acc += d * stage.read (columns, 0, i - 8 * j)

A column alone would cost a whole sector for each element. The steps wait for their products anyway, so no overlap is
lost between the strips.
"""

from __future__ import annotations

from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import I32
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering import scratch
from cutile.lowering.analysis.copy_engines import why_no_tensor_map
from cutile.lowering.analysis.integers import affine_form
from cutile.lowering.analysis.ir import constant_of, enclosing, inner_scope, is_movable, made_by
from cutile.lowering.analysis.loads import for_threads, is_known_early
from cutile.lowering.analysis.products import is_straight, products, running_sums
from cutile.lowering.analysis.uses import ancestry, leading_to
from cutile.lowering.diagnostics import note
from cutile.lowering.rewrite import Index, Replacement, Rewriter, rewrite
from cutile.lowering.target import HOPPER
from cutile.lowering.transforms.dce import dce

_COLUMNS = "strip.columns"
_STRIP_BYTES = HOPPER.sector_bytes  # of each row


def strip_mine_scales(kernel: Op) -> Op:
    paths = enclosing(kernel)

    def rule(b: Rewriter, loop: Op) -> Replacement:
        if not is_straight(loop) or running_sums(loop) or inner_scope(paths[loop]) != "block":
            return None
        if loop.attributes.keys() - {"even"} or any(kernel.get(field) for field in ("prefetch", "depth")):
            return None
        multiplied = ancestry(x for mma in products(loop.body.ops) for x in mma.operands)
        loads = [op for op in loop.body.ops if op.name == "stage.load" and op.result not in multiplied]
        loads = [op for op in loads if _is_column(op) and is_known_early(op.operands, (*paths[loop], loop))]
        paces = {op: pace for op in loads if (pace := _steps_a_column(op, loop))}
        strips = {pace * _width(op) for op, pace in paces.items()}
        if len(strips) != 1 or not any(op.result.tile.shape for op in paces):
            return None
        for load in paces:
            note(kernel, f"{load.operands[0].name} is staged for {min(strips)} steps at once")
        return _in_strips(b, loop, paces, min(strips))

    return dce(rewrite(kernel, rule))


def _width(load: Op) -> int:
    return _STRIP_BYTES // load.result.dtype.size


def _is_column(load: Op) -> bool:
    """Whether a load is of a scalar, or of a vector that lies across the rows of a matrix that TMA can move."""
    access, tensor, tile = Access.of(load), load.operands[0].tensor, load.result.tile
    if not is_movable(load) or tensor.staging or tensor.delivery or tensor.unit is None or why_no_tensor_map(tensor):
        return False
    is_vector = not tile.shape or (len(tile.shape) == 1 and tile.count % 8 == 0 and tile.count <= HOPPER.box_side)
    return is_vector and access.is_box and not access.axes[tensor.unit] and all(x.dtype is I32 for x in access.indices)


def _steps_a_column(load: Op, loop: Op) -> int | None:
    """For how many steps a load takes one column, if it goes along them from the first and moves in no other way."""
    indices, counter = list(Access.of(load).indices), loop.body.arguments[0]
    column = indices.pop(load.operands[0].tensor.unit or 0)
    quotient = made_by(column, "math.floordiv", "math.quot")
    form, divisor = (affine_form(quotient.operands[0]), constant_of(quotient.operands[1])) if quotient else (None, 1)
    form = form or affine_form(column)
    if counter in ancestry(indices) or form.constant or list(form.terms) != [counter] or not divisor:
        return None
    pace, rest = divmod(int(divisor), form.terms[counter])
    return pace if pace > 0 and not rest else None


def _in_strips(b: Rewriter, loop: Op, paces: dict[Op, int], steps: int) -> list[Value]:
    start, stop = (b.index(bound) for bound in loop.operands[:2])

    def held(load: Op, strip: Index) -> Value:
        (tensor, indices, axes, _), unit, width = Access.of(load), load.operands[0].tensor.unit or 0, _width(load)
        others = [*indices[:unit], *indices[unit + 1 :]]
        b.copy(leading_to(others, loop.body.ops), mapping := dict[Value, Value]())
        b.location, places = load.location, [mapping.get(x, x) for x in others]
        places.insert(unit, (strip * width).value)
        shape, axes = (*load.result.tile.shape, (_COLUMNS, width)), (*axes[:unit], _COLUMNS, *axes[unit + 1 :])
        tile = b.value("stage.load", tensor, *places, type=ValueType.of(tensor.dtype, dict(shape)), axes=axes)
        return scratch.hold(b, tile, for_threads(tile))

    def strip(number: Index, *carried: Value) -> list[Value]:
        buffers, first = {load: held(load, number.named("strip")) for load in paces}, number * steps

        def step(counter: Index, *state: Value) -> list[Value]:
            mapping = dict(
                zip(loop.body.arguments, (counter.named(loop.body.arguments[0].name).value, *state), strict=True)
            )
            for load, buffer in buffers.items():
                b.location = load.location
                mapping[load.result] = scratch.read(
                    b, buffer, load.result.tile, {_COLUMNS: (counter - first) // paces[load]}
                )
            b.copy(loop.body.ops, mapping)
            return [mapping.get(x, x) for x in loop.body.yielded]

        b.location = loop.location
        results = b.loop(first.max(start), (first + steps).min(stop), carried, step, **loop.attributes)
        b.location = loop.location
        return results

    return b.loop(start // steps, stop.max(0).ceil_divide(steps), loop.operands[2:], strip, depth=2, **loop.attributes)
