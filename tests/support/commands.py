"""Runs the `cutile` command in this process."""

from click.testing import CliRunner

from cutile.cli import main
from tests.support import ROOT

MATMUL = ROOT / "examples/matmul.tile"


def cutile(*words, input=None, status=0):
    result = CliRunner().invoke(main, [str(word) for word in words], input=input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output
