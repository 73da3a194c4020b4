import sys
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from dicomnode.cli.environment import get_local_actor, load_node_settings
from dicomnode.cli.options import ConfigOption, JsonOption, PatientIds, StudyNames
from dicomnode.cli.output import format_count, print_json, print_line, print_table, show_progress
from retrieval.errors import InputError

if TYPE_CHECKING:
    from dicomnode.maintenance.forget import ForgetResult


def command(
    patient: PatientIds = None,
    study: StudyNames = None,
    report: Annotated[
        list[int] | None, typer.Option(metavar="NUMBER", help="A report that `forget` has listed.")
    ] = None,
    issuer: Annotated[
        str | None, typer.Option(help="IssuerOfPatientID, where patients share an ID.")
    ] = None,
    birth_date: Annotated[
        datetime | None,
        typer.Option(
            formats=["%Y-%m-%d", "%Y%m%d"],
            metavar="YYYY-MM-DD",
            help="Where patients share an ID and an issuer.",
        ),
    ] = None,
    no_exclude: Annotated[
        bool, typer.Option("--no-exclude", help="Store them again if they are sent or fetched.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask on a terminal.")] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove patients or studies for good, and list the answers that peers already hold."""
    from dicomnode.maintenance import forget
    from dicomnode.node import Node

    if not (patient or study or report):
        raise InputError("say whom to forget: --patient ID or --study UID")
    settings = load_node_settings(config, must_exist=True)
    with Node(settings) as node:
        born = f"{birth_date:%Y%m%d}" if birth_date else ""
        selection = patient or [], study or [], issuer, born, report or []
        targets = forget.select_for_erasure(node.store, *selection)
        if targets.unmatched_names and not forget.is_forget_unfinished(node.store):
            message = f"nothing is stored of {targets.unmatched_names[0]}; nothing was removed"
            if targets.review_uids:
                message += f"; these studies may be theirs: {', '.join(targets.review_uids)}"
            raise InputError(message)
        if sys.stdin.isatty() and not yes:
            scope = _format_scope(
                len(targets.study_uids), targets.instance_count, len(targets.report_ids)
            )
            typer.confirm(f"Remove {scope} for good?", abort=True, err=True)
        if not no_exclude:
            forget.exclude_erased_subjects(node.store, targets)
            targets = forget.select_for_erasure(node.store, *selection)  # with new arrivals
        with show_progress() as progress:
            progress("Forgetting", 0, 1)
            result = forget.forget_selection(node, targets, get_local_actor())
            progress("Forgetting", 1, 1)
    report_ids = sorted(targets.review_report_ids)
    if as_json:
        print_json(asdict(result) | {"review": targets.review_uids, "review_reports": report_ids})
    else:
        _print_result(result, not no_exclude, targets.review_uids, report_ids)
    if problems := node.store.spool.list_problems():
        raise InputError(f"an image that may be theirs too is not erased: {problems[0]}")


def _print_result(
    result: ForgetResult, is_excluded: bool, review_uids: Sequence[str], report_ids: Sequence[int]
) -> None:
    print_line(f"Forgot {_format_scope(len(result.studies), result.instances, result.reports)}.")
    if is_excluded:
        print_line("They are on the exclusion list, and will not be stored again.")
    for uid in review_uids:
        print_line(f"Study {uid} may be theirs too, and stays. If it is, forget it with --study.")
    for number in report_ids:
        print_line(
            f"Report {number} may be theirs too, and stays. If it is, forget it with --report."
        )
    if result.sent:
        print_line(
            "Peers hold these objects, which are about them or show them. Delete each there:"
        )
        rows = (
            (sent.peer, sent.when, sent.study, kind, uid)
            for sent in result.sent
            for kind, uids in (
                ("KOS", [sent.kos]),
                ("Card", sent.cards),
                ("SR or SEG", sent.measurements),
            )
            for uid in uids
        )
        print_table(("Peer", "Sent", "Filed in study", "Object", "SOP Instance UID"), rows)
    for uid in result.referring:
        print_line(f"Object {uid} is filed in another study and stays, though it refers to them.")


def _format_scope(study_count: int, object_count: int, report_count: int) -> str:
    scope = f"{format_count(study_count, 'study')} with {format_count(object_count, 'object')}"
    return f"{scope}, and {format_count(report_count, 'report')}" if report_count else scope
