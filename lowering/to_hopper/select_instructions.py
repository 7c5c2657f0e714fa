"""Picks the instruction for each load, store and product, and has the host make the tensor maps.

    x = stage.load (t, i) [axes: [N]]      ->      x = hopper.load (t, i) [axes: [N], vector: 8]

A vector is the leading run of registers, up to 16 bytes that are proved aligned. If the array's edge or a limit could
cut one, vectors are used only for tiles that lie wholly inside, or where the rows turn out to be whole vectors.
"""

from __future__ import annotations

import math

from cutile.grammar.dialects.stage import Access, looks_up_singly
from cutile.grammar.dtypes import BF16, F16, F32
from cutile.grammar.nodes import Block, Op, Value, axes_of
from cutile.lowering.analysis.copy_engines import aligned_elements, edge_multiple
from cutile.lowering.analysis.integers import multiple_of
from cutile.lowering.analysis.ir import constant_of, find, made_by, within
from cutile.lowering.analysis.products import is_long, products
from cutile.lowering.analysis.rings import unviewed
from cutile.lowering.analysis.uses import users
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.target import HOPPER, WARP
from cutile.lowering.to_layout.algebra import column_parts, fragment_axes, layout_of

_FEW_BLOCKS = 4
_RENAMED = {"stage.mma": "hopper.wgmma", "stage.wait": "hopper.wgmma_wait"}


def select_instructions(kernel: Op) -> Op:
    (launch,) = find(kernel, "stage.launch")
    blocks = launch["team"] // (launch["warps"] * WARP)
    host = Rewriter.of(kernel, Block())
    maps: dict[tuple[Value, str], Value] = {}
    interleaved = {space.result for space in find(kernel, "stage.workspace") if _can_interleave(kernel, space.result)}
    multiplied = {unviewed(x) for mma in find(kernel, "stage.mma") for x in mma.operands}
    repeated = {op for loop in find(launch, "stage.for") for op in loop.body.ops}

    for block in (body for op in within(launch) for body in op.bodies):
        _refresh_descriptors(products(block.ops))

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name in ("stage.load", "stage.store"):
            return _interleaved(b, op) if Access.of(op).tensor in interleaved else _global(b, op)
        if op.name == "stage.anchor":  # a fold of the tile needs all of it too, and is far smaller
            folds = [fold.result for fold in b.block.ops if fold.name == "hopper.fold" and fold.operands == op.operands]
            op.operands = folds[-1:] or op.operands
        if op.name == "hopper.tensor_map":
            key = op.operands[0], repr(op.attributes)
            if key not in maps:
                maps[key] = host.value(op.name, *op.operands, **op.attributes)
                maps[key].name = f"{op.operands[0].name}_map"
            return maps[key]
        if op.name == "stage.lookup":
            op.attributes["vector"] = _shared_vector(b, op)
        if op.name == "stage.write" and blocks <= 1 and (width := _own_columns(*op.operands)):
            type, columns = op.operands[1].buffer, layout_of(op.operands[0]).threads[0].axis
            if op.operands[1] in multiplied and _suits_matrices(*op.operands):
                return b.op("hopper.stmatrix", *op.operands[:2]).results
            if (type.dtype.size, type.swizzle, type.shape[-1][0]) == (4, 128, columns) and width % 32 == 0:
                op.attributes["staggered"] = True
        if op.name == "stage.write" and blocks > _FEW_BLOCKS and op in repeated:
            b.op("hopper.refresh")  # or its address in each block would be kept through the loop
        if op.name == "stage.read" and _suits_matrices(op.result, *op.operands):
            return b.op("hopper.read", *op.operands, types=[op.result.type], vector=8, ldmatrix=True).results
        if op.name in ("stage.read", "stage.write"):
            op.attributes["vector"] = _shared_vector(b, op)
            op.attributes |= {"blocks": blocks} if op.name == "stage.write" and blocks > 1 else {}
            op.name = op.name.replace("stage", "hopper")
        op.name = _RENAMED.get(op.name, op.name)
        return None

    rewrite(kernel, rule, launch.body)
    kernel.body.ops[-1:-1] = host.block.ops
    if maps:
        with host.inside(Block()) as first, host.when(host.position("warp").equals(launch["warps"] - 1)):
            for map in maps.values():
                host.op("hopper.prefetch", map)
        launch.body.ops[:0] = first.ops
    return kernel


def _refresh_descriptors(mmas: list[Op]) -> None:
    """In a long step, ptxas would spill to keep a product's descriptors for a much later one that reads its slot."""
    if not is_long(mmas):
        return
    read: set[Value] = set()
    for number, (earlier, mma) in enumerate(zip(mmas, mmas[2:], strict=False)):
        read.update(unviewed(x) for x in earlier.operands if made_by(unviewed(x), "stage.slot"))
        if any(unviewed(x) in read for x in mma.operands[:2]):
            mma.attributes["afresh"] = number % WARP


def _own_columns(tile: Value, buffer: Value, *offsets: Value) -> int | None:
    """How many columns a warp holds, if a tile that is laid out as a product, with no copies, fills its buffer."""
    layout = tile.tile.layout
    if layout is None or (axes := fragment_axes(layout)) is None or layout.threads[-1].axis is None:
        return None
    whole = buffer.buffer.sizes == tile.tile.sizes and all(constant_of(offset) == 0 for offset in offsets)
    return tile.tile.sizes[axes[1]] // column_parts(layout) if whole else None


def _suits_matrices(tile: Value, buffer: Value, *offsets: Value) -> bool:
    """Whether ldmatrix or stmatrix can move a tile."""
    width = _own_columns(tile, buffer, *offsets)
    return width is not None and width % 16 == 0 and tile.dtype.size == 2 and buffer.buffer.swizzle > 0


def _can_interleave(kernel: Op, workspace: Value) -> bool:
    """Whether each thread loads back just the registers that a thread of its number has stored."""
    types = {(op.results + op.operands)[0].tile for op in users(kernel)[workspace]}
    sides = [axes_of(kernel)[dim].extent or 0 for dim in workspace.tensor.dims if isinstance(dim, str)]
    layout = types.pop().layout
    return not types and layout is not None and layout.thread_count * layout.register_count == math.prod(sides)


def _interleaved(b: Rewriter, op: Op) -> list[Value]:
    tile, types = (op.results + op.operands)[0], [result.type for result in op.results]
    vector = math.gcd(layout_of(tile).register_count, HOPPER.vector_bytes // tile.dtype.size)
    name = op.name.replace("stage", "hopper")
    return b.op(name, *op.operands, types=types, vector=vector, interleaved=True, **op.attributes).results


def _run(tile: Value, axis: str | None) -> int:
    layout = tile.tile.layout
    return math.gcd(layout.run(axis), HOPPER.vector_bytes // tile.dtype.size) if layout and axis else 1


def _shared_vector(b: Rewriter, op: Op) -> int:
    tile, buffer = (op.result, op.operands[0]) if op.results else op.operands[:2]
    if not buffer.buffer.shape or (op.name == "stage.lookup" and looks_up_singly(op)):
        return 1
    return math.gcd(_run(tile, buffer.buffer.shape[-1][0]), buffer.buffer.panel, multiple_of(op.operands[-1], b.axes))


def _global(b: Rewriter, op: Op) -> list[Value]:
    access, tile = Access.of(op), op.result if op.results else op.operands[0]
    unit, tensor = access.unit_axis, access.tensor.tensor
    has_vector_atomics = tensor.op == "add" and tile.dtype in (F32, F16, BF16)
    singly = tensor.access == "accumulate" and not has_vector_atomics
    vector = 1 if singly else math.gcd(_run(tile, unit), aligned_elements(access, b.axes))
    count = access.counts.get(unit or "")
    edge = edge_multiple(access, b.axes) if op.get("checked", True) else 0
    uncut = math.gcd(vector, edge, multiple_of(count, b.axes) if count else 0)

    def issue(vector: int) -> list[Value]:
        types = [result.type for result in op.results]
        return b.op(
            op.name.replace("stage", "hopper"), *op.operands, types=types, vector=vector, **op.attributes
        ).results

    if uncut == vector or unit is None or tensor.unit is None:
        return issue(uncut)
    start, size, dim = b.index(access.indices[tensor.unit]), tile.tile.sizes[unit], tensor.dims[tensor.unit]
    if isinstance(dim, str) and not start.value.tile.shape:
        inside = (start >= 0) & (start <= b.extent(dim) - size)
    else:
        inside = (b.index(b.value("stage.dimension", access.tensor, number=tensor.unit)) % vector).equals(0)
    return b.branch(inside & (b.index(count) >= size) if count else inside, lambda: issue(vector), lambda: issue(uncut))
