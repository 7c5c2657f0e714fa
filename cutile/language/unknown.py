"""What to write instead of a name that the language lacks: a slip, or one from Triton, NumPy or PyTorch."""

from __future__ import annotations

import inspect
import re
import sys
import traceback
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from cutile.common.tracebacks import user_facing
from cutile.grammar.errors import TileError
from cutile.grammar.verifier import suggestion

_COUNTERPARTS = {
    "jit": "use @ct.kernel(x=ct.read(M), ...); a helper is any Python function",
    "Config heuristics": "use ct.autotune with ct.candidates, or a keyword-only parameter",
    "next_power_of_2": "leave it out, as tiles may have any size",
    "constexpr constexpr_type": "make the parameter keyword-only",
    "const": "declare the operand with ct.read",
    "program_id": "loop over ct.blocks({M: 128}), and use block.index(M) or block.start(M)",
    "num_programs": "use ct.cdiv(ct.extent(M), size)",
    "swizzle2d": "leave it out, or set strip= in a ct.Schedule",
    "static_range": "use Python's range",
    "condition while_loop": "use until= in a walk or in ct.range",
    "load store load_tensor_descriptor store_tensor_descriptor": "write x[region], or x[region] = tile",
    "make_block_ptr make_tensor_descriptor tensor_descriptor advance pointer_type block_type pi32_t void stride strides"
    " data_ptr": "declare the operand with ct.read(M, N), and index it by the regions of ct.blocks and walks",
    "gather take_along_axis index_select": "use x.take(axis, indices) in a tile, or x[region.at({V: ids})] in memory",
    "scatter": "write x[region.at({V: ids})] = tile",
    "atomic_add scatter_add": "declare x with ct.accumulate, and write x[region] += tile or x.fetch_add(region, tile)",
    "atomic_max atomic_min atomic_and atomic_or atomic_xor": "give ct.accumulate an op=, and write x[region] = tile, "
    "or x.fetch_max(region, tile) and the like for the old values",
    "atomic_cas atomic_xchg": "there are no locks; use a ct.accumulate operand, a walk with merge=, or two kernels",
    "debug_barrier": "leave it out, as a block's loads and stores are kept in order",
    "assume multiple_of max_contiguous max_constancy": "leave it out, as that is found from the arguments",
    "device_print": "use ct.print(label, tile)",
    "static_print static_assert": "use Python's print or assert",
    "device_assert": "use ct.print under @ct.when, or store a flag",
    "inline_asm_elementwise": "declare the op with ct.pointwise",
    "map_elementwise": "call the function on the tiles, with ct.where for its branches",
    "math extra libdevice": "use ct.erf, ct.atan2 and the like, or declare an op with ct.pointwise",
    "target_info": "leave it out, as the target is always Hopper",
    "to cast float half type_as": "use x.astype(dtype), or x.bitcast(dtype)",
    "trans transpose T permute swapaxes expand_dims unsqueeze squeeze broadcast": "leave it out, as axes match by "
    "name; x.rename({Q: S}) changes a name",
    "broadcast_to expand": "leave it out, as axes match by name, or use ct.full(shape, x)",
    "reshape view ravel": "use x.unflatten(axis, {A: 64, B: 2}) or x.flatten((A, B), into)",
    "zeros_like full_like": "use ct.full(x.shape, 0, x.dtype)",
    "ones ones_like": "use ct.full(shape, 1)",
    "shape size numel": "use ct.extent(axis) for an operand, and x.shape for a tile",
    "cat concatenate": "use ct.concat(tiles, axis)",
    "join": "use ct.stack(tiles, axis)",
    "interleave": "use ct.stack([x, y], P).flatten((N, P), N)",
    "split chunk": "use x.slice(axis, start, stop, step) or x.take(axis, place)",
    "matmul mm einsum": "use ct.dot(a, b, over=K)",
    "dot_scaled": "give the operands' specs field= and scales=, and use ct.dot",
    "associative_scan": "use ct.scan(combine, tiles, axis)",
    "xor_sum reduce_or": "use ct.reduce(operator.xor, x, axis) or operator.or_",
    "amax amin": "use x.max(axis) or x.min(axis)",
    "argsort bitonic_merge": "use x.sort(axis), which gives the values and their indices",
    "histogram bincount": "declare counts with ct.accumulate(B), and write counts[block.at({B: x})] += 1",
    "clamp": "use ct.clip(x, low, high)",
    "add sub mul div fdiv div_rn neg power": "use Python's operator",
    "logical_and logical_or logical_not": "use &, | or ~",
    "masked_fill select tril triu": "use ct.where, with region.index(axis) for a mask of places",
    "sqrt_rn": "use ct.sqrt, or declare sqrt.rn with ct.pointwise",
    "umulhi": "use ct.mulhi",
    "randint randint4x philox philox_impl": "use ct.random_bits(seed, index)",
    "rand4x uint_to_uniform_float": "use ct.rand(seed, index)",
    "randn4x pair_uniform_to_normal": "use ct.randn(seed, index)",
    "int1": "use ct.bool",
    "float8e4nv float8e4b8 float8e4b15": "use ct.float8_e4m3fn",
    "float8e5 float8e5b16": "use ct.float8_e5m2",
    "tensor": "use ct.Tile",
    "dtype": "use ct.DType",
    "tuple": "use Python's tuple",
    "PropagateNan": "leave it out, as NaN always propagates",
    "TRITON_MAX_TENSOR_NUMEL": "a tile has at most 2**26 elements",
}
COUNTERPARTS = {name: fix for names, fix in _COUNTERPARTS.items() for name in names.split()}


class UnknownName(TileError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` and `import` work as usual."""


class WrongArguments(TileError, TypeError):
    """It is a `TypeError` too, as Python's own would be."""


class Guiding:
    """A class whose instances answer an unknown attribute with what to write instead."""

    if not TYPE_CHECKING:  # or every attribute would pass the type checker

        def __getattr__(self, name: str) -> NoReturn:
            kind = next(kind for kind in Guiding.__subclasses__() if isinstance(self, kind))
            refuse(f"this {kind.__name__.lower()}", kind, name)


@user_facing
def refuse(what: str, owner: object, name: str) -> NoReturn:
    if name.startswith("_"):
        raise AttributeError(f"{what} has no attribute {name!r}")
    elsewhere = {x: f"ct.{x}" for x in _public(sys.modules["cutile"])}
    for kind in Guiding.__subclasses__():
        elsewhere = {x: f"{kind.__name__.lower()}.{x}" for x in _public(kind)} | elsewhere
    if name in elsewhere and name not in COUNTERPARTS:
        raise UnknownName(f"{what} has no {name}", f"use {elsewhere[name]}")
    fix = COUNTERPARTS.get(name) or suggestion(name, _public(owner), "see docs/language.md and docs/triton.md")
    raise UnknownName(f"{what} has no {name}", fix)


def explained(error: TypeError) -> WrongArguments | None:
    """Python's error for a call that does not fit one of the language's functions, with that function's parameters."""
    called = re.match(r"(?:\w+\.)?(\w+)\(\) (got|missing|takes) ", str(error))
    frame = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
    name = called[1] if called else ""
    for owner in (sys.modules["cutile"], *Guiding.__subclasses__()):
        function = vars(owner).get(name)
        is_users = inspect.isfunction(own := frame.f_globals.get(name)) and own is not function
        if inspect.isfunction(function) and str(error).startswith(f"{function.__qualname__}()") and not is_users:
            parameters = inspect.signature(function).parameters.values()
            bare = inspect.Signature([x.replace(annotation=x.empty) for x in parameters if x.name != "self"])
            return WrongArguments(str(error), f"call it as {name}{bare}")
    return None


def _public(owner: object) -> list[str]:
    return [name for name, x in vars(owner).items() if not name.startswith("_") and not isinstance(x, ModuleType)]
