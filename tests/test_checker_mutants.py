"""Deleting any one wait, arrival, fence or barrier from a lowered kernel is a fault that the checker finds."""

import subprocess
import sys
from pathlib import Path

import pipelines
import pytest
from pipelines import ordering_ops, without

import cutile as ct
from cutile.lowering.pipeline import lower
from cutile.lowering.rewrite import find
from cutile.runtime import driver
from cutile.simulator import Fault, check
from cutile.simulator.checker import outputs_of
from cutile.simulator.interpreter import Machine

# With one step in each tile, only the wait for Q's slot holds the producer back, and only the first fill's fence
# stands before the product.
FURTHER_CALLS = {
    "attention": [pipelines.attention_case(keys=40).arguments],
    "by syncs": [pipelines.matmul_case(200, 264, 56).arguments],
}
PIPELINES = ["cluster", "pingpong", "threads", "cp.async", "attention", "no producer", "by syncs", "split"]


def fault_in(kernel, calls, seed=0):
    try:
        for arguments in calls:
            check(kernel, arguments, seed=seed, processors=1)
    except Fault as fault:
        return fault
    return None


@pytest.mark.parametrize("name", [*PIPELINES, "read by threads"])
def test_each_deletion_is_caught(name):
    """With no producer, the last steps' loop has a fill for when they need masks, which these kernels never reach."""
    case = pipelines.case(name)
    kernel, calls = case.lowered(), [case.arguments, *FURTHER_CALLS.get(name, ())]
    unreached = set.intersection(*(set(check(kernel, arguments, processors=1).unreached) for arguments in calls))
    victims = [op for op in ordering_ops(kernel) if op not in unreached]
    assert len(victims) >= max(len(ordering_ops(kernel)) - (0 if kernel["producer"] else 2), 9)
    for seed, victim in enumerate(victims):
        fault = fault_in(without(kernel, victim), calls, seed)
        assert fault is not None, f"op {seed}, {victim.name} {victim.attributes}, can be deleted unnoticed"
        assert fault.location.file == pipelines.__file__


@pytest.mark.parametrize(
    ("name", "victim"),
    [("by syncs", "stage.publish"), ("read by threads", "stage.release"), ("owned by warps", "stage.put")],
)
def test_the_stage_level_has_the_same_faults(name, victim):
    ir, arguments, extents = pipelines.case(name).bound()
    kernel = lower(ir, "stage")
    with pytest.raises(Fault) as caught:
        outputs_of(without(kernel, *find(kernel, victim)), arguments, extents, Machine())
    assert caught.value.kind == ("race" if victim == "stage.publish" else "deadlock")


def test_the_overrun_path_is_among_the_mutants():
    case = pipelines.case("attention")
    report = check(case.lowered(), case.arguments)
    assert any(op.name == "hopper.clear" and op not in report.unreached for op in report.lowered.body.walk())


def turns(kernel):
    found = [op for op in ordering_ops(kernel) if op.name == "hopper.meet"]
    assert len(found) == 3
    return found


def test_the_turns_of_attention_are_only_for_speed():
    case = pipelines.case("attention")
    kernel = case.lowered()
    assert check(without(kernel, *turns(kernel)), case.arguments, against=case.bound()[0]).errors["out"] < 0.02


@pytest.mark.parametrize("seed", range(3))
def test_the_turns_of_pingpong_are_needed(seed):
    case = pipelines.case("pingpong")
    kernel = case.lowered()
    assert fault_in(without(kernel, *turns(kernel)), [case.arguments], seed).kind in ("race", "deadlock")


ON_THE_EMULATOR = """
import sys, numpy as np, cutile as ct, pipelines
arguments = [ct.to_device(x) if isinstance(x, np.ndarray) else x for x in pipelines.case(sys.argv[1]).arguments]
ct.parse(sys.stdin.read())(*arguments)
arguments[-1].numpy()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    "pipeline, name, attribute, kind, complaint",
    [
        ("cluster", "hopper.wait", {}, "race", "race on shared byte"),
        ("cluster", "hopper.arrive", {"by": "warpgroup"}, "deadlock", "deadlock"),
        ("cluster", "hopper.fence", {"of": "proxy"}, "missing fence", "missing proxy fence"),
        ("cluster", "hopper.wgmma_wait", {"pending": 0}, "missing wait", "before the wgmma.wait_group"),
        ("no producer", "hopper.arrive", {"by": "warpgroup"}, "deadlock", "deadlock"),
        ("read by threads", "hopper.wait", {}, "race", "race on shared byte"),
    ],
)
def test_the_emulator_agrees(pipeline, name, attribute, kind, complaint):
    if "emulator" not in driver.hopper(0).name:
        pytest.skip("a real GPU would hang on these, or not notice")
    case = pipelines.case(pipeline)
    kernel = case.lowered()
    victim = next(op for op in ordering_ops(kernel) if op.name == name and attribute.items() <= op.attributes.items())
    mutant = without(kernel, victim)
    assert fault_in(mutant, [case.arguments]).kind == kind
    run = subprocess.run(
        [sys.executable, "-c", ON_THE_EMULATOR, pipeline],
        input=str(ct.Module(mutant)),
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode != 0 and complaint in run.stderr, run.stderr
