"""The commands that take a `.tile` file towards a binary: `lower`, `emit` and `build`; and `grad`."""

from __future__ import annotations

import urllib.parse
from pathlib import Path

import click

from cutile.cli.files import TILE_FILE, module_argument
from cutile.grammar.declare import PHASES, Phase
from cutile.grammar.nodes import Op
from cutile.kernels import Module


@click.command()
@module_argument
@click.option("--to", type=click.Choice(PHASES), help="The phase to stop at.  [default: hopper]")
@click.option("--passes", metavar="A,B", help="Run only these passes, in this order.")
@click.option("--print-after-all", is_flag=True, help="Print the IR after every pass.")
def lower(module: Module, to: Phase | None, passes: str | None, print_after_all: bool) -> None:
    """Print a kernel's lowered IR. FILE.tile may be - for standard input."""
    from cutile.lowering import pipeline

    if to and passes is not None:
        raise click.UsageError("give --to or --passes, not both")
    names = None if passes is None else passes.replace(",", " ").split()

    def show(name: str, kernel: Op) -> None:
        click.secho(f"// after {name}", bold=True)
        click.echo(Module(kernel))

    lowered = pipeline.lower(module.ir, to or "hopper", names, show if print_after_all else None)
    if not print_after_all:
        click.echo(Module(lowered), nl=False)


@click.command()
@module_argument
@click.option("--dsl", "form", flag_value="dsl", default=True, help="Standalone CuTe DSL.  [default]")
@click.option("--ptx", "form", flag_value="ptx", help="PTX.")
@click.option("--sass", "form", flag_value="sass", help="SASS, which needs the sass extra.")
def emit(module: Module, form: str) -> None:
    """Print a kernel's CuTe DSL, PTX or SASS. No GPU is needed."""
    click.echo(module.emit() if form == "dsl" else getattr(module.compile(), form), nl=False)


@click.command()
@module_argument
@click.option("--wrt", metavar="A,B", help="The operands that get a gradient.  [default: all loaded floats]")
@click.option("--of", metavar="C,D", help="The outputs that are given one.  [default: all floats]")
@click.option("--deterministic", is_flag=True, help="Use no atomic additions.")
@click.option(
    "-o", "--output", type=click.Path(file_okay=False, path_type=Path), metavar="DIR", help="Save each as NAME.tile."
)
def grad(module: Module, wrt: str | None, of: str | None, deterministic: bool, output: Path | None) -> None:
    """Print the kernels of a backward pass, in the order in which they run.

    If the forward pass saves anything, it comes first.
    """
    wanted, given = (None if names is None else names.replace(",", " ").split() for names in (wrt, of))
    gradient = module.gradient(wrt=wanted, of=given, deterministic=deterministic)
    if output is None:
        click.echo(gradient, nl=False)
        return
    output.mkdir(parents=True, exist_ok=True)
    forward = {f"{module.name}_forward": gradient.forward} if gradient.saved else {}
    for name, kernel in (forward | gradient.kernels).items():
        (path := output / f"{urllib.parse.quote(name, safe='')}.tile").write_text(str(kernel), "utf-8")
        click.echo(path)


@click.command()
@click.argument("modules", type=TILE_FILE, nargs=-1, required=True, metavar="FILE.tile...")
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), required=True, metavar="DIR")
def build(modules: tuple[Module, ...], output: Path) -> None:
    """Compile kernels into a folder that ct.load reads where the CuTe DSL is not installed.

    Files whose kernels share a name become variants of one kernel.
    """
    from cutile.runtime import ahead_of_time

    for library in ahead_of_time.build([module.ir for module in modules], output):
        click.echo(library)
