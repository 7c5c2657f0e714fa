"""Writes docs/ops.md from the ops' declarations: `python docs/generate_ops.py`."""

import inspect
from pathlib import Path

from cutile.grammar.declare import Declaration
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.validity import describe

PAGE = Path(__file__).with_name("ops.md")

INTRODUCTION = """\
# Ops

Every op of the [IR](ir.md). `python docs/generate_ops.py` writes this page from the declarations in
`grammar/dialects/`.

An operand or attribute marked `?` may be left out, and an operand marked `*` stands for any number. An op shown with
`: type` must state its result type; any other may leave it to be inferred."""

EFFECTS = {
    "pure": "",
    "read": "Reads memory, and is removed if its result is unused.",
    "write": "Has an effect, so it is never removed or reordered.",
    "body": "Has the effects of the ops inside it.",
}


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
    parts = [f"### `{op.name}`", f"    {' '.join(form)}", inspect.cleandoc(op.doc), EFFECTS[op.effect], table]
    return "\n\n".join(filter(None, parts))


def pointwise_table() -> str:
    rows = [
        f"| `math.{name} ({', '.join(DECLARATIONS[f'math.{name}'].operands)})` | {', '.join(row.kinds)} "
        f"| {'bool' if row.tests else 'the same'} |"
        for name, row in POINTWISE.items()
    ]
    introduction = "These act on each element. Their operands share one element type, and broadcast by axis name."
    return "\n".join([introduction, "", "| op | element types | result |", "|---|---|---|", *rows])


def render() -> str:
    tabled = {f"math.{name}" for name in POINTWISE}
    parts = [INTRODUCTION]
    for dialect in dict.fromkeys(["tile", "math", "stage", *(name.split(".")[0] for name in DECLARATIONS)]):
        ops = [op for name, op in DECLARATIONS.items() if name.startswith(f"{dialect}.") and name not in tabled]
        parts += [f"## The `{dialect}` dialect"] if ops else []
        parts += [pointwise_table()] if dialect == "math" else []
        parts += map(section, ops)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
