"""The `tile` dialect's structure: the kernel, its levels and walks, their regions, and loads and stores.

A region gives each axis a window [start, end), which begins as the axis's whole extent. A level or a walk cuts the
window into tiles from its start; a tile keeps its size, and overhangs where it passes the window's end.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cutile.grammar.declare import Axes, Phase, declare
from cutile.grammar.dialects.shapes import joined, require_integer_scalar
from cutile.grammar.dtypes import BOOL, I32
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value, schedule_of
from cutile.grammar.schedule import FIELDS, ResolvedSchedule, Schedule, Scope, Spread
from cutile.grammar.types import Axis, RegionType, TensorType, Type, ValueType

LARGEST_TILE = 2**22
WALK_FIELDS = ("depth", "prefetch", "split")

_KERNEL_ATTRIBUTES = {
    "format?": int,
    "phase?": Phase,
    "after?": str,
    "axes": dict[str, Axis],
    "positive?": tuple[int, ...],
    "notes?": tuple[str, ...],
    **{f"{name}?": object for name in FIELDS},
    "resolved?": ResolvedSchedule,
}


@declare("tile.kernel", attributes=_KERNEL_ATTRIBUTES, effect="write", bodies="entry")
def kernel(op: Op, axes: Axes) -> None:
    """A kernel over tensors and scalars, with the fields of its schedule as attributes.

    `positive` lists, by position, the float arguments known to lie between 2^-60 and 2^60. A lowered kernel gives the
    `phase` that it has reached, and the pass that it comes `after` if it is on its way to the next. The schedule's
    fields stay the user's: `resolved` holds what lowering chose, and `notes` says why.
    """
    schedule_of(op)
    for argument in op.body.arguments:
        if isinstance(argument.type, TensorType):
            for axis in argument.type.axes:
                _axis(axis, axes)
            for dim in argument.type.projections:
                if dim.length is not None and _axis(dim.length, axes).size != "huge":
                    raise TileError(f"{dim.length} is a projection's length, but is not huge", "leave length out")
        elif argument.tile.shape:
            raise TileError(f"the argument {argument.name} is a tile", "pass a tensor or a scalar")


def _axis(name: str, axes: Axes) -> Axis:
    if name not in axes:
        raise TileError(f"the kernel has no axis {name}", f"use one of {', '.join(axes)}")
    return axes[name]


def _cut(region: RegionType, tiles: Mapping[str, int], axes: Axes) -> RegionType:
    for axis, size in tiles.items():
        _require_not_routed(region, axis, axes)
        if not 1 <= size <= LARGEST_TILE:
            raise TileError(f"the tile size of {axis} is {size}", f"use a size from 1 to {LARGEST_TILE}")
    return RegionType(tuple((dict(region.cuts) | dict(tiles)).items()), region.routes)


def _require_not_routed(region: RegionType, axis: str, axes: Axes) -> None:
    _axis(axis, axes)
    if axis in dict(region.routes):
        raise TileError(
            f"this region has sent {axis} to an index, so has no window on it", "use the region before that"
        )


def _level_arguments(op: Op, axes: Axes) -> list[Type]:
    if op["scope"] != "block":
        if not op.operands:
            raise TileError(f"a level over {op['scope']}s needs the region that it cuts", "give it as the operand")
        return [_cut(op.operands[0].region, op["tiles"], axes)]
    groups = dict.fromkeys(op.operands[0].tensor.axes, 1) if op.operands else {}
    return [_cut(RegionType(), groups | op["tiles"], axes)]


@declare(
    "tile.level",
    "over?",
    {"scope": Scope, "tiles": dict[str, int], "runs?": str, "rest?": bool, "spread?": Spread},
    bodies="each",
    arguments=_level_arguments,
    until="loops",
)
def level(op: Op, axes: Axes) -> None:
    """Runs its body for each tile, in parallel and in no order.

    A kernel has one level over blocks, and all its effects lie within. If that is `over` a tensor of cumulative ends
    along one group axis, the axis `runs` is tiled afresh in each group's run, and the region cuts the group axis to
    that group. Ends are clipped to the extent, and should not decrease. With `rest`, they are clipped to the last end,
    and what lies past that is the run of one more group, whose number is the group axis's extent.

    A level of a narrower scope is `over` a region, whose tiles it deals to the instances by `spread`. It may use the
    scalars and regions around it, but not the tiles.
    """
    if op.get("rest") and "runs" not in op.attributes:
        raise TileError("only a level over runs has a rest", "give it runs, or leave rest out")
    if op["scope"] != "block" and "runs" not in op.attributes:
        return
    if "spread" in op.attributes:
        raise TileError("the spread of blocks belongs to the schedule", "move it to the kernel's attributes")
    if bool(op.operands) != ("runs" in op.attributes):
        raise TileError("a level over runs needs both an axis and a tensor of ends", "give both or neither")
    if op.operands:
        ends = op.operands[0].tensor
        if (
            len(ends.dims) != 1
            or not isinstance(ends.dims[0], str)
            or not ends.dtype.is_integer
            or ends.access != "read"
        ):
            raise TileError("the ends of runs must be a read operand of integers over one axis", "declare ct.read(G)")
        if op["runs"] not in op["tiles"] or ends.dims[0] in op["tiles"]:
            raise TileError(f"a level over runs tiles {op['runs']} and not {ends.dims[0]}", "change its tiles so")


def require_yields(body: Block, types: Sequence[Type]) -> None:
    found = [value.type for value in body.yielded]
    if found != list(types):
        raise TileError(
            f"the body yields ({', '.join(map(str, found))}) where ({', '.join(map(str, types))}) is needed",
            "keep each carried value's type and shape the same",
        )


def _walk_arguments(op: Op, axes: Axes) -> list[Type]:
    return [_cut(op.operands[0].region, op["tiles"], axes), *(value.tile for value in op.operands[1:])]


@declare(
    "tile.walk",
    "region carried*",
    {"tiles": dict[str, int], "reverse?": bool, "unroll?": bool, **{f"{name}?": object for name in WALK_FIELDS}},
    bodies="step",
    arguments=_walk_arguments,
    until="loops",
)
def walk(op: Op, axes: Axes) -> list[Type]:
    """Visits the tiles of a region in order, last axis fastest, carrying values from step to step.

    In `reverse` it takes the same steps, last first.
    `depth`, `prefetch` and `split` override the schedule's. `unroll` needs a number of steps that is known beforehand.
    """
    Schedule.from_attributes({name: op[name] for name in WALK_FIELDS if name in op.attributes})
    if not op["tiles"]:
        raise TileError("a walk needs an axis to step along", "give tiles such as {K: 64}")
    types = [value.type for value in op.operands[1:]]
    require_yields(op.body, types)
    return types


@declare(
    "tile.merge",
    "state*",
    bodies="pair",
    arguments=lambda op, axes: [value.tile for value in op.operands] * 2,
    traits="linear combines",
    until="loops",
)
def merge(op: Op, axes: Axes) -> list[Type]:
    """Gives back a walk's results, and says how to combine two such states, should the walk be split.

    The body takes the state of some steps, and that which the steps after them reach from a state that it ignores.
    """
    types = [value.type for value in op.operands]
    require_yields(op.body, types)
    return types


@declare("tile.steps", "region first count", until="loops")
def steps(op: Op, axes: Axes) -> list[Type]:
    """The region, marked so that a walk directly of it takes only `count` of its steps, from step `first` on."""
    for bound in op.operands[1:]:
        require_integer_scalar(bound, "a bound on a walk's steps")
    return [op.operands[0].region]


@declare("tile.if", "condition", bodies="then else")
def if_(op: Op, axes: Axes) -> list[Type]:
    """Runs the first body if a scalar holds and the second if not, and gives what that body yields."""
    if op.operands[0].tile != ValueType(BOOL):
        raise TileError(f"a branch's condition is {op.operands[0].tile}, not one bool", "for tiles, use ct.where")
    types = [value.type for value in op.body.yielded]
    require_yields(op.bodies[1], types)
    return types


@declare("tile.yield", "values*", effect="write")
def yield_(op: Op, axes: Axes) -> None:
    """Ends a body with its results."""


@declare("tile.range", "region start stop", {"axis": str}, until="loops")
def range_(op: Op, axes: Axes) -> list[Type]:
    """The region with its window on `axis` narrowed to what lies in [start, stop), which may be nothing."""
    _require_not_routed(op.operands[0].region, op["axis"], axes)
    for bound in op.operands[1:]:
        require_integer_scalar(bound, f"a bound on {op['axis']}")
    return [op.operands[0].type]


@declare("tile.route", "region index", {"axis": str}, until="loops")
def route(op: Op, axes: Axes) -> list[Type]:
    """The region with `axis` sent to an integer scalar or tile of absolute indices: a gather or a scatter."""
    region, index, axis = op.operands[0].region, op.operands[1].tile, op["axis"]
    _axis(axis, axes)
    if not index.dtype.is_integer:
        raise TileError(f"{axis} is sent to {index}, which is not an integer", "cast the index to int32")
    cuts = tuple(cut for cut in region.cuts if cut[0] != axis)
    return [RegionType(cuts, tuple((dict(region.routes) | {axis: index.shape}).items()))]


@declare("tile.extent", attributes={"axis": str})
def extent(op: Op, axes: Axes) -> list[Type]:
    """The whole extent of an axis."""
    return [ValueType(_axis(op["axis"], axes).index_dtype)]


@declare("tile.start", "region", {"axis": str}, until="loops")
def start(op: Op, axes: Axes) -> list[Type]:
    """Where the region's window on an axis starts."""
    _require_not_routed(op.operands[0].region, op["axis"], axes)
    return [ValueType(axes[op["axis"]].index_dtype)]


@declare("tile.valid", "region", {"axis": str}, until="loops")
def valid(op: Op, axes: Axes) -> list[Type]:
    """The length of the region's window on an axis: how many places of its tile do not overhang."""
    _require_not_routed(op.operands[0].region, op["axis"], axes)
    return [ValueType(I32 if op["axis"] in dict(op.operands[0].region.cuts) else axes[op["axis"]].index_dtype)]


def tile_size(region: RegionType, axis: str, axes: Axes) -> int:
    """The size of a region's tile along an axis that it has not routed. An empty axis taken whole has size 2."""
    size = dict(region.cuts).get(axis, _axis(axis, axes).extent)
    if size is None or size > LARGEST_TILE:
        raise TileError(
            f"this takes {axis} whole, which needs a fixed extent of at most {LARGEST_TILE}",
            f"cut {axis} in a level or a walk, or declare it as tile.axis<extent: 64>",
        )
    return size or 2


def accessed_type(tensor: Value, region: Value, axes: Axes) -> ValueType:
    """The type of the tile that a region selects from a tensor."""
    routes = dict(region.region.routes)
    shapes = [
        routes[axis] if axis in routes else ((axis, tile_size(region.region, axis, axes)),)
        for axis in tensor.tensor.axes
    ]
    return ValueType.of(tensor.dtype, joined(shapes))


@declare("tile.load", "tensor region", effect="read", until="loops")
def load(op: Op, axes: Axes) -> list[Type]:
    """The tile of a tensor that starts where the region does. It is zero outside the array.

    Where it overhangs the window but not the array, it holds the array's data, so it takes a mask before it is summed.
    """
    tensor, region = op.operands
    if tensor.tensor.access not in ("read", "update"):
        raise TileError(
            f"{tensor.name} is a {tensor.tensor.access} operand, and cannot be read", "declare it ct.update"
        )
    return [accessed_type(tensor, region, axes)]


@declare("tile.store", "tensor region value", effect="write", traits="observable", until="loops")
def store(op: Op, axes: Axes) -> None:
    """Casts and broadcasts a value into the region's tile, skipping what overhangs or lies outside the array.

    An `accumulate` tensor has the value combined into it atomically, by its `op`.
    """
    tensor, region, value = op.operands
    if tensor.tensor.access == "read":
        raise TileError(
            f"{tensor.name} is a read operand, and cannot be stored to",
            "declare it ct.write or ct.update (in a .tile file, access: write)",
        )
    target = accessed_type(tensor, region, axes)
    if joined([target.shape, value.tile.shape]) != target.sizes:
        raise TileError(
            f"cannot store {value.tile} into a tile {target} of {tensor.name}", "reduce the extra axes first"
        )


@declare("tile.print", "value", {"label": str, "sizes?": dict[str, int]}, effect="write", traits="observable")
def print_(op: Op, axes: Axes) -> None:
    """Prints each element of a value on a line of its own, as `label[M=0, N=1] = 2.5`, in no fixed order.

    `sizes` limits it to the first places along some axes.
    """
    _ = op.operands[0].tile
