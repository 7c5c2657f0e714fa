"""`cutile demo`: takes a matmul through every stage, and checks its result."""

from __future__ import annotations

import inspect
import time

import click
import numpy as np

import cutile as ct
from cutile.cli.matmul_example import matmul
from cutile.grammar.dtypes import Array
from cutile.kernels import Module
from cutile.runtime import driver

_SIZES = 1100, 1048, 328  # no tile divides any of them
_TOLERANCE = 2.0**-8  # the greatest relative error of rounding to bfloat16


class _Report:
    """Prints a line for each stage, with the time since the line before."""

    def __init__(self) -> None:
        self.started = time.perf_counter()

    def stage(self, name: str, outcome: str) -> None:
        seconds = time.perf_counter() - self.started
        click.echo(f"{click.style(name.ljust(9), fg='cyan', bold=True)} {seconds:6.2f} s  {outcome}")
        self.started = time.perf_counter()

    def check(self, name: str, place: str, result: Array, expected: Array) -> None:
        error = float(np.max(np.abs(result.astype(np.float64) - expected) / (np.abs(expected) + 1)))
        if not error <= _TOLERANCE:
            raise click.ClickException(f"the result {place} differs from float64 by {error:.1e}")
        self.stage(name, f"{click.style('matches', fg='green')} float64 {place} (greatest error {error:.1e})")


def _lines(text: object) -> str:
    return f"{len(str(text).splitlines())} lines"


@click.command()
def demo() -> None:
    """Take a matmul through every stage, on the GPU if there is one, and check the result."""
    from cutile.lowering.pipeline import lower

    rows, columns, depth = _SIZES
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(ct.bfloat16.numpy) for shape in ((rows, depth), (depth, columns)))
    unwritten = np.full((rows, columns), np.nan, a.dtype)
    expected = a.astype(np.float64) @ b.astype(np.float64)
    click.echo(f"{inspect.getsource(matmul.function)}\nbfloat16, M={rows}, N={columns}, K={depth}\n")

    report = _Report()
    module = matmul.trace(a, b, unwritten)
    report.stage("trace", f"{_lines(module)} of tile IR")
    matmul(a, b, c := unwritten.copy())
    report.check("simulate", "in the simulator", c, expected)
    for level in ("stage", "hopper"):
        lowered = lower(module.ir, level)
        report.stage("lower", f"{_lines(Module(lowered))} of {level} IR")
    for note in lowered.get("notes", ()):
        click.echo(f"{'':22}{note}")
    report.stage("emit", f"{_lines(module.emit())} of CuTe DSL")
    binary = module.compile()
    used = binary.resources
    report.stage(
        "compile",
        f"a cubin of {len(binary.cubin)} bytes for sm_90a: {used.registers} registers, "
        f"{used.spill_store_bytes} bytes spilled",
    )
    if reason := driver.why_no_gpu():
        report.stage("run", f"skipped: {reason}")
        return
    matmul(ct.to_device(a), ct.to_device(b), on_gpu := ct.to_device(unwritten))
    report.check("run", f"on {driver.hopper(0).name}", on_gpu.numpy(), expected)
