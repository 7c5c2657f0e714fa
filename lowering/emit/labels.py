"""What the emitted code calls each value, and the comments that head its parts. Neither changes what it does."""

from __future__ import annotations

import re
from pathlib import PureWindowsPath

from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import constant_of, find, together, within

# What a result is called, after the name of what it comes from, where the op's own name would not do.
_WORDS = {"add": "sum", "sub": "difference", "mul": "scaled", "mul_rn": "scaled", "quot": "quotient", "where": "chosen"}
_WORDS |= {"wgmma": "product", "wgmma_wait": "product", "move": "part", "iota": "index", "shared": "scratch"}
_WORDS |= dict.fromkeys(["lt", "le", "eq", "ne", "and", "or", "not", "any"], "test")

# By the last word of its counter's name, with the words before that.
_LOOPS = {"step": "The walk over {}", "wave": "The loop over tiles", "tile": "The loop over tiles"}
_LOOPS |= {"box": "One TMA copy for each box", "lap": "The loop over {}"}


def given_name(value: Value) -> str:
    """The name that the user or a pass gave. `v1` and the like are what the text has for a value with none."""
    return "" if re.fullmatch(r"v\d+", value.name) else value.name


def hints(kernel: Op) -> dict[Value, str]:
    """A value with no name is called after the nearest one that it comes from, and after its op: `scores_max`."""
    names: dict[Value, tuple[str, str]] = {}

    def visit(op: Op) -> None:
        word = op.result.dtype.name if op.name in ("math.cast", "hopper.pack") else op.get("by", op.name.split(".")[1])
        stems = [names[x][0] for x in op.operands[op.name == "math.where" :] if constant_of(x) is None]
        derived = next(filter(None, stems), op.get("axis", "")), _WORDS.get(word, word)
        for body in op.bodies:
            names.update({x: (given_name(x), "") for x in body.arguments})
            for inner in body.ops:
                visit(inner)
        for initial, carried in zip(op.operands[2:], op.results if op.name == "stage.for" else (), strict=False):
            if given_name(carried) and initial.tile.shape:  # whose registers the loop takes over
                names[initial] = carried.name, ""
        for i, x in enumerate(op.results):
            names[x] = (x.name, "") if given_name(x) else names[op.body.yielded[i]] if op.bodies else derived

    visit(kernel)
    return {value: "_".join(filter(None, words)) for value, words in names.items()}


def comment(text: str, op: Op) -> str:
    """One line of printable ASCII, which names no folder. A Windows path splits at either kind of slash."""
    place = f" ({PureWindowsPath(op.location.file).name}:{op.location.line})" if op.location else ""
    return re.sub(r"[^ -~]", "?", f"# {text}{place}")


def headings(kernel: Op) -> dict[Op, str]:
    """The comment to put before each loop, and before what follows a body's last walk, if that stores."""
    found = {}
    for body in (body for op in within(kernel) for body in op.bodies):
        rest: list[Op] = []
        for i, op in enumerate(body.ops):
            if op.name == "stage.for":
                subject, _, unit = op.body.arguments[0].name.rstrip("0123456789_").rpartition("_")
                steps = ", masked steps" if op.get("edge") else ", steady steps" * any(x.get("edge") for x in body.ops)
                found[op] = comment(_LOOPS.get(unit, "A loop").format(subject) + steps * (unit in ("step", "i")), op)
                rest = body.ops[i + 1 :] if unit == "step" else rest
        for store in find(together(rest), "hopper.store", "hopper.tma_store")[-1:]:
            found.setdefault(rest[0], comment("The epilogue", store))
    return found
