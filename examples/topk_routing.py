"""A mixture of experts' router: each token's best experts, their weights, and how many tokens each expert got."""

import numpy as np
from harness import check, place, random, softmax

import cutile as ct

T, X, J = ct.axes("T X J")


@ct.kernel(logits=ct.read(T, X), experts=ct.write(T, J), weights=ct.write(T, J), load=ct.accumulate(X))
def route(logits, experts, weights, load):
    for block in ct.blocks({T: 32}):
        best, chosen = logits[block].topk(block.shape(J)[J], X, into=J)
        shares = ct.exp(best - best.max(J))
        experts[block], weights[block] = chosen, shares / shares.sum(J)
        load[block.at({X: chosen})] += 1


if __name__ == "__main__":
    logits = random(77, 60, dtype=np.float32)
    outputs = place(np.empty((77, 4), np.int32), np.empty((77, 4), np.float32), np.zeros(60, np.int32))
    route(*place(logits), *outputs)

    chosen = np.argsort(-logits, stable=True)[:, :4]
    check("experts", outputs[0], chosen)
    check("weights", outputs[1], softmax(np.take_along_axis(logits, chosen, 1).astype(np.float64)), roundings=8)
    check("load", outputs[2], np.bincount(chosen.ravel(), minlength=60))
