"""Random numbers are Philox's, whatever the tiling, and a thread's neighbouring indices share their rounds."""

import statistics

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cutile as ct
from cutile.grammar.dialects.random import philox_words
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower

J, K, M, N = ct.axes("J K M N")

# The counter, the key and the result, from the known-answer tests of Random123.
VECTORS = [
    "00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1",
]


@pytest.mark.parametrize("vector", VECTORS)
def test_the_published_vectors(vector):
    words = np.uint64([int(word, 16) for word in vector.split()])
    assert_array_equal(philox_words(words[:4], words[4:6]), words[6:])


def expected(seed, index):
    counter, zero = (index.astype(np.int64) // 4).astype(np.uint64), np.uint64(0)
    key = np.uint64([seed % 2**32, seed % 2**64 >> 32])
    return np.choose(index % 4, philox_words([counter % 2**32, counter >> 32, zero, zero], key))


INDICES = {  # and how many times Philox runs for four elements of a thread
    "aligned": (lambda m, n, offset: m * 1000 + n, 1),
    "offset": (lambda m, n, offset: m * 999 + n + offset, 2),
    "wide": (lambda m, n, offset: n + (m - 2) * (2**33 + 1), 2),
    "scattered": (lambda m, n, offset: n * 7 - m, 4),
}


@ct.kernel(bits=ct.write(J, M, N), floats=ct.write(K, M, N))
def draw(seed, offset, bits, floats, *, names=tuple(INDICES), tile=(2, 256)):
    for block in ct.blocks({M: tile[0], N: tile[1]}):
        m, n = block.index(M), block.index(N)
        for j, name in enumerate(names):
            index = INDICES[name][0](m.astype(ct.int64) if name == "wide" else m, n, offset)
            bits[block.at({J: j})] = ct.random_bits(seed, index)
        for k, function in enumerate([ct.rand, ct.randn] * (len(names) > 1)):
            floats[block.at({K: k})] = function(seed, m * 1000 + n)


def outputs():
    return np.zeros((4, 5, 300), np.uint32), np.zeros((2, 5, 300), np.float32)


@pytest.mark.parametrize("tile", [(2, 256), (3, 7)], ids=str)
def test_numbers_hang_on_the_seed_and_the_index_alone(backend, tile):
    (m, n), offset = np.indices((5, 300), np.int32), 2**31 - 2002  # so that indices wrap inside a thread's four
    for seed in 0, 2**63 + 12345, 2**64 - 7:
        bits, floats = map(backend.array, outputs())
        draw(np.uint64(seed), offset, bits, floats, tile=tile)
        bits, (uniform, normal) = backend.numpy(bits), backend.numpy(floats)
        for found, (name, (index, _)) in zip(bits, INDICES.items(), strict=True):
            assert_array_equal(found, expected(seed, index(m.astype(np.int64) if name == "wide" else m, n, offset)))
        assert_array_equal(uniform, (bits[0] >> 8) / 2**24)
        assert_allclose(normal, np.vectorize(statistics.NormalDist().inv_cdf)((bits[0] + 0.5) / 2**32), 1e-6, 2e-7)
        assert seed or [f"{word:08x}" for word in bits[0, 0, :4]] == VECTORS[0].split()[6:]


def test_a_negative_seed_is_taken_modulo_2_to_the_64():
    report = draw.check(-7, 3, *outputs())
    assert_array_equal(report.outputs["bits"][0, 0], expected(2**64 - 7, np.arange(300)))


@pytest.mark.parametrize("name", INDICES)
def test_neighbours_share_their_rounds(name):
    lowered = lower(draw.trace(1, 2, *outputs(), names=(name,)).ir, "layout")
    runs = sum(op.result.tile.count for op in find(lowered, "stage.philox") if op["half"])
    assert runs == 2 * 256 // 4 * INDICES[name][1]


def test_dropout_of_a_product(backend):
    @ct.kernel(a=ct.read(M, K), out=ct.write(M, N))
    def kernel(a, out):
        for block in ct.blocks({}):
            scores = ct.dot(a[block], a[block].rename({M: N}), over=K)
            out[block] = ct.where(ct.rand(5, block.index(M) * 48 + block.index(N)) < 0.25, 0, scores)

    out = backend.array(np.zeros((48, 48), np.float32))
    kernel(backend.array(np.ones((48, 16), np.float16)), out)
    assert_array_equal(backend.numpy(out).ravel(), 16 * (expected(5, np.arange(48 * 48)) >= 2**30))


@pytest.mark.parametrize(("seed", "index", "name"), [(1.5, 0, "seed"), (1, 0.5, "index"), (True, 0, "seed")])
def test_only_integers_are_taken(seed, index, name):
    @ct.kernel(out=ct.write())
    def kernel(out):
        for block in ct.blocks({}):
            out[block] = ct.rand(seed, index)

    with pytest.raises(ct.TileError, match=f"the {name} of a random number is"):
        kernel(np.zeros((), np.float32))
