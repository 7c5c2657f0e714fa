"""`cutile run`: calls a `.tile` file on `.npy` files or random inputs."""

from __future__ import annotations

from pathlib import Path

import click
import numpy as np

from cutile.cli.files import module_argument, words_argument
from cutile.grammar.dtypes import Array
from cutile.grammar.errors import TileError
from cutile.kernels import Module
from cutile.runtime import driver
from cutile.runtime.arrays import to_numpy
from cutile.runtime.arrays.device import to_device

_TILES = 2


@click.command()
@module_argument
@words_argument
@click.option("--on", type=click.Choice(["gpu", "simulator"]), help="[default: the GPU if there is one]")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Seeds the random inputs.")
@click.option(
    "-o", "--output", type=click.Path(file_okay=False, path_type=Path), metavar="DIR", help="Save outputs as NAME.npy."
)
def run(module: Module, words: tuple[str, ...], on: str | None, seed: int, output: Path | None) -> None:
    """Run a kernel and summarise its outputs.

    NAME=VALUE gives an operand a .npy file (a=a.npy), an axis its extent (M=512), or a scalar its value (scale=0.5).
    Other inputs are random, other scalars are 1, and other extents are two tiles.
    """
    from cutile.simulator.samples import sample

    args, extents = sample(module.ir, words, seed, tiles=_TILES, steps=_TILES)
    on_gpu = on == "gpu" or (on is None and driver.why_no_gpu() is None)
    place = f"on {driver.hopper(0).name}" if on_gpu else "in the simulator"
    if on_gpu:
        args = [to_device(x) if isinstance(x, np.ndarray) else x for x in args]
    module(*args, **extents)
    click.echo(f"ran {module.name} {place} with {', '.join(f'{axis}={n}' for axis, n in extents.items())}")
    for position in module.outputs({}):
        value, result = module.ir.body.arguments[position], to_numpy(args[position])
        click.echo(f"{value.name}: {value.dtype}{list(result.shape)}{_summary(result)}")
        if output:
            _save(output, value.name, result)


def _summary(array: Array) -> str:
    if not array.size:
        return ""
    wide = array.astype(np.float64)
    with np.errstate(all="ignore"):
        return f"  min {wide.min():.6g}  mean {wide.mean():.6g}  max {wide.max():.6g}"


def _save(folder: Path, name: str, array: Array) -> None:
    if "/" in name or "\0" in name:
        raise TileError(f"the output {name!r} cannot name a file", "rename it")
    folder.mkdir(parents=True, exist_ok=True)
    has_npy_type = array.dtype.isbuiltin == 1
    np.save(folder / f"{name}.npy", array if has_npy_type else array.astype(np.float32))
