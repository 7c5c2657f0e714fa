"""The emitted module: its text for two kernels, its names and comments, and what it does with edited hopper files.

`CUTILE_REGOLD=1` writes the golden modules anew.
"""

import ast
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import cutile as ct
from cutile.grammar.printer import to_text
from cutile.lowering.analysis.ir import find, within
from cutile.lowering.pipeline import lower
from cutile.runtime import cache

GOLDEN = Path(__file__).parent / "golden"
M, N = ct.axes("M N")


def stored(name):
    return ct.parse((GOLDEN / f"{name}.tile").read_text())


def as_traced(module):
    """Without the numbers by which the text tells values apart, so with just the names that a trace gives."""
    for op in within(module.ir):
        for value in (*op.results, *(x for body in op.bodies for x in body.arguments)):
            value.name = re.sub(r"^v\d+$|_\d+$", "", value.name)
    return module


def kernel_of(source):
    return source[source.index("@cute.kernel") :]


def comments(source):
    return re.findall(r"(?m)^ *# (.*)", kernel_of(source))


@pytest.mark.parametrize("name", ["matmul", "attention"])
def test_a_kernel_gives_its_golden_module(name):
    source, golden = as_traced(stored(name)).emit(), GOLDEN / f"{name}.emitted.txt"
    if os.environ.get("CUTILE_REGOLD"):
        golden.write_text(source)
    assert source == golden.read_text()
    assert not re.findall(r"\b(?:t|v|value_?)\d+\b", kernel_of(source))


def test_each_role_and_phase_has_a_comment_with_its_line():
    found = comments(stored("attention").emit())
    assert all(re.search(r" \(_attention\.py:\d+\)$", comment) for comment in found)
    for words in ("Set-up", "consumer", "producer", "over tiles", "S, steady steps", "S, masked steps", "epilogue"):
        assert any(words in comment for comment in found), words


def test_an_accumulator_has_the_name_of_the_walks_result_and_not_of_its_first_value():
    source = kernel_of(stored("matmul").emit())
    assert "wgmma(acc, " in source and not re.search(r"\bzero\b", source)


def moved(module, file, by=0):
    ir = module.ir.clone()
    for op in within(ir):
        op.location = replace(op.location, file=file, line=op.location.line + by)
    return ct.Module(ir)


FILES = ["/home/me/math.py", "C:\\me\\Float64.py", "me/x\nimport os\r\x0c\u2028\0 skip(\\", "me/'''\"\"\"", "me/\udc80"]


@pytest.mark.parametrize("file", FILES, ids=range(len(FILES)))
def test_a_files_name_changes_only_comments_and_brings_no_folder(file):
    module = stored("matmul")
    source, before = moved(module, file, 7).emit(), module.emit()
    assert ast.dump(ast.parse(source.encode())) == ast.dump(ast.parse(before))
    assert len(source.splitlines()) == len(before.splitlines())
    assert source != before and not any("me/" in comment or "me\\" in comment for comment in comments(source))


@pytest.mark.parametrize("name", ['"x\\nimport os\\n_step"', '"{0}_step"', "lambda", "registers", "vector"])
def test_a_values_name_stays_text(name):
    text = to_text(lower(stored("matmul").ir))
    source = ct.parse(re.sub(r"\bK_step\b", lambda _: name, text)).emit()
    assert [type(x) for x in ast.walk(ast.parse(source))] == [
        type(x) for x in ast.walk(ast.parse(ct.parse(text).emit()))
    ]
    assert f"for {name} in" not in source


@pytest.mark.parametrize("name", ["matmul", "attention"])
def test_the_finishing_passes_change_nothing_the_second_time(name):
    once = lower(stored(name).ir)
    assert to_text(lower(once)) == to_text(once)


def test_a_file_stored_without_the_finishing_passes_gets_them():
    source = ct.parse((GOLDEN.parents[1] / "grammar/format1/attention.hopper.tile").read_text()).emit()
    assert re.search(r"(\w+) = any_nonzero\(.*\n *if \1:", source)


def test_a_tile_that_an_edit_keeps_alive_is_not_overwritten(backend):
    """The edit has the last store use what the second loop starts from, and has taken over so far."""
    text = to_text(lower(stored("reuse_registers.in").ir))
    edited = ct.parse(text.replace("hopper.store (second,", "hopper.store (start,"))
    assert len(find(edited.ir, "hopper.move")) == 1
    x, y = backend.array(np.arange(512, dtype=np.float32)), backend.array(np.zeros(512, np.float32))
    edited(x, y, 3)
    assert (backend.numpy(x) == 8 * np.arange(512)).all() and (backend.numpy(y) == np.arange(512)).all()


@pytest.mark.parametrize("excess", [0.0, 6.0])
def test_a_rescale_is_done_where_it_changes_something(excess, backend):
    x = backend.array(np.arange(512, dtype=np.float32))
    ct.Module(lower(stored("guard_rescale.in").ir))(x, 2.0, excess)
    assert (backend.numpy(x) == np.arange(512) - excess / 2).all()


def test_a_map_writes_only_into_a_tile_of_its_results_type():
    text = (GOLDEN / "guard_rescale.out.tile").read_text()
    with pytest.raises(ct.TileError, match="cannot write its results"):
        ct.parse(text.replace("hopper.map (scores,", "hopper.map (scale,"))


def test_a_kernel_that_has_moved_keeps_its_cache_entry():
    module = stored("matmul")
    keys = {cache.path_of("matmul", moved(module, file, by).emit()) for by, file in enumerate(FILES)}
    assert keys == {cache.path_of("matmul", module.emit())}
    assert cache.path_of("k", "printf('# a')") != cache.path_of("k", "printf('# b')")


def test_a_helpers_variables_are_named_but_not_in_the_text_by_which_tunings_are_stored():
    def normalised(row):
        centred = row - row.max(N)
        return centred / centred.sum(N)

    @ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
    def rows(x, y):
        for block in ct.blocks({M: 1}):
            y[block] = normalised(x[block])

    module = rows.trace(np.ones((4, 1024), np.float32), np.ones((4, 1024), np.float32))
    assert "centred[r] = row[r] - " in module.emit() and "centred[r] = " in ct.parse(str(module)).emit()
    assert "centred" not in to_text(module.ir, locations=False)
