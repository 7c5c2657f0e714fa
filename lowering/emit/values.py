"""Translates the ops that compute in registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import nullcontext

from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dialects.tiles import identity
from cutile.grammar.layout import Digit, coordinate, weighted
from cutile.grammar.nodes import Op
from cutile.lowering.analysis.ir import constant_of
from cutile.lowering.emit.writer import Writer, digit_of, grouped, kind, literal, times, total, translates
from cutile.lowering.target import WARP
from cutile.lowering.to_layout.algebra import by_warp, layout_of, register_sources, regroup_sources
from cutile.lowering.to_layout.lower_take import is_one_a_row

_TEMPLATES = {f"math.{name}": row.cute for name, row in POINTWISE.items()}
_TEMPLATES |= {"math.where": "where({0}, {1}, {2})", "math.bitcast": "{0}.bitcast({kind})", "tile.broadcast": "{0}"}


def _applied(name: str, *operands: str, **fields: str) -> str:
    template = _TEMPLATES.get(name) or _TEMPLATES[f"math.{name}"]
    is_call = template.endswith(")") and "==" not in template and not template.startswith("{")
    return template.format(*(operands if is_call else map(grouped, operands)), **fields)


@translates(*_TEMPLATES)
def _pointwise(w: Writer, op: Op) -> None:
    operands, last = [w.element(operand) for operand in op.operands], op.operands[-1]
    if _TEMPLATES[op.name].startswith("{0} ") and last.dtype.name == "i32" and constant_of(last) is not None:
        operands[-1] = w.number(last)
    w.define(op.result, _applied(op.name, *operands, kind=kind(op.result.dtype)))


@translates("stage.philox")
def _philox(w: Writer, op: Op) -> None:
    w.define(op.result, f"philox({', '.join(map(w.element, op.operands))})[{op['half']}]")


@translates("tile.inline_ptx")
def _inline_ptx(w: Writer, op: Op) -> None:
    """Each output repeats the PTX, and LLVM merges the repeats."""
    kinds, inputs = ", ".join(map(kind, op["outputs"])), ", ".join(map(w.element, op.operands))
    w.define(op.result, f"users_ptx({op['code']!a}, [{kinds}], {inputs})[{op.get('output', 0)}]")


@translates("hopper.any")
def _any(w: Writer, op: Op) -> None:
    w.assign(op.result, f"any_nonzero({w.registers(op.operands[0])})")


@translates("math.cast")
def _cast(w: Writer, op: Op) -> None:
    x, source, target = w.element(op.operands[0]), op.operands[0].dtype, op.result.dtype
    if source.is_float and target.is_integer:
        w.define(op.result, f"to_integer({x}, {target.cute}, {target.limits[0]}, {target.limits[1]})")
    elif source.is_float and source.size == 1:
        w.define(op.result, f'Uint16(from_fp8_pair(Uint16({x}), "{source.name}")).bitcast(Float16)')
    elif target.is_float and target.size == 1:
        w.define(op.result, f'Uint8(to_fp8_pair({x}, Float32(0), "{target.name}"))')
    elif source.is_integer and target.is_integer and source.size == target.size:
        w.define(op.result, f"{grouped(x)}.bitcast({target.cute})")
    elif source.kind == "int" and target.name == "u64":  # which the DSL would extend with zeros
        w.define(op.result, f"Int64({x}).bitcast(Uint64)")
    else:
        w.define(op.result, f"{target.cute}({x})")


@translates("tile.full", "tile.extent")
def _constant(w: Writer, op: Op) -> None:
    w.names[op.result] = literal(op["value"], op.result.dtype) if op.name == "tile.full" else w.extents[op["axis"]]


@translates("tile.iota")
def _iota(w: Writer, op: Op) -> None:
    (axis,) = op.result.tile.axes
    w.define(op.result, f"Int32({total(w[op.result], w.register_place(axis))})")


@translates("stage.anchor")
def _anchor(w: Writer, op: Op) -> None:
    w.line(f"anchor({w.registers(op.operands[0])})")


@translates("hopper.map")
def _map(w: Writer, op: Op) -> None:
    if len(op.body.ops) == 2 and op.body.ops[0].name == "tile.full" and not op.operands and not w.is_scalar(op.result):
        w.allocate(op.result, op.body.ops[0]["value"])
        return
    targets = [w.take_over(op.result, x) for x in op.operands[:1]]
    targets = targets or ["" if w.is_scalar(result) else w.allocate(result) for result in op.results]
    for iota in (inner.result for inner in op.body.ops if inner.name == "tile.iota"):
        own = w.thread_place(layout_of(iota), iota.tile.axes[0])
        w.names[iota] = own if own == "0" else w.assign(f"own_{iota.tile.axes[0]}", f"pinned({own})")
    guard = w.indented(f"if {w[op.operands[1]]}:") if op.operands[1:] else nullcontext()
    with guard, w.each_register(layout_of(op.result)):
        w.block(op.body)
        for target, result, value in zip(targets, op.results, op.body.yielded, strict=True):
            w.line(f"{w.element(result)} = {w[value]}") if target else w.define(result, w[value])


@translates("hopper.pack")
def _pack(w: Writer, op: Op) -> None:
    x, source, target, result = w[op.operands[0]], op.operands[0].dtype, op.result.dtype, w.allocate(op.result)
    if source.size > 1 and target.size > 1:
        return w.line(f"move({result}, {x})")
    with w.each_register(layout_of(op.result), 2):
        if source.size == 1:
            w.line(f'viewed({result}, Uint32)[r >> 1] = from_fp8_pair(viewed({x}, Uint16)[r >> 1], "{source.name}")')
        else:
            w.line(f'viewed({result}, Uint16)[r >> 1] = to_fp8_pair({x}[r], {x}[r + 1], "{target.name}")')


@translates("hopper.pairs")
def _pairs(w: Writer, op: Op) -> None:
    w.line(f"{w.allocate(op.result)}.store({_applied(op['by'], *(f'{w.registers(x)}.load()' for x in op.operands))})")


@translates("hopper.pick")
def _pick(w: Writer, op: Op) -> None:
    w.assign(op.result, f"cute.arch.shuffle_sync({w.element(op.operands[0])}, {w[op.operands[1]]})")


@translates("hopper.slide")
def _slide(w: Writer, op: Op) -> None:
    x, layout = op.operands[0], layout_of(op.result)
    lanes = op["offset"] * next(weight for weight, digit in weighted(layout.threads) if digit.axis == op["axis"])
    w.compute(op.result, lambda: f"cute.arch.shuffle_sync({w.element(x)}, (thread + {lanes % WARP}) & 31)")


@translates("hopper.butterfly")
def _butterfly(w: Writer, op: Op) -> None:
    x, (lanes, registers) = op.operands[0], layout_of(op.result).flipped(op["axis"], op["flips"]) or (0, 0)

    def element() -> str:
        own = f"{w[x]}[r ^ {registers}]" if registers else w.element(x)
        return f"cute.arch.shuffle_sync_bfly({own}, {lanes})" if lanes else own

    w.compute(op.result, element)


@translates("hopper.permute")
def _permute(w: Writer, op: Op) -> None:
    x, layout, (axis,) = op.operands[0], layout_of(op.result), op.result.tile.axes
    lanes, reach = layout_of(x).threads[0].size, coordinate(layout.threads, layout.thread_count - 1, axis)
    places = [coordinate(layout.registers, r, axis) for r in range(layout.register_count)]
    arguments = f"{w.registers(x)}, {lanes}, Int32({w.thread_place(layout, axis)}), {reach}, {places}"
    w.assign(op.result, f"from_lanes({arguments}){'[0]' * w.is_scalar(op.result)}")


@translates("hopper.take")
def _take(w: Writer, op: Op) -> None:
    """Where a whole row wants one place, the lane that has it can select it. Otherwise each candidate is shuffled."""
    (x, *indices), layout = op.operands, layout_of(op.operands[0])
    tile, places = w.registers(x), dict(zip(op["axes"], indices, strict=True))
    registers, lanes = weighted(layout.registers), weighted(by_warp(layout.threads)[0])
    along, across = ([(weight, d) for weight, d in digits if d.axis in places] for digits in (registers, lanes))
    steps = sorted(map(sum, itertools.product(*(range(0, weight * d.size, weight) for weight, d in along))))

    def number(digits: list[tuple[int, Digit]], at: Callable[[str], str]) -> str:
        return total(*(times(digit_of(grouped(at(d.axis or "")), d.stride, d.size, None), n) for n, d in digits))

    def element() -> str:
        first = number([pair for pair in registers if pair not in along], w.register_place)
        step, lane = (number(digits, lambda axis: w.element(places[axis])) for digits in (along, across))
        lane = f"(thread & {WARP - 1 - sum(weight * (d.size - 1) for weight, d in across)}) + {lane}"
        arguments = f"{tile}, {first}, {steps}, {step}"
        if across and is_one_a_row(op):
            return f"cute.arch.shuffle_sync(selected({arguments}), {lane})"
        return f"selected({arguments}, {lane})" if across else f"selected({arguments})"

    w.compute(op.result, element)


@translates("hopper.scan")
def _scan(w: Writer, op: Op) -> None:
    layout, body, reverse = layout_of(op.result), op.body, op.get("reverse")
    tiles = [w.assign(result, f"copy_of({w[x]})") for result, x in zip(op.results, op.operands, strict=True)]
    weight = next(weight for weight, digit in weighted(layout.registers) if digit.axis == op["over"])
    with w.each_register(layout):
        here = w.assign("here", f"{layout.register_count - 1} - r") if reverse else "r"
        first = w.assign("first", f"{grouped(w.register_place(op['over']))} == 0")
        before = w.assign("before", f"{here} {'+' if reverse else '-'} where({first}, Int32(0), Int32({weight}))")
        for argument, (place, tile) in zip(body.arguments, itertools.product((before, here), tiles), strict=True):
            w.assign(argument, f"{tile}[{place}]")
        w.block(body)
        for tile, later, both in zip(tiles, body.arguments[len(tiles) :], body.yielded, strict=True):
            w.line(f"{tile}[{here}] = where({first}, {w[later]}, {w[both]})")


@translates("hopper.move", "tile.regroup", "tile.rename")
def _move(w: Writer, op: Op) -> None:
    x, layout = op.operands[0], w.layout_of(op.result)
    sources: list[int | None] = list(range(layout.register_count))
    if op.name == "tile.regroup":
        sources = regroup_sources(op) if x.tile.shape else [0] * layout.register_count
    elif op.name == "hopper.move":
        sources = register_sources(layout_of(x), layout, op.get("axis"), op.get("offset", 0)) or []
    if sources != list(range(first := sources[0] or 0, first + len(sources))):
        w.assign(op.result, f"picked({w.registers(x)}, {sources}){'[0]' * w.is_scalar(op.result)}")
    elif len(sources) == w.layout_of(x).register_count:
        w.assign(op.result, w[x] if w.is_scalar(x) else f"copy_of({w[x]})")
    else:  # one by one, as LLVM would sink what follows a part of a vector into each branch that uses it
        w.compute(op.result, lambda: f"{w[x]}[{total(w.register_for(op.result.tile.axes), str(first))}]")


@translates("hopper.fold")
def _fold(w: Writer, op: Op) -> None:
    x, result = op.operands[0], w.allocate(op.result, identity(op["by"], op.result.dtype))
    with w.each_register(layout_of(x)):
        part = f"{result}[{w.register_for(set(x.tile.axes) - {op['over']})}]"
        w.line(f"{part} = {_applied(op['by'], part, w.element(x))}")


@translates("hopper.shuffle")
def _shuffle(w: Writer, op: Op) -> None:
    x, (lanes, _) = op.operands[0], by_warp(layout_of(op.operands[0]).threads)
    bits = [unit << i for unit, d in weighted(lanes) if d.axis == op["over"] for i in range(d.size.bit_length() - 1)]
    combine = f"lambda x, y: {_applied(op['by'], 'x', 'y')}"
    w.compute(op.result, lambda: f"across_lanes({w.element(x)}, {tuple(bits)}, {combine})")


@translates("tile.print")
def _print(w: Writer, op: Op) -> None:
    x, layout = op.operands[0], w.layout_of(op.operands[0])

    def text(name: str) -> str:
        return name.replace("\0", " ").replace("%", "%%").replace("{", "%c").replace("}", "%c")

    formats = {"i64": "%lld", "u64": "%llu", "u32": "%u", "i32": "%d"}
    places = ", ".join(f"{text(axis)}=%d" for axis in x.tile.axes)
    pattern = f"{text(op['label'])}{f'[{places}]' if places else ''} = "
    with w.each_register(layout):
        at = {axis: total(w.thread_place(layout, axis), w.register_place(axis)) for axis in x.tile.axes}
        arguments = [str(ord(c)) for c in op["label"] if c in "{}"]
        for axis in at:
            arguments += [*(str(ord(c)) for c in axis if c in "{}"), at[axis]]
        cases = [(formats.get(x.dtype.name, "%g"), [w.element(x)], list[str]())]
        if x.dtype.name == "bool":
            cases = [("True", [], [grouped(w.element(x))]), ("False", [], [f"invert({w.element(x)})"])]
        shown = w.is_first_replica(layout) + [f"({at[axis]} < {size})" for axis, size in op.get("sizes", {}).items()]
        for ending, value, when in cases:
            with w.indented(f"if {' & '.join(shown + when) or 'True'}:"):
                w.line(f"cute.printf({', '.join([ascii(pattern + ending), *arguments, *value])})")
