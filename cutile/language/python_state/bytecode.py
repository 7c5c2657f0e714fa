"""Says what an instruction of CPython 3.10 to 3.14 is about to do, and to which objects.

Most instructions are described as the builtin or operator that does the same, such as `getattr` or `getitem`.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import inspect
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

from cutile.common.constants import MISSING

# The offsets of `f_frame` in CPython's frame object, and of `localsplus` in the record that it points to.
_RECORD, _FIRST_SLOT = object.__basicsize__ + 8, {10: 352, 14: 80}.get(sys.version_info.minor, 72)
_word = ctypes.c_size_t.from_address

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_NEVER_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACK", "JUMP_ABS")

# For the beginning of an instruction's name: what it does, and how deep in the stack each operand lies.
# The first row that matches applies.
_ACTIONS: dict[tuple[str, ...], tuple[str, tuple[int, ...]]] = {
    ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"): ("load_name", ()),
    ("STORE_GLOBAL", "DELETE_GLOBAL"): ("store_global", ()),
    ("STORE_NAME", "DELETE_NAME"): ("store_name", ()),
    ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"): ("load_cell", ()),
    ("STORE_DEREF", "DELETE_DEREF"): ("store_cell", ()),
    ("MAKE_FUNCTION",): ("make_function", ()),
    ("IMPORT_NAME",): ("import", ()),
    ("CALL_INTRINSIC",): ("iter", (1,)),
    ("CALL_FUNCTION_EX",): ("call_unpacking", ()),
    ("CALL",): ("call", ()),
    ("RETURN_VALUE",): ("return", (1,)),
    ("YIELD_VALUE",): ("yield", (1,)),
    ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"): ("getattr", (1,)),
    ("STORE_ATTR", "DELETE_ATTR"): ("setattr", (1,)),
    ("BINARY_SUBSCR", "BINARY_OP []"): ("getitem", (2, 1)),
    ("STORE_SUBSCR",): ("setitem", (2, 1, 3)),
    ("DELETE_SUBSCR",): ("delitem", (2, 1)),
    ("BINARY_SLICE",): ("getslice", (3, 2, 1)),
    ("STORE_SLICE",): ("setslice", (3, 2, 1, 4)),
    ("CONTAINS_OP",): ("contains", (1, 2)),
    ("COMPARE_OP",): ("eq", (2, 1)),
    ("IS_OP",): ("is", (2, 1)),
    ("POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE"): ("is", (1,)),
    ("BINARY_MODULO", "BINARY_OP %"): ("mod", (2, 1)),
    ("INPLACE_",): ("iadd", (2, 1)),
    ("BINARY_",): ("operator", (2, 1)),
    ("TO_BOOL", "UNARY_NOT", "JUMP_IF_TRUE", "JUMP_IF_FALSE", "POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE"): ("bool", (1,)),
    ("GET_LEN",): ("len", (1,)),
    ("FOR_ITER",): ("next", (1,)),
    ("SEND", "YIELD_FROM"): ("send", (2,)),
    ("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_", "LIST_EXTEND", "SET_UPDATE", "DICT_", "UNARY_"): ("iter", (1,)),
    ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL"): ("enter", (1,)),
    ("MATCH_KEYS",): ("iter", (2,)),
    ("MATCH_CLASS",): ("match", (3, 2, 1)),
    ("FORMAT_WITH_SPEC",): ("str", (2,)),
    ("FORMAT_", "CONVERT_VALUE"): ("str", (1,)),
}


class Instruction(NamedTuple):
    """`operands` and `top` are slots of the frame. `name` is of a variable, an attribute or a call's keywords."""

    action: str
    operands: tuple[int, ...]
    name: Any
    top: tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def variables(code: CodeType) -> list[str]:
    """The names of a frame's slots, with "" for one that is not used. Its stack follows them."""
    if sys.version_info < (3, 11):
        return ["" if x in code.co_cellvars else x for x in code.co_varnames] + [*code.co_cellvars, *code.co_freevars]
    return [*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars]


def slots(frame: FrameType, indices: tuple[int, ...] | range) -> list[Any]:
    """What some slots of a running frame hold. Each must be a variable, or lie below the top of the stack."""
    record = id(frame) if sys.version_info < (3, 11) else _word(id(frame) + _RECORD).value
    found = []
    for index in indices:
        bits = _word(record + _FIRST_SLOT + 8 * index).value  # 3.14 tags a borrowed object with 1, and an int with 3
        is_object = bits > 1 and not bits & 2
        found.append(ctypes.py_object.from_buffer(ctypes.c_size_t(bits & ~1)).value if is_object else MISSING)
    return found


@functools.lru_cache(maxsize=4096)
def decode(code: CodeType) -> dict[int, Instruction]:
    """The instructions that can run, by the offset at which the interpreter reports each."""
    listed, base = list(dis.get_instructions(code)), len(variables(code))
    depths, decoded = stack_depths(code, listed), {}
    prefix, keywords = None, ()
    for instruction in listed:
        if instruction.opname == "EXTENDED_ARG":
            prefix = instruction.offset if prefix is None else prefix
            continue
        if instruction.opname == "KW_NAMES":
            keywords = code.co_consts[instruction.arg or 0]
        if instruction.offset in depths:
            offset = prefix if prefix is not None and sys.version_info < (3, 12) else instruction.offset
            decoded[offset] = _describe(instruction, code, base, depths[instruction.offset], keywords)
        prefix, keywords = None, () if instruction.opname == "CALL" else keywords
    return decoded


def _describe(instruction: dis.Instruction, code: CodeType, base: int, depth: int, keywords: Any) -> Instruction:
    opname, arg, name = instruction.opname, instruction.arg or 0, instruction.argval
    if opname == "BINARY_OP":
        opname = "INPLACE_" if instruction.argrepr.endswith("=") else f"{opname} {instruction.argrepr}"
    action, depths = _row(opname)
    if action.startswith("call"):
        depths = tuple(range(1 - _effect(instruction, False), 0, -1))
        name = None if opname.endswith("_KW") else keywords  # None: they lie on top of the stack
    elif opname == "FORMAT_VALUE" and arg & 4:
        depths = (2,)
    operands = tuple(base + depth - each for each in depths)
    if action.endswith("_cell"):
        operands = (arg + code.co_nlocals if sys.version_info < (3, 11) else arg,)
    return Instruction(action, operands, name, (base + depth - 1,) if depth else ())


@functools.cache
def _row(opname: str) -> tuple[str, tuple[int, ...]]:
    opname = opname.replace("_FORWARD_IF", "_IF").replace("_BACKWARD_IF", "_IF")
    return next((row for beginnings, row in _ACTIONS.items() if opname.startswith(beginnings)), ("", ()))


def stack_depths(code: CodeType, listed: list[dis.Instruction]) -> dict[int, int]:
    """The depth of the stack before each instruction, by its offset. From 3.12 a frame does not record it."""
    position = {instruction.offset: index for index, instruction in enumerate(listed)}
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())
    pending = [(handler.target, handler.depth + 1 + handler.lasti) for handler in handlers]
    pending.append((0, int(bool(code.co_flags & _RESUMABLE) and sys.version_info < (3, 13))))
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        if offset not in depths:
            depths[offset], instruction = depth, listed[position[offset]]
            if instruction.opcode in _JUMPS:
                pending.append((instruction.argval, depth + _effect(instruction, True)))
            if not instruction.opname.startswith(_NEVER_FALL_THROUGH):
                pending.append((listed[position[offset] + 1].offset, depth + _effect(instruction, False)))
    return depths


def _effect(instruction: dis.Instruction, jump: bool) -> int:
    if instruction.opname in ("PRECALL", "CALL"):  # 3.11 counts the arguments against the first, which leaves them
        return 0 if instruction.opname == "PRECALL" else -1 - (instruction.arg or 0)
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)
