"""`cutile cache`: lists, clears and exports the compiled kernels on disk."""

from __future__ import annotations

import time
from pathlib import Path

import click

from cutile.grammar.errors import counted
from cutile.runtime import cache


@click.group("cache", invoke_without_command=True)
@click.pass_context
def group(context: click.Context) -> None:
    """List, clear or export the cache of compiled kernels."""
    if context.invoked_subcommand is None:
        context.invoke(list_)


@group.command("list")
def list_() -> None:
    """List the kernels, most recently used first."""
    entries = cache.entries()
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        click.echo(f"{used}  {entry.size / 2**10:6.0f} KB  {entry.name}")
    size = sum(entry.size for entry in entries)
    kernels = counted(len(entries), "kernel")
    click.echo(f"{kernels}, {size / 2**20:.1f} of {cache.most_bytes() >> 20} MB, in {cache.directory()}")


@group.command()
def clear() -> None:
    """Remove every kernel."""
    click.echo(f"removed {counted(cache.clear(), 'kernel')} from {cache.directory()}")


@group.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def export(folder: Path) -> None:
    """Copy the kernels and their runtime to FOLDER, to be CUTILE_CACHE_DIR where the CuTe DSL is not installed."""
    click.echo(f"exported {counted(cache.export(folder, cache.entries()), 'kernel')} to {folder}")
