"""Element types and the conversions between them."""

import copy
import math
import pickle

import numpy as np
import pytest

from cutile.grammar.dtypes import BF16, BOOL, DTYPES, E4M3, E5M2, F16, F32, F64, I8, I32, I64, U8, U32, convert

pytestmark = pytest.mark.filterwarnings("error")
INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_each_type_is_one_object_that_agrees_with_numpy(dtype):
    assert (dtype.numpy.name, dtype.numpy.itemsize) == (dtype.long_name, dtype.size)
    assert copy.deepcopy(dtype) is dtype
    assert pickle.loads(pickle.dumps(dtype)) is dtype


@pytest.mark.parametrize("source", DTYPES.values(), ids=str)
def test_every_pair_converts_tiles_and_scalars(source):
    values = np.array([0, 1], np.float32).astype(source.numpy)
    for target in DTYPES.values():
        tile, scalar = convert(values, source, target), convert(values[1, ...], source, target)
        assert tile.dtype == scalar.dtype == target.numpy
        assert (tile.astype(np.float64).tolist(), scalar.shape, float(scalar)) == ([0, 1], (), 1)


@pytest.mark.parametrize(
    ("source", "target", "values", "expected"),
    [
        (F32, BF16, [1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, NAN], [1, 1 + 2**-6, INF, NAN]),
        (F32, F16, [65519, 65520, 2**-25], [65504, INF, 0]),
        (F64, F16, [1 + 2**-11 + 2**-40], [1]),
        (F32, E4M3, [1000, -INF, 17, 19, NAN], [448, -448, 16, 20, NAN]),
        (F32, E5M2, [1e6, INF, NAN], [57344, 57344, NAN]),
        (I32, E4M3, [100_000], [448]),
        (F32, I8, [-1.9, 1.9, 300, -INF, NAN], [-1, 1, 127, -128, 0]),
        (BF16, U8, [-3, 256], [0, 255]),
        (F32, I32, [2**31, -3e9, INF], [2**31 - 1, -(2**31), 2**31 - 1]),
        (F64, I64, [2**63, -INF, 2**62], [2**63 - 1, -(2**63), 2**62]),
        (F32, U32, [-0.5, 5e9], [0, 2**32 - 1]),
        (I32, I8, [128, -129], [-128, 127]),
        (I8, U32, [-1], [2**32 - 1]),
        (F32, BOOL, [0, -0.0, 0.25, NAN], [False, False, True, True]),
    ],
)
def test_rounding_saturation_and_wrapping(source, target, values, expected):
    converted = convert(np.array(values, source.numpy), source, target)
    np.testing.assert_array_equal(converted.astype(np.float64) if target.is_float else converted, expected)
