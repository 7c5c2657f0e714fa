"""Compiling, the disk cache, and running where the CuTe DSL is not installed."""

import importlib.util
import os
import signal
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

import cutile as ct
from cutile.runtime import ahead_of_time, cache
from cutile.runtime.cache import compiler
from cutile.runtime.cache.binary import Binary

M, N = ct.axes("M N")

needs_the_dsl = pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="the CuTe DSL is not installed")

# Stands in for the compiler, so that these tests take no time. It logs each source that it is given.
FAKE_COMPILER = """
import os, sys, time
from cutile.runtime import cache
from cutile.runtime.cache import compiler
from cutile.runtime.cache.binary import Binary

def compile_file(path, linker):
    with open(os.environ["CUTILE_CACHE_DIR"] + "/compiled", "a") as log:
        log.write(path.read_text() + "\\n")
    time.sleep(0.2)
    return Binary(path.read_bytes() * 1000, "")

compiler.compile_file, compiler.require_tools = compile_file, lambda name: "cc"
"""

WITHOUT_THE_DSL = """
import sys
sys.modules["cutlass"] = sys.modules["nvidia_cutlass_dsl"] = None
import numpy as np, cutile as ct
x = np.arange(32 * 64, dtype=np.float32).reshape(32, 64)
"""


def python(*scripts, **options):
    return subprocess.Popen([sys.executable, "-c", "\n".join(map(textwrap.dedent, scripts))], text=True, **options)


@pytest.fixture
def compiled(empty_cache, monkeypatch):
    """The sources that the fake compiler has been given."""
    sources = []

    def compile_file(path, linker):
        sources.append(path.read_text())
        return Binary(path.read_bytes() * 100_000, "the log")

    monkeypatch.setattr(compiler, "compile_file", compile_file)
    monkeypatch.setattr(compiler, "require_tools", lambda name: "cc")
    return sources


def test_the_source_is_the_key(compiled):
    results = [cache.fetch("../a kernel", source) for source in ("one", "two", "one")]
    assert compiled == ["one", "two"]
    assert results[0] == results[2] != results[1]
    assert results[0][0].parent == cache.directory() and results[0][1].log == "the log"


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:20], lambda data: data[:-1], lambda data: b"?" + data[1:]],
    ids=["empty", "a stump", "truncated", "altered"],
)
def test_a_damaged_entry_is_compiled_again(compiled, damage):
    path, binary = cache.fetch("kernel", "one")
    path.write_bytes(damage(path.read_bytes()))
    assert cache.fetch("kernel", "one") == cache.fetch("kernel", "one") == (path, binary)
    assert compiled == ["one", "one"]


def test_the_least_recently_used_entries_go(compiled, monkeypatch):
    monkeypatch.setenv("CUTILE_CACHE_MB", "1")
    for age, name in enumerate(["aaa", "bbb", "ccc"]):
        for file in cache.fetch(name, name)[0].parent.glob(f"{name}-*"):
            os.utime(file, (age, age))
    cache.fetch("aaa", "aaa")
    cache.fetch("ddd", "ddd")
    assert sorted(entry.name[:3] for entry in cache.entries()) == ["aaa", "ccc", "ddd"]
    monkeypatch.setenv("CUTILE_CACHE_MB", "0")
    assert cache.fetch("eee", "eee")[0].exists() and len(cache.entries()) == 1


def test_clearing_spares_other_files(compiled, empty_cache):
    cache.fetch("kernel", "one")
    (empty_cache / "my-notes.py").write_text("mine")
    assert (cache.clear(), cache.entries()) == (1, [])
    assert (empty_cache / "my-notes.py").read_text() == "mine"


def test_a_cache_that_cannot_be_written(compiled, empty_cache, caplog):
    empty_cache.write_text("a file in the way")
    path, binary = cache.fetch("kernel", "one")
    assert cache.read(path) == binary
    assert "cannot write to the cache" in caplog.text


def test_eight_processes_compile_one_kernel_once(empty_cache):
    script = "sys.stdin.read(); assert cache.fetch('kernel', 'one')[1].library == b'one' * 1000"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [python(FAKE_COMPILER, "print(flush=True)", script, **pipes) for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 8
    assert (empty_cache / "compiled").read_text() == "one\n"


def test_a_killed_writer_leaves_no_entry_and_no_lock(compiled, empty_cache):
    killed = python(
        FAKE_COMPILER,
        """
        import pathlib
        rename = pathlib.Path.replace
        pathlib.Path.replace = lambda self, to: os.kill(os.getpid(), 9) if to.suffix == ".so" else rename(self, to)
        cache.fetch("kernel", "one")
        """,
    )
    assert killed.wait() == -signal.SIGKILL
    assert cache.fetch("kernel", "one")[1].log == "the log"
    cache.clear()
    assert not list(empty_cache.glob("kernel*"))


def test_no_linker(empty_cache, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(ct.TileError, match="no C linker"):
        cache.fetch("kernel", "one")


def test_no_dsl_on_a_miss(empty_cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "cutlass", None)
    with pytest.raises(ct.TileError, match="kernel is not in the cache for these arguments, and the CuTe DSL is not"):
        cache.fetch("kernel", "one")


def test_resources_from_ptxas_s_log():
    used = Binary(
        b"",
        "ptxas info    : (C7508) Potential Performance Loss: 'setmaxnreg' ignored; unable to determine register count\n"
        "ptxas info    : (C7511) Potential Performance Loss: wgmma.mma_async instructions are serialized due to "
        "insufficient register resources for the wgmma pipeline in the function 'k'\n"
        "ptxas         .     24 bytes stack frame, 16 bytes spill stores, 20 bytes spill loads\n"
        "ptxas info    : Used 212 registers, used 1 barriers\n",
    ).resources
    assert (used.registers, used.stack_bytes, used.spill_store_bytes, used.spill_load_bytes) == (212, 24, 16, 20)
    assert used.spills and used.serialised_wgmma and used.ignored_setmaxnreg
    assert used.remarks[1].endswith("for the wgmma pipeline")


@ct.kernel(x=ct.read(M, N), y=ct.write(M, N))
def double(x, y):
    for block in ct.blocks({M: 16, N: 64}):
        y[block] = x[block] * 2


X = np.zeros((32, 64), np.float32)


@needs_the_dsl
def test_a_compile_is_silent_and_leaves_nothing_behind(empty_cache, tmp_path):
    work = tmp_path / "a 'folder'"
    work.mkdir()
    script = """
        import sys, cutile as ct
        hook, argv = sys.excepthook, list(sys.argv)
        binary = ct.parse(sys.stdin.read()).compile()
        assert (sys.excepthook, sys.argv) == (hook, argv)
        assert binary.cubin.startswith(b"\\x7fELF") and ".target sm_90a" in binary.ptx and "STG" in binary.sass
        assert 0 < binary.resources.registers <= 255 and not binary.resources.spills
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = python(script, cwd=work, env=os.environ | {"TMPDIR": str(work), "PYTHONWARNINGS": "default"}, **pipes)
    assert (process.communicate(str(double.trace(X, X)))[0], process.returncode) == ("", 0)
    assert [path for path in work.rglob("*") if not path.is_dir()] == []  # importing the DSL makes empty folders
    assert [sorted(file.suffix for file in entry.files) for entry in cache.entries()] == [[".py", ".so"]]


def test_tracing_and_simulating_import_nothing_heavy():
    script = """
        import sys, numpy as np, cutile as ct
        heavy = {"click", "cuda", "cutlass", "lark", "torch", "tvm_ffi"}
        assert not (heavy | {"cutile.lowering.pipeline"}) & set(sys.modules)
        (M,) = ct.axes("M")
        @ct.kernel(y=ct.write(M))
        def fill(y):
            for block in ct.blocks({M: 64}):
                y[block] = 1
        fill(y := np.zeros(4, np.float32))
        fill.trace(y).emit()
        assert not heavy & set(sys.modules)
    """
    assert python(script).wait() == 0


def skip_if_only_filling_the_cache(config):
    if config.getoption("--fill-cache"):
        pytest.skip("another process cannot see the pretend GPU")


@pytest.mark.gpu
def test_an_exported_cache_runs_without_the_dsl(tmp_path, pytestconfig):
    module = ct.parse(str(double.trace(X, X)))
    library = cache.fetch(module.name, module.emit())[0]
    assert cache.export(tmp_path, [entry for entry in cache.entries() if library in entry.files]) == 1
    skip_if_only_filling_the_cache(pytestconfig)
    script = """
        module, y = ct.parse(sys.stdin.read()), ct.to_device(x)
        module(ct.to_device(x), y)
        assert (y.numpy() == 2 * x).all()
    """
    process = python(
        WITHOUT_THE_DSL, script, stdin=subprocess.PIPE, env=os.environ | {"CUTILE_CACHE_DIR": str(tmp_path)}
    )
    process.communicate(str(module))
    assert process.returncode == 0


@pytest.mark.gpu
def test_a_built_folder_runs_without_the_dsl(tmp_path, pytestconfig):
    general = np.zeros((2000, 4002), np.float32)[::-1, 1::2]
    ahead_of_time.build([double.trace(general, general).ir, double.trace(X, X).ir], tmp_path / "built")
    skip_if_only_filling_the_cache(pytestconfig)
    script = """
        double = ct.load("built")["double"]
        for view in (x, x[::-1, 3:], x.T):
            y = ct.to_device(np.zeros(view.shape, np.float32))
            double(ct.to_device(view), y)
            assert (y.numpy() == 2 * view).all()
        assert "cutile.lowering.pipeline" not in sys.modules
    """
    assert python(WITHOUT_THE_DSL, script, cwd=tmp_path, env=os.environ | {"CUTILE_CACHE_DIR": "unused"}).wait() == 0


def test_a_built_kernel_refuses_what_it_was_not_built_for(compiled, pretend, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "add_runtime_library", lambda folder: None)
    monkeypatch.setattr(ahead_of_time.loader, "source_for", lambda kernel: str(kernel.body.arguments[0].type))
    ahead_of_time.build([double.trace(X.T, X.T).ir], tmp_path)
    (library,) = ahead_of_time.build([double.trace(X, X).ir], tmp_path)
    kernel, y = ct.load(tmp_path)["double"], X.copy()
    kernel(X + 1, y)
    assert (y == 2).all()
    with pytest.raises(ct.TileError, match="double was built for calls in which dimension 1 of x is contiguous"):
        kernel(X.T, y.T)
    with pytest.raises(ct.TileError, match="not also its inputs"):
        kernel(pretend.array(y), pretend.array(y))
    library.write_bytes(library.read_bytes()[:-1])
    with pytest.raises(ct.TileError, match="missing or damaged"):
        kernel(pretend.array(X), pretend.array(y))
    with pytest.raises(ct.TileError, match="holds no built kernel"):
        ct.load(tmp_path / "elsewhere")


@pytest.mark.parametrize(("version", "flavour"), [(12080, "cu12"), (13000, "cu13")])
def test_the_runtime_library_suits_the_driver(version, flavour, pretend, monkeypatch, tmp_path):
    for name in ("cu12", "cu13"):
        (folder := tmp_path / name / "lib").mkdir(parents=True)
        (folder / cache.RUNTIME_LIBRARY).touch()
    monkeypatch.setattr("importlib.util.find_spec", lambda name: SimpleNamespace(submodule_search_locations=[tmp_path]))
    monkeypatch.setattr(cache.driver, "call", lambda name: version)
    assert cache.runtime_library(tmp_path).parts[-3] == flavour
