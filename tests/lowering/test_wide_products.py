"""Three or four warpgroups start with too few registers for the widest wgmma, so take several."""

import numpy as np
import pytest

import cutile as ct

M, N, K = ct.axes("M N K")
RARE = pytest.mark.exhaustive


@ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.write(M, N))
def product(a, b, c, *, rows, columns, computed):
    for block in ct.blocks({M: rows, N: columns}):
        acc = ct.zeros(block.shape(M, N), c.dtype)
        for step in block.walk({K: 64}):
            acc += ct.dot(abs(a[step]) if computed else a[step], b[step], over=K)
        c[block] = acc


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("warpgroups", "rows", "columns", "order", "dtype", "computed"),
    [
        (None, 192, 256, "C", np.float16, False),
        pytest.param(3, 384, 208, "F", np.float16, False, marks=RARE),
        pytest.param(3, 192, 208, "C", np.float16, False, marks=RARE),
        pytest.param(3, 192, 200, "F", np.float16, True, marks=RARE),
        pytest.param(3, 192, 192, "F", np.float16, True, marks=RARE),
        pytest.param(4, 256, 128, "C", np.float16, True, marks=RARE),
        pytest.param(4, 256, 160, "F", np.int8, False, marks=RARE),
        pytest.param(1, 64, 384, "C", np.float16, False, marks=RARE),
    ],
)
def test_a_product_is_right(warpgroups, rows, columns, order, dtype, computed):
    a, b = (np.random.default_rng(0).integers(-3, 4, shape).astype(dtype) for shape in [(400, 80), (80, 400)])
    c = ct.to_device(np.empty((400, 400), np.int32 if dtype is np.int8 else np.float32))
    scheduled = product.with_schedule(ct.Schedule(warpgroups=warpgroups))
    scheduled(ct.to_device(a), ct.to_device(b.copy(order)), c, rows=rows, columns=columns, computed=computed)
    np.testing.assert_array_equal(c.numpy(), (abs(a) if computed else a).astype(float) @ b.astype(float))
