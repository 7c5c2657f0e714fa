"""A transposed copy. Tiles go by axis name, so the specs say it all."""

import numpy as np
from harness import bfloat16, check, place, random

import cutile as ct

M, N = ct.axes("M N")


@ct.kernel(x=ct.read(M, N), y=ct.write(N, M))
def transpose(x, y):
    for block in ct.blocks({M: 64, N: 64}):
        y[block] = x[block]


if __name__ == "__main__":
    x = random(200, 328)
    source, y = place(x, np.empty((328, 200), bfloat16))
    transpose(source, y)
    check("transpose", y, x.T.astype(np.float64), roundings=0)
