"""Has the first warpgroup alone do a `whole` product, and all the work on it that the others would only repeat.

    s = mma(q, k) [whole]; p, decay = f(s); acc = mma(p, v, acc * decay)
    ->  s, decay = if first: { s = mma(q, k); ... }; share decay; acc *= decay
        p = if first: { ... }; share p; acc = mma(p's buffer, v, acc)

In the other warpgroups such *elected* tiles hold nothing. Those that they need come through shared memory.
"""

from __future__ import annotations

from cutile.grammar.dtypes import BOOL, U8
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import BufferType
from cutile.lowering import scratch
from cutile.lowering.analysis.ir import find, is_movable, is_tile, within
from cutile.lowering.analysis.uses import inputs, leading_to
from cutile.lowering.rewrite import Rewriter
from cutile.lowering.target import swizzled
from cutile.lowering.to_layout.algebra import layout_of
from cutile.lowering.transforms.dce import dce

_WRITES = ("stage.write", "stage.store")  # of a repeated tile, only the first copy is written


def elect_warpgroup(kernel: Op) -> Op:
    if not any(mma.get("whole") for mma in find(kernel, "stage.mma")):
        return kernel
    _Election(kernel).rewrite(kernel.body)
    return dce(kernel)


def _is_repeated(value: Value) -> bool:
    """Whether both warpgroups hold the same parts of a tile."""
    last = layout_of(value).threads[-1] if is_tile(value.type) else None
    return last is not None and last.axis is None and last.size % 2 == 0


class _Election:
    def __init__(self, kernel: Op) -> None:
        self.kernel, self.elected, self.ops = kernel, set[Value](), set[Op]()
        self.renamed: dict[Value, Value] = {}
        while True:  # until nothing more is carried round a loop
            count = len(self.elected)
            for op in within(kernel):
                self.spread(op)
            if len(self.elected) == count:
                break

    def spread(self, op: Op) -> None:
        if op.bodies:
            for i, result in enumerate(op.results):
                carried = (op.body.arguments[1 + i], op.operands[2 + i]) if op.name == "stage.for" else ()
                if not self.elected.isdisjoint([*carried, *(body.yielded[i] for body in op.bodies)]):
                    self.elected.update([result, *carried[:1]])
        elif op.get("whole") or (
            (is_movable(op) or op.name == "stage.wait")
            and not self.elected.isdisjoint(op.operands)
            and all(map(_is_repeated, op.results))
        ):
            self.ops.add(op)
            self.elected.update(op.results)

    def rewrite(self, block: Block) -> None:
        """Elected ops are put off until something needs them, so that few branches hold them all."""
        b, ops, pending = Rewriter.of(self.kernel, block), block.ops, list[Op]()
        block.ops, shared = [], dict[tuple[Value, bool], Value]()
        for op in ops:
            if op in self.ops:
                pending.append(op)
                continue
            is_plain = not op.bodies and (is_movable(op) or op.name == "stage.acquire")
            products = [] if is_plain else [x for wait in pending if wait.name == "stage.wait" for x in wait.results]
            self.branch(b, pending, leading_to([*inputs(op), *products], pending) if pending else [])
            for body in op.bodies:
                self.rewrite(body)
            passes_on = op.bodies or op.name == "tile.yield" or (op.name in _WRITES and _is_repeated(op.operands[0]))
            for i, x in enumerate(op.operands):
                op.operands[i], as_buffer = self.renamed.get(x, x), op.name == "stage.mma" and i == 0
                if x in self.elected and not passes_on:
                    b.location = op.location
                    if (x, as_buffer) not in shared:
                        shared[x, as_buffer] = _shared(b, op.operands[i], op if as_buffer else None)
                    op.operands[i] = shared[x, as_buffer]
            block.ops.append(op)

    def branch(self, b: Rewriter, pending: list[Op], ops: list[Op]) -> None:
        if not ops:
            return
        pending[:] = [op for op in pending if op not in ops]
        results, b.location = [x for op in ops if op.name != "stage.mma" for x in op.results], ops[0].location

        def first() -> list[Value]:
            for op in ops:
                op.operands = [self.renamed.get(x, x) for x in op.operands]
            b.block.ops += ops
            return results

        is_first = b.position("warpgroup").equals(0).named("is_first")
        for old, new in zip(
            results, b.branch(is_first, first, lambda: [b.constant(0, x.tile) for x in results]), strict=True
        ):
            self.renamed[old], new.name = new, old.name


def _shared(b: Rewriter, x: Value, mma: Op | None) -> Value:
    """A tile as all the warpgroups have it: in a buffer if it is a product's left operand."""
    if mma:
        type = swizzled(x.dtype, *sorted(x.tile.shape, key=lambda side: side[0] == mma["over"]))
        return scratch.share(b, [(x, type)], publish=True)[0]
    if x.dtype is BOOL:
        byte = b.value("math.where", x, b.constant(1, U8), b.constant(0, U8), type=x.tile.with_dtype(U8))
        return b.value("math.ne", _shared(b, byte, None), b.constant(0, U8), type=x.type)
    type = swizzled(x.dtype, *x.tile.shape) if len(x.tile.shape) > 1 else BufferType(x.dtype, x.tile.shape)
    return scratch.read(b, scratch.share(b, [(x, type)])[0], x.tile)
