"""`cutile explain`: what bounds a kernel, what lowering chose and why, what it takes, and a picture of its pipeline."""

from __future__ import annotations

import shutil
from pathlib import Path

import click

from cutile.cli.files import module_argument, words_argument
from cutile.kernels import Module


@click.command()
@module_argument
@words_argument
@click.option("--svg", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Also draw the pipeline.")
@click.option("--no-compile", is_flag=True, help="Leave out registers and spills, which take a compile.")
def explain(module: Module, words: tuple[str, ...], svg: Path | None, no_compile: bool) -> None:
    """Show what bounds a kernel, and its choices, resources and pipeline.

    NAME=VALUE sets the operands, extents and scalars that it is estimated and drawn for, as for `run`.
    """
    from cutile.explain import explain_file

    explanation = explain_file(module, words, compile=not no_compile)
    click.echo(explanation.text(shutil.get_terminal_size((120, 24)).columns))
    if svg:
        svg.write_text(explanation.svg(), encoding="utf-8")
