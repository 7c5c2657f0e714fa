"""`read`, `write`, `update` and `accumulate`, which check their options and make a spec."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypedDict, get_args

from cutile.common.tracebacks import user_facing
from cutile.grammar.dialects.packing import Field
from cutile.grammar.dialects.regions import LARGEST_TILE
from cutile.grammar.dtypes import DType
from cutile.grammar.errors import TileError
from cutile.grammar.types import Access, Accumulation, Delivery, Staging
from cutile.grammar.verifier import suggestion
from cutile.language.promotion import as_dtype, as_number
from cutile.language.specs import AxisLike, Boundary, Checks, Index, Piece, TileSpec, axes_in, dimension, name_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

Dimension = Index | str | int


class Options(TypedDict, total=False):
    """What any operand's spec may say. `docs/operands.md` describes each."""

    delivery: Delivery | None
    staging: Staging | None
    checks: Checks | None
    storage: Sequence[tuple[AxisLike, int] | tuple[AxisLike, int, int]] | None
    paged: Mapping[Any, str] | None


class ReadOptions(Options, total=False):
    """What only the spec of a read operand may say."""

    boundary: Boundary | Mapping[Any, Boundary] | None
    field: Field | None
    along: AxisLike | None
    dtype: DType | None
    codebook: str | None
    zero: str | float | None
    scales: str | Sequence[str] | None
    staged: bool | None


_WORDS = {"delivery": Delivery, "staging": Staging, "checks": Checks, "field": Field}


@user_facing
def read(*dims: Dimension, **options: Unpack[ReadOptions]) -> TileSpec:
    """An operand that the kernel only loads. Each dimension is an axis or an expression on axes."""
    return _spec(dims, "read", options)


@user_facing
def write(*dims: Dimension, **options: Unpack[Options]) -> TileSpec:
    """An operand that the kernel only stores to."""
    return _spec(dims, "write", options)


@user_facing
def update(*dims: Dimension, **options: Unpack[Options]) -> TileSpec:
    """An operand that the kernel loads and stores to."""
    return _spec(dims, "update", options)


@user_facing
def accumulate(*dims: Dimension, op: Accumulation = "add", **options: Unpack[Options]) -> TileSpec:
    """An operand that any number of blocks add into, atomically. Under another `op`, a store combines by that."""
    if not isinstance(op, str) or op not in get_args(Accumulation):
        raise TileError(f"nothing accumulates by {op!r}", f"use one of {', '.join(get_args(Accumulation))}")
    return replace(_spec(dims, "accumulate", options), op=op)


def _spec(dims: Sequence[Dimension], access: Access, options: Mapping[str, Any]) -> TileSpec:
    _check_names(options, access)
    given = {name: value for name, value in options.items() if value is not None}
    words = {name: given[name] for name in _WORDS if name in given}
    for name, word in words.items():
        if not isinstance(word, str) or word not in get_args(_WORDS[name]):
            raise TileError(f"there is no {name} {word!r}", f"use one of {', '.join(get_args(_WORDS[name]))}")
    spec = TileSpec(tuple(map(dimension, dims)), access, **words, **_decoding(given))
    spec = replace(spec, boundary=_boundary(spec, given.get("boundary", "zero")))
    spec = replace(spec, pieces=_pieces(spec, given.get("storage"), given.get("along")), tiled="storage" in given)
    spec = _paged(spec, given["paged"]) if "paged" in given else spec
    _check_combination(spec)
    return spec


def _check_names(options: Mapping[str, Any], access: Access) -> None:
    known = ReadOptions.__annotations__
    for name, value in options.items():
        if name not in known:
            raise TileError(f"a spec has no option {name}", suggestion(name, known, f"use one of {', '.join(known)}"))
        if access != "read" and name not in Options.__annotations__ and value is not None:
            raise TileError(
                f"{name}= says how values are read, and this is a ct.{access} operand",
                "store plain values; to pack them, shift the codes into int32 words and sum those",
            )


def _decoding(given: Mapping[str, Any]) -> dict[str, Any]:
    scales, zero, codebook = given.get("scales", ()), given.get("zero"), given.get("codebook")
    scales = scales if isinstance(scales, tuple | list) else [scales]
    if zero is not None:
        number = as_number(zero)
        zero = _operand_name("zero", zero) if number is None else number or None
    return {
        "dtype": as_dtype(given["dtype"]) if "dtype" in given else None,
        "codebook": None if codebook is None else _operand_name("codebook", codebook),
        "zero": zero,
        "scales": tuple(_operand_name("scales", name) for name in scales),
        "staged": bool(given.get("staged")),
    }


def _operand_name(option: str, name: object) -> str:
    if not isinstance(name, str):
        raise TileError(
            f"{option}= is given {name!r}", "give the name of another of the kernel's operands, as a string"
        )
    return name


def _positions(spec: TileSpec, axis: object, option: str) -> list[int]:
    positions = [position for position, dim in enumerate(spec.dims) if name_of(axis) in axes_in(dim)]
    if not positions:
        raise TileError(f"{option}= names {axis}, which the operand lacks", f"name one of {', '.join(spec.axes)}")
    return positions


def _position(spec: TileSpec, axis: object, option: str) -> int:
    first, *others = _positions(spec, axis, option)
    if others:
        raise TileError(f"{option}= names {axis}, which indexes several dimensions", "give each its own axis")
    return first


def _boundary(spec: TileSpec, given: object) -> tuple[tuple[int, Boundary], ...]:
    pairs = [(position, given) for position in range(len(spec.dims))]
    if isinstance(given, Mapping):
        pairs = [(position, x) for axis, x in given.items() for position in _positions(spec, axis, "boundary")]
    found: dict[int, Any] = {}
    for position, value in pairs:
        boundary = value if isinstance(value, str) and value in ("zero", "clamp") else as_number(value)
        if boundary is None:
            raise TileError(f"there is no boundary {value!r}", 'use "zero", "clamp" or a number, or a dict of those')
        if position in found and found[position] != boundary:
            raise TileError(f"dimension {position} is given two boundaries", "name only one of its axes")
        found[position] = boundary
    return tuple((position, found[position]) for position in sorted(found) if found[position] not in ("zero", 0))


def _pieces(spec: TileSpec, storage: Any, along: object) -> tuple[Piece, ...]:
    if along is not None and (storage is not None or not spec.field):
        raise TileError(
            "along= names the axis that a word's fields lie along, so it needs field= and no storage=",
            "remove it; under storage=, the finest pieces are the fields",
        )
    if storage is None:
        if spec.field and not spec.dims:
            raise TileError("a packed operand needs a dimension for its fields to lie along", "give it an axis")
        position = len(spec.dims) - 1 if along is None else _position(spec, along, "along")
        return (Piece(position, spec.fields),) if spec.field else ()
    if not isinstance(storage, list | tuple) or not storage or not all(map(_is_piece, storage)):
        raise TileError(f"storage= is given {storage!r}", "list (axis, count) pieces, finest first: [(K, 8), (N, 64)]")
    total = math.prod(piece[1] for piece in storage)
    if total % spec.fields or total > LARGEST_TILE:
        raise TileError(
            f"the pieces of storage= hold {total} values",
            f"make that a multiple of the {spec.fields} in one element of the array, and at most {LARGEST_TILE}",
        )
    pieces: list[Piece] = []
    for axis, count, *stride in storage:
        position = _position(spec, axis, "storage")
        finer = math.prod(piece.size for piece in pieces if piece.position == position)
        pieces.append(Piece(position, int(count), int(stride[0]) if stride else finer))
    _require_no_gaps(pieces)
    return tuple(pieces)


def _require_no_gaps(pieces: list[Piece]) -> None:
    reached: dict[int, int] = {}
    for position, size, stride in sorted(pieces, key=lambda piece: (piece.stride, piece.size)):
        if stride != reached.get(position, 1):
            raise TileError(
                f"the pieces of storage= skip or repeat places of dimension {position}, at the stride {stride}",
                "give an axis's pieces the strides 1, then that piece's count, then the product of both, and so on",
            )
        reached[position] = stride * size


def _is_piece(piece: Any) -> bool:
    is_short_list = isinstance(piece, tuple | list) and len(piece) in (2, 3)
    return is_short_list and all(type(as_number(number)) is int and number > 0 for number in piece[1:])


def _paged(spec: TileSpec, paged: object) -> TileSpec:
    if not isinstance(paged, Mapping) or len(paged) != 1:
        raise TileError(f"paged= is given {paged!r}", 'map one axis to the name of its page table: {S: "table"}')
    ((axis, table),) = paged.items()
    return replace(spec, paged=_position(spec, axis, "paged"), table=_operand_name("paged", table))


def _check_combination(spec: TileSpec) -> None:
    if spec.paged is not None and spec.paged in spec.stored_tile:
        raise TileError(
            "the paged dimension is also packed or tiled, so that a word or a tile could lie in two pages",
            "pack or tile the other dimensions",
        )
    if spec.checks == "unchecked" and (spec.boundary or spec.table):
        raise TileError(
            f"an unchecked operand is never read outside its array, so it cannot have a "
            f"{'boundary' if spec.boundary else 'page table'}",
            "remove checks=",
        )
    if spec.codebook and spec.field and spec.field not in ("u8", "u4", "u2"):
        raise TileError(f"a codebook is indexed by {spec.field} fields", "use field u8, u4 or u2")
    if spec.access != "read" and any(not isinstance(spec.dims[position], str) for position in spec.own_axes("x")):
        raise TileError(
            "a tiled or paged dimension is stored to through a projection",
            "make it a plain axis, and scatter with region.at",
        )
