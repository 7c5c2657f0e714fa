"""What the library's compiled kernels show without a GPU, held against rules and against `baseline.json`."""

import json
from pathlib import Path

import click

from benchmarks import report, sass
from benchmarks.library import LIBRARY
from cutile.runtime.cache import workers
from cutile.runtime.launch import loader

BASELINE = Path(__file__).with_name("baseline.json")
SLACK = 1.05  # ptxas moves a count by a few instructions for no reason of ours


def compile_library():
    kernels = {name: call.simulated()[0] for name, call in LIBRARY.items()}
    jobs = {name: (ir.symbol, loader.source_for(ir)) for name, ir in kernels.items()}
    binaries = dict(workers.compile_all(list(jobs.values())))
    return {name: binaries[job] for name, job in jobs.items()}


def examine(name, binary):
    """A kernel's figures, and the rules that it breaks."""
    used, text = binary.resources, binary.sass
    loop = sass.steady_loop(text)
    figures = {"registers": used.registers}
    figures |= {"steady loop": len(loop)} if loop else {"instructions": len(sass.read(text)[0])}
    exposed = sass.exposed_exponentials(loop) if name.startswith("attention") else 0
    rules = {
        f"it spills {used.spill_store_bytes} bytes": used.spills,
        f"it has a stack frame of {used.stack_bytes} bytes": used.stack_bytes,
        "ptxas serialises its wgmma": used.serialised_wgmma,
        "ptxas ignores its setmaxnreg": used.ignored_setmaxnreg,
        f"{exposed} of its exponentials are not between the two waits": exposed,
    }
    return figures, [rule for rule, broken in rules.items() if broken] + sass.intruders(loop)


def regressions(figures, before):
    return [
        f"{what} went from {before.get(what, 'none')} to {count}"
        for what, count in figures.items()
        if count > before.get(what, 0) * SLACK
    ]


@click.command()
@click.option("--refresh", is_flag=True, help="Make these figures the baseline.")
def main(refresh):
    """Print the figures of each of the library's kernels, and fail on a broken rule or a regression."""
    found = {name: examine(name, binary) for name, binary in compile_library().items()}
    if refresh:
        lines = [f"  {json.dumps(name)}: {json.dumps(figures)}" for name, (figures, _) in found.items()]
        BASELINE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    baseline, rows = json.loads(BASELINE.read_text()), []
    for name, (figures, broken) in found.items():
        faults = broken + regressions(figures, baseline.get(name, {}))
        rows.append([name, *(f"{what} {count}" for what, count in figures.items()), "; ".join(faults)])
    click.echo("\n".join(report.table(rows)))
    raise SystemExit(any(row[-1] for row in rows))


if __name__ == "__main__":
    main()
