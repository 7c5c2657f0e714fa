"""The IR's types, and the facts about axes that are part of a kernel's compile key."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from cutile.grammar.dtypes import I32, I64, DType
from cutile.grammar.layout import Layout

Shape = tuple[tuple[str, int], ...]
Access = Literal["read", "write", "update", "accumulate"]
Accumulation = Literal["add", "max", "min", "and", "or", "xor"]
Delivery = Literal["tma", "bulk", "async", "sync"]
Staging = Literal["swizzled", "row_major", "padded", "lanes"]
SizeClass = Literal["small", "medium", "large", "huge"]

# The greatest extent of each class. Below "huge", an index plus any tile size fits 32 bits.
SIZE_CLASSES: dict[SizeClass, int] = {"small": 256, "medium": 1024, "large": 2**31 - 2**24, "huge": 2**62}


@dataclass(frozen=True)
class Axis:
    """`tile.axis<multiple: 8, size: large>`: what is known of an extent at compile time.

    `extent` is set for an axis that a tile takes whole, and for an empty one. Any other extent is at least 1.
    A fused axis runs over the axes that it `fuses`, last fastest, so its extent is their product. `most` is a tighter
    bound than that of its size class, for an axis whose indices are multiplied.
    """

    extent: int | None = None
    multiple: int = 1
    size: SizeClass = "large"
    fuses: tuple[str, ...] = ()
    most: int | None = None

    @property
    def greatest(self) -> int:
        """The greatest extent that it can have."""
        return (self.most or SIZE_CLASSES[self.size]) if self.extent is None else self.extent

    @property
    def index_dtype(self) -> DType:
        return I64 if self.size == "huge" else I32


@dataclass(frozen=True)
class Projection:
    """`tile.map<{H: 1}, divisor: 4>`: a dimension indexed by floor((Σ coefficient·axis + offset) / divisor).

    A dimension that is longer than a `large` axis has a `huge` axis of its own, which `length` names.
    """

    terms: tuple[tuple[str, int], ...]
    offset: int = 0
    divisor: int = 1
    length: str | None = None

    @property
    def is_quotient(self) -> bool:
        """Whether it only divides one axis, so that it gives no greater index than it is given."""
        return len(self.terms) == 1 and self.terms[0][1] == 1 and not self.offset

    @property
    def common_factor(self) -> int:
        """What can be cancelled from the coefficients and the divisor, and rounding down from the offset."""
        return math.gcd(self.divisor, *(coefficient for _, coefficient in self.terms))

    def limit(self, coefficient: int) -> int:
        """The greatest index that a term takes in 64 bits. One beyond that counts as it, and so cannot wrap round."""
        return SIZE_CLASSES["huge"] // len(self.terms) // abs(coefficient)


def binds(dim: str | Projection) -> str | None:
    """The axis whose extent is a dimension's length, if there is one."""
    return dim if isinstance(dim, str) else dim.length


@dataclass(frozen=True)
class TensorType:
    """`tile.tensor<bf16, [M, K], access: write, unit: 0, align: 2>`: an array in global memory.

    `unit` is the dimension whose stride is one element; in text it defaults to the last. `align` is the power of two,
    at most 16, that divides the address and every other stride in bytes. `forward` is false if some stride is zero or
    negative. The strides of dimensions of extent 1 count for none of these.

    `delivery` and `staging` say how its tiles reach shared memory and how they lie there; "lanes" keeps them in
    registers. A tensor that is not `checked` comes with the promise that no tile of it reaches outside the array.
    `op` is how a store combines with what an `accumulate` tensor holds.
    """

    dtype: DType
    dims: tuple[str | Projection, ...]
    access: Access = "read"
    unit: int | None = None
    align: int = 16
    forward: bool = True
    delivery: Delivery | None = None
    staging: Staging | None = None
    checked: bool = True
    op: Accumulation = "add"

    @property
    def projections(self) -> tuple[Projection, ...]:
        return tuple(Projection(((dim, 1),)) if isinstance(dim, str) else dim for dim in self.dims)

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(axis for dim in self.projections for axis, _ in dim.terms))


class _Shaped:
    shape: Shape

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.shape)

    @property
    def dimensions(self) -> tuple[int, ...]:
        """The shape of the NumPy array that stands for it."""
        return tuple(size for _, size in self.shape)


@dataclass(frozen=True)
class ValueType(_Shaped):
    """`tile.value<f32, [M: 128, N: 256]>`, or plain `f32` for a scalar.

    Axes have no order, so they are kept sorted by name, and an axis of size 1 drops out. The NumPy array for a value
    has its dimensions in that order. Tiles gain a `layout` at the `hopper` level.
    """

    dtype: DType
    shape: Shape = ()
    layout: Layout | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(sorted(pair for pair in self.shape if pair[1] != 1)))

    @staticmethod
    def of(dtype: DType, sizes: Mapping[str, int]) -> ValueType:
        return ValueType(dtype, tuple(sizes.items()))

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis for axis, _ in self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.dimensions)

    def with_dtype(self, dtype: DType) -> ValueType:
        return replace(self, dtype=dtype)

    def __str__(self) -> str:
        sizes = ", ".join(f"{axis}: {size}" for axis, size in self.shape)
        return f"{self.dtype.name}[{sizes}]" if sizes else self.dtype.name


@dataclass(frozen=True)
class RegionType:
    """`tile.region<[M: 128, K: 64], routes: {V: [M: 128]}>`: the tile size of each axis that is cut.

    A routed axis takes its indices from an integer value of the given shape. In text, a bare `tile.region` stands for
    whichever region type its place implies.
    """

    cuts: Shape = ()
    routes: tuple[tuple[str, Shape], ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "cuts", tuple(sorted(self.cuts)))
        object.__setattr__(self, "routes", tuple(sorted(self.routes)))


@dataclass(frozen=True)
class BufferType(_Shaped):
    """`stage.buffer<bf16, [M: 128, K: 64], swizzle: 128>`: a tile in shared memory, last axis contiguous.

    Under a swizzle of 16, 32, 64 or 128 bytes, rows are cut into panels that wide, stored one after another, and the
    16-byte pieces of a panel's rows are permuted as TMA and wgmma do it. Without one the tile is row-major,
    with 16 spare bytes after each row if it is `padded`.
    """

    dtype: DType
    shape: Shape
    swizzle: int = 0
    padded: bool = False

    @property
    def bytes(self) -> int:
        rows = math.prod(self.dimensions[:-1])
        return rows * ((self.shape[-1][1] if self.shape else 1) * self.dtype.size + 16 * self.padded)

    @property
    def panel(self) -> int:
        """The elements in a row of one panel."""
        return self.swizzle // self.dtype.size if self.swizzle else self.shape[-1][1] if self.shape else 1


@dataclass(frozen=True)
class HandleType:
    """`stage.handle<ring>`: a ring, a cursor, an array of mbarriers or a tensor map. Its op holds the details."""

    kind: str


Type = TensorType | ValueType | RegionType | BufferType | HandleType
