"""Inverts a triangular matrix by blocks: those on the diagonal by substitution, and the rest by products.

    y = tile.invert (x) : [T: 64, U: 64]
    ->  y = the inverses of the four 16 × 16 blocks on the diagonal
        for sizes 16 and 32: y -= (the blocks of y · x that join two of that size) · y

In the layout of a product, a warp holds each block of 16 rows, so the substitution takes only shuffles. Every
intermediate is a part of the inverse, whereas the powers of `x` in a Neumann series can grow far beyond it.
"""

from __future__ import annotations

from cutile.grammar.layout import Digit
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.rewrite import Rewriter, rewrite

_BLOCK = 16


def lower_invert(kernel: Op) -> Op:
    return rewrite(kernel, lambda b, op: _Inversion(b, op).build() if op.name == "tile.invert" else None)


class _Inversion:
    def __init__(self, builder: Rewriter, op: Op) -> None:
        self.b, self.op, self.rows, self.columns = builder, op, op["rows"], op["columns"]
        self.given: int = op.result.tile.sizes[self.rows]
        self.size = 1 << (self.given - 1).bit_length()
        self.block = min(self.size, _BLOCK)
        self.row, self.column = builder.iota(self.rows, self.size), builder.iota(self.columns, self.size)
        self.apart = builder.index(builder.math("xor", self.row, self.column))  # below 2^k within a block of that size

    def build(self) -> Value:
        b, x = self.b, self.resized(self.op.operands[0], self.size)
        below = self.column < self.row
        lower = (below & (self.row < self.given) if self.size > self.given else below).where(x, 0).value
        negated = b.math("neg", b.cast(lower, self.op.result.dtype))
        inverse = self.apart.equals(0).where(1, self.on_diagonal(self.substituted(self.diagonal(negated)))).value
        for bits in range(self.block.bit_length() - 1, self.size.bit_length() - 1):
            narrow = b.cast(inverse, x.dtype)
            joins = (self.apart // (1 << bits)).equals(1).where(b.math("neg", self.product(narrow, lower)), 0)
            inverse = self.product(b.cast(joins.value, x.dtype), narrow, inverse)
        return self.resized(inverse, self.given)

    def resized(self, x: Value, size: int) -> Value:
        for axis in (self.rows, self.columns) if self.size != self.given else ():
            type = ValueType.of(x.dtype, x.tile.sizes | {axis: size})
            x = self.b.value("stage.window", x, type=type, axis=axis, offset=0)
        return x

    def product(self, left: Value, right: Value, *addend: Value) -> Value:
        b, depth = self.b, f"{self.columns}.depth"
        pairs = (left, self.columns), (right, self.rows)
        operands = [b.value("tile.rename", x, axes={axis: depth}) for x, axis in pairs]
        return b.value("tile.dot", *operands, *addend, over=(depth,), precision=self.op.get("precision"))

    def digits(self, axis: str) -> tuple[tuple[Digit, ...], tuple[Digit, ...]]:
        """Those of an axis, and those of the axes within a block and across blocks that it is cut into."""
        count = self.size // self.block
        whole = Digit(self.block, axis, 1), Digit(count, axis, self.block)
        cut = Digit(self.block, f"{axis}.within", 1), Digit(count, f"{axis}.block", 1)
        return (whole, cut) if count > 1 else (whole[:1], cut[:1])

    def diagonal(self, x: Value) -> Value:
        """The blocks on the diagonal, one below the other."""
        b, (whole, cut), blocks = self.b, self.digits(self.columns), f"{self.columns}.block"
        x = b.value("tile.regroup", x, source=whole, target=cut)
        if self.size == self.block:
            return x
        own = b.iota(blocks, self.size // self.block).equals(self.row // self.block)
        return b.value("tile.reduce", own.where(x, 0).value, over=blocks, by="add")

    def substituted(self, x: Value) -> Value:
        """x + x² + x³ + … for each block, in place: column k is not changed until row k is final."""
        b, (whole, cut) = self.b, self.digits(self.rows)
        x = b.value("tile.regroup", x, source=whole, target=cut)
        for k in range(1, self.block - 1):
            lines = [
                b.value("tile.take", x, b.index(k).value, axes=(f"{a}.within",)) for a in (self.rows, self.columns)
            ]
            x = b.math("fma", *lines, x)
        return b.value("tile.regroup", x, source=cut, target=whole)

    def on_diagonal(self, blocks: Value) -> Value:
        whole, (within, *across) = self.digits(self.columns)
        source = within, *(Digit(digit.size) for digit in across)
        return (
            (self.apart < self.block).where(self.b.value("tile.regroup", blocks, source=source, target=whole), 0).value
        )
