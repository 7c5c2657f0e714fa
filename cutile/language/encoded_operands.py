"""Operands whose spec says more than a tensor type can. Their loads and stores become plain ops on the raw arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from cutile.grammar.dialects.packing import FLOAT_FIELDS, field_bits
from cutile.grammar.dtypes import E4M3, E5M2, F32, I32, U8, U32, DType
from cutile.grammar.errors import TileError
from cutile.grammar.levels import racing_region, racing_store
from cutile.grammar.nodes import Value
from cutile.grammar.types import TensorType, ValueType
from cutile.language.addressing import Addresses, Box
from cutile.language.context import build, current
from cutile.language.functions import minimum
from cutile.language.operands import Operand
from cutile.language.overhang import sizes_of
from cutile.language.promotion import fits
from cutile.language.regions import Region, extent
from cutile.language.shaping import broadcast, staged
from cutile.language.specs import Axis, TileSpec, own_axis
from cutile.language.tiles import Tile, as_index, as_tile, where


class EncodedOperand(Operand):
    """An operand that is bounded, packed, tiled, paged or decoded. Its `type` is that of the values that it serves."""

    is_array = False

    def __init__(self, value: Value, spec: TileSpec, others: Mapping[str, object]) -> None:
        super().__init__(value)
        self.name, self.spec, self.array, self._others = value.name, spec, Operand(value), others
        self._resolving = False
        self._type: TensorType | None = None

    @property
    def type(self) -> TensorType:
        self._type = self._type or self._resolve()
        return self._type

    def _resolve(self) -> TensorType:
        """Checks the spec against the arrays and the operands that it names."""
        if self._resolving:
            raise TileError(f"the spec of {self.name} leads back to {self.name}", "name operands that do not need it")
        self._resolving, spec = True, self.spec
        batch = self._table().type.dims[:-1] if spec.table else ()
        type = replace(self.value.tensor, dtype=self._served_dtype(), dims=(*batch, *spec.dims))
        for name in filter(None, [spec.zero if isinstance(spec.zero, str) else None, *spec.scales]):
            if extra := [axis for axis in self._other(name).type.axes if axis not in type.axes]:
                raise TileError(
                    f"{name} decodes {self.name}, but has the axis {extra[0]}, which that lacks",
                    f"index it by the axes of {self.name}, dividing those that it is constant over, as in K // 128",
                )
        return type

    def _other(self, name: str) -> Operand:
        other = self._others.get(name)
        if not isinstance(other, Operand) or other.type.access != "read":
            raise TileError(
                f"the spec of {self.name} names {name}, which is not a read operand of the kernel",
                f"give the kernel a parameter {name}, and declare it with ct.read",
            )
        return other

    def _table(self) -> Operand:
        table = self._other(self.spec.table or "")
        dims = table.type.dims
        if not (table.dtype.is_integer and dims and isinstance(dims[-1], str) and dims[-1] not in self.spec.axes):
            raise TileError(
                f"{self.spec.table} is not a page table of {self.name}",
                "give integers whose last dimension is an axis of their own that counts pages, as in ct.read(B, J)",
            )
        return table

    def _served_dtype(self) -> DType:
        spec, stored = self.spec, self.array.dtype
        if (spec.field and stored not in (I32, U32)) or (spec.codebook and not stored.is_integer):
            wanted = "int32 or uint32 words, such as ct.repack makes" if spec.field else "integer codes"
            raise TileError(f"{self.name} holds {stored}", f"pass {wanted}")
        if spec.codebook:
            stored = self._codebook().dtype
        elif spec.field:
            stored = F32 if spec.field in FLOAT_FIELDS else I32
        dtype = spec.dtype or (F32 if spec.scales else stored.arithmetic if spec.zero else stored)
        if not dtype.is_float and (floats := [name for name in spec.scales if self._other(name).dtype.is_float]):
            raise TileError(f"{self.name} is served as {dtype}, but {floats[0]} holds floats", "give it a float dtype=")
        for number in [spec.zero, *dict(spec.boundary).values()]:
            if isinstance(number, int | float) and not fits(number, dtype):
                raise TileError(
                    f"{self.name} is served as {dtype}, which cannot hold {number}", "give it another dtype="
                )
        return dtype

    def _codebook(self) -> Operand:
        codebook, field = self._other(self.spec.codebook or ""), self.spec.field
        dims, count = codebook.type.dims, 2 ** field_bits(field) if field else None
        is_table = len(dims) == 1 and isinstance(dims[0], str)
        if not is_table or (count and current().fix_extent(str(dims[0])) != count):
            raise TileError(
                f"{self.spec.codebook} is not a codebook of {self.name}",
                f"give a table over one axis, with a value for each of the {count or 'possible'} codes",
            )
        return codebook

    def _addresses(self, region: Region) -> Addresses:
        return Addresses(self.name, self.spec, region, self._table().type.axes[-1] if self.spec.table else None)

    def _load(self, region: Region) -> Tile:
        spec, spans, addresses = self.spec, self._spans(region), self._addresses(region)
        routes, present = addresses.projected(), None
        if spec.table:
            routes |= self._pages(addresses, last_for_beyond=True)
            present = routes[own_axis(self.name, "page")] >= 0 if self._alters(spec.paged) else None
        dtype = I32 if spec.codebook else self.dtype
        if box := addresses.box():
            stored = self._regrouped(self.array[addresses.region.at(routes | box.routes)].value, box, dtype)
        else:
            elements, field = addresses.elements()
            loaded = self.array[addresses.region.at(routes | elements)]
            stored = (loaded if field is None else _field_of(loaded, field, spec.field or "")).astype(dtype).value
        tile = self._bounded(self._decoded(Tile(stored, spans), addresses.region), addresses, present)
        tile = Tile(broadcast(tile.value, sizes_of(spans)), spans)
        return staged(tile) if spec.staged else tile

    def _regrouped(self, value: Value, box: Box, dtype: DType) -> Value:
        b, spec = build(), self.spec
        if spec.field:
            axis = own_axis(self.name, "field").name
            type = ValueType.of(dtype, value.tile.sizes | {axis: spec.fields})
            value = b.value("tile.unpack", value, type=type, field=spec.field, axis=axis)
        value = b.value("tile.regroup", value, source=box.source, target=box.target) if box.source else value
        return b.cast(value, dtype)

    def _decoded(self, tile: Tile, region: Region) -> Tile:
        spec = self.spec
        if spec.codebook:
            codebook = self._codebook()
            tile = codebook[region.at({codebook.type.axes[0]: tile})].astype(self.dtype)
        if spec.zero:
            tile = tile - as_tile(
                self._other(spec.zero)[region] if isinstance(spec.zero, str) else spec.zero, self.dtype
            )
        for name in spec.scales:
            tile = tile * self._other(name)[region].astype(self.dtype)
        return tile

    def _alters(self, position: int | None) -> bool:
        """Whether the zero that a load gives outside the array is not what this dimension should serve there."""
        return self.spec.is_biased or dict(self.spec.boundary).get(position or 0, "clamp") != "clamp"

    def _bounded(self, tile: Tile, addresses: Addresses, present: Tile | None) -> Tile:
        """The tile, with each dimension's boundary value wherever a load would not give it anyway."""
        spec, boundary = self.spec, dict(self.spec.boundary)
        fills = {position: fill for position, fill in boundary.items() if not isinstance(fill, str)}
        if present is not None:
            tile = where(present, tile, as_tile(fills.get(spec.paged or 0, 0), self.dtype))
        for position in sorted(range(len(spec.dims)), key=fills.__contains__):
            has_padding = spec.is_biased or position in spec.stored_tile or position == spec.paged
            reaches_padding = has_padding and (addresses.escapes(position) or spec.checks == "every")
            is_tested = position in fills or (position not in boundary and reaches_padding)
            if is_tested and addresses.is_checked(position):
                tile = where(addresses.inside(position), tile, as_tile(fills.get(position, 0), self.dtype))
        return tile

    def _pages(self, addresses: Addresses, last_for_beyond: bool) -> dict[Axis, Tile]:
        """The page and the row of each place. The page is negative where there is none."""
        table, region, position = self._table(), addresses.region, self.spec.paged or 0
        pages, rows, slots = own_axis(self.name, "page"), addresses.own[position], table.type.axes[-1]
        index, size = addresses.index(position), max(current().fix_extent(rows.name), 1)
        slot = index // size
        entry = as_index(table[region.at({slots: slot})])
        page = minimum(entry, extent(pages) - 1) if last_for_beyond else entry
        listed = slot < extent(slots)
        listed = listed & (slot >= 0) if addresses.escapes(position) else listed
        for axis in table.type.dims[:-1]:
            if isinstance(axis, str) and axis in region.routes:
                listed = listed & (region.index(axis) >= 0) & (region.index(axis) < extent(axis))
        return {pages: where(listed, page, -1), rows: index % size}

    def _store(self, region: Region, tile: Tile, op: str = "tile.store") -> list[Value]:
        self._require_no_race(region)
        addresses = self._addresses(region)
        routes = addresses.elements()[0] | (self._pages(addresses, last_for_beyond=False) if self.spec.table else {})
        for position, axis in addresses.own.items():
            if addresses.escapes(position):
                routes[axis] = where(addresses.inside(position), routes[axis], -1)
        return self.array._store(region.at(routes), tile, op)

    def _require_no_race(self, region: Region) -> None:
        """The rule for plain stores, which the verifier cannot apply to the scatter that this store becomes."""
        if self.spec.access == "accumulate" or any(axis in region.routes for axis in self.type.axes):
            return
        for scope in current().scope.outwards():
            if scope.level and (lacking := [axis for axis in scope.level["tiles"] if axis not in self.type.axes]):
                raise racing_store(self.name, lacking, scope.level["scope"])
            if scope.level and scope not in region.scope.outwards():
                raise racing_region(self.name, scope.level["scope"])


def _field_of(words: Tile, place: Tile, field: str) -> Tile:
    """The value of one field of each word."""
    bits = field_bits(field)
    top = words.bitcast(I32) << (32 - bits - place.astype(I32) * bits)
    if field[0] == "i":
        return top >> 32 - bits
    code = (top >> 32 - bits) & (1 << bits) - 1
    if field == "e2m1":  # its bits stand in an e4m3 for 1/64 of its value
        return ((code & 8) << 4 | (code & 7) << 2).astype(U8).bitcast(E4M3).astype(F32) * 64
    if field == "ue8m0":  # the top bit of the mantissa makes 2^-127 of the least code and NaN of the greatest
        return (code << 23 | where((code == 0) | (code == 255), 1 << 22, 0)).bitcast(F32)
    return code if field[0] == "u" else code.astype(U8).bitcast(E4M3 if field == "e4m3" else E5M2)
