"""The smallest kernel. The last tile overhangs the arrays, and needs no mask."""

import numpy as np
from harness import check, exact, place, random

import cutile as ct

(N,) = ct.axes("N")


@ct.kernel(x=ct.read(N), y=ct.read(N), out=ct.write(N))
def add(x, y, out):
    for block in ct.blocks({N: 4096}):
        out[block] = x[block] + y[block]


if __name__ == "__main__":
    x, y = random(10_001, dtype=np.float32), random(10_001, dtype=np.float32, seed=1)
    *inputs, out = place(x, y, np.empty_like(x))
    add(*inputs, out)
    check("sum", out, sum(exact(x, y)))
