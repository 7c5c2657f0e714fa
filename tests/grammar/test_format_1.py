"""Files and a built folder in `format1/`, which commit 922d976 wrote, still open and give the same results."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import cutile as ct
from cutile.grammar.printer import to_text
from cutile.runtime import cache
from tests.support import pipelines

STORED = Path(__file__).parent / "format1"
CASES = ["cluster", "attention", "no producer", "split", "wide softmax", "owned by warps"]


def stored(name, level):
    return (STORED / f"{name.replace(' ', '_')}.{level}.tile").read_text()


def assert_gives_the_result_of(name, kernel, backend):
    case = pipelines.case(name)
    expected = [np.array(x) if isinstance(x, np.ndarray) else x for x in case.arguments]
    found = [backend.array(np.array(x)) if isinstance(x, np.ndarray) else x for x in case.arguments]
    case.kernel(*expected, **case.keywords)
    kernel(*found)
    for place in kernel.outputs({}):
        wanted = expected[place].astype(np.float64)
        np.testing.assert_allclose(
            backend.numpy(found[place]).astype(np.float64), wanted, 2e-2, abs(wanted).mean() / 50
        )


@pytest.mark.parametrize("level", ["tile", "stage", "hopper"])
@pytest.mark.parametrize("name", CASES)
def test_a_stored_file_runs(name, level, backend):
    module = ct.parse(stored(name, level))
    assert str(ct.parse(str(module))) == str(module)
    assert_gives_the_result_of(name, module, backend)


@pytest.mark.parametrize("level", ["stage", "hopper"])
@pytest.mark.parametrize("name", CASES)
def test_a_stored_lowered_file_is_checked_and_explained(name, level):
    from cutile.explain import explain

    module, arguments = ct.parse(stored(name, level)), pipelines.case(name).arguments
    assert ct.simulator.check(module, arguments, against=ct.parse(stored(name, "tile"))).errors
    assert "Schedule(" in explain(module, arguments, compile=False).text()


@pytest.mark.parametrize("name", CASES)
def test_the_first_level_keeps_its_text_by_which_tunings_are_stored(name):
    assert to_text(ct.parse(stored(name, "tile")).ir) == stored(name, "tile")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
def test_a_built_folder_runs(backend, tmp_path):
    """The DSL's runtime library is too large to keep with the rest."""
    cache.add_runtime_library(shutil.copytree(STORED / "built", tmp_path / "built"))
    kernels = ct.load(tmp_path / "built")
    assert_gives_the_result_of("split", kernels["matmul"], backend)
    assert_gives_the_result_of("wide softmax", kernels["softmax"], backend)
