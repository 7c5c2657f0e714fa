"""Calls an op on a backend."""

import numpy as np


def run(backend, op, *arrays, **options):
    """NumPy arrays among the arguments move to the backend, and the results come back."""

    def moved(x):
        return backend.array(x) if isinstance(x, np.ndarray) else x

    results = op(*map(moved, arrays), **{name: moved(x) for name, x in options.items()})
    return tuple(map(backend.numpy, results)) if isinstance(results, tuple) else backend.numpy(results)
