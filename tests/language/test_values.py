"""Operators, promotion, functions, reductions and changes of shape, against NumPy."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest

import cutile as ct
from tests.support.tracebacks import assert_only_the_users_frames

M, N, J, K = ct.axes("M N J K")
INF, NAN = math.inf, math.nan


def evaluate(function, *arrays, tile=8):
    """`function` of one overhanging tile of each vector, as a vector in the result's own type."""
    dtypes = []

    def body(x, y, out):
        for block in ct.blocks({N: tile}):
            result = function(*[x[block], y[block]][: len(arrays)])
            out[block] = result
        dtypes.append(function(*[ct.zeros({N: 2}, operand.dtype) for operand in (x, y)][: len(arrays)]).dtype)

    out = np.zeros(len(arrays[0]), np.float64)
    ct.kernel(x=ct.read(N), y=ct.read(N), out=ct.write(N))(body)(arrays[0], arrays[-1], out)
    return out, dtypes[0]


def reduce_row(function, values, tile, dtype="f"):
    @ct.kernel(x=ct.read(N), out=ct.update())
    def kernel(x, out):
        for block in ct.blocks({}):
            for step in block.walk({N: tile}):
                out[step] = function(x[step])

    out = np.zeros(())
    kernel(np.array(values, dtype), out)
    return out


BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
@pytest.mark.parametrize("name", BINARY)
def test_operators_match_numpy_on_tiles_and_numbers(name, dtype):
    function = getattr(operator, name)
    x, y = np.array([-7, 7, -7, 7, 6, 3], dtype), np.array([3, 3, -3, -3, 3, 3], dtype)
    np.testing.assert_allclose(evaluate(function, x, y)[0], function(x, y), rtol=1e-6)
    np.testing.assert_allclose(evaluate(lambda a: function(a, 3), x)[0], function(x, 3), rtol=1e-6)
    np.testing.assert_allclose(evaluate(lambda a: function(np.int64(3), a), x)[0], function(3, x), rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x & 6) | (1 ^ x),
        lambda x: (x << 2) + (x >> 1) + (1 << abs(x)),
        lambda x: ~x - -x + (+x),
        lambda x: ~(x > 0) & (x != -7),
        lambda x: x**0 + x**1 + x**2 + x**5,
        lambda x: 2.0**x + abs(x) ** 0.5,
        lambda x: divmod(x, 4)[1],
    ],
)
def test_bits_and_powers(function):
    x = np.array([-7, -1, 0, 2, 9], np.int32)
    np.testing.assert_allclose(evaluate(function, x)[0], function(x), rtol=1e-6)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (ct.bfloat16, ct.float16, ct.float32),
        (ct.bfloat16, ct.float32, ct.float32),
        (ct.float8_e4m3fn, ct.bfloat16, ct.bfloat16),
        (ct.int8, ct.bfloat16, ct.bfloat16),
        (ct.int32, ct.float16, ct.float32),
        (ct.int64, ct.float32, ct.float32),
        (ct.int8, ct.uint8, ct.int16),
        (ct.uint8, ct.int32, ct.int32),
        (ct.uint32, ct.int8, ct.int64),
        (ct.bool, ct.bool, ct.int32),
        (ct.bfloat16, 2.5, ct.bfloat16),
        (ct.int8, 2, ct.int8),
        (ct.int8, 2.5, ct.float32),
        (ct.bool, 2, ct.int32),
    ],
)
def test_promotion(left, right, result):
    def add(x):
        other = x.astype(right) if isinstance(right, ct.DType) else right
        return other + x.astype(left)

    assert evaluate(add, np.ones(2, "f"))[1] is result


def test_a_comparison_with_a_number_outside_the_type():
    assert evaluate(lambda x: (x < 300) & (x > -1), np.array([0, 255], np.uint8))[0].tolist() == [1, 1]


def test_constants_take_the_kind_of_their_type():
    @ct.kernel(out=ct.write())
    def kernel(out):
        for block in ct.blocks({}):
            out[block] = ct.where(ct.zeros({}, ct.bool), ct.full({}, 2.0, ct.int32), True)

    ops = kernel.trace(np.zeros((), np.int32)).ir.body.walk()
    assert [repr(op["value"]) for op in ops if op.name == "tile.full"] == ["False", "2", "1"]


def test_bitcast():
    assert evaluate(lambda x: x.bitcast(ct.int32), np.array([1, -2], "f"))[0].tolist() == [0x3F800000, -(2**30)]


SATURATING = {
    ct.tanh: np.tanh,
    ct.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    ct.silu: lambda x: x / (1 + np.exp(-x)),
    ct.gelu: lambda x: x * np.array([math.erfc(-v / math.sqrt(2)) / 2 for v in x]),
    ct.softplus: lambda x: np.logaddexp(x, 0),
    ct.relu: lambda x: np.maximum(x, 0),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("function", SATURATING, ids=lambda function: function.__name__)
def test_activations_reach_their_limits(function, dtype):
    x = np.array([-5000, -3, -0.5, 0, 2, 5000, NAN, -INF, INF], dtype)
    with np.errstate(all="ignore"):
        expected = SATURATING[function](x.astype(np.float64))
    expected[-2] = expected[0]
    found, found_dtype = evaluate(function, x)
    np.testing.assert_allclose(found, expected, rtol=4 * float(ml_dtypes.finfo(dtype).eps), atol=1e-6)
    assert found_dtype.numpy == dtype


@pytest.mark.parametrize("name", ["isnan", "isinf", "isfinite", "floor", "ceil", "round", "abs", "exp", "expm1"])
def test_functions_match_numpy(name):
    x = np.array([-INF, -2.5, 0.5, 1.5, NAN, INF], "f")
    np.testing.assert_allclose(evaluate(getattr(ct, name), x)[0], getattr(np, name)(x), rtol=1e-6)


def test_clip():
    x = np.array([-3, 0, 3], "f")
    assert evaluate(lambda t: ct.clip(t, -1, 2) + ct.clip(t, high=0), x)[0].tolist() == [-4, 0, 2]


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "any", "all", "argmax", "argmin"])
@pytest.mark.parametrize(("values", "tile"), [([-3, -1, -2], 8), ([3, 1, 2], 4), ([-4], 1), ([-4], 2)])
@pytest.mark.parametrize("dtype", [np.int8, np.float32, ml_dtypes.float8_e4m3fn])
def test_reductions_ignore_overhang(name, values, tile, dtype):
    found = reduce_row(lambda x: getattr(ct, name)(x - 1, N), values, tile, dtype)
    assert found == getattr(np, name)(np.array(values) - 1)


def test_argmax_is_absolute_and_ranks_nan_first():
    assert reduce_row(lambda x: x.argmax(N), [9, 9, 9, 9, 1, 5, 5], 4) == 5
    assert reduce_row(lambda x: x.argmax(N), [INF, NAN, NAN], 4) == 1
    assert reduce_row(lambda x: x.argmin(N), [-INF, NAN, NAN], 4) == 1
    assert reduce_row(lambda x: x.argmax(N), [-INF, -INF], 4) == 0
    assert reduce_row(lambda x: x.slice(N, 2, 4).rename({N: J}).argmax(J), [0, 0, 0, 0, 9, 1, -2], 4) == 6


def test_overhang_follows_renames_slices_and_joins():
    values = [1, 2, 3, 4, 5]

    def total(change, axis=N):
        return reduce_row(lambda x: change(x + 10).sum(axis), values, 8)

    assert total(lambda x: x.rename({N: J}), J) == 65
    assert total(lambda x: x.slice(N, 3, 7)) == 29
    assert total(lambda x: x.slice(N, 6, 8)) == 0
    assert total(lambda x: x.slice(N, 4, 5)) == 15
    assert total(lambda x: x.slice(N, 5, 6)) == 0
    assert total(lambda x: ct.concat([x, x.slice(N, 6, 7), x], N)) == 130
    assert total(lambda x: ct.concat([x, x], N).slice(N, 4, 10).rename({N: J}), J) == 38
    assert total(lambda x: ct.stack([x, 2 * x], J), (J, N)) == 195
    assert total(lambda x: ct.stack([x.slice(N, 0, 4), x.slice(N, 4, 8)], J).sum(N), J) == 65
    assert total(lambda x: ct.stack([x.slice(N, 0, 4), x.slice(N, 4, 8)], J).min(J)) == 50
    assert total(lambda x: ct.full({**x.shape, J: 2}, 1), (J, N)) == 10
    assert total(lambda x: x.cumsum(N)) == 11 + 23 + 36 + 50 + 65
    assert total(lambda x: x.pad(100)) == 365


def test_an_axis_of_size_one_can_still_be_named():
    def function(x):
        return ct.dot(x.slice(N, 0, 1).cumsum(N).rename({N: J}), ct.full({J: 1}, 3.0), over=J)

    assert reduce_row(function, [5], 1) == 15
    with pytest.raises(ct.TileError, match="along K, which it lacks"):
        reduce_row(lambda x: x.sum(K), [5], 1)


@ct.kernel(x=ct.read(N), values=ct.write(J), indices=ct.write(J))
def top3(x, values, indices, *, tile):
    for block in ct.blocks({}):
        best, places = ct.full({J: 3}, -INF), ct.full({J: 3}, -1)
        for step in block.walk({N: tile}):
            new, new_places = x[step].topk(3, N, into=J)
            best, places = ct.concat([best, new], J).topk(3, J, into=J, indices=ct.concat([places, new_places], J))
        values[block], indices[block] = best, places


def test_topk_on_each_backend(backend):
    values, indices = backend.array(np.zeros(3, "f")), backend.array(np.zeros(3, np.int32))
    top3(backend.array(np.array([3, 7, 1, 0, 7, 2, 7, NAN, 0], "f")), values, indices, tile=5)
    np.testing.assert_array_equal([backend.numpy(values), backend.numpy(indices)], [[NAN, 7, 7], [7, 1, 4]])


def test_edge_cases_of_arithmetic_on_each_backend(backend):
    @ct.kernel(x=ct.read(N), out=ct.write(N, J))
    def kernel(x, out):
        for block in ct.blocks({N: 32}):
            real = x[block]
            whole = ct.clip(real, -7, 7).astype(ct.int32)
            limits = [function(real) for function in (ct.tanh, ct.sigmoid, ct.silu, ct.gelu, ct.softplus)]
            quotients = [whole // 3, whole % 3, whole // (whole - whole), (whole * 3.0) // 3, (whole * 3.0) % 3]
            out[block] = ct.stack(limits + quotients, J)

    out = backend.array(np.zeros((4, 10), "f"))
    kernel(backend.array(np.array([-INF, -5000, 5000, INF], "f")), out)
    low, high = [-1, 0, 0, 0, 0, -3, 2, 0, -7, 0], [2, 1, 0, 7, 0]
    expected = [low, low, [1, 1, 5000, 5000, 5000, *high], [1, 1, INF, INF, INF, *high]]
    np.testing.assert_allclose(backend.numpy(out), expected, rtol=1e-6)


@pytest.mark.parametrize("tile", [1, 5, 16])
@pytest.mark.parametrize(
    ("x", "values", "indices"),
    [
        ([1, 2], [2, 1, -INF], [1, 0, -1]),
        ([-INF, 2], [2, -INF, -INF], [1, 0, -1]),
        ([], [-INF] * 3, [-1] * 3),
        ([3, 7, 1, NAN, 7, 2, 7, NAN, 0], [NAN, NAN, 7], [3, 7, 1]),
    ],
)
def test_topk_pads_and_merges(x, values, indices, tile):
    found = np.zeros(3, "f"), np.zeros(3, np.int32)
    top3(np.array(x, "f"), *found, tile=tile)
    np.testing.assert_array_equal(found, [values, indices])


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int32, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize(("semiring", "combine"), [(None, np.sum), ("min_plus", np.min), ("max_plus", np.max)])
@pytest.mark.parametrize(("depth", "tile"), [(3, 4), (1, 1)])
def test_contractions_ignore_overhang(semiring, combine, dtype, depth, tile):
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.write(M, N))
    def kernel(a, b, c):
        for block in ct.blocks({M: 4, N: 2}):
            for step in block.walk({K: tile}):
                c[block] = ct.dot(a[step] + 1, b[step] - 1, over=K, semiring=semiring)

    rng = np.random.default_rng(0)
    a, b, c = rng.integers(-7, 7, (5, depth)), rng.integers(-7, 7, (depth, 3)), np.zeros((5, 3), "f")
    kernel(a.astype(dtype), b.astype(dtype), c)
    left, right = a[:, :, None] + 1, b - 1
    np.testing.assert_array_equal(c, combine(left + right if semiring else left * right, axis=1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else -x, "ct.where or a function under @ct.when"),
        (lambda x: math.exp(x), "known only when the kernel runs"),
        (lambda x: x[0], "cannot be indexed"),
        (lambda x: x @ x, "ct.dot"),
        (lambda x: x + "1", "a tile or a number is needed here, not str"),
        (lambda x: x.astype(np.float16), "is not an element type"),
        (lambda x: x & 1, "and takes bool or int or uint values, not float32"),
        (lambda x: x.astype(ct.int8) + 300, "300 is not a value of int8"),
        (lambda x: x + x.slice(N, 0, 4), "size 8 in one tile and 4 in another"),
        (lambda x: x.slice(N, 4, 9), "leaves its 8 places"),
        (lambda x: x.sum(0), "0 is not an axis"),
        (lambda x: ct.zeros((4, 4)), "not a dict by axis"),
        (lambda x: ct.stack([x, x], N), "which it has"),
        (lambda x: ct.when(x > 0), "not one value"),
        (lambda x: ct.dot(x, x, over=N, semiring="tropical"), "no semiring"),
        (lambda x: (x.slice(N, 0, 4) + x.slice(N, 4, 8)).argmax(N), "no one absolute index"),
    ],
)
def test_mistakes_are_reported_at_their_line(function, message):
    with pytest.raises(ct.TileError, match=message) as caught:
        evaluate(function, np.ones(3, "f"))
    assert (caught.value.location.file, caught.value.location.line) == (__file__, function.__code__.co_firstlineno)
    assert_only_the_users_frames(caught, __file__)
