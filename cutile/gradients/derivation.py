"""From a kernel to the kernels of its backward pass, and the arrays that they need."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cutile.gradients import ordering
from cutile.gradients.fitting import fits
from cutile.gradients.flow import Stores, active_in, axis_of, is_float, is_scatter
from cutile.gradients.preparing import prepared
from cutile.gradients.reblocking import Sum, nests_of, without_sums
from cutile.gradients.reverse import reverse
from cutile.gradients.rules import refusal
from cutile.gradients.running_maxima import freeze_maxima
from cutile.gradients.singularities import singularities
from cutile.gradients.space import Space
from cutile.gradients.tapes import replay, saving_forward, taped, with_saves
from cutile.gradients.thinning import halved, thinned
from cutile.grammar.dtypes import DType
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, Value
from cutile.grammar.phases import is_lowered
from cutile.lowering.analysis.ir import find, made_by, together
from cutile.lowering.analysis.uses import inputs
from cutile.lowering.transforms.dce import dce

_MOST_HALVINGS = 4


class Like(NamedTuple):
    """An array with an `operand`'s shape and order in memory, after an axis of `parts` if there is one.

    It starts as a copy of `source` if that is given, or else as zeros, unless it is `covered`: every index along
    those axes is written.
    """

    operand: str
    dtype: DType
    source: str | None = None
    covered: tuple[str, ...] | None = None
    parts: str | None = None


@dataclass
class Backward:
    """`kernels` run in order, and take arrays by name: the forward pass's, its outputs' gradients, and those here.

    Those that are `flat` take them as vectors, and those that are `reblocked` may have other tile sizes.
    `results` has the array that ends up with each operand's gradient.
    """

    space: Space
    kernels: list[Op] = field(default_factory=list)
    flat: set[str] = field(default_factory=set)
    reblocked: set[str] = field(default_factory=set)
    arrays: dict[str, Like] = field(default_factory=dict)
    results: dict[str, str] = field(default_factory=dict)

    def suits(self, extents: Mapping[str, int]) -> bool:
        forms = self.space.assumed or ()
        return all(x.constant + sum(n * extents[str(axis)] for axis, n in x.terms.items()) >= 0 for x in forms)

    @property
    def reads(self) -> set[str]:
        return {x.name for kernel in self.kernels for x in kernel.body.arguments}


class Derivation:
    """The gradient of a first-level kernel, for the operands in `wrt`. That of an output is of what it held before."""

    def __init__(self, kernel: Op, wrt: Collection[str]) -> None:
        if is_lowered(kernel):
            raise TileError(
                f"{kernel.symbol} is lowered, so has no gradient", "call its first-level module", kernel.location
            )
        self.space = space = Space(kernel)
        self.sources = [x for x in space.access if x.name in wrt]
        self.refusals = {  # for the outputs that take no gradient
            tensor.name: refusal(op, f"an atomic {tensor.tensor.op}imum has no derivative")
            for op in find(kernel, "tile.store", "tile.atomic")
            if (tensor := op.operands[0]).tensor.op in ("max", "min")
        }
        written = [x for x, access in space.access.items() if access != "read" and is_float(x)]
        self.outputs = [x for x in written if x.name not in self.refusals]
        self.names = {x.name: space.name(f"d_{x.name}") for x in space.access}
        nest = freeze_maxima(space, prepared(space), self.sources, self.outputs)
        self.nest, self.tapes = with_saves(space, nest)

    def forward(self, saved: Collection[str]) -> Op:
        return saving_forward(self.space, {x: tape for x, tape in self.tapes.items() if tape.tensor.name in saved})

    def backward(self, of: Collection[str], deterministic: bool, assuming: bool) -> Backward:
        """Given the gradients of the outputs in `of`. If it is `assuming`, it may be only for some extents."""
        outputs = [x for x in self.outputs if x.name in of]
        return _fitting(lambda halvings: _Deriver(self, outputs, deterministic, assuming).derive(halvings))


def _fitting(derive: Callable[[int], Backward]) -> Backward:
    """The pass with the largest tiles that fit shared memory. If none do, the kernels that are too large lose speed."""
    made = derive(0)
    for halvings in itertools.count(1):
        large = [kernel for kernel in made.kernels if not fits(kernel)]
        if not large or halvings > _MOST_HALVINGS or _tiles(smaller := derive(halvings)) == _tiles(made):
            break
        made = smaller
    for kernel in large:
        kernel.attributes["rings"] = False
        if not fits(kernel):  # as products that overlap hold their operands together
            kernel.attributes["overlap"] = False
    return made


def _tiles(backward: Backward) -> list[dict[str, int]]:
    return [op["tiles"] for kernel in backward.kernels for op in find(kernel, "tile.level", "tile.walk")]


class _Deriver:
    def __init__(self, derivation: Derivation, outputs: list[Value], deterministic: bool, assuming: bool) -> None:
        self.nest, self.sources, self.names = derivation.nest, derivation.sources, derivation.names
        self.outputs, self.deterministic = outputs, deterministic
        self.space = derivation.space.fork()
        self.space.assumed = [] if assuming else None
        self.made = Backward(self.space)
        self.nests: dict[str, Op] = {}  # by the end of the kernel's name
        self.targets: dict[Value, Value] = {}  # the tensor that each input's gradient is added to
        self.steep: set[Value] = set()  # the sums whose gradients may be infinite

    def derive(self, halvings: int) -> Backward:
        space, active = self.space, active_in(self.nest, self.sources, self.outputs)
        gradients = dict(self.of_outputs(active))
        rest, sums = without_sums(space, self.nest, active)
        rest = taped(space, rest if sums else halved(space, rest, halvings))
        seeds = {x: self.seed(taken, place) for taken in sums for place, x in taken.tensors.items()}
        source = ordering.chunked(space, rest, self.sources)
        first = self.reversed(source, [*self.sources, *seeds], self.outputs, gradients | seeds)
        later = {}
        for taken in sums:
            places = [place for place, x in taken.tensors.items() if self.resolve(first, x, seeds, gradients)]
            for nest, tensors in nests_of(space, taken, places, self.deterministic, halvings) if places else ():
                name = "_".join(self.names[x.name] for x in tensors)
                later[space.name(f"{name}_sum") if name in later else name] = self.reversed(nest, tensors, seeds, seeds)
        read = {x for nest in later.values() for x in inputs(nest)}
        _remove(
            first,
            [
                op
                for op in find(first, "tile.store")
                if op.operands[0].name in space.scratch and op.operands[0] not in read
            ],
        )
        tapes = {op.operands[0] for op in find(rest, "tile.store")} & {*space.scratch.values()} - read
        tapes &= {*inputs(first)} if find(first, "tile.store") else set()
        first = thinned(space, first) if later else first
        self.nests = {"replay": replay(space, rest, tapes), "seeds" if later else "backward": first, **later}
        self.nests = {name: nest for name, nest in self.nests.items() if find(nest, "tile.store")}
        self.finish(gradients)
        self.made.reblocked = {f"{space.kernel.symbol}_{name}" for name in later}
        self.made.kernels = [space.kernel_of(x, f"{space.kernel.symbol}_{name}") for name, x in self.nests.items()]
        return self.made

    def of_outputs(self, active: set[Value]) -> Iterator[tuple[Value, Value]]:
        """An output's gradient is used up as the stores are undone, unless no element can have been stored twice."""
        space, stores = self.space, Stores(self.nest, self.space.axes)
        for x in (x for x in space.access if space.access[x] != "read" and x in active):
            own, name = stores.of[x.name], self.names[x.name]
            is_once = len(own) == 1 and (
                stores.is_once(own[0]) or (is_scatter(own[0]) and len(stores.loops(own[0])) == 1)
            )
            if space.access[x] == "accumulate" or (space.access[x] == "write" and is_once and x not in self.sources):
                yield x, Value(replace(x.tensor, access="read"), name)
            else:
                space.mutable.add(left := Value(x.type, space.name(f"{name}_left")))
                self.made.arrays[left.name] = Like(x.name, x.dtype, name if x in self.outputs else None)
                name = left.name
                yield x, left
            self.made.results[x.name] = name

    def seed(self, taken: Sum, place: int) -> Value:
        tensor = taken.tensors[place]
        return self.space.tensor(f"d_{tensor.name}", taken.gradient_dtype(place), [*map(str, tensor.tensor.dims)])

    def resolve(self, nest: Op, total: Value, seeds: dict[Value, Value], gradients: dict[Value, Value]) -> bool:
        """Whether a sum has a gradient. If that would be a copy of an output's, the output's is used."""
        for store in Stores(nest, self.space.axes).of[seeds[total].name]:
            (seed, region, value), load = store.operands, made_by(store.operands[2], "tile.load")
            del store.attributes["adds"]
            if load and load.operands[1] is region and (given := load.operands[0]) in gradients.values():
                is_alike = {*given.tensor.dims} == {*seed.tensor.dims} and value.dtype.size <= seed.dtype.size
                seeds[total] = given if is_alike and given not in self.space.mutable else seed
            return True
        return False

    def reversed(
        self, nest: Op, sources: Collection[Value], outputs: Collection[Value], known: dict[Value, Value]
    ) -> Op:
        active = active_in(nest, sources, outputs)
        gradients = known | {x: self.target(x) for x in sources if x not in known and x in active}
        singular = singularities(nest, self.steep.intersection(outputs))
        self.steep |= singular.steep.intersection(sources)
        return reverse(self.space, nest, active, gradients, singular)

    def target(self, tensor: Value) -> Value:
        """A store cannot go through a projection, so each gets an axis of its own, which is scattered along."""
        if tensor not in self.targets:
            dims = [
                dim if isinstance(dim, str) or axis_of(dim) else dim.length or self.space.axis(f"{tensor.name}_{place}")
                for place, dim in enumerate(tensor.tensor.dims)
            ]
            self.targets[tensor] = Value(replace(tensor.tensor, dims=tuple(dims)), self.names[tensor.name])
        return self.targets[tensor]

    def finish(self, gradients: dict[Value, Value]) -> None:
        """Settles how each gradient is added up."""
        ordered = {x for x in gradients.values() if x in self.space.mutable}
        totals = {}
        for x in (x for x in self.sources if x not in gradients):
            self.made.results[x.name] = name = self.names[x.name]
            self.made.arrays[name] = Like(x.name, x.dtype)
            if summed := self.add_up(x, name, ordered):
                parts = self.made.arrays[summed.name].parts
                factor = ordering.without_factor(self.space, self.nests.values(), summed.name)
                totals[f"{name}_total"] = ordering.total(self.space, summed, Value(x.type, name), parts, factor)
                self.made.arrays[name] = Like(x.name, x.dtype, covered=())
        for name, nest in self.nests.items():
            if own := {op.operands[0] for op in find(nest, "tile.store") if op.get("adds")} & ordered:
                self.nests[name] = ordering.in_order(self.space, nest, own)
        self.nests |= totals
        self.made.flat = {f"{self.space.kernel.symbol}_{name}" for name in totals}
        self.made.results = {x.name: self.made.results[x.name] for x in self.sources}

    def add_up(self, operand: Value, name: str, ordered: set[Value]) -> Value | None:
        """Gives the array in which an input's gradient is added up, if that is not the gradient itself."""
        surveys = {key: Stores(nest, self.space.axes) for key, nest in self.nests.items()}
        found = [(key, stores, op) for key, stores in surveys.items() for op in stores.of[name]]
        if not found:
            return None
        key, stores, store = found[0]
        if len(found) == 1 and stores.is_once(store):
            del store.attributes["adds"]
            axes = tuple(str(axis_of(dim)) for dim in store.operands[0].tensor.dims)
            self.made.arrays[name] = Like(operand.name, operand.dtype, covered=axes if stores.covers(store) else None)
            return None
        wide, tensors = operand.dtype.arithmetic, {op.operands[0] for _, _, op in found}
        for tensor in tensors:
            tensor.type = replace(tensor.tensor, dtype=wide)
        if self.deterministic and len(found) == 1 and len(stores.loops(store)) == 1 and not is_scatter(store):
            self.nests[key], parts = ordering.into_parts(self.space, self.nests[key], store, f"{name}_parts")
            self.made.arrays[parts.name] = Like(operand.name, wide, parts=str(parts.tensor.dims[0]))
            return parts
        ordered |= tensors if self.deterministic else set()
        if wide is operand.dtype:
            return None
        self.made.arrays[name := self.space.name(f"{name}_sum")] = Like(operand.name, wide)
        for tensor in tensors:
            tensor.name = name
        return store.operands[0]


def _remove(nest: Op, stores: Collection[Op]) -> None:
    for op in find(nest, "tile.level", "tile.walk", "tile.if"):
        for body in op.bodies:
            body.ops = [x for x in body.ops if x not in stores]
    dce(together([nest]))
