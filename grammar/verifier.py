"""Checks a kernel against its ops' declarations. The parser makes the same checks, a step at a time, as it reads."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cutile.grammar.declare import Axes, Declaration
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.errors import TileError, counted, shorten
from cutile.grammar.levels import check_level
from cutile.grammar.literals import spell_name, spell_type
from cutile.grammar.nodes import FORMAT_VERSION, Block, Op, Value, axes_of, schedule_of
from cutile.grammar.phases import check_phase
from cutile.grammar.types import Type, ValueType
from cutile.grammar.validity import check_value, describe, require_annotated

DEEPEST_BODY = 32


def verify(kernel: Op) -> None:
    """Raises a `TileError`, placed at the op at fault, unless `kernel` is valid."""
    _verify_op(kernel, {}, set(), set(), 0)
    check_whole(kernel)


def check_whole(kernel: Op) -> None:
    """Checks a kernel whose ops are each valid."""
    try:
        check_phase(kernel)
    except TileError as error:
        raise error.at(kernel.location) from None
    check_level(kernel)


def _verify_op(op: Op, axes: Axes, visible: set[Value], defined: set[Value], depth: int) -> None:
    try:
        for operand in op.operands:
            if operand not in visible:
                raise TileError(
                    f"{op.name} uses {operand.name or 'a value'}, which is not defined before it in an enclosing body",
                    "define it earlier, or carry it out of the body that defines it",
                )
        check_head(op, depth)
        check_body_count(op, len(op.bodies))
        for body in op.bodies:
            check_arguments(op, body, axes)
            axes = axes if depth else axes_of(op)
            _define(body.arguments, None, visible, defined)
            for inner in body.ops:
                _verify_op(inner, axes, visible, defined, depth + 1)
            visible.difference_update(body.arguments, *(inner.results for inner in body.ops))
        check_types(op.results)
        check_results(op, axes)
        _define(op.results, op, visible, defined)
    except TileError as error:
        raise error.at(op.location) from None


def _define(values: Iterable[Value], source: Op | None, visible: set[Value], defined: set[Value]) -> None:
    for value in values:
        if value in defined or value.source is not source:
            raise TileError(f"{value.name or 'a value'} is defined in two places", "give each definition its own value")
        visible.add(value)
        defined.add(value)


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    """A fix for a name that is not among those `known`."""
    close = difflib.get_close_matches(shorten(word), list(known), n=1)
    return f"did you mean {close[0]}?" if close else otherwise


def check_format(version: object) -> None:
    if type(version) is not int or version < 1:
        raise TileError(f"the format version is {version}", f"write format: {FORMAT_VERSION}")
    if version > FORMAT_VERSION:
        raise TileError(
            f"this kernel is in format {version}, and this cutile reads only up to format {FORMAT_VERSION}",
            "upgrade cutile, or trace the kernel again with this one",
        )


def declaration_of(name: str) -> Declaration:
    if name not in DECLARATIONS:
        raise TileError(f"there is no op {shorten(name)}", suggestion(name, DECLARATIONS, "see docs/ops.md"))
    return DECLARATIONS[name]


def check_head(op: Op, depth: int) -> None:
    """Checks what stands before the bodies of an op that lies `depth` bodies deep."""
    declaration = declaration_of(op.name)
    if (op.name == "tile.kernel") != (depth == 0):
        raise TileError(f"{op.name} is out of place", "a module is one tile.kernel, with every other op inside it")
    if (op.symbol is not None) != (depth == 0):
        raise TileError("a kernel has an @name, and no other op does", "write tile.kernel @name")
    if depth > DEEPEST_BODY:
        raise TileError(f"bodies are nested more than {DEEPEST_BODY} deep", "merge some walks or branches")
    names = declaration.operands
    least = sum(name[-1] not in "?*" for name in names)
    most = math.inf if any(name[-1] == "*" for name in names) else len(names)
    if not least <= len(op.operands) <= most:
        raise TileError(
            f"{op.name} has {counted(len(op.operands), 'operand')}",
            f"give it ({', '.join(names)})" if names else "give it none",
        )
    _check_attributes(op, declaration)


def _check_attributes(op: Op, declaration: Declaration) -> None:
    annotations = {name.removesuffix("?"): annotation for name, annotation in declaration.attributes.items()}
    for name, value in op.attributes.items():
        if name not in annotations:
            otherwise = f"use {', '.join(annotations)}" if annotations else "remove it"
            raise TileError(f"{op.name} has no attribute {spell_name(name)}", suggestion(name, annotations, otherwise))
        require_annotated(value, annotations[name], f"the attribute {name} of {op.name}")
        check_value(value)
    for name, annotation in declaration.attributes.items():
        if not name.endswith("?") and name not in op.attributes:
            raise TileError(f"{op.name} lacks its attribute {name}", f"add [{name}: ...] with {describe(annotation)}")


def check_body_count(op: Op, count: int) -> None:
    labels = DECLARATIONS[op.name].bodies
    if count != len(labels):
        wanted = " ".join(f"{{ ^{label}: ... }}" for label in labels) or "none"
        raise TileError(f"{op.name} has {count} {'body' if count == 1 else 'bodies'}", f"give it {wanted}")


def check_arguments(op: Op, body: Block, axes: Axes) -> None:
    """Checks a body's arguments. Those of a kernel are checked with its axes, on which all its ops rely."""
    check_types(body.arguments)
    if op.name == "tile.kernel":
        _check_signature(op)
    else:
        _require_types(body.arguments, DECLARATIONS[op.name].arguments(op, axes), f"the body of {op.name} takes")


def check_types(values: Iterable[Value]) -> None:
    for value in values:
        if not isinstance(value.type, Type):
            require_annotated(value.type, Type, f"the type of {value.name or 'a value'}")
        check_value(value.type)


def check_results(op: Op, axes: Axes) -> None:
    """Applies an op's rule, once its bodies and the types of its results are checked."""
    declaration = DECLARATIONS[op.name]
    if declaration.typed and not op.results:
        raise TileError(f"{op.name} must state its result and that result's type", f"write x = {op.name} ... : f32")
    _require_types(op.results, declaration.rule(op, axes), f"{op.name} gives")
    for body in op.bodies:
        for inner in body.ops:
            if inner.name == "tile.yield" and (inner is not body.ops[-1] or not op.results):
                raise TileError(
                    "tile.yield stands only at the end of a body that gives results",
                    "move it to the end" if op.results else f"remove it, as this {op.name} gives none",
                    inner.location,
                )


def _agrees(stated: Type, inferred: Type) -> bool:
    """A rule that says nothing of a tile's layout allows any."""
    if isinstance(stated, ValueType) and isinstance(inferred, ValueType) and inferred.layout is None:
        return replace(stated, layout=None) == inferred if stated.layout else stated == inferred
    return stated == inferred


def require_count(count: int, types: Sequence[Type], subject: str) -> None:
    if count != len(types):
        raise TileError(
            f"{subject} {counted(len(types), 'value')}, not {count}",
            f"name one for each of ({shorten(', '.join(map(spell_type, types)), 400)})" if types else "name none",
        )


def _require_types(values: Sequence[Value], types: Sequence[Type], subject: str) -> None:
    require_count(len(values), types, subject)
    for value, type in zip(values, types, strict=True):
        if not _agrees(value.type, type):
            raise TileError(
                f"{subject} {spell_type(type)}, but {value.name or 'its value'} is stated as {spell_type(value.type)}",
                "correct the stated type or the operands",
            )


def _check_signature(kernel: Op) -> None:
    axes, arguments = axes_of(kernel), kernel.body.arguments
    check_format(kernel.get("format", 1))
    DECLARATIONS[kernel.name].rule(kernel, axes)
    for name in axes:
        _check_fused(name, axes)
    for name in schedule_of(kernel).cluster or ():
        if name not in axes:
            raise TileError(f"the cluster lies along {name}, which the kernel lacks", f"use one of {', '.join(axes)}")
    for position in kernel.get("positive", ()):
        type = arguments[position].type if 0 <= position < len(arguments) else None
        if not isinstance(type, ValueType) or not type.dtype.is_float:
            raise TileError(
                f"`positive` lists {position}, which is not the position of a float scalar", "count arguments from 0"
            )


def _check_fused(name: str, axes: Axes) -> None:
    axis = axes[name]
    for part in axis.fuses:
        if part not in axes or axes[part].fuses:
            raise TileError(f"{name} fuses {part}, which is not a plain axis of the kernel", "fuse only plain axes")
    fixed = [extent for part in axis.fuses if (extent := axes[part].extent) is not None]
    product = math.prod(fixed)
    is_known = product == 0 or (axis.extent is not None and len(fixed) == len(axis.fuses))
    if axis.fuses and is_known and axis.extent != product:
        raise TileError(f"the axes that {name} fuses give it the extent {product}", f"state extent: {product}")
