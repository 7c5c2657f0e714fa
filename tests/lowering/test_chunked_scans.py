"""Short vectors that are scanned and then meet products, as in chunked linear attention."""

import numpy as np
import pytest

import cutile as ct
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from examples.linear_attention import linear_attention
from tests.support.pipelines import normal

T, U, N = ct.axes("T U N")


@ct.kernel(x=ct.read(T, N), g=ct.read(T), out=ct.write(T, U))
def differences(x, g, out):
    for block in ct.blocks({}):
        run, t, rows = g[block].cumsum(T), block.index(T), x[block]
        scores = ct.dot(rows, rows.rename({T: U}), over=N)
        out[block] = ct.where(t.rename({T: U}) <= t, scores + (run - run.rename({T: U})), g[block].sum(T))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("size", [24, 64, 80, 128])
def test_a_scan_meets_the_rows_and_the_columns_of_a_product(backend, size, dtype):
    numbers = np.random.default_rng(size)
    x, g = numbers.integers(-2, 3, (size, 32)).astype(np.float16), numbers.integers(-9, 9, size).astype(dtype)
    out = backend.array(np.zeros((size, size), np.float32))
    differences(backend.array(x), backend.array(g), out)
    wanted = np.where(np.tri(size), x.astype(np.float32) @ x.T + np.subtract.outer(g.cumsum(), g.cumsum()), g.sum())
    np.testing.assert_array_equal(backend.numpy(out), wanted)


def chunked(delta_rule):
    q, gates = normal(1, 150, 2, 128) / ct.bfloat16.numpy.type(16), np.full((1, 150, 2), 0.1, np.float32)
    gates = [np.ascontiguousarray(np.pad(x, [(0, 0), (0, 2), (0, 0)]).mT)[..., :150].mT for x in (-gates, gates)]
    return (q, q, q, *gates, q * 0), {"delta_rule": delta_rule}


def test_only_the_right_operand_that_a_step_computes_changes_threads():
    arguments, constants = chunked(False)
    kernel = lower(linear_attention.bind(*arguments, **constants)[0], "layout")
    assert {tuple(buffer.result.buffer.sizes) for buffer in find(kernel, "stage.scratch")} == {("T", "U")}


def test_each_chunk_is_stored_by_tma():
    arguments, constants = chunked(False)
    kernel = lower(linear_attention.bind(*arguments, **constants)[0])
    steady = next(loop for loop in find(kernel, "stage.for") if any(op.name == "hopper.wgmma" for op in loop.body.ops))
    assert find(steady, "hopper.tma_store") and not find(steady, "hopper.store")


@pytest.mark.parametrize("delta_rule", [False, True])
def test_merged_syncs_leave_no_race(delta_rule):
    arguments, constants = chunked(delta_rule)
    assert linear_attention.check(*arguments, **constants).errors["out"] < 0.02


@pytest.mark.gpu
def test_a_step_of_seventeen_products_neither_spills_nor_is_serialised():
    arguments, constants = chunked(True)
    used = linear_attention.trace(*arguments, **constants).compile().resources
    assert not used.spills and not used.serialised_wgmma
