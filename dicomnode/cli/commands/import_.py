from pathlib import Path
from typing import Annotated

import typer

from dicomnode.cli.environment import audit_action
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import (
    print_case_counts,
    print_json,
    print_line,
    print_lines,
    show_progress,
)
from retrieval.errors import InputError
from retrieval.progress import track_items

_REPORT_COUNTS = (
    "Reports: {stored} stored, {repeats} already known, {excluded} on the exclusion list. "
    "Patient merges: {merges}."
)
_CALIPER_COUNTS = (
    "Calipers: {calipers}, of which {waiting_calipers} wait for their images; "
    "`dicomnode backfill` fetches those."
)


def command(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or directories.")],
    config: ConfigOption = None,
    answer: Annotated[bool, typer.Option("--answer", help="Let rules send answers.")] = False,
    collection: Annotated[
        str, typer.Option(metavar="NAME", help="Names NIfTI cases. [default: as their manifest]")
    ] = "",
    labelled_by: Annotated[
        str, typer.Option(metavar="TEXT", help="Whose labels the collection has.")
    ] = "",
    as_json: JsonOption = False,
) -> None:
    """Store and index DICOM files, reports (HL7, FHIR, CSV, Excel), calipers or NIfTI cases."""
    from dicomnode.cli.import_inputs import classify_inputs
    from dicomnode.cli.session import open_indexing_node, wait_with_progress
    from dicomnode.indexing.file_import import FileImport
    from dicomnode.indexing.report_import import import_report_files
    from dicomnode.indexing.report_intake import ReportIntake
    from dicomnode.maintenance.status import get_status
    from dicomnode.settings import load_settings
    from dicomnode.storage.admission import IMPORT_SOURCE

    inputs = classify_inputs(paths, has_collection=bool(collection))
    report_paths, skipped, tables = inputs.report_paths, inputs.skipped, inputs.tables
    with open_indexing_node(load_settings(config)) as (node, pipeline):
        if answer:
            from dicomnode.cli import delivery

            delivery.require_rules(node)
        batch = FileImport(node, live=answer, failures=inputs.failures)
        intake = ReportIntake(node.store, IMPORT_SOURCE)
        with show_progress() as progress:
            for path in track_items(inputs.dicom_paths, "Storing", progress):
                batch.import_file(path)
            node.store.spool.commit()
            tables.import_tables(batch, collection, labelled_by, progress)
            charset = node.settings.hl7.charset
            unread_reports = import_report_files(intake, report_paths, charset, progress)
        batch.finish()
        audit_action(node.store, "import", studies=sorted(batch.stored_study_uids))
        wait_with_progress(node, pipeline, "Indexing", batch.count_pending_jobs)
        wait_with_progress(node, pipeline, "Linking", intake.count_pending_jobs)
        if answer:
            delivery.answer_studies(node, pipeline, batch.affected_study_uids)
        node_status = get_status(node.store)
    stored, repeats = batch.outcomes["stored"], batch.outcomes["repeat"]
    clashes, excluded = batch.outcomes["aside"], batch.outcomes["excluded"]
    if as_json:
        counts = {"stored": stored, "repeats": repeats, "clashes": clashes, "excluded": excluded}
        print_json(
            {
                **counts,
                **{key: tables.counts[key] for key in ("cases", "calipers", "waiting_calipers")},
                "reports": intake.get_counts(),
                "skipped": skipped + unread_reports,
                "failed": batch.failures,
            }
        )
    else:
        print_lines(batch.failures)
        known = repeats + clashes
        if inputs.dicom_paths or skipped:
            print_line(f"{stored} stored, {known} already known, {len(skipped)} not DICOM.")
        if excluded:
            print_line(
                f"{excluded} not stored, since their patient or study is on the exclusion list."
            )
        if report_paths:
            print_lines([*unread_reports, _REPORT_COUNTS.format_map(intake.get_counts())])
        if tables.collection_paths:
            print_line(f"Cases of collections: {tables.counts['cases']}.")
        if tables.caliper_tables:
            print_line(_CALIPER_COUNTS.format_map(tables.counts))
        print_case_counts(node_status)
    if batch.failures and not (batch.outcomes or intake.outcomes or tables.counts.total()):
        raise InputError(f"nothing was imported: {batch.failures[0]}")
