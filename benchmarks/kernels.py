"""Kernels as a user would write them, for the benchmarks that do not go through `cutile.ops`."""

import math

import cutile as ct
from examples.causal_attention import attention as attention
from examples.matmul import matmul as matmul

M, N, K, J = ct.axes("M N K J")


@ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.accumulate(M, N))
def added_matmul(a, b, c, *, bm=128, bn=256, bk=64):
    for block in ct.blocks({M: bm, N: bn}):
        acc = ct.zeros(block.shape(M, N), ct.float32)
        for step in block.walk({K: bk}):
            acc += ct.dot(a[step], b[step], over=K)
        c[block] += acc


@ct.kernel(x=ct.write(M, N))
def clear(x):
    for block in ct.blocks({M: 8, N: 512}):
        x[block] = ct.zeros(block.shape(M, N), x.dtype)


@ct.kernel(x=ct.read(M, N), y=ct.read(M, N), out=ct.write(M, N))
def add(x, y, out, *, bm=8, bn=512):
    for block in ct.blocks({M: bm, N: bn}):
        out[block] = x[block] + y[block]


@ct.kernel(x=ct.read(N), out=ct.write(N))
def convert(x, out):
    for block in ct.blocks({N: 4096}):
        out[block] = x[block]


@ct.kernel(x=ct.read(M, N), values=ct.write(M, J), places=ct.write(M, J))
def top_k(x, values, places, *, k):
    for block in ct.blocks({M: 1}):
        best, at = ct.full({J: k}, -math.inf, x.dtype), ct.full({J: k}, -1)
        for step in block.walk({N: 4096}):
            new, new_at = x[step].topk(k, N, into=J)
            best, at = ct.concat([best, new], J).topk(k, J, into=J, indices=ct.concat([at, new_at], J))
        values[block], places[block] = best, at


@ct.kernel(x=ct.read(M, N), out=ct.write(M, N))
def chain(x, out, *, length):
    """As many ops as are asked for, none of which can be folded."""
    for block in ct.blocks({M: 8, N: 512}):
        first = value = x[block]
        for link in range(length):
            value = ct.maximum(value * first, link)
        out[block] = value
