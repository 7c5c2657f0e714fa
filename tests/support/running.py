"""Runs a kernel on a backend. In the simulator the lowered kernel runs too, and must agree."""

import numpy as np


def results(backend, kernel, inputs, outputs, **keywords):
    """The contents of the outputs, which are the last arguments."""
    if backend.name == "simulator":
        kernel.check(*inputs, *outputs, **keywords)
    arguments = [backend.array(x) if isinstance(x, np.ndarray) else x for x in (*inputs, *outputs)]
    kernel(*arguments, **keywords)
    return [backend.numpy(x) for x in arguments[len(inputs) :]]
