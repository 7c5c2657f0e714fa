"""Writes docs/ops.md from the ops' declarations: `python docs/generate_ops.py`."""

import inspect
from pathlib import Path

from cutile.grammar.declare import PHASES, TRAITS, Declaration
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.phases import is_legal
from cutile.grammar.validity import describe

PAGE = Path(__file__).with_name("ops.md")

INTRODUCTION = """\
# Ops

Every op of the [IR](ir.md). `python docs/generate_ops.py` writes this page from the declarations in
`grammar/dialects/`.

An operand or attribute marked `?` may be left out, and an operand marked `*` stands for any number. An op shown with
`: type` must state its result type; any other may leave it to be inferred.

Each op is legal in some of the [phases](compiler.md#the-phases) of lowering, and has traits that passes ask about."""

EFFECTS = {
    "pure": "",
    "read": "Reads memory, and is removed if its result is unused.",
    "write": "Has an effect, so it is never removed or reordered.",
    "body": "Has the effects of the ops inside it.",
}


def facts(op: Declaration) -> str:
    phases = [phase for phase in PHASES if is_legal(op, phase)]
    span = " to ".join(f"`{phase}`" for phase in dict.fromkeys(phases[:1] + phases[-1:]))
    traits = f" Traits: {', '.join(sorted(op.traits))}." if op.traits else ""
    return (f"Phases: {span}." if span else f"Only on the way to the phase `{op.since}`.") + traits


def section(op: Declaration) -> str:
    form = [op.name]
    if op.operands:
        form.append(f"({', '.join(op.operands)})")
    if op.attributes:
        form.append(f"[{', '.join(op.attributes)}]")
    if op.typed:
        form.append(": type")
    form += [f"{{ ^{label}: ... }}" for label in op.bodies]
    rows = [f"| `{name}` | {describe(annotation)} |" for name, annotation in op.attributes.items()]
    table = "\n".join(["| attribute | value |", "|---|---|", *rows]) if rows else ""
    parts = [
        f"### `{op.name}`",
        f"    {' '.join(form)}",
        inspect.cleandoc(op.doc),
        f"{facts(op)} {EFFECTS[op.effect]}".strip(),
        table,
    ]
    return "\n\n".join(filter(None, parts))


def pointwise_table() -> str:
    rows = [
        f"| `math.{name} ({', '.join(DECLARATIONS[f'math.{name}'].operands)})` | {', '.join(row.kinds)} "
        f"| {'bool' if row.tests else 'the same'} | {', '.join(sorted(row.traits.split()))} |"
        for name, row in POINTWISE.items()
    ]
    introduction = "These act on each element. Their operands share one element type, and broadcast by axis name."
    introduction += "\nAll are legal in every phase, and are pointwise, fillable and in_registers."
    return "\n".join([introduction, "", "| op | element types | result | further traits |", "|---|---|---|---|", *rows])


def render() -> str:
    tabled = {f"math.{name}" for name in POINTWISE}
    traits = ["| trait | says of an op that |", "|---|---|", *(f"| {name} | {says} |" for name, says in TRAITS.items())]
    parts = [INTRODUCTION, "\n".join(traits)]
    for dialect in dict.fromkeys(["tile", "math", "stage", *(name.split(".")[0] for name in DECLARATIONS)]):
        ops = [op for name, op in DECLARATIONS.items() if name.startswith(f"{dialect}.") and name not in tabled]
        parts += [f"## The `{dialect}` dialect"] if ops else []
        parts += [pointwise_table()] if dialect == "math" else []
        parts += map(section, ops)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
