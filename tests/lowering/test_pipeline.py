"""The phases' contracts: what each allows, that any dump can be taken up again, and that passes keep their order."""

import re

import numpy as np
import pytest

import cutile as ct
from cutile.grammar.declare import PHASES
from cutile.grammar.nodes import schedule_of
from cutile.grammar.parser import parse
from cutile.grammar.printer import to_text
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import PASSES, lower
from tests.support import pipelines
from tests.support.commands import MATMUL, cutile


def outline(kernel):
    return [(op.name, sorted(op.attributes.items()), [x.type for x in op.results]) for op in kernel.body.walk()]


def dumps(kernel):
    texts = {}
    lower(kernel, after=lambda name, ir: texts.update({name: to_text(ir)}))
    return texts


@pytest.mark.parametrize("name", ["attention", "split", "no producer", "owned by warps", "wide softmax", "float32"])
def test_lowering_a_dump_gives_what_lowering_in_one_go_does(name):
    kernel = pipelines.case(name).bound()[0]
    whole = outline(lower(kernel))
    for step, text in dumps(kernel).items():
        assert repr(outline(lower(parse(text)))) == repr(whole), step


def test_every_command_takes_up_an_edited_dump(tmp_path):
    printed = re.split(r"// after (\w+)\n", cutile("lower", MATMUL, "--print-after-all"))[1:]
    assert printed[::2] == list(PASSES)
    sizes, expected = ["M=40", "N=24", "K=72"], cutile("run", MATMUL, "M=40", "N=24", "K=72", "--on", "simulator")
    for text in printed[1::2]:
        edited = text.replace("@matmul", "@edited")
        assert "phase: hopper" in cutile("lower", "-", input=edited)
        assert "def edited(" in cutile("emit", "-", input=edited)
        assert cutile("run", "-", *sizes, "--on", "simulator", input=edited) == expected.replace("matmul", "edited")
        assert "no fault in edited" in cutile("check", "-", *sizes, "--against", MATMUL, input=edited)


@pytest.mark.parametrize("skipped", [name for name, step in PASSES.items() if step.optional])
@pytest.mark.parametrize("name", ["attention", "no producer"])
def test_an_optional_pass_can_be_left_out(name, skipped):
    kernel, arguments, extents = pipelines.case(name).bound()
    lowered = lower(kernel, passes=[name for name in PASSES if name != skipped])
    assert "@cute.kernel" in ct.Module(lowered).emit()
    assert ct.simulator.check(ct.Module(lowered), arguments, extents, against=ct.Module(kernel)).errors


@pytest.mark.parametrize(
    "passes, words",
    [
        (["lower_barriers"], "lower_barriers needs allocate_shared to have run"),
        (["narrow_indices", "lower_invert", "lower_regions", "legalize_dot"], "legalize_dot needs split_reduction"),
        (["narrow_indices", "narrow_indices"], "already past narrow_indices"),
        (["windows"], "there is no pass windows"),
    ],
)
def test_a_pass_out_of_order_is_refused_by_name(passes, words):
    with pytest.raises(ct.TileError, match=words):
        lower(pipelines.case("cluster").bound()[0], passes=passes)


@pytest.mark.parametrize("phase", PHASES[1:])
def test_a_kernel_is_valid_only_in_its_own_phase(phase):
    text = to_text(lower(pipelines.case("attention").bound()[0], phase))
    assert parse(text)["phase"] == phase
    for other in set(PHASES) - {phase}:
        with pytest.raises(ct.TileError, match=f"phase {other}"):
            parse(text.replace(f"phase: {phase}", f"phase: {other}"))


@pytest.mark.parametrize(
    ("step", "old", "new", "message"),
    [
        ("bound_depths", "cluster: [M", "cluster: [K", "cannot be taken through distribute_tiles"),
        ("bound_depths", ", meeting: barrier", "", "cannot be taken through"),
        ("bound_depths", "after: bound_depths", "after: distribute_tiles", "cannot be taken through"),
        ("allocate_shared", "depth: 4", "depth: 5", "bytes of shared memory"),
        ("warp_specialize", "stage.put", "// stage.put", "stage.ring is gone"),
    ],
)
def test_an_edit_that_breaks_a_dump_is_an_error_of_the_file(step, old, new, message):
    edited = ct.parse(dumps(ct.parse(MATMUL.read_text()).ir)[step].replace(old, new))
    for command in (edited.emit, lambda: lower(edited.ir)):
        with pytest.raises(ct.TileError, match=message):
            command()


def test_an_edit_that_cannot_be_compiled_is_an_error_of_the_file():
    text = dumps(ct.parse(MATMUL.read_text()).ir)["eliminate_masks"].replace("bf16", "f64").replace("f32", "f64")
    with pytest.raises(ct.TileError, match="cannot be compiled"):
        ct.parse(text).compile()


def test_a_check_says_that_it_has_no_original_to_compare_with():
    text = dumps(ct.parse(MATMUL.read_text()).ir)["bound_depths"]
    assert "not its original" in cutile("check", "-", "M=256", "N=256", "K=128", input=text)


def test_a_kernel_never_goes_back_a_phase():
    kernel = lower(ct.parse(MATMUL.read_text()).ir)
    assert lower(kernel, passes=["guard_rescale"])["phase"] == "hopper"
    with pytest.raises(ct.TileError, match="already past the phase loops"):
        lower(kernel, "loops")


def test_every_pass_is_in_the_manual():
    manual = (MATMUL.parents[1] / "docs/compiler.md").read_text()
    assert [name for name in PASSES if f"`{name}`" not in manual] == []


def test_a_dump_that_names_a_pass_of_another_phase_is_refused():
    text = dumps(pipelines.case("cluster").bound()[0])["multibuffer"].replace("after: multibuffer", "after: prefetch")
    with pytest.raises(ct.TileError, match="none of those that lead to buffers"):
        lower(parse(text))


@pytest.mark.parametrize("name", pipelines.NAMES)
def test_the_schedule_stays_the_users_and_what_is_chosen_is_chosen_once(name):
    kernel, seen = pipelines.case(name).bound()[0], {}

    def record(step, ir):
        assert schedule_of(ir) == schedule_of(kernel), step
        for op in [ir, *find(ir, "stage.ring")]:
            for field in op.attributes.keys() & ({"resolved"} if op is ir else {"least", "most", "depth"}):
                assert seen.setdefault((op, field), op[field]) == op[field], (step, field)

    lower(kernel, after=record)
    assert seen


def test_a_split_over_runs_needs_no_source_locations():
    G, M, K = ct.axes("G M K")

    @ct.kernel(x=ct.read(M, K), ends=ct.read(G), y=ct.write(M))
    def sums(x, ends, y):
        for block in ct.blocks({M: 8}, runs={M: ends}):
            total = 0.0
            for step in block.walk({K: 32}):
                total += x[step].max(M).sum(K)
            y[block] = total

    arguments = np.ones((20, 100), np.float32), np.int32([3, 20]), np.zeros(20, np.float32)
    text = to_text(sums.with_schedule(ct.Schedule(split=2)).trace(*arguments).ir, locations=False)
    kernel = parse(text)
    for op in kernel.body.walk():
        op.location = None
    report = ct.Module(kernel).check(*arguments)
    assert find(report.lowered, "hopper.count") and (report.outputs["y"] == 100).all()
