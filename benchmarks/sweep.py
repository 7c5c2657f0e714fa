"""Times one kernel under many tiles and schedules, to see how near the compiler's own choice comes to the best."""

import functools
import itertools

import click

import cutile as ct
from benchmarks import kernels, report
from benchmarks.cases import heads, own_attention, product
from cutile.runtime.arrays import empty_like


def own_matmul(a, b, *, kernel, **constants):
    kernel(a, b, c := empty_like(a, (a.shape[0], b.shape[1])), **constants)
    return c


def variants(call, kernel, tiles, schedules):
    return {
        f"{'x'.join(map(str, constants.values()))} {schedule!r}": functools.partial(
            call, kernel=kernel.with_schedule(schedule), **constants
        )
        for constants, schedule in itertools.product(tiles, schedules)
    }


def one_change(**choices):
    """The compiler's own schedule, and each that differs from it in one field."""
    return [ct.Schedule(), *(ct.Schedule(**{name: x}) for name, values in choices.items() for x in values)]


MATMUL = variants(
    own_matmul,
    kernels.matmul,
    [{"bm": 128, "bn": 256, "bk": 64}],
    one_change(depth=[3], cluster=[{}, {"M": 2}, {"N": 2}], persistent=[False], strip=[1, 4, 8, 16]),
) | variants(
    own_matmul,
    kernels.matmul,
    [{"bm": bm, "bn": bn, "bk": 64} for bm, bn in [(128, 128), (128, 192), (128, 208), (256, 128), (64, 256)]],
    one_change(pingpong=[True], cluster=[{}]),
)
ATTENTION = variants(
    own_attention,
    kernels.attention,
    [{"bq": bq, "bs": bs} for bq, bs in [(128, 128), (128, 64), (192, 128)]],
    one_change(depth=[3], overlap=[False], persistent=[False]),
)

# Each sweep's reference, peer, cases and variants.
SWEEPS = {
    "matmul": ("matmul", "cublas", [product(n, n, k) for n, k in [(2048, 2048), (4096, 4096), (8192, 1024)]], MATMUL),
    "attention": ("attention", "cudnn", [heads(2048, 128, True), heads(8192, 128, True)], ATTENTION),
}


def sweep_case(case, reference, peer, candidates):
    from benchmarks.timing import ROUNDS, Race

    race, refused = Race(case, reference), []
    race.enter_peer(peer)
    for label, function in candidates.items():
        try:
            race.enter_ours(label, function)
        except ct.TileError as error:
            refused.append([label, "", "", f"refused: {error.message[:60]}"])
    for _ in range(ROUNDS):
        race.round()
    seconds = race.medians()
    base = seconds.get(peer, min(seconds.values()))
    rows = [
        [label, f"{seconds[label] * 1e6:.1f} us", race.rate(seconds[label]), f"{base / seconds[label]:.3f}"]
        for label in sorted(seconds, key=seconds.get)
    ]
    return report.table(rows + refused)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SWEEPS)))
def main(names):
    """Sweep the named kernels, or all. Needs a GPU and PyTorch."""
    try:
        import torch

        torch.cuda.init()
    except (ImportError, AssertionError, RuntimeError) as error:
        raise click.ClickException(f"the sweep needs PyTorch with a GPU: {error}") from None
    for name in names or SWEEPS:
        reference, peer, cases, candidates = SWEEPS[name]
        for case in cases:
            click.secho(f"\n{name} {case.label} on {torch.cuda.get_device_name()}, relative to {peer}", bold=True)
            click.echo("\n".join(sweep_case(case, reference, peer, candidates)))


if __name__ == "__main__":
    main()
