"""Adds to the residual stream in place and normalises the sum, in one pass over memory."""

import numpy as np
from harness import check, exact, place, random

import cutile as ct

M, N = ct.axes("M N")


@ct.kernel(x=ct.read(M, N), residual=ct.update(M, N), weight=ct.read(N), out=ct.write(M, N))
def add_and_norm(x, residual, weight, out, eps):
    for block in ct.blocks({M: 4}):
        row = x[block].astype(ct.float32) + residual[block]
        residual[block] = row
        out[block] = row * ct.rsqrt((row * row).sum(N) / ct.extent(N) + eps) * weight[block]


if __name__ == "__main__":
    x, residual, weight = random(37, 1000), random(37, 1000, seed=1), random(1000, seed=2)
    total = sum(exact(x, residual))
    expected = total / np.sqrt((total**2).mean(-1, keepdims=True) + 1e-5) * weight.astype(np.float64)

    x, residual, weight, out = place(x, residual, weight, np.empty_like(x))
    add_and_norm(x, residual, weight, out, 1e-5)
    check("residual", residual, total)
    check("norm", out, expected)
