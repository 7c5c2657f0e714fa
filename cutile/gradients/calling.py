"""A kernel's gradient as users hold it: derived kernels, and the calls of them that make a backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from cutile.common.tracebacks import user_facing
from cutile.gradients.derivation import Backward, Derivation, Like
from cutile.gradients.space import Space
from cutile.gradients.tiling import Fitted
from cutile.grammar.dtypes import DType
from cutile.grammar.errors import TileError, counted
from cutile.grammar.nodes import Op, free_axes
from cutile.grammar.types import TensorType
from cutile.runtime.arrays import describe, empty_like, filled, restride
from cutile.runtime.arrays.memory import ArrayInfo, compact_strides
from cutile.runtime.binding import assumptions
from cutile.runtime.binding.specialization import all_extents

Launcher = Callable[..., None]
Extents = Mapping[str, Any]


class Gradient:
    """The backward pass of a kernel, from the gradients of the outputs in `of` to those of the operands in `wrt`.

    `kernels` has its modules by name, in the order in which they run. Any may be replaced by a module or a tuned kernel
    with the same parameters. `forward` is the kernel itself, with one more operand for each array that it has `saved`.
    `str` gives the text of them all.
    """

    def __init__(
        self,
        ir: Op,
        module: Callable[[Op], Launcher],
        wrt: Collection[str],
        of: Collection[str] | None = None,
        deterministic: bool = False,
    ) -> None:
        self.ir, self._module, self._derivation = ir, module, Derivation(ir, wrt)
        self.wrt, self.deterministic = tuple(x.name for x in self._derivation.sources), deterministic
        for name in (name for name in of or () if name in self._derivation.refusals):
            raise self._derivation.refusals[name]
        self.of = tuple(x.name for x in self._derivation.outputs if of is None or x.name in of)
        self._passes: dict[tuple[tuple[str, ...], bool, bool], tuple[Backward, dict[str, Launcher]]] = {}
        self._fitted: dict[Launcher, Launcher] = {}
        backward, self._derived = self._pass(self.of, deterministic)
        self.kernels, self.reads = dict(self._derived), backward.reads
        self.saved = tuple(name for name in self._derivation.space.scratch if name in self.reads)
        self._forward = self._derivation.forward(self.saved) if self.saved else ir
        self.forward = module(self._forward)
        self.updated = [x.name for x in self._derivation.space.mutable]

    def _pass(
        self, of: tuple[str, ...], deterministic: bool, assuming: bool = True
    ) -> tuple[Backward, dict[str, Launcher]]:
        if (key := (of, deterministic, assuming)) not in self._passes:
            backward = self._derivation.backward(*key)
            modules = {str(x.symbol): self._module(x) for x in backward.kernels}
            products = [x for x in backward.kernels if x.symbol in backward.reblocked and Fitted.suits(x)]
            self._fitted |= {modules[str(x.symbol)]: Fitted(modules[str(x.symbol)], self._module) for x in products}
            self._passes[key] = backward, modules
        return self._passes[key]

    def serving(self, ir: Op, wrt: Collection[str]) -> Gradient:
        """Itself, if it is the gradient that a call needs."""
        ours, theirs = _structure(self.ir), _structure(ir)
        if ours != theirs or not {*wrt} <= {*self.wrt}:
            problem = "other constants, types or fixed extents" if ours != theirs else f"only {', '.join(self.wrt)}"
            raise TileError(
                f"{ir.symbol} was given a gradient that was derived for {problem}", "derive one for this call"
            )
        return self

    def __repr__(self) -> str:
        return f"<gradient of {self.ir.symbol} for {', '.join(self.wrt)}: {', '.join(self.kernels)}>"

    def __iter__(self) -> Iterator[Launcher]:
        return iter(self.kernels.values())

    def __str__(self) -> str:
        return "\n".join(str(getattr(x, "kernel", x)) for x in (*[self.forward] * bool(self.saved), *self))

    @user_facing
    def __call__(self, /, *args: Any, **extents: int) -> dict[str, Any]:
        """Takes the kernel's arguments, and then each output's gradient. Runs both passes, and gives the gradients."""
        names = [x.name for x in self.ir.body.arguments]
        if len(args) != len(names) + len(self.of):
            fix = f"pass {', '.join([*names, *(f'd_{name}' for name in self.of)])}"
            raise TileError(f"this call of the gradient of {self.ir.symbol} has {counted(len(args), 'argument')}", fix)
        args, given = args[: len(names)], dict(zip(self.of, args[len(names) :], strict=True))
        call = assumptions.bind(self.ir, args, extents)
        infos, sizes = {names[place]: info for place, info in call.arrays.items()}, all_extents(self.ir, call.extents)
        for name, array in given.items():
            if (found := describe(array))[:2] != infos[name][:2]:
                raise TileError(
                    f"d_{name} is {found.dtype} of shape {found.shape}, and {name} is not",
                    "give each output's gradient its shape and type",
                )
        sample = args[next(iter(call.arrays))]
        saved = {name: empty_like(sample, *form) for name, form in self.saved_forms(sizes).items()}
        values = dict(zip(names, args, strict=True)) | saved
        values |= {x: filled(empty_like(values[x]), values[x]) for x in self._overwritten(infos, values)}
        self.run_forward(args, saved, sizes)
        return self.run_backward(values, infos, given, sizes, self.deterministic)

    def _overwritten(self, infos: Mapping[str, ArrayInfo], values: Mapping[str, Any]) -> list[str]:
        """The inputs that a call replaces in place, and that the backward pass reads."""
        access = {x.name: access for x, access in self._derivation.space.access.items()}
        written = {info.address for name, info in infos.items() if access[name] != "read" and not info.is_empty}
        return [x for x, info in infos.items() if access[x] == "read" and x in self.reads and info.address in written]

    def saved_forms(self, extents: Extents) -> dict[str, tuple[tuple[int, ...], DType]]:
        """The shape and the type of each array that the forward pass saves."""
        return {name: _form(self._derivation.space, name, extents) for name in self.saved}

    def run_forward(self, args: Sequence[Any], saved: Mapping[str, Any], extents: Extents) -> None:
        self.forward(*args, *saved.values(), **{axis: extents[axis] for axis in free_axes(self._forward)})

    def run_backward(
        self,
        values: Mapping[str, Any],
        infos: Mapping[str, ArrayInfo],
        given: Mapping[str, Any],
        extents: Extents,
        deterministic: bool,
    ) -> dict[str, Any]:
        """`values` has what the forward pass took and saved, `infos` its operands, and `given` outputs' gradients."""
        sample, given = next(iter(given.values())), dict(given)
        if extra := given.keys() - {*self.of}:
            raise self._derivation.refusals.get(min(extra)) or TileError(
                f"this gradient of {self.ir.symbol} takes none for {min(extra)}", "derive it with that in of="
            )
        if self.kernels != self._derived:
            backward, kernels = self._pass(self.of, self.deterministic)[0], self.kernels
            given |= {
                x: filled(empty_like(sample, infos[x].shape, infos[x].dtype), 0) for x in self.of if x not in given
            }
        else:
            backward, kernels = self._pass(of := tuple(x for x in self.of if x in given), deterministic)
            if not backward.suits(extents):
                backward, kernels = self._pass(of, deterministic, assuming=False)
        space, names = backward.space, self._derivation.names
        arrays = {**values, **{names[name]: array for name, array in given.items()}}
        sizes: dict[Any, Any] = {**extents, **{("scalar", name): x for name, x in values.items() if name not in infos}}
        for axis, extent in space.extents.items():
            sizes[axis] = extent(sizes)

        def array(name: str) -> Any:
            if name in backward.arrays and name not in arrays:
                arrays[name] = _new(sample, backward.arrays[name], infos[backward.arrays[name].operand], arrays, sizes)
            elif name not in arrays:
                arrays[name] = empty_like(sample, *_form(space, name, sizes))
            return arrays[name]

        for ir in backward.kernels:
            args = [array(x.name) for x in ir.body.arguments]
            if ir.symbol in backward.flat:
                args = [_flat(x, own.type) for x, own in zip(args, ir.body.arguments, strict=True)]
            kernel = kernels[str(ir.symbol)]
            self._fitted.get(kernel, kernel)(*args, **{axis: sizes[axis] for axis in free_axes(ir)})
        return {operand: array(name) for operand, name in backward.results.items()}


def gradient_of(
    ir: Op,
    module: Callable[[Op], Launcher],
    wrt: Collection[str] | None,
    of: Collection[str] | None,
    deterministic: bool,
) -> Gradient:
    """Checks the names that a user gives."""
    floats = {x.name: x.type.access for x in ir.body.arguments if isinstance(x.type, TensorType) and x.dtype.is_float}
    outputs = [name for name, access in floats.items() if access != "read"]
    for keyword, names, known, what in (("wrt", wrt, floats, "operand"), ("of", of, outputs, "output")):
        if names is not None and (isinstance(names, str) or not names or not {*names} <= {*known}):
            fix = f"give a list of some of {', '.join(known)}"
            raise TileError(f"{keyword} is {names!r}, and each must be an {what} of {ir.symbol} that holds floats", fix)
    if not outputs:
        raise TileError(f"{ir.symbol} has no output of floats, so has no gradient", "", ir.location)
    loaded = [name for name, access in floats.items() if access in ("read", "update")]
    return Gradient(ir, module, loaded if wrt is None else wrt, of, deterministic)


def _structure(kernel: Op) -> list[Any]:
    """What a kernel computes, without the facts of its arguments."""
    ops = list(kernel.body.walk())
    made = [x for op in (kernel, *ops) for x in (*op.results, *(y for body in op.bodies for y in body.arguments))]
    places = {x: place for place, x in enumerate(made)}
    dims = [x.type.dims for x in kernel.body.arguments if isinstance(x.type, TensorType)]
    steps = [
        (op.name, repr(op.attributes), [*map(places.get, op.operands)], [x.type for x in op.results]) for op in ops
    ]
    return [dims, *steps]


def _form(space: Space, name: str, extents: Extents) -> tuple[tuple[int, ...], DType]:
    type = space.scratch[name].tensor
    return tuple(space.extents[x](extents) if x in space.extents else extents[x] for x in type.axes), type.dtype


def _new(sample: Any, like: Like, operand: ArrayInfo, arrays: Mapping[str, Any], extents: Extents) -> Any:
    shape, strides = operand.shape, compact_strides(operand.shape, operand.strides)
    if like.parts:
        shape, strides = (extents[like.parts], *shape), (max(math.prod(shape), 1), *strides)
    array = empty_like(sample, (math.prod(shape),), like.dtype)
    is_covered = like.covered is not None and all(extents[x] >= n for x, n in zip(like.covered, shape, strict=False))
    array = restride(array if is_covered or like.source else filled(array, 0), shape, strides)
    return filled(array, arrays[like.source]) if like.source else array


def _flat(array: Any, type: Any) -> Any:
    """A dense array as a vector, or as a vector for each index along its first dimension."""
    if not isinstance(type, TensorType):
        return array
    size = math.prod(array.shape[(rank := len(type.dims)) - 1 :])
    return restride(array, (*array.shape[: rank - 1], size), (max(size, 1), 1)[2 - rank :])
