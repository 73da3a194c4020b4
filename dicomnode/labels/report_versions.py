"""Decides which versions of a patient's reports are current, whatever their order of arrival."""

from collections.abc import Sequence

from dicomnode.reports.model import Report
from dicomnode.storage.catalogue import is_rejected
from dicomnode.storage.report_patients import MatchedReport
from dicomnode.storage.tables import Txn

_RANK_BY_STATUS = {"final": 0, "corrected": 1, "cancelled": 2}  # among those issued at one time


def select_current_reports(txn: Txn, reports: Sequence[MatchedReport]) -> list[MatchedReport]:
    """Return the reports in force: not preliminary, cancelled, superseded or rejected."""
    signed = [
        matched
        for matched in reports
        if matched.stored.report.status != "preliminary"
        and not (matched.stored.instance_uid and is_rejected(txn, matched.stored.instance_uid))
    ]
    by_identifier: dict[str, list[MatchedReport]] = {}
    for matched in signed:
        by_identifier.setdefault(matched.stored.report.identifier, []).append(matched)
    revisions = [m for m in signed if m.stored.report.status in ("corrected", "cancelled")]

    def is_current(matched: MatchedReport) -> bool:
        report = matched.stored.report
        candidates = by_identifier[report.identifier]
        versions = [other.stored.report for other in candidates if is_version_of(other, matched)]
        return (
            report.status != "cancelled"
            and not any(_supersedes(other, report, versions) for other in versions)
            and not any(_revises_other_report(other, matched) for other in revisions)
        )

    return list(filter(is_current, signed))


def is_version_of(first: MatchedReport, second: MatchedReport) -> bool:
    """Return whether both have one identifier, and may have one patient."""
    a, b = first.stored.report, second.stored.report
    has_same_kind = a.kind == b.kind or not (a.text and b.text)  # a cancellation may show no kind
    return a.identifier == b.identifier and has_same_kind and _may_share_patient(first, second)


def _may_share_patient(first: MatchedReport, second: MatchedReport) -> bool:
    return not first.studies.keys().isdisjoint(second.studies)


def _supersedes(other: Report, report: Report, versions: list[Report]) -> bool:
    """Two versions that differ in nothing but their text are both current, and so may conflict."""
    if other.status == "addendum":
        return False
    if report.status == "addendum":
        is_revision = other.status == "corrected" and other.issued > report.issued
        return is_revision or (other.status == "cancelled" and _is_last(other, versions))
    return _get_sort_key(other, versions) > _get_sort_key(report, versions)


def _is_last(report: Report, versions: list[Report]) -> bool:
    return not any(_supersedes(other, report, versions) for other in versions)


def _get_sort_key(report: Report, versions: list[Report]) -> tuple[bool, str, int]:
    """The original precedes every revision, although a resent copy may carry a later time."""
    finals = [version for version in versions if version.status == "final"]
    is_original = report.status == "final" and all(
        final.text == report.text or final.issued >= report.issued for final in finals
    )
    return not is_original, report.issued, _RANK_BY_STATUS[report.status]


def _revises_other_report(revision: MatchedReport, matched: MatchedReport) -> bool:
    """A revision supersedes the reports that it names, and a study's report in another format."""
    new, old = revision.stored.report, matched.stored.report
    if new.identifier == old.identifier or not _may_share_patient(revision, matched):
        return False
    is_other_format = bool(revision.stored.instance_uid) != bool(matched.stored.instance_uid)
    has_same_study = revision.examined_uids == matched.examined_uids != ()
    is_later = new.issued > old.issued or old.status == "final"
    return old.identifier in new.replaces or (is_other_format and has_same_study and is_later)
