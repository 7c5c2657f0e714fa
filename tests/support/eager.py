"""The tile language run directly on NumPy, as a reference that shares no code with cutile.

It stands in for `ct` in a generated kernel. Loops are Python's, and a tile at an edge is cut short rather than masked.
Every element is a float64, which is right as long as the kernel keeps to whole numbers that its types hold exactly.
"""

import functools
import itertools

import numpy as np

int8 = int16 = int32 = int64 = float8_e4m3fn = float8_e5m2 = float16 = bfloat16 = float32 = float64 = None

EXTENTS = {}


def _pointwise(function):
    def apply(*operands):
        tiles = [_tile(x) for x in operands]
        starts = _starts(tiles)
        return Tile(function(*(tile.along(starts) for tile in tiles)), starts)

    return apply


def _on_integers(function):
    return _pointwise(lambda x, y: function(x.astype(np.int64), y.astype(np.int64)))


def _reduction(function, **identity):
    def apply(tile, over):
        over = over if isinstance(over, tuple) else (over,)
        values = function(tile.values, axis=tuple(map(tile.position, over)), **identity)
        return Tile(values, {axis: start for axis, start in tile.starts.items() if axis not in over})

    return apply


def _ranking(function):
    def apply(tile, over):
        return _reduction(lambda values, axis: function(values, *axis))(tile, over) + tile.starts[over]

    return apply


def _tile(x):
    return x if isinstance(x, Tile) else Tile(x, {})


def _starts(tiles):
    return {axis: start for tile in tiles for axis, start in tile.starts.items()}


class Tile:
    """`starts` names the dimensions of `values` in order, with the absolute index of the first place of each."""

    def __init__(self, values, starts):
        self.values, self.starts = np.asarray(values, np.float64), starts

    def position(self, axis):
        return list(self.starts).index(axis)

    def along(self, axes):
        values = self.values.transpose([self.position(axis) for axis in axes if axis in self.starts])
        return np.expand_dims(values, [n for n, axis in enumerate(axes) if axis not in self.starts])

    def astype(self, dtype):
        return self

    def cumsum(self, axis):
        return Tile(self.values.cumsum(self.position(axis)), self.starts)

    def rename(self, names):
        return Tile(self.values, {names.get(axis, axis): start for axis, start in self.starts.items()})

    def slice(self, axis, start, stop):
        return Tile(self.values[(*[slice(None)] * self.position(axis), slice(start, stop))], self.starts)

    def __iadd__(self, other):
        """Where a step is cut short, a carried sum keeps its old contents."""
        values, part = self.values.copy(), other.along(self.starts)
        values[tuple(map(slice, part.shape))] += part
        return Tile(values, self.starts)

    def __invert__(self):
        return self == 0

    def __int__(self):
        return int(self.values.item())

    sum, prod, any, all = map(_reduction, [np.sum, np.prod, np.any, np.all])
    max, min = _reduction(np.max, initial=-np.inf), _reduction(np.min, initial=np.inf)
    argmax, argmin = map(_ranking, [np.argmax, np.argmin])
    __add__, __sub__, __mul__, __neg__, __abs__ = map(_pointwise, [np.add, np.subtract, np.multiply, np.negative, abs])
    __floordiv__, __mod__, __pow__ = map(_pointwise, [np.floor_divide, np.mod, np.power])
    __lt__, __le__, __gt__, __ge__ = map(_pointwise, [np.less, np.less_equal, np.greater, np.greater_equal])
    __eq__, __ne__ = map(_pointwise, [np.equal, np.not_equal])
    __and__, __or__, __xor__ = map(_on_integers, [np.bitwise_and, np.bitwise_or, np.bitwise_xor])
    __lshift__, __rshift__ = map(_on_integers, [np.left_shift, np.right_shift])


where, maximum, minimum, clip = map(_pointwise, [np.where, np.maximum, np.minimum, np.clip])
exp2, floor, ceil, round = map(_pointwise, [np.exp2, np.floor, np.ceil, np.rint])
relu, fma = _pointwise(lambda x: np.maximum(x, 0)), _pointwise(lambda x, y, z: x * y + z)


def dot(a, b, over, semiring=None, precision=None):
    if semiring:
        return (a + b).min(over) if semiring == "min_plus" else (a + b).max(over)
    return (a * b).sum(over)


def concat(tiles, axis):
    starts = _starts(tiles)
    return Tile(np.concatenate([tile.along(starts) for tile in tiles], list(starts).index(axis)), starts)


def stack(tiles, axis):
    return concat([Tile(tile.values[None], {axis: 0, **tile.starts}) for tile in tiles], axis)


def full(shape, value, dtype):
    return Tile(np.full(tuple(shape.values()), value), dict.fromkeys(shape, 0))


def extent(axis):
    return _tile(EXTENTS[axis])


def when(condition):
    return lambda body: body() if int(condition) else None


def blocks(tiles):
    return Region({axis: range(size) for axis, size in EXTENTS.items()}, {}).walk(tiles)


class Region:
    def __init__(self, windows, routes):
        self.windows, self.routes = windows, routes

    def shape(self, *axes):
        return {axis: len(self.windows[axis]) for axis in axes}

    def index(self, axis):
        return self.routes[axis] if axis in self.routes else Tile(self.windows[axis], {axis: self.windows[axis].start})

    def start(self, axis):
        return _tile(self.windows[axis].start)

    def end(self, axis):
        return _tile(self.windows[axis].stop)

    def at(self, routes):
        return Region(self.windows, self.routes | routes)

    def walk(self, tiles, start=0, stop=2**62):
        steps = []
        for axis, size in tiles.items():
            low, high = max(self.windows[axis].start, int(start)), min(self.windows[axis].stop, int(stop))
            steps.append([range(first, min(first + size, high)) for first in range(low, high, size)])
        for windows in itertools.product(*steps):
            yield Region(self.windows | dict(zip(tiles, windows, strict=True)), self.routes)


class Operand:
    """An array whose dimensions are Python expressions of axes."""

    def __init__(self, array, dims):
        self.array, self.dims = array, dims

    def _places(self, region):
        """The axes of a tile, which of its places lie in the array, and the indices of those."""
        named = {axis: region.index(axis) for axis in region.windows}
        indices = [eval(dim, named) for dim in self.dims]
        starts = _starts(indices)
        indices = np.broadcast_arrays(*(index.along(starts).astype(np.int64) for index in indices))
        tests = [(index >= 0) & (index < size) for index, size in zip(indices, self.array.shape, strict=True)]
        inside = functools.reduce(np.logical_and, tests)
        return starts, inside, tuple(index[inside] for index in indices)

    def __getitem__(self, region):
        starts, inside, indices = self._places(region)
        values = np.zeros(inside.shape)
        values[inside] = self.array[indices]
        return Tile(values, starts)

    def __setitem__(self, region, tile):
        starts, inside, indices = self._places(region)
        self.array[indices] = np.broadcast_to(tile.along(starts), inside.shape)[inside]


def run(function, arguments, extents):
    """Calls a kernel's function on `Operand`s and numbers."""
    EXTENTS.clear()
    EXTENTS.update(extents)
    function(*(x if isinstance(x, Operand) else _tile(x) for x in arguments))
