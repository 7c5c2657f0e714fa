"""The library's kernels in an emulator's cycle model, with its counts of their traffic. None of this is a GPU's speed.

The emulator stands in for the CUDA driver, takes the settings below, and appends a line of JSON for each launch.
"""

import json
import math
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import click

from benchmarks import report
from benchmarks.library import LIBRARY, OTHERS
from cutile.grammar.nodes import axes_of
from cutile.runtime import driver

EMULATOR = "Hopper emulator"
MULTIPROCESSORS = 132
_SECTOR_BYTES = 32

# The least and the most that each ratio may be.
LIMITS = {
    "wavefronts": (0, 1.05),  # of shared memory, to the conflict-free number
    "sectors": (0, 1.05),  # bytes of the sectors that threads touch, to the bytes that they use
    "traffic": (0, 1.1),  # bytes that blocks load and store, to what the tiling demands without multicast
    "fill": (0.9, 1),  # the share of multiprocessors that get a block or, if greater, of DRAM's bandwidth in use
}


def demanded_bytes(call):
    """Each operand crosses once for every tile along the distributed axes that it lacks."""
    ir, arguments, extents = call.simulated()
    tiles = next(op for op in ir.body.ops if op.name == "tile.level")["tiles"]
    total = 0
    for value, array in zip(ir.body.arguments, arguments, strict=True):
        if hasattr(array, "shape") and array.shape:
            own = {axis.removeprefix(f"{value.name}_") for axis in value.tensor.axes}  # w_N counts stored tiles of N
            lacks = [axis for axis in tiles if not {axis, *axes_of(ir)[axis].fuses} & own]
            crossings = math.prod(math.ceil(extents[axis] / tiles[axis]) for axis in lacks)
            total += array.nbytes * crossings * call.shares.get(value.name, 1)
    return total


def ratios(call, counts):
    moved = counts["global_bytes"] + counts["bulk_load_bytes"] + counts["bulk_store_bytes"]
    unused = max(counts["global_sectors"] * _SECTOR_BYTES - counts["global_bytes"], 0)
    return {
        "wavefronts": max(counts["shared_wavefronts"], 1) / max(counts["shared_wavefronts_ideal"], 1),
        "sectors": 1 + unused / moved,
        "traffic": moved / demanded_bytes(call),
        "fill": max(min(counts["blocks"] / MULTIPROCESSORS, 1), counts["busy"]["dram"]),
    }


@contextmanager
def modelled():
    """Turns the cycle model on, and gives a function that reads the counts of each launch since it was last called."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "launches.jsonl")
        os.environ.update(HOPPER_EMU_TIMING="1", HOPPER_EMU_SMS=str(MULTIPROCESSORS), HOPPER_EMU_STATS=str(log))
        if driver.why_no_gpu() or driver.gpu(0).name != EMULATOR:
            raise click.ClickException(f'this needs a driver whose device is a "{EMULATOR}"')
        with log.open("a+") as lines:
            yield lambda: [json.loads(line) for line in lines.read().splitlines()]


def figures_of(launches):
    """The kilocycles of some launches together, and how busy they keep the tensor cores and DRAM."""
    total = sum(counts["model_cycles"] for counts in launches)
    busy = [sum(x["busy"][unit] * x["model_cycles"] for x in launches) / total for unit in ("tensor", "dram")]
    return [f"{total / 1000:.1f}", *(f"{share:.0%}" for share in busy)]


@click.command()
@click.argument("words", nargs=-1)
@click.option("--others", is_flag=True, help="Take the calls that have no limits instead.")
def main(words, others):
    """Print the calls whose names start with any of WORDS, or all, and fail on a ratio beyond its limits."""
    rows, calls = (
        [["call", "kilocycles", "tensor", "DRAM", *LIMITS, "beyond its limits"]],
        OTHERS if others else LIBRARY,
    )
    with modelled() as new_launches:
        for name in (name for name in calls if name.startswith(words or "")):
            calls[name].launch()
            launches = new_launches()
            found = {} if others else ratios(calls[name], launches[-1])
            beyond = [what for what, ratio in found.items() if not LIMITS[what][0] <= ratio <= LIMITS[what][1]]
            figures = [f"{found[what]:.2f}" if found else "" for what in LIMITS]
            rows.append([name, *figures_of(launches), *figures, ", ".join(beyond)])
    click.echo("\n".join(report.table(rows)))
    raise SystemExit(any(row[-1] for row in rows[1:]))


if __name__ == "__main__":
    main()
