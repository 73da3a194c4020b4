"""One figure of a benchmark, and how figures are timed and printed."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter


@dataclass(frozen=True)
class Measurement:
    """The seconds that an operation takes, and those that a peer takes in the same run."""

    name: str
    ours_s: float
    peer: str = ""
    peer_s: float | None = None
    target: str = ""
    note: str = ""

    def __str__(self) -> str:
        peer = f"{self.peer}, {format_duration(self.peer_s)}" if self.peer_s else ""
        ratio = f"{self.peer_s / self.ours_s:.1f}×" if self.peer_s else ""
        cells = self.name, format_duration(self.ours_s), peer, ratio, self.target, self.note
        return f"| {' | '.join(cells)} |"


def format_duration(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def measure_seconds(function: Callable[[], object]) -> float:
    start = perf_counter()
    function()
    return perf_counter() - start


def measure_median_seconds(function: Callable[..., object], inputs: Iterable[object]) -> float:
    """Time `function` once on each of `inputs`, so that no result can come from a cache."""
    return statistics.median(
        measure_seconds(lambda argument=argument: function(argument)) for argument in inputs
    )


def print_measurements(rows: Iterable[Measurement]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print("| Work | Time | Peer | Ratio | Target | Note |", "|---" * 6 + "|", sep="\n")
    for row in rows:
        print(row, flush=True)
