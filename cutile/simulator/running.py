"""Starts a kernel of any level on its arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cutile.common.signature import outputs_of
from cutile.grammar.dialects.tiles import constant
from cutile.grammar.nodes import Op, axes_of
from cutile.grammar.types import TensorType
from cutile.simulator import control, scans  # noqa: F401  (they fill the table of handlers)
from cutile.simulator.blas import one_blas_thread
from cutile.simulator.interpreter import Interpreter, Machine
from cutile.simulator.memory import Tensor


def simulate(kernel: Op, arguments: Sequence[Any], extents: Mapping[str, int], machine: Machine | None = None) -> None:
    """Runs a verified kernel, writing its outputs in place. A lowered one raises a `Fault` if it has one.

    `arguments` are arrays and numbers in the kernel's order, and `extents` has every axis, fused ones included.
    """
    if not any(op.name == "tile.level" for op in kernel.body.ops):
        from cutile.simulator import device  # noqa: F401  (the handlers of the lower levels)
    run(Interpreter(axes_of(kernel), extents, machine or Machine()), kernel, arguments)


def run(interpreter: Interpreter, kernel: Op, arguments: Sequence[Any]) -> None:
    outputs = [arguments[position] for position in outputs_of(kernel)]
    inputs = [
        Tensor(given, value.type, changes=any(np.may_share_memory(given, output) for output in outputs))
        if isinstance(value.type, TensorType)
        else constant(given, value.dtype)
        for value, given in zip(kernel.body.arguments, arguments, strict=True)
    ]
    with np.errstate(all="ignore"), one_blas_thread():
        interpreter.finish(kernel.body, inputs)
