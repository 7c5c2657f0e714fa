"""Races each group of cases against its peers on a GPU, headline groups first, and saves each result as it comes.

Each group has a process and a time limit of its own, so a kernel that faults or hangs costs only the rest of its group.
"""

import multiprocessing
import os
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path

import click

from benchmarks import peers, report, timing
from benchmarks.cases import GROUPS, REHEARSAL_EXTENT
from benchmarks.references import REFERENCES


def in_processes(jobs, seconds):
    """Runs jobs side by side, and says whether all of them succeeded in time. This process must not have used CUDA."""
    processes = [multiprocessing.get_context("fork").Process(target=job, args=args) for job, *args in jobs]
    deadline = time.monotonic() + seconds
    for process in processes:
        process.start()
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()
    return not any(process.exitcode for process in processes)


def compile_peers(work):
    for group, case, name in work:
        inputs = timing.random_inputs(case, "cuda")
        getattr(peers, name)(REFERENCES[group.reference], *inputs, **case.options)(*inputs)


def compile_peers_in_parallel(groups, seconds):
    """Fills Triton's and Inductor's caches on every core, while nothing is being timed."""
    work = [
        (g, case, name) for g in groups for name in g.rivals + g.also if name in peers.COMPILING for case in g.cases
    ]
    work = [job for job in work if job[2] != "triton" or job[1] in (job[0].cases[0], job[0].cases[-1])]
    cores = min(len(os.sched_getaffinity(0)), len(work))
    in_processes([(compile_peers, work[core::cores]) for core in range(cores)], seconds)


def race(group, path, rounds):
    failed = False
    for case in group.cases:
        try:
            contest = timing.Race(group, case)
            for _ in range(rounds):
                contest.round()
            report.save(path, contest.result())
            del contest
        except Exception as error:
            click.echo(f"{group.name} {case.label} failed: {''.join(traceback.format_exception(error, limit=-2))}")
            failed = True
    sys.exit(failed)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([group.name for group in GROUPS]))
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), required=True, help="Add results to this file.")
@click.option("--seconds", default=480, show_default=True, help="The time limit of the whole run.")
@click.option("--group-seconds", default=60, show_default=True, help="The time limit of each group.")
@click.option("--rehearse", is_flag=True, help="Take one shrunken case of each group, as an emulator can.")
def main(names, out, seconds, group_seconds, rehearse):
    """Race the named groups, or all."""
    deadline, unfinished = time.monotonic() + seconds, []
    groups = [group for group in GROUPS if group.name in names or not names]
    if rehearse:
        groups = [replace(group, cases=[group.cases[0].shrunk(REHEARSAL_EXTENT)]) for group in groups]
        peers.MOST_CALLS = 2
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    out.parent.mkdir(parents=True, exist_ok=True)
    compile_peers_in_parallel(groups, min(group_seconds, seconds / 4))
    for group in groups:
        started = time.monotonic()
        job, limit = (race, group, out, 1 if rehearse else timing.ROUNDS), min(group_seconds, deadline - started)
        if limit <= 0 or not in_processes([job], limit):
            unfinished.append(group.name)
        click.echo(f"{group.name}: {time.monotonic() - started:.0f} s")
    if out.exists():
        click.echo("\n".join(report.by_group(report.load(out))))
    if unfinished:
        raise click.ClickException(f"these groups failed or ran out of time: {', '.join(unfinished)}")


if __name__ == "__main__":
    main()
