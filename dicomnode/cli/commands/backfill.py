from typing import Annotated

import typer

from dicomnode.cli.environment import audit_action
from dicomnode.cli.options import ConfigOption, JsonOption
from retrieval.errors import InputError, ReportableError


def command(
    source: Annotated[str, typer.Argument(help="A peer's AE title, or a directory.")],
    config: ConfigOption = None,
    first: Annotated[
        str | None, typer.Option("--from", metavar="DATE", help="A year, month or day.")
    ] = None,
    last: Annotated[
        str | None, typer.Option("--to", metavar="DATE", help="Included. [default: today]")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(min=0, metavar="N", help="Objects a second; 0 for no limit.")
    ] = None,
    hours: Annotated[
        str | None, typer.Option(metavar="SPANS", help="When to work: '19:00-06:00, weekends'.")
    ] = None,
    answer: Annotated[bool, typer.Option("--answer", help="Let rules send answers.")] = False,
    survey: Annotated[
        bool, typer.Option("--survey", help="Only predict cases, time and disk. Stores nothing.")
    ] = False,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Index on this Dask cluster.")
    ] = None,
    unencrypted: Annotated[
        bool, typer.Option("--unencrypted", help="Allow a remote cluster without TLS.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Index an archive's chest CTs, marked studies and PET-CTs. Run it again after a stop."""
    import os

    from dicomnode.backfill.arguments import parse_backfill_request
    from dicomnode.settings import load_settings
    from dicomnode.settings.sections import WorkingHours

    settings = load_settings(config)
    request = parse_backfill_request(settings, source, first, last)
    if rate is None:
        rate = settings.backfill.rate if request.source in settings.peers else 0
    if not rate < float("inf"):
        raise InputError("--rate must be a number; 0 is no limit")
    working_hours = WorkingHours.parse(settings.backfill.hours if hours is None else hours)

    from dicomnode.backfill.runner import run_backfill
    from dicomnode.backfill.survey import survey_archive
    from dicomnode.backfill.throttle import Throttle
    from dicomnode.cli.backfill_report import print_backfill_report, print_survey
    from dicomnode.cli.stages import show_stage_progress
    from dicomnode.indexing.pipeline import BULK_NICENESS
    from dicomnode.maintenance.status import get_status
    from dicomnode.node import Node

    os.nice(BULK_NICENESS)
    if survey:
        with Node(settings) as node, show_stage_progress() as stages:
            audit_action(node.store, "survey", first=str(request.first), last=str(request.last))
            result = survey_archive(node, request, Throttle(rate, working_hours), stages.update)
        print_survey(result, as_json)
        return
    with Node(settings) as node, show_stage_progress() as stages:
        audit_action(node.store, "backfill", first=str(request.first), last=str(request.last))
        throttle = Throttle(rate, working_hours, report_wait=stages.set_wait_reason)
        run = run_backfill(
            node,
            request,
            throttle,
            stages.update,
            answer=answer,
            scheduler=scheduler,
            unencrypted=unencrypted,
        )
        status = get_status(node.store)
    print_backfill_report(run, status, as_json)
    if run.failure_count:
        raise ReportableError(f"failures: {run.failure_count}. Run this again to retry them")
