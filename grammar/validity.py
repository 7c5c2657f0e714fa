"""Which attribute values and types are valid: by their Python annotations, then by each record's own rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from cutile.grammar.dialects.regions import LARGEST_TILE
from cutile.grammar.dtypes import DType
from cutile.grammar.errors import TileError, shorten
from cutile.grammar.layout import Digit, Layout
from cutile.grammar.literals import RECORDS, spell, spell_name
from cutile.grammar.types import SIZE_CLASSES, Axis, BufferType, Projection, RegionType, Shape, TensorType, ValueType

MOST_AXES = 16
MOST_ELEMENTS = 2**26
MOST_THREADS = 16 * 1024  # of a cluster
LARGEST_INTEGER = 2**64
LARGEST_COEFFICIENT = 2**31 - 1

Test = Callable[[Any], bool]

_NOUNS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a name or string",
    NoneType: "none",
    DType: "an element type",
    Digit: "a digit such as [8, M, 1]",
}


@functools.cache
def field_types(record: type) -> dict[str, Any]:
    return get_type_hints(record)


def _is_plain(value: Any) -> bool:
    """Whether the text can hold `value`."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, NoneType | int | float | str | DType) or type(value) in RECORDS


def _tuple_test(parts: Sequence[Any]) -> Test:
    if parts[-1] is ...:
        each = _test(parts[0])
        return lambda value: isinstance(value, tuple) and all(map(each, value))
    tests = [_test(part) for part in parts]

    def matches(value: Any) -> bool:
        if not isinstance(value, tuple) or len(value) != len(tests):
            return False
        return all(test(item) for test, item in zip(tests, value, strict=True))

    return matches


@functools.cache
def _test(annotation: Any) -> Test:
    """The test of whether a value has an annotation's type."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return lambda value: any(type(value) is type(part) and value == part for part in parts)
    if origin in (Union, UnionType):
        tests = [_test(part) for part in parts]
        return lambda value: any(test(value) for test in tests)
    if origin is dict:
        pairs = _test(tuple[tuple[parts], ...])  # type: ignore[valid-type]
        return lambda value: isinstance(value, dict) and pairs(tuple(value.items()))
    if origin is tuple:
        return _tuple_test(parts)
    if annotation is Digit:
        return _test(tuple[int, str | None, int] | tuple[int])  # the second replicates
    if annotation is int:
        return lambda value: type(value) is int
    if annotation is float:
        return lambda value: type(value) is int or isinstance(value, float)
    return _is_plain if annotation in (object, Any) else lambda value: isinstance(value, annotation)


def describe(annotation: Any) -> str:
    """An annotation in words."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return " or ".join(map(spell, parts))
    if origin in (Union, UnionType):
        return " or ".join(describe(part) for part in parts if part is not int or float not in parts)
    if origin is dict:
        return f"{{name: {describe(parts[1])}, ...}}"
    if origin is tuple and parts[-1] is ...:
        return f"[{describe(parts[0])}, ...]"
    if origin is tuple:
        is_pair = len(parts) == 2 and parts[0] is str
        return f"name: {describe(parts[1])}" if is_pair else f"[{', '.join(map(describe, parts))}]"
    return f"a {RECORDS[annotation].name}" if annotation in RECORDS else _NOUNS.get(annotation, "a value")


def require_annotated(value: Any, annotation: Any, what: str) -> None:
    if not _test(annotation)(value):
        raise TileError(f"{what} is {shorten(spell(value))}", f"give {describe(annotation)}")


def check_value(value: Any) -> None:
    """Checks every number and record within an attribute value or a type."""
    if isinstance(value, int) and abs(value) > LARGEST_INTEGER:
        raise TileError("an integer has more than 64 bits", "write it as a float, or use a smaller one")
    if isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            check_value(item)
    elif type(value) in RECORDS:
        check_fields(type(value), vars(value))
        if type(value) in _RULES:
            _RULES[type(value)](value)


def check_fields(record: type, given: dict[str, Any]) -> None:
    for name, annotation in field_types(record).items():
        if name in given:
            require_annotated(given[name], annotation, f"the {name} of a {RECORDS[record].name}")
            check_value(given[name])


def _require(holds: bool, record: object, fault: str, fix: str) -> None:
    if not holds:
        raise TileError(f"{shorten(spell(record))} {fault}", fix)


def _check_names(record: object, names: Iterable[str]) -> None:
    seen: set[str] = set()
    for name in names:
        _require(name not in seen, record, f"names {spell_name(name)} twice", "name each axis once")
        seen.add(name)
    _require(len(seen) <= MOST_AXES, record, f"has {len(seen)} axes", f"use at most {MOST_AXES}")


def _check_sizes(record: object, shape: Shape) -> None:
    _check_names(record, (axis for axis, _ in shape))
    for _, size in shape:
        _require(1 <= size <= LARGEST_TILE, record, f"has a size of {size}", f"use sizes from 1 to {LARGEST_TILE}")


def _check_shape(record: object, shape: Shape) -> None:
    _check_sizes(record, shape)
    count = math.prod(size for _, size in shape)
    _require(count <= MOST_ELEMENTS, record, f"has {count} elements", f"use tiles of at most {MOST_ELEMENTS}")


def _check_axis(axis: Axis) -> None:
    most = SIZE_CLASSES[axis.size]
    _require(1 <= axis.multiple <= most, axis, "has an impossible multiple", f"give one from 1 to {most}")
    if axis.most is not None:
        _require(axis.multiple <= axis.most <= most, axis, "has an impossible bound", f"give {axis.multiple} to {most}")
    if axis.extent is not None:
        _require(0 <= axis.extent <= most, axis, "has an extent outside its size class", f"give one from 0 to {most}")
        _require(axis.extent % axis.multiple == 0, axis, "has an extent that is no such multiple", "drop the multiple")
    _check_names(axis, axis.fuses)


def _check_projection(projection: Projection) -> None:
    _check_names(projection, (axis for axis, _ in projection.terms))
    coefficients = [coefficient for _, coefficient in projection.terms]
    _require(all(coefficients), projection, "has a coefficient of 0", "leave that axis out")
    _require(projection.divisor >= 1, projection, "has a divisor below 1", "give a positive one")
    largest = max(map(abs, [*coefficients, projection.offset, projection.divisor]))
    _require(largest <= LARGEST_COEFFICIENT, projection, "has a number beyond 32 bits", "use a smaller one")


def _check_tensor(tensor: TensorType) -> None:
    rank = len(tensor.dims)
    _require(rank <= MOST_AXES, tensor, f"has {rank} dimensions", f"use at most {MOST_AXES}")
    _check_names(tensor, (dim for dim in tensor.dims if isinstance(dim, str)))
    _check_names(tensor, tensor.axes)
    has_unit = tensor.unit is None or 0 <= tensor.unit < rank
    _require(has_unit, tensor, f"has no dimension {tensor.unit} to be its unit", "count from 0, or give none")
    combines = tensor.access == "accumulate" or tensor.op == "add"
    _require(combines, tensor, "has an op, and is not accumulated into", "give it access: accumulate")
    _require(tensor.align in (1, 2, 4, 8, 16), tensor, "has an impossible alignment", "give 1, 2, 4, 8 or 16")


def _check_tile(tile: ValueType) -> None:
    _check_shape(tile, tile.shape)
    if tile.layout is not None and tile.layout.shape != tile.sizes:
        raise TileError(
            f"a tile {tile} has the layout of a tile {ValueType.of(tile.dtype, tile.layout.shape)}",
            "make each axis's digits multiply to its size",
        )


def _check_region(region: RegionType) -> None:
    _check_sizes(region, region.cuts)
    _check_names(region, (axis for axis, _ in (*region.cuts, *region.routes)))
    for _, shape in region.routes:
        _check_shape(region, shape)


def _check_buffer(buffer: BufferType) -> None:
    _check_shape(buffer, buffer.shape)
    _require(buffer.swizzle in (0, 16, 32, 64, 128), buffer, "has an impossible swizzle", "give 16, 32, 64 or 128")
    row = buffer.shape[-1][1] if buffer.shape else 1
    _require(row % buffer.panel == 0, buffer, "has rows that are not whole panels", "use a narrower swizzle")


def _check_layout(layout: Layout) -> None:
    reached: dict[str, int] = {}
    for size, axis, stride in sorted(layout.threads + layout.registers, key=lambda digit: digit.stride):
        _require(1 <= size <= LARGEST_TILE, layout, f"has a digit of size {size}", f"use 1 to {LARGEST_TILE}")
        if axis is None:
            _require(stride == 0, layout, "has a stride along no axis", "write a replicating digit as [size]")
            continue
        _require(
            stride == reached.get(axis, 1),
            layout,
            f"skips or repeats places along {spell_name(axis)}",
            "make each digit's stride the product of the sizes of that axis's finer digits",
        )
        reached[axis] = stride * size
    _check_shape(layout, tuple(reached.items()))
    _require(layout.thread_count <= MOST_THREADS, layout, "has too many threads", f"use at most {MOST_THREADS}")
    _require(layout.register_count <= MOST_ELEMENTS, layout, "has too many registers", "use a smaller tile")


_RULES: dict[type, Callable[[Any], None]] = {
    Axis: _check_axis,
    Projection: _check_projection,
    TensorType: _check_tensor,
    ValueType: _check_tile,
    RegionType: _check_region,
    BufferType: _check_buffer,
    Layout: _check_layout,
}
