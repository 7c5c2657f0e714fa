"""The verifier's rules, on text where text can break them, and on edited IR where it cannot."""

import numpy as np
import pytest

from cutile.grammar.dtypes import F32
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.parser import parse
from cutile.grammar.types import TensorType, ValueType
from cutile.grammar.verifier import verify
from tests.support.handwritten import EXAMPLES, X_AND_Y, kernel_text, refusal

ONE = "one = tile.full [value: 1] : f32;"
TRUE = "c = tile.full [value: true] : bool;"
STORE = ONE + "tile.store (y, block, one)"


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ("t = tile.load (x)", "tile.load has 1 operand"),
        ("t = tile.load (block, x)", "block is a region where a tensor is needed"),
        ("t = tile.load (x, block) : tile.value<f16, [M: 4]>", "gives tile.value<f32, [M: 4]>, but t is stated as"),
        ("t = tile.load (x, block) [axis: M]", "has no attribute axis"),
        ("t = tile.load (x, block) {}", "has 1 body"),
        ("t = tile.load @name (x, block)", "no other op does"),
        ("n = tile.extent", "lacks its attribute axis"),
        ("n = tile.extent [axis: 3]", "the attribute axis of tile.extent is 3"),
        ("n = tile.full [value: one] : f32", "the attribute value of tile.full is one"),
        ("n = tile.full [value: 99999999999999999999] : f32", "more than 64 bits"),
        ("tile.walk (block) [tiles: {M: true}] { ^step(s): }", "is {M: true}"),
        ("tile.walk (block) [tiles: [M: 2]] { ^step(s): }", "is [M: 2]"),
        ("tile.walk (block) [tiles: {M: 2}]", "has 0 bodies"),
        ("tile.walk (block) [tiles: {M: 2}] { ^step(s: tile.region<[M: 4]>): }", "takes tile.region<[M: 2]>"),
        ("t = tile.load (x, block); s = tile.reduce (t) [over: M, by: mean]", "is mean"),
        (TRUE + "tile.if (c) { " + ONE + " }; two = math.add (one, one)", "one is not defined"),
        (ONE + "tile.yield (one)", "only at the end of a body that gives results"),
        (TRUE + "r = tile.if (c) { tile.yield (c); tile.yield (c) } { tile.yield (c) }", "only at the end"),
        (TRUE + "r = tile.if (c) { tile.yield (c) }", "the body yields ()"),
        (TRUE + "r = tile.if (c) { tile.yield (x) } { tile.yield (x) }", "yields a tensor or a region"),
        ("tile.kernel @inner {}", "out of place"),
        ("tile.level [scope: block, tiles: {M: 2}] { ^each(inner): }", "only one level"),
    ],
)
def test_bad_ops(ops, message):
    error = refusal(kernel_text(ops))
    assert message in error.message
    assert error.location.line == 5


def layout(threads, registers="[]"):
    return f"tile.value<f32, [M: 8], layout: hopper.layout<threads: {threads}, registers: {registers}>>"


@pytest.mark.parametrize(
    ("type", "message"),
    [
        ("tile.value<float, [M: 4]>", "the dtype of a tile.value is float"),
        ("tile.value<f32, [M, 4]>", "the shape of a tile.value is [M, 4]"),
        ("tile.value<f32, [M: 0]>", "a size of 0"),
        ("tile.value<f32, [M: 4, M: 4]>", "names M twice"),
        ("tile.value<f32, [M: 65536, N: 65536]>", "4294967296 elements"),
        (f"tile.value<f32, [{', '.join(f'A{i}: 2' for i in range(17))}]>", "has 17 axes"),
        ("tile.tensor<f32, [M, M]>", "names M twice"),
        ("tile.tensor<f32, [M], unit: 1>", "no dimension 1"),
        ("tile.tensor<f32, [M], unit: -1>", "no dimension -1"),
        ("tile.tensor<f32, [M], align: 12>", "alignment"),
        ("tile.tensor<f32, [M], access: append>", "the access of a tile.tensor is append"),
        ("tile.tensor<f32, [M], forward: 1>", "the forward of a tile.tensor is 1"),
        ("tile.tensor<f32, [tile.map<{M: 1}, divisor: 0>]>", "divisor below 1"),
        ("tile.tensor<f32, [tile.map<{M: 0}>]>", "coefficient of 0"),
        ("tile.tensor<f32, [tile.map<{M: 1}, offset: 4294967296>]>", "beyond 32 bits"),
        ("tile.region<[M: 4], routes: {M: []}>", "names M twice"),
        ("stage.buffer<bf16, [M: 8, K: 64], swizzle: 8>", "impossible swizzle"),
        ("stage.buffer<bf16, [M: 8, K: 48], swizzle: 64>", "not whole panels"),
        (layout("[[4, M, 1]]"), "has the layout of a tile f32[M: 4]"),
        (layout("[[4, M, 1]]", "[[2, M, 2]]"), "skips or repeats places along M"),
        (layout("[[8, M, 1], [0]]"), "digit of size 0"),
        (layout("[[8, M, 1], [4096]]"), "too many threads"),
        (layout("[[8, M]]"), "the threads of a hopper.layout"),
    ],
)
def test_bad_types(type, message):
    assert message in refusal(kernel_text(f"t = tile.full [value: 0] : {type}")).message


def test_a_stated_layout_stands_where_the_rule_gives_none():
    type = layout("[[4, M, 2]]", "[[2, M, 1]]")
    kernel = parse(kernel_text(f"t = tile.load (x, block); u = math.neg (t) : {type}", tiles="M: 8"))
    assert kernel.body.ops[0].body.ops[1].result.tile.layout.register_count == 2


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"axes": "M: tile.axis<multiple: 0>"}, "impossible multiple"),
        ({"axes": "M: tile.axis<extent: -1>"}, "outside its size class"),
        ({"axes": "M: tile.axis<extent: 300, size: small>"}, "outside its size class"),
        ({"axes": "M: tile.axis<extent: 12, multiple: 8>"}, "no such multiple"),
        ({"axes": "P: tile.axis<fuses: [M, M]>"}, "names M twice"),
        ({"axes": "P: tile.axis<fuses: [M, W]>"}, "P fuses W"),
        ({"axes": "P: tile.axis<fuses: [M, P]>"}, "P fuses P"),
        ({"axes": "M: tile.axis<extent: 3>, P: tile.axis<extent: 4, fuses: [M]>"}, "the extent 3"),
        ({"axes": "M: tile.axis<extent: 0>, P: tile.axis<fuses: [M]>"}, "the extent 0"),
        ({"attributes": "positive: [0]"}, "not the position of a float scalar"),
        ({"attributes": "positive: [-1]", "arguments": X_AND_Y + ", s: f32"}, "not the position of a float scalar"),
        ({"attributes": "depth: 0"}, "depth is 0"),
        ({"attributes": "cluster: {W: 2}"}, "the cluster lies along W"),
        ({"arguments": "x: tile.value<f32, [M: 4]>"}, "is a tile"),
        ({"arguments": "y: tile.tensor<i8, [M], access: accumulate>"}, "int8 has no atomic addition"),
    ],
)
def test_bad_kernels(parts, message):
    assert message in refusal(kernel_text(**parts)).message


def test_the_level_is_alone_at_the_top_and_holds_every_effect():
    level = "tile.level [scope: block, tiles: {}] { ^each(block): }"
    verify(parse(f"tile.kernel @k {{ {ONE} {level} }}"))
    assert "has no level" in refusal(f"tile.kernel @k {{ {ONE} }}").message
    assert "inside a branch" in refusal(f"tile.kernel @k {{ {TRUE} tile.if (c) {{ {level} }} }}").message
    assert "outside the level" in refusal(f"tile.kernel @k {{ {ONE} {level}; tile.print (one) [label: x] }}").message


def storing(dims, access="write", ops=STORE, **parts):
    arguments = (
        f"x: tile.tensor<i32, [M, N]>, ends: tile.tensor<i32, [G]>, y: tile.tensor<f32, [{dims}], access: {access}>"
    )
    return kernel_text(ops, arguments, **{"tiles": "M: 4, N: 4"} | parts)


SCATTER = ONE + "i = tile.load (x, block); sent = tile.route (block, i) [axis: V]; tile.store (y, sent, one)"
SPLIT = "tile.map<{M: 32, I: 1}>"


@pytest.mark.parametrize(
    "text",
    [
        storing("M", "accumulate"),
        storing("M", axes="N: tile.axis<extent: 4>"),
        storing("V", ops=SCATTER),
        storing("M, N", ends="ends", runs="M"),
        storing("G, N", ends="ends", runs="M", axes="M: tile.axis<extent: 3>"),
        storing(f"{SPLIT}, N", axes="I: tile.axis<extent: 32>"),
        storing("tile.map<{M: -2}, offset: 9>, N"),
    ],
    ids=["atomic", "one tile", "scatter", "runs", "one tile a run", "split", "reversed and stepped"],
)
def test_stores_that_cannot_race(text):
    assert verify(parse(text)) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (storing("M"), "y lacks N"),
        (storing("M", "update"), "y lacks N"),
        (storing("M", axes="N: tile.axis<extent: 5>"), "y lacks N"),
        (storing("M", ops=SCATTER, axes="V: tile.axis"), "y lacks N"),
        (storing("G, N", ends="ends", runs="M"), "y lacks M"),
        (storing("N", ends="ends", runs="M", axes="M: tile.axis<extent: 3>"), "y lacks G"),
        (storing(f"{SPLIT}, N", axes="I: tile.axis<extent: 33>"), "cannot be written through"),
        (storing("tile.map<{M: 32, N: 1}>"), "cannot be written through"),
        (storing("tile.map<{M: 1}, divisor: 2>, N"), "cannot be written through"),
    ],
    ids=["lacks", "update", "two tiles", "other route", "run axis", "group axis", "overlap", "unbounded", "dividing"],
)
def test_stores_that_race(text, message):
    error = refusal(text)
    assert message in error.message
    assert error.location.line == 5


def use_before_definition(block):
    block.ops.reverse()


def use_outside_body(block):
    block.ops[2].operands[2] = block.ops[1].body.yielded[0]


def define_twice(block):
    block.ops.insert(0, block.ops[0])


def forget_source(block):
    block.ops[0].results[0].source = None


def list_for_tuple(block):
    block.ops[1].body.ops[-2].attributes["over"] = ["K"]


def numpy_integer(block):
    block.ops[1].attributes["tiles"] = {"K": np.int64(64)}


def retype_result(block):
    block.ops[1].result.type = ValueType(F32)


def malformed_type(block):
    block.ops[0].result.type = TensorType(F32, ("M",), unit=3)


def dtype_for_type(block):
    block.ops[0].result.type = F32


def extra_argument(block):
    block.ops[1].body.arguments.append(Value(ValueType(F32)))


def extra_body(block):
    block.ops[1].bodies = [*block.ops[1].bodies, Block()]


def unknown_op(block):
    block.ops[0] = Op("tile.nothing", location=block.ops[0].location)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (use_before_definition, "uses acc, which is not defined before it"),
        (use_outside_body, "uses next, which is not defined before it"),
        (define_twice, "zero is defined in two places"),
        (forget_source, "zero is defined in two places"),
        (list_for_tuple, "the attribute over"),
        (numpy_integer, "the attribute tiles"),
        (retype_result, "acc is stated as f32"),
        (malformed_type, "no dimension 3"),
        (dtype_for_type, "the type of zero is f32"),
        (extra_argument, "takes 2 values, not 3"),
        (extra_body, "has 2 bodies"),
        (unknown_op, "there is no op tile.nothing"),
    ],
)
def test_edited_ir(edit, message):
    kernel = parse((EXAMPLES / "matmul.tile").read_text(encoding="utf-8"), "matmul.tile")
    edit(kernel.body.ops[0].body)
    with pytest.raises(TileError) as caught:
        verify(kernel)
    assert message in caught.value.message
    assert caught.value.location.file == "matmul.tile"
