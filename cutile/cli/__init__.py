"""The `cutile` command. To add a subcommand, write it in a module of this package and list it below."""

from __future__ import annotations

from typing import Any

import click

from cutile.cli import cache, check, demo, explain, run, stages
from cutile.grammar.errors import TileError
from cutile.runtime.driver import DriverError


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when a reader such as `head` has gone
        except (TileError, DriverError, OSError, MemoryError) as error:
            click.echo(f"{click.style('error:', fg='red', bold=True)} {error}", err=True)
            ctx.exit(1)


@click.group(
    cls=_Group,
    commands=[
        demo.demo,
        stages.lower,
        stages.emit,
        stages.grad,
        run.run,
        check.check,
        explain.explain,
        stages.build,
        cache.group,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="cutile")
@click.option("-v", "--verbose", is_flag=True, help="Say what is traced, compiled and found in the cache.")
def main(verbose: bool) -> None:
    """A tile-kernel compiler for NVIDIA Hopper."""
    if verbose:
        import logging

        logging.basicConfig(format="%(message)s")
        logging.getLogger("cutile").setLevel(logging.DEBUG)
