"""Gathers neighbouring pointwise ops of one layout into one loop over the registers.

    y = math.mul (x, s); z = math.exp2 (y); p = math.cast (z) : bf16
    ->  z = hopper.map { y = math.mul (x, s); z = math.exp2 (y); tile.yield (z) }; p = hopper.pack (z)

Constants and indices are computed afresh in each loop that uses them.
"""

from __future__ import annotations

from collections import Counter

from cutile.grammar.dtypes import E4M3, E5M2, F32
from cutile.grammar.layout import Layout
from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.ir import find_with, has_trait, is_pointwise, is_tile, within
from cutile.lowering.analysis.uses import inputs, users
from cutile.lowering.target import is_paired
from cutile.lowering.to_layout.algebra import layout_of
from cutile.lowering.transforms.dce import dce


def fuse_pointwise(kernel: Op) -> Op:
    uses = users(kernel)
    leaves = {op.result: op for op in find_with(kernel, "generator") if is_tile(op.result.type)}
    for body in [body for op in within(kernel) for body in op.bodies]:
        _Fusion(body, uses, leaves).run()
    return dce(kernel)


def _packs(op: Op) -> bool:
    if op.name != "math.cast" or layout_of(op.result).register_count % 2:
        return False
    source, target = op.operands[0].dtype, op.result.dtype
    return (source is F32 and target.is_float and target.size < 4) or source in (E4M3, E5M2)


class _Fusion:
    def __init__(self, block: Block, uses: dict[Value, list[Op]], leaves: dict[Value, Op]) -> None:
        self.block, self.uses, self.leaves = block, uses, leaves
        self.open: dict[Layout, list[Op]] = {}
        self.pending: dict[Value, Layout] = {}

    def run(self) -> None:
        ops, self.block.ops = self.block.ops, []
        for op in (new for old in ops for new in self.paired(old)):
            tiled = bool(op.results) and is_tile(op.result.type)
            if tiled and _packs(op):
                op.name = "hopper.pack"
            joins = layout_of(op.result) if tiled and is_pointwise(op) and op.name != "math.rescale" else None
            if tiled and has_trait(op, "generator"):
                self.emit([op])
                continue
            plain = joins or has_trait(op, "in_registers")
            needed = [self.pending.get(value) for value in inputs(op)] if plain else list(self.open)
            for layout in needed:
                if layout in self.open and layout != joins:
                    self.close(layout)
            if joins:
                self.open.setdefault(joins, []).append(op)
                self.pending[op.result] = joins
            else:
                self.block.ops.append(op)
        for layout in list(self.open):
            self.close(layout)

    def paired(self, op: Op) -> list[Op]:
        """Two-at-a-time arithmetic needs both operands whole."""
        if not is_paired(op):
            return [op]
        spreads = []
        for i, operand in enumerate(op.operands):
            if operand.type != op.result.type:
                spreads.append(Op("tile.broadcast", [operand], location=op.location))
                op.operands[i] = spreads[-1].add_result(op.result.type)
                self.uses[op.operands[i]] = [op]
        op.name, op.attributes = "hopper.pairs", {"by": op.name.removeprefix("math.")}
        return [*spreads, op]

    def close(self, layout: Layout) -> None:
        ops = self.open.pop(layout)
        for op in ops:
            del self.pending[op.result]
        self.emit(ops)

    def emit(self, ops: list[Op]) -> None:
        """The map takes over the results that are used outside it, and its body gets values of its own for those."""
        inner = Counter(operand for op in ops for operand in op.operands)
        leaves = [self.leaves[value] for value in inner if value in self.leaves]
        kept = [op.result for op in ops if len(self.uses[op.result]) > inner[op.result]]
        mapping: dict[Value, Value] = {}
        body, copied = [], {*leaves, *(value.source for value in kept)}
        for op in leaves + ops:
            if op not in copied:
                op.operands = [mapping.get(operand, operand) for operand in op.operands]
            body.append(op.clone(mapping) if op in copied else op)
        body.append(Op("tile.yield", [mapping[value] for value in kept], location=ops[-1].location))
        map = Op("hopper.map", results=kept, bodies=[Block(ops=body)], location=ops[-1].location)
        for value in kept:
            value.source = map
        self.block.ops.append(map)
