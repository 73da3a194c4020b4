import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

import typer

from dicomnode.cli.environment import audit_action, get_local_actor, open_node_store
from dicomnode.cli.options import ConfigOption, JsonOption, PatientIds, StudyNames
from dicomnode.cli.output import format_count, print_json, print_line, print_lines, print_listing
from retrieval.errors import InputError

if TYPE_CHECKING:
    from dicomnode.maintenance.exclusions import ExclusionRow


command = typer.Typer(
    help="Keep patients and studies out of the hits, or out of the node.", rich_markup_mode=None
)

IssuerOption = Annotated[str, typer.Option(help="IssuerOfPatientID, where patients share an ID.")]


@command.command("add")
def add_entries(
    patient: PatientIds = None,
    study: StudyNames = None,
    issuer: IssuerOption = "",
    never_stored: Annotated[
        bool, typer.Option("--never-stored", help="Also refuse to store their objects.")
    ] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Never show these patients or studies as a hit, and never train on them."""
    from dicomnode.maintenance import exclusions

    if not patient and not study:
        raise InputError("say whom to exclude: --patient ID or --study UID")
    level: Final = "never-stored" if never_stored else "never-hit"
    with open_node_store(config) as store:
        actor = get_local_actor()
        entries = exclusions.add_exclusions(store, patient or [], study or [], issuer, level, actor)
        rows = exclusions.list_exclusion_rows(store, entries)
    _print_rows(rows, as_json)


@command.command("remove")
def remove_entries(
    patient: PatientIds = None,
    study: StudyNames = None,
    issuer: IssuerOption = "",
    entry: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="As `exclude list` shows it.")
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Lift entries of any origin, and list those that were lifted."""
    from dicomnode.maintenance.exclusions import remove_exclusions

    if not patient and not study and not entry:
        raise InputError("say what to lift: --patient ID, --study UID or --entry ID")
    with open_node_store(config) as store:
        actor = get_local_actor()
        rows = remove_exclusions(store, patient or [], study or [], issuer, entry or [], actor)
    if as_json:
        _print_rows(rows, as_json)
    else:
        entry_ids = ", ".join(row.id for row in rows)
        print_line(f"Lifted {format_count(len(rows), 'entry')}: {entry_ids}.")


@command.command("list")
def list_entries(config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """List the entries, each with the stored studies that it covers."""
    from dicomnode.maintenance.exclusions import list_exclusion_rows

    with open_node_store(config) as store:
        _print_rows(list_exclusion_rows(store), as_json)


@command.command("sync")
def sync_entries(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="CSV or Excel, with a column 'patient id' or 'mrn'."),
    ],
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Lift earlier opt-outs that the file lacks.")
    ] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Exclude everyone on the hospital's opt-out list as never a hit."""
    from dicomnode.maintenance import exclusions

    with open_node_store(config) as store:
        result = exclusions.sync_opt_outs(store, file, get_local_actor())
        absent_count = len(result.absent)
        prompt = f"The file lacks {format_count(absent_count, 'earlier opt-out')}. Lift them?"
        lifted_count = 0
        can_lift = absent_count and not result.unread_sheets
        if can_lift and (yes or (sys.stdin.isatty() and typer.confirm(prompt, err=True))):
            lifted = exclusions.delete_exclusion_entries(store, result.absent, get_local_actor())
            lifted_count = len(lifted)
        rows = exclusions.list_exclusion_rows(store)
    study_count = len({uid for row in rows if row.origin == "sync" for uid in row.studies})
    kept_count = absent_count - lifted_count
    if as_json:
        counts = {"patients": result.patient_count, "added": result.added_count}
        counts |= {"studies": study_count, "lifted": lifted_count, "not_lifted": kept_count}
        print_json({**counts, "warnings": result.warnings})
    else:
        patients = format_count(result.patient_count, "patient")
        print_line(f"The file holds {patients}: {result.added_count} added, {lifted_count} lifted.")
        print_line(f"Stored studies that opt-outs cover: {study_count}.")
        if kept_count:
            print_line(
                f"Earlier opt-outs that it lacks, and that stay: {kept_count}. --yes lifts them."
            )
        print_lines(result.warnings)
    if result.unread_sheets:
        raise InputError(f"opt-outs may be missing, so none was lifted: {result.unread_sheets[0]}")


@command.command("merge")
def merge_entries(
    directory: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="The data directory that a restore replaced.")
    ],
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add the entries of another copy of this node's data directory."""

    with open_node_store(config) as store:
        added_count = store.exclusions.merge_from(directory)
        audit_action(store, "exclude", merged=added_count)
    if as_json:
        print_json({"added": added_count})
    else:
        print_line(f"Added {format_count(added_count, 'entry')}.")


def _print_rows(rows: list[ExclusionRow], as_json: bool) -> None:
    print_listing(
        rows,
        "exclusions" if as_json else None,
        ("Entry", "Of a", "Level", "Origin", "Added", "Stored studies"),
        lambda r: (r.id, r.scope, r.level, r.origin, r.added, " ".join(r.studies) or "none"),
        "The exclusion list is empty.",
    )
    if not as_json and any(row.level == "never-stored" and row.studies for row in rows):
        print_line(
            "Studies that are already stored are never a hit. `dicomnode forget` erases them."
        )
