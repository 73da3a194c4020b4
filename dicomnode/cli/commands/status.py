import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from dicomnode.cli.environment import is_data_directory
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import print_json, print_lines, print_table

if TYPE_CHECKING:
    from dicomnode.maintenance.status import DiskStatus


def command(
    config: ConfigOption = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also list what was passed over, and how it was read.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what the node holds, what it has yet to do, and its problems."""
    from dicomnode.maintenance.status import NodeStatus, get_status
    from dicomnode.settings import load_settings
    from dicomnode.storage.migrations import open_store

    directory = load_settings(config).data
    if is_data_directory(directory):
        with open_store(directory) as store:
            status = get_status(store)
    else:  # opening a store would create the directory
        print(f"There is no data directory at {directory} yet; is --config right?", file=sys.stderr)
        status = NodeStatus(str(directory))
    if as_json:
        print_json(asdict(status))
        return
    rows = [
        ("Serving", "yes" if status.serving else "no"),
        ("Studies", status.studies),
        ("Instances", status.instances),
        ("Lesions", status.lesions),
        *([("Unconfirmed detections", status.detections)] if status.detections else []),
        ("PET-CT studies", status.petct_studies),
        *([("Reports", status.reports)] if status.reports else []),
        *([("Findings to review", status.reports_to_review)] if status.reports_to_review else []),
        ("Methods", ", ".join(status.methods).upper() or "none yet"),
        ("Pending", status.pending),
        *([("Answers to send", status.outbox)] if status.outbox else []),
        *([("To reindex", status.reindexing)] if status.reindexing else []),
        *([("Disk", _format_disk(status.disk))] if status.disk else []),
        ("Problems", len(status.problems)),
    ]
    print_table(("Data", status.data), rows)
    if everything:
        _print_section("Passed over, or read specially", status.passed_over)
    _print_section("Problems", status.problems)


def _format_disk(disk: DiskStatus) -> str:
    if disk.full_on:
        projection = f"full on {disk.full_on} at {disk.growth_gb_per_day:g} GB a day"
    elif disk.growth_gb_per_day is None:
        projection = "when it will be full is projected after an hour"
    else:
        projection = "not full within a century"
    return f"{disk.used_gb:g} GB used, {disk.free_gb:g} GB free; {projection}"


def _print_section(title: str, lines: list[str]) -> None:
    if lines:
        print_lines(["", f"{title}:", *(f"  {line}" for line in lines)])
