"""Gives each tile that is to be in shared memory a buffer in a ring, or else a scratch buffer.

    xs = stage.hold (stage.load (a, ...)); ys = stage.hold (stage.load (b, ...)); use (xs, ys)
    ->  xs, ys = stage.take (ring, stage.source (a, ...), stage.source (b, ...)); use (xs, ys); stage.release (ring)

A ring needs a tile that a fill can fetch or compute before the steps have run. Tiles that one product uses share one.
A load that is another but for the names of its axes, or is some of its columns, becomes a `stage.view` of its buffer.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from cutile.grammar.dialects.stage import Access, is_run_of_panels
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value, axes_of
from cutile.lowering import scratch
from cutile.lowering.analysis.copy_engines import obstacles, pieces
from cutile.lowering.analysis.integers import affine_form
from cutile.lowering.analysis.ir import enclosing, find, inner_scope, made_by
from cutile.lowering.analysis.loads import is_known_early, loaded
from cutile.lowering.analysis.uses import ancestry, leading_to, users, using, wait_for
from cutile.lowering.diagnostics import note
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.sampling import in_pieces
from cutile.lowering.transforms.dce import dce


def multibuffer(kernel: Op) -> Op:
    paths, uses = enclosing(dce(kernel)), users(kernel)
    taken: dict[Value, Value] = {}
    views: dict[tuple[Op, int], dict[str, Any]] = {}  # how some ops want to see some of their operands
    for parent in paths:
        for body in parent.bodies if kernel.get("rings", True) else ():
            holds = [op for op in body.ops if op.name == "stage.hold" and _suits_ring(op, paths[op])]
            for twin, (first, column) in _twins(holds).items():
                holds.remove(twin)
                uses[first.result] += uses[twin.result]
                for op in uses[twin.result]:
                    views |= {
                        (op, i): {"type": x.buffer, "first": column}
                        for i, x in enumerate(op.operands)
                        if x is twin.result
                    }
                    op.operands = [first.result if x is twin.result else x for x in op.operands]
                body.ops.remove(twin)
            for group in _groups(holds, body):
                walk = next((op for op in reversed(paths[group[0]]) if op.name == "stage.for"), None)
                readers = {_reader(op) for hold in group for op in uses[hold.result]}
                taken |= _take(kernel, group, body, walk, tuple(sorted(readers)))

    def rule(b: Rewriter, op: Op) -> Replacement:
        for i, x in enumerate(op.operands if views else ()):
            op.operands[i] = b.value("stage.view", x, **views[op, i]) if (op, i) in views else x
        if op.name == "tile.staged":
            return op.operands
        if op.name != "stage.hold":
            return None
        return taken.get(op.result) or scratch.copy_for(b, op, uses[op.result])

    return dce(rewrite(kernel, rule))


def _twins(holds: list[Op]) -> dict[Op, tuple[Op, int | None]]:
    """For each hold whose bytes would all be among another's: that one, and the first column if they are only some."""
    alike: dict[Hashable, list[tuple[Op, Value]]] = {}
    twins: dict[Op, tuple[Op, int | None]] = {}
    for hold in sorted(holds, key=lambda hold: -hold.result.buffer.bytes):
        if (access := loaded(hold.operands[0])) is None or not access.is_box:
            continue
        type, operands = hold.result.buffer, access.operands
        places = {axis: place for place, axis in enumerate(type.sizes)}
        axes = tuple(places.get(axis or "") for axis in (*access.axes, *access.counts))
        column = operands.pop(1 + axes.index(len(places) - 1)) if len(places) - 1 in axes else access.tensor
        earlier = alike.setdefault((*operands, axes, type.dtype, type.dimensions[:-1], type.swizzle, type.padded), [])
        for other, start in earlier:
            apart = affine_form(column).plus(affine_form(start), -1) if axes.count(len(places) - 1) == 1 else None
            if column is start and type.dimensions == other.result.buffer.dimensions:
                twins[hold] = other, None
            elif apart and not apart.terms and is_run_of_panels(type, other.result.buffer, apart.constant):
                twins[hold] = other, apart.constant
        if hold not in twins:
            earlier.append((hold, column))
    return twins


def _reader(use: Op) -> str:
    return "tensor_cores" if use.name == "stage.mma" else "threads"


def _suits_ring(hold: Op, path: tuple[Op, ...]) -> bool:
    access = loaded(hold.operands[0])
    suits = is_known_early(hold.operands, path) and inner_scope(path) != "thread"
    if not suits and (hold.get("computed") or (access and access.tensor.tensor.delivery not in (None, "sync"))):
        subject = access.tensor.name if access else "this tile"
        message = f"{subject} cannot be filled ahead of its use, as it depends on what earlier steps compute"
        raise TileError(message, "leave its delivery unset, and do not stage it", hold.location)
    return suits and bool(access or hold.get("computed"))


def _groups(holds: list[Op], body: Block) -> list[list[Op]]:
    """Links the tiles that one op reads, or that lead to one product with no other's result mixed in.

    The rest of those that threads read share a ring too, as each such ring costs a step a wait and a fence.
    """
    fed = {mma: ancestry(mma.operands[:2]) for mma in body.ops if mma.name == "stage.mma"}
    fed = {mma: sources for mma, sources in fed.items() if not any(made_by(x, "stage.wait") for x in sources)}
    multiplied = {x for op in body.walk() if op.name == "stage.mma" for x in op.operands}
    groups: list[tuple[set[Op | None], list[Op]]] = []
    for hold in holds:
        links: set[Op | None] = {*using(hold.result, body.ops)}
        links |= {next((mma for mma in fed if hold.result in fed[mma]), hold if hold.result in multiplied else None)}
        joined = [group for group in groups if group[0] & links]
        groups = [group for group in groups if group not in joined]
        groups.append((links.union(*(old for old, _ in joined)), [*(op for _, ops in joined for op in ops), hold]))
    return [ops for _, ops in groups]


def _take(kernel: Op, group: list[Op], home: Block, walk: Op | None, readers: tuple[str, ...]) -> dict[Value, Value]:
    """Takes a slot before the group's first use and releases it after the last. Returns each hold's buffer."""
    direct = [op for hold in group for op in using(hold.result, home.ops)]
    waits = [wait_for(op, home.ops) for op in direct if op.name == "stage.mma"]  # a product reads until then
    spots = [home.ops.index(op) for op in direct + waits]
    first, last = min(spots), max(spots) + 1
    b = Rewriter.of(kernel, Block())
    b.location = (walk or group[0]).location
    idle = all(home.ops[spot].bodies for spot in spots)
    ring = b.op("stage.ring", buffers=tuple(hold.result.type for hold in group), readers=readers, idle=idle or None)
    kernel.body.ops.insert(len(find(kernel, "stage.ring")), ring)

    during, after, b.block = home.ops[first:last], home.ops[last:], Block(ops=home.ops[:first])
    early: dict[Value, Value] = {}
    b.copy(leading_to([hold.operands[0] for hold in group], during), early)
    sources = [_source(b, kernel, hold, early.get(hold.operands[0], hold.operands[0])) for hold in group]
    buffers = b.op("stage.take", ring.result, *sources).results
    b.block.ops += during
    b.op("stage.release", ring.result)
    home.ops = b.block.ops + after
    ring.result.name = "_".join(dict.fromkeys(source.name for source in sources))
    for source, buffer in zip(sources, buffers, strict=True):
        buffer.name = f"{source.name}_tile"
    return {hold.result: buffer for hold, buffer in zip(group, buffers, strict=True)}


def _source(b: Rewriter, kernel: Op, hold: Op, value: Value) -> Value:
    access, buffer, b.location = loaded(value), hold.result.buffer, hold.location
    delivery = access and _delivery(kernel, access, hold)
    if access is None or (delivery == "sync" and not access.is_box):
        source = b.value("stage.computed", value, buffer=buffer)
    else:
        piece = pieces(access, buffer, b.axes) if delivery == "tma" and not access.is_box else None
        access = in_pieces(b, access, buffer.shape[0][0], *piece) if piece else access
        attributes: dict[str, Any] = {"buffer": buffer, "delivery": delivery, "piece": piece and piece[0]}
        source = b.value("stage.source", *access.operands, **access.attributes, **attributes)
    source.name = access.tensor.name if access else value.name or "computed"
    return source


def _delivery(kernel: Op, access: Access, hold: Op) -> str:
    """The fastest delivery that can move a tile, or the one that its operand asks for."""
    name, asked, buffer = access.tensor.name, access.tensor.tensor.delivery, hold.result.buffer
    against = obstacles(access, buffer, axes_of(kernel))
    best = next(delivery for delivery, obstacle in against.items() if obstacle is None)
    if len(buffer.shape) == 1 and buffer.bytes > 1024 and against["bulk"] is None:
        best = "bulk"
    if asked and against[asked]:
        message = f"{name} cannot be delivered by {asked}: {against[asked]}"
        raise TileError(message, f"leave its delivery unset, or ask for {best}", hold.location)
    if not asked and "registers" in (op.get("prefetch") for op in [kernel, *find(kernel, "stage.for")]):
        note(kernel, f"{name} is delivered by sync, which prefetch in registers needs")
        return "sync"
    reason = "as its spec asks" if asked else f"not TMA, as {against['tma']}" if against["tma"] else "the fastest"
    note(kernel, f"{name} is delivered by {asked or best}: {reason}")
    return asked or best
