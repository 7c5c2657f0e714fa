"""The gradients of attention, from the forward pass's result and log-sum-exp, by FlashAttention's method."""

import cutile as ct

B, H, Q, S, D, E = ct.axes("B H Q S D E")
QUERIES, RESULTS, ROWS, KEYS, VALUES = (B, H, Q, D), (B, H, Q, E), (B, H, Q), (B, H, S, D), (B, H, S, E)


@ct.kernel(out=ct.read(*RESULTS), d_out=ct.read(*RESULTS), delta=ct.write(*ROWS), d_q=ct.write(*QUERIES))
def prepare(out, d_out, delta, d_q):
    for block in ct.blocks({B: 1, H: 1, Q: 32}):
        delta[block] = (out[block].astype(ct.float32) * d_out[block]).sum(E)
        d_q[block] = ct.zeros(block.shape(Q, D))


INPUTS = {"q": ct.read(*QUERIES), "k": ct.read(*KEYS), "v": ct.read(*VALUES), "d_out": ct.read(*RESULTS)}
GRADIENTS = {"d_q": ct.accumulate(*QUERIES), "d_k": ct.write(*KEYS), "d_v": ct.write(*VALUES)}


@ct.kernel(**INPUTS, lse=ct.read(*ROWS), delta=ct.read(*ROWS), **GRADIENTS)
def gradients(q, k, v, d_out, lse, delta, d_q, d_k, d_v, scale, *, causal, bq=64):
    """A block owns some keys and walks the queries, so all blocks add to `d_q`, which is best float32."""
    for block in ct.blocks({B: 1, H: 1, S: 128}):
        keys, values = ct.zeros(block.shape(S, D)), ct.zeros(block.shape(S, E))
        for step in block.walk({Q: bq}, start=block.start(S) if causal else None):
            weights = ct.exp(ct.dot(q[step], k[step], over=D) * scale - lse[step])
            if causal:
                weights = ct.where(step.index(S) <= step.index(Q), weights, 0.0)
            d_scores = (weights * (ct.dot(d_out[step], v[step], over=E) - delta[step])).astype(q.dtype)
            values += ct.dot(weights.astype(v.dtype), d_out[step], over=Q)
            keys += ct.dot(d_scores, q[step], over=Q)
            d_q[step] += ct.dot(d_scores, k[step], over=S) * scale
        d_k[block], d_v[block] = keys * scale, values


if __name__ == "__main__":
    import numpy as np
    from harness import bfloat16, check, exact, fetch, place, random, softmax

    arrays, scale = [random(1, 2, 300, 64, seed=seed) for seed in range(4)], 0.125
    inputs, (d_k, d_v) = place(*arrays), place(*map(np.empty_like, arrays[:2]))
    delta, d_q = place(np.empty((1, 2, 300), np.float32), np.empty((1, 2, 300, 64), np.float32))
    out, lse = ct.ops.attention(*inputs[:3], causal=True, scale=scale, return_lse=True)
    prepare(out, inputs[3], delta, d_q)
    gradients(*inputs, lse, delta, d_q, d_k, d_v, scale, causal=True)

    q, k, v, d_out = exact(*arrays)
    weights, d_weights = softmax(np.where(np.tri(300), q @ k.mT * scale, -np.inf)), d_out @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) * scale
    check("d_q", fetch(d_q).astype(bfloat16), d_scores @ k, roundings=3)
    check("d_k", d_k, d_scores.mT @ q, roundings=3)
    check("d_v", d_v, weights.mT @ d_out, roundings=2)
