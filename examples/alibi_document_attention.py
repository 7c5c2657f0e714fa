"""Causal attention over packed documents, with ALiBi. A block's walk begins where its first query's document does."""

import math

import numpy as np
from harness import check, exact, place, random, softmax

import cutile as ct

H, Q, S, D, E = ct.axes("H Q S D E")


@ct.kernel(
    q=ct.read(H, Q, D), k=ct.read(H, S, D), v=ct.read(H, S, E), slopes=ct.read(H), firsts=ct.read(Q),
    out=ct.write(H, Q, E),
)  # fmt: skip
def attention(q, k, v, slopes, firsts, out, scale):
    """`firsts` holds, for each token, where its document begins."""
    for block in ct.blocks({H: 1, Q: 128}):
        first, slope = firsts[block], slopes[block]
        top = ct.full(block.shape(Q), -3e38)  # finite, as a query may see no key in the first steps
        total, acc = ct.zeros(block.shape(Q)), ct.zeros(block.shape(Q, E))
        for step in block.walk({S: 128}, start=firsts[block.at({Q: block.start(Q)})], stop=block.end(Q)):
            query, key = step.index(Q), step.index(S)
            scores = ct.dot(q[step], k[step], over=D) * scale + slope * (key - query)
            scores = ct.where((first <= key) & (key <= query), scores, -math.inf)
            new_top = ct.maximum(top, scores.max(S))
            weights, decay = ct.exp(scores - new_top), ct.exp(top - new_top)
            total = total * decay + weights.sum(S)
            acc = acc * decay + ct.dot(weights.astype(v.dtype), v[step], over=S)
            top = new_top
        out[block] = acc / total


if __name__ == "__main__":
    q, k, v = (random(3, 450, 64, seed=seed) for seed in range(3))
    slopes = np.array([0.25, 0.03125, 0.00390625], np.float32)
    firsts = np.repeat([0, 1, 150, 380], [1, 149, 230, 70]).astype(np.int32)
    *inputs, out = place(q, k, v, slopes, firsts, np.empty_like(q))
    attention(*inputs, out, 0.125)

    q, k, v = exact(q, k, v)
    query, key = np.ogrid[:450, :450]
    scores = q @ k.mT * 0.125 + slopes[:, None, None] * (key - query)
    seen = (firsts[:, None] <= key) & (key <= query)
    check("attention", out, softmax(np.where(seen, scores, -np.inf)) @ v, roundings=2)
