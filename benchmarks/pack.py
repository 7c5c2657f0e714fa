"""Packs what a GPU machine without the CuTe DSL or a network needs to run the GPU tests, benchmarks and sweep.

Every kernel that they launch is found by running them on a pretend GPU, and compiled. No GPU is needed here.
"""

import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import click
import pytest

import cutile as ct
from benchmarks import gradient_cases, test_host
from benchmarks.cases import GROUPS, REHEARSAL_EXTENT
from benchmarks.library import blank_inputs
from benchmarks.sweep import SWEEPS
from cutile.runtime import cache
from tests.support.pretend import PretendGpu

ROOT = Path(__file__).parent.parent
MOST_BYTES = 60 * 2**20
CARRIED = ("lark", "apache-tvm-ffi", "threadpoolctl")  # a machine with PyTorch and pytest has the other dependencies
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_24_x86_64", "manylinux2014_x86_64")


def pretend():
    PretendGpu(pytest.MonkeyPatch(), compiles=True, runs=False)


def compile_group(index):
    """Compiles one group's kernels, and returns what went wrong."""
    group, failures = GROUPS[index], []
    for case in [*group.cases, group.cases[0].shrunk(REHEARSAL_EXTENT)]:
        try:
            if isinstance(group.ours, gradient_cases.Backward):
                gradient_cases.binaries(group.ours, case)
                continue
            inputs = blank_inputs(case)
            case.run(group.ours, *inputs)
            for weight in (x for x in inputs if isinstance(x, ct.ops.QuantizedWeight)):
                weight.dequantize()  # for the peers
        except Exception as error:
            failures.append(f"{group.name} {case.label}: {type(error).__name__}: {str(error)[:200]}")
    return failures


def compile_sweep(name):
    sweep = SWEEPS[name]
    for case in sweep.cases:
        sweep.tuned.tuning(*sweep.arguments(blank_inputs(case))).screen()


def compile_host_benchmarks():
    exec(test_host.FIRST_LAUNCH, {})
    test_host.kernels.add(*map(ct.to_device, test_host.small_arrays()))
    kernel, *arrays = test_host.split_call()
    kernel(*arrays)


def compile_everything(tests, only):
    if not (find_spec("torch") and find_spec("transformers")):
        raise click.ClickException('the kernels of the PyTorch tests need it installed: pip install ".[torch]"')
    click.echo("compiling the kernels of the GPU tests")
    # A test that needs a real driver may fail here, which matters only if it had kernels left to compile.
    options = ["-m", "gpu", "--fill-cache", "-n", "auto", "--maxprocesses", "8", "-q", "--tb=no"]
    subprocess.run([sys.executable, "-m", "pytest", *options, *tests], cwd=ROOT)
    click.echo("compiling the kernels of the benchmarks and the sweep")
    groups = [index for index, group in enumerate(GROUPS) if only in group.name]
    with ProcessPoolExecutor(initializer=pretend) as pool:
        pool.submit(compile_host_benchmarks).result()
        for name in (name for name in SWEEPS if only in name):  # each compiles in parallel by itself
            pool.submit(compile_sweep, name).result()
        return [failure for failures in pool.map(compile_group, groups) for failure in failures]


def write_archives(folder, entries):
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0")[:-1]
    with tempfile.TemporaryDirectory() as exported, tarfile.open(folder / "cutile.tar.xz", "w:xz") as archive:
        cache.export(Path(exported), entries)
        runtime = Path(exported, cache.RUNTIME_LIBRARY)
        (folder / f"{runtime.name}.xz").write_bytes(lzma.compress(runtime.read_bytes(), preset=2))
        runtime.unlink()
        archive.add(exported, "cache")
        for name in names:
            if (ROOT / name).exists():
                archive.add(ROOT / name, f"source/{name}", recursive=False)


def download_wheels(folder, python):
    platforms = [word for platform in PLATFORMS for word in ("--platform", platform)]
    options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--only-binary=:all:", "--python-version", python]
    wanted = [f"{name}=={version(name)}" for name in CARRIED]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *platforms, "-d", folder, *wanted], check=True)


@click.command()
@click.argument("tests", nargs=-1)
@click.option("--python", default="3.12", show_default=True, help="The Python version of the GPU machine.")
@click.option("--only", default="", help="Pack only the groups of benchmarks and the sweeps whose names contain this.")
def main(tests, python, only):
    """Write pack/, whose script `run` does the rest on the GPU machine. TESTS narrows the GPU tests."""
    started, folder = time.time(), ROOT / "pack"
    failures = compile_everything(tests, only)
    entries = [entry for entry in cache.entries() if entry.used >= started]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    write_archives(folder, entries)
    download_wheels(folder, python)
    shutil.copy(ROOT / "benchmarks/run_pack.sh", folder / "run")
    size = sum(file.stat().st_size for file in folder.iterdir())
    click.echo(f"packed {len(entries)} kernels into {folder} ({size / 2**20:.1f} MiB); run pack/run on the GPU machine")
    if size > MOST_BYTES:
        failures.append(f"the pack is larger than {MOST_BYTES >> 20} MiB")
    if failures:
        raise click.ClickException("the pack is incomplete:\n" + "\n".join(failures))


if __name__ == "__main__":
    main()
