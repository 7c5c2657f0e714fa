"""The cost estimator: what it reads off a kernel, and how its estimates stand beside an H100's times."""

import json

import numpy as np
import pytest

import cutile as ct
from benchmarks import kernels
from cutile.lowering.cost.estimator import estimate
from cutile.lowering.cost.profile import Profile
from tests.support import ROOT, pipelines

B, M, K = ct.axes("B M K")


def work_of(kernel, *args, **keywords):
    ir, arguments, extents = kernel.bind(*args, **keywords)
    return Profile(ir).work(extents, arguments)


def product(m, n, k, tile=None, **schedule):
    arrays = (np.empty(shape, ct.bfloat16.numpy) for shape in [(m, k), (k, n), (m, n)])
    return work_of(kernels.matmul.with_schedule(ct.Schedule(**schedule)), *arrays, **tile or {})


def attention(length, dim, heads):
    q = np.empty((1, heads, length, dim), ct.bfloat16.numpy)
    return work_of(kernels.attention, q, q, q, np.empty_like(q), 0.1)


def test_a_step_has_the_products_and_the_copies_of_its_tiles():
    work = product(4096, 1024, 1000)
    _, step = work.phases
    assert work.grid == {"M": 32, "N": 4} and (step.steps, step.along) == (16, {"K"})
    assert sum(x.cycles for x in step.demands if x.unit == "tensor cores") == 1024
    found = {x.name: (x.way, x.bytes, x.multicast, x.footprint) for x in step.transfers}
    assert found == {"a": ("tma", 16384, {"N"}, 4096 * 2000), "b": ("tma", 32768, {"M"}, 1024 * 2000)}


@pytest.mark.parametrize("tile", [(128, 256, 64), (128, 96, 128), (64, 64, 64), (192, 192, 64)])
@pytest.mark.parametrize("split", [None, "fill"])
def test_retiled_work_is_that_of_the_kernel_traced_with_those_tiles(tile, split):
    schedule, shape = ct.Schedule(cluster={"M": 2}, split=split), (1100, 600, 8192)
    traced = product(*shape, dict(zip(["bm", "bn", "bk"], tile, strict=True)), cluster={"M": 2})
    retiled = product(*shape, {"bn": 128}).retiled(dict(zip("MNK", tile, strict=True)))
    assert retiled.resolved.warpgroups == traced.resolved.warpgroups
    assert estimate(retiled, schedule).cycles == pytest.approx(estimate(traced, schedule).cycles, rel=0.001)


def test_a_causal_walk_takes_half_the_steps():
    steps = attention(4096, 128, 8).phases[1]
    assert (steps.steps, steps.most) == (16.5, 32)


def test_bounds_in_the_data_are_read_if_it_is_at_hand():
    @ct.kernel(x=ct.read(B, K), lengths=ct.read(B), out=ct.write(B))
    def sums(x, lengths, out):
        for block in ct.blocks({B: 1}):
            total = ct.zeros({})
            for step in block.walk({K: 128}, stop=lengths[block]):
                total += x[step].sum(K)
            out[block] = total

    ir, arguments, extents = sums.bind(np.empty((2, 1280), np.float32), np.int32([128, 300]), np.empty(2, np.float32))
    known, guessed = Profile(ir).work(extents, arguments), Profile(ir).work(extents)
    assert (known.phases[1].steps, known.phases[1].most, known.guessed) == (2, 3, False)
    assert (guessed.phases[1].steps, guessed.guessed) == (10, True)


def test_one_tile_more_than_a_wave_costs_a_wave():
    full, over = (estimate(product(128 * rows, 256, 4096, cluster={})) for rows in (132, 133))
    assert (full.share, over.share) == (1, 2) and over.filled < 0.51 < 0.99 < full.filled


def test_merging_a_split_takes_microseconds():
    split = estimate(product(128, 128, 4096, {"bn": 128}, split=2))
    assert 3e-6 < sum(cost.cycles for cost in split.costs if cost.cause == "merging") / 1.755e9 < 7e-6


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: product(4096, 4096, 4096), "tensor cores"),
        (lambda: product(16, 8448, 8192, {"bm": 16, "bn": 64}), "DRAM"),
        (lambda: product(4096, 4096, 4096, {"bm": 64, "bn": 64}), "L2"),
        (lambda: product(2048, 2048, 1025), "fills"),
        (lambda: product(4096, 4096, 4096, depth=1), "ring depth"),
        (lambda: work_of(pipelines.softmax, *np.empty((2, 8192, 1024), np.float32)), "DRAM"),
    ],
)
def test_what_bounds_a_call(make, cause):
    assert estimate(make()).bound.cause == cause


_CUBE, _LONG = (4096, 4096, 4096), (512, 512, 32768, {"bn": 128})
MEASURED = {
    "4096x4096x4096-default": lambda: product(*_CUBE),
    "4096x4096x4096-depth=3": lambda: product(*_CUBE, depth=3),
    "4096x4096x4096-pingpong=True": lambda: product(*_CUBE, {"bn": 128}, pingpong=True),
    "512x512x32768-split=4": lambda: product(*_LONG, split=4),
    "512x512x32768-split=fill": lambda: product(*_LONG, split="fill"),
    "512x512x512-sequential=[block]": lambda: product(512, 512, 512, sequential=["block"]),
    "4096x128-causal": lambda: attention(4096, 128, 64),
}


def test_stream_k_loses_what_tiles_share_in_the_l2():
    filled, streamed = (estimate(product(*_LONG, split=split)) for split in ("fill", "stream"))
    assert streamed.bound.cause == "DRAM" and streamed.cycles > 1.8 * filled.cycles


@pytest.mark.parametrize("label", MEASURED)
def test_estimates_are_near_the_times_on_an_h100(label):
    rows = map(json.loads, (ROOT / "benchmarks/h100.jsonl").read_text().splitlines())
    times = [row["seconds"]["cutile"] for row in rows if row["label"] == label]
    assert estimate(MEASURED[label]()).seconds == pytest.approx(times[-1], rel=0.3)


@pytest.mark.parametrize("name", pipelines.NAMES)
def test_every_kind_of_kernel_has_an_estimate(name):
    kernel, arguments, keywords = pipelines.case(name)
    found = estimate(work_of(kernel, *arguments, **keywords))
    assert 0 < found.bound.cycles < found.cycles < 1e6 and found.tensor_busy < 1
