"""The gradients of causal attention, from the forward pass's result and log-sum-exp. Two kernels need no atomics."""

import numpy as np
from harness import check, exact, place, random, softmax

import cutile as ct

B, H, Q, S, D, E = ct.axes("B H Q S D E")

INPUTS = {
    "q": ct.read(B, H, Q, D),
    "k": ct.read(B, H, S, D),
    "v": ct.read(B, H, S, E),
    "d_out": ct.read(B, H, Q, E),
    "lse": ct.read(B, H, Q),
}


def weights_and_gradient(step, q, k, v, d_out, lse, delta, scale):
    """The softmax weights of one tile, computed again, and the gradient of its scores."""
    weights = ct.exp(ct.dot(q[step], k[step], over=D) * scale - lse[step])
    weights = ct.where(step.index(S) <= step.index(Q), weights, 0.0)
    d_scores = weights * (ct.dot(d_out[step], v[step], over=E) - delta)
    return weights.astype(v.dtype), d_scores.astype(q.dtype)


@ct.kernel(**INPUTS, out=ct.read(B, H, Q, E), deltas=ct.write(B, H, Q), d_q=ct.write(B, H, Q, D))
def query_gradient(q, k, v, d_out, lse, out, deltas, d_q, scale):
    for block in ct.blocks({B: 1, H: 1, Q: 128}):
        deltas[block] = delta = (out[block].astype(ct.float32) * d_out[block]).sum(E)
        acc = ct.zeros(block.shape(Q, D))
        for step in block.walk({S: 64}, stop=block.end(Q)):
            _, d_scores = weights_and_gradient(step, q, k, v, d_out, lse, delta, scale)
            acc += ct.dot(d_scores, k[step], over=S)
        d_q[block] = acc * scale


@ct.kernel(**INPUTS, deltas=ct.read(B, H, Q), d_k=ct.write(B, H, S, D), d_v=ct.write(B, H, S, E))
def key_and_value_gradients(q, k, v, d_out, lse, deltas, d_k, d_v, scale):
    for block in ct.blocks({B: 1, H: 1, S: 128}):
        keys, values = ct.zeros(block.shape(S, D)), ct.zeros(block.shape(S, E))
        for step in block.walk({Q: 64}, start=block.start(S)):
            weights, d_scores = weights_and_gradient(step, q, k, v, d_out, lse, deltas[step], scale)
            values += ct.dot(weights, d_out[step], over=Q)
            keys += ct.dot(d_scores, q[step], over=Q)
        d_k[block], d_v[block] = keys * scale, values


if __name__ == "__main__":
    arrays, scale = [random(1, 2, 300, 64, seed=seed) for seed in range(4)], 0.125
    inputs, (d_q, d_k, d_v) = place(*arrays), place(*map(np.empty_like, arrays[:3]))
    (deltas,) = place(np.empty((1, 2, 300), np.float32))
    out, lse = ct.ops.attention(*inputs[:3], causal=True, scale=scale, return_lse=True)
    query_gradient(*inputs, lse, out, deltas, d_q, scale)
    key_and_value_gradients(*inputs, lse, deltas, d_k, d_v, scale)

    q, k, v, d_out = exact(*arrays)
    weights, d_weights = softmax(np.where(np.tri(300), q @ k.mT * scale, -np.inf)), d_out @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) * scale
    check("d_q", d_q, d_scores @ k, roundings=3)
    check("d_k", d_k, d_scores.mT @ q, roundings=3)
    check("d_v", d_v, weights.mT @ d_out, roundings=2)
