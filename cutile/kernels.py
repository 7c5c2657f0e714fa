"""Kernels as users hold them: a decorated function, a module of IR, or a folder of built kernels."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from sys import modules
from typing import TYPE_CHECKING, Any, NamedTuple

from cutile.common.constants import constant_key
from cutile.common.shelter import imported
from cutile.common.signature import outputs_of
from cutile.common.tables import remember
from cutile.common.tracebacks import user_facing
from cutile.grammar.dtypes import Number
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, axes_of
from cutile.grammar.phases import is_lowered
from cutile.grammar.schedule import FIELDS, Schedule
from cutile.grammar.types import Axis, ValueType
from cutile.language.extents import check_shapes, derived_extents
from cutile.language.procedural import Procedural
from cutile.language.python_state.accesses import Accesses
from cutile.language.python_state.guards import Guard
from cutile.language.python_state.watcher import Watcher, note_entry
from cutile.language.specs import TileSpec
from cutile.language.tracing import trace
from cutile.language.weak_floats import settle_weak_floats
from cutile.runtime.arrays import is_array, to_numpy
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.binding import assumptions, specialization
from cutile.runtime.binding.aliasing import check_outputs, in_place
from cutile.runtime.binding.specialization import Call
from cutile.runtime.launch.dispatch import Launcher, log
from cutile.runtime.launch.variants import Variant
from cutile.runtime.watchers import is_traced

if TYPE_CHECKING:
    from cutile.explain import Explanation
    from cutile.gradients.calling import Gradient
    from cutile.runtime.ahead_of_time import BuiltKernel
    from cutile.runtime.cache.binary import Binary
    from cutile.simulator import Report

Spec = TileSpec | Procedural | Callable[..., TileSpec]

_MOST_REMEMBERED = 1024


class _Key(NamedTuple):
    """The facts of a call that its kernel is compiled for."""

    types: tuple[specialization.Parameter, ...]
    axes: tuple[tuple[str, Axis], ...]
    positive: tuple[int, ...]
    python_floats: tuple[int, ...]

    @staticmethod
    def of(call: Call) -> _Key:
        return _Key(call.types, tuple(call.axes().items()), call.positive, call.python_floats)

    def changes(self, before: _Key, names: Sequence[str]) -> Iterator[str]:
        now, then = ({**dict(zip(names, key.types, strict=True)), **dict(key.axes)} for key in (self, before))
        for name in now.keys() & then.keys():
            for fact, value in vars(now[name]).items():
                if value != (earlier := getattr(then[name], fact, None)):
                    yield f"{name} has {fact} {value}, not {earlier}"
        for index in set(self.positive) ^ set(before.positive):
            yield f"{names[index]} is {'' if index in self.positive else 'not '}positive"


@dataclass
class _Traces:
    """The traces of a function under one set of constants. `guard` is for the specs, and each trace has its own."""

    constants: Mapping[str, Any]  # kept, as their key may hold an `id`
    guard: Guard
    specs: Mapping[str, TileSpec]
    variants: dict[_Key, list[tuple[Variant, Guard]]] = field(default_factory=dict)


def _require_schedule(schedule: object) -> None:
    if not isinstance(schedule, Schedule):
        raise TileError(f"with_schedule was given {schedule!r}", "pass a ct.Schedule, as in ct.Schedule(depth=3)")


def _derive(ir: Op, wrt: Collection[str] | None, of: Collection[str] | None, deterministic: bool) -> Gradient:
    gradient: Gradient = imported("cutile.gradients.calling").gradient_of(ir, Module, wrt, of, deterministic)
    return gradient


class Bound(NamedTuple):
    """A call as the simulator takes it: the IR that would run, arguments on the host, and every axis's extent."""

    ir: Op
    arguments: list[Any]
    extents: dict[str, int]


class Program(Launcher):
    """A kernel whose IR is at hand."""

    @user_facing
    def bind(self, /, *args: Any, **keywords: Any) -> Bound:
        """Works out a call without running it. Arrays on a GPU are copied to the host."""
        args = self._positional(args, keywords)
        ir, call = self._ir_for(args, keywords)
        ir = Variant(ir).fitted(call).ir
        if aliases := check_outputs(ir, call)[1]:
            ir = in_place(ir, aliases)
        values = [to_numpy(x) if is_array(x) else number for x, number in zip(args, call.values, strict=True)]
        return Bound(ir, values, specialization.all_extents(ir, call.extents))

    def _ir_for(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Op, Call]:
        variant, call = self._resolve(args, keywords)
        return variant.ir, call

    def _derive(
        self, ir: Op, wrt: Collection[str] | None, of: Collection[str] | None = None, deterministic: bool = False
    ) -> Gradient:
        return _derive(ir, wrt, of, deterministic)

    @user_facing
    def check(self, /, *args: Any, **keywords: Any) -> Report:
        """Simulates the lowered pipeline of this call, and raises a `Fault` if it has one. The arrays are unchanged."""
        from cutile.simulator import check

        return check(self, args, keywords)

    @user_facing
    def explain(self, /, *args: Any, **keywords: Any) -> Explanation:
        """What lowering chooses for this call, what that takes, and a picture of it. A module needs no arguments."""
        from cutile.explain import explain

        return explain(self, args if args or keywords else None, keywords)


class Kernel(Program):
    """A function in the tile language. Calling it runs it: on the GPU for CUDA arrays, else in the simulator."""

    def __init__(self, function: Callable[..., Any], specs: Mapping[str, Spec], schedule: Schedule | None = None):
        functools.update_wrapper(self, function, updated=())
        parameters = inspect.signature(function).parameters.values()
        positional = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        self._procedural = {name: spec for name, spec in specs.items() if isinstance(spec, Procedural)}
        super().__init__(self.__dict__.get("__name__", "kernel"), [x for x in positional if x not in self._procedural])
        self.function, self.specs, self.schedule = function, dict(specs), schedule or Schedule()
        self._constants = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        self._takes_any_constant = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._traces: dict[Hashable, _Traces] = {}
        self._scheduled: dict[tuple[Schedule, int], Kernel] = {}
        if any(p.kind is p.VAR_POSITIONAL for p in parameters):
            raise TileError(f"{self.name} takes *args", "give each operand and scalar a parameter of its own")
        for name, spec in specs.items():
            if name not in positional:
                raise TileError(
                    f"there is a spec for {name}, which is not a positional parameter of {self.name}",
                    f"name one of {', '.join(self.parameters)}",
                )
            if not callable(spec) and name not in self._procedural:
                _require_spec(name, spec)

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(self.parameters)})>"

    @user_facing
    def with_schedule(self, schedule: Schedule) -> Kernel:
        """The same kernel under another schedule."""
        _require_schedule(schedule)
        if "torch._dynamo" in modules and is_traced():
            from cutile.runtime.pytorch import custom_ops

            return custom_ops.Scheduled(self, schedule)  # type: ignore[return-value]
        if (key := (schedule, id(self._own_gradient))) not in self._scheduled:
            scheduled = Kernel(self.function, self.specs, schedule)
            scheduled._own_gradient = self._own_gradient
            return remember(self._scheduled, key, scheduled, _MOST_REMEMBERED)
        return self._scheduled[key]

    @user_facing
    def trace(self, /, *args: Any, **keywords: Any) -> Module:
        """The module that a call with these arguments would run. The arrays are not read or written."""
        variant, _ = self._resolve(self._positional(args, keywords), keywords)
        return Module(variant.ir.clone())

    def is_constant(self, keyword: str) -> bool:
        return self._takes_any_constant or keyword in self._constants

    def outputs(self, constants: Mapping[str, Any]) -> list[int]:
        specs = self._traces_for(constants).specs
        return [self.parameters.index(name) for name, spec in specs.items() if spec.access != "read"]

    def _defaults(self) -> Sequence[Any]:
        return getattr(inspect.unwrap(self.function), "__defaults__", None) or ()

    def _resolve(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Variant, Call]:
        constants = {name: x for name, x in keywords.items() if self.is_constant(name)}
        traces = self._traces_for(constants)
        call = self._bind(traces.specs, args, keywords)
        call.python_floats = specialization.python_floats(args)
        key = _Key.of(call)
        known = traces.variants.get(key, [])
        found = next((each for each in known if assumptions.axes_hold(each[0].ir, call)), None)
        if found and found[1].holds():
            return found[0], call
        if found:
            log.info("retracing %s: %s", self.name, found[1].reason())
        elif traces.variants:
            changes = [] if key in traces.variants else sorted(key.changes(list(traces.variants)[-1], call.names))
            log.info("retracing %s: %s", self.name, "; ".join(changes) or f"its fixed extents differ in {call.extents}")
        parameters = dict(zip(call.names, call.types, strict=True))
        specs: dict[str, TileSpec | Procedural] = {**traces.specs, **self._procedural}
        accesses = Accesses()
        ir = trace(self.function, parameters, constants, call.extents, call.axes(), self.schedule, specs, accesses)
        for name in (call.extents.keys() & keywords.keys()) - _axes_in_use(ir) - constants.keys():
            raise self._unknown(name)
        settle_weak_floats(ir, call.python_floats)
        assumptions.state_facts(ir, call)
        guard = Guard(accesses, traces.guard)
        variant = Variant(ir, guard)
        traces.variants[key] = [*(each for each in known if each is not found), (variant, guard)]
        return variant, call

    def _traces_for(self, constants: Mapping[str, Any]) -> _Traces:
        key = constant_key(sorted(constants.items()))
        traces = self._traces.get(key)
        if traces and traces.guard.holds():
            return traces
        if traces:
            log.info("retracing %s: %s", self.name, traces.guard.reason())
        else:
            log.info("tracing %s with the constants %s", self.name, constants)
        accesses = Accesses()
        note_entry(accesses, self.function)
        every = (getattr(inspect.unwrap(self.function), "__kwdefaults__", None) or {}) | dict(constants)
        if missing := [name for name in self._constants if name not in every]:
            raise TileError(f"this call of {self.name} lacks the constant {missing[0]}", f"pass {missing[0]}=…")
        given = {name: spec for name, spec in self.specs.items() if not isinstance(spec, Procedural)}
        specs = {name: _evaluate(name, spec, every, accesses) for name, spec in given.items()}
        return remember(self._traces, key, _Traces(constants, Guard(accesses), specs), _MOST_REMEMBERED)

    def _bind(self, specs: Mapping[str, TileSpec], args: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
        declared: list[specialization.Parameter] = []
        values: list[ArrayInfo | Number] = []
        absent = {name for name, given in zip(self.parameters, args, strict=True) if given is None} & specs.keys()
        specs = {name: spec for name, spec in specs.items() if name not in absent}
        for name, given in zip(self.parameters, args, strict=True):
            if name in absent:
                declared.append(specialization.ABSENT)
                values.append(False)
            elif name in specs:
                info = specialization.describe_operand(name, given)
                declared.append(specs[name].tensor_type(info.dtype, name))
                values.append(info)
            else:
                dtype, number = specialization.scalar(name, given)
                declared.append(ValueType(dtype))
                values.append(number)
        axes = {axis for spec in specs.values() for axis in spec.axes}
        extents = {name: value for name, value in keywords.items() if name in axes}
        for name in [] if self._takes_any_constant else sorted(keywords.keys() - axes - set(self._constants)):
            if name in self.parameters or not hasattr(keywords[name], "__index__"):
                raise self._unknown(name)
            extents[name] = keywords[name]
        if all(spec.is_plain for spec in specs.values()):
            return specialization.bind(self.parameters, declared, values, extents)
        shapes = {name: x.shape for name, x in zip(self.parameters, values, strict=True) if isinstance(x, ArrayInfo)}
        call = specialization.bind(self.parameters, declared, values, derived_extents(specs, shapes, extents) | extents)
        specialization.require_extents(sorted(axes), call.extents)
        check_shapes(specs, shapes, call.extents)
        return call

    def _unknown(self, keyword: str) -> TileError:
        if keyword in self.parameters:
            return TileError(f"this call of {self.name} passes {keyword} twice", "pass it by position or by name")
        return TileError(
            f"{self.name} has no constant or axis {keyword}",
            f"its constants are {', '.join(self._constants)}" if self._constants else "remove that argument",
        )


def _axes_in_use(kernel: Op) -> set[str]:
    used = {part for axis in axes_of(kernel).values() for part in axis.fuses}
    for value in kernel.body.arguments:
        used.update(() if isinstance(value.type, ValueType) else value.tensor.axes)
    for op in kernel.body.walk():
        used.update(op.get("tiles", ()), [op.get("axis")])
        used.update(axis for x in op.results if isinstance(x.type, ValueType) for axis in x.type.axes)
    return used


def _require_spec(name: str, spec: object) -> TileSpec:
    if isinstance(spec, Procedural):
        raise TileError(
            f"the spec of {name} is procedural only for some constants", "let its function take them instead"
        )
    if not isinstance(spec, TileSpec):
        raise TileError(f"the spec of {name} is {spec!r}", "use ct.read, ct.write, ct.update or ct.accumulate")
    return spec


def _evaluate(
    name: str, spec: TileSpec | Callable[..., TileSpec], constants: Mapping[str, Any], accesses: Accesses
) -> TileSpec:
    """A spec that is a function gets the constants that its parameters name."""
    if isinstance(spec, TileSpec):
        return spec
    wanted: dict[str, Any] = {}
    for parameter in inspect.signature(spec).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            wanted.update(constants)
        elif parameter.name in constants:
            wanted[parameter.name] = constants[parameter.name]
        elif parameter.default is parameter.empty:
            raise TileError(
                f"the spec of {name} takes {parameter.name}, which is not a constant of the kernel",
                f"give the kernel a keyword-only parameter {parameter.name}",
            )
    return _require_spec(name, Watcher(accesses).call(spec, (), wanted))


class Module(Program):
    """A kernel's IR. `str` gives its text, and calling it runs it with the facts of the real arguments."""

    def __init__(self, ir: Op) -> None:
        super().__init__(ir.symbol or "kernel", [value.name for value in ir.body.arguments])
        self.ir = ir
        self._variants: dict[Hashable, list[Variant]] = {}

    def __str__(self) -> str:
        from cutile.grammar.printer import to_text

        return to_text(self.ir)

    def __repr__(self) -> str:
        return f"<module {self.name}({', '.join(self.parameters)})>"

    @user_facing
    def with_schedule(self, schedule: Schedule) -> Module:
        """The same module under another schedule."""
        _require_schedule(schedule)
        if is_lowered(self.ir):
            raise TileError(f"{self.name} is lowered, so its schedule is built in", "schedule the first-level module")
        ir = self.ir.clone()
        ir.attributes = {name: x for name, x in ir.attributes.items() if name not in FIELDS} | schedule.attributes()
        return Module(ir).with_gradient(self._own_gradient) if self._own_gradient else Module(ir)

    @user_facing
    def emit(self) -> str:
        """The standalone CuTe DSL source, for the facts that the module states."""
        source: str = imported("cutile.runtime.launch.loader").source_for(self.ir)
        return source

    @user_facing
    def compile(self) -> Binary:
        """The binary for the facts that the module states, with `.ptx`, `.cubin`, `.sass` and `.resources`."""
        binary: Binary = imported("cutile.runtime.launch.loader").fetch(self.ir)[1]
        return binary

    def outputs(self, constants: Mapping[str, Any]) -> list[int]:
        return outputs_of(self.ir)

    def _ir_for(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Op, Call]:
        """The module keeps the facts that it states, if they hold for the call."""
        fused = {name for name, axis in axes_of(self.ir).items() if axis.fuses}
        ir, call = super()._ir_for(args, {name: x for name, x in keywords.items() if name not in fused})
        return ir if any(assumptions.broken_facts(self.ir, call)) else self.ir, call

    def _resolve(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Variant, Call]:
        call = assumptions.bind(self.ir, args, keywords)
        if is_lowered(self.ir):
            fix = "call the first-level module, which adapts to its arguments"
            assumptions.require_facts(self.ir, call, "lowered", fix)
            return self._variants.setdefault(None, [Variant(self.ir)])[0], call
        key = _Key.of(call), *map(specialization.size_class, specialization.all_extents(self.ir, call.extents).values())
        for variant in self._variants.setdefault(key, []):
            if assumptions.axes_hold(variant.ir, call):
                return variant, call
        log.info("specialising %s for %s", self.name, key[0])
        self._variants[key].append(variant := Variant(assumptions.specialise(self.ir, call)))
        return variant, call


@user_facing
def kernel(*misplaced: object, **specs: Spec) -> Callable[[Callable[..., Any]], Kernel]:
    """Makes a function a kernel. Each keyword gives the spec of an operand, or a function from constants to one.

    Other positional parameters are run-time scalars, and keyword-only ones are compile-time constants.
    """
    if misplaced:
        raise TileError("ct.kernel takes the specs by name", "write @ct.kernel(x=ct.read(M), y=ct.write(M))")

    @user_facing
    def decorate(function: Callable[..., Any]) -> Kernel:
        return Kernel(function, specs)

    return decorate


@user_facing
def parse(text: str, file: str = "<string>") -> Module:
    """The module that `.tile` text describes. Errors name `file`."""
    from cutile.grammar import parser

    return Module(parser.parse(text, file))


@user_facing
def load(folder: str | os.PathLike[str], *others: Any, **options: Any) -> dict[str, BuiltKernel]:
    """The kernels, by name, that `cutile build` wrote to a folder."""
    from cutile.runtime import ahead_of_time

    if others or options or not isinstance(folder, str | os.PathLike):
        raise TileError("ct.load takes the path of a built folder, and no more", "in a kernel, load with x[region]")
    return ahead_of_time.load(folder, _derive)
