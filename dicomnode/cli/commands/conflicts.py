from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dicomnode.cli.environment import get_local_actor, load_node_settings, open_node_store
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import format_count, print_json, print_line, print_listing

if TYPE_CHECKING:
    from dicomnode.maintenance.resolution import ConflictDecision


command = typer.Typer(help="Resolve objects that contradict what is stored.", rich_markup_mode=None)

ConflictId = Annotated[str, typer.Argument(metavar="ID", help="As `conflicts list` shows it.")]


@command.command("list")
def list_conflicts(config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """List the conflicts, one for each study and cause."""
    from dicomnode.storage import conflicts

    with open_node_store(config) as store, store.read() as txn:
        rows = conflicts.list_conflicts(txn)
    print_listing(
        rows,
        "conflicts" if as_json else None,
        ("Conflict", "Study", "Objects", "From", "Stored patient", "Their patient", "Cause"),
        lambda row: (
            *(row.id, row.study, len(row.instances), ", ".join(row.senders)),
            *(row.stored_patient_id, ", ".join(row.claimed_patient_ids)),
            conflicts.CONFLICT_MESSAGES[row.cause],
        ),
        "No conflicts.",
    )


@command.command("accept")
def accept_conflict(
    conflict_id: ConflictId, config: ConfigOption = None, as_json: JsonOption = False
) -> None:
    """Believe the new objects: they replace what they contradict, the study's patient included."""
    _resolve_conflict(conflict_id, "accept", config, as_json)


@command.command("discard")
def discard_conflict(
    conflict_id: ConflictId, config: ConfigOption = None, as_json: JsonOption = False
) -> None:
    """Believe what is stored, and delete the quarantined objects."""
    _resolve_conflict(conflict_id, "discard", config, as_json)


def _resolve_conflict(
    conflict_id: str, decision: ConflictDecision, config: Path | None, as_json: bool
) -> None:
    from dicomnode.cli.session import open_indexing_node, wait_with_progress
    from dicomnode.maintenance.resolution import resolve_conflict
    from dicomnode.storage.job_queue import JOBS

    with open_indexing_node(load_node_settings(config, must_exist=True)) as (node, pipeline):
        conflict = resolve_conflict(node, conflict_id, decision, get_local_actor())
        wait_with_progress(
            node, pipeline, "Deleting files", lambda txn: len(JOBS.list_by_prefix(txn, "discard "))
        )
    if as_json:
        print_json({"decision": decision, "conflict": vars(conflict)})
    else:
        verb = "Accepted" if decision == "accept" else "Discarded"
        objects = format_count(len(conflict.instances), "object")
        print_line(f"{verb} {objects} of study {conflict.study}.")
