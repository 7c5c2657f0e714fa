"""Each pass turns `golden/NAME.in.tile` into `golden/NAME.out.tile`. `CUTILE_REGOLD=1` writes the second anew.

To make an input, cut the dump before the pass out of `cutile lower FILE --print-after-all`, or write one by hand.
"""

import os
from pathlib import Path

import pytest

from cutile.grammar.parser import parse
from cutile.grammar.printer import to_text
from cutile.grammar.verifier import verify
from cutile.lowering.pipeline import CLEANUPS, PASSES, lower

GOLDEN = Path(__file__).parent / "golden"


def text_of(kernel):
    """Less the notes, which name lines of the input."""
    bare = kernel.clone()
    bare.attributes.pop("notes", None)
    return to_text(bare, locations=False)


@pytest.mark.parametrize("name", [*PASSES, *CLEANUPS])
def test_a_pass_gives_its_golden_output(name):
    before, golden = parse((GOLDEN / f"{name}.in.tile").read_text()), GOLDEN / f"{name}.out.tile"
    verify(after := lower(before, passes=[name]))
    unmarked = after.clone()
    for attribute in ("phase", "after"):
        unmarked.attributes.pop(attribute, None)
        before.attributes.pop(attribute, None)
    assert text_of(unmarked) != text_of(before)
    if os.environ.get("CUTILE_REGOLD"):
        golden.write_text(text_of(after))
    assert text_of(after) == golden.read_text()
