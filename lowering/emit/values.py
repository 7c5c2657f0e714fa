"""Translates the ops that compute in registers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dialects.tiles import identity
from cutile.grammar.layout import Digit, Layout, coordinate, weighted
from cutile.grammar.nodes import Op
from cutile.lowering.analysis.ir import constant_of
from cutile.lowering.emit.writer import Writer, grouped, kind, literal, place, total, translates
from cutile.lowering.target import WARP
from cutile.lowering.to_layout.algebra import by_warp, layout_of, register_sources, regroup_sources


def _applied(name: str, *operands: str) -> str:
    template = POINTWISE[name].cute
    return template.format(*(operands if template.endswith(")") and "=" not in template else map(grouped, operands)))


@translates(*(f"math.{name}" for name in POINTWISE))
def _pointwise(w: Writer, op: Op) -> None:
    name, operands = op.name.removeprefix("math."), [w.element(operand) for operand in op.operands]
    last, infix = op.operands[-1], POINTWISE[name].cute.startswith("{0}")
    if infix and last.dtype.name == "i32" and constant_of(last) is not None:
        operands[-1] = w.number(last)
    w.define(op.result, _applied(name, *operands))


@translates("math.rescale")
def _rescale(w: Writer, op: Op) -> None:
    """It seldom changes anything, so a thread skips it if all that it would subtract is zero or NaN."""
    x, _, minus = op.operands
    result = w.names[op.result] = w.writable(x)
    if minus.tile.shape:  # or it would be worked out again on each side of the branch
        w.line(f"settle({w[minus]})")
    parts = [f"{w[minus]}[{r}]" for r in range(w.layout_of(minus).register_count)] if minus.tile.shape else [w[minus]]
    changes = " | ".join(f"({_applied('abs', part)} > 0)" for part in parts)
    with w.indented(f"if {changes}:"), w.each_register(layout_of(x)):
        w.line(f"{result}[r] = {_applied('rescale', f'{result}[r]', *map(w.element, op.operands[1:]))}")


@translates("math.where")
def _where(w: Writer, op: Op) -> None:
    w.define(op.result, f"where({', '.join(map(w.element, op.operands))})")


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
    else:
        w.define(op.result, f"{target.cute}({x})")


@translates("math.bitcast")
def _bitcast(w: Writer, op: Op) -> None:
    w.define(op.result, f"{grouped(w.element(op.operands[0]))}.bitcast({kind(op.result.dtype)})")


@translates("tile.broadcast")
def _broadcast(w: Writer, op: Op) -> None:
    w.define(op.result, w.element(op.operands[0]))


@translates("tile.full")
def _full(w: Writer, op: Op) -> None:
    w.names[op.result] = literal(op["value"], op.result.dtype)


@translates("tile.iota")
def _iota(w: Writer, op: Op) -> None:
    (axis,) = op.result.tile.axes
    w.define(op.result, f"Int32({total(w[op.result], w.register_place(axis))})")


@translates("tile.extent")
def _extent(w: Writer, op: Op) -> None:
    w.names[op.result] = w.extents[op["axis"]]


@translates("tile.rename")
def _rename(w: Writer, op: Op) -> None:
    w.names[op.result] = w.writable(op.operands[0])


@translates("stage.anchor")
def _anchor(w: Writer, op: Op) -> None:
    w.line(f"anchor({w.registers(op.operands[0])})")


@translates("hopper.map")
def _map(w: Writer, op: Op) -> None:
    if len(op.body.ops) == 2 and op.body.ops[0].name == "tile.full":
        w.names[op.result] = w.allocate(op.result, op.body.ops[0]["value"])
        return
    for result in op.results:
        w.names[result] = w.allocate(result)
    for iota in (inner.result for inner in op.body.ops if inner.name == "tile.iota"):
        own = w.thread_place(layout_of(iota), iota.tile.axes[0])
        w.names[iota] = own if own == "0" else w.assign("own", f"pinned({own})")
    with w.each_register(layout_of(op.result)):
        w.block(op.body)
        for result, value in zip(op.results, op.body.yielded, strict=True):
            w.line(f"{w[result]}[r] = {w[value]}")


@translates("hopper.pack")
def _pack(w: Writer, op: Op) -> None:
    x, dtype = w[op.operands[0]], op.result.dtype
    with w.producing(op.result) as result:
        if op.operands[0].dtype.size == 1:
            with w.each_register(layout_of(op.result), 2):
                pair = f'viewed({x}, Uint16)[r >> 1], "{op.operands[0].dtype.name}"'
                return w.line(f"viewed({result}, Uint32)[r >> 1] = from_fp8_pair({pair})")
        if dtype.size == 2:
            return w.line(f"move({result}, {x})")
        with w.each_register(layout_of(op.result), 2):
            w.line(f'viewed({result}, Uint16)[r >> 1] = to_fp8_pair({x}[r], {x}[r + 1], "{dtype.name}")')


@translates("hopper.pairs")
def _pairs(w: Writer, op: Op) -> None:
    with w.producing(op.result) as result:
        w.line(f"{result}.store({_applied(op['by'], *(f'{w[x]}.load()' for x in op.operands))})")


@translates("hopper.pick")
def _pick(w: Writer, op: Op) -> None:
    w.names[op.result] = w.assign("picked", f"cute.arch.shuffle_sync({w[op.operands[0]]}[0], {w[op.operands[1]]})")


@translates("hopper.slide")
def _slide(w: Writer, op: Op) -> None:
    x, layout = op.operands[0], layout_of(op.result)
    lanes = op["offset"] * next(weight for weight, digit in weighted(layout.threads) if digit.axis == op["axis"])
    with w.producing(op.result) as result, w.each_register(layout):
        w.line(f"{result}[r] = cute.arch.shuffle_sync({w[x]}[r], (thread + {lanes % WARP}) & 31)")


@translates("hopper.move", "tile.regroup")
def _move(w: Writer, op: Op) -> None:
    x, layout = op.operands[0], w.layout_of(op.result)
    if op.name == "tile.regroup":
        sources = regroup_sources(op) if x.tile.shape else [0] * layout.register_count
    else:
        sources = register_sources(layout_of(x), layout, op.get("axis"), op.get("offset", 0)) or []
    if sources == list(range(w.layout_of(x).register_count)) and op.result.tile.shape and x.tile.shape:
        w.names[op.result] = w.writable(x)
        return
    registers, index = w.registers(x), _as_digits(sources)
    with w.producing(op.result, 0 if index is None else None) as result:
        if index is not None:
            with w.each_register(layout):
                return w.line(f"{result}[r] = {registers}[{index}]")
        for shift, run in itertools.groupby(
            range(len(sources)), lambda r: None if (s := sources[r]) is None else s - r
        ):
            first, *rest = run
            if shift is not None:
                with w.unrolled(first, first + 1 + len(rest)):
                    w.line(f"{result}[r] = {registers}[{total('r', str(shift))}]")


def _as_digits(sources: Sequence[int | None]) -> str | None:
    """A table of registers as a sum over the digits of `r`, if it is one."""
    table, digits, weight = [s for s in sources if s is not None], [], 1
    while len(table) == len(sources) and weight < len(table):
        size = 2 if len(table) // weight % 2 == 0 else len(table) // weight
        step = table[weight] - table[0]
        digits.append(Digit(size, "r" if step else None, step))
        weight *= size
    if len(table) < len(sources) or any(s != table[0] + coordinate(digits, r, "r") for r, s in enumerate(table)):
        return None
    return total(place(Layout((), tuple(digits)).registers, "r", "r", len(table)), str(table[0]))


@translates("hopper.fold")
def _fold(w: Writer, op: Op) -> None:
    x = op.operands[0]
    with w.producing(op.result, identity(op["by"], x.dtype)) as result, w.each_register(layout_of(x)):
        part = f"{result}[{w.register_for(set(x.tile.axes) - {op['over']})}]"
        w.line(f"{part} = {_applied(op['by'], part, f'{w[x]}[r]')}")


@translates("hopper.shuffle")
def _shuffle(w: Writer, op: Op) -> None:
    x, (lanes, _) = op.operands[0], by_warp(layout_of(op.operands[0]).threads)
    bits = [
        weight << bit for weight, d in weighted(lanes) if d.axis == op["over"] for bit in range(d.size.bit_length() - 1)
    ]
    with w.producing(op.result) as result, w.each_register(layout_of(x)):
        part = w.assign("part", f"{w[x]}[r]")
        with w.indented(f"for lane in {tuple(bits)}:"):
            w.line(f"{part} = {_applied(op['by'], part, f'cute.arch.shuffle_sync_bfly({part}, lane)')}")
        w.line(f"{result}[r] = {part}")


@translates("tile.print")
def _print(w: Writer, op: Op) -> None:
    x, layout = op.operands[0], w.layout_of(op.operands[0])

    def text(name: str) -> str:
        return name.replace("\0", " ").replace("%", "%%").replace("{", "%c").replace("}", "%c")

    formats = {"i64": "%lld", "u32": "%u", "i32": "%d"}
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
