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


@ct.kernel(x=ct.read(M, N), values=ct.write(M, N), places=ct.write(M, N))
def sort(x, values, places):
    for block in ct.blocks({M: 1}):
        values[block], places[block] = x[block].sort(N)


@ct.kernel(x=ct.read(M, N), out=ct.write(M, N))
def cumsum(x, out, *, step):
    for block in ct.blocks({M: min(4096 // step, 16)}):
        before = ct.zeros(block.shape(M))
        for part in block.walk({N: step}):
            out[part] = before + x[part].cumsum(N)
            before += x[part].sum(N)


def compose(earlier, later):
    """Two maps of the form h -> decay * h + x, as one."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@ct.kernel(decays=ct.read(M, N), x=ct.read(M, N), out=ct.write(M, N))
def linear_scan(decays, x, out):
    """h[n] = decays[n] * h[n - 1] + x[n], as in a gated linear recurrence."""
    for block in ct.blocks({M: 1}):
        _, out[block] = ct.scan(compose, (decays[block], x[block]), N)


@ct.kernel(x=ct.read(M, N), out=ct.write(M, N))
def dropout(x, out, p, seed):
    for block in ct.blocks({M: 8, N: 512}):
        index = block.index(M).astype(ct.int64) * ct.extent(N) + block.index(N)
        out[block] = ct.where(ct.rand(seed, index) >= p, x[block] * (1 / (1 - p)), 0)


@ct.kernel(x=ct.read(M, N), out=ct.write(M, N))
def chain(x, out, *, length):
    """As many ops as are asked for, none of which can be folded."""
    for block in ct.blocks({M: 8, N: 512}):
        first = value = x[block]
        for link in range(length):
            value = ct.maximum(value * first, link)
        out[block] = value
