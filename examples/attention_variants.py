"""Three more kinds of attention around one softmax: latent (MLA) in decoding and in prefill, and block-sparse."""

import math

import cutile as ct

B, H, Q, S, D, E, R, J = ct.axes("B H Q S D E R J")


class Softmax:
    """A running softmax over S, and the sum of the values that it weights."""

    def __init__(self, block, rows, columns):
        self.top, self.total = ct.full(block.shape(rows), -math.inf), ct.zeros(block.shape(rows))
        self.acc = ct.zeros(block.shape(rows, columns))

    def add(self, scores, values):
        top = ct.maximum(self.top, scores.max(S))
        weights, decay = ct.exp(scores - top), ct.exp(self.top - top)
        self.top, self.total = top, self.total * decay + weights.sum(S)
        self.acc = self.acc * decay + ct.dot(weights.astype(values.dtype), values, over=S)

    def result(self):
        return self.acc / self.total


PAGED = {"latent": ct.read(S, D, paged={S: "table"}), "rope": ct.read(S, R, paged={S: "table"}), "table": ct.read(B, J)}


@ct.kernel(q=ct.read(B, H, D), q_rope=ct.read(B, H, R), **PAGED, lengths=ct.read(B), out=ct.write(B, H, D))
def latent_decode(q, q_rope, latent, rope, table, lengths, out, scale):
    """All heads share one cache, which is both their keys and their values."""
    for block in ct.blocks({B: 1, H: 64}):
        softmax = Softmax(block, H, D)
        for step in block.walk({S: 64}, stop=lengths[block]):
            scores = ct.dot(q[step], latent[step], over=D) + ct.dot(q_rope[step], rope[step], over=R)
            softmax.add(scores * scale, latent[step])
        out[block] = softmax.result()


DENSE = {"q": ct.read(B, H, Q, D), "k": ct.read(B, H, S, D), "v": ct.read(B, H, S, E)}


@ct.kernel(**DENSE, q_rope=ct.read(B, H, Q, R), rope=ct.read(B, S, R), out=ct.write(B, H, Q, E))
def latent_prefill(q, k, v, q_rope, rope, out, scale):
    for block in ct.blocks({B: 1, H: 1, Q: 128}):
        softmax = Softmax(block, Q, E)
        for step in block.walk({S: 128}):
            scores = ct.dot(q[step], k[step], over=D) + ct.dot(q_rope[step], rope[step], over=R)
            softmax.add(scores * scale, v[step])
        out[block] = softmax.result()


@ct.kernel(**DENSE, chosen=ct.read(B, H, Q // 128, J), out=ct.write(B, H, Q, E))
def block_sparse(q, k, v, chosen, out, scale):
    """Each 128 queries attend to their own list of blocks of 128 keys."""
    for block in ct.blocks({B: 1, H: 1, Q: 128}):
        softmax = Softmax(block, Q, E)
        for choice in block.walk({J: 1}):
            first = 128 * chosen[choice.at({Q: block.start(Q)})]
            for step in choice.walk({S: 128}, start=first, stop=first + 128):
                softmax.add(ct.dot(q[step], k[step], over=D) * scale, v[step])
        out[block] = softmax.result()


if __name__ == "__main__":
    import numpy as np
    from harness import check, exact, place, random, softmax

    q, cache, table = random(2, 64, 576), random(4, 64, 576, seed=1), np.int32([[2, 0], [3, 1]])
    q_there, cache_there, *rest, out = place(q, cache, table, np.int32([100, 100]), np.empty_like(q[..., :512]))
    parts = [x[..., part] for x in (q_there, cache_there) for part in (slice(512), slice(512, None))]
    latent_decode(*parts, *rest, out, 1 / 24)
    q, keys = exact(q, cache[table].reshape(2, 128, 576)[:, :100])
    check("latent decoding", out, softmax(q @ keys.mT / 24) @ keys[..., :512], roundings=2)

    arrays, chosen = [random(1, 1, 384, 64, seed=seed) for seed in range(5)], np.int32([[[[0, 2], [1, 0], [2, 1]]]])
    *inputs, lists, out = place(*arrays[:4], arrays[4][0], chosen, np.empty_like(arrays[0]))
    q, k, v, q_rope, rope = exact(*arrays)
    latent_prefill(*inputs, out, 0.1)
    check("latent prefill", out, softmax((q @ k.mT + q_rope @ rope.mT) * 0.1) @ v, roundings=2)
    block_sparse(*inputs[:3], lists, out, 0.1)
    seen = (chosen[..., None] == np.arange(3)).any(-2).repeat(128, -1).repeat(128, -2)
    check("block-sparse attention", out, softmax(np.where(seen, q @ k.mT * 0.1, -np.inf)) @ v, roundings=2)
