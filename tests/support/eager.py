"""The tile language run directly on NumPy, as a reference that shares no code with cutile.

It stands in for `ct` in a generated kernel. Loops are Python's, and a tile at an edge is cut short rather than masked.
Every element is a float64, which is right as long as the kernel keeps to whole numbers that its types hold exactly.
"""

import builtins
import functools
import itertools

import numpy as np

int8 = int16 = int32 = int64 = uint64 = None
float8_e4m3fn = float8_e5m2 = float16 = bfloat16 = float32 = float64 = None

EXTENTS = {}
FLATTENED = {}  # the sizes that each flattened axis was made of, which an edge cuts short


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

    def places(self, axis):
        rest = {other: start for other, start in self.starts.items() if other != axis}
        return [Tile(x, rest) for x in np.moveaxis(self.values, self.position(axis), 0)]

    def cumsum(self, axis, reverse=False):
        return scan(lambda a, b: (a[0] + b[0],), (self,), axis, reverse)[0]

    def cumprod(self, axis, reverse=False):
        return scan(lambda a, b: (a[0] * b[0],), (self,), axis, reverse)[0]

    def flip(self, axis):
        return Tile(np.flip(self.values, self.position(axis)), self.starts)

    def sort(self, axis, descending, indices):
        order = np.argsort(-self.values if descending else self.values, self.position(axis), kind="stable")
        arrays = self.values, np.broadcast_to(indices.along(self.starts), order.shape)
        return [Tile(np.take_along_axis(x, order, self.position(axis)), self.starts) for x in arrays]

    def take(self, axis, indices):
        source = self.rename({axis: "taken"})
        return where(Tile(builtins.range(len(self.places(axis))), {"taken": 0}) == indices, source, 0).sum("taken")

    def flatten(self, axes, into):
        rest = {axis: start for axis, start in self.starts.items() if axis not in axes}
        values = self.along([*rest, *axes])
        FLATTENED[into] = values.shape[len(rest) :]
        return Tile(values.reshape(*values.shape[: len(rest)], np.prod(FLATTENED[into])), rest | {into: 0})

    def unflatten(self, axis, sizes):
        rest = {other: start for other, start in self.starts.items() if other != axis}
        values = self.along([*rest, axis])
        shape = *values.shape[:-1], *FLATTENED.pop(axis, sizes.values())
        return Tile(values.reshape(shape), rest | dict.fromkeys(sizes, 0))

    def rename(self, names):
        return Tile(self.values, {names.get(axis, axis): start for axis, start in self.starts.items()})

    def slice(self, axis, start, stop, step):
        return Tile(self.values[(*[slice(None)] * self.position(axis), slice(start, stop, step))], self.starts)

    def __iadd__(self, other):
        """Where a step is cut short, a carried sum keeps its old contents."""
        values, part = self.values.copy(), other.along(self.starts)
        values[tuple(map(slice, part.shape))] += part
        return Tile(values, self.starts)

    def __invert__(self):
        return self == 0

    def __int__(self):
        return int(self.values.item())

    sum, prod, any, all, mean = map(_reduction, [np.sum, np.prod, np.any, np.all, np.mean])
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
sign, trunc, copysign, fmod, hypot = map(_pointwise, [np.sign, np.trunc, np.copysign, np.fmod, np.hypot])
tan, atan, atan2, sinh, asinh = map(_pointwise, [np.tan, np.arctan, np.arctan2, np.sinh, np.arcsinh])
cbrt, log10, cdiv = _pointwise(np.cbrt), _pointwise(np.log10), _pointwise(lambda x, y: np.ceil(x / y))
mulhi = _on_integers(lambda x, y: x * y >> 32)


def _on_digits(function):
    """Of the text of an int32's bits."""
    return _pointwise(np.vectorize(lambda x: function(f"{int(x) % 2**32:032b}"), [np.float64]))


popcount, clz = _on_digits(lambda bits: bits.count("1")), _on_digits(lambda bits: 32 - len(bits.lstrip("0")))
bit_reverse = _on_digits(lambda bits: int(bits[::-1], 2) - 2**32 * int(bits[-1]))


def pointwise(ptx, inputs, outputs):
    return _pointwise


@_on_integers
def random_bits(seed, index):
    def halves(x):
        return x.astype(np.uint64) % 2**32, x.astype(np.uint64) >> 32

    words, key = [*halves(index // 4), np.uint64(0), np.uint64(0)], halves(seed)
    for _ in builtins.range(10):
        (low_0, high_0), (low_1, high_1) = halves(words[0] * 0xD2511F53), halves(words[2] * 0xCD9E8D57)
        words = high_1 ^ words[1] ^ key[0], low_1, high_0 ^ words[3] ^ key[1], low_0
        key = (key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32
    return np.choose(index % 4, words)


def rand(seed, index):
    return (random_bits(seed, index) >> 8) * 2**-24


def randn(seed, index):
    """Only its sign is right."""
    return random_bits(seed, index) - (2**31 - 0.5)


def scan(combine, tiles, axis, reverse=False):
    zero, step = functools.reduce(Tile.__add__, tiles) * 0, -1 if reverse else 1
    places = list(zip(*((zero + x).places(axis) for x in tiles), strict=True))[::step]
    if not places:
        return [zero] * len(tiles)
    found = zip(*list(itertools.accumulate(places, combine))[::step], strict=True)
    return [zero + stack(member, axis) for member in found]


def reduce(combine, tiles, over):
    return [(x.places(over) or [x.sum(over)])[-1] for x in scan(combine, tiles, over)]


def solve_triangular(a, b, rows, columns, upper, unit_diagonal):
    matrix = (np.triu if upper else np.tril)(a.along([rows, columns]))
    if unit_diagonal:
        np.fill_diagonal(matrix, 1)
    return dot(Tile(np.linalg.inv(matrix), {rows: 0, columns: 0}), b.rename({rows: columns}), columns)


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


def _before(until, steps):
    return itertools.takewhile(lambda _: not int(until()), steps)


def range(*bounds, until=bool):
    return _before(until, map(_tile, builtins.range(*map(int, bounds))))


def blocks(tiles):
    return Region({axis: builtins.range(size) for axis, size in EXTENTS.items()}, {}).walk(tiles)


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

    def walk(self, tiles, start=0, stop=2**62, reverse=False, until=bool):
        steps = []
        for axis, size in tiles.items():
            low, high = max(self.windows[axis].start, int(start)), min(self.windows[axis].stop, int(stop))
            steps.append([builtins.range(high)[first : first + size] for first in builtins.range(low, high, size)])
        for windows in _before(until, list(itertools.product(*steps))[:: -1 if reverse else 1]):
            yield Region(self.windows | dict(zip(tiles, windows, strict=True)), self.routes)


_UFUNCS = {"add": np.add, "max": np.maximum, "min": np.minimum}
_UFUNCS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


class Operand:
    """An array whose dimensions are Python expressions of axes."""

    def __init__(self, array, dims, op):
        self.array, self.dims, self.op = array, dims, op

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
        """Under addition, `+=` has added already."""
        if self.op != "add":
            self.fetch_add(region, tile)
            return
        starts, inside, indices = self._places(region)
        self.array[indices] = np.broadcast_to(tile.along(starts), inside.shape)[inside]

    def fetch_add(self, region, tile):
        """The old values are right only where no index repeats."""
        old, whole, (starts, inside, indices) = self[region], self.array.astype(np.int64), self._places(region)
        _UFUNCS[self.op].at(whole, indices, np.broadcast_to(tile.along(starts), inside.shape)[inside].astype(np.int64))
        self.array[...] = whole
        return old

    fetch_max = fetch_min = fetch_and = fetch_or = fetch_xor = fetch_add


def run(function, arguments, extents):
    """Calls a kernel's function on `Operand`s and numbers."""
    EXTENTS.clear()
    EXTENTS.update(extents)
    function(*(x if isinstance(x, Operand) else _tile(x) for x in arguments))
