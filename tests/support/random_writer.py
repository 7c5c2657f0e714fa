"""What the rules that write a random kernel share: its text so far, and the values and axes that are in scope."""

import math
from contextlib import contextmanager
from random import Random
from typing import NamedTuple

from tests.support.random_cases import random_operand

WIDEST = 2**23
EXACT = {"int8": 127, "int16": 32767, "float8_e4m3fn": 16, "float8_e5m2": 8, "float16": 2048, "bfloat16": 256}
TYPES = [*EXACT, "int64", "float64", *["int32"] * 3, *["float32"] * 7]
DOT_TYPES = [*["float16", "bfloat16"] * 4, "float8_e4m3fn", "float8_e5m2", "int8", "int8", "float32", "float32"]

MATRIX_TILES = {
    "B": [1],
    "M": [64, 64, 128, 128, 192, 16, 40],
    "N": [8, 24, 32, 64, 64, 96, 128],
    **{axis: [16, 32, 32, 64, 64, 48] for axis in "KSDE"},
}
TIDY_TILES = MATRIX_TILES | {"M": [64, 128, 128, 192], "N": [32, 64, 96, 128]}
ODD_TILES = {"B": [1, 1, 2], **{axis: [1, 2, 3, 4, 5, 7, 8, 12, 16, 32, 33, 64, 100] for axis in "MNKSDE"}}


class Value(NamedTuple):
    text: str
    axes: tuple[str, ...]
    dtype: str
    bound: int


def arithmetic(dtype):
    return ("int32" if "int" in dtype else "float32") if dtype in EXACT else dtype


def listed(axes):
    return axes[0] if len(axes) == 1 else f"({', '.join(axes)})"


class Writer:
    """The text so far, and what is in scope at its end."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.matrix = self.chance(0.45)
        self.tidy = self.matrix and self.chance(0.45)  # near enough to a textbook kernel for the fastest pipelines
        self.tiles = TIDY_TILES if self.tidy else MATRIX_TILES if self.matrix else ODD_TILES
        self.largest = 192 * 96 if self.matrix else 4096
        self.untidy = 0 if self.tidy else 0.15 if self.matrix else 0.5
        self.lines, self.operands, self.scalars, self.pool = [], [], {}, []
        self.extents, self.sizes, self.derived = {}, {}, {}
        self.region, self.indent, self.names, self.walks = "block", 1, 0, 0

    def chance(self, probability):
        return self.random.random() < probability

    def twist(self, probability):
        return not self.tidy and self.chance(probability)

    def pick(self, *options):
        return self.random.choice(options)

    def some(self, axes):
        return tuple(axis for axis in axes if self.chance(0.55))

    def count(self, axes):
        return math.prod(self.sizes[axis] for axis in axes)

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def line(self, text):
        self.lines.append("    " * self.indent + text)

    @contextmanager
    def suite(self, header):
        outer = self.region, self.indent, dict(self.sizes), list(self.pool), self.walks
        self.line(header)
        self.indent += 1
        yield
        self.region, self.indent, self.sizes, self.pool, self.walks = outer

    def let(self, text, axes, dtype, bound):
        value = Value(self.name("v"), tuple(axes), dtype, max(bound, 1))
        self.line(f"{value.text} = {text}")
        self.pool.append(value)
        return value

    def cast(self, x, dtype, bound=WIDEST):
        """`x` in a type, folded into the range that is exact there and within `bound`."""
        bound = min(bound, EXACT.get(dtype, WIDEST))
        if x.bound > bound:
            half = min(bound, self.pick(3, 5, 15))
            if self.chance(0.25):
                x = self.let(f"ct.clip({x.text}, {-half}, {half})", x.axes, x.dtype, half)
            else:
                x = self.let(f"{x.text}.astype(ct.int32) % {2 * half + 1} - {half}", x.axes, "int32", half)
        return x if x.dtype == dtype else x._replace(text=f"{x.text}.astype(ct.{dtype})", dtype=dtype)

    def operand(self, access, dims, dtype, bound=3, shape=None):
        shape = shape or [self.extents[dim] for dim in dims]
        name = self.name("x" if access == "read" else "out")
        self.operands.append(random_operand(self.random, name, access, list(dims), shape, dtype, bound, self.untidy))
        return self.operands[-1]

    def scalar(self, number):
        name = self.name("s")
        self.scalars[name] = number
        return name

    def new_extent(self, axis, size):
        tiles = self.pick(1, 2, 2, 3, 4)
        self.extents[axis] = size * tiles - (self.random.randrange(size) if self.chance(0.7) else 0)
        if self.chance(0.03 if axis in "KS" else 0.005):
            self.extents[axis] = 0

    def base(self, axis):
        return self.derived[axis][0] if axis in self.derived else axis

    def derive(self, base):
        """A new axis that tiles get by renaming, slicing or joining along `base`, or by stacking."""
        axis, size = self.name("X"), self.sizes[base]
        start = self.pick(0, size // 2, self.random.randrange(size))
        stop = self.pick(size, self.random.randint(start + 1, size))
        kind = self.pick("rename", "slice", "slice", "concat", "stack")
        part = range(start, stop, self.pick(1, 1, 1, 2, 3))
        self.sizes[axis] = {"rename": size, "slice": len(part), "concat": size + len(part), "stack": 2}[kind]
        self.derived[axis] = None if kind == "stack" else base, kind, start, stop, part.step
        if base in "DE" or kind == "stack":
            self.extents[axis] = self.sizes[axis]
        return axis

    def other_axis(self, taken, room, plain=False):
        """An axis to reduce, of at most `room` places, that is not one of `taken`. The latest walk's is likeliest."""
        bases = [axis for axis in self.sizes if axis not in self.derived]
        free = [axis for axis in bases if axis not in taken and self.sizes[axis] <= room]
        if not plain and (not free or self.twist(0.1 if self.matrix else 0.3)):
            axis = self.derive(self.pick(*bases))
            if self.sizes[axis] <= room:
                return axis
        if free and self.walks and free[-1] == bases[-1] and not self.twist(0.2):
            return free[-1]
        whole = [axis for axis in free if axis in "DE"]
        return self.pick(*free, *whole * 3) if free else None
