"""The links between reports and lesions, which are derived, and the reviewers' decisions."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from dicomnode.reports.model import Mention, Specimen
from dicomnode.storage import job_queue, reports
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.report_words import remove_report_words
from dicomnode.storage.reports import format_report_key
from dicomnode.storage.stored_marks import StoredMark
from dicomnode.storage.tables import SecondaryIndex, Table, Txn
from dicomnode.storage.user_labels import CaseLocator

LINK_ORIGIN = "report-link"  # of the stored marks by which links confirm or make lesions

type LinkState = Literal["linked", "review", "waiting", "dismissed", "vague"]
"""waiting: the study is still being indexed, or its images have not arrived.
vague: a mention that fits nothing, and singles out no lesion that a reviewer could find.
"""

type ReviewAction = Literal["link", "unlink", "dismiss"]


class SliceLocator(Struct, frozen=True, array_like=True):
    study_uid: str
    series_uid: str
    phase: int
    slice_index: int


class Link(Struct, frozen=True):
    """One mention or specimen of a current report, and the lesion that it describes, if any."""

    report_id: int
    key: str  # equal for the same mention or specimen in another version of the report
    mention: Mention | None = None
    specimen: Specimen | None = None
    state: LinkState = "review"
    evidence: tuple[str, ...] = ()  # why it is, or is not, linked; without names, IDs or dates
    study_uids: tuple[str, ...] = ()  # the studies that it may be about
    locator: CaseLocator | None = None
    case_id: int | None = None  # of the lesion, if it is linked
    mark: StoredMark | None = None  # confirms the detection, or makes the lesion
    cited: SliceLocator | None = None
    candidates: tuple[CaseLocator, ...] = ()  # the lesions and detections that fit
    actor: str = ""  # the reviewer who decided


class Extraction(Struct, frozen=True):
    version: str  # of the vocabulary
    mentions: tuple[Mention, ...] = ()
    specimens: tuple[Specimen, ...] = ()


class Decision(Struct, frozen=True):
    """It holds for the link with this `key` in every version of the report."""

    key: str
    action: ReviewAction
    actor: str
    serial: int  # the highest decides
    locator: CaseLocator | None = None
    mark: StoredMark | None = None


# These three are by report.
LINKS = Table("report-links", tuple[Link, ...], rebuild="clear", erase="custom")
EXTRACTIONS = Table("report-extractions", Extraction, rebuild="clear", erase="custom")
DECISIONS = Table("report-decisions", tuple[Decision, ...], rebuild="recover", erase="custom")
# The reports whose links have the study in `study_uids`.
REPORTS_BY_STUDY = SecondaryIndex("study-reports", rebuild="clear", erase="custom")
# The links in state "review", by report and key. The value is the report's ID and the key.
REVIEW_QUEUE = Table("review-queue", tuple[int, str], rebuild="clear", erase="custom")


def get_links(txn: Txn, report_id: int) -> tuple[Link, ...]:
    return LINKS.get(txn, format_report_key(report_id)) or ()


def list_study_report_ids(txn: Txn, study_uid: str) -> list[int]:
    return sorted(map(int, REPORTS_BY_STUDY.list_members(txn, study_uid)))


def list_study_links(txn: Txn, study_uid: str) -> list[Link]:
    """Return the links, in any state, that may be about a study."""
    links = (link for i in list_study_report_ids(txn, study_uid) for link in get_links(txn, i))
    return [link for link in links if study_uid in link.study_uids]


def list_lesion_links(txn: Txn, entry: IndexedCase) -> list[Link]:
    """Return the mentions and specimens that are linked to this lesion."""
    links = list_study_links(txn, entry.case.study_uid)
    return [link for link in links if link.case_id == entry.id]


def put_links(txn: Txn, report_id: int, links: Iterable[Link]) -> None:
    """Replace the links of a report."""
    before, after = get_links(txn, report_id), tuple(links)
    if before == after:
        return
    key = format_report_key(report_id)
    for link in before:
        REVIEW_QUEUE.delete(txn, f"{key} {link.key}")
        for study_uid in link.study_uids:
            REPORTS_BY_STUDY.remove(txn, study_uid, str(report_id))
    for link in after:
        if link.state == "review":
            REVIEW_QUEUE.put(txn, f"{key} {link.key}", (report_id, link.key))
        for study_uid in link.study_uids:
            REPORTS_BY_STUDY.add(txn, study_uid, str(report_id))
    LINKS.put_or_delete(txn, key, after)


def get_extraction(txn: Txn, report_id: int, version: str) -> Extraction | None:
    """Return what was extracted from a report, unless that was with another vocabulary."""
    extraction = EXTRACTIONS.get(txn, format_report_key(report_id))
    return extraction if extraction and extraction.version == version else None


def put_extraction(txn: Txn, report_id: int, extraction: Extraction) -> None:
    EXTRACTIONS.put(txn, format_report_key(report_id), extraction)


def get_decisions(txn: Txn, report_id: int) -> tuple[Decision, ...]:
    return DECISIONS.get(txn, format_report_key(report_id)) or ()


def put_decisions(txn: Txn, report_id: int, decisions: Iterable[Decision]) -> None:
    """Replace the decisions on a report. Of those with one key, the last is kept."""
    latest = {decision.key: decision for decision in decisions}
    DECISIONS.put_or_delete(txn, format_report_key(report_id), tuple(latest.values()))


def enqueue_linking(txn: Txn, study_uid: str) -> None:
    """Have the tracks of a study's patient rebuilt, and their reports linked again."""
    job_queue.enqueue_job(txn, "link", study_uid, triggers_rules=False)


def unlink_report(txn: Txn, report_id: int) -> None:
    """Delete what was derived from a report, and enqueue the linking of the affected studies."""
    study_uids = {uid for link in get_links(txn, report_id) for uid in link.study_uids}
    for study_uid in study_uids.union(remove_report_words(txn, report_id)):
        enqueue_linking(txn, study_uid)
    put_links(txn, report_id, ())
    EXTRACTIONS.delete(txn, format_report_key(report_id))


def remove_report(txn: Txn, report_id: int) -> None:
    unlink_report(txn, report_id)
    put_decisions(txn, report_id, ())
    reports.delete_report(txn, report_id)


def remove_instance_report(txn: Txn, instance_uid: str) -> None:
    """Remove the report that was read from a DICOM instance, if there is one."""
    for report_id in reports.list_report_ids(txn, "instance", instance_uid):
        remove_report(txn, report_id)
