"""Checks a kernel's lowered pipeline on the CPU, and its results against those of the first level."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from cutile.common.signature import outputs_of
from cutile.common.tracebacks import user_facing
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.dtypes import Array
from cutile.grammar.errors import TileError, counted
from cutile.grammar.nodes import Op, Value, axes_of
from cutile.grammar.phases import blaming_edits, is_lowered, phase_of
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.ir import enclosing, find
from cutile.lowering.analysis.uses import reachable
from cutile.simulator.faults import Fault
from cutile.simulator.interpreter import Machine
from cutile.simulator.races import check_races
from cutile.simulator.running import simulate

Bound = tuple[Op, list[Any], dict[str, int]]  # the IR that a call would run, its arguments, and every extent

_LEAST_TOLERANCE = 2.0**-12  # sums of float32 in another order
_ROUNDINGS = 2  # how many units in the last place two right results may differ by
_PRODUCTS_OF_INVERSE = 4  # which round their operands, where the first level substitutes in full precision


@runtime_checkable
class Checkable(Protocol):
    """A `ct.Kernel` or a `ct.Module`."""

    def bind(self, /, *args: Any, **keywords: Any) -> Bound: ...


@runtime_checkable
class CheckableModule(Checkable, Protocol):
    ir: Op


@dataclass(frozen=True)
class Report:
    """A check that found no fault. `errors` has each output's greatest relative difference from the `reference`.

    The check says nothing of the `unreached` ops: those with effects that no warp ran, given these arguments. The
    `unordered` outputs are not compared, as they depend on the order in which atomics take effect.
    """

    lowered: Op
    outputs: dict[str, Array]
    errors: dict[str, float]
    unreached: tuple[Op, ...]
    reference: str
    unordered: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = [f"{name} matches {self.reference} (greatest error {error:.1e})" for name, error in self.errors.items()]
        lines += [f"not compared: {name}, which depends on the order of atomics" for name in self.unordered]
        if self.unreached:
            places = ", ".join(dict.fromkeys(str(op.location) for op in self.unreached))
            lines.append(f"not checked: {counted(len(self.unreached), 'op')} that these inputs never reach ({places})")
        return "\n".join([f"no fault in {self.lowered.symbol}", *lines])


@user_facing
def check(
    kernel: Checkable,
    arguments: Sequence[Any],
    extents: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    processors: int = Machine.processors,
    against: CheckableModule | None = None,
) -> Report:
    """Lowers a kernel if need be and simulates it, leaving the arguments unchanged. Raises a `Fault` if it has one.

    `extents` are the keywords of a call: extents that no array gives, and a Python kernel's constants. Results are
    compared with those of `against`, which for a kernel that is not yet lowered is the kernel itself.
    """
    if processors < 1:
        raise TileError(f"a check cannot run on {processors} multiprocessors", "give 1 or more")
    ir, values, sizes = bound(kernel, arguments, extents or {})
    hopper, machine = lowered(ir), Machine(seed, processors)
    outputs = results_of(hopper, values, sizes, machine)
    first, errors, unordered = ir, {}, []
    if against:
        own = axes_of(against.ir) if isinstance(against, CheckableModule) else sizes  # lowering adds axes
        first, values, sizes = bound(against, values, {axis: n for axis, n in sizes.items() if axis in own})
    if first is not hopper or against:
        with redirect_stdout(io.StringIO()):  # a kernel that prints has done so already
            if not is_lowered(first):
                check_races(first, values, sizes)
            expected = results_of(first, values, sizes, Machine(seed, processors))
        if expected.keys() != outputs.keys():
            raise TileError(f"{first.symbol} and {ir.symbol} write different operands", "compare two forms of a kernel")
        for position, result in outputs.items():
            tensor = hopper.body.arguments[position]
            if _follows_atomics(first, first.body.arguments[position]):
                unordered.append(tensor.name)
            else:
                errors[tensor.name] = _compare(hopper, tensor, result, expected[position], _tolerance(first, tensor))
    named = {hopper.body.arguments[position].name: result for position, result in outputs.items()}
    effects = (op for op in hopper.body.ops[-1].body.walk() if DECLARATIONS[op.name].effect == "write")
    unreached = tuple(op for op in effects if op not in machine.reached and op.name != "tile.yield")
    reference = "only the partly lowered kernel, not its original" if is_lowered(first) else "the first level"
    return Report(hopper, named, errors, unreached, reference, tuple(unordered))


def bound(kernel: Checkable, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Bound:
    if not isinstance(kernel, Checkable):
        raise TileError(f"{type(kernel).__name__} is not a kernel or a module", "pass one; for IR, pass ct.Module(ir)")
    return kernel.bind(*arguments, **keywords)


def lowered(kernel: Op) -> Op:
    """The kernel in the last phase."""
    from cutile.lowering.pipeline import lower

    return kernel if phase_of(kernel) == "hopper" else lower(kernel)


def results_of(kernel: Op, arguments: Sequence[Any], extents: Mapping[str, int], machine: Machine) -> dict[int, Array]:
    """Simulates a kernel on copies of its outputs, and returns those by their position among the arguments."""
    outputs = {position: np.array(arguments[position]) for position in outputs_of(kernel)}
    with blaming_edits(kernel, "simulated"):
        simulate(kernel, [outputs.get(position, given) for position, given in enumerate(arguments)], extents, machine)
    return outputs


def _follows_atomics(kernel: Op, output: Value) -> bool:
    """Whether what is stored to an output, or where or whether it is, may depend on an atomic's old values."""
    fetched = [op.result for op in find(kernel, "tile.atomic", "stage.atomic")]
    if not fetched or is_lowered(kernel):  # whose values also pass through shared memory
        return bool(fetched)
    needs: defaultdict[Value, list[Value]] = defaultdict(list)
    for op, around in enclosing(kernel).items():
        sources = [*op.operands, *(x for body in op.bodies for x in body.yielded)]
        carried = [x for body in op.bodies for x in body.arguments[1:]] if op is not kernel else []
        for value in (*op.results, *carried):
            needs[value] += sources
        for region in op.body.arguments[:1] if op.name in ("tile.walk", "tile.level") else ():
            needs[region] += op.operands[:1]
        if op.name in ("tile.store", "tile.atomic"):
            needs[op.operands[0]] += [*op.operands, *(x for outer in around for x in outer.operands[:1])]
    return not reachable([output], needs.__getitem__).isdisjoint(fetched)


def _tolerance(kernel: Op, output: Value) -> float:
    """Lowering changes rounding, which shows at the precision of the narrowest float that the kernel rounds to."""
    import ml_dtypes

    ops = list(kernel.body.walk())
    rounded = {op.result.dtype for op in ops if op.name.startswith("math.") and isinstance(op.result.type, ValueType)}
    rounded |= {op.operands[0].dtype for op in ops if op.name == "tile.invert"}
    steps = [float(ml_dtypes.finfo(dtype.numpy).eps) for dtype in {output.dtype, *rounded} if dtype.is_float]
    steps += [2.0**-10 for op in ops if op.get("precision") == "tf32"]
    roundings = _ROUNDINGS * (1 + _PRODUCTS_OF_INVERSE * any(op.name == "tile.invert" for op in ops))
    return max([_LEAST_TOLERANCE, *(roundings * step for step in steps)]) if output.dtype.is_float else 0.0


def _compare(kernel: Op, tensor: Value, result: Array, expected: Array, tolerance: float) -> float:
    """The greatest difference, relative to the element's size plus that of a typical one."""
    differs = result != expected
    found, wanted = result[differs].astype(np.float64), expected[differs].astype(np.float64)
    if not found.size:
        return 0.0
    sizes = np.abs(expected.astype(np.float64))
    typical = sizes[np.isfinite(sizes)].sum() / sizes.size
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(found - wanted) / (np.abs(wanted) + typical), nan=np.inf, posinf=np.inf)
    errors[np.isnan(found) & np.isnan(wanted)] = 0
    if tolerance and errors.max() <= tolerance:
        return float(errors.max())
    worst, wrong = int(errors.argmax()), np.count_nonzero(errors > tolerance) if tolerance else found.size
    stores = (op for op in kernel.body.walk() if op.name.endswith("store") and _stores_to(op, tensor))
    raise Fault(
        "wrong result",
        f"{wrong:,} of the {result.size:,} elements of {tensor.name} differ from the first level's: "
        f"{tensor.name}{np.argwhere(differs)[worst].tolist()} is {found[worst]:.6g}, not {wanted[worst]:.6g}",
        "undo any edit to the lowered kernel; if there is none, look for a result that depends on order or rounding",
        next(stores, kernel).location,
    )


def _stores_to(store: Op, tensor: Value) -> bool:
    map = store.operands[0].source
    return tensor in store.operands or (map is not None and map.name == "hopper.tensor_map" and tensor in map.operands)
