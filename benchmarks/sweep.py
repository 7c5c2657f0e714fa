"""Autotunes a matmul and an attention, to see how near the compiler's own choice comes to the best."""

from typing import NamedTuple

import click
import numpy as np

import cutile as ct
from benchmarks import kernels, report
from benchmarks.case import Case, heads, product
from cutile.runtime import driver
from cutile.runtime.arrays import empty_like
from cutile.tuning.tuned import Tuned


class Sweep(NamedTuple):
    """The first candidate is the default. `scalars` follow the inputs and the output."""

    tuned: Tuned
    cases: list[Case]
    scalars: tuple = ()

    def arguments(self, inputs):
        return *inputs, empty_like(inputs[0], (*inputs[0].shape[:-1], inputs[-1].shape[-1])), *self.scalars


def one_change(**choices):
    """The compiler's own schedule, and each that differs from it in one field."""
    return [ct.Schedule(), *(ct.Schedule(**{name: x}) for name, values in choices.items() for x in values)]


_ORDERS = one_change(depth=[3], cluster=[{}, {"M": 2}, {"N": 2}], persistent=[False], strip=[1, 4, 8, 16])
MATMULS = ct.candidates(*_ORDERS, bm=[128], bn=[256]) + [
    ct.Candidate(schedule, bm=bm, bn=bn)
    for bm, bn in [(128, 128), (128, 192), (128, 208), (256, 128), (64, 256)]
    for schedule in one_change(pingpong=[True], cluster=[{}])
]
ATTENTIONS = ct.candidates(*one_change(depth=[3], overlap=[False], persistent=[False]), bq=[128, 192], bs=[128, 64])

_SIZES = [(2048, 2048), (4096, 4096), (8192, 1024)]
SWEEPS = {
    "matmul": Sweep(ct.autotune(kernels.matmul, MATMULS), [product(n, n, k) for n, k in _SIZES]),
    "attention": Sweep(
        ct.autotune(kernels.attention, ATTENTIONS), [heads(n, 128, True) for n in (2048, 8192)], (0.09,)
    ),
}


def _random(operand):
    values = np.random.default_rng().standard_normal(operand.stored, np.float32) * operand.scale
    return ct.to_device(values.astype(operand.dtype.numpy))


def sweep_case(sweep, case):
    trials = sweep.tuned.tune(*sweep.arguments(list(case.inputs(_random, ct.to_device))))
    timed = [trial for trial in trials if trial.seconds]
    base = min(timed, key=lambda trial: sweep.tuned.candidates.index(trial.candidate)).seconds
    rows = [
        [
            repr(x.candidate),
            f"{x.seconds * 1e6:.1f} us",
            f"{case.flops / x.seconds / 1e12:.0f} TFLOP/s",
            f"{base / x.seconds:.3f}",
        ]
        for x in timed
    ]
    return report.table(rows + [[repr(x.candidate), "", "", x.dropped[:70]] for x in trials if x.dropped])


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SWEEPS)))
def main(names):
    """Sweep the named kernels, or all. Needs a GPU."""
    if reason := driver.why_no_gpu():
        raise click.ClickException(reason)
    for name in names or SWEEPS:
        for case in SWEEPS[name].cases:
            click.secho(f"\n{name} {case.label} on {driver.gpu(0).name}, relative to the default", bold=True)
            click.echo("\n".join(sweep_case(SWEEPS[name], case)))


if __name__ == "__main__":
    main()
