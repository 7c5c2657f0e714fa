"""What the passes make of kernels by default, the errors that they give, and the module that is emitted."""

import ast
import importlib.util
import math
import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import cutile as ct
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from cutile.simulator import simulate
from examples.matmul import matmul
from tests.support import ROOT
from tests.support.yardstick import small_integers

M, N, K, Q, S, D, E = ct.axes("M N K Q S D E")


def blank(*shape):
    return np.zeros(shape, bfloat16)


@ct.kernel(**matmul.specs)
def commuted_matmul(a, b, c):
    for block in ct.blocks({M: 128, N: 256}):
        acc = ct.zeros(block.shape(M, N), ct.float32)
        for step in block.walk({K: 64}):
            acc = ct.dot(a[step], b[step], over=K) + acc
        c[block] = acc


def lowered_matmul(to="hopper", schedule=None, kernel=matmul, **constants):
    kernel = kernel.with_schedule(schedule or ct.Schedule())
    return lower(kernel.trace(blank(2048, 512), blank(512, 2048), blank(2048, 2048), **constants).ir, to)


def names(op):
    return [inner.name for inner in op.body.walk()]


@pytest.mark.parametrize("form", [matmul, commuted_matmul], ids=lambda kernel: kernel.name)
def test_a_large_matmul_gets_the_whole_pipeline(form):
    kernel = lowered_matmul(kernel=form)
    chosen = kernel["resolved"]
    assert (chosen.persistent, chosen.producer, chosen.cluster, chosen.strip) == (True, True, (("M", 2),), 8)
    assert [op["count"] for op in find(kernel, "hopper.registers")] == [240, 24]
    assert sorted(op["to"] for op in find(kernel, "hopper.tensor_map")) == ["load", "multicast", "store"]
    assert {op.result.buffer.swizzle for op in find(kernel, "hopper.shared")} == {128}
    (steady,) = [loop for loop in find(kernel, "stage.for") if any(op.name == "hopper.wgmma" for op in loop.body.ops)]
    assert [op["pending"] for op in find(steady, "hopper.wgmma_wait")] == [1]
    assert not {"hopper.map", "hopper.sync", "hopper.meet"} & set(names(steady))
    assert len(find(kernel, "hopper.stmatrix")) == len(find(kernel, "hopper.tma_store")) == 4


def test_a_tile_that_one_warpgroup_can_hold_gets_pingpong():
    assert lowered_matmul("stage", bn=128)["resolved"].pingpong
    assert not lowered_matmul("stage", bn=256)["resolved"].pingpong


def test_few_rows_become_the_narrow_side():
    (mma,) = find(lowered_matmul("stage", bm=16, bn=128), "stage.mma")
    assert (mma["rows"], mma.result.tile.sizes) == ("N", {"M": 16, "N": 128})


def attention(mask, bounds):
    @ct.kernel(q=ct.read(Q, D), k=ct.read(S, D), v=ct.read(S, E), out=ct.write(Q, E))
    def kernel(q, k, v, out, scale, window):
        for block in ct.blocks({Q: 128}):
            top, total, acc = ct.full(block.shape(Q), -1e30), 0.0, 0.0
            for step in block.walk({S: 128}, **bounds(block, window)):
                scores = mask(scale * ct.dot(k[step], q[step], over=D), step.index(Q), step.index(S), window)
                before, top = top, ct.maximum(scores.max(S), top)
                weights, decay = ct.exp(scores - top), ct.exp(before - top)
                acc = ct.dot(v[step], weights.astype(v.dtype), over=S) + decay * acc
                total = weights.sum(S) + decay * total
            out[block] = acc / total

    return kernel


def up_to_the_diagonal(block, window):
    return {"stop": block.end(Q)}


MASKS = {
    "kept": (lambda x, q, s, w: ct.where(q >= s, x, -math.inf), up_to_the_diagonal),
    "dropped": (lambda x, q, s, w: ct.where(s > q, -math.inf, x), up_to_the_diagonal),
    "negated": (lambda x, q, s, w: ct.where(~(q - s < 0), x, -math.inf), up_to_the_diagonal),
    "window": (
        lambda x, q, s, w: ct.where((s <= q) & (q - s < w), x, -math.inf),
        lambda block, w: {"start": block.start(Q) - w, "stop": block.end(Q)},
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_attention_written_otherwise_is_overlapped_with_no_mask_in_its_steady_loop(name):
    arrays = [blank(1024, 64) for _ in "qkvo"]
    kernel = lower(attention(*MASKS[name]).trace(*arrays, 0.125, 300).ir)
    loops = [loop for loop in find(kernel, "stage.for") if any(op.name == "hopper.wgmma" for op in loop.body.ops)]
    (steady,) = [loop for loop in loops if not loop.get("edge")]
    whole = [op.name for op in steady.body.walk() if op.results and len(getattr(op.result.type, "shape", ())) == 2]
    assert [op["pending"] for op in find(steady, "hopper.wgmma_wait")] == [0, 1]
    assert "math.where" not in whole
    assert whole.count("math.fma") == whole.count("math.exp2") == 1
    assert [op["by"] for op in find(steady, "hopper.shuffle")] == ["max"]
    assert len(find(steady, "hopper.meet")) == 2


@pytest.mark.parametrize(
    ("bounds", "first"), [(up_to_the_diagonal, 3), (lambda block, w: {"start": block.start(Q)}, 0)]
)
def test_the_heaviest_tile_goes_first(capsys, bounds, first):
    def announced(block, window):
        ct.print("tile", block.start(Q) // 128)
        return bounds(block, window)

    kernel = attention(MASKS["kept"][0], announced).with_schedule(ct.Schedule(blocks=1))
    simulate(lower((call := kernel.bind(*(blank(512, 64) for _ in "qkvo"), 0.125, 0))[0]), *call[1:])
    assert capsys.readouterr().out.splitlines()[0] == f"tile = {first}"


@pytest.mark.parametrize("window", [1, 130, 2**31 - 1])
def test_a_window_of_any_width_is_right(backend, window):
    q, k, v = (np.random.default_rng(seed).standard_normal((520, 64)).astype(bfloat16) for seed in range(3))
    out = backend.array(blank(520, 64))
    attention(*MASKS["window"])(*map(backend.array, (q, k, v)), out, 0.125, window)
    behind = np.arange(520)[:, None] - np.arange(520)
    weights = np.exp(q.astype(float) @ k.astype(float).T / 8) * ((behind >= 0) & (behind < window))
    expected = weights / weights.sum(1, keepdims=True) @ v.astype(float)
    np.testing.assert_allclose(backend.numpy(out).astype(float), expected, atol=2**-6)


def test_a_row_of_huge_scaled_values_has_a_finite_softmax(backend):
    """If the product were fused into the subtraction, its rounding error alone would overflow the exponential."""

    @ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
    def softmax(x, y, scale):
        for block in ct.blocks({M: 4}):
            scaled = x[block] * scale
            weights = ct.exp(scaled - scaled.max(N))
            y[block] = weights / weights.sum(N)

    x = np.repeat(np.float32([[-1e30], [np.finfo(np.float32).min], [3e25], [-7e12]]), 64, axis=1)
    y = backend.array(np.zeros_like(x))
    softmax(backend.array(x), y, 0.3)
    np.testing.assert_array_equal(backend.numpy(y), 1 / 64)


def test_masked_scores_weigh_nothing_beside_a_loaded_maximum_that_is_the_least_float():
    @ct.kernel(q=ct.read(Q, D), k=ct.read(S, D), top=ct.read(Q), y=ct.write(Q, S))
    def weights(q, k, top, y):
        for block in ct.blocks({Q: 64, S: 64}):
            scores = ct.where(block.index(S) < block.index(Q), ct.dot(q[block], k[block], over=D), -math.inf)
            y[block] = ct.exp(scores * 0.3 - top[block])

    top = np.float32([np.finfo(np.float32).min] + [0] * 63)
    y = weights.check(blank(64, 64), blank(64, 64), top, blank(64, 64)).outputs["y"]
    np.testing.assert_array_equal(y, np.tri(64, k=-1))


def test_a_conflict_of_layouts_is_converted_and_noted(backend):
    @ct.kernel(x=ct.read(M, N), y=ct.write(N, M))
    def transpose(x, y):
        for block in ct.blocks({M: 64, N: 64}):
            y[block] = x[block]

    x = np.arange(200 * 136, dtype=np.int32).reshape(200, 136)
    y = backend.array(np.zeros((136, 200), np.int32))
    transpose(backend.array(x), y)
    np.testing.assert_array_equal(backend.numpy(y), x.T)
    assert any("changes threads" in note for note in lower(transpose.trace(x, x.T.copy()).ir)["notes"])


def test_too_deep_a_ring_is_refused_with_the_depth_that_fits():
    with pytest.raises(ct.TileError) as caught:
        lowered_matmul(schedule=ct.Schedule(depth=6))
    error = caught.value
    assert (
        error.message == "this needs 295,016 bytes of shared memory and a block has 232,448: 6 slots of 49,168 for a_b"
    )
    assert error.fix == "use depth=4, or smaller tiles"
    assert "block.walk({K: bk})" in str(error)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"warpgroups": 3}, "128 rows"),
        ({"pingpong": True, "persistent": False}, "needs a persistent grid"),
        ({"pingpong": True, "producer": False}, "needs a producer"),
        ({"cluster": {K: 2}}, "not K"),
        ({"cluster": {M: 2}, "blocks": 3}, "a cluster has 2"),
        ({"overlap": True}, "two products"),
        ({"reverse": [K]}, "not K"),
        ({"atomic": True}, "no walk is split"),
        ({"sequential": ["warp"]}, "no level over warps"),
        ({"producer": True, "prefetch": "slots"}, "their own rings"),
    ],
)
def test_a_field_that_cannot_apply_is_refused(fields, words):
    with pytest.raises(ct.TileError, match=words):
        lowered_matmul(schedule=ct.Schedule(**fields))


def test_the_emitted_module_imports_nothing_of_ours():
    tree = ast.parse(matmul.trace(blank(256, 256), blank(256, 256), blank(256, 256)).emit())
    modules = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"cutlass"}


def test_lowering_and_emitting_never_import_the_dsl():
    script = "import sys, cutile as ct; ct.parse(sys.stdin.read()).emit(); print('cutlass' in sys.modules)"
    text = (ROOT / "examples" / "matmul.tile").read_text()
    assert (
        subprocess.run([sys.executable, "-c", script], input=text, text=True, capture_output=True).stdout == "False\n"
    )


def test_the_reference_of_ops_is_up_to_date():
    spec = importlib.util.spec_from_file_location("generate_ops", ROOT / "docs" / "generate_ops.py")
    generator = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(generator)
    assert generator.PAGE.read_text() == generator.render()


def test_steps_that_store_to_overlapping_places_keep_their_order(backend):
    @ct.kernel(x=ct.read(M, N), out=ct.write(K))
    def slide(x, out):
        for block in ct.blocks({}):
            for step in block.walk({M: 1}):
                out[step.at({K: step.index(N) + step.start(M) * 37})] = x[step]

    x, expected = np.arange(9 * 512, dtype=np.int32).reshape(9, 512), np.zeros(900, np.int32)
    out = backend.array(expected.copy())
    slide(backend.array(x), out)
    for row in range(9):
        expected[37 * row :][:512] = x[row]
    np.testing.assert_array_equal(backend.numpy(out), expected)
    assert find(lower(slide.trace(x, expected).ir, "stage"), "stage.sync")


def test_quotients_by_a_smaller_tile_are_exact_and_finite(backend):
    @ct.kernel(x=ct.read(M, N), wide=ct.write(M, N), narrow=ct.write(M, N))
    def by_largest(x, wide, narrow):
        for block in ct.blocks({M: 4}):
            wide[block] = x[block] / x[block].max(N)
            narrow[block] = -x[block] / x[block].max(N)

    x = np.float32([41, 47, 1e-39, 3e38])[:, None] * np.linspace(0.5, 1, 64, dtype=np.float32)
    wide, narrow = backend.array(np.zeros_like(x)), backend.array(blank(4, 64))
    by_largest(backend.array(x), wide, narrow)
    expected = x / x.max(1, keepdims=True)
    np.testing.assert_array_equal(backend.numpy(wide), expected)
    np.testing.assert_allclose(backend.numpy(narrow).astype(float), -expected, rtol=2**-8)


def test_attention_with_huge_scores_picks_one_key(backend):
    q, k, v = (np.random.default_rng(seed).standard_normal((520, 64)).astype(bfloat16) for seed in range(3))
    q, out = q * bfloat16(2**36), backend.array(blank(520, 64))
    attention(*MASKS["window"])(*map(backend.array, (q, k, v)), out, 0.3, 1000)
    scores = np.where(np.tri(520), q.astype(float) @ k.astype(float).T, -np.inf)
    np.testing.assert_array_equal(backend.numpy(out), v[scores.argmax(1)])


FOLDS = {
    "difference": (lambda a, x, step: a - x.sum(K), lambda x: 5 - x.sum(1)),
    "fma": (lambda a, x, step: ct.fma(x.sum(K), 2.0, a), lambda x: 5 + 2 * x.sum(1)),
    "chosen": (lambda a, x, step: ct.where(step.start(K) < 64, a, a + x.sum(K)), lambda x: 5 + x[:, 64:].sum(1)),
    "maximum": (lambda a, x, step: ct.maximum(x.max(K), a), lambda x: np.maximum(x.max(1), 5)),
}


def folding(fold, finish=lambda a: a, spec=ct.write):
    @ct.kernel(x=ct.read(M, K), out=spec(M))
    def kernel(x, out):
        for block in ct.blocks({M: 8}):
            a = ct.full(block.shape(M), 5.0)
            for step in block.walk({K: 32}):
                a = fold(a, x[step], step)
            if spec is ct.write:
                out[block] = finish(a)
            else:
                out[block] += finish(a)

    return kernel


@pytest.mark.parametrize("name", FOLDS)
def test_a_split_walk_merges_any_plain_fold(name):
    x, (fold, expected) = np.random.default_rng(0).integers(-9, 9, (20, 300)).astype(np.float32), FOLDS[name]
    report = folding(fold).with_schedule(ct.Schedule(split=3)).check(x, np.zeros(20, np.float32))
    np.testing.assert_array_equal(report.outputs["out"], expected(x))


@pytest.mark.parametrize(
    ("fold", "finish", "atomic"),
    [
        (lambda a, x, step: x.sum(K) - a, lambda a: a, None),
        (lambda a, x, step: a + (x * a).sum(K), lambda a: a, None),
        (FOLDS["fma"][0], lambda a: a.astype(ct.bool), True),
        (FOLDS["fma"][0], lambda a: a + 1, True),
        (FOLDS["fma"][0], lambda a: 4 / a, True),
    ],
)
def test_a_split_that_would_change_the_result_is_refused(fold, finish, atomic):
    kernel = folding(fold, finish, ct.accumulate).with_schedule(ct.Schedule(split=3, atomic=atomic))
    with pytest.raises(ct.TileError, match="atomic=True" if atomic else "not a plain sum"):
        lower(kernel.trace(np.zeros((20, 300), np.float32), np.zeros(20, np.float32)).ir)


@pytest.mark.parametrize(("stride", "dilation", "rows"), [(1, 1, 10), (2, 1, 17), (2, 2, 10)])
def test_a_gathered_stage_holds_its_window_once(backend, stride, dilation, rows):
    @ct.kernel(x=ct.read(stride * M + dilation * S - 1, N), w=ct.read(S, N), out=ct.write(M))
    def filtered(x, w, out):
        for block in ct.blocks({M: 8}):
            total = 0.0
            for step in block.walk({N: 16}):
                total += (x[step] * w[step]).sum((S, N))
            out[block] = total

    x, w = (np.random.default_rng(0).integers(-9, 9, (n, 40)).astype(np.float32) for n in (50, 3))
    padded, out = np.pad(x, [(1, 9), (0, 0)]), backend.array(np.zeros(27, np.float32))
    expected = [(padded[stride * m :: dilation][:3] * w).sum() for m in range(27)]
    filtered(backend.array(x), backend.array(w), out)
    np.testing.assert_array_equal(backend.numpy(out), expected)
    report = filtered.check(x, w, np.zeros(27, np.float32))
    assert {tuple(op.operands[0].buffer.sizes.values()) for op in find(report.lowered, "stage.lookup")} == {(rows, 16)}


@pytest.mark.parametrize("dtype", [ct.float16, ct.int8, ct.float32], ids=str)
@pytest.mark.parametrize("between", [lambda p: p, lambda p: p * 2, lambda p: ct.where(p > 0, p + 1, 0)])
def test_an_overlapped_operand_is_not_written_while_its_product_runs(dtype, between):
    precision = "tf32" if dtype is ct.float32 else None

    @ct.kernel(x=ct.read(M, K), w=ct.read(S, K), u=ct.read(N, S), out=ct.write(M, N))
    def layers(x, w, u, out):
        for block in ct.blocks({M: 128}):
            acc = 0
            for step in block.walk({S: 64}):
                hidden = between(ct.dot(x[step], w[step], over=K, precision=precision).astype(dtype))
                acc += ct.dot(hidden, u[step], over=S, precision=precision)
            out[block] = acc

    x, w, u = (np.random.default_rng(0).integers(-1, 2, shape) for shape in [(128, 32), (320, 32), (64, 320)])
    report = layers.check(*(array.astype(dtype.numpy) for array in (x, w, u)), np.zeros((128, 64), np.float32))
    assert set(report.errors.values()) == {0}


def test_a_product_stored_at_a_negative_place_is_clipped(backend):
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.write(Q, N))
    def shifted(a, b, c):
        for block in ct.blocks({N: 64}):
            c[block.at({Q: block.index(M) - 5})] = ct.dot(a[block], b[block], over=K)

    a, b = (np.random.default_rng(0).integers(-3, 3, (64, 64)).astype(bfloat16) for _ in "ab")
    c = backend.array(np.zeros((59, 64), np.float32))
    shifted(backend.array(a), backend.array(b), c)
    np.testing.assert_array_equal(backend.numpy(c), (a.astype(float) @ b.astype(float))[5:])


def test_tma_stores_nothing_of_a_product_whose_layer_is_outside(backend):
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), layers=ct.read(S), c=ct.write(Q, M, N))
    def layered(a, b, layers, c):
        for block in ct.blocks({S: 1, N: 64}):
            c[block.at({Q: layers[block]})] = ct.dot(a[block], b[block], over=K).astype(c.dtype)

    a, b = (np.random.default_rng(0).integers(-1, 2, (64, 64)).astype(bfloat16) for _ in "ab")
    arrays = [a, b, np.int32([-1, 1, 3, -(2**31)]), np.zeros((3, 64, 64), bfloat16)]
    lowered = lower(layered.bind(*arrays)[0])
    assert find(lowered, "hopper.tma_store") and not find(lowered, "hopper.store")
    assert_exact(layered, *arrays)
    layered(*(arrays := [*map(backend.array, arrays)]))
    np.testing.assert_array_equal(backend.numpy(arrays[3]), [0 * a, a.astype(float) @ b.astype(float), 0 * a])


@pytest.mark.parametrize("grain", [128, 64, 32])
def test_bounds_at_whole_steps_cut_no_step_short(backend, grain):
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), starts=ct.read(S), stops=ct.read(S), c=ct.write(S, M, N))
    def stretches(a, b, starts, stops, c):
        for block in ct.blocks({S: 1}):
            acc = ct.zeros(block.shape(M, N), ct.float32)
            for step in block.walk({K: 64}, start=starts[block] * grain, stop=stops[block] * grain):
                acc += ct.dot(a[step], b[step], over=K)
            c[block] = acc

    a, b = (np.random.default_rng(0).integers(-3, 3, shape).astype(bfloat16) for shape in [(64, 200), (200, 64)])
    starts, stops = np.int32([[0, -1, 1, 2, 1, 9], [1, 2, 9, 1, 4, 11]])
    arrays = [a, b, starts, stops, np.zeros((6, 64, 64), np.float32)]
    sources = find(lower(stretches.bind(*arrays)[0], "buffers"), "stage.source")
    assert {"limits" in source.attributes for source in sources} == {grain < 64}
    assert_exact(stretches, *arrays)
    stretches(*(arrays := [*map(backend.array, arrays)]))
    within = (starts[:, None] * grain <= np.arange(200)) & (np.arange(200) < stops[:, None] * grain)
    np.testing.assert_array_equal(backend.numpy(arrays[4]), (a.astype(float) * within[:, None]) @ b.astype(float))


def assert_exact(kernel, *arrays):
    assert set(kernel.check(*arrays).errors.values()) == {0}


@pytest.mark.parametrize("whole", [False, True])
def test_an_overlapped_operand_may_have_other_uses(whole):
    @ct.kernel(x=ct.read(M, K), w=ct.read(S, K), u=ct.read(N, S), out=ct.write(M, N))
    def layers(x, w, u, out):
        for block in ct.blocks({M: 128}):
            acc, kept = 0, 0
            for step in block.walk({S: 64}):
                hidden = ct.dot(x[step], w[step], over=K).astype(ct.float16)
                acc, kept = acc + ct.dot(hidden, u[step], over=S), hidden if whole else kept + hidden.sum(S)
            out[block] = acc + (kept.sum(S) if whole else kept)

    arrays = [small_integers(*shape, dtype=np.float16) for shape in [(128, 32), (330, 32), (64, 330)]]
    assert_exact(layers, *arrays, np.zeros((128, 64), np.float32))


def test_the_last_of_nested_walks_over_one_place_wins(backend):
    @ct.kernel(x=ct.read(N), out=ct.write(N))
    def suffixes(x, out):
        for block in ct.blocks({}):
            for step in block.walk({N: 100}):
                for rest in block.walk({N: 1024}, start=step.start(N)):
                    out[rest] = x[rest] + step.start(N)

    out = backend.array(np.zeros(2000, np.float32))
    suffixes(backend.array(np.ones(2000, np.float32)), out)
    np.testing.assert_array_equal(backend.numpy(out), np.arange(2000) // 100 * 100 + 1)


def test_pingpong_skips_every_slot_of_nested_walks():
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.write(M, N))
    def nested(a, b, c):
        for block in ct.blocks({M: 64, N: 32}):
            acc = 0
            for outer in block.walk({K: 64}):
                for step in outer.walk({K: 32}):
                    acc += ct.dot(a[step], b[step], over=K)
            c[block] = acc

    a, b = small_integers(130, 320, dtype=np.float16), small_integers(320, 64, dtype=np.float16)
    assert_exact(nested.with_schedule(ct.Schedule(pingpong=True, blocks=1)), a, b, np.zeros((130, 64), np.float32))


@pytest.mark.parametrize(("running", "message"), [(True, "depends on the steps before"), (False, "the same place")])
def test_a_split_walk_refuses_stores_that_need_its_order(running, message):
    @ct.kernel(x=ct.read(N), y=ct.write(M, N), out=ct.write(M))
    def sums(x, y, out):
        for block in ct.blocks({M: 1}):
            total = 0.0
            for step in block.walk({N: 32}, split=3):
                y[step if running else block.at({N: 0})] = x[step] + total if running else x[step].max(N)
                total += x[step].sum(N)
            out[block] = total

    with pytest.raises(ct.TileError, match=message):
        lower(sums.trace(blank(100), blank(1, 100), blank(1)).ir)


@pytest.mark.parametrize("staging", [None, "lanes"])
@pytest.mark.parametrize("depth", [None, 2])
def test_indices_in_lanes_feed_other_loads(staging, depth):
    specs = {"x": ct.read(M, N, staging=staging), "ids": ct.read(N, staging="lanes", checks="unchecked")}

    @ct.kernel(**specs, y=ct.read(M, N), out=ct.write(M))
    def gathered(x, ids, y, out):
        for block in ct.blocks({M: 8}):
            total = 0.0
            for step in block.walk({N: 32}, depth=depth):
                total += (x[step.at({N: ids[step]})] * y[step]).sum(N)
            out[block] = total

    x, ids = small_integers(8, 96), np.arange(96, dtype=np.int32)[::-1].copy()
    assert_exact(gathered, x, ids, x.copy(), np.zeros(8, np.float32))


def test_an_unchecked_load_does_not_leave_a_walk_of_no_steps():
    @ct.kernel(x=ct.read(K, checks="unchecked"), ids=ct.read(M), out=ct.write(M), y=ct.read(N))
    def optional(x, ids, out, y):
        for block in ct.blocks({M: 1}):
            total = 0.0
            for step in block.walk({N: 32}, stop=ids[block] * 32):
                total += (x[block.at({K: ids[block]})] * y[step]).sum(N)
            out[block] = total

    assert_exact(optional, small_integers(4), np.int32([2, -1]), np.zeros(2, np.float32), small_integers(64))
