"""The `cutile` command."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cutile as ct
from cutile.runtime import driver
from tests.support.commands import MATMUL, cutile


def test_python_dash_m():
    output = subprocess.run(
        [sys.executable, "-m", "cutile", "--help"], capture_output=True, text=True, check=True
    ).stdout
    assert all(f"\n  {command} " in output for command in ("demo", "lower", "emit", "run", "build", "cache"))


def test_demo_without_a_gpu(monkeypatch):
    monkeypatch.setattr(driver, "why_no_gpu", lambda: "no driver")
    output = cutile("demo")
    assert "matches float64 in the simulator" in output and "a cubin of" in output and "skipped: no driver" in output


@pytest.mark.gpu
def test_demo_on_a_gpu():
    assert f"matches float64 on {driver.hopper(0).name}" in cutile("demo")


def test_demo_fails_on_a_wrong_result(monkeypatch):
    monkeypatch.setattr("cutile.simulator.simulate", lambda *arguments: None)
    assert "differs from float64" in cutile("demo", status=1)


@pytest.mark.parametrize("level", ["tile", "stage", "hopper"])
def test_lower_prints_text_that_parses(level):
    text = cutile("lower", "-", "--to", level, input=MATMUL.read_bytes())
    assert str(ct.parse(text)) == text
    assert ("hopper." in text, "tile.level" in text) == (level == "hopper", level == "tile")


def test_lower_runs_and_shows_chosen_passes():
    from cutile.lowering.pipeline import PASSES

    first, second, *_ = PASSES
    output = cutile("lower", MATMUL, "--passes", f"{first},{second}", "--print-after-all")
    assert [line for line in output.splitlines() if line.startswith("// after")] == [
        f"// after {first}",
        f"// after {second}",
    ]
    assert first in cutile("lower", MATMUL, "--passes", "nothing", status=1)


def test_passes_may_rely_on_stated_facts_so_their_output_keeps_to_them():
    text = cutile("lower", MATMUL, "--passes", "narrow_indices,lower_regions")
    assert "axis K is a multiple of 8" in cutile("run", "-", "K=12", input=text, status=1)


def test_emit():
    source = cutile("emit", MATMUL)
    assert "launch" in [node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    assert "wgmma.mma_async" in cutile("emit", MATMUL, "--ptx")
    assert "HGMMA" in cutile("emit", MATMUL, "--sass")


def test_run_on_files(backend, tmp_path):
    a, b = (np.random.default_rng(0).integers(-3, 4, shape) for shape in ((70, 40), (40, 24)))
    np.save(tmp_path / "a.npy", a.astype(np.float32))
    np.save(tmp_path / "b.npy", b.astype(ct.bfloat16.numpy))
    output = cutile("run", MATMUL, f"a={tmp_path}/a.npy", f"b={tmp_path}/b.npy", "-o", tmp_path, "--on", backend.name)
    assert f"c: bfloat16[70, 24]  min {(a @ b).min()}" in output
    assert (np.load(tmp_path / "c.npy") == a @ b).all()


def test_run_on_random_inputs(tmp_path):
    M, R = ct.axes("M R")

    @ct.kernel(x=ct.read(2 * M + R), y=ct.write(M))
    def pool(x, y, scale):
        for block in ct.blocks({M: 4}):
            y[block] = ct.abs(x[block]).sum(R) * scale

    text = str(pool.trace(np.ones(9, np.float32), np.ones(4, np.float32), 1.0, R=3))
    first, again, other = (cutile("run", "-", "--on", "simulator", "--seed", seed, input=text) for seed in (1, 1, 2))
    assert first == again != other and "y: float32[8]" in first
    assert "y: float32[5]  min 0  mean 0  max 0" in cutile("run", "-", "--on=simulator", "M=5", "scale=0", input=text)


@pytest.mark.parametrize("command", ["run", "check"])
def test_random_indices_lie_inside_what_they_index(command):
    M, V = ct.axes("M V")

    @ct.kernel(table=ct.read(V), rows=ct.read(M), y=ct.write(M))
    def look_up(table, rows, y):
        for block in ct.blocks({M: 32}):
            y[block] = table[block.at({V: rows[block]})]

    text = str(look_up.trace(np.ones(9, np.float32), np.ones(4, np.int32), np.ones(4, np.float32)))
    assert "V=8" in cutile(command, "-", input=text)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["z=1"], "z=1 sets nothing of matmul"),
        (["M=-4"], "does not give an extent"),
        (["M=99999999999", "K=99999999999"], "too large"),
        (["a=missing.npy"], "No such file"),
        ([f"a={MATMUL}"], "is not a .npy file"),
    ],
)
def test_bad_words(words, message):
    assert message in cutile("run", MATMUL, *words, status=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [(MATMUL.read_bytes().replace(b"(a, step)", b"(a step)"), "error: <stdin>:17: "), (b"\xff\xfe", "not UTF-8")],
)
def test_bad_files_get_one_message(text, message):
    output = cutile("lower", "-", input=text, status=1)
    assert message in output and "fix: " in output and len(output.splitlines()) <= 4


def test_build(tmp_path):
    (library,) = cutile("build", MATMUL, "-o", tmp_path).split()
    assert Path(library).read_bytes().startswith(b"\x7fELF")
    assert list(ct.load(tmp_path)) == ["matmul"]


def test_cache(empty_cache):
    assert cutile("cache").startswith("0 kernels")
    empty_cache.mkdir()
    (empty_cache / f"matmul-{'0' * 32}.so").write_bytes(bytes(2048))
    assert f"2 KB  matmul-{'0' * 32}\n1 kernel," in cutile("cache", "list")
    assert cutile("cache", "clear").startswith("removed 1 kernel")
    assert cutile("cache").startswith("0 kernels")


def test_grad_prints_or_saves_kernels_that_the_other_commands_take(tmp_path):
    assert cutile("grad", MATMUL, "--wrt", "b").count("tile.kernel") == 1
    saved = cutile("grad", MATMUL, "--deterministic", "-o", tmp_path).split()
    assert [Path(path).stem for path in saved] == ["matmul_d_a", "matmul_d_b"]
    assert "tile.kernel" in cutile("lower", saved[0])
    assert "some of a, b, c" in cutile("grad", MATMUL, "--wrt", "z", status=1)
