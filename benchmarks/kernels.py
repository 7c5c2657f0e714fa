"""Kernels as a user would write them, for the benchmarks that do not go through `cutile.ops`."""

import math

import cutile as ct
from cutile.cli.demo import matmul as matmul

B, H, Q, S, D, E, M, N, K = ct.axes("B H Q S D E M N K")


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


@ct.kernel(q=ct.read(B, H, Q, D), k=ct.read(B, H, S, D), v=ct.read(B, H, S, E), out=ct.write(B, H, Q, E))
def attention(q, k, v, out, scale, *, modify=None, keys=None, bq=128, bs=128):
    """Causal attention over all keys or the first `keys`. Scores go through `modify(scores, head, query, key, ct)`."""
    for block in ct.blocks({B: 1, H: 1, Q: bq}):
        top = ct.full(block.shape(Q), -math.inf, ct.float32)
        total = ct.zeros(block.shape(Q), ct.float32)
        acc = ct.zeros(block.shape(Q, E), ct.float32)
        for step in block.walk({S: bs}, stop=block.end(Q) if keys is None else ct.minimum(block.end(Q), keys)):
            scores = ct.dot(q[step], k[step], over=D) * scale
            if modify:
                scores = modify(scores, step.index(H), step.index(Q), step.index(S), ct)
            scores = ct.where(step.index(S) <= step.index(Q), scores, -math.inf)
            new_top = ct.maximum(top, scores.max(S))
            weights, decay = ct.exp(scores - new_top), ct.exp(top - new_top)
            total = total * decay + weights.sum(S)
            acc = acc * decay + ct.dot(weights.astype(v.dtype), v[step], over=S)
            top = new_top
        out[block] = acc / total


@ct.kernel(x=ct.read(M, N), y=ct.read(M, N), out=ct.write(M, N))
def add(x, y, out, *, bm=8, bn=512):
    for block in ct.blocks({M: bm, N: bn}):
        out[block] = x[block] + y[block]


@ct.kernel(x=ct.read(M, N), out=ct.write(M, N))
def chain(x, out, *, length):
    """As many ops as are asked for, none of which can be folded."""
    for block in ct.blocks({M: 8, N: 512}):
        first = value = x[block]
        for link in range(length):
            value = ct.maximum(value * first, link)
        out[block] = value
