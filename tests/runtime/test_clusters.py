"""A default cluster never costs a call a wave."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cutile as ct
from cutile.lowering.pipeline import lower
from cutile.runtime import driver
from tests.support.pipelines import matmul_with
from tests.support.yardstick import small_integers


def arrays(rows, columns):
    """For so many tiles of 128 by 256."""
    m, n = 128 * rows, 256 * columns
    return [np.empty(shape, ct.bfloat16.numpy) for shape in [(m, 512), (512, n), (m, n)]]


def cluster_of(ir):
    return dict(lower(ir, "stage")["resolved"].cluster)


@pytest.mark.parametrize(
    ("rows", "columns", "cluster"),
    [(33, 4, {"N": 2}), (33, 8, {"N": 2}), (43, 3, {"M": 2}), (9, 29, {}), (32, 4, {"M": 2}), (31, 4, {"M": 2})],
)
def test_a_launch_takes_no_more_waves_than_its_tiles_need(pretend, rows, columns, cluster):
    pretend.runs = False
    matmul_with()(*map(pretend.array, arrays(rows, columns)))
    assert cluster_of(*pretend.loaded) == cluster == cluster_of(matmul_with().bind(*arrays(rows, columns)).ir)


def test_calls_of_one_trace_each_get_their_binary(pretend):
    pretend.runs, module = False, matmul_with().trace(*arrays(33, 4))
    for rows in (33, 32, 33, 99):
        module(*map(pretend.array, arrays(rows, 4)))
    assert list(map(cluster_of, pretend.loaded)) == [{"N": 2}, {"M": 2}]


def test_a_cluster_that_is_asked_for_stays():
    assert cluster_of(matmul_with(cluster={"M": 2}).bind(*arrays(33, 4)).ir) == {"M": 2}


@pytest.mark.gpu
def test_the_other_binary_is_right():
    rows = driver.gpu(0).multiprocessors // 2 * 3 | 1
    a, b = small_integers(128 * rows, 64, dtype=np.float16), small_integers(64, 512, dtype=np.float16)
    c = ct.to_device(np.zeros((len(a), 512), np.float32))
    matmul_with()(ct.to_device(a), ct.to_device(b), c)
    assert_array_equal(c.numpy(), a.astype(np.float32) @ b.astype(np.float32))
