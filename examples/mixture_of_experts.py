"""A whole mixture-of-experts layer. All counts stay on the device, so nothing synchronises, and it can be a CUDA graph.

A *choice* is one of a token's J experts. The choices are sorted by expert, so that each expert's rows are one run of M.
"""

import numpy as np
from gathered_experts import experts
from harness import bfloat16, check, exact, place, random, softmax

import cutile as ct

T, J, G, M, K, N = ct.axes("T J G M K N")


@ct.kernel(counts=ct.write(G))
def clear(counts):
    for block in ct.blocks({}):
        counts[block] = 0


@ct.kernel(
    logits=ct.read(T, G), chosen=ct.write(T, J), shares=ct.write(T, J), ranks=ct.write(T, J), counts=ct.accumulate(G)
)
def route(logits, chosen, shares, ranks, counts):
    """Each token's best experts, their weights, and each choice's place in its expert's queue."""
    for block in ct.blocks({T: 32}):
        best, which = logits[block].topk(block.shape(J)[J], G, into=J)
        weights = ct.exp(best - best.max(J))
        chosen[block], shares[block] = which, weights / weights.sum(J)
        ranks[block] = counts.fetch_add(block.at({G: which}), 1)


@ct.kernel(
    chosen=ct.read(T, J),
    ranks=ct.read(T, J),
    counts=ct.read(G),
    ends=ct.write(G),
    tokens=ct.write(M),
    slots=ct.write(M),
)
def sort(chosen, ranks, counts, ends, tokens, slots):
    """The rest of a counting sort: a choice's row is its rank, after all the choices of earlier experts."""
    for block in ct.blocks({T: 128}):
        totals = counts[block].cumsum(G)
        rows = block.at({M: (totals - counts[block]).take(G, chosen[block]) + ranks[block]})
        tokens[rows], slots[rows] = block.index(T), block.index(J)

        @ct.when(block.start(T) == 0)
        def _():
            ends[block.at({G: block.index(G)})] = totals  # noqa: B023


ROWS = {"tokens": ct.read(M), "slots": ct.read(M), "ends": ct.read(G)}


@ct.kernel(hidden=ct.read(M, N), **ROWS, down=ct.read(G, K, N), results=ct.write(T, J, K))
def project(hidden, tokens, slots, ends, down, results):
    """The second product, whose rows are scattered back to their choices."""
    for block in ct.blocks({M: 128, K: 256}, runs={M: ends}):
        acc = ct.zeros(block.shape(M, K))
        for step in block.walk({N: 64}):
            acc += ct.dot(hidden[step], down[step], over=N)
        results[block.at({T: tokens[block], J: slots[block]})] = acc


@ct.kernel(results=ct.read(T, J, K), shares=ct.read(T, J), out=ct.write(T, K))
def combine(results, shares, out):
    """Atomic additions could do this within `project`, but in an order that changes from run to run."""
    for block in ct.blocks({T: 1, K: 1024}):
        out[block] = (results[block] * shares[block]).sum(J)


def layer(x, router, gate, up, down, top_k, empty):
    """`x` is [T, K], `router` [G, K], `gate` and `up` [G, N, K], and `down` [G, K, N]. `empty` allocates an array."""
    (count, width), (groups, inner, _) = x.shape, gate.shape
    chosen, ranks, shares = (empty((count, top_k), dtype) for dtype in (np.int32, np.int32, np.float32))
    counts, ends, tokens, slots = (empty((size,), np.int32) for size in [groups] * 2 + [count * top_k] * 2)
    clear(counts)
    route(ct.ops.matmul(x, router.T, out_dtype=ct.float32), chosen, shares, ranks, counts)
    sort(chosen, ranks, counts, ends, tokens, slots)
    experts(x, tokens, ends, gate, up, hidden := empty((count * top_k, inner), bfloat16))
    project(hidden, tokens, slots, ends, down, results := empty((count, top_k, width), bfloat16))
    combine(results, shares, out := empty((count, width), bfloat16))
    return out


if __name__ == "__main__":
    x, router, (gate, up, down) = (
        random(150, 192),
        random(6, 192, seed=1),
        random(3, 6, 136, 192, seed=2) / bfloat16(12),
    )
    router, down = router / bfloat16(12), down.mT.copy()
    out = layer(*place(x, router, gate, up, down), 2, lambda *type: place(np.empty(*type))[0])

    x, router, gate, up, down = exact(x, router, gate, up, down)
    logits, gates = x @ router.T, x @ gate.mT
    shares = softmax(np.where(logits >= np.sort(logits)[:, -2:-1], logits, -np.inf))
    results = (gates / (1 + np.exp(-gates)) * (x @ up.mT)) @ down.mT
    check("mixture of experts", out, np.einsum("tg,gtk->tk", shares, results), roundings=3)
