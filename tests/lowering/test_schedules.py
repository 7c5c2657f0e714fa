"""A schedule changes speed, never meaning: each gives the same result or is refused by name.

One matmul and one attention run under a set of settings that has every pair of values that can go together.
"""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cutile as ct
from cutile.lowering.pipeline import lower
from cutile.simulator.checker import bound, results_of
from cutile.simulator.interpreter import Machine
from tests.support.pipelines import D, E, K, M, N, Q, S, after_each_pass, normal

FACTORS = {
    "delivery": ("sync", "async", "bulk", "tma"),
    "prefetch": (None, "slots", "registers"),
    "depth": (1, 2, 3),
    "producer": (False, True),
    "cluster": (False, True),
    "split": (1, 3, "stream"),
    "sequential": (False, True),
}


def clashes(field, values, other, others):
    return [((field, x), (other, y)) for x in values for y in others]


NOT_TMA, NOT_SYNC = FACTORS["delivery"][:-1], FACTORS["delivery"][1:]
CLASHES = [
    *clashes("producer", [True], "prefetch", ["slots", "registers"]),
    *clashes("sequential", [True], "cluster", [True]),
    *clashes("cluster", [True], "delivery", NOT_TMA),
]
# Attention fills its queries once, so it prefetches in slots instead.
REGISTER_CLASHES = [
    *clashes("prefetch", ["registers"], "delivery", NOT_SYNC),
    *clashes("prefetch", ["registers"], "depth", [3]),
]


def covering(clashing):
    """Greedily, the settings with no clash that hold the most pairs not yet held."""
    every = itertools.product(*([(field, value) for value in values] for field, values in FACTORS.items()))
    allowed = [row for row in every if not any(a in row and b in row for a, b in clashing)]
    pairs = {row: set(itertools.combinations(row, 2)) for row in allowed}
    lacking = set().union(*pairs.values())
    while lacking:
        row = max(allowed, key=lambda row: len(pairs[row] & lacking))
        lacking -= pairs[row]
        yield dict(row)


def matmul(a, b, stop, out, *, rows, size):
    for block in ct.blocks({M: rows, N: 32}):
        acc = ct.zeros(block.shape(M, N))
        for step in block.walk({K: size}, stop=stop):
            acc += ct.dot(a[step], b[step], over=K)
        out[block] = acc


def merged(a, b):
    top = ct.maximum(a.top, b.top)
    x, y = ct.exp(a.top - top), ct.exp(b.top - top)
    return {"top": top, "total": a.total * x + b.total * y, "acc": a.acc * x + b.acc * y}


def attention(q, k, v, stop, out, *, rows, size):
    for block in ct.blocks({Q: rows}):
        top, total, acc = ct.full(block.shape(Q), -1e30), ct.zeros(block.shape(Q)), ct.zeros(block.shape(Q, E))
        for step in block.walk({S: size}, stop=stop, merge=merged):
            scores = ct.dot(q[step], k[step], over=D) * 0.25
            new_top = ct.maximum(top, scores.max(S))
            weights, decay = ct.exp(scores - new_top), ct.exp(top - new_top)
            total = total * decay + weights.sum(S)
            acc = acc * decay + ct.dot(weights.astype(v.dtype), v[step], over=S)
            top = new_top
        out[block] = acc / ct.maximum(total, 1e-30)


def softmax_of_products(q, k, v):
    weights = np.exp(q @ k.T * 0.25)
    return weights @ v / np.maximum(weights.sum(1, keepdims=True), 1e-30)


class Trial:
    """A kernel under some settings. Bulk copies cannot feed the tensor cores, so they bring float32."""

    def __init__(self, function, delivery=None, cluster=False, sequential=False, **fields):
        self.dtype, self.rows, self.size = (ct.float32, 64, 8) if delivery == "bulk" else (ct.float16, 128, 32)
        self.function, self.depth, self.blocks = function, fields.get("depth", 1), 2 if cluster else 1
        self.keywords = {"rows": self.rows, "size": self.size}
        operands = {"a": (M, K), "b": (K, N)} if function is matmul else {"q": (Q, D), "k": (S, D), "v": (S, E)}
        rows, columns = (M, N) if function is matmul else (Q, E)
        specs = {name: ct.read(*axes, delivery=delivery) for name, axes in operands.items()}
        fields |= {"cluster": {rows: 2} if cluster else {}, "sequential": ["block"] if sequential else None}
        self.kernel = ct.kernel(**specs, out=ct.write(rows, columns))(function).with_schedule(ct.Schedule(**fields))

    def calls(self):
        """For each trip count, the arguments and the result. The last step is short, and NaN lies past the stop."""
        height, length = self.blocks * self.rows + 11, (2 * self.depth + 1) * self.size - self.size // 2
        for trips in range(2 * self.depth + 2):
            stop = max(trips * self.size - 5, 0)
            if self.function is matmul:
                inputs = normal(height, length, dtype=self.dtype), normal(length, 24, dtype=self.dtype)
                walked = inputs[0].T, inputs[1]
            else:
                inputs = [normal(*shape, dtype=self.dtype) for shape in ((height, 16), (length, 16), (length, 16))]
                walked = inputs[1:]
            x, y = (array[:stop].astype(np.float64) for array in walked)
            expected = x.T @ y if self.function is matmul else softmax_of_products(inputs[0], x, y)
            for array in walked:
                array[stop:] = np.nan
            yield trips, [*inputs, stop, np.full(expected.shape, np.nan, np.float32)], expected

    def require(self, found, expected, context):
        rounds_weights = self.function is attention and self.dtype is ct.float16
        assert_allclose(found, expected, atol=2e-3 if rounds_weights else 1e-4, rtol=0, err_msg=context)


def named(value):
    if isinstance(value, dict):
        return "-".join(field if x is True else f"{field}={x}" for field, x in value.items() if x)
    return getattr(value, "__name__", None)


COVERING = [(matmul, row) for row in covering(CLASHES + REGISTER_CLASHES)]
COVERING += [(attention, row) for row in covering(CLASHES)]


@pytest.mark.parametrize("sweep", ["sampled", pytest.param("whole", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("function", "settings"), COVERING, ids=named)
def test_after_every_pass(function, settings, sweep):
    """There are tiles for two clusters. One takes both, or else three stream through their steps.

    When sampled, the last form runs at every trip count, and the others at the least that goes round the ring.
    """
    trial, forms = Trial(function, **settings), None
    processors = trial.blocks * (3 if settings["split"] == "stream" else 1)
    for trips, arguments, expected in trial.calls():
        ir, values, extents = bound(trial.kernel, arguments, trial.keywords)
        forms = forms or [("tracing", ir), *after_each_pass(ir)]
        every_form = sweep == "whole" or trips == trial.depth + 1
        for seed, (name, form) in list(enumerate(forms))[0 if every_form else -1 :]:
            (found,) = results_of(form, values, extents, Machine(seed, processors)).values()
            trial.require(found, expected, f"{trips} trips, after {name}")


@pytest.mark.gpu
@pytest.mark.parametrize(("function", "settings"), COVERING, ids=named)
def test_compiled(function, settings):
    trial = Trial(function, **settings)
    for trips, arguments, expected in trial.calls():
        placed = [ct.to_device(x) if isinstance(x, np.ndarray) else x for x in arguments]
        trial.kernel(*placed, **trial.keywords)
        trial.require(placed[-1].numpy(), expected, f"{trips} trips")


REFUSED = [(matmul, dict(pair)) for pair in CLASHES + REGISTER_CLASHES] + [(attention, dict(x)) for x in CLASHES]


@pytest.mark.parametrize(("function", "settings"), REFUSED, ids=named)
def test_a_clash_is_refused_by_name(function, settings):
    trial = Trial(function, **settings)
    _, arguments, _ = next(trial.calls())
    with pytest.raises(ct.TileError, match=f"the schedule sets {next(iter(settings))}=") as caught:
        lower(trial.kernel.trace(*arguments, **trial.keywords).ir)
    assert caught.value.location.file == __file__
