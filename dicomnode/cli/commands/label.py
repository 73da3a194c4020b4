from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from dicomnode.cli.environment import get_local_actor, load_node_settings
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import format_count, print_json, print_line, print_lines


def command(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="CSV or Excel, with a column 'diagnosis', and 'accession', 'study' or 'lesion', "
            "or 'mrn', 'date' and 'site'.",
        ),
    ],
    config: ConfigOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Match, but change nothing.")] = False,
    replace_answers: Annotated[
        bool,
        typer.Option(
            "--replace-answers", help="Replace the sent answers that show a former label."
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Give stored studies and lesions their confirmed diagnoses."""
    from dicomnode.cli import delivery
    from dicomnode.labels.label_file import import_label_file
    from dicomnode.routing.listing import create_outbox_row
    from dicomnode.storage.migrations import open_store
    from dicomnode.storage.outbox import get_delivery

    settings = load_node_settings(config)
    with open_store(settings.data) as store:
        result = import_label_file(store, file, get_local_actor(), dry_run)
        with store.read() as txn:
            numbers = result.outdated_answers
            outdated = [create_outbox_row(txn, get_delivery(txn, number)) for number in numbers]
    is_replacing = replace_answers and not dry_run and bool(outdated)
    replacements = delivery.replace_answers(settings, numbers) if is_replacing else []
    if as_json:
        print_json(asdict(result) | {"replacements": list(map(vars, replacements))})
        delivery.raise_if_stuck(replacements)
        return
    verb = "Would label" if dry_run else "Labelled"
    studies = format_count(result.studies, "study")
    print_line(f"{verb} {studies} and {format_count(result.lesions, 'lesion')}.")
    print_lines(result.unread_sheets)
    if result.empty:
        print_line(f"Rows without a label: {result.empty}.")
    if result.unmatched:
        print_line(f"Rows that were not used: {len(result.unmatched)}.")
    print_lines(result.unmatched, "  ")
    if result.kept and not dry_run:
        print_line(f"Of these, kept and tried again as studies arrive: {result.kept}.")
    if outdated:
        print_line(f"Sent answers whose cards show a former label: {len(outdated)}.")
        delivery.print_outbox_rows(outdated, as_json)
        if is_replacing:
            print_line("Their replacements:")
            delivery.print_outbox_rows(replacements, as_json)
            delivery.raise_if_stuck(replacements)
        else:
            print_line("Repeat with --replace-answers to replace them.")
