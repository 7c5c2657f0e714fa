"""If a kernel fits in shared memory, so does its gradient."""

import numpy as np
import pytest

import cutile as ct
from cutile.gradients import derivation
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from tests.gradients.differences import assert_matches_differences, derived, normal
from tests.gradients.test_random_gradients import check
from tests.test_random_kernels import seeds

M, N, K, E = ct.axes("M N K E")


@ct.kernel(x=ct.read(M, K), w=ct.read(N, K), u=ct.read(N, E), y=ct.write(M, E))
def two_layers(x, w, u, y, *, rows, columns, strided=False):
    for block in ct.blocks({M: rows}):
        acc = ct.zeros(block.shape(M, E))
        for step in block.walk({N: columns}, stop=3 * block.end(M) if strided else None):
            acc += ct.dot(ct.tanh(ct.dot(x[step], w[step], over=K)).astype(x.dtype), u[step], over=N)
        y[block] = acc


def arguments(width, dtype=np.float16):
    return [normal(rows, width, seed=seed, dtype=dtype) / 4 for seed, rows in enumerate((150, 100, 100, 150))]


def test_tiles_that_are_free_are_halved():
    main, *_ = two_layers.gradient(*arguments(512), rows=64, columns=32)
    assert find(main.ir, "tile.walk")[0]["tiles"] == {"M": 32} and "rings" not in main.ir.attributes
    assert lower(main.ir)


def test_rows_that_are_independent_are_halved():
    @ct.kernel(x=ct.read(M, N), w=ct.read(N), y=ct.write(M, N))
    def normed(x, w, y):
        for block in ct.blocks({M: 16}):
            y[block] = x[block] / (x[block] ** 2).sum(N) * w[block] * block.index(M)

    (main,) = normed.gradient(x := normal(40, 4096, dtype=np.float32), x[0], x.copy())
    assert find(main.ir, "tile.level")[0]["tiles"] == {"M": 8} and lower(main.ir)


@pytest.mark.parametrize("seed", seeds(4, 200))
def test_halving_changes_no_random_kernel_s_gradient(seed, monkeypatch):
    monkeypatch.setattr(derivation, "_fitting", lambda derive: derive(1 + seed % 2))
    check(seed, np.asarray)


def test_rows_whose_overhang_counts_are_not_halved(monkeypatch):
    @ct.kernel(x=ct.read(M, N), w=ct.read(N), total=ct.accumulate(N))
    def padded(x, w, total):
        for block in ct.blocks({M: 16}):
            total[block] += (x[block].pad(1) * w[block]).sum(M)

    monkeypatch.setattr(derivation, "_fitting", lambda derive: derive(1))
    assert_matches_differences(padded, normal(20, 5), normal(5), np.zeros(5))


@pytest.mark.parametrize(
    ("width", "rows", "columns", "dtype"),
    [(256, 128, 80, np.float16), (512, 64, 32, np.float16), (256, 64, 64, np.float32)],
)
def test_the_kernel_s_own_tiles_do_without_rings(width, rows, columns, dtype):
    main, *_ = two_layers.gradient(*arguments(width, dtype), rows=rows, columns=columns, strided=True)
    assert main.ir["rings"] is False and not find(lower(main.ir, "buffers"), "stage.ring") and lower(main.ir)


def test_what_needs_a_ring_is_refused_without_them():
    by_tma = ct.kernel(**two_layers.specs | {"w": ct.read(N, K, delivery="tma")})(two_layers.function)
    for kernel, fields, words in [(by_tma, {}, "rings=False.*by tma"), (two_layers, {"depth": 2}, "depth=2.*a ring")]:
        module = kernel.with_schedule(ct.Schedule(rings=False, **fields)).trace(*arguments(64), rows=64, columns=64)
        with pytest.raises(ct.TileError, match=words):
            lower(module.ir)


@pytest.mark.gpu
def test_with_no_rings_compiled():
    constants = {"rows": 128, "columns": 80, "strided": True}
    exact, found = (derived(two_layers, arguments(256), x, **constants)[2] for x in (np.asarray, ct.to_device))
    for name, x in exact.items():
        assert np.linalg.norm(found[name].astype(float) - x) < 2e-3 * np.linalg.norm(x.astype(float))
