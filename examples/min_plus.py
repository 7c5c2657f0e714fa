"""A min-plus product: the shortest path from each of M places, by way of one of K, to each of N."""

import math

import numpy as np
from harness import check, exact, place, random

import cutile as ct

M, N, K = ct.axes("M N K")


@ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.write(M, N))
def min_plus(a, b, c):
    for block in ct.blocks({M: 64, N: 64}):
        best = ct.full(block.shape(M, N), math.inf)
        for step in block.walk({K: 16}):
            best = ct.minimum(best, ct.dot(a[step], b[step], over=K, semiring="min_plus"))
        c[block] = best


if __name__ == "__main__":
    a, b = abs(random(70, 45, dtype=np.float32)) + 1, abs(random(45, 130, dtype=np.float32, seed=1)) + 1
    a[::3, ::2] = np.inf  # no road
    *inputs, c = place(a, b, np.empty((70, 130), np.float32))
    min_plus(*inputs, c)

    a, b = exact(a, b)
    check("distances", c, (a[:, :, None] + b).min(1))
