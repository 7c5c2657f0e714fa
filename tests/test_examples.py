"""Each example runs as a script, and passes its own checks against float64."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
SCRIPTS = {path.name for path in EXAMPLES.glob("*.py")} - {"__init__.py", "harness.py", "llama.py", "fine_tune.py"}


@pytest.mark.parametrize("name", sorted(SCRIPTS))
def test_example(name, backend, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "--gpu"] if backend.name == "gpu" else [name])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert ": ok" in capsys.readouterr().out
