"""Loops of several products, and accumulating stores, against NumPy."""

import itertools

import numpy as np
import pytest

import cutile as ct
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from cutile.lowering.to_layout.algebra import column_parts
from tests.support import pipelines
from tests.support.pipelines import normal
from tests.support.running import results

M, N, K, E, S = ct.axes("M N K E S")


def exact(*arrays):
    return [array.astype(np.float64) for array in arrays]


def assert_near(got, wanted, tolerance=1e-2):
    assert np.linalg.norm(got.astype(np.float64) - wanted) <= tolerance * np.linalg.norm(wanted)


def run(backend, case):
    arguments = [backend.array(x.copy()) if isinstance(x, np.ndarray) else x for x in case.arguments]
    case.kernel(*arguments, **case.keywords)
    return [backend.numpy(x) if hasattr(x, "dtype") else x for x in arguments]


BACKWARD = {
    "columns dealt out": {"dim": 128, "bq": 64},
    "causal": {"dim": 128, "bq": 64, "causal": True},
    "rows dealt out": {"dim": 64, "bq": 128},
    "steps of 80": {"dim": 128, "bq": 80},
    "no producer": {"dim": 64, "bq": 64, "causal": True, "producer": False},
    "in order": {"dim": 128, "bq": 64, "overlap": False},
}


@pytest.mark.parametrize("name", BACKWARD)
def test_attention_backward(backend, name):
    case = pipelines.backward_case(**BACKWARD[name])
    q, k, v, d_out, lse, delta, d_q = exact(*case.arguments[:7])
    weights = np.exp(q @ k.T * 0.1 - lse[..., None]) * (np.tri(q.shape[1], len(k)) if case.keywords["causal"] else 1)
    d_scores = weights * (d_out @ v.T - delta[..., None]) * 0.1
    wanted = d_q + d_scores @ k, (d_scores.mT @ q).sum(0), (weights.mT @ d_out).sum(0)
    for got, expected in zip(run(backend, case)[6:9], wanted, strict=True):
        assert_near(got, expected)


@pytest.mark.parametrize("name", BACKWARD)
def test_attention_backward_has_no_race(name):
    case = pipelines.backward_case(**BACKWARD[name])
    assert max(case.kernel.check(*case.arguments, **case.keywords).errors.values()) < 0.02


def test_attention_backward_loads_each_tile_once_and_overlaps_its_products():
    kernel = lower(pipelines.backward_case(**BACKWARD["causal"]).bound()[0], "layout")
    loaded = sorted(source.operands[0].name for source in find(kernel, "stage.source"))
    assert loaded == ["d_out", "delta", "k", "lse", "q", "v"]
    assert all(mma.result.tile.layout.threads[-1].axis for mma in find(kernel, "stage.mma"))
    kernel = lower(kernel)
    assert [wait["pending"] for wait in find(kernel, "hopper.wgmma_wait")] == [1, 1, 2, 1, 0] * 2  # with masks, and not
    assert [map["to"] for map in find(kernel, "hopper.tensor_map") if map.operands[0].name == "d_q"] == ["add"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["backward", "latent"])
def test_several_products_neither_spill_nor_are_serialised(name):
    case = pipelines.case(name)
    used = case.kernel.trace(*case.arguments, **case.keywords).compile().resources
    assert not used.spills and not used.serialised_wgmma


@pytest.mark.parametrize(("dim", "warpgroups"), [(512, None), (384, 1), (256, 2)])
def test_a_cache_that_is_both_keys_and_values(backend, dim, warpgroups):
    case = pipelines.latent_case(dim, warpgroups=warpgroups)
    q, cache = exact(case.arguments[0], case.arguments[1][: case.arguments[-1]])
    weights = np.exp(q @ cache.T * 0.05)
    assert_near(run(backend, case)[2], weights / weights.sum(1, keepdims=True) @ cache)


def test_a_wide_sum_is_dealt_out_by_columns_from_one_copy():
    kernel = lower(pipelines.case("latent").bound()[0], "layout")
    parts = {(mma["over"], column_parts(mma.result.tile.layout)) for mma in find(kernel, "stage.mma")}
    assert parts == {("D", 1), ("S", 2)}
    assert {source["buffer"].sizes["D"] for source in find(kernel, "stage.source")} == {512}
    assert len(find(kernel, "stage.ring")) == 2


@ct.kernel(x=ct.read(M, K), out=ct.write(M, K))
def within_chunks(x, out):
    for block in ct.blocks({}):
        for step in block.walk({M: 64}):
            tile, other = x[step], x[step].rename({M: N})
            out[step] = ct.dot(ct.dot(tile, other, over=K).astype(x.dtype), other, over=N) + tile


@pytest.mark.parametrize("producer", [True, False])
def test_a_renamed_tile_is_loaded_once(backend, producer):
    x, kernel = normal(200, 64), within_chunks.with_schedule(ct.Schedule(producer=producer))
    wanted = np.concatenate([tile @ tile.T @ tile + tile for tile in exact(*np.split(x, [64, 128, 192]))])
    assert_near(run(backend, pipelines.Case(kernel, (x, x * 0), {}))[1], wanted)
    assert len(find(lower(kernel.bind(x, x * 0)[0], "buffers"), "stage.source")) == 1
    assert kernel.check(x, x * 0).errors["out"] < 0.02


@ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.accumulate(M, N))
def adding_steps(a, b, c, *, bm=128):
    for block in ct.blocks({M: bm, N: 128}):
        for step in block.walk({K: 32}):
            c[step] += ct.dot(a[step], b[step], over=K).astype(c.dtype)


@ct.kernel(x=ct.read(K, M, N), c=ct.accumulate(M, N))
def adding_tiles(x, c):
    for block in ct.blocks({K: 1, M: 16, N: 128}):
        c[block] += x[block]


ACCUMULATING = [ct.float32, ct.float16, ct.bfloat16, ct.float64, ct.int32, ct.uint32, ct.int64]
VIEWS = {
    "aligned": lambda x: x[:150, :200],
    "ragged": lambda x: x[:150, :197],
    "shifted": lambda x: x[1:151, 1:201],
    "stepped": lambda x: x[:150, :400:2],
    "transposed": lambda x: x[:200, :152].T,
}
TARGETS = [*((dtype, "aligned") for dtype in ACCUMULATING), *((ct.float32, view) for view in list(VIEWS)[1:])]
TARGETS += [(ct.bfloat16, "ragged"), (ct.float16, "transposed")]


def bits(*shape):
    return np.random.default_rng(shape).integers(0, 2, shape)


def assert_adds(backend, dtype, view, kernel, inputs, total):
    """The sums are small whole numbers, so exact in any order. What lies around the view must not change."""
    wanted = bits(208, 400).astype(dtype.numpy)
    target = backend.array(wanted.copy())
    kernel(*map(backend.array, inputs), VIEWS[view](target))
    VIEWS[view](wanted)[...] += total.astype(dtype.numpy)
    np.testing.assert_array_equal(backend.numpy(target), wanted)


@pytest.mark.parametrize(("dtype", "view"), TARGETS, ids=str)
def test_products_are_added_into_any_target(backend, dtype, view):
    m, n = VIEWS[view](bits(208, 400)).shape
    a, b = bits(m, 72), bits(72, n)
    assert_adds(backend, dtype, view, adding_steps, [x.astype(ct.bfloat16.numpy) for x in (a, b)], a @ b)


@pytest.mark.parametrize(("dtype", "view"), TARGETS, ids=str)
def test_tiles_are_added_into_any_target(backend, dtype, view):
    x = bits(3, *VIEWS[view](bits(208, 400)).shape)
    assert_adds(backend, dtype, view, adding_tiles, [x.astype(dtype.numpy)], x.sum(0))


@pytest.mark.parametrize("view", ["aligned", "transposed"])
@pytest.mark.parametrize("dtype", [ct.float32, ct.bfloat16], ids=str)
def test_a_product_that_is_dealt_out_by_columns_is_added(backend, dtype, view):
    m, n = VIEWS[view](bits(208, 400)).shape
    a, b, dealt = bits(m, 72), bits(72, n), adding_steps.with_schedule(ct.Schedule(warpgroups=2))
    inputs = [x.astype(ct.bfloat16.numpy) for x in (a, b)]
    assert_adds(backend, dtype, view, lambda *arguments: dealt(*arguments, bm=64), inputs, a @ b)


def test_threads_add_a_vector_at_a_time():
    x = normal(3, 32, 256, dtype=ct.float32)
    assert {store["vector"] for store in find(lower(adding_tiles.bind(x, x[0].copy())[0]), "hopper.store")} == {4}


def test_rings_give_way_to_the_scratch_that_a_step_needs():
    case = pipelines.backward_case(dim=208, bq=64)
    assert max(case.kernel.check(*case.arguments, **case.keywords).errors.values()) < 0.02


def test_a_loop_does_not_overwrite_the_operand_of_a_running_product(backend):
    @ct.kernel(a=ct.read(M, K), b=ct.read(N, K), before=ct.write(M, N), after=ct.write(M, N))
    def twice(a, b, before, after):
        for block in ct.blocks({M: 64, N: 64}):
            x = a[block] * 2
            first = ct.dot(x, b[block], over=K)
            for _ in block.walk({N: 32}):
                x = x * x
            before[block], after[block] = first, ct.dot(x, b[block], over=K)

    ones, outputs = np.ones((64, 64), np.float16), np.zeros((2, 64, 64), np.float32)
    ops = find(lower(twice.bind(ones, ones, *outputs)[0]), "hopper.wgmma", "hopper.wgmma_wait", "stage.for")
    after_first = ops[[op.name for op in ops].index("hopper.wgmma") + 1]
    assert after_first.name == "hopper.wgmma_wait"
    twice(*(arrays := [*map(backend.array, (ones, ones, *outputs))]))
    assert (backend.numpy(arrays[2]) == 128).all() and (backend.numpy(arrays[3]) == 1024).all()


@pytest.mark.parametrize("branch", [False, True])
def test_the_next_value_of_a_carried_operand_waits_for_its_product(backend, branch):
    @ct.kernel(a=ct.read(M, K), b=ct.read(N, K), c=ct.write(M, N))
    def growing(a, b, c):
        for block in ct.blocks({M: 64}):
            x = a[block] * 2
            for step in block.walk({N: 64}):

                def advance(step=step):
                    nonlocal x
                    factors, product = ct.dot(a[step], b[step], over=K), ct.dot(x, b[step], over=K)
                    x = (x * factors.max(N) / 32).astype(ct.float16)
                    c[step] = product

                ct.when(step.start(N) != 1)(advance) if branch else advance()

    a, b, c = np.ones((64, 64), np.float16), np.ones((192, 64), np.float16), np.zeros((64, 192), np.float32)
    ops = find(lower(growing.bind(a, b, c)[0]), "hopper.wgmma", "hopper.wgmma_wait", "hopper.pack")
    before = [old for old, new in itertools.pairwise(ops) if new.name == "hopper.pack"]
    assert before and all(op.get("pending") == 0 for op in before)
    growing(*(arrays := [*map(backend.array, (a, b, c))]))
    assert (backend.numpy(arrays[2]) == np.repeat([128, 256, 512], 64)).all()


@pytest.mark.parametrize("first", [0, 64, 32])
def test_values_that_are_some_of_the_columns_of_the_keys(backend, first):
    @ct.kernel(q=ct.read(M, K), cache=ct.read(N, K), out=ct.write(M, E))
    def latent(q, cache, out):
        for block in ct.blocks({M: 64}):
            acc = ct.zeros(block.shape(M, E))
            for step in block.walk({N: 64}):
                weights = ct.dot(q[step], cache[step], over=K).astype(cache.dtype)
                acc += ct.dot(weights, cache[step].slice(K, first, first + 128).rename({K: E}), over=N)
            out[block] = acc

    q, cache, out = normal(70, 192), normal(150, 192), np.zeros((70, 128), np.float32)
    sources = find(lower(latent.bind(q, cache, out)[0], "buffers"), "stage.source")
    assert first % 64 or [source.operands[0].name for source in sources] == ["q", "cache"]
    (out,) = results(backend, latent, [q, cache], [out])
    q, cache = exact(q, cache)
    assert_near(out, q @ cache.T @ cache[:, first : first + 128])


def test_a_wide_sum_is_scattered_by_indices_that_one_warpgroup_has(backend):
    @ct.kernel(q=ct.read(M, K), cache=ct.read(N, K), out=ct.write(M, E, K))
    def latent(q, cache, out):
        for block in ct.blocks({M: 64}):
            total, acc = ct.zeros(block.shape(M)), ct.zeros(block.shape(M, K))
            for step in block.walk({N: 64}):
                scores = ct.dot(q[step], cache[step], over=K)
                total += scores.sum(N)
                acc += ct.dot(scores.astype(cache.dtype), cache[step], over=N)
            out[block.at({E: (total > 0).astype(ct.int32)})] = acc

    q, cache = (np.float16(np.sign(normal(rows, 512))) for rows in (64, 100))
    (out,) = results(backend, latent, [q, cache], [np.zeros((64, 2, 512), np.float32)])
    scores = np.float32(q) @ cache.T
    np.testing.assert_array_equal(out[np.arange(64), np.int32(scores.sum(1) > 0)], scores @ cache)


def test_a_deep_operand_that_is_computed_once_is_kept_in_shared_memory(backend):
    @ct.kernel(q=ct.read(M, K), k=ct.read(N, K), out=ct.write(M, N))
    def scores(q, k, out):
        for block in ct.blocks({M: 64}):
            for step in block.walk({N: 64}):
                out[step] = ct.dot((q[block] * 2).astype(k.dtype), k[step], over=K)

    q, k, out = normal(70, 320), normal(150, 320), np.zeros((70, 150), np.float32)
    (mma,) = find(lower(scores.bind(q, k, out)[0], "buffers"), "stage.mma")
    assert all(x.buffer.sizes["K"] >= 320 for x in mma.operands)
    assert_near(results(backend, scores, [q, k], [out])[0], 2 * np.float64(q) @ np.float64(k).T)


@ct.kernel(x=ct.read(S, M, K), w=ct.read(S, E, K), wide=ct.write(M, E), narrow=ct.write(M, N))
def late_operands(x, w, wide, narrow):
    for block in ct.blocks({}):
        first, second = ct.zeros(block.shape(M, E)), ct.zeros(block.shape(M, N))
        for step in block.walk({S: 1}):
            rows = x[step]
            pairs = ct.dot(rows, rows.rename({M: N}), over=K).astype(x.dtype)
            first += ct.dot(rows, w[step], over=K)
            second += ct.dot(pairs.rename({M: K}), rows, over=K)
            first += ct.dot(pairs.rename({M: K, N: M}), w[step], over=K)
        wide[block], narrow[block] = first, second


def test_operands_wait_in_one_buffer_if_registers_are_short(backend):
    x, w, kernel = bits(3, 64, 64), bits(3, 256, 64), late_operands.with_schedule(ct.Schedule(warpgroups=1, depth=1))
    inputs, outputs = [np.float16(x), np.float16(w)], [np.zeros((64, n), np.float32) for n in (256, 64)]
    steps = [loop.body.ops for loop in find(lower(kernel.bind(*inputs, *outputs)[0]), "stage.for")]
    assert max(sum(op.name == "hopper.stmatrix" for op in ops) for ops in steps) == 1
    assert set(kernel.check(*inputs, *outputs).errors.values()) == {0}
    (wide, narrow), pairs = results(backend, kernel, inputs, outputs), x @ x.mT
    np.testing.assert_array_equal(wide, ((x + pairs) @ w.mT).sum(0))
    np.testing.assert_array_equal(narrow, (x @ pairs).sum(0))
