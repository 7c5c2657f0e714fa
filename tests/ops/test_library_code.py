"""What fast code needs and a machine with no GPU can check, for each of the library's kernels."""

import json
import subprocess
import sys

import pytest

from benchmarks import sass, static
from benchmarks.library import LIBRARY, OTHERS, _attention
from cutile.runtime.launch import loader
from tests.support import ROOT


@pytest.mark.parametrize("name", LIBRARY)
def test_rules_and_baseline(name):
    figures, broken = static.examine(name, loader.fetch(LIBRARY[name].simulated()[0])[1])
    assert not broken
    before = json.loads(static.BASELINE.read_text()).get(name, {})
    assert not static.regressions(figures, before), "if that is meant, run: make static ARGS=--refresh"


def test_attention_on_three_warpgroups_does_not_spill():
    """Its loop is not software-pipelined, as the rules for attention ask: the other two warpgroups hide its softmax."""
    used = loader.fetch(_attention(12, 64).simulated()[0])[1].resources
    assert used.registers == 128 and not (used.spills or used.stack_bytes or used.serialised_wgmma)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OTHERS)
def test_the_other_calls_do_not_spill(name):
    """But for a few scalars of the delta rule, of which it reloads one in each step of 2,300 instructions."""
    for ir, *_ in OTHERS[name].launches():
        used = loader.fetch(ir)[1].resources
        assert used.stack_bytes <= (16 if "delta rule" in name else 0) and not used.serialised_wgmma


OPS = sorted({name.split()[0] for name in LIBRARY})


@pytest.mark.gpu
@pytest.mark.parametrize("op", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x == "attention")) for x in OPS])
def test_traffic_and_grid(op, emulator):
    command = [sys.executable, "-m", "benchmarks.cycles", op]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and op in done.stdout, done.stdout + done.stderr


PRODUCT, EXPONENTIAL = "HGMMA.64x128x16.F32.BF16 R24, gdesc[UR4], R24, gsb0", "MUFU.EX2 R1, R1"
LEAVE_ONE, DRAIN = (f"WARPGROUP.DEPBAR.LE gsb0, {left}" for left in ("0x1", "0x0"))


def test_the_steady_loop_is_the_shortest_innermost_one():
    lines = [".L_tile:", ".L_edge:", PRODUCT, "FSEL R0, R0, -INF, P0", EXPONENTIAL, "@P0 BRA `(.L_edge)"]
    lines += [".L_steady:", "@!P0 BRA `(.L_retry)", ".L_back:", PRODUCT, "@P1 BRA `(.L_steady)", "@P2 BRA `(.L_tile)"]
    lines += ["EXIT", ".L_retry:", "@!P0 BRA `(.L_retry)", "BRA `(.L_back)"]
    text = "\n".join(line if line.endswith(":") else f"    /*00f0*/   {line} ;" for line in lines)
    assert sass.steady_loop(text) == ["@!P0 BRA `(.L_retry)", PRODUCT, "@P1 BRA `(.L_steady)"]


def test_each_intruder_is_found():
    assert not sass.intruders([PRODUCT, "BAR.SYNC.DEFER_BLOCKING R152, 0x100", "SEL R1, R1, RZ, P0"])
    for intruder in (["FSEL R0, R0, -INF, P0"] * 16, ["I2F.U32.RP R2, R3"], ["BAR.SYNC.DEFER_BLOCKING 0x0"]):
        assert len(sass.intruders([PRODUCT, *intruder])) == 1


def test_exponentials_are_read_round_the_loop():
    assert sass.exposed_exponentials([EXPONENTIAL, DRAIN, PRODUCT, PRODUCT, LEAVE_ONE, EXPONENTIAL]) == 0
    assert sass.exposed_exponentials([DRAIN, EXPONENTIAL, PRODUCT, PRODUCT, LEAVE_ONE, EXPONENTIAL]) == 1
    assert sass.exposed_exponentials([PRODUCT, DRAIN, EXPONENTIAL, EXPONENTIAL]) == 2


def test_a_figure_that_grows_or_is_new_is_a_regression():
    assert not static.regressions({"registers": 62, "steady loop": 40}, {"registers": 60, "steady loop": 50})
    assert static.regressions({"steady loop": 60}, {"steady loop": 50}) == ["steady loop went from 50 to 60"]
    assert static.regressions({"registers": 60}, {})
