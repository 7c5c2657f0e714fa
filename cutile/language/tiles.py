"""The traced tile, and the pointwise operations behind its operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn

from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dtypes import BOOL, F32, I32, I64, U64, DType
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Value
from cutile.language.context import Scope, build, current
from cutile.language.overhang import Span, Spans, join_spans
from cutile.language.promotion import as_dtype, as_element, as_number, common_dtype, fits, own_dtype, promote
from cutile.language.specs import Axis
from cutile.language.unknown import Guiding

_LARGEST_UNROLLED_POWER = 64
_WRAPPING = ("add", "sub", "mul", "and", "or", "xor", "shl")  # whose low bits are the same, signed or not


class Size(int):
    """A tile's size along an axis. It remembers what overhangs, so that `ct.zeros` of a shape overhangs alike."""

    span: Span


def shape_of(spans: Spans) -> dict[Axis, int]:
    shape: dict[Axis, int] = {}
    for axis, span in spans.items():
        shape[Axis(axis)] = size = Size(span.size)
        size.span = span
    return shape


def _operator(name: str, swapped: bool = False) -> Callable[[Tile, TileLike], Tile]:
    def method(self: Tile, other: TileLike) -> Tile:
        operands = (other, self) if swapped else (self, other)
        return _from_numbers(_COMPOSED[name](*operands) if name in _COMPOSED else pointwise(name, *operands), operands)

    return method


def _from_numbers(result: Tile, operands: Sequence[object]) -> Tile:
    result.is_number = all(x.is_number for x in operands if isinstance(x, Tile))
    return result


class Tile(Guiding):
    """A tile or scalar whose elements exist only when the kernel runs. Operands broadcast by axis name."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to our operators
    is_number = False  # plain Python would have a number here
    began_as_number = False  # it would in a walk's first step

    # Functions of the other modules, which make themselves methods with `add_methods`.
    sum: Callable[..., Tile]
    prod: Callable[..., Tile]
    max: Callable[..., Tile]
    min: Callable[..., Tile]
    any: Callable[..., Tile]
    all: Callable[..., Tile]
    cumsum: Callable[..., Tile]
    cumprod: Callable[..., Tile]
    mean: Callable[..., Tile]
    softmax: Callable[..., Tile]
    sort: Callable[..., tuple[Tile, Tile]]
    take: Callable[..., Tile]
    flip: Callable[..., Tile]
    flatten: Callable[..., Tile]
    unflatten: Callable[..., Tile]
    argmax: Callable[..., Tile]
    argmin: Callable[..., Tile]
    topk: Callable[..., tuple[Tile, Tile]]
    rename: Callable[..., Tile]
    slice: Callable[..., Tile]
    pad: Callable[..., Tile]

    def __init__(self, value: Value, spans: Spans) -> None:
        self.raw, self.spans, self.scope = value, spans, current().scope

    @property
    def value(self) -> Value:
        """The IR value, for use as an operand."""
        if not self.scope.open:
            self.scope.require_open(self.raw.name or "this tile")
        scope: Scope | None = current().scope
        while scope and scope is not self.scope:
            scope.doubtful, scope = True, scope.parent  # a loop gives a placeholder to every place that it can see
        return self.raw

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> dict[Axis, int]:
        """The size along each axis."""
        self.scope.require_open(self.raw.name or "this tile")
        return shape_of(self.spans)

    def __repr__(self) -> str:
        return f"<tile {self.raw.type}>"

    def astype(self, dtype: DType) -> Tile:
        """Converts each element. Floats round to nearest, and saturate as fp8 or integers. Integers wrap."""
        tile = as_tile(self, as_dtype(dtype))
        value = build().value("math.cast", tile.value, type=tile.raw.type) if dtype is F32 else tile.value  # not weak
        return Tile(value, self.spans)

    def bitcast(self, dtype: DType) -> Tile:
        """Reads each element's bits as another type of the same size."""
        type = self.value.tile.with_dtype(as_dtype(dtype))
        return self if dtype is self.dtype else Tile(build().value("math.bitcast", self.value, type=type), self.spans)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __divmod__(self, other: TileLike) -> tuple[Tile, Tile]:
        return self // other, self % other

    def __neg__(self) -> Tile:
        return _from_numbers(pointwise("neg", self), [self])

    def __pos__(self) -> Tile:
        return Tile(self.value, self.spans)

    def __abs__(self) -> Tile:
        return _from_numbers(pointwise("abs", self), [self])

    def __invert__(self) -> Tile:
        return pointwise("not", self)

    def __bool__(self) -> NoReturn:
        raise TileError(
            f"Python needs the truth of {self.value.type}, which is known only when the kernel runs",
            "use ct.where or a function under @ct.when(condition); for and, or, not, min and max, use &, |, ~, "
            "ct.minimum and ct.maximum",
        )

    def __index__(self) -> NoReturn:
        raise TileError(
            f"Python needs the number in {self.value.type}, which is known only when the kernel runs",
            "use ct.exp, astype and the like on tiles, walk a region to loop, or pass a keyword-only constant",
        )

    def __hash__(self) -> NoReturn:
        raise TileError(
            f"Python needs {self.value.type} as a key, but it is known only when the kernel runs",
            "choose by it with ct.where, or make the table an operand and gather from it with region.at",
        )

    def __getitem__(self, key: object, value: object = None) -> NoReturn:
        raise TileError(
            f"the tile {self.value.type} cannot be indexed or iterated, as its axes have no order",
            "use x.slice(axis, start, stop), x.take(axis, indices) or ct.where; tiles broadcast by axis name",
        )

    __setitem__ = __getitem__

    def __matmul__(self, other: object) -> NoReturn:
        raise TileError(f"@ does not say which axis of {self.value.type} to contract", "use ct.dot(a, b, over=K)")


TileLike = Tile | bool | int | float


def add_methods(*functions: Callable[..., object]) -> None:
    """Makes functions whose first parameter is a tile its methods too."""
    for function in functions:
        setattr(Tile, function.__name__, function)


class Unusable(Tile):
    """Stands where no right value can be given, and says why at any use."""

    def __init__(self, message: str, fix: str) -> None:
        self.reason = message, fix

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise TileError(*self.reason)

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TileError(*self.reason)

    __len__ = __str__ = __hash__ = __call__

    def __repr__(self) -> str:
        return f"<unusable: {self.reason[0]}>"


def operand(x: object) -> TileLike:
    """`x` as a tile or a plain Python number."""
    found = x if isinstance(x, Tile) else as_number(x)
    if isinstance(x, tuple):
        message = "a tile or a number is needed here, not tuple"
        raise TileError(message, "unpack it, as in values, indices = x.sort(N)")
    if found is None:
        raise TileError(
            f"a tile or a number is needed here, not {type(x).__name__}",
            "index an operand by a region to load a tile, as in a[block]; region.index(M) counts along an axis",
        )
    return found


def as_tile(x: object, dtype: DType | None = None) -> Tile:
    """`x` as a tile, in `dtype` if that is given."""
    x = operand(x)
    if isinstance(x, Tile):
        return x if dtype in (None, x.dtype) else Tile(build().cast(x.value, dtype or x.dtype), x.spans)
    dtype = dtype or own_dtype(x)
    return Tile(build().constant(as_element(x, dtype), dtype), {})


def dtype_for(operands: Sequence[object]) -> DType:
    return common_dtype(x.dtype if isinstance(x, Tile) else x for x in map(operand, operands))


def as_index(x: object) -> Tile:
    """An integer in the narrower signed index type that holds it. A uint64 beyond int64 stays out of any range."""
    tile = as_tile(x)
    if tile.dtype is U64:
        return as_tile(pointwise("min", tile, I64.limits[1]), I64)
    return as_tile(tile, promote(tile.dtype, I32)) if not tile.dtype.is_float else tile


def apply(name: str, *operands: Tile) -> Tile:
    """The result of a `math` op on tiles whose types already agree."""
    return Tile(build().value(name, *(x.value for x in operands)), join_spans(x.spans for x in operands))


def pointwise(name: str, *operands: object) -> Tile:
    """An op of the pointwise table, on operands promoted to one type that it takes."""
    row, dtype = POINTWISE[name], dtype_for(operands)
    if dtype.kind not in row.kinds and not dtype.is_float:
        dtype = I32 if "int" in row.kinds else F32
    if row.tests:
        for number in map(as_number, operands):
            dtype = dtype if number is None or fits(number, dtype) else promote(dtype, own_dtype(number))
    signs = operands[:1] if name == "shr" else () if name in _WRAPPING else operands
    if dtype is U64 and any(isinstance(x, Tile) and x.dtype.kind == "int" for x in signs):
        raise TileError(
            f"{name} is given a uint64 and a signed integer, and no integer type holds both",
            "cast one of them, with astype(ct.int64) or astype(ct.uint64)",
        )
    return apply(f"math.{name}", *(as_tile(x, dtype) for x in operands))


def where(condition: TileLike, x: TileLike, y: TileLike) -> Tile:
    """`x` where the condition holds, else `y`."""
    dtype = dtype_for([x, y])
    return apply("math.where", as_tile(condition), as_tile(x, dtype), as_tile(y, dtype))


def _float_divmod(x: TileLike, y: TileLike) -> tuple[Tile, Tile]:
    """Both follow from the exact remainder, which leaves a division whose true result is a whole number."""
    wide = dtype_for([x, y]).arithmetic
    x, y = as_tile(x, wide), as_tile(y, wide)
    rest = pointwise("fmod", x, y)
    quotient = where(y == 0, x / y, pointwise("round", (x - rest) / y))
    under = where(y > 0, rest < 0, rest > 0)
    return where(under, quotient - 1, quotient), where(under, rest + y, rest)


def _floor_divide(x: TileLike, y: TileLike) -> Tile:
    dtype = dtype_for([x, y])
    return as_tile(_float_divmod(x, y)[0], dtype) if dtype.is_float else pointwise("floordiv", x, y)


def _modulo(x: TileLike, y: TileLike) -> Tile:
    dtype = dtype_for([x, y])
    return as_tile(_float_divmod(x, y)[1], dtype) if dtype.is_float else pointwise("mod", x, y)


def _power(x: TileLike, y: TileLike) -> Tile:
    dtype, exponent = dtype_for([x, y]), as_number(y)
    if exponent not in range(_LARGEST_UNROLLED_POWER + 1):
        if not dtype.is_float:
            raise TileError(
                f"a power of integers needs a constant exponent from 0 to {_LARGEST_UNROLLED_POWER}",
                "use 1 << n for powers of two, or cast to a float type",
            )
        return pointwise("pow", x, y)
    dtype = I32 if dtype is BOOL else dtype
    result = base = as_tile(x, dtype.arithmetic)
    if not exponent:
        return Tile(build().constant(as_element(1, dtype), base.value.tile.with_dtype(dtype)), base.spans)
    for bit in f"{int(exponent):b}"[1:]:
        result = result * result * base if bit == "1" else result * result
    return as_tile(result, dtype)


_COMPOSED = {"floordiv": _floor_divide, "mod": _modulo, "pow": _power}
