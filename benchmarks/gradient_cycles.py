"""Backward passes in an emulator's cycle model, summed over their launches. None of this is a GPU's speed."""

import os
from unittest import mock

import click

from benchmarks import cycles, report, timing
from benchmarks.gradient_cases import MODELLED, Backward
from cutile.gradients import calling

_DRAM_BYTES = 13 * cycles.MULTIPROCESSORS  # in a cycle of the model


def figures(function, case, new_launches):
    """The arrays that PyTorch fills with zeros count at DRAM's rate."""
    inputs, backward = timing.random_inputs(case, "cuda"), Backward(function)
    with mock.patch.dict(os.environ, HOPPER_EMU_SKIP="1"):
        case.run(backward.forward, *inputs)
    new_launches()
    with mock.patch.object(calling, "filled", wraps=calling.filled) as filled:
        case.run(backward, *inputs)
    fills = [call.args[0].nbytes / _DRAM_BYTES for call in filled.call_args_list]
    launches = new_launches() + [{"model_cycles": count, "busy": {"tensor": 0, "dram": 1}} for count in fills]
    return [*cycles.figures_of(launches), " + ".join(f"{x['model_cycles'] / 1000:.1f}" for x in launches)]


@click.command()
@click.argument("words", nargs=-1)
def main(words):
    """Print the calls whose names start with any of WORDS, or all."""
    with cycles.modelled() as new_launches:
        rows = [
            [name, *figures(*call, new_launches)] for name, call in MODELLED.items() if name.startswith(words or "")
        ]
    click.echo("\n".join(report.table([["call", "kilocycles", "tensor", "DRAM", "launches and fills"], *rows])))


if __name__ == "__main__":
    main()
