"""Walks of any shape, whose first products feed running sums, give exactly what NumPy gives when they are pipelined."""

import random
from typing import NamedTuple

import numpy as np
import pytest

import cutile as ct
from cutile import Module
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from cutile.simulator import Fault, check
from tests.support.pipelines import ordering_ops, without
from tests.test_random_kernels import seeds

Q, S, D, L = ct.axes("Q S D L")
STEP, KEYS = 32, 300
SPANS = np.int32(
    [[0, 0], [40, 107], [9, 9], [290, 400], [7, 3], [400, 500], [128, 192], *[[5, 5]] * 11, [-9, 1], [3, 3]]
)
STARTS = np.int32([256, -32, 288, 300, 0, 96, 320])


def plain(block, table, step):
    for each in block.walk({S: STEP}, stop=table[block.at({L: 1})]):
        step(each)


def even(block, table, step):
    for _ in block.walk({L: 1}, stop=3):
        for each in block.walk({S: STEP}, stop=70):
            step(each)


def tiled(block, table, step):
    for tile in block.walk({S: 4 * STEP}):
        for each in tile.walk({S: STEP}):
            step(each)


def listed(block, table, step):
    for entry in block.walk({L: 1}):
        for each in entry.walk({S: STEP}, start=table[entry], stop=table[entry] + STEP):
            step(each)


def ragged(block, table, step):
    for entry in block.walk({L: 2}):
        start, stop = (table[block.at({L: entry.start(L) + side})] for side in (0, 1))
        for each in block.walk({S: STEP}, start=start, stop=stop):
            step(each)


def branched(block, table, step):
    for each in block.walk({S: STEP}):
        ct.when(table[block.at({L: each.start(S) // STEP})] > 0)(lambda each=each: step(each))


def three_deep(block, table, step):
    for _ in block.walk({L: 1}, stop=2):
        ragged(block, table, step)


# Each walk's table, and the spans of keys that it visits.
WALKS = {
    plain: ([0, 203], [(0, 203)]),
    even: ([0] * 4, [(0, 70)] * 3),
    tiled: ([0], [(0, KEYS)]),
    listed: (STARTS, [(start, start + STEP) for start in STARTS]),
    ragged: (SPANS.ravel(), SPANS),
    branched: ([0, 1, 0, 0, 1, 1, 0, 0, 0, 1], [(32, 64), (128, 192), (288, 320)]),
    three_deep: (SPANS.ravel(), [*SPANS, *SPANS]),
}
SCHEDULES = [{}, {}, {}, {"depth": 1}, {"depth": 2}, {"depth": 3}, {"blocks": 1}, {"warpgroups": 1}]
SCHEDULES += [{"producer": False}, {"pingpong": True, "blocks": 1}, {"overlap": False}]


class Shape(NamedTuple):
    """The scores are `leads` products, and each sum takes its values from "k" or "v", after its sign has `flipped`."""

    walk: object = plain
    leads: int = 1
    values: str = "v"
    flipped: bool = True
    biased: bool = False

    def kernel(self, **schedule):
        specs = {name: ct.read(axis, D) for name, axis in zip("qkv", (Q, S, S), strict=True)}

        @ct.kernel(**specs, bias=ct.read(Q, S), table=ct.read(L), out=ct.write(Q, D))
        def chained(q, k, v, bias, table, out):
            for block in ct.blocks({Q: 128}):
                sums = [ct.zeros(block.shape(Q, D)) + number for number in range(len(self.values))]

                def step(at, sums=sums):
                    scores = ct.dot(q[at], k[at], over=D)
                    scores = scores + ct.dot(q[at], v[at], over=D) if self.leads == 2 else scores
                    scores = scores + (bias[at] if self.biased else 1.0)
                    weights = ct.minimum(ct.maximum(scores, -2.0), 2.0).astype(ct.float16)
                    for i, name in enumerate(self.values):
                        old = -sums[i] if self.flipped else sums[i]
                        sums[i] = old + ct.dot(weights, {"k": k, "v": v}[name][at], over=S)

                self.walk(block, table, step)
                out[block] = sums[0] + 2 * sums[1] if sums[1:] else sums[0]

        return chained.with_schedule(ct.Schedule(**schedule))

    def arguments(self, table=None):
        numbers, shapes = np.random.default_rng(0), [(300, 64), (KEYS, 64), (KEYS, 64), (300, KEYS + 4)]
        q, k, v, bias = (numbers.integers(-1, 2, shape).astype(np.float16) for shape in shapes)
        table = np.int32(WALKS[self.walk][0] if table is None else table)
        return [q, k, v, bias[:, :KEYS], table, np.zeros(q.shape, np.float32)]

    def expected(self, spans=None):
        q, k, v, bias = (x.astype(np.float32) for x in self.arguments()[:4])
        sums = [q * 0 + number for number in range(len(self.values))]
        for start, stop in np.clip(WALKS[self.walk][1] if spans is None else spans, 0, KEYS):
            for at in (slice(first, min(first + STEP, stop)) for first in range(start, stop, STEP)):
                scores = (bias[:, at] if self.biased else 1) + sum(q @ keys[at].T for keys in (k, v)[: self.leads])
                parts = [np.clip(scores, -2, 2) @ {"k": k, "v": v}[name][at] for name in self.values]
                sums = [part + (-old if self.flipped else old) for old, part in zip(sums, parts, strict=True)]
        return sums[0] + 2 * sums[1] if sums[1:] else sums[0]

    def lowered(self, **schedule):
        return lower(self.kernel(**schedule).bind(*self.arguments())[0])


def random_case(seed):
    rng = random.Random(seed)
    values, flipped, biased = rng.choice(["v", "v", "k", "kv"]), rng.random() < 0.6, rng.random() < 0.3
    shape = Shape(list(WALKS)[seed % len(WALKS)], rng.choice([1, 1, 2]), values, flipped, biased)
    print(shape, schedule := rng.choice(SCHEDULES))
    return shape, shape.kernel(**schedule)


def steady_loop(kernel):
    loops = [loop for loop in find(kernel, "stage.for") if any(op.name == "hopper.wgmma" for op in loop.body.ops)]
    return next(loop for loop in loops if not loop.get("edge"))


@pytest.mark.parametrize("seed", seeds(21, 200))
def test_simulated_and_checked(seed):
    shape, kernel = random_case(seed)
    assert not any(kernel.check(*shape.arguments()).errors.values())
    kernel(*(arguments := shape.arguments()))
    np.testing.assert_array_equal(arguments[-1], shape.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(7, 50))
def test_compiled(seed):
    shape, kernel = random_case(seed)
    q, k, v, bias, table, out = shape.arguments()
    bias = ct.to_device(bias.base)[:, :KEYS]
    kernel(*(arguments := [*map(ct.to_device, (q, k, v)), bias, ct.to_device(table), ct.to_device(out)]))
    np.testing.assert_array_equal(arguments[-1].numpy(), shape.expected())
    used = kernel.trace(*arguments).compile().resources
    assert used.spills or not used.serialised_wgmma, used


@pytest.mark.parametrize("walk", [plain, listed, ragged, branched], ids=lambda walk: walk.__name__)
def test_a_walk_with_no_step(walk):
    shape = Shape(walk, values="kv")
    arguments = shape.arguments([-64] * 4)
    assert not any(shape.kernel(blocks=1).check(*arguments).errors.values())
    shape.kernel()(*arguments)
    np.testing.assert_array_equal(arguments[-1], shape.expected(np.zeros((0, 2), int)))


OVERLAPPED = {walk.__name__: Shape(walk) for walk in WALKS}
OVERLAPPED |= {
    "keys as values": Shape(values="k"),
    "no rescale": Shape(flipped=False),
    "two of each": Shape(leads=2, values="kv"),
    "bias": Shape(biased=True),
}


@pytest.mark.parametrize("name", OVERLAPPED)
def test_the_work_between_products_runs_under_them(name):
    """A step waits for the last one's sums only after that work, issues all its products, and waits for the first."""
    shape = OVERLAPPED[name]
    ops = [op for op in steady_loop(shape.lowered()).body.ops if op.name.startswith(("hopper.wgmma", "stage.anchor"))]
    issued = [op.get("pending", op.name) for op in ops if op.name != "stage.anchor"]
    assert ops[0].name == "stage.anchor"
    assert issued == [0, *["hopper.wgmma"] * (shape.leads + len(shape.values)), len(shape.values)]


@pytest.mark.parametrize("name", ["listed", "keys as values"])
def test_each_deletion_from_a_pipelined_step_is_caught(name):
    """But for the turns, which are only for speed."""
    kernel, arguments = OVERLAPPED[name].lowered(blocks=1, depth=3), OVERLAPPED[name].arguments()
    victims = [op for op in ordering_ops(steady_loop(kernel)) if op.name != "hopper.meet"]
    assert len(victims) >= 4
    for seed, victim in enumerate(victims):
        with pytest.raises(Fault):
            check(Module(without(kernel, victim)), arguments, seed=seed, processors=1)
