"""Causal attention. The compiler overlaps the softmax with the products, and masks only the diagonal tiles."""

import math

import cutile as ct

B, H, Q, S, D, E = ct.axes("B H Q S D E")


@ct.kernel(q=ct.read(B, H, Q, D), k=ct.read(B, H, S, D), v=ct.read(B, H, S, E), out=ct.write(B, H, Q, E))
def attention(q, k, v, out, scale, *, modify=None, keys=None, bq=128, bs=128):
    """Attends to all earlier keys, or only those among the first `keys`.

    `modify(scores, head, query, key, xp)` may change the scores. `xp` is `ct` here, so that it can also serve PyTorch.
    """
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
        out[block] = acc / total  # the library's version also guards rows that have no key


if __name__ == "__main__":
    import numpy as np
    from harness import check, exact, place, random, softmax

    q, k, v = (random(2, 2, 333, 128, seed=seed) for seed in range(3))
    *inputs, out = place(q, k, v, np.empty_like(q))
    attention(*inputs, out, 128**-0.5)

    q, k, v = exact(q, k, v)
    check("attention", out, softmax(np.where(np.tri(333), q @ k.mT * 128**-0.5, -np.inf)) @ v, roundings=2)
