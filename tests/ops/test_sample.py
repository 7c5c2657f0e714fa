"""`ops.sample`: the tokens that it may give, and how often, against float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import cutile as ct
from cutile.ops import _sample
from tests.ops.running import run, seldom_compiled
from tests.support.yardstick import random, wide


def distribution(logits, temperature=1.0, top_k=None, top_p=1.0):
    order = np.argsort(-wide(logits), stable=True)[: top_k or None]
    weights = np.exp((wide(logits)[order] - wide(logits)[order[0]]) / temperature)
    weights *= weights.cumsum() - weights < top_p * weights.sum()
    return np.bincount(order, weights / weights.sum(), len(logits))


def assert_drawn_from(tokens, expected):
    """No token is impossible, and none's count, nor that of the rare ones together, is as unlikely as 5 sigma."""
    counts, mean = np.bincount(tokens, minlength=len(expected)), expected * len(tokens)
    assert not counts[expected == 0].any()
    counts, mean = (np.append(x[mean > 0], x[mean < 2].sum()) for x in (counts, mean))
    deviance = 2 * (counts * np.log(counts.clip(1) / mean.clip(1e-300)) - counts + mean)
    assert deviance.max() <= 25


def scattered(width, dtype):
    """Twelve likely tokens, with ties and at the edges of groups and steps, and a tail of which some are masked."""
    logits = random(width, dtype=np.float32) - 14
    logits[5:300:3] = -np.inf
    logits[[0, 127, 128, 700, 701, 702, 4095, 4096, 4099, 4500, -2, -1]] = [1, 2, 0, 1, 1, 2.5, -1, 1, 0.5, 1, 2, 1.5]
    return (logits - 3).astype(dtype)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"temperature": 0.7, "top_k": 6, "top_p": 0.9}, bfloat16),
        ({"top_p": 0.6}, np.float16),
        ({"top_k": 5, "temperature": 3}, np.float64),
        pytest.param({"top_k": 200, "temperature": 4}, bfloat16, marks=pytest.mark.exhaustive),
        ({}, np.float32),
    ],
    ids=str,
)
@seldom_compiled
def test_frequencies(backend, options, dtype):
    logits = scattered(5003, dtype)
    tokens = run(backend, ct.ops.sample, np.tile(logits, (300, 1)), seed=2**40 + 1, **options)
    assert tokens.shape == (300,) and tokens.dtype == np.int32
    assert_drawn_from(tokens, distribution(logits, **options))


@pytest.mark.parametrize("dtype", [pytest.param(np.float32, marks=pytest.mark.exhaustive), bfloat16])
def test_options_for_each_row(backend, dtype, monkeypatch):
    """The sixth best token is one of five ties, so the mass that `top_k` keeps counts only two of them."""
    monkeypatch.setattr(_sample, "_USUAL_TOP_K", 4)  # so that some rows are sorted and others not
    monkeypatch.setattr(_sample._SAMPLES, "plans", {})
    logits, settings = scattered(5003, dtype), [(1, 6, 0.86), (2, 0, 0.01), (0, 3, 1), (1.5, 2, 1)]
    temperature, top_k, top_p = np.float32(settings).repeat(counts := [60, 3, 3, 20], 0).T
    options = {"temperature": temperature, "top_k": top_k.astype(np.int64), "top_p": top_p, "seed": np.arange(86)}
    tokens = run(backend, ct.ops.sample, np.tile(logits, (86, 1)), **options)
    for own, (heat, *filters) in zip(np.split(tokens, np.cumsum(counts)), settings, strict=False):
        expected = distribution(logits, heat or 1e-9, *filters)
        assert_drawn_from(own, expected)
        assert set(own) == set(np.flatnonzero(expected))


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}], ids=str)
@pytest.mark.parametrize("width", [1, 300, 9001])
def test_greedy_gives_the_first_of_the_best(width, options):
    logits = random(2, 3, width).round()
    logits[0, 0, -1], logits[0, 1], logits[1, 2, 0] = np.inf, -np.inf, np.nan
    expected = wide(logits).argmax(-1)
    expected[0, 1] = expected[1, 2] = -1
    assert ct.ops.sample(logits, seed=5, **options).tolist() == expected.tolist()


def test_a_seed_decides(pretend):
    flat = np.zeros((6, 1000), np.float32)
    logits = pretend.array(flat)
    first, other, again = (ct.ops.sample(logits, seed=seed).numpy().tolist() for seed in (1, 2**35, 1))
    assert first == again != other and len(set(first)) == 6
    assert ct.ops.sample(flat, seed=np.array(1)).tolist() == first
    assert ct.ops.sample(flat, seed=np.int32([7, 1, 1, 1, 1, 1]))[1:].tolist() == first[:1] * 5
    assert ct.ops.sample(flat[0], seed=1).item() == first[0] and ct.ops.sample(flat[:0], seed=1).shape == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": np.zeros((2, 0))}, "with 1 to"),
        ({"logits": np.zeros((2, 5), np.int32)}, "logits holds int32"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": np.ones(3)}, r"one for each row, of shape \(2,\)"),
        ({"top_k": 0}, "top_k is 0"),
        ({"top_k": np.ones(2)}, "top_k holds float64"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"seed": 0.5}, "seed is 0.5"),
        ({"seed": 2**63}, "fits int64"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ct.TileError, match=message):
        ct.ops.sample(**{"logits": np.zeros((2, 5)), "seed": 0} | change)
