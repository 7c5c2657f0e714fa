"""What costs time on the CPU: importing, compiling, calling and simulating. Most of it needs no GPU."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pytest

import cutile as ct
from benchmarks import kernels
from benchmarks.cases import PARSED, TINY, op
from benchmarks.library import blank_inputs
from cutile.runtime import cache
from cutile.runtime.cache import compiler
from tests.support.pretend import ORDINAL, PretendGpu

ROOT = Path(__file__).parent.parent
SHAPES = {"matmul": [(4096, 4096)] * 3, "attention": [(1, 8, 4096, 128)] * 4}
COLD_COMPILE_SECONDS = {"matmul": (2.45, 0.42), "attention": (2.3, 0.63)}  # the goals are Triton's, on two cores
COLD_COMPILE_SECONDS["sort"] = 3, 2

FIRST_LAUNCH = """
import numpy as np, cutile as ct
from benchmarks.kernels import matmul
a, b, c = (ct.to_device(np.ones((8, 8), ct.bfloat16.numpy)) for _ in range(3))
matmul(a, b, c)
"""
FIRST_LAUNCH_TRITON = """
from benchmarks.triton_kernels import bare_arguments, launch_add
launch_add(*bare_arguments())
"""


@pytest.fixture
def triton():
    """Triton's side of the comparison."""
    pytest.importorskip("triton")
    from benchmarks import triton_kernels

    return triton_kernels


@pytest.fixture
def triton_launch(gpu, triton):
    """A call of Triton's kernel of three arrays, without PyTorch."""
    from triton.runtime import driver

    try:
        arguments = triton.bare_arguments()
    except ImportError as error:
        pytest.skip(f"Triton cannot use this driver: {error}")
    yield functools.partial(triton.launch_add, *arguments)
    driver.set_active(None)


def trace(name):
    kernel = getattr(kernels, name)
    if name == "sort":
        arrays = [np.empty((4096, 1024), dtype) for dtype in (np.float32, np.float32, np.int32)]
    else:
        arrays = [np.empty(shape, ct.bfloat16.numpy) for shape in SHAPES[name]]
    return ct.Kernel(kernel.function, kernel.specs).trace(*arrays, *[0.1] * (name == "attention"))


def python(script):
    """Runs a new process, whose bytecode is cached as an installed package's is."""
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=ROOT, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    )


def split_call():
    arrays = map(ct.to_device, np.ones((3, 128, 128), ct.bfloat16.numpy))
    return kernels.matmul.with_schedule(ct.Schedule(split=2)), *arrays


def small_arrays():
    return [np.ones((8, 512), np.float32) for _ in range(3)]


@pytest.mark.benchmark(group="new process")
def test_import(benchmark, target):
    benchmark.pedantic(python, ["import cutile"], rounds=7, warmup_rounds=1)
    target("s", 0.25, 0.15)


@pytest.mark.benchmark(group="new process")
def test_import_triton(triton, benchmark, target):
    benchmark.pedantic(python, ["import triton"], rounds=7, warmup_rounds=1)
    target("s")


@pytest.mark.benchmark(group="new process")
def test_first_launch_from_the_cache(gpu, benchmark, target):
    benchmark.pedantic(python, [FIRST_LAUNCH], rounds=5, warmup_rounds=1)
    target("s", 0.7, 0.4)


@pytest.mark.benchmark(group="new process")
def test_first_launch_from_the_cache_triton(triton_launch, benchmark, target):
    benchmark.pedantic(python, [FIRST_LAUNCH_TRITON], rounds=5, warmup_rounds=1)
    target("s")


@pytest.mark.benchmark(group="compile")
@pytest.mark.parametrize("stage", ["trace", "parse", "lower", "emit"])
@pytest.mark.parametrize("name", SHAPES)
def test_stage(name, stage, benchmark, target):
    from cutile.lowering.emit import emit
    from cutile.lowering.pipeline import lower

    module = trace(name)
    work = {
        "trace": (trace, name),
        "parse": (ct.parse, str(module)),
        "lower": (lower, module.ir),
        "emit": (emit, lower(module.ir)),
    }
    function, argument = work[stage]
    benchmark.pedantic(function, [argument], rounds=10, warmup_rounds=1)
    target("ms")


@pytest.mark.benchmark(group="compile")
@pytest.mark.parametrize("name", SHAPES)
def test_trace_lower_and_emit(name, benchmark, target):
    benchmark.pedantic(lambda: trace(name).emit(), rounds=10, warmup_rounds=1)
    target("ms", 150, 50)


@pytest.mark.benchmark(group="compile")
@pytest.mark.parametrize("name", COLD_COMPILE_SECONDS)
def test_cold_compile(name, benchmark, target, monkeypatch, tmp_path):
    try:
        compiler.require_tools(name)
    except ct.TileError as error:
        pytest.skip(error.message)
    monkeypatch.setenv("CUTILE_CACHE_DIR", str(tmp_path))

    def empty_the_cache():
        cache.clear()

    benchmark.pedantic(lambda: trace(name).compile(), setup=empty_the_cache, rounds=3, warmup_rounds=1)
    target("s", *COLD_COMPILE_SECONDS[name])


@pytest.mark.benchmark(group="compile")
@pytest.mark.parametrize("to", ["cubin", "launcher"])
@pytest.mark.parametrize("name", SHAPES)
def test_cold_compile_triton(name, to, triton, benchmark, target, monkeypatch, tmp_path, request):
    """Our figure includes the host code that launches the kernel, which Triton compiles at the first launch."""
    if to == "launcher":
        request.getfixturevalue("triton_launch")

    def empty_the_cache():
        monkeypatch.setenv("TRITON_CACHE_DIR", tempfile.mkdtemp(dir=tmp_path))

    compile = functools.partial(triton.compile_for_hopper, name, to == "launcher")
    benchmark.pedantic(compile, setup=empty_the_cache, rounds=3, warmup_rounds=1)
    target("s")


@pytest.mark.benchmark(group="compile")
def test_ten_times_the_ops(benchmark, target):
    from cutile.lowering.pipeline import lower

    short, long = (str(kernels.chain.trace(*small_arrays()[:2], length=length)) for length in (100, 1000))
    base = []

    def time_the_short_one():
        """Before each round, so that both meet the machine in the same state."""
        base.append(timeit.timeit(lambda: lower(ct.parse(short).ir), "import gc; gc.enable()", number=1))

    benchmark.pedantic(lambda: lower(ct.parse(long).ir), setup=time_the_short_one, rounds=9)
    target("x", 12, 12, benchmark.stats and benchmark.stats["min"] / min(base))


def time_calls(benchmark, function, *args):
    function(*args)
    benchmark.pedantic(function, args, rounds=50, iterations=200)


@pytest.mark.benchmark(group="warm call")
def test_dispatch(benchmark, target, monkeypatch):
    """A warm call on three arrays, up to the compiled function."""
    pretend = PretendGpu(monkeypatch, runs=False)
    time_calls(benchmark, ct.Kernel(kernels.add.function, kernels.add.specs), *map(pretend.array, small_arrays()))
    target("us")


@pytest.mark.benchmark(group="warm call")
def test_dispatch_tile_file(benchmark, target, monkeypatch):
    pretend = PretendGpu(monkeypatch, runs=False)
    time_calls(benchmark, ct.parse(str(PARSED)), *map(pretend.array, np.ones((3, 8, 8), ct.bfloat16.numpy)))
    target("us")


@pytest.mark.benchmark(group="warm call")
@pytest.mark.parametrize("name", TINY)
def test_dispatch_op(name, benchmark, target, monkeypatch):
    """This includes making the result."""
    PretendGpu(monkeypatch, runs=False)
    time_calls(benchmark, TINY[name].run, op(name), *blank_inputs(TINY[name], ORDINAL))
    target("us")


@pytest.mark.benchmark(group="warm call")
def test_launch_split(gpu, benchmark, target):
    """A split walk also finds its stream's workspace."""
    time_calls(benchmark, *split_call())
    target("us")


@pytest.mark.benchmark(group="warm call")
@pytest.mark.parametrize("through", ["eager", "torch.compile"])
@pytest.mark.parametrize("name", TINY)
def test_launch_op_on_tensors(name, through, torch, benchmark, target):
    from benchmarks.timing import random_inputs

    function = functools.partial(getattr(ct.ops, name), **TINY[name].options, **TINY[name].settings)
    torch.compiler.reset()
    function = function if through == "eager" else torch.compile(function, fullgraph=True)
    time_calls(benchmark, function, *random_inputs(TINY[name], "cuda"))
    target("us")


@pytest.mark.benchmark(group="warm call")
def test_launch(gpu, benchmark, target):
    """The same through the driver, which the target leaves out: it applies where an emulator skips the launch."""
    time_calls(benchmark, kernels.add, *map(ct.to_device, small_arrays()))
    target("us", *(6, 3) if os.environ.get("HOPPER_EMU_SKIP") else ())


@pytest.mark.benchmark(group="warm call")
def test_launch_triton(triton_launch, benchmark, target):
    time_calls(benchmark, triton_launch)
    target("us")


@pytest.mark.benchmark(group="warm call")
@pytest.mark.parametrize("name", ["add", *TINY])
def test_launch_over_triton(name, triton_launch, benchmark, target):
    """Our time for a kernel, or for an op with its result, over Triton's for a kernel of three arrays, interleaved."""
    if name == "add":
        ours = functools.partial(kernels.add, *map(ct.to_device, small_arrays()))
    else:
        ours = functools.partial(
            getattr(ct.ops, name), *blank_inputs(TINY[name]), **TINY[name].options, **TINY[name].settings
        )
    time_calls(benchmark, ours)
    ratios = [timeit.timeit(ours, number=200) / timeit.timeit(triton_launch, number=200) for _ in range(31)]
    target("x", 1, 0.5, statistics.median(ratios))


@pytest.mark.benchmark(group="warm call")
@pytest.mark.parametrize("through", ["cutile", "triton"])
def test_launch_on_tensors(through, torch, benchmark, target, request):
    launch = request.getfixturevalue("triton").launch_add if through == "triton" else kernels.add
    time_calls(benchmark, launch, *(torch.from_numpy(array).cuda() for array in small_arrays()))
    target("us")


@pytest.mark.benchmark(group="simulator")
def test_simulate_matmul_1024(benchmark, target):
    a, b, c = np.random.default_rng(0).standard_normal((3, 1024, 1024)).astype(ct.bfloat16.numpy)
    benchmark.pedantic(kernels.matmul, (a, b, c), rounds=5, warmup_rounds=1)
    target("s", 0.36, 0.12)


@pytest.mark.benchmark(group="simulator")
def test_race_check_matmul_512(benchmark, target):
    """Lowers it, runs its pipeline with late copies, and compares the result with the first level's."""
    from cutile.simulator.checker import check

    arrays = np.random.default_rng(0).standard_normal((3, 512, 512)).astype(ct.bfloat16.numpy)
    benchmark.pedantic(check, (kernels.matmul, list(arrays)), rounds=5, warmup_rounds=1)
    target("s", 0.64, 0.16)
