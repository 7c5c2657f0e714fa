"""The rules that a kernel obeys as a whole at the `tile` level: one level holds every effect, and no store races."""

from __future__ import annotations

from collections.abc import Iterator
from typing import get_args

from cutile.grammar.declare import Axes
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dialects.regions import accessed_type
from cutile.grammar.dtypes import BF16, F16, F32, F64, I32, I64, U32, U64
from cutile.grammar.errors import TileError
from cutile.grammar.literals import spell
from cutile.grammar.nodes import Block, Op, Value, axes_of
from cutile.grammar.phases import is_lowered
from cutile.grammar.schedule import Scope
from cutile.grammar.types import Projection, RegionType, TensorType, ValueType
from cutile.grammar.validity import check_value

ATOMIC_DTYPES = (F32, F64, F16, BF16, I32, U32, I64, U64)
SCOPES = get_args(Scope)


def check_level(kernel: Op) -> None:
    """Checks a kernel whose ops are each valid. Once lowering has distributed its level, few of the rules apply."""
    ops = list(kernel.body.walk())
    for argument in kernel.body.arguments:
        _check_atomic(argument, kernel)
    levels = [op for op in ops if op.name == "tile.level" and op["scope"] == "block"]
    if not levels and is_lowered(kernel):
        return
    _require_one_level(kernel, levels)
    cutters = cutters_of(kernel)
    for op, around in _with_levels(kernel.body, ()):
        try:
            if not around:
                _check_outside(op)
            if op.name == "tile.level" and around:
                _check_inner_level(op, around[-1])
            if op.name == "tile.merge":
                _check_merge(op)
            if op.name in ("tile.store", "tile.atomic"):
                _check_store(op, around, cutters, axes_of(kernel))
            if op.bodies and any(isinstance(result.type, TensorType | RegionType) for result in op.results):
                raise TileError(f"{op.name} yields a tensor or a region", "yield only tiles and scalars")
        except TileError as error:
            raise error.at(op.location) from None


def _with_levels(block: Block, around: tuple[Op, ...]) -> Iterator[tuple[Op, tuple[Op, ...]]]:
    """Every op within a block, with the levels that it lies in, outermost first."""
    for op in block.ops:
        yield op, around
        for body in op.bodies:
            yield from _with_levels(body, (*around, op) if op.name == "tile.level" else around)


def _check_atomic(argument: Value, kernel: Op) -> None:
    type = argument.type
    if not isinstance(type, TensorType) or type.access != "accumulate":
        return
    dtypes = [dtype for dtype in ATOMIC_DTYPES if type.op == "add" or dtype.size >= 4]
    dtypes = [dtype for dtype in dtypes if dtype.kind in POINTWISE[type.op].kinds]
    if type.dtype not in dtypes:
        raise TileError(
            f"{argument.name} is accumulated into, but {type.dtype} has no atomic {type.op.replace('add', 'addition')}",
            f"use one of {', '.join(map(str, dtypes))}",
            kernel.location,
        )


def _require_one_level(kernel: Op, levels: list[Op]) -> None:
    if not levels:
        raise TileError(
            "the kernel has no level over blocks", "put its work in a ct.blocks loop (tile.level)", kernel.location
        )
    if len(levels) > 1:
        raise TileError(
            "a kernel has only one level over blocks",
            "use a walk inside the first, or write two kernels",
            levels[1].location,
        )
    if levels[0] not in kernel.body.ops:
        raise TileError(
            "the level over blocks lies inside a branch or a loop",
            "move it to the top of the kernel, with the branch inside it",
            levels[0].location,
        )


def _check_outside(op: Op) -> None:
    reads_output = op.name == "tile.load" and op.operands[0].tensor.access != "read"
    is_inner_level = op.name == "tile.level" and op["scope"] != "block"
    if reads_output or is_inner_level or "observable" in DECLARATIONS[op.name].traits:
        raise TileError(f"{op.name} lies outside the level over blocks", "move it into the ct.blocks loop (tile.level)")


def _check_inner_level(level: Op, outer: Op) -> None:
    scope = level["scope"]
    if SCOPES.index(scope) <= SCOPES.index(outer["scope"]):
        raise TileError(
            f"a level over {scope}s lies inside one over {outer['scope']}s",
            f"nest levels in the order {', '.join(SCOPES)}, or walk the region instead",
        )
    ops = list(level.body.walk())
    own = {value for op in ops for value in op.results}
    own.update(value for op in (level, *ops) for body in op.bodies for value in body.arguments)
    for op in (level, *ops):
        for value in op.operands:
            if value not in own and _holds_tile(value):
                raise TileError(
                    f"{value.name or 'this value'} holds a tile that all {scope}s share, and one {scope} uses it",
                    f"load or compute it inside the loop over {scope}s, which may use outer scalars and regions",
                    op.location,
                )


def _holds_tile(value: Value) -> bool:
    if isinstance(value.type, RegionType):
        return any(shape for _, shape in value.type.routes)
    return isinstance(value.type, ValueType) and bool(value.type.shape)


def _check_merge(merge: Op) -> None:
    for op in merge.body.walk():
        if DECLARATIONS[op.name].effect != "pure" and op.name not in (
            "tile.yield",
            "tile.if",
            "tile.scan",
            "tile.fold",
        ):
            raise TileError(
                f"a merge holds {op.name}, but may run any number of times",
                "compute only from the two states, and from values made before the walk",
                op.location,
            )


def _check_store(store: Op, levels: tuple[Op, ...], cutters: dict[Value, Op], axes: Axes) -> None:
    tensor, region, _ = store.operands
    check_value(accessed_type(tensor, region, axes))
    for projection in tensor.tensor.projections:
        if not _is_injective(projection, axes):
            raise TileError(
                f"{tensor.name} cannot be written through {spell(projection)}, which sends several places to one",
                "write through a plain axis, or a split such as 32*KB + KI with KI taken whole and at most 32 long",
            )
    is_scatter = any(axis in tensor.tensor.axes for axis, _ in region.region.routes)
    if tensor.tensor.access == "accumulate" or is_scatter:
        return
    path = set(cut_by(region, cutters))
    for level in levels:
        scope, dealt = level["scope"], _distributed_axes(level, tensor.tensor, axes)
        if lacking := [axis for axis in dealt if axis not in tensor.tensor.axes]:
            raise racing_store(tensor.name, lacking, scope)
        if dealt and level not in path:
            raise racing_region(tensor.name, scope)


def racing_region(name: str, scope: str) -> TileError:
    return TileError(
        f"this store is a race: all {scope}s write one region of {name}",
        f"store to the {scope}'s own region, or after the loop over {scope}s",
    )


def racing_store(name: str, axes: list[str], scope: str) -> TileError:
    lacking = " and ".join(axes)
    return TileError(
        f"this store is a race: {name} lacks {lacking}, so {scope}s that differ only there write one place",
        f"walk {lacking} inside the {scope}, add {lacking} to {name}, or declare it ct.accumulate",
    )


def cutters_of(kernel: Op) -> dict[Value, Op]:
    """The levels and the walks, by the regions that they give their bodies."""
    return {op.body.arguments[0]: op for op in kernel.body.walk() if op.name in ("tile.level", "tile.walk")}


def cut_by(region: Value, cutters: dict[Value, Op]) -> Iterator[Op]:
    """The ops by which a region came from the whole, last first."""
    while isinstance(region.type, RegionType) and (op := region.source or cutters.get(region)):
        yield op
        if not op.operands:
            return
        region = op.operands[0]


def _distributed_axes(level: Op, tensor: TensorType, axes: Axes) -> list[str]:
    """The axes that a tensor needs, for a level's instances to reach different elements of it."""
    is_inner = level["scope"] != "block"
    tiles = dict(level["tiles"] if is_inner else level.body.arguments[0].region.cuts)
    if level.get("runs") in tensor.axes:
        del tiles[level.operands[0].tensor.axes[0]]
    outer = dict(level.operands[0].region.cuts) if is_inner else {}
    return [
        axis for axis, size in tiles.items() if (whole := outer.get(axis, axes[axis].extent)) is None or whole > size
    ]


def _is_injective(projection: Projection, axes: Axes) -> bool:
    """Whether each term steps over all that the finer terms can reach."""
    terms = sorted((abs(step), axis) for axis, step in projection.terms)
    reach: int | None = 0
    for step, axis in terms:
        extent = axes[axis].extent
        if extent is not None and extent <= 1:
            continue
        if reach is None or step <= reach:
            return False
        reach = None if extent is None else reach + step * (extent - 1)
    return projection.divisor == 1
