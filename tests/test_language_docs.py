"""The examples of the language reference run, and their assertions hold."""

import re
from pathlib import Path


def test_the_reference_examples(capsys):
    page = (Path(__file__).parent.parent / "docs" / "language.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert capsys.readouterr().out == "total = 4.0\n"
