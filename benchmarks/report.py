"""Results from a GPU, the file that keeps them, and the tables that end a run."""

import json
import statistics
from datetime import date
from typing import NamedTuple

from benchmarks.case import Group
from benchmarks.cases import GROUPS


class Result(NamedTuple):
    """One case's median seconds by contender, ours being "cutile"."""

    group: Group
    label: str
    seconds: dict[str, float]
    rate: str
    absent: dict[str, str]
    gpu: str

    def speed(self, peers):
        """Ours relative to the fastest of some peers, or None if none of them ran."""
        times = [self.seconds[peer] for peer in peers if peer in self.seconds]
        return min(times) / self.seconds["cutile"] if times else None


def save(path, result):
    """Appends a line of JSON."""
    fields = result._asdict() | {"group": result.group.name, "date": str(date.today())}
    fields["seconds"] = {name: float(f"{seconds:.4g}") for name, seconds in result.seconds.items()}
    with path.open("a") as file:
        print(json.dumps(fields), file=file)


def load(path):
    """The last result of each case."""
    groups, lines = {group.name: group for group in GROUPS}, map(json.loads, path.read_bytes().splitlines())
    last = {(x["group"], x["label"]): x for x in lines}.values()
    return [Result(groups[x["group"]], *(x[field] for field in Result._fields[1:])) for x in last]


def table(rows):
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(max(map(len, rows)))]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip() for row in rows]


def verdict(figure, bar, goal):
    """Whether greater or less is better follows from the order of the bar and the goal."""
    sign = 1 if goal > bar else -1
    return "goal" if sign * figure >= sign * goal else "bar" if sign * figure >= sign * bar else "MISSED"


def by_case(results):
    rows = [["group", "case", "cutile", "", "speed relative to each peer"]]
    for result in results:
        speeds = [f"{peer} {result.speed([peer]):.2f}" for peer in result.seconds if peer != "cutile"]
        speeds += [f"{peer} failed ({reason})" for peer, reason in result.absent.items()]
        microseconds = f"{result.seconds['cutile'] * 1e6:.1f} us"
        rows.append([result.group.name, result.label, microseconds, result.rate, ", ".join(speeds)])
    return table(rows)


def by_group(results):
    rows = [["group", "peer", "cases", "mean", "worst", "at", "bar", "goal", "reached"]]
    for group in {result.group.name: result.group for result in results}.values():
        for peers in (group.rivals, *([peer] for peer in group.also)):
            speeds = {x.label: speed for x in results if x.group is group and (speed := x.speed(peers))}
            row = [group.name, " or ".join(peers), f"{len(speeds)}/{len(group.cases)}"]
            if speeds:
                mean, worst = statistics.geometric_mean(speeds.values()), min(speeds, key=speeds.get)
                row += [f"{mean:.3f}", f"{speeds[worst]:.3f}", worst]
                if peers is group.rivals and group.bar:
                    row += [f"{group.bar:.2f}", f"{group.goal:.2f}", verdict(mean, group.bar, group.goal)]
            rows.append(row)
    return table(rows)
