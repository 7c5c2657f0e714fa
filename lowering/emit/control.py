"""Translates loops, branches and roles."""

from __future__ import annotations

from cutile.grammar.nodes import Op, Value
from cutile.lowering.emit.labels import comment
from cutile.lowering.emit.writer import Writer, grouped, literal, translates

_POSITIONS = {
    "cluster": "cute.arch.cluster_idx()[0]",
    "block": "cute.arch.block_idx_in_cluster()",
    "warp": "warp",
    "thread": "thread",
    "warpgroup": "warp >> 2",
}
_ROLES = {"if warp < {}:": "The consumer warps, which compute", "else:": "The producer, which fills shared memory"}


def _update(w: Writer, variables: list[Value], values: list[Value]) -> None:
    """Assigns all at once, as the values may read the variables."""
    pairs = [(x, w[value]) for x, value in zip(variables, values, strict=True) if w[x] != w[value]]
    names, tiles = {w[x] for x, _ in pairs}, [(x, new) for x, new in pairs if not w.is_scalar(x)]
    moves = [(w[x], w.assign(f"old_{new}", f"copy_of({new})") if new in names else new) for x, new in tiles]
    if scalars := [(w[x], new) for x, new in pairs if w.is_scalar(x)]:
        w.line(f"{', '.join(name for name, _ in scalars)} = {', '.join(new for _, new in scalars)}")
    for name, new in moves:
        w.line(f"move({name}, {new})")


@translates("stage.for")
def _for(w: Writer, op: Op) -> None:
    counter, *carried = op.body.arguments
    for argument, result, initial in zip(carried, op.results, op.operands[2:], strict=True):
        w.names[argument] = w.take_over(result, initial)
    w.names[counter] = w.fresh(w.hints[counter])
    if op.get("until"):
        return _while(w, op)
    bounds = ", ".join(w.number(bound) if counter.dtype.size == 4 else w[bound] for bound in op.operands[:2])
    with w.indented(f"for {w[counter]} in cutlass.range({bounds}, unroll={op.get('unroll', 1)}):"):
        w.block(op.body)
        _update(w, carried, op.body.yielded)


def _while(w: Writer, op: Op) -> None:
    counter, *carried = op.body.arguments
    w.line(f"{w[counter]} = {w[op.operands[0]]}")
    with w.indented(f"while ({w[counter]} < {grouped(w[op.operands[1]])}) & invert({w[carried[0]]}):"):
        w.block(op.body)
        _update(w, carried, op.body.yielded)
        w.line(f"{w[counter]} = {w[counter]} + 1")


@translates("stage.find")
def _find(w: Writer, op: Op) -> None:
    w.assign(op.result, w[op.operands[0]])
    counter, stop = w[op.result], w.assign("stop", w[op.operands[1]])
    w.names[op.body.arguments[0]] = counter
    with w.indented(f"while {counter} < {stop}:"):
        w.block(op.body)
        found = w[op.body.yielded[0]]
        w.line(f"{counter}, {stop} = where({found}, {counter}, {counter} + 1), where({found}, {counter}, {stop})")


@translates("tile.if")
def _if(w: Writer, op: Op) -> None:
    for result in op.results:
        w.assign(result, literal(0, result.dtype)) if w.is_scalar(result) else w.allocate(result)
    for header, body in zip((f"if {w[op.operands[0]]}:", "else:"), op.bodies, strict=True):
        if body.ops or body is op.body:
            with w.indented(header):
                w.block(body)
                _update(w, op.results, body.yielded)


@translates("stage.roles")
def _roles(w: Writer, op: Op) -> None:
    for (header, role), body in zip(_ROLES.items(), op.bodies, strict=True):
        with w.indented(header.format(op["consumers"])):
            w.line(comment(role, op))
            w.block(body)


@translates("stage.team")
def _team(w: Writer, op: Op) -> None:
    """A shuffle tells ptxas that a warp's lanes agree on a result, so it need not allow for them to branch apart."""
    w.block(op.body)
    for result, value in zip(op.results, op.body.yielded, strict=True):
        w.assign(result, f"cute.arch.shuffle_sync({w[value]}, 0)")


@translates("stage.position", "stage.processors")
def _position(w: Writer, op: Op) -> None:
    position = _POSITIONS[op["of"]] if op.name == "stage.position" else "processors"
    w.names[op.result] = position if position.isidentifier() else w.assign(op["of"], f"Int32({position})")


@translates("hopper.refresh")
def _refresh(w: Writer, op: Op) -> None:
    w.line("thread = thread_afresh(thread)")


@translates("stage.dimension")
def _dimension(w: Writer, op: Op) -> None:
    w.define(op.result, f"Int64({w[op.operands[0]]}.shape[{op['number']}])")
