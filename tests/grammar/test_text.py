"""The printer and the parser: canonical text, what a person may leave out, and strings of every kind."""

import math

import pytest

from cutile.grammar.builder import Builder
from cutile.grammar.declare import DECLARATIONS, declare
from cutile.grammar.dtypes import BF16, F32
from cutile.grammar.errors import Location
from cutile.grammar.layout import Digit, Layout
from cutile.grammar.nodes import FORMAT_VERSION, Block, Op, Value
from cutile.grammar.parser import parse
from cutile.grammar.printer import to_text
from cutile.grammar.types import Axis, BufferType, HandleType, Projection, RegionType, TensorType, ValueType
from cutile.grammar.verifier import verify
from cutile.lowering.pipeline import lower
from tests.support.handwritten import EXAMPLES, kernel_text

MATMUL = (EXAMPLES / "matmul.tile").read_text(encoding="utf-8")
FRAGMENT = Layout((Digit(4, "N", 2), Digit(8, "M", 1), Digit(4)), (Digit(2, "N", 1), Digit(2, "M", 8)))


def round_trip(kernel):
    verify(kernel)
    text = to_text(kernel)
    parsed = parse(text)
    assert to_text(parsed) == text
    return parsed


def find(kernel, name):
    return next(op for op in kernel.body.walk() if op.name == name)


@pytest.fixture
def holder():
    """Makes a kernel of one op that no grammar rule knows, with any attribute and any result type."""
    declare("tile.held", attributes={"held": object}, typed=True)(lambda op, axes: [op.result.type])

    def make(held=None, type=None):
        kernel = Op("tile.kernel", attributes={"axes": {}, "phase": "loops"}, bodies=[Block()], symbol="holder")
        for _ in range(2):
            kernel.body.ops.append(Op("tile.held", attributes={"held": held}))
            kernel.body.ops[-1].add_result(type or ValueType(F32))
        return kernel

    yield make
    del DECLARATIONS["tile.held"]


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.tile")), ids=lambda path: path.name)
def test_examples_round_trip(path):
    kernel = parse(path.read_text(encoding="utf-8"), path.name)
    assert [op.location for op in round_trip(kernel).body.walk()] == [op.location for op in kernel.body.walk()]


def test_canonical_form():
    text = kernel_text(
        "t = tile.load (x, block) !7; c = tile.full [value: true] : bool !8;"
        "tile.if (c) { tile.store (y, block, t) !7; } !8;",
        attributes="depth: 2",
    )
    assert to_text(parse(text + '!7 = "k.py":3:9\n!8 = none', "k.tile")) == (
        "tile.kernel @test [format: 1, axes: {M: tile.axis}, depth: 2] {\n"
        "  ^entry(x: tile.tensor<f32, [M]>, y: tile.tensor<f32, [M], access: write>):\n"
        "    tile.level [scope: block, tiles: {M: 4}] {\n"
        "      ^each(block: tile.region<[M: 4]>):\n"
        "        t = tile.load (x, block) : tile.value<f32, [M: 4]> !0;\n"
        "        c = tile.full [value: true] : bool !1;\n"
        "        tile.if (c) {\n"
        "          ^then:\n"
        "            tile.store (y, block, t) !0\n"
        "        } !1\n"
        "    } !2\n"
        "} !3\n"
        "\n"
        '!0 = "k.py":3:9\n'
        "!1 = none\n"
        '!2 = "k.tile":3:5\n'
        '!3 = "k.tile":1:1\n'
    )


@pytest.mark.parametrize(
    "saved",
    [
        MATMUL.replace("\n", "\r\n"),
        "\ufeff" + MATMUL,
        MATMUL.replace("  ", "\t"),
        MATMUL.rstrip(),
        MATMUL.rstrip() + ' // 行列の積, ضرب \u2028 \x0c " {',
        MATMUL.replace("(next)", "(next,);").replace("format: 1, ", ""),
    ],
    ids=["crlf", "bom", "tabs", "no newline", "comment", "trailing separators"],
)
def test_files_as_people_save_them(saved):
    kernel, plain = parse(saved), parse(MATMUL)
    assert to_text(kernel, locations=False) == to_text(plain, locations=False)
    assert [op.location.line for op in kernel.body.walk()] == [op.location.line for op in plain.body.walk()]


def test_an_op_without_a_location_gets_its_place():
    location = find(parse(kernel_text("  t = tile.load (x, block)"), "k.tile"), "tile.load").location
    assert (location, location.text) == (Location("k.tile", 5, 7), "  t = tile.load (x, block)")


def test_axes_default_after_those_listed():
    assert list(parse(MATMUL)["axes"].items()) == [("N", Axis(multiple=8)), ("K", Axis(multiple=8)), ("M", Axis())]
    assert parse(kernel_text().replace("[axes: {}, ]", ""))["axes"] == {"M": Axis()}


def test_a_type_that_recurs_is_read_once():
    types = [op.result.type for op in parse(to_text(parse(MATMUL))).body.walk() if op.results]
    assert len(set(map(id, types))) == len(set(types)) < len(types)


def test_the_documented_text_parses():
    blocks = (EXAMPLES.parent / "docs" / "ir.md").read_text(encoding="utf-8").split("```")[1::2]
    assert round_trip(parse("".join(blocks))).symbol == "double"


def test_the_format_is_always_printed():
    assert "[format: 1, " in to_text(parse(kernel_text()))
    assert f"format: {FORMAT_VERSION}," in to_text(lower(parse(kernel_text()), "loops"))


def test_a_long_header_is_wrapped():
    kernel = parse(kernel_text(arguments=", ".join(f"x{i}: tile.tensor<f32, [M, Axis{i}]>" for i in range(9))))
    kernel.attributes["notes"] = ("a choice, and its reason " * 3,) * 3
    assert max(map(len, to_text(round_trip(kernel)).splitlines())) <= 120


def test_names_are_kept_and_made_unique():
    kernel = parse(kernel_text("".join(f"n{i} = tile.extent [axis: M];" for i in range(6))))
    for op, name in zip(find(kernel, "tile.level").body.ops, ["x", "", "x_1", "v1", "x", ""], strict=True):
        op.result.name = name
    names = [op.result.name for op in find(round_trip(kernel), "tile.level").body.ops]
    assert names == ["x_1", "v1", "x_1_1", "v1_1", "x_2", "v2"]


@pytest.mark.parametrize(
    "name",
    [
        *("true", "none", "inf", "-inf", "nan", "f32", "format", "tile.axis", "12", "!0", "#0", "^a", "{", " "),
        *('say "hi"', "back\\slash\\", "\\u{41}", "two\nlines\r\n", "// no comment", "'); import os; ('", "\x00\x1b"),
        *("行", "ось", "e\u0301", "²", "😀", "\ud83d\ude00", "\u2028\ufeff\x85"),
    ],
    ids=ascii,
)
def test_any_string_stays_text(name):
    axes = {name: Axis()}
    tensor = Value(TensorType(F32, (name, Projection(((name, 2),)))), name)
    kernel = Op("tile.kernel", attributes={"axes": axes, "notes": (name,)}, bodies=[Block([tensor])], symbol=name)
    body = Block([Value(RegionType(((name, 4),)))])
    Builder(kernel.body, axes).op("tile.level", bodies=[body], scope="block", tiles={name: 4})
    builder = Builder(body, axes, Location(name, 1))
    builder.op("tile.print", builder.value("tile.load", tensor, body.arguments[0]), label=name)

    parsed = round_trip(kernel)
    printed, argument = find(parsed, "tile.print"), parsed.body.arguments[0]
    assert parsed.attributes == kernel.attributes
    assert (parsed.symbol, argument.name, printed["label"], printed.location.file) == (name,) * 4
    assert argument.type == tensor.type
    assert to_text(parsed).encode("utf-8").count(b"\n") == to_text(kernel).count("\n")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "none"),
        (False, "false"),
        (-(2**63), "-9223372036854775808"),
        (1.0, "1.0"),
        (-0.0, "-0.0"),
        (5e-324, "5e-324"),
        (1e22, "1e+22"),
        (math.inf, "inf"),
        (-math.inf, "-inf"),
        (math.nan, "nan"),
        ("", '""'),
        ("bf16", '"bf16"'),
        (BF16, "bf16"),
        (ValueType(BF16), "tile.value<bf16, []>"),
        ((), "[]"),
        ((("M", 2), ("M", 3)), "[M: 2, M: 3]"),
        ((("M", 2), 3), "[[M, 2], 3]"),
        ({"b": {}, "a": (1, "x")}, "{b: {}, a: [1, x]}"),
        (Axis(multiple=8, size="small", fuses=("H", "W")), "tile.axis<multiple: 8, size: small, fuses: [H, W]>"),
        (Projection((("H", 1),), divisor=4), "tile.map<{H: 1}, divisor: 4>"),
    ],
)
def test_attribute_values(holder, value, text):
    kernel = round_trip(holder(value))
    assert f"[held: {text}]" in to_text(kernel)
    assert repr(kernel.body.ops[0]["held"]) == repr(value)


@pytest.mark.parametrize(
    ("type", "text"),
    [
        (ValueType(F32), "f32"),
        (ValueType(F32, (("N", 8), ("M", 16))), "tile.value<f32, [M: 16, N: 8]>"),
        (TensorType(BF16, ("M", "K"), unit=1), "tile.tensor<bf16, [M, K]>"),
        (TensorType(BF16, ("M", "K"), "write", 0, 2), "tile.tensor<bf16, [M, K], access: write, unit: 0, align: 2>"),
        (TensorType(BF16, ("M",), forward=False), "tile.tensor<bf16, [M], unit: none, forward: false>"),
        (TensorType(BF16, (), delivery="tma"), "tile.tensor<bf16, [], delivery: tma>"),
        (RegionType(), "tile.region<[]>"),
        (RegionType((("M", 4),), (("V", (("M", 4),)),)), "tile.region<[M: 4], routes: {V: [M: 4]}>"),
        (BufferType(BF16, (("M", 128), ("K", 64)), 128), "stage.buffer<bf16, [M: 128, K: 64], swizzle: 128>"),
        (HandleType("ring"), "stage.handle<ring>"),
    ],
)
def test_types(holder, type, text):
    kernel = round_trip(holder(type=type))
    assert f"] : {text} !0" in to_text(kernel)
    assert kernel.body.ops[0].result.type == type


def test_a_layout_is_printed_once(holder):
    type = ValueType(F32, (("M", 16), ("N", 8)), FRAGMENT)
    kernel = round_trip(holder(FRAGMENT, type))
    text = to_text(kernel)
    assert "[held: #0] : tile.value<f32, [M: 16, N: 8], layout: #0>" in text
    assert "\n#0 = hopper.layout<threads: [[4, N, 2], [8, M, 1], [4]], registers: [[2, N, 1], [2, M, 8]]>\n" in text
    assert text.count("hopper.layout") == 1
    assert (kernel.body.ops[1]["held"], kernel.body.ops[1].result.type) == (FRAGMENT, type)
