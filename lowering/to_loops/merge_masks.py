"""Has the products that read one tile under different masks read the same masked tile, so that one copy serves all.

    s = tile.dot (q, k); o = tile.dot (p, tile.mask (k, n))      ->      m = tile.mask (k, n); s = tile.dot (q, m); ...

A product takes on another's mask only if what that changes of its result is overhang, which nothing looks at.
"""

from __future__ import annotations

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Block, Op, Value, axes_of
from cutile.lowering.analysis.integers import reaches_edge
from cutile.lowering.analysis.ir import constant_of, enclosing, find, is_movable, is_pointwise, is_tile, made_by, within
from cutile.lowering.analysis.uses import leading_to, users


def merge_masks(kernel: Op) -> Op:
    uses = users(kernel)
    for block in [body for op in within(kernel) for body in op.bodies]:
        for mask in [op for op in block.ops if _zeros(op)]:
            if _feeds_products(mask, mask.operands[0], uses) and _merge(kernel, uses, block, mask):
                uses = users(kernel)
    return kernel


def _merge(kernel: Op, uses: dict[Value, list[Op]], block: Block, mask: Op) -> bool:
    """A mask on a rounded tile moves to the wider one, if that has pointwise uses and so would have to be copied."""
    x, cast = mask.operands[0], made_by(mask.operands[0], "math.cast")
    if cast and uses[x] == [mask]:
        x = cast.operands[0]
        gains = all(map(is_pointwise, uses[x]))
    else:
        gains = all(_feeds_products(op, x, uses) for op in uses[x])
    if not gains or len(uses[x]) < 2 or not all(op in block.ops for op in uses[x]):
        return False
    early = mask.clone({mask.operands[0]: x})
    early.result.type = x.type
    place = min(map(block.ops.index, uses[x]))
    if not _Overhang(kernel, uses, mask).is_ignored(x) or not _insert(block, early, place):
        return False
    for old, new in ((mask.result, mask.operands[0]), (x, early.result)):
        for op in uses[old] + uses[mask.result]:
            op.operands = [new if operand is old else operand for operand in op.operands]
    block.ops.remove(mask)
    return True


def _zeros(op: Op) -> bool:
    return op.name == "tile.mask" and op.get("fill", 0) == 0


def _feeds_products(op: Op, x: Value, uses: dict[Value, list[Op]]) -> bool:
    if _zeros(op):
        return all(_feeds_products(user, op.result, uses) for user in uses[op.result])
    return op.name == "tile.dot" and op.get("tensor_cores", False) and x not in op.operands[2:]


def _insert(block: Block, mask: Op, place: int) -> bool:
    """Puts a mask at some place in a block, if its count can be worked out there."""
    moved = leading_to(mask.operands, block.ops[place:])
    if not all(is_movable(op) and not is_tile(op.result.type) for op in moved):
        return False
    block.ops[place:] = [*moved, mask, *(op for op in block.ops[place:] if op not in moved)]
    return True


def _at_most(x: Value, y: Value) -> bool:
    if x is y or (constant_of(x) is not None and constant_of(x) == constant_of(y)):
        return True
    if least := made_by(y, "math.min"):
        return all(_at_most(x, part) for part in least.operands)
    least = made_by(x, "math.min")
    return least is not None and any(_at_most(part, y) for part in least.operands)


class _Overhang:
    """Follows the places that a mask covers through the ops that use a tile."""

    def __init__(self, kernel: Op, uses: dict[Value, list[Op]], mask: Op) -> None:
        self.kernel, self.uses, self.axis, self.count = kernel, uses, mask["axis"], mask.operands[1]
        self.seen: set[Value] = set()

    def is_ignored(self, value: Value) -> bool:
        """Whether those places of a tile could hold anything, and the kernel would do the same."""
        if value in self.seen:
            return True
        self.seen.add(value)
        return all(self.is_ignored_by(op, value) for op in self.uses[value])

    def is_ignored_by(self, op: Op, value: Value) -> bool:
        if op.name == "tile.mask" and op["axis"] == self.axis and _at_most(op.operands[1], self.count):
            return True
        if is_pointwise(op) or op.name in ("tile.mask", "tile.dot", "tile.reduce"):
            return self.axis in op.result.tile.axes and self.is_ignored(op.result)
        if op.name == "stage.store":
            return value not in op.operands[1:] and self.is_never_stored(Access.of(op), value.tile.sizes[self.axis])
        loop = next((loop for loop in find(self.kernel, "stage.for") if loop.body.ops[-1:] == [op]), None)
        if op.name != "tile.yield" or loop is None or self.count in loop.body.arguments:
            return False
        carried = zip(op.operands, loop.body.arguments[1:], loop.results, strict=True)
        following = [new for old, *both in carried if old is value for new in both]
        return self.count.source not in enclosing(loop) and all(map(self.is_ignored, following))

    def is_never_stored(self, access: Access, size: int) -> bool:
        dims = zip(access.tensor.tensor.dims, access.indices, access.axes, strict=True)
        starts = [(dim, index) for dim, index, axis in dims if axis == self.axis and not index.tile.shape]
        outside = any(reaches_edge(self.count, index, size, dim, axes_of(self.kernel)) for dim, index in starts)
        return outside or (self.axis in access.counts and _at_most(access.counts[self.axis], self.count))
