"""Values at the edges of what the passes assume: the lowered kernel must give what the traced one does."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cutile as ct
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from tests.support.yardstick import small_integers

M, N, K = ct.axes("M N K")


@pytest.fixture(params=["checker", pytest.param("gpu", marks=pytest.mark.gpu)])
def lowered(request):
    """Runs a kernel's lowered form, and gives its last operand."""

    def run(kernel, *arguments):
        if request.param == "checker":
            return list(kernel.check(*arguments).outputs.values())[-1]
        placed = [ct.to_device(x) if isinstance(x, np.ndarray) else x for x in arguments]
        kernel(*placed)
        return placed[-1].numpy()

    return run


MASKS = {
    "sum": lambda i, j, w, least: j <= i + w,
    "difference": lambda i, j, w, least: j - w - w <= i,
    "clamped": lambda i, j, w, least: least(j + w, 900) - w <= i + 200,
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_whose_arithmetic_overflows_compares_wrapped_values(lowered, name):
    @ct.kernel(x=ct.read(M, N), out=ct.write(M))
    def masked(x, w, out):
        for block in ct.blocks({M: 8}):
            total = 0.0
            for step in block.walk({N: 32}):
                total += ct.where(MASKS[name](step.index(M), step.index(N), w, ct.minimum), x[step], 0).sum(N)
            out[block] = total

    x, (i, j) = small_integers(16, 256), np.indices((16, 256), np.int32)
    for w in (100, 2**31 - 1, 2**31 - 100, -(2**31) + 3):
        expected = (x * MASKS[name](i, j, np.int32(w), np.minimum)).sum(1)
        assert_array_equal(lowered(masked, x, w, np.zeros(16, np.float32)), expected)


def test_a_running_sum_whose_factor_overflows_is_infinite(lowered):
    @ct.kernel(x=ct.read(M, N), rates=ct.read(M), out=ct.write(M))
    def growing(x, rates, out):
        for block in ct.blocks({M: 4}):
            total = ct.full(block.shape(M), 1.0)
            for step in block.walk({N: 128}):
                total = total * ct.exp(rates[step] * step.start(N)) + x[step].sum(N)
            out[block] = total

    x = np.zeros((4, 256), np.float32)
    assert lowered(growing, x, np.float32([0, 1, 0, 9]), np.zeros(4, np.float32)).tolist() == [1, np.inf, 1, np.inf]


def running(tile, axis):
    @ct.kernel(x=ct.read(M, N), out=ct.write(M, N))
    def kernel(x, out):
        for block in ct.blocks(dict(zip((M, N), tile, strict=True))):
            out[block] = x[block].cumsum(axis)

    return kernel


@pytest.mark.parametrize(
    ("tile", "axis", "dtype"),
    [((1, 5000), N, np.int64), ((128, 256), N, np.float32), ((128, 256), M, np.float32), ((5, 3), M, np.float64)],
    ids=str,
)
def test_cumulative_sums(lowered, tile, axis, dtype):
    x = small_integers(*tile, dtype=dtype)
    assert_array_equal(lowered(running(tile, axis), x, np.zeros_like(x)), x.cumsum(int(axis is N)))


def test_an_infinity_reaches_only_the_sums_after_it(lowered):
    x = np.where(np.arange(512) == 200, np.inf, 1).astype(np.float32)[None]
    assert_array_equal(lowered(running((1, 512), N), x, np.zeros_like(x)), x.cumsum(1))


def test_the_sums_of_a_warps_rows_need_no_shared_memory():
    x = small_integers(8, 128)
    assert not find(lower(running((8, 128), N).trace(x, x.copy()).ir), "hopper.shared")


@pytest.mark.parametrize("axis", [M, N], ids=str)
def test_cumulative_sums_of_a_product(lowered, axis):
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), out=ct.write(M, N))
    def kernel(a, b, out):
        for block in ct.blocks({M: 192, N: 24}):
            out[block] = ct.dot(a[block], b[block], over=K).cumsum(axis)

    a, b = small_integers(192, 32, dtype=np.float16), small_integers(32, 24, dtype=np.float16)
    expected = (a.astype(float) @ b).cumsum(int(axis is N))
    assert_array_equal(lowered(kernel, a, b, np.zeros((192, 24), np.float32)), expected)


def test_a_producer_that_decodes_has_scratch_of_its_own():
    spec = ct.read(K, N, field="u8", along=K, dtype=ct.bfloat16, staged=True)

    @ct.kernel(a=ct.read(M, K), w=spec, seen=ct.write(K, N), out=ct.write(M, N))
    def kernel(a, w, seen, out):
        for block in ct.blocks({N: 64}):
            acc = 0
            for step in block.walk({K: 32}):
                seen[step] = w[step]
                acc += ct.dot(a[step], w[step], over=K)
            out[block] = acc

    a, w = small_integers(8, 128, dtype=ct.bfloat16.numpy), abs(small_integers(128, 80, dtype=int))
    report = kernel.check(a, ct.repack(w, spec), np.zeros(w.shape, np.float32), np.zeros((8, 80), np.float32))
    assert_array_equal(report.outputs["out"], a.astype(float) @ w)


@pytest.mark.parametrize("dtype", [ct.bfloat16, ct.float16], ids=str)
def test_every_int8_zero_point_is_subtracted_exactly(lowered, dtype):
    spec = ct.read(M, N, field="u4", dtype=dtype, zero="zeros")

    @ct.kernel(words=spec, zeros=ct.read(M), out=ct.write(M, N))
    def decoded(words, zeros, out):
        for block in ct.blocks({M: 64}):
            out[block] = words[block]

    codes, zeros = np.tile(np.arange(16), (256, 2)), np.arange(-128, 128, dtype=np.int8)
    found = lowered(decoded, ct.repack(codes, spec), zeros, np.zeros(codes.shape, np.float32))
    assert_array_equal(found, codes - zeros[:, None])
