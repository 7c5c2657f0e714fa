"""The rules that a kernel obeys as a whole at the `tile` level: one level holds every effect, and no store races."""

from __future__ import annotations

from cutile.grammar.declare import Axes
from cutile.grammar.dialects.regions import accessed_type
from cutile.grammar.dtypes import BF16, F16, F32, F64, I32, I64, U32
from cutile.grammar.errors import TileError
from cutile.grammar.literals import spell
from cutile.grammar.nodes import Op, Value, axes_of
from cutile.grammar.types import Projection, RegionType, TensorType
from cutile.grammar.validity import check_value

ATOMIC_DTYPES = (F32, F64, F16, BF16, I32, U32, I64)


def check_level(kernel: Op) -> None:
    """Checks a kernel whose ops are each valid. Once lowering has distributed its level, few of the rules apply."""
    ops = list(kernel.body.walk())
    for argument in kernel.body.arguments:
        _check_atomic(argument, kernel)
    levels = [op for op in ops if op.name == "tile.level"]
    if not levels and any(not op.name.startswith(("tile.", "math.")) for op in ops):
        return
    level = _only_level(kernel, levels)
    inside = set(level.body.walk())
    for op in ops:
        try:
            if op not in inside:
                _check_outside(op)
            if op.name == "tile.store":
                _check_store(op, level, axes_of(kernel))
            if op.bodies and any(isinstance(result.type, TensorType | RegionType) for result in op.results):
                raise TileError(f"{op.name} yields a tensor or a region", "yield only tiles and scalars")
        except TileError as error:
            raise error.at(op.location) from None


def _check_atomic(argument: Value, kernel: Op) -> None:
    type = argument.type
    if isinstance(type, TensorType) and type.access == "accumulate" and type.dtype not in ATOMIC_DTYPES:
        raise TileError(
            f"{argument.name} is accumulated into, but {type.dtype} has no atomic addition",
            f"use one of {', '.join(map(str, ATOMIC_DTYPES))}",
            kernel.location,
        )


def _only_level(kernel: Op, levels: list[Op]) -> Op:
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
    return levels[0]


def _check_outside(op: Op) -> None:
    reads_output = op.name == "tile.load" and op.operands[0].tensor.access != "read"
    if reads_output or op.name in ("tile.store", "tile.print"):
        raise TileError(f"{op.name} lies outside the level over blocks", "move it into the ct.blocks loop (tile.level)")


def _check_store(store: Op, level: Op, axes: Axes) -> None:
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
    if lacking := " and ".join(_racing_axes(level, tensor.tensor, axes)):
        raise TileError(
            f"this store is a race: {tensor.name} lacks {lacking}, so blocks that differ only there write one place",
            f"walk {lacking} inside the block, add {lacking} to {tensor.name}, or declare it ct.accumulate",
        )


def _racing_axes(level: Op, tensor: TensorType, axes: Axes) -> list[str]:
    """The distributed axes along which two blocks would reach the same element of a tensor."""
    tiles = dict(level.body.arguments[0].region.cuts)
    if level.get("runs") in tensor.axes:
        del tiles[level.operands[0].tensor.axes[0]]
    return [
        axis
        for axis, size in tiles.items()
        if axis not in tensor.axes and ((extent := axes[axis].extent) is None or extent > size)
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
