"""A name that the language lacks is answered with the nearest thing that it has."""

import re
from pathlib import Path

import numpy as np
import pytest

import cutile as ct
from cutile.language.unknown import COUNTERPARTS

(M,) = ct.axes("M")


@pytest.mark.parametrize(
    ("ask", "fix"),
    [
        (lambda x, block: ct.cumsun, "did you mean cumsum"),
        (lambda x, block: ct.program_id(0), "ct.blocks"),
        (lambda x, block: ct.astype, "use tile.astype"),
        (lambda x, block: ct.qqq, "see docs/language.md"),
        (lambda x, block: x[block].to(ct.int32), "x.astype"),
        (lambda x, block: x[block].exp(), "use ct.exp"),
        (lambda x, block: x[block].argmx(M), "did you mean argmax"),
        (lambda x, block: x.shape[0], "ct.extent"),
        (lambda x, block: x.atomic_add(block, 1), "fetch_add"),
        (lambda x, block: x.sum(M), "use ct.sum"),
        (lambda x, block: block.indices(M), "did you mean index"),
        (lambda x, block: x[block].sum(axis=0), "call it as sum(x, over)"),
        (lambda x, block: block.within(M, end=3), "call it as within(axis, start=None, stop=None)"),
        (lambda x, block: x[block].cumsum(-1), "axes have names"),
        (lambda x, block: x + block.index(M), "not a pointer"),
        (lambda x, block: ct.exp(x[block].sort(M)), "values, indices ="),
        (lambda x, block: ct.scan(lambda a, b, c, d: (a, b), (x[block], 1), M), "is given two tuples"),
    ],
)
def test_the_nearest_thing_is_named(ask, fix):
    @ct.kernel(x=ct.update(M))
    def kernel(x):
        for block in ct.blocks({M: 4}):
            x[block] = ask(x, block)

    with pytest.raises(ct.TileError, match=re.escape(fix)) as raised:
        kernel(np.zeros(4, np.float32))
    assert (raised.value.location.file, raised.value.location.line) == (__file__, ask.__code__.co_firstlineno)


def dot(a, b):
    return a * b


def test_a_users_own_function_keeps_its_error():
    @ct.kernel(x=ct.update(M))
    def kernel(x):
        for block in ct.blocks({M: 4}):
            x[block] = dot(x[block])

    with pytest.raises(TypeError) as raised:
        kernel(np.zeros(4, np.float32))
    assert not isinstance(raised.value, ct.TileError)


def test_python_still_sees_an_absent_attribute():
    assert not hasattr(ct, "jit") and not hasattr(ct, "__wrapped__")
    with pytest.raises(ImportError):
        from cutile import jit  # noqa: F401


def test_the_fixes_name_only_what_exists():
    assert [name for name in COUNTERPARTS if hasattr(ct, name)] == ["load"]  # which reads a file
    assert all(hasattr(ct, name) for fix in COUNTERPARTS.values() for name in re.findall(r"\bct\.(\w+)", fix))


@pytest.mark.torch
def test_all_of_tritons_language_is_mapped():
    names = pytest.importorskip("triton.language").__all__
    assert not [
        name for name in names if name not in COUNTERPARTS and not hasattr(ct, name) and not hasattr(ct.Tile, name)
    ]
    page = (Path(__file__).parents[2] / "docs" / "triton.md").read_text("utf-8")
    listed = re.findall(r"`(?:tl\.)?(\w+)", "".join(row.split("|")[1] for row in re.findall(r"(?m)^\|.*", page)))
    assert not set(names) - set(listed)
