"""Draws our speed relative to the peers on a GPU: a row for each group, a dot for each case."""

import math
import statistics
from html import escape
from pathlib import Path

import click

from benchmarks import report
from benchmarks.cases import GROUPS

_LEFT, _WIDTH, _TOP, _ROW = 330, 520, 60, 24
_TICKS = (0.25, 0.5, 1, 2, 4)
_STYLE = """
text { font: 13px sans-serif; fill: #222 } .tick { text-anchor: middle } .name { text-anchor: end }
line { stroke: #ddd } .even { stroke: #222 } .target { stroke: #222; stroke-width: 2 }
rect.ahead { fill: #8fd0b0 } rect.behind { fill: #f0b48c } circle { fill: #222; opacity: .6 }
"""


def speeds(results):
    """Each group that has results, with each case's speed relative to its fastest rival."""
    for group in GROUPS:
        if found := {x.label: speed for x in results if x.group is group and (speed := x.speed(group.rivals))}:
            yield group, found


def _x(ratio):
    return round(
        _LEFT + _WIDTH * math.log(min(max(ratio, _TICKS[0]), _TICKS[-1]) / _TICKS[0], _TICKS[-1] / _TICKS[0]), 1
    )


def _row(group, found, y):
    mean = statistics.geometric_mean(found.values())
    start, end = sorted([_x(1), _x(mean)])
    kind = "ahead" if mean >= (group.bar or 1) else "behind"
    yield f'<text class="name" x="{_LEFT - 12}" y="{y + 4}">{group.name} / {" or ".join(group.rivals)}</text>'
    yield f'<rect class="{kind}" x="{start}" y="{y - 8}" width="{end - start:.1f}" height="16"/>'
    if group.bar:
        yield f'<line class="target" x1="{_x(group.bar)}" x2="{_x(group.bar)}" y1="{y - 10}" y2="{y + 10}"/>'
    for label, speed in found.items():
        yield f'<circle cx="{_x(speed)}" cy="{y}" r="2.5"><title>{escape(label)}: {speed:.2f}</title></circle>'
    yield f'<text x="{_LEFT + _WIDTH + 12}" y="{y + 4}">{mean:.2f}×</text>'


def draw(results):
    rows = list(speeds(results))
    if not rows:
        raise click.ClickException("this run has no results from a GPU")
    bottom, title = _TOP + _ROW * len(rows), f"Speed relative to the peer on {escape(results[0].gpu)}"
    parts = [f'<text x="12" y="22">{title}: the geometric mean, each case (dots), and the bar to reach (|)</text>']
    for tick in _TICKS:
        parts.append(
            f'<line class="{"even" * (tick == 1)}" x1="{_x(tick)}" x2="{_x(tick)}" y1="44" y2="{bottom - 8}"/>'
        )
        parts.append(f'<text class="tick" x="{_x(tick)}" y="{bottom + 8}">{tick}×</text>')
    parts += [part for place, row in enumerate(rows) for part in _row(*row, _TOP + _ROW * place)]
    size = f'width="{_LEFT + _WIDTH + 70}" height="{bottom + 24}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{_STYLE}</style><rect {size} fill="white"/>'
    return "\n".join([head, *parts, "</svg>\n"])


@click.command()
@click.argument("results", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(results):
    """Write an SVG beside RESULTS, a file that `make race` or `pack/run` wrote, and print its tables."""
    found = report.load(results)
    results.with_suffix(".svg").write_text(draw(found), "utf-8")
    click.echo("\n".join([*report.by_case(found), "", *report.by_group(found)]))


if __name__ == "__main__":
    main()
