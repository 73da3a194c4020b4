"""Reads the reports among the inspected files, and shows what is extracted from them."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dicomnode.imaging.model import Diagnostic
from dicomnode.models import Outcome
from dicomnode.reports.fields import HARMLESS_CAUSES
from dicomnode.reports.model import Mention, Report, ReportBatch, Specimen
from dicomnode.reports.pathology import extract_specimens, select_primary_specimen
from dicomnode.reports.radiology import extract_mentions
from dicomnode.reports.vocabulary import Vocabulary


def list_batch_notes(path: Path, batch: ReportBatch) -> Iterator[Diagnostic]:
    for cause in batch.skipped:
        is_problem = not cause.endswith(HARMLESS_CAUSES)
        yield Diagnostic(str(path), cause if is_problem else f"passed over: {cause}", is_problem)
    for merge in batch.merges:
        text = f"it merges patient {merge.former.patient_id} into {merge.current.patient_id}"
        yield Diagnostic(str(path), text, False)


def serialise_report(path: Path, report: Report, vocabulary: Vocabulary) -> dict[str, object]:
    """A preliminary or cancelled report has no outcome."""
    mentions, specimens = list[Mention](), list[Specimen]()
    if report.kind == "radiology":
        mentions = extract_mentions(report.text, vocabulary)
    else:
        specimens = extract_specimens(report.text, vocabulary, report.specimen_source)
    is_valid = report.status not in ("preliminary", "cancelled")
    primary = select_primary_specimen(specimens) if is_valid else None
    return {
        "kind": report.kind,
        "patient_id": report.patient.patient_id,
        "accession_number": report.accession_number,
        "text": report.text,
        "mentions": [asdict(mention) for mention in mentions],
        "outcome": primary and _serialise_outcome(primary),
        "specimens": list(map(_serialise_specimen, specimens)),
        "status": report.status,
        "date": report.date,
        "file": str(path),
    }


def _serialise_outcome(specimen: Specimen) -> dict[str, str]:
    return Outcome(
        specimen.term, specimen.outcome_class, "pathology", specimen.morphology
    ).to_json()


def _serialise_specimen(specimen: Specimen) -> dict[str, object]:
    fields = asdict(specimen)
    return {"class" if name == "outcome_class" else name: fields[name] for name in fields}


def iterate_report_rows(reports: Iterable[dict[str, Any]]) -> Iterator[tuple[object, ...]]:
    """Yield a table row for each mention and specimen of serialised reports."""
    for number, report in enumerate(reports, start=1):
        items = report["mentions"] + report["specimens"]
        for item in items or [{}]:
            location = " ".join(filter(None, map(item.get, ("site", "side", "lobe"))))
            yield number, report["kind"], report["status"], location, _format_item(item)


def _format_item(item: dict[str, Any]) -> str:
    if "term" in item:
        return f"{item['term']} ({item['class']})"
    parts = [item.get("finding"), item.get("size_mm") and f"{item['size_mm']:g} mm"]
    for image in item.get("images", ()):
        series = "" if image["series"] is None else f"series {image['series']} "
        parts.append(f"{series}image {image['image']}")
    return ", ".join(filter(None, parts))
