"""The `python` blocks of each page run, as one script, and print what their `# prints:` comments say.

A block that calls `to_device` runs only where there is a GPU. Fence a block as `py` to show code that is not run.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def script(page, on_gpu):
    """The page's code, with each line at its own number."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if on_gpu or "to_device(" not in block[1]:
            code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


def cases():
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")]):
        anywhere, everything = script(page, False), script(page, True)
        if anywhere:
            yield pytest.param(anywhere, id=page.name)
        if everything != anywhere:
            yield pytest.param(everything, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize("code", list(cases()))
def test_page(code, tmp_path, request):
    if request.config.getoption("--fill-cache"):
        pretend = "import pytest; from tests.support.pretend import PretendGpu"
        code = f"{pretend}; PretendGpu(pytest.MonkeyPatch(), compiles=True){code}"
    (tmp_path / "page.py").write_text(code, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "PYTHONUTF8": "1"}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    assert all(promised in done.stdout for promised in re.findall(r"# prints: (.*)", code)), done.stdout
