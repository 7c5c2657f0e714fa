"""Deleting any one wait, arrival, fence or barrier from a lowered kernel is a fault that the checker finds.

An emulator that runs the compiled mutant finds it too, unless it is of a kind that the emulator does not model.
"""

import re

import numpy as np
import pytest

import cutile as ct
from cutile import Module
from cutile.lowering.analysis.ir import constant_of, find
from cutile.lowering.pipeline import lower
from cutile.runtime.launch import workspace
from cutile.simulator import Fault, check
from cutile.simulator.checker import results_of
from cutile.simulator.interpreter import Machine
from examples import causal_attention, matmul
from tests.support import pipelines
from tests.support.pipelines import ordering_ops, without

# With one step in each tile, only the wait for Q's slot holds the producer back, and only the first fill's fence
# stands before the product. With no step, Q's slot is freed before the walk.
FURTHER_CALLS = {
    "attention": [pipelines.attention_case(keys=keys).arguments for keys in (20, 0)],
    "by syncs": [pipelines.matmul_case(200, 264, 56).arguments],
    "latent": [pipelines.latent_case(keys=300).arguments],  # whose last step stops at the array's edge
}
PIPELINES = [
    "two buffers to store from",
    "cluster",
    "pingpong",
    "threads",
    "cp.async",
    "attention",
    "no producer",
    "by syncs",
    "split",
    "read by threads",
]
SOURCES = {pipelines.__file__, causal_attention.__file__, matmul.__file__}


def fault_in(kernel, calls, seed=0):
    try:
        for arguments in calls:
            check(Module(kernel), arguments, seed=seed, processors=1)
    except Fault as fault:
        return fault
    return None


def is_turn(op):
    """Those within a step are only for speed. Each warpgroup has its own barrier for them."""
    return op.name == "hopper.meet" and constant_of(op.operands[0]) is None


def calls_of(name):
    return [pipelines.case(name).arguments, *FURTHER_CALLS.get(name, ())]


@pytest.mark.parametrize("name", PIPELINES)
def test_each_deletion_is_caught(name):
    kernel, calls = pipelines.case(name).lowered(), calls_of(name)
    victims = ordering_ops(kernel)
    assert len(victims) >= 7 and fault_in(kernel, calls) is None
    for seed, victim in enumerate(victims):
        fault = fault_in(without(kernel, victim), calls, seed)
        assert fault is not None, f"op {seed}, {victim.name} {victim.attributes}, can be deleted unnoticed"
        assert fault.location.file in SOURCES


@pytest.mark.parametrize("name", ["backward", "latent"])
def test_each_deletion_from_a_step_of_several_products_is_caught(name):
    """But for the wait that frees `d_out`: its next fill follows that of `q`, which is freed after a later wait.

    Turns are only for speed, and one can stand in for the sync before it, so they are taken out first.
    """
    kernel, calls = pipelines.case(name).lowered(), calls_of(name)
    kernel = without(kernel, *filter(is_turn, ordering_ops(kernel)))
    walk = next(loop for loop in find(kernel, "stage.for") if any(op.name == "hopper.wgmma" for op in loop.body.ops))
    victims = [op for op in ordering_ops(walk) if op.get("pending") != 2]
    assert len(victims) >= 7 and fault_in(kernel, calls) is None
    for seed, victim in enumerate(victims):
        assert fault_in(without(kernel, victim), calls, seed), f"op {seed}, {victim.name}, can be deleted unnoticed"


@pytest.mark.parametrize(
    ("name", "victim"),
    [("by syncs", "stage.publish"), ("read by threads", "stage.release"), ("owned by warps", "stage.put")],
)
def test_the_stage_level_has_the_same_faults(name, victim):
    ir, arguments, extents = pipelines.case(name).bound()
    kernel = lower(ir, "stage")
    with pytest.raises(Fault) as caught:
        results_of(without(kernel, *find(kernel, victim)), arguments, extents, Machine())
    assert caught.value.kind == ("race" if victim == "stage.publish" else "deadlock")


def test_the_overrun_path_is_among_the_mutants():
    case = pipelines.case("attention")
    report = check(Module(case.lowered()), case.arguments)
    assert any(op.name == "hopper.clear" and op not in report.unreached for op in report.lowered.body.walk())


def test_a_phase_has_ended_for_one_who_knows_of_all_its_arrivals():
    """With two masked steps, the producer's wait for a slot of V tells it that the next slot of K is free as well."""
    case = pipelines.attention_case(depth=2, strip=1)  # the tile with no steady step comes first
    kernel = case.lowered()
    wait = [op for op in find(kernel, "hopper.wait") if op.operands[0].name == "k_empty"][-1]
    assert wait not in check(Module(kernel), case.arguments).unreached
    assert fault_in(without(kernel, wait), [case.arguments]) is None


def turns(kernel):
    found = [op for op in ordering_ops(kernel) if op.name == "hopper.meet"]
    assert len(found) == 3
    return found


def test_the_turns_of_attention_are_only_for_speed():
    case = pipelines.case("attention")
    kernel = case.lowered()
    turnless, first = Module(without(kernel, *turns(kernel))), Module(case.bound()[0])
    assert check(turnless, case.arguments, against=first).errors["out"] < 0.02


@pytest.mark.parametrize("seed", range(3))
def test_the_turns_of_pingpong_are_needed(seed):
    case = pipelines.case("pingpong")
    kernel = case.lowered()
    assert fault_in(without(kernel, *turns(kernel)), [case.arguments], seed).kind in ("race", "deadlock")


# What the emulator does not model: the op whose deletion it misses, and what the checker says of that.
BLIND_SPOTS = {
    "the lanes of one warp": ("hopper.sync", "warp", "^race"),
    "an mbarrier's initialisation reaching TMA": ("hopper.fence", "barriers", "^missing fence"),
    "the proxy of cp.async": ("hopper.fence", "proxy", "^missing fence.*by cp.async"),
    "a TMA store that outlives its block": ("hopper.store_wait", None, "^early exit"),
    "the stream's previous kernel": ("hopper.depend", None, "^missing wait"),
    "order in global memory": ("hopper.meet", None, "^race.*before it is parked"),
    "which warps a numbered barrier has counted": ("hopper.meet", None, "^wrong count.*for the second time"),
}
# What the emulator may say of each kind of fault. Warps that are out of step show in several ways, whichever is first.
_OUT_OF_STEP = "race on shared byte|more arrivals than|deadlock"
COMPLAINTS = {
    "race": _OUT_OF_STEP,
    "wrong count": _OUT_OF_STEP,
    "deadlock": "deadlock",
    "missing fence": "missing proxy fence",
    "missing wait": "before the wgmma.wait_group|that an unfinished wgmma reads",
    "early exit": "exits without having waited",
}


def blind_spot(victim, fault):
    for spot, (name, of, pattern) in BLIND_SPOTS.items():
        if (victim.name, victim.get("of")) == (name, of) and re.search(pattern, fault.message, re.DOTALL):
            return spot
    return None


@pytest.fixture
def emulate(emulator, monkeypatch, capfd, tmp_path):
    """Gives the emulator's first complaint about some calls of a kernel, in three orders of its warps."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # it leaves a file there with each complaint

    def complaint(kernel, calls):
        monkeypatch.setattr(workspace, "_by_stream", {})  # a launch that is stopped leaves its counters as they are
        module = ct.Module(kernel.clone())
        for op in find(module.ir, "stage.processors"):  # as in the checks, one block takes all the tiles
            op.name, op.attributes = "tile.full", {"value": 1}
        for seed in "123":
            monkeypatch.setenv("HOPPER_EMU_SEED", seed)
            for arguments in calls:
                try:
                    module(*(ct.to_device(x) if isinstance(x, np.ndarray) else x for x in arguments))
                except Exception:  # its class depends on whether the DSL has been imported
                    if "hopper-emu:" not in (report := capfd.readouterr().err):
                        raise
                    return report
        return None

    return complaint


def require_agreement(emulate, kernel, victim, calls):
    """Returns the blind spot that the mutant lies in, if any."""
    mutant = without(kernel, victim)
    fault, complaint = fault_in(mutant, calls), emulate(mutant, calls)
    context = f"op {ordering_ops(kernel).index(victim)}, {victim.name} {victim.attributes}: {fault}\n{complaint}"
    assert fault is not None, context
    if spot := blind_spot(victim, fault):
        assert complaint is None, context
    else:
        assert re.search(COMPLAINTS[fault.kind], complaint or ""), context
    return spot


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PIPELINES)
def test_the_emulator_agrees_on_every_mutant(name, emulate, record_property):
    kernel, calls = pipelines.case(name).lowered(), calls_of(name)
    assert emulate(kernel, calls) is None
    for victim in ordering_ops(kernel):
        record_property("outcome", require_agreement(emulate, kernel, victim, calls) or "both report it")


SAMPLE = [
    ("cluster", "sync", {"of": "cluster"}, None),
    ("cluster", "wait", {}, None),
    ("cluster", "arrive", {"by": "warpgroup"}, None),
    ("cluster", "wgmma_wait", {"pending": 0}, None),
    ("pingpong", "meet", {"wait": True}, None),
    ("pingpong", "meet", {"wait": False}, None),
    ("pingpong", "store_commit", {}, None),
    ("threads", "fence", {"of": "proxy"}, None),
    ("threads", "store_wait", {"pending": 1}, None),
    ("cp.async", "arrive", {"by": "copies"}, None),
    ("cp.async", "fence", {"of": "proxy"}, "the proxy of cp.async"),
    ("attention", "wgmma_wait", {"pending": 1}, None),
    ("no producer", "arrive", {"by": "warp"}, None),
    ("by syncs", "sync", {"of": "block"}, None),
    ("split", "wait", {}, None),
    ("split", "meet", {}, "order in global memory"),
    ("read by threads", "wait", {}, None),
    ("read by threads", "fence", {"of": "barriers"}, "an mbarrier's initialisation reaching TMA"),
    ("read by threads", "sync", {"of": "warp"}, "the lanes of one warp"),
    ("read by threads", "depend", {}, "the stream's previous kernel"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "op_name", "attributes", "spot"), SAMPLE, ids=str)
def test_the_emulator_agrees(name, op_name, attributes, spot, emulate):
    kernel = pipelines.case(name).lowered()
    victim = next(op for op in find(kernel, f"hopper.{op_name}") if attributes.items() <= op.attributes.items())
    assert require_agreement(emulate, kernel, victim, calls_of(name)) == spot
