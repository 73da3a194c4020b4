"""Results go to stdout and progress to stderr. Text from users or DICOM stays text."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

    from dicomnode.maintenance.status import NodeStatus
    from retrieval.progress import ProgressCallback


def strip_control_characters(value: object) -> str:
    """Return `value` as text, with spaces for the characters that a terminal would interpret."""
    return "".join(c if c.isprintable() else " " for c in str(value))


def format_count(count: int, noun: str) -> str:
    """Return "1 study" or "2 studies"."""
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{count} {noun if count == 1 else plural}"


def print_line(line: object = "") -> None:
    print(strip_control_characters(line), flush=True)


def print_lines(lines: Iterable[object], prefix: str = "") -> None:
    for line in lines:
        print_line(f"{prefix}{line}")


def print_case_counts(status: NodeStatus) -> None:
    lesions = format_count(status.lesions, "lesion")
    petcts = format_count(status.petct_studies, "PET-CT study")
    print_line(f"The node holds {lesions} and {petcts}.")
    if status.problems:
        print_line(f"Problems: {len(status.problems)}. `dicomnode status` lists them.")


def print_json(value: object) -> None:
    json.dump(value, sys.stdout, indent=2, allow_nan=False)
    print()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], prefix: str = "") -> None:
    """Print aligned columns. Nothing is wrapped or cut, so that a UID can be copied."""
    lines = [[strip_control_characters(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(prefix + "  ".join(map(str.ljust, line, widths, strict=True)).rstrip(), flush=True)


def print_listing[T](
    items: Sequence[T],
    json_key: str | None,
    header: Sequence[str],
    get_cells: Callable[[T], Sequence[object]],
    empty_message: str,
) -> None:
    """Print dataclasses as JSON under `json_key`, or if that is None as a table."""
    if json_key:
        print_json({json_key: [vars(item) for item in items]})
    elif items:
        print_table(header, map(get_cells, items))
    else:
        print_line(empty_message)


def create_progress_bars() -> Progress:
    """Return progress bars with counts and time left, to use in a `with` block."""
    from rich import progress as bars
    from rich.console import Console

    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
    )


@contextmanager
def show_progress(
    *, transient: bool = False, terminal_only: bool = False
) -> Iterator[ProgressCallback]:
    """Yield a callback that shows a bar per stage. If `transient`, finished bars are removed."""
    tasks: dict[str, TaskID] = {}

    def update(stage: str, done: int, total: int | None) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage, total=total)
        bars.update(tasks[stage], completed=done, total=total)
        if done == total and transient:
            bars.remove_task(tasks.pop(stage))

    with create_progress_bars() as bars:
        bars.live.transient = transient
        bars.disable = terminal_only and not bars.console.is_terminal
        yield update
