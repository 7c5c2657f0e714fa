"""The IR after every pass means what the first level does."""

import numpy as np
import pytest

from cutile.grammar.types import TensorType
from cutile.simulator import simulate
from tests.support import pipelines


def outputs(kernel, arguments, extents):
    copies = [np.array(x) if isinstance(x, np.ndarray) else x for x in arguments]
    simulate(kernel, copies, extents)
    written = [isinstance(x.type, TensorType) and x.type.access != "read" for x in kernel.body.arguments]
    return [x for x, is_written in zip(copies, written, strict=True) if is_written]


@pytest.mark.parametrize("name", pipelines.NAMES)
def test_every_pass_keeps_the_result(name):
    kernel, arguments, extents = pipelines.case(name).bound()
    expected, forms = outputs(kernel, arguments, extents), pipelines.after_each_pass(kernel)
    for step, lowered in forms:
        for found, wanted in zip(outputs(lowered, arguments, extents), expected, strict=True):
            tolerance = 2e-2 if wanted.itemsize == 2 else 1e-5
            scale = float(np.abs(wanted.astype(np.float64)).mean())
            np.testing.assert_allclose(
                found.astype(np.float64), wanted.astype(np.float64), tolerance, tolerance * scale, err_msg=step
            )
    assert {"lower_regions", "distribute_tiles", "lower_barriers"} <= dict(forms).keys()
