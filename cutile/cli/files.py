"""The arguments that commands share."""

from __future__ import annotations

from typing import Any

import click

from cutile.grammar.errors import TileError
from cutile.kernels import parse


class _TileFile(click.File):
    name = "file.tile"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        name = "<stdin>" if value == "-" else str(value)
        try:
            text = super().convert(value, param, ctx).read().decode("utf-8")
        except UnicodeDecodeError as error:
            raise TileError(f"{name} is not UTF-8 text (see byte {error.start})", "save it as UTF-8") from None
        return parse(text, name)


TILE_FILE = _TileFile("rb")  # gives a Module; `-` is standard input
module_argument = click.argument("module", type=TILE_FILE, metavar="FILE.tile")
words_argument = click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
