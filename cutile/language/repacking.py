"""Lays a NumPy array out as a spec's fields and stored tiles say."""

from __future__ import annotations

import math

import numpy as np

from cutile.common.tracebacks import user_facing
from cutile.grammar.dialects.packing import FLOAT_FIELDS, field_bits
from cutile.grammar.dtypes import Array
from cutile.grammar.errors import TileError
from cutile.language.specs import Piece, TileSpec


@user_facing
def repack(array: Array, spec: TileSpec) -> Array:
    """The array to pass for `spec`, from one that has an element for each value. Edge tiles are padded with zeros.

    For a packed spec the elements are integers in the field's range; for a float field they are its bit patterns, or
    values of its ml_dtypes type. The result then holds int32 words. A paged dimension comes as [page, row].
    """
    if not isinstance(spec, TileSpec) or not isinstance(array, np.ndarray):
        raise TileError(f"ct.repack was given {type(array).__name__} and {spec!r}", "pass a NumPy array and a spec")
    if array.ndim != (rank := len(spec.dims) + (spec.paged is not None)):
        raise TileError(f"the array has shape {array.shape}, but the spec has {rank} dimensions", "reshape the array")
    shift = {position: int(spec.paged is not None and position > spec.paged) for position in spec.stored_tile}
    pieces = [piece._replace(position=piece.position + shift[piece.position]) for piece in spec.pieces]
    tiles = _tiled(_codes(array, spec.field) if spec.field else array, pieces)
    stored = _words(tiles, field_bits(spec.field)) if spec.field else tiles
    return np.ascontiguousarray(stored if spec.tiled else stored[..., 0])


def _codes(array: Array, field: str) -> Array:
    bits = field_bits(field)
    if array.dtype.name == FLOAT_FIELDS.get(field):
        return array.view(np.uint8)
    least = -(2 ** (bits - 1)) if field[0] == "i" else 0
    greatest = least + 2**bits - 1
    if array.dtype.kind not in "iu" or (array.size and not least <= array.min() <= array.max() <= greatest):
        also = f", or {FLOAT_FIELDS[field]} values" if field in FLOAT_FIELDS else ""
        raise TileError(
            f"this {array.dtype} array does not fit {field}", f"pass integers from {least} to {greatest}{also}"
        )
    return array.astype(np.uint8) & np.uint8(2**bits - 1)


def _tiled(array: Array, pieces: list[Piece]) -> Array:
    """The array as [tiles along each dimension..., values of one tile]."""
    coarsest_first = sorted(enumerate(pieces), key=lambda pair: -pair[1].stride)
    padding, split, outer, inner = [], list[int](), [], {}
    for position, length in enumerate(array.shape):
        own = {number: piece.size for number, piece in coarsest_first if piece.position == position}
        size = math.prod(own.values())
        padding.append((0, -length % size))
        outer.append(len(split))
        inner.update({number: len(split) + 1 + place for place, number in enumerate(own)})
        split += [-(-length // size), *own.values()]
    digits = np.pad(array, padding).reshape(split).transpose(outer + [inner[n] for n in sorted(inner, reverse=True)])
    return digits.reshape(*digits.shape[: array.ndim], math.prod(piece.size for piece in pieces))


def _words(codes: Array, bits: int) -> Array:
    each = 8 // bits
    packed = np.zeros((*codes.shape[:-1], codes.shape[-1] // each), np.uint8)
    for place in range(each):
        packed |= codes[..., place::each] << place * bits
    return packed.view("<i4")
