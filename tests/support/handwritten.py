"""Short ways to write a kernel's text in a test, and to run it."""

import pytest

from cutile.grammar.errors import TileError
from cutile.grammar.parser import parse
from cutile.simulator import simulate
from tests.support import ROOT

EXAMPLES = ROOT / "examples"
X_AND_Y = "x: tile.tensor<f32, [M]>, y: tile.tensor<f32, [M], access: write>"


def kernel_text(ops="", arguments=X_AND_Y, tiles="M: 4", axes="", attributes="", ends="", runs=""):
    """A kernel whose level's region is `block`, and whose `ops` start on line 5."""
    level = f"({ends}) [scope: block, runs: {runs}," if ends else "[scope: block,"
    return (
        f"tile.kernel @test [axes: {{{axes}}}, {attributes}] {{\n"
        f"  ^entry({arguments}):\n"
        f"    tile.level {level} tiles: {{{tiles}}}] {{\n"
        f"      ^each(block):\n"
        f"{ops}\n"
        f"    }}\n"
        f"}}\n"
    )


def refusal(text):
    with pytest.raises(TileError) as caught:
        parse(text, "test.tile")
    assert caught.value.fix
    return caught.value


def run(text, *arguments, **extents):
    simulate(parse(text), arguments, extents)
