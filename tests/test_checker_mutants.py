"""Deleting any one wait, arrival, fence or barrier from a lowered kernel is a fault that the checker finds."""

import subprocess
import sys
from pathlib import Path

import pipelines
import pytest
from pipelines import ordering_ops, without

import cutile as ct
from cutile.runtime import driver
from cutile.simulator import Fault, check

# With one step in each tile, only the wait for Q's slot holds the producer back.
FURTHER_CALLS = {"attention": [pipelines.attention_case(keys=40).arguments]}


def fault_in(kernel, calls, seed=0):
    try:
        for arguments in calls:
            check(kernel, arguments, seed=seed, processors=1)
    except Fault as fault:
        return fault
    return None


def steady_overrun_path(kernel):
    """No steady step's box overruns its stop, so no input reaches the ops that would mend one there."""
    loops = [op for op in kernel.body.walk() if op.name == "stage.for" and not op.get("edge")]
    branches = [op for loop in loops for op in loop.body.ops if op.name == "tile.if"]
    return {
        op for branch in branches if "hopper.clear" in [op.name for op in branch.body.ops] for op in branch.body.ops
    }


@pytest.mark.parametrize("name", ["cluster", "pingpong", "threads", "cp.async", "attention"])
def test_each_deletion_is_caught(name):
    case = pipelines.case(name)
    kernel, calls = case.lowered(), [case.arguments, *FURTHER_CALLS.get(name, ())]
    assert fault_in(kernel, calls) is None
    dead = steady_overrun_path(kernel)
    assert set(check(kernel, case.arguments).unreached) >= dead & set(ordering_ops(kernel))
    victims = [op for op in ordering_ops(kernel) if op not in dead]
    assert len(victims) > 25
    for seed, victim in enumerate(victims):
        fault = fault_in(without(kernel, victim), calls, seed)
        assert fault is not None, f"op {seed}, {victim.name} {victim.attributes}, can be deleted unnoticed"
        assert fault.location.file == pipelines.__file__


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
arguments = [ct.to_device(x) if isinstance(x, np.ndarray) else x for x in pipelines.case("cluster").arguments]
ct.parse(sys.stdin.read())(*arguments)
arguments[-1].numpy()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, attribute, kind, complaint",
    [
        ("hopper.wait", {}, "race", "race on shared byte"),
        ("hopper.arrive", {"by": "warpgroup"}, "deadlock", "deadlock"),
        ("hopper.fence", {"of": "proxy"}, "missing fence", "missing proxy fence"),
        ("hopper.wgmma_wait", {"pending": 0}, "missing wait", "before the wgmma.wait_group"),
    ],
)
def test_the_emulator_agrees(name, attribute, kind, complaint):
    if "emulator" not in driver.hopper(0).name:
        pytest.skip("a real GPU would hang on these, or not notice")
    case = pipelines.case("cluster")
    kernel = case.lowered()
    victim = next(op for op in ordering_ops(kernel) if op.name == name and attribute.items() <= op.attributes.items())
    mutant = without(kernel, victim)
    assert fault_in(mutant, [case.arguments]).kind == kind
    run = subprocess.run(
        [sys.executable, "-c", ON_THE_EMULATOR],
        input=str(ct.Module(mutant)),
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode != 0 and complaint in run.stderr, run.stderr
