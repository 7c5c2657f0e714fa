"""Translates loops, branches and roles."""

from __future__ import annotations

from cutile.grammar.nodes import Op, Value
from cutile.lowering.emit.writer import Writer, literal, translates

_POSITIONS = {
    "cluster": "cute.arch.cluster_idx()[0]",
    "block": "cute.arch.block_idx_in_cluster()",
    "warp": "warp",
    "thread": "thread",
    "warpgroup": "warp >> 2",
}


def _update(w: Writer, variables: list[Value], values: list[Value]) -> None:
    """Assigns all at once, as the values may read the variables."""
    pairs = [(variable, w[value]) for variable, value in zip(variables, values, strict=True) if w[variable] != w[value]]
    names = {w[variable] for variable, _ in pairs}
    tiles = [(w[v], w.assign(v.name, f"copy_of({new})") if new in names else new) for v, new in pairs if v.tile.shape]
    if scalars := [(w[variable], new) for variable, new in pairs if not variable.tile.shape]:
        w.line(f"{', '.join(name for name, _ in scalars)} = {', '.join(new for _, new in scalars)}")
    for name, new in tiles:
        w.line(f"move({name}, {new})")


@translates("stage.for")
def _for(w: Writer, op: Op) -> None:
    counter, *carried = op.body.arguments
    for argument, result, initial in zip(carried, op.results, op.operands[2:], strict=True):
        name = w.writable(initial) if initial.tile.shape else w.assign(argument.name, w[initial])
        w.names[argument] = w.names[result] = name
    w.names[counter] = w.fresh(counter.name)
    bounds = ", ".join(w.number(bound) if counter.dtype.size == 4 else w[bound] for bound in op.operands[:2])
    with w.indented(f"for {w[counter]} in cutlass.range({bounds}, unroll={op.get('unroll', 1)}):"):
        w.block(op.body)
        _update(w, carried, op.body.yielded)


@translates("tile.if")
def _if(w: Writer, op: Op) -> None:
    for result in op.results:
        w.names[result] = w.allocate(result) if result.tile.shape else w.assign(result.name, literal(0, result.dtype))
    for header, body in zip((f"if {w[op.operands[0]]}:", "else:"), op.bodies, strict=True):
        if body.ops or body is op.body:
            with w.indented(header):
                w.block(body)
                _update(w, op.results, body.yielded)


@translates("stage.roles")
def _roles(w: Writer, op: Op) -> None:
    for header, body in zip(
        (f"if warp < {op['consumers']}:  # consumers", "else:  # the producer"), op.bodies, strict=True
    ):
        with w.indented(header):
            w.block(body)


@translates("stage.team")
def _team(w: Writer, op: Op) -> None:
    w.block(op.body)
    for result, value in zip(op.results, op.body.yielded, strict=True):
        w.names[result] = w.assign(result.name, f"uniform({w[value]})")


@translates("stage.position")
def _position(w: Writer, op: Op) -> None:
    position = _POSITIONS[op["of"]]
    w.names[op.result] = position if position.isidentifier() else w.assign(op["of"], f"Int32({position})")


@translates("stage.dimension")
def _dimension(w: Writer, op: Op) -> None:
    w.define(op.result, f"Int64({w[op.operands[0]]}.shape[{op['number']}])")


@translates("stage.processors")
def _processors(w: Writer, op: Op) -> None:
    w.names[op.result] = "processors"
