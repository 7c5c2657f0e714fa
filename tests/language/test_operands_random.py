"""Random combinations of projection, boundary, field, storage, zero point and tiling give what NumPy indexing does."""

import math
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cutile as ct

K, N = AXES = ct.axes("K N")
SIZES = [1, 2, 3, 4, 8, 8, 16, 16, 32, 64]


def pieces(draw, fields):
    """Digits of both axes in any order."""
    digits = []
    while math.prod(count for _, count, _ in digits) % fields or len(digits) < 2:
        axis = draw.choice(AXES)
        finer = math.prod(count for other, count, _ in digits if other == axis)
        digits.append((axis, draw.choice([2] * 6 + [4, 4, 3, 1]), finer))
    return draw.sample(digits, len(digits))


@pytest.mark.parametrize("seed", range(80))
def test_a_random_spec(seed):
    draw = random.Random(seed)
    field, zero = draw.choice([None, "u8", "u4", "u2"]), draw.choice([None, 1])
    maps = [draw.choice([(1, 0, 1)] * 5 + [(1, 0, 4), (1, 0, 3), (2, -3, 1), (-3, 20, 2)]) for _ in AXES]
    boundary = {axis: draw.choice(["zero", "zero", "clamp", -7]) for axis in AXES}
    layout = {"along": draw.choice(AXES)} if field else {}
    if draw.random() < 0.6:
        layout = {"storage": pieces(draw, 32 // int(field[1]) if field else 1)}
    dims = [(step * axis + offset) // divisor for axis, (step, offset, divisor) in zip(AXES, maps, strict=True)]
    spec = ct.read(*dims, field=field, zero=zero, boundary=boundary, checks=draw.choice(["any", "every"]), **layout)
    extents, tiles = [draw.randint(1, 70) for _ in AXES], [draw.choice(SIZES) for _ in AXES]
    start, shift = draw.choice([None, None, 16, 5]), draw.choice([0, 0, 0, -2, 3])

    @ct.kernel(x=spec, out=ct.write(K, N))
    def kernel(x, out):
        for block in ct.blocks({N: tiles[1]}):
            for step in block.walk({K: tiles[0]}, start=start):
                out[step] = x[step.at({N: step.index(N) + shift}) if shift else step]

    # A dimension that is not an axis's quotient holds as many values as its words or tiles do.
    lengths = [
        -(-extent // divisor) if step == 1 else 2 * spec.stored_tile.get(position, 5)
        for position, (extent, (step, _, divisor)) in enumerate(zip(extents, maps, strict=True))
    ]
    codes, out = np.random.default_rng(seed).integers(0, 4, lengths, dtype=np.int32), np.zeros(extents, np.int32)
    kernel(ct.repack(codes, spec), out)
    places = np.ix_(np.arange(extents[0]), np.arange(extents[1]) + shift)
    indices = [(step * place + offset) // divisor for place, (step, offset, divisor) in zip(places, maps, strict=True)]
    clamped = [np.clip(index, 0, length - 1) for index, length in zip(indices, lengths, strict=True)]
    expected = codes[tuple(clamped)] - (zero or 0)
    for fill, value in [("zero", 0), (-7, -7)]:
        for axis, index, inside in zip(AXES, indices, clamped, strict=True):
            expected = np.where((index != inside) & (boundary[axis] == fill), value, expected)
    assert_array_equal(out[start:], expected[start:])
