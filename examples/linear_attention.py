"""Linear attention in chunks: Mamba-2, or the gated delta rule. The state matrix stays in registers."""

import cutile as ct

B, H, T, U, W, N, P = ct.axes("B H T U W N P")
CHUNK = 64


def earlier(tile):
    """The same tokens, as those that others look back at."""
    return tile.rename({T: U})


def times(x, y):
    return ct.dot(x.rename({U: W}), y.rename({T: W}), over=W, precision="tf32")


def inverse_of_one_minus(m, t):
    """`m` is strictly lower triangular, so the series (1 + m)(1 + m²)(1 + m⁴)… ends.

    It loses accuracy if keys repeat. `ct.invert_triangular`, which `ops.linear_attention` uses, does not.
    """
    inverse = m + (earlier(t) == t)
    for _ in range(CHUNK.bit_length() - 2):
        m = times(m, m)
        inverse += times(inverse, m)
    return inverse


KEYS, VALUES, GATES = ct.read(B, T, H, N), ct.read(B, T, H, P), ct.read(B, T, H)


@ct.kernel(q=KEYS, k=KEYS, v=VALUES, g=GATES, beta=GATES, out=ct.write(B, T, H, P))
def linear_attention(q, k, v, g, beta, out, *, delta_rule):
    """`g` has the logarithms of the decays. Only the delta rule reads `beta`, its rate of learning."""
    for block in ct.blocks({B: 1, H: 1, P: 128}):
        state = ct.zeros(block.shape(N, P))
        for step in block.walk({T: CHUNK}):
            t, keys, values, known = step.index(T), k[step], v[step], state.astype(q.dtype)
            so_far, whole = g[step].cumsum(T), g[step].sum(T)
            decays = ct.where(earlier(t) <= t, ct.exp(so_far - earlier(so_far)), 0.0)
            if delta_rule:
                overlaps = ct.where(earlier(t) < t, -beta[step] * ct.dot(keys, earlier(keys), over=N) * decays, 0.0)
                errors = beta[step] * (values - ct.exp(so_far) * ct.dot(keys, known, over=N))
                solver = inverse_of_one_minus(overlaps, t)
                values = ct.dot(solver.astype(v.dtype), earlier(errors.astype(v.dtype)), over=U)
            weights = (ct.dot(q[step], earlier(keys), over=N) * decays).astype(v.dtype)
            recalled = ct.dot(q[step], known, over=N) * ct.exp(so_far)
            out[step] = recalled + ct.dot(weights, earlier(values.astype(v.dtype)), over=U)
            state = state * ct.exp(whole) + ct.dot(keys, (values * ct.exp(whole - so_far)).astype(v.dtype), over=T)


if __name__ == "__main__":
    import numpy as np
    from harness import bfloat16, check, exact, place, random

    q, k, v = (random(1, 150, 2, 128, seed=seed) for seed in range(3))
    k, (g, beta) = k / bfloat16(12), np.random.default_rng(0).random((2, 1, 150, 2), np.float32)
    *inputs, out = place(q, k, v, -0.1 * g, beta, np.empty_like(v))
    linear_attention(*inputs, out, delta_rule=True)

    state, expected = np.zeros((2, 128, 128)), []
    for query, key, value, decay, rate in zip(*exact(q[0], k[0], v[0], np.exp(-0.1 * g[0]), beta[0]), strict=True):
        state *= decay[:, None, None]
        state += key[..., None] * (rate[:, None, None] * (value[:, None] - key[:, None] @ state))
        expected.append((query[:, None] @ state)[:, 0])
    check("gated delta rule", out, np.array([expected]), roundings=3)
