"""A row that sees no key has gradients of zero, however its attention is spelt."""

import functools
import itertools
import math

import numpy as np
import pytest

import cutile as ct
from tests.gradients.differences import assert_matches_differences, derived, normal

Q, S, D, E = ct.axes("Q S D E")
INF, BLIND = math.inf, 5  # so many rows see no key

MASKS = {
    "chosen": lambda x, keep, bias, gain: ct.where(keep, x * gain, -INF),
    "added": lambda x, keep, bias, gain: x * gain + ct.where(keep, 0.0, -INF).astype(x.dtype),
    "scaled after": lambda x, keep, bias, gain: ct.where(keep, x, -INF) * gain,
    "divided after": lambda x, keep, bias, gain: ct.where(keep, x, -INF) / gain,
    "loaded": lambda x, keep, bias, gain: (x + bias) * gain,
}


def shifted(x, keep, top, test=None):
    new = ct.maximum(top, x.max(S))
    safe = ct.where(new == -INF, 0, new) if test is None else ct.where(test(new), new, 0)
    return new, ct.exp(x - safe), ct.exp(top - safe)


def mended(x, keep, top):
    new = ct.maximum(top, x.max(S))
    return new, ct.where(x == -INF, 0, ct.exp(x - new)), ct.where(top == -INF, 0, ct.exp(top - new))


def masked_again(x, keep, top):
    new = ct.maximum(top, x.max(S))
    return new, ct.where(keep, ct.exp(x - new), 0), ct.where(new == -INF, 1, ct.exp(top - new))


def cleaned(x, keep, top):
    new = ct.where((most := x.max(S)) > top, most, top)
    return new, *(ct.where(ct.isnan(y), 0, y) for y in (ct.exp(x - new), ct.exp(top - new)))


def floored(x, keep, top):
    new = ct.maximum(top, x.max(S))
    return new, ct.exp(x - new), ct.exp(top - new)


# For each: the first maximum, and a function that gives the next, the weights and the decay.
WEIGHTS = {
    "shifted": (-INF, shifted),
    "finite": (-INF, functools.partial(shifted, test=ct.isfinite)),
    "mended": (-INF, mended),
    "masked again": (-INF, masked_again),
    "cleaned": (-INF, cleaned),
    "floored": (-1e30, floored),
    "no maximum": (0, lambda x, keep, top: (top, ct.exp(x), 1)),
    "sigmoid": (0, lambda x, keep, top: (top, ct.sigmoid(x), 1)),
    "rectified": (0, lambda x, keep, top: (top, ct.relu(x + 9) ** 2 / 64, 1)),
}
ENDINGS = {
    "one": lambda acc, total: acc / ct.where(total == 0, 1, total),
    "infinity": lambda acc, total: acc / ct.where(total == 0, INF, total),
    "zero": lambda acc, total: ct.where(total == 0, 0, acc / total),
    "reciprocal": lambda acc, total: acc * ct.where(total > 0, 1 / total, 0),
    "floor": lambda acc, total: acc / ct.maximum(total, 1e-30),
    "floored reciprocal": lambda acc, total: acc * (1 / ct.maximum(total, 1e-30)),
    "epsilon": lambda acc, total: acc / (total + 1e-6),
}
WALKS = {
    "whole": lambda block: [(None, None)],
    "stopped": lambda block: [(None, block.end(Q))],
    "in two": lambda block: [(None, block.start(Q)), (block.start(Q), block.end(Q))],
}


@ct.kernel(
    q=ct.read(Q, D), k=ct.read(S, D), v=ct.read(S, E), bias=ct.read(Q, S), gain=ct.read(),
    out=ct.write(Q, E), lse=ct.write(Q),
)  # fmt: skip
def attend(q, k, v, bias, gain, out, lse, *, mask, weights, ending, walks):
    for block in ct.blocks({Q: 64}):
        total, acc = (ct.zeros(block.shape(*axes), q.dtype.arithmetic) for axes in ([Q], [Q, E]))
        top = ct.full(block.shape(Q), WEIGHTS[weights][0], q.dtype.arithmetic)
        for start, stop in WALKS[walks](block):
            for step in block.walk({S: 32}, start=start, stop=stop):
                keep = step.index(S) <= step.index(Q) - BLIND
                x = MASKS[mask](ct.dot(q[step], k[step], over=D), keep, bias[step], gain[...])
                top, p, decay = WEIGHTS[weights][1](x, keep, top)
                total, acc = total * decay + p.sum(S), acc * decay + ct.dot(p.astype(v.dtype), v[step], over=S)
        out[block] = ENDINGS[ending](acc, total)
        if lse is not None:
            lse[block] = top + ct.log(total)


def arguments(dtype, has_lse):
    wide = np.promote_types(dtype, np.float32)
    q, k, v = (normal(n, 16, seed=seed, dtype=np.float16).astype(dtype) / 2 for seed, n in enumerate((75, 70, 70)))
    bias = np.where(np.arange(70) <= np.arange(75)[:, None] - BLIND, 0, -INF).astype(wide)
    return q, k, v, bias, np.array(0.75, wide), np.empty((75, 16), dtype), np.empty(75, wide) if has_lse else None


def spellings(common):
    """All of them, shuffled. Only the first few are not exhaustive."""
    every = list(itertools.product(MASKS, WEIGHTS, ENDINGS, WALKS, [False, True]))
    order = np.random.default_rng(0).permutation(len(every))
    return [pytest.param(*every[x], marks=[pytest.mark.exhaustive] * (i >= common)) for i, x in enumerate(order)]


def check(array, has_lse, **constants):
    assert_matches_differences(attend, *arguments(np.float64, has_lse), **constants)
    exact = derived(attend, arguments(np.float64, has_lse), **constants)[2]
    found = derived(attend, arguments(np.float16, has_lse), array, **constants)[2]
    assert not found["q"][:BLIND].any()
    for name, x in found.items():
        assert np.linalg.norm(x - exact[name]) <= 0.01 * max(np.linalg.norm(exact[name]), 3), name


@pytest.mark.parametrize(("mask", "weights", "ending", "walks", "has_lse"), spellings(16))
def test_simulated(mask, weights, ending, walks, has_lse):
    check(np.asarray, has_lse, mask=mask, weights=weights, ending=ending, walks=walks)


@pytest.mark.gpu
@pytest.mark.parametrize(("mask", "weights", "ending", "walks", "has_lse"), spellings(1)[:24])
def test_compiled(mask, weights, ending, walks, has_lse):
    check(ct.to_device, has_lse, mask=mask, weights=weights, ending=ending, walks=walks)


@pytest.mark.parametrize(
    ("mask", "weights", "ending", "walks"),
    [
        ("added", "shifted", "zero", "stopped"),
        ("scaled after", "mended", "floor", "stopped"),
        ("added", "cleaned", "one", "whole"),
        ("chosen", "finite", "one", "stopped"),
        ("chosen", "masked again", "epsilon", "whole"),
        ("loaded", "floored", "reciprocal", "in two"),
    ],
)
def test_each_walk_is_blocked_afresh_and_only_statistics_are_saved(mask, weights, ending, walks):
    constants = {"mask": mask, "weights": weights, "ending": ending, "walks": walks}
    gradient = attend.gradient(*arguments(np.float16, False), wrt=["q", "k", "v"], **constants)
    assert sum("d_k_d_v_d_q" in name for name in gradient.kernels) == 1 + (walks == "in two")
    assert "attend_replay" not in gradient.kernels and not any("acc" in name for name in gradient.saved)


def test_an_output_that_owes_nothing_to_an_operand_needs_no_kernel():
    args = arguments(np.float64, has_lse=True)
    constants = {"mask": "chosen", "weights": "shifted", "ending": "one", "walks": "whole"}
    gradient = attend.gradient(*args, wrt=["v"], of=["lse"], **constants)
    assert not gradient.kernels and not gradient(*args, np.ones(75))["v"].any()


def test_float16_values_beside_a_huge_reciprocal():
    check(np.asarray, False, mask="chosen", weights="sigmoid", ending="floored reciprocal", walks="whole")


def log_sum(a, b):
    safe = ct.where((top := ct.maximum(a, b)) == -INF, 0, top)
    return safe + ct.log(ct.exp(a - safe) + ct.exp(b - safe))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, gain: ct.exp(ct.scan(log_sum, x * gain, S)) + ct.reduce(log_sum, x, S),
        lambda x, gain: gain * ct.tanh(x / gain),
        lambda x, gain: (p := ct.where(ct.isinf(z := x - x.max(S)), 0.05, ct.exp(z))) / p.sum(S),
        lambda x, gain: ct.where((z := x - x.max(S)) == -INF, -3, z) - ct.log(ct.exp(z).sum(S)),
        lambda x, gain: ct.where((z := x.take(S, 0) - x.max(S)) == -INF, 3, z) - ct.log(ct.exp(x - x.max(S)).sum(S)),
        lambda x, gain: 2 ** (x * gain) + ct.expm1(x / gain),
    ],
)
def test_other_functions_of_masked_scores(function):
    @ct.kernel(x=ct.read(Q, S), gain=ct.read(), y=ct.write(Q, S))
    def rows(x, gain, y):
        for block in ct.blocks({Q: 8}):
            y[block] = function(x[block], gain[...])

    x = np.where(np.arange(12) < 3, -INF, normal(10, 12))
    assert_matches_differences(rows, x, np.array(0.7), np.empty_like(x))


@pytest.mark.torch
def test_a_sink_of_minus_infinity_gets_nothing_through_the_lse_of_an_empty_row():
    torch = pytest.importorskip("torch")
    leaves = [torch.tensor(normal(1, 2, n, 16, dtype=np.float16)) for n in (70, 40, 40)] + [torch.tensor([-INF, 0.3])]
    q, k, v, sinks = (x.requires_grad_() for x in leaves)
    results = ct.ops.attention(q, k, v, causal=True, sinks=sinks, return_lse=True)
    found = torch.autograd.grad(results, leaves, [torch.ones_like(x) for x in results])
    assert all(x.isfinite().all() for x in found) and found[3][0] == 0 and found[3][1] != 0
