"""The cases of backward passes, and of the loss that training ends in."""

import numpy as np

import cutile as ct
from benchmarks.case import Case, Operand


def losses(tokens, words, depth):
    labels = Operand((tokens,), ct.int64, contents=lambda x, w, _: np.random.default_rng(0).integers(w[0], size=x[0]))
    operands = Operand((tokens, depth)), Operand((words, depth), scale=depth**-0.5), labels
    return Case(f"{tokens}x{words}x{depth}", operands, flops=2 * tokens * words * depth)
