"""Calls an op on a backend."""

import numpy as np
import pytest

# For a test whose kernels take long to compile, or differ little from others: a usual run only simulates them.
seldom_compiled = pytest.mark.parametrize(
    "backend", ["simulator", pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.exhaustive])], indirect=True
)


def run(backend, op, *arrays, **options):
    """NumPy arrays among the arguments move to the backend, and the results come back."""

    def moved(x):
        return backend.array(x) if isinstance(x, np.ndarray) else x

    results = op(*map(moved, arrays), **{name: moved(x) for name, x in options.items()})
    return tuple(map(backend.numpy, results)) if isinstance(results, tuple) else backend.numpy(results)
