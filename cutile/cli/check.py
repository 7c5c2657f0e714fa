"""`cutile check`: simulates a kernel's lowered pipeline, and compares its results with the first level's."""

from __future__ import annotations

import click

from cutile.cli.files import TILE_FILE, module_argument, words_argument
from cutile.kernels import Module

_TILES, _STEPS = 3.4, 9.4  # ragged, and more steps than the deepest ring that lowering chooses


@click.command()
@module_argument
@words_argument
@click.option("--against", type=TILE_FILE, metavar="FILE.tile", help="The first level of a file that is lowered.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Seeds the inputs and the order.")
@click.option("--processors", type=click.IntRange(1, 2**20), default=2, show_default=True, help="Of the device.")
def check(module: Module, words: tuple[str, ...], against: Module | None, seed: int, processors: int) -> None:
    """Look for races, deadlocks and missing fences on the CPU.

    The file is lowered first unless it is already. NAME=VALUE sets operands, extents and scalars as for `run`.
    Other extents are a few ragged tiles. A fault is reported at its source line, and the exit status is then 1.
    """
    from cutile import simulator
    from cutile.simulator.samples import sample

    arguments, extents = sample(module.ir, words, seed, tiles=_TILES, steps=_STEPS)
    click.echo(f"checking {module.name} with {', '.join(f'{axis}={n}' for axis, n in extents.items())}")
    click.echo(simulator.check(module, arguments, extents, seed=seed, processors=processors, against=against))
