"""Runs a kernel's function on traced arguments, and gives its IR."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from cutile.grammar.builder import Builder
from cutile.grammar.errors import Location, TileError
from cutile.grammar.nodes import FORMAT_VERSION, Block, Op, Value
from cutile.grammar.schedule import Schedule
from cutile.grammar.types import Axis, TensorType, ValueType
from cutile.grammar.verifier import verify
from cutile.language.context import ACTIVE, Scope, Trace, is_ours
from cutile.language.encoded_operands import EncodedOperand
from cutile.language.operands import Operand
from cutile.language.procedural import Computed, Procedural
from cutile.language.python_state.accesses import RECORDING, Accesses
from cutile.language.python_state.watcher import Watcher, note_entry
from cutile.language.specs import TileSpec
from cutile.language.tiles import Tile
from cutile.language.unknown import explained


def trace(
    function: Callable[..., Any],
    parameters: Mapping[str, TensorType | ValueType],
    constants: Mapping[str, Any],
    extents: Mapping[str, int],
    axes: Mapping[str, Axis],
    schedule: Schedule,
    specs: Mapping[str, TileSpec | Procedural],
    accesses: Accesses,
) -> Op:
    """The verified `tile.kernel` of a function. What its Python reads is added to `accesses`.

    It serves every call that has these parameters and constants, and whose extents fit the kernel's own `axes`. Those
    state the extent of each axis taken whole, and the size class of each fused one.
    """
    code = getattr(inspect.unwrap(function), "__code__", None)
    scope = Scope("kernel", code and Location(code.co_filename, code.co_firstlineno))
    scope.block.arguments.extend(Value(type, name) for name, type in parameters.items())
    state = Trace(scope, axes, extents, sys._getframe())
    token, recording = ACTIVE.set(state), RECORDING.set(accesses)
    try:
        for spec in specs.values():
            if isinstance(spec, Procedural):
                note_entry(accesses, spec.function)
        watcher = Watcher(accesses)
        result = watcher.call(function, _arguments(function, scope.block, specs, constants), constants)
        for value, name in watcher.local_names.items():
            value.name = value.name or name
        state.require_innermost(scope)
        if result is not None:
            raise TileError("a kernel returns nothing", "store its results into ct.write operands")
        kernel = Builder(Block(), state.axes, scope.location).op(
            "tile.kernel", bodies=[scope.block], format=FORMAT_VERSION, axes=state.axes, **schedule.attributes()
        )
        kernel.symbol = getattr(function, "__name__", "kernel")
        verify(kernel)
        return kernel
    except BaseException as error:
        accesses.remove_tiles()
        excuse = accesses.refusal or next((body.excuse for body in state.scope.outwards() if body.excuse), None)
        if excuse and isinstance(error, Exception):
            raise excuse from None
        if isinstance(error, TileError):
            error.at(_users_line(error, state))
        elif isinstance(error, TypeError) and (better := explained(error)):
            raise better.at(_users_line(error, state)).with_traceback(error.__traceback__) from None
        raise
    finally:
        ACTIVE.reset(token)
        RECORDING.reset(recording)
        for body in state.scope.outwards():
            body.open = False


def _arguments(
    function: Callable[..., Any], entry: Block, specs: Mapping[str, TileSpec | Procedural], constants: Mapping[str, Any]
) -> list[object]:
    """What stands for each of the function's positional parameters."""
    parameters = inspect.signature(function).parameters.values()
    known = {x.name: x.default for x in parameters if x.kind is x.KEYWORD_ONLY} | dict(constants)
    for value in entry.arguments:
        spec = specs.get(value.name)
        if isinstance(spec, TileSpec) and isinstance(value.type, ValueType):
            known[value.name] = None
        elif isinstance(spec, TileSpec):
            known[value.name] = Operand(value) if spec.is_plain else EncodedOperand(value, spec, known)
        else:
            known[value.name] = Tile(value, {})
    known |= {name: Computed(name, spec, known) for name, spec in specs.items() if isinstance(spec, Procedural)}
    return [known[x.name] for x in parameters if x.kind < x.VAR_POSITIONAL]


def _users_line(error: Exception, state: Trace) -> Location | None:
    location, entry = state.scope.location, error.__traceback__
    while entry:
        if not is_ours(entry.tb_frame):
            location = state.locate(entry.tb_frame.f_code, entry.tb_lineno, entry.tb_lasti)
        entry = entry.tb_next
    return location
