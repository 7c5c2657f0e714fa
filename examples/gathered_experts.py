"""A mixture of experts' gated product, and a weight's gradient. Token rows are gathered as they load."""

import cutile as ct

T, M, G, K, N = ct.axes("T M G K N")
ROUTED = {"x": ct.read(T, K), "tokens": ct.read(M), "ends": ct.read(G)}


@ct.kernel(**ROUTED, gate=ct.read(G, N, K), up=ct.read(G, N, K), hidden=ct.write(M, N))
def experts(x, tokens, ends, gate, up, hidden):
    for block in ct.blocks({M: 128, N: 128}, runs={M: ends}):
        gates, ups = ct.zeros(block.shape(M, N)), ct.zeros(block.shape(M, N))
        for step in block.at({T: tokens[block]}).walk({K: 64}):
            gates += ct.dot(x[step], gate[step], over=K)
            ups += ct.dot(x[step], up[step], over=K)
        hidden[block] = ct.silu(gates) * ups


@ct.kernel(**ROUTED, d_out=ct.read(M, N), d_weight=ct.write(G, N, K))
def weight_gradient(x, tokens, ends, d_out, d_weight):
    for block in ct.blocks({G: 1, N: 128, K: 256}):
        acc = ct.zeros(block.shape(N, K))
        for step in block.run(M, ends).walk({M: 64}):
            acc += ct.dot(d_out[step], x[step.at({T: tokens[step]})], over=M)
        d_weight[block] = acc


if __name__ == "__main__":
    import numpy as np
    from harness import bfloat16, check, exact, place, random

    x, (gate, up), d_out = random(150, 192), random(2, 5, 136, 192, seed=1), random(300, 136, seed=2)
    choices = np.random.default_rng(0).choice(5, 150 * 2, p=[0.6, 0, 0.25, 0.1, 0.05])  # two for each token
    order = np.argsort(choices, kind="stable")
    tokens, ends = (order // 2).astype(np.int32), np.bincount(choices, minlength=5).cumsum(dtype=np.int32)
    routed, (hidden, d_weight) = place(x, tokens, ends), place(np.empty((300, 136), bfloat16), np.empty_like(up))
    experts(*routed, *place(gate, up), hidden)
    weight_gradient(*routed, *place(d_out), d_weight)

    rows, gate, up, d_out = exact(x[tokens], gate, up, d_out)
    gates, ups = (np.einsum("mk,mnk->mn", rows, weight[choices[order]]) for weight in (gate, up))
    check("gathered experts", hidden, gates / (1 + np.exp(-gates)) * ups)
    check("their gradient", d_weight, np.einsum("mg,mn,mk->gnk", np.eye(5)[choices[order]], d_out, rows, optimize=True))
