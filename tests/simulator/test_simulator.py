"""The simulator on hand-written kernels: the examples, control flow and the ops on values."""

import numpy as np
import pytest

from cutile.grammar.dtypes import BF16, DTYPES
from tests.support.handwritten import EXAMPLES, X_AND_Y, kernel_text, run

pytestmark = pytest.mark.filterwarnings("error")


def example(name):
    return (EXAMPLES / f"{name}.tile").read_text(encoding="utf-8")


def normal(*shape, dtype=BF16.numpy):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 8), (129, 264, 72), (5, 8, 0), (0, 8, 8)])
def test_matmul_examples(m, n, k):
    a, b, bias = normal(m, k), normal(k, n), normal(n, dtype=np.float32)
    c, activated = np.ones((2, m, n), BF16.numpy)
    run(example("matmul"), a, b, c, M=m, N=n, K=k)
    run(example("bias_relu"), a, b, bias, activated, M=m, N=n, K=k)
    product = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_allclose(c.astype(np.float64), product, rtol=2**-8, atol=1e-5)
    np.testing.assert_allclose(activated.astype(np.float64), np.maximum(product + bias, 0), rtol=2**-8, atol=1e-5)


def test_softmax_example():
    x = normal(7, 1024, dtype=np.float32) + np.float32(200)
    y = np.empty_like(x)
    run(example("softmax"), x, y, M=7, N=1024)
    weights = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(y, weights / weights.sum(1, keepdims=True), rtol=1e-5)


def test_strides_change_nothing():
    a, b = normal(20, 16), normal(16, 24)
    expected, room = np.zeros((20, 24), BF16.numpy), np.zeros((48, 21), BF16.numpy)
    a[:] = a[0]
    run(example("matmul"), a, b, expected, M=20, N=24, K=16)
    views = np.broadcast_to(a[0], a.shape), b[::-1].copy()[::-1], room[::2, 1:].T
    run(example("matmul"), *views, M=20, N=24, K=16)
    np.testing.assert_array_equal(views[2], expected)
    assert not room[1::2].any() and not room[:, 0].any()


@pytest.mark.parametrize("trips", range(4))
def test_a_walk_swaps_its_values_as_python_would(trips):
    ops = """
        one = tile.full [value: 1] : f32; two = tile.full [value: 2] : f32;
        p, q = tile.walk (block, one, two) [tiles: {K: 1}] { ^step(step, a, b): tile.yield (b, a) };
        pair = tile.concat (p, q) [axis: M]; tile.store (y, block, pair)"""
    y = np.zeros(2, np.float32)
    run(kernel_text(ops, tiles="M: 2", axes="K: tile.axis"), y.copy(), y, M=2, K=trips)
    assert y.tolist() == ([2, 1] if trips % 2 else [1, 2])


def test_a_walk_goes_last_axis_fastest_and_prints(capsys):
    ops = """tile.walk (block) [tiles: {N: 2, K: 3}] { ^step(step):
        n = tile.start (step) [axis: N]; k = tile.valid (step) [axis: K];
        both = tile.concat (n, k) [axis: J]; tile.print (both) [label: "at %d"] };
        half = tile.full [value: 0.1] : f32; tile.print (half) [label: tenth]"""
    run(kernel_text(ops, "", tiles="", axes="N: tile.axis, K: tile.axis"), N=3, K=4)
    steps = [f"at %d[J=0] = {n}\nat %d[J=1] = {k}\n" for n in (0, 2) for k in (3, 1)]
    assert capsys.readouterr().out == "".join(steps) + "tenth = 0.1\n"


def test_print_stops_at_its_sizes(capsys):
    run(kernel_text("n = tile.iota : tile.value<i32, [J: 8]>; tile.print (n) [label: n, sizes: {J: 2}]", "", tiles=""))
    assert capsys.readouterr().out == "n[J=0] = 0\nn[J=1] = 1\n"


def test_branches_and_scalar_arguments():
    ops = """
        start = tile.start (block) [axis: M]; early = math.lt (start, limit); t = tile.load (x, block);
        picked = tile.if (early) { scaled = math.mul (t, scale); tile.yield (scaled) } { tile.yield (t) };
        tile.store (y, block, picked)"""
    x, y = np.ones((2, 6), np.float32)
    run(kernel_text(ops, X_AND_Y + ", limit: i32, scale: f32"), x, y, 4, 2.5, M=6)
    assert y.tolist() == [2.5] * 4 + [1] * 2


def test_a_fused_axis_has_the_product_extent():
    ops = """
        start = tile.start (block) [axis: P]; steps = tile.iota : tile.value<i32, [P: 4]>; p = math.add (start, steps);
        width = tile.extent [axis: W]; h = math.floordiv (p, width); w = math.mod (p, width);
        rows = tile.route (block, h) [axis: H]; cells = tile.route (rows, w) [axis: W]; tile.store (y, cells, p)"""
    y = np.zeros((3, 5), np.int32)
    text = kernel_text(ops, "y: tile.tensor<i32, [H, W], access: write>", "P: 4", "P: tile.axis<fuses: [H, W]>")
    run(text, y, H=3, W=5, P=15)
    assert y.ravel().tolist() == list(range(15))


@pytest.mark.parametrize(
    ("op", "dtype", "a", "b", "expected"),
    [
        ("floordiv", "i32", [-7, 7, 1], [3, -3, 0], [-3, -3, 0]),
        ("mod", "i32", [-7, 7], [3, -3], [2, -2]),
        ("add", "i8", [127], [1], [-128]),
        ("add", "bf16", [256], [1], [256]),
        ("mul", "e4m3", [448], [2], [448]),
        ("mul", "f16", [60000], [2], [np.inf]),
        ("div", "f32", [1, 0], [0, 0], [np.inf, np.nan]),
        ("max", "f32", [np.nan, 1], [1, 2], [np.nan, 2]),
    ],
)
@pytest.mark.parametrize("tile", [1, 4])
def test_arithmetic_is_in_the_real_types_and_silent(op, dtype, a, b, expected, tile):
    ops = f"p = tile.load (a, block); q = tile.load (b, block); r = math.{op} (p, q); tile.store (y, block, r)"
    arguments = f"a: tile.tensor<{dtype}, [M]>, b: tile.tensor<{dtype}, [M]>, y: tile.tensor<f64, [M], access: write>"
    y = np.zeros(len(a))
    run(kernel_text(ops, arguments, f"M: {tile}"), *np.array([a, b], DTYPES[dtype].numpy), y, M=len(a))
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(("by", "fill", "expected"), [("add", "0", -21), ("max", "-inf", -1), ("mul", "1", 720)])
def test_a_mask_gives_overhang_the_identity(by, fill, expected):
    ops = f"""
        first = tile.full [value: {fill}] : f32;
        total = tile.walk (block, first) [tiles: {{M: 4}}] {{ ^step(step, so_far):
            t = tile.load (x, step); count = tile.valid (step) [axis: M];
            masked = tile.mask (t, count) [axis: M, fill: {fill}]; part = tile.reduce (masked) [over: M, by: {by}];
            next = math.{by} (so_far, part); tile.yield (next) }};
        tile.store (y, block, total)"""
    y = np.zeros((), np.float32)
    text = kernel_text(ops, "x: tile.tensor<f32, [M]>, y: tile.tensor<f32, [], access: write>", tiles="")
    run(text, -np.arange(1, 7, dtype=np.float32), y, M=6)
    assert y == expected


@pytest.mark.parametrize(
    ("attributes", "reference"),
    [("", np.matmul), ("semiring: min_plus", lambda a, b: (a[..., None] + b[:, None]).min(2))],
)
def test_a_batched_dot(attributes, reference):
    ops = f"""p = tile.load (a, block); q = tile.load (b, block);
        r = tile.dot (p, q) [over: [K], {attributes}]; tile.store (y, block, r)"""
    arguments = (
        "a: tile.tensor<i8, [Z, Q, K]>, b: tile.tensor<i8, [Z, K, E]>, y: tile.tensor<i32, [Z, Q, E], access: write>"
    )
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 3, 5, 5), np.int8)
    y = np.zeros((3, 5, 5), np.int32)
    run(kernel_text(ops, arguments, "Z: 2, Q: 4, E: 3", "K: tile.axis<extent: 5>"), a, b, y, Z=3, Q=5, E=5, K=5)
    np.testing.assert_array_equal(y, reference(a.astype(int), b.astype(int)))
