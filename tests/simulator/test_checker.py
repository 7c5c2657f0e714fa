"""The checker's entry points, and the faults that come of wrong numbers rather than of missing ops."""

import pickle
import re

import numpy as np
import pytest
import threadpoolctl

import cutile as ct
from cutile.grammar.dialects.stage import INDEX
from cutile.grammar.nodes import Op
from cutile.grammar.printer import to_text
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from cutile.simulator import Fault, check
from cutile.simulator.blas import one_blas_thread
from tests.support import pipelines
from tests.support.commands import MATMUL, cutile
from tests.support.pipelines import ordering_ops, without


def edited(name, op_name, position=0, **changes):
    """A lowered case in which some attributes of one op have had a number added."""
    kernel = pipelines.case(name).lowered()
    op = find(kernel, op_name)[position]
    op.attributes |= {key: op[key] + change for key, change in changes.items()}
    return kernel


def fault_of(kernel, name, **options):
    with pytest.raises(Fault) as caught:
        check(ct.Module(kernel), pipelines.case(name).arguments, **options)
    assert caught.value.fix
    return caught.value


@pytest.mark.parametrize("name", pipelines.NAMES)
def test_lowered_kernels_have_no_fault(name):
    case = pipelines.case(name)
    before = [np.array(x).tobytes() for x in case.arguments]
    for seed in range(2):
        report = check(*case, seed=seed, processors=1 + 7 * seed)
        assert report.errors.keys() == report.outputs.keys() and "no fault" in str(report)
    assert [np.array(x).tobytes() for x in case.arguments] == before


def test_outputs_are_those_of_the_lowered_kernel():
    case = pipelines.case("cluster")
    a, b, _ = (x.astype(np.float64) for x in case.arguments)
    np.testing.assert_allclose(check(*case).outputs["c"].astype(np.float64), a @ b, rtol=2**-8, atol=1e-4)


def test_a_relaxed_sync_does_not_publish_shared_memory():
    kernel = pipelines.case("wide softmax").lowered()
    first, second, *_ = find(kernel, "hopper.sync")
    assert first.get("relaxed")
    second.attributes["relaxed"] = True
    assert "a relaxed sync does not order the write to" in fault_of(kernel, "wide softmax").message


def test_a_call_in_place_is_checked_as_it_would_be_compiled():
    x = pipelines.normal(3, 1000, dtype=ct.float32)
    report = check(pipelines.softmax, (x, x))
    assert report.lowered.body.arguments[1].type.access == "update"
    np.testing.assert_allclose(report.outputs["y"].sum(1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    "op, position, changes, kind, words",
    [
        ("hopper.arrive", -1, {"bytes": -16}, "wrong count", "expects 49,136 bytes, and its copies bring more"),
        ("hopper.arrive", -1, {"bytes": 16}, "deadlock", "lacks only 16 of its 49,168 bytes"),
        ("hopper.barriers", 1, {"arrivals": 1}, "deadlock", "lacks 1 of its 5 arrivals"),
        ("hopper.barriers", 1, {"arrivals": -1}, "race", ""),
        ("hopper.barriers", 0, {"count": -1}, "out of bounds", "uses mbarrier 1 of a_b_full, which has 1"),
        ("hopper.barriers", 0, {"offset": -16}, "out of bounds", "b_slots[1] and a_b_full overlap"),
        ("hopper.shared", 0, {"copies": -1}, "out of bounds", "takes slot 1 of a_slots, which has 1"),
        ("hopper.shared", 0, {"offset": 512}, "out of bounds", "a_slots takes bytes"),
        ("hopper.shared", 0, {"offset": 1024}, "race", "b_slots[0]"),
        ("stage.launch", 0, {"shared": -8}, "out of bounds", "a_b_empty takes bytes"),
        ("hopper.cursor", -1, {"parity": -1}, "deadlock", "producer warp 8 of block 0 waits"),
        ("hopper.wgmma_wait", 0, {"pending": 1}, "race", "by wgmma for consumer warp"),
        ("hopper.registers", 1, {"count": 8}, "deadlock", "240 registers a thread"),
        ("hopper.arrive", 0, {"blocks": 1}, "out of bounds", "block 2 of a cluster of 2"),
    ],
)
def test_a_wrong_number(op, position, changes, kind, words):
    fault = fault_of(edited("cluster", op, position, **changes), "cluster")
    assert fault.kind == kind and words in fault.message


def test_a_wrong_count_of_stores():
    name = "two buffers to store from"
    fault = fault_of(edited(name, "hopper.store_wait", 1, pending=1), name)
    assert fault.kind == "race" and "the read of c_staging[0] by TMA" in fault.message


def test_a_vector_may_not_run_past_the_array():
    kernel = pipelines.case("odd matmul").lowered()
    for op in find(kernel, "hopper.store"):
        op.attributes["vector"] = 2
    assert "runs past 255 along N" in fault_of(kernel, "odd matmul").message


def test_a_team_of_blocks_must_meet():
    kernel = pipelines.case("wide softmax").lowered()
    syncs = [op for op in ordering_ops(kernel) if op.get("of") == "cluster"]
    assert "may not have started" in fault_of(without(kernel, syncs[0]), "wide softmax").message
    assert fault_of(without(kernel, syncs[-1]), "wide softmax").kind in ("race", "early exit")


def test_a_deadlock_says_who_waits_for_what():
    kernel = pipelines.case("threads").lowered()
    releases = [op for op in ordering_ops(kernel) if op.get("by") == "warpgroup"]
    fault = fault_of(without(kernel, *releases), "threads")
    assert re.search(r"consumer warps 0-7 wait at hopper.wait at \S+\n +for phase 1 of a_b_full\[0\]", str(fault))
    assert re.search(r"producer warps 8-11 wait .*\n +for phase 0 of a_b_empty\[0\], which lacks 2 of", str(fault))
    assert "acc += ct.dot(a[step], b[step], over=K)" in str(fault)
    assert str(pickle.loads(pickle.dumps(fault))) == str(fault)


def test_a_wrong_result_is_placed_at_its_store():
    case = pipelines.case("attention")
    kernel = case.lowered()
    fault = fault_of(without(kernel, *find(kernel, "hopper.clear")), "attention", against=ct.Module(case.bound()[0]))
    assert fault.kind == "wrong result" and "is nan" in fault.message and "out[block] = acc / total" in str(fault)


def test_shared_memory_starts_poisoned():
    case = pipelines.case("threads")
    kernel = case.lowered()
    outputs = check(ct.Module(without(kernel, *find(kernel, "hopper.copy"))), case.arguments).outputs
    assert np.isnan(outputs["c"]).all()


@pytest.mark.parametrize("file", sorted(MATMUL.parent.glob("*.tile")), ids=lambda file: file.name)
def test_the_command_passes_the_examples(file):
    assert "matches the first level" in cutile("check", file)


def test_the_command_takes_an_edited_file():
    text, words = cutile("lower", MATMUL), ("M=300", "N=256", "K=400")
    assert "first level" not in cutile("check", "-", *words, input=text)
    assert "c matches the first level" in cutile("check", "-", *words, "--against", MATMUL, input=text)
    output = cutile("check", "-", input=re.sub(r".*hopper.fence \[of: proxy\].*\n", "", text), status=1)
    assert "missing fence" in output and "tile.store (c, block, acc)" in output


def test_the_command_takes_few_of_huge_tiles():
    output = cutile("check", "-", input=MATMUL.read_text().replace("K: 64", "K: 4096"), status=1)
    assert "with N=360, K=5736, M=180" in output and "bytes of shared memory" in output


def test_the_command_refuses_bad_input():
    assert "sets nothing" in cutile("check", MATMUL, "Z=3", status=1)
    text = cutile("lower", MATMUL)
    assert "multiple of 8" in cutile("check", "-", "K=3", input=text, status=1)
    assert "give it from 1 to 32" in cutile("check", "-", input=text.replace("warps: 12", "warps: 1200"), status=1)


def test_a_kernel_and_a_module_check_a_call_as_it_is_written():
    x, y = pipelines.softmax_case(5, 100).arguments
    by_kernel = pipelines.softmax.check(x, y=y, rows=2)
    by_module = pipelines.softmax.trace(x, y, rows=2).check(x, y)
    np.testing.assert_array_equal(by_kernel.outputs["y"], by_module.outputs["y"])
    np.testing.assert_allclose(by_kernel.outputs["y"].sum(1), 1, rtol=1e-5)
    with pytest.raises(ct.TileError, match="lacks y"):
        pipelines.softmax.check(x)


def test_blas_has_one_thread_until_the_last_simulation_ends():
    def threads():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    with threadpoolctl.threadpool_limits(2, "blas"):
        before, first, second = threads(), one_blas_thread(), one_blas_thread()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert 1 in threads() or not before
        second.__exit__(None, None, None)
        assert threads() == before


def split_with(**operands):
    """The split matmul, with other numbers at its count."""
    kernel = pipelines.case("split").lowered()
    (count,), launch = find(kernel, "hopper.count"), kernel.body.ops[-1]
    for name, number in operands.items():
        constant = Op("tile.full", attributes={"value": number})
        count.operands[["slot", "parts"].index(name) + 1] = constant.add_result(INDEX)
        launch.body.ops.insert(0, constant)
    return kernel


@pytest.mark.parametrize("seed", range(3))
def test_a_part_may_not_be_read_before_it_is_parked(seed):
    for kernel in (split_with(parts=2), split_with(slot=0, parts=1)):
        fault = fault_of(kernel, "split", seed=seed)
        assert fault.kind == "race" and re.search(r"reads slot \d+ of \S+ before it is parked", fault.message)


def test_the_counters_must_end_at_zero():
    fault = fault_of(split_with(parts=4), "split")
    assert fault.kind == "wrong count" and "ends at 3, not 0" in fault.message


def test_a_part_that_is_never_parked_is_a_fault():
    kernel = pipelines.case("split").lowered()
    parking = [op for op in find(kernel, "hopper.store") if op.operands[1].source]
    assert "no block has stored all of it" in fault_of(without(kernel, *parking), "split").message


def test_an_unchecked_access_must_stay_inside():
    kernel = pipelines.case("softmax").lowered()
    for op in find(kernel, "hopper.load"):
        op.attributes["checked"] = False
    fault = fault_of(kernel, "softmax")
    assert fault.kind == "out of bounds" and "of x, which has" in fault.message


def test_a_bulk_copy_must_stay_inside():
    kernel = pipelines.case("owned by warps").lowered()
    for branch in find(kernel, "tile.if"):
        if any(op.name == "hopper.bulk" for op in branch.body.ops):
            branch.bodies = branch.bodies[::-1]
    assert "copy a box that crosses an edge by threads" in fault_of(kernel, "owned by warps").fix


@pytest.mark.parametrize(
    ("level", "name", "changes"),
    [
        ("hopper", "hopper.copy", {"vector": 0}),
        ("stage", "stage.ring", {"owners": 0}),
        ("stage", "stage.launch", {"team": 0}),
    ],
)
def test_an_edit_that_verifies_is_refused_with_a_message(level, name, changes):
    case = pipelines.case("threads")
    kernel = lower(case.bound().ir, level)
    for op in find(kernel, name):
        op.attributes |= changes
    with pytest.raises(ct.TileError) as caught:
        ct.parse(to_text(kernel)).check(*case.arguments)
    assert caught.value.fix and caught.value.location


def test_bare_ir_is_refused_with_the_way_to_check_it():
    case = pipelines.case("cluster")
    with pytest.raises(ct.TileError, match=r"Op is not a kernel or a module(.|\n)*ct.Module\(ir\)"):
        check(case.lowered(), case.arguments)
