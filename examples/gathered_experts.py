"""A mixture of experts' first product. Each expert's token rows are gathered as they load, and never copied."""

import numpy as np
from harness import bfloat16, check, exact, place, random

import cutile as ct

T, M, G, K, N = ct.axes("T M G K N")


@ct.kernel(x=ct.read(T, K), tokens=ct.read(M), w=ct.read(G, N, K), ends=ct.read(G), out=ct.write(M, N))
def experts(x, tokens, w, ends, out):
    for block in ct.blocks({M: 128, N: 128}, runs={M: ends}):
        acc = ct.zeros(block.shape(M, N))
        for step in block.at({T: tokens[block]}).walk({K: 64}):
            acc += ct.dot(x[step], w[step], over=K)
        out[block] = acc


if __name__ == "__main__":
    x, w = random(150, 192), random(5, 136, 192, seed=1)
    choices = np.random.default_rng(0).choice(5, 150 * 2, p=[0.6, 0, 0.25, 0.1, 0.05])  # two for each token
    order = np.argsort(choices, kind="stable")
    tokens, ends = (order // 2).astype(np.int32), np.bincount(choices, minlength=5).cumsum(dtype=np.int32)
    *inputs, out = place(x, tokens, w, ends, np.empty((300, 136), bfloat16))
    experts(*inputs, out)
    x, w = exact(x, w)
    check("gathered experts", out, np.einsum("mk,mnk->mn", x[tokens], w[choices[order]]))
