"""The last lines of `dicomnode backfill`, and the result of its survey."""

from collections.abc import Mapping
from dataclasses import asdict

from dicomnode.backfill.survey import SurveyResult
from dicomnode.cli.output import format_count, print_case_counts, print_json, print_line
from dicomnode.maintenance.status import NodeStatus
from dicomnode.storage.backfills import BackfillProgress

_KIND_NOUNS = {
    "chest_cts": "chest CT",
    "marked_studies": "marked study",
    "petct_studies": "PET-CT study",
}
_CAUSE_TEXTS = {
    "no_ct": "with no CT, and no mark on one",
    "other_region": "of another body region, by description",
    "no_lung": "with too little lung in their sample images",
    "unsuitable_series": "with no axial CT series of 20 or more slices up to 5 mm",
    "detection_off": "without marks, since [detection] is not enabled",
    "excluded": "on the exclusion list",
    "refused": "that the archive refused to list",
}


def print_backfill_report(run: BackfillProgress, status: NodeStatus, as_json: bool) -> None:
    found = {kind: run.found_counts.get(kind, 0) for kind in _KIND_NOUNS}
    if as_json:
        counts = {"studies": run.study_count, "fetched": run.instance_count}
        counts |= {"failed": run.failure_count, "excluded": run.excluded_count}
        counts |= {"lesions": status.lesions, "detections": status.detections}
        counts |= {"petct_studies": status.petct_studies}
        causes = {"found": found, "skipped": run.skipped_counts}
        print_json({**counts, **causes, "problems": status.problems})
        return
    print_line(f"{run.study_count} studies looked into, {run.instance_count} objects fetched.")
    _print_studies("Found", "Skipped", found, run.skipped_counts)
    if run.excluded_count:
        print_line(f"Studies on the exclusion list, and not fetched: {run.excluded_count}.")
    if status.detections:
        detections = format_count(status.detections, "unconfirmed detection")
        print_line(f"The node holds {detections}, to review in the console.")
    print_case_counts(status)


def print_survey(result: SurveyResult, as_json: bool) -> None:
    if as_json:
        print_json(asdict(result))
        return
    studies = format_count(result.studies, "study")
    print_line(f"Sampled {result.sampled} of about {studies}. Nothing was stored.")
    _print_studies("A backfill would find", "It would skip", result.found, result.skipped)
    print_line(f"Cases: about {result.cases}, detections included.")
    print_line(
        f"Time: about {_format_hours(result.hours)}, for {result.images} images "
        f"({_format_size(result.transfer_gb)})."
    )
    print_line(
        f"Disk: {_format_size(result.disk_gb)} in the end, {_format_size(result.peak_disk_gb)} at "
        f"the peak; {_format_size(result.free_disk_gb)} are free."
    )


def _print_studies(
    found_prefix: str, skipped_prefix: str, found: Mapping[str, int], skipped: Mapping[str, int]
) -> None:
    counts = (format_count(found[kind], noun) for kind, noun in _KIND_NOUNS.items())
    print_line(f"{found_prefix} {', '.join(counts)}.")
    for cause, text in _CAUSE_TEXTS.items():
        if count := skipped.get(cause):
            print_line(f"{skipped_prefix} {format_count(count, 'study')} {text}.")


def _format_hours(hours: float) -> str:
    if hours < 2:
        return format_count(max(round(hours * 60), 1), "minute")
    return f"{hours:.0f} hours" if hours < 48 else f"{hours / 24:.0f} days"


def _format_size(size_gb: float) -> str:
    return f"{size_gb * 1000:.0f} MB" if size_gb < 1 else f"{size_gb:.1f} GB"
