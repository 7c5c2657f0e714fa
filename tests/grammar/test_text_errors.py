"""What the parser says of bad text, its limits, and a fuzz of it."""

import os
import random
import re

import numpy as np
import pytest

from cutile.grammar.errors import Location, TileError
from cutile.grammar.parser import parse
from cutile.grammar.printer import to_text
from cutile.grammar.syntax import LONGEST_TEXT
from cutile.grammar.types import TensorType
from cutile.grammar.verifier import DEEPEST_BODY, verify
from cutile.simulator import simulate
from tests.support.handwritten import EXAMPLES, kernel_text, refusal


def test_a_syntax_error_in_full():
    assert str(refusal(kernel_text("\tt = tile.load (x block)"))) == (
        "test.tile:5: expected `)` or `,`, but found `block`\n"
        "    t = tile.load (x block)\n"
        "                     ^\n"
        "fix: separate items with `,`, and write a named one as key: value"
    )


@pytest.mark.parametrize(
    ("ops", "column", "message", "fix"),
    [
        ("t = tile.load (x, block)\nu = math.neg (t)", 25, "expected `;` before `u`", "separate ops"),
        ("t = tile.load (x, block;", 24, "but found `;`", "close the `(` of line 5"),
        ("t = tile.full [value: ] : f32", 23, "expected a value", "key: value"),
        ("t = tile.full [value: 1] : 3", 28, "expected a type", "tile.value<f32, [M: 64]>"),
        ("t = load (x, block)", 5, "expected a dotted name", "write an op as"),
        ("%t = tile.load (x, block)", 1, 'unexpected character "%"', "without a sigil"),
        ("# a comment", 1, 'unexpected character "#"', "//"),
        ('tile.print (x) [label: "open]', 24, "no end", "close the string"),
        ('tile.print (x) [label: "\\q"]', 24, "\\q is not an escape", "\\n"),
        ('tile.print (x) [label: "\\u{110000}"]', 24, "is not an escape", "code point"),
        ("t = tile.laod (x, block)", 5, "there is no op tile.laod", "did you mean tile.load?"),
        ("t = tile.load (x, blok)", 19, "blok is not defined", "did you mean block?"),
        ("x = tile.load (x, block)", 1, "x is already defined", "own name"),
        ("t = tile.full [value: 1, value: 2] : f32", 26, "value is given twice", "remove one"),
        (f"t = tile.full [value: {'9' * 5000}] : f32", 23, "more than 64 bits", "float"),
        ("t = tile.full [value: 1] : float32", 28, "float32 is not the type of a value", "write f32"),
        ("t = tile.full [value: 1] : tile.axis", 28, "is not the type of a value", "scalar type"),
        ("t = tile.full [value: 1] : tile.valeu<f32>", 28, "no type or record", "tile.value"),
        ("t = tile.full [value: 1] : tile.value", 28, "lacks its dtype", "tile.value<dtype, shape, layout: ...>"),
        ("t = tile.full [value: 1] : tile.value<f32, [], none>", 28, "too many unnamed", "layout: ..."),
        ("t = tile.full [value: 1] : tile.value<f32, [], layuot: none>", 28, "no field layuot", "layout?"),
        ("t = tile.full [value: 1] : #9", 28, "#9 is not defined", "add #9 ="),
        ("t = tile.load (x, block) !9", 26, "!9 is not defined", "add !9 ="),
        ("t = tile.full [value: 1]", 5, "must state its result", ": f32"),
        ("t = tile.load (x, block) : f32, f32", 5, "1 result and 2 types", "one type for each"),
        ("tile.load (x, block)", 1, "gives 1 value, not 0", "tile.value<f32, [M: 4]>"),
        ("tile.walk (block) [tiles: {M: 2}] { ^each(s): }", 37, "is not ^each", "^step"),
        ("tile.walk (block) [tiles: {M: 2}] { }", 1, "takes 1 value, not 0", "tile.region<[M: 2]>"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_point_at_the_fault(ops, column, message, fix):
    error = refusal(kernel_text(ops))
    assert error.location == Location("test.tile", 5, column)
    assert message in error.message
    assert fix in error.fix
    assert len(str(error)) < 500


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("", 1, "expected a kernel"),
        ("// nothing\n", 1, "expected a kernel"),
        ("import cutile as ct", 1, "expected a kernel"),
        ("tile.yield", 1, "out of place"),
        ("tile.kernel {}", 1, "@name"),
        ("tile.kernel @k { ^entry(x): }", 1, "x has no type"),
        (kernel_text()[:-2], 1, "this `{` is never closed"),
        (kernel_text() * 2, 8, "found `tile.kernel`"),
        (kernel_text() + "!0 = none\n!0 = none", 9, "!0 is defined twice"),
        (kernel_text() + '!0 = "k.py":1.5', 8, "not a location"),
        (kernel_text() + "#0 = tile.value<f32, [], layout: #0>", 8, "#0 is not defined"),
        (kernel_text("syntax ~ of the future", attributes="format: 3"), 1, "in format 3"),
        (kernel_text(attributes="format: 0"), 1, "format version is 0"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_errors_in_the_file_as_a_whole(text, line, message):
    error = refusal(text)
    assert error.location.line == line
    assert message in error.message


@pytest.mark.parametrize(
    "ops", ["t = tile.load (y, block) !0", "tile.level [scope: block, tiles: {}] { ^each(b): } !0"]
)
def test_errors_point_at_the_text_and_not_its_source(ops):
    assert str(refusal(kernel_text(ops) + '!0 = "kernel.py":77')).startswith("test.tile:5: ")


def test_only_an_ordinary_file_is_opened_for_an_excerpt(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "small").write_text("the line\n")
    (tmp_path / "huge").write_text("the line\n")
    os.truncate(tmp_path / "huge", 2**30)
    (tmp_path / "binary").write_bytes(b"\xff\xfe\x00\n")
    (tmp_path / "coded").write_text("# coding: hex\n")
    assert "the line" in Location(str(tmp_path / "small"), 1).excerpt()
    for name in ["fifo", "huge", "binary", "coded", "missing", "nul\x00", ""]:
        assert Location(f"{tmp_path}/{name}", 1).excerpt() == ""


def branches(depth):
    return kernel_text(
        "c = tile.full [value: true] : bool;" + "tile.if (c) {" * depth + "n = math.not (c)" + "}" * depth
    )


def test_limits():
    assert to_text(parse(to_text(parse(branches(DEEPEST_BODY - 2))))).count("tile.if") == DEEPEST_BODY - 2
    assert "bodies are nested more than" in refusal(branches(DEEPEST_BODY - 1)).message
    assert "brackets are nested more than" in refusal(branches(100_000)).message
    assert "brackets are nested more than" in refusal(kernel_text(attributes="notes: " + "[" * 100_000)).message
    assert "over the limit" in refusal(" " * (LONGEST_TEXT + 1)).message


TOKEN = re.compile(r'"[^"]*"|[-!#^]?[\w.]+|\S')
ODD_TOKENS = [
    "0",
    "1",
    "-1",
    "3",
    "2.5",
    "nan",
    "none",
    "true",
    '""',
    "[]",
    "{}",
    "i32",
    "bool",
    "9" * 19,
    "tile.region",
]
ASSORTED = kernel_text(
    """
    rows = tile.load (table, block); sent = tile.route (block, rows) [axis: V];
    start = tile.start (block) [axis: M]; stop = tile.extent [axis: N]; part = tile.range (sent, start, stop) [axis: N];
    t = tile.load (x, part); cut = tile.slice (t) [axis: N, start: 1, size: 2];
    count = tile.iota : tile.value<i32, [N: 4]>;
    both = tile.concat (cut, cut) [axis: N]; named = tile.rename (count) [axes: {N: J}]; small = math.lt (start, stop);
    picked = tile.if (small) { tile.yield (both) } { sums = tile.cumsum (t) [over: N]; tile.yield (sums) };
    narrow = math.cast (picked) : tile.value<f16, [M: 4, N: 4]>; tile.store (y, block, narrow);
    laid = tile.full [value: 1]
        : tile.value<f32, [M: 4], layout: hopper.layout<threads: [[4, M, 1], [8]], registers: []>>
    """,
    "x: tile.tensor<f32, [V, tile.map<{N: 2}, offset: -1, divisor: 2>], align: 4>, table: tile.tensor<i32, [M]>,"
    "ends: tile.tensor<i32, [G]>, y: tile.tensor<f16, [M, N], access: accumulate>, scale: f32",
    axes="N: tile.axis<extent: 4, size: small>, P: tile.axis<fuses: [M, N]>",
    attributes="positive: [4], cluster: {M: 2}",
    ends="ends",
    runs="M",
)


def mutated(tokens, rng):
    tokens = list(tokens)
    for _ in range(rng.choice([1, 1, 2])):
        place = rng.randrange(len(tokens))
        alike = [token for token in tokens + ODD_TOKENS if token[0].isalpha() == tokens[place][0].isalpha()]
        words = [token for token in alike if ("." in token) == ("." in tokens[place])]
        choices = [[], [rng.choice(ODD_TOKENS)], [rng.choice(tokens), tokens[place]], *[[rng.choice(words)]] * 3]
        tokens[place : place + 1] = rng.choice(choices)
    return " ".join(tokens)


def run_on_small_arrays(kernel):
    extents = {name: 3 if axis.extent is None else axis.extent for name, axis in kernel["axes"].items()}
    arguments = [
        np.ones([extents.get(dim, 3) for dim in type.dims], type.dtype.numpy) if isinstance(type, TensorType) else 1
        for type in (argument.type for argument in kernel.body.arguments)
    ]
    simulate(kernel, arguments, extents)


@pytest.mark.parametrize("seed", range(3))
def test_mutated_text_is_refused_or_round_trips_and_runs(seed):
    rng = random.Random(seed)
    texts = [ASSORTED, to_text(parse(ASSORTED)), to_text(parse((EXAMPLES / "matmul.tile").read_text(encoding="utf-8")))]
    tokens, accepted = TOKEN.findall(texts[seed % 3]), 0
    for _ in range(300):
        try:
            kernel = parse(mutated(tokens, rng))
        except TileError as error:
            assert error.location and error.fix in str(error)
            continue
        accepted += 1
        verify(kernel)
        assert to_text(parse(to_text(kernel))) == to_text(kernel)
        run_on_small_arrays(kernel)
    assert 0 < accepted < 300
