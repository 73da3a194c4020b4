"""What the parts of the scaling benchmark share."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import httpx

from benchmarks.measurement import measure_median_seconds, measure_seconds
from tests.running_node import RunningNode

type Timings = Iterator[tuple[str, float]]


def measure_command(node: RunningNode, *arguments: object) -> float:
    return measure_seconds(lambda: node.run_command(*arguments))


def measure_routes(web: httpx.Client, paths: Mapping[str, str]) -> Timings:
    """Yield the median of three GET requests for each of `paths`, which are by name."""
    for work, path in paths.items():
        yield work, measure_median_seconds(lambda url: web.get(url).raise_for_status(), [path] * 3)


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path
