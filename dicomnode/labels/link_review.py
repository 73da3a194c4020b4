"""A reviewer's decisions on links: making one, undoing one, or dismissing a mention or specimen."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from dicomnode.imaging.model import Stack
from dicomnode.labels.linking import link_studies
from dicomnode.storage import report_links
from dicomnode.storage.cases import IndexedCase, add_to_total
from dicomnode.storage.detections import list_detections
from dicomnode.storage.report_links import LINK_ORIGIN, Decision, Link, ReviewAction
from dicomnode.storage.stored_marks import StoredMark, create_stored_mark, list_stored_marks
from dicomnode.storage.tables import Txn
from dicomnode.storage.user_labels import CaseLocator
from dicomnode.util.errors import NotFoundError
from retrieval.errors import InputError
from retrieval.geometry import Box, Point


def require_link(txn: Txn, report_id: int, key: str) -> Link:
    links = report_links.get_links(txn, report_id)
    if (link := next((link for link in links if link.key == key), None)) is None:
        raise NotFoundError("unknown link: its report may have been corrected or erased")
    return link


def link_to_lesion(txn: Txn, link: Link, entry: IndexedCase, actor: str) -> None:
    """Link a mention or specimen to a lesion. An unconfirmed detection becomes confirmed."""
    if entry.case.kind != "lesion":
        raise InputError("that case is a PET-CT, expected a lesion")
    case, locator = entry.case, CaseLocator.from_case(entry.case)
    marks = [mark for mark in list_stored_marks(txn, case.study_uid) if mark.uid in entry.mark_uids]
    mark = next((m for m in marks if m.origin == LINK_ORIGIN and link.mention), None)
    if not case.confirmed:
        detections = [d for d in list_detections(txn, case.study_uid) if d.box.iou(case.box)]
        if best := max(detections, key=lambda d: d.box.iou(case.box), default=None):
            mark = best.create_mark(case.study_uid, "report")
        else:
            stack = case.study_uid, case.series_uid, case.phase
            mark = msgspec.structs.replace(
                create_stored_mark(*stack, [case.centre], "report"), box=case.box
            )
    _record_decision(txn, link, "link", actor, locator, mark)


def link_to_points(
    txn: Txn, link: Link, stack: Stack, points_mm: Sequence[Point], actor: str
) -> None:
    """Make a lesion at a click or line on a CT stack, with the site that the report states."""
    mark = create_stored_mark(stack.study_uid, stack.series_uid, stack.phase, points_mm, "report")
    finding = link.mention or link.specimen
    figure = replace(mark.mark, site=finding.site if finding else "")
    mark = msgspec.structs.replace(mark, mark=figure, actor=actor)
    locator = CaseLocator(stack.study_uid, stack.series_uid, Box.from_points(points_mm))
    _record_decision(txn, link, "link", actor, locator, mark)


def reject_link(txn: Txn, link: Link, actor: str, is_dismissed: bool) -> None:
    """Undo what a link gave. It returns to review, unless it `is_dismissed`."""
    _record_decision(txn, link, "dismiss" if is_dismissed else "unlink", actor)


def _record_decision(
    txn: Txn,
    link: Link,
    action: ReviewAction,
    actor: str,
    locator: CaseLocator | None = None,
    mark: StoredMark | None = None,
) -> None:
    if locator and locator.study_uid not in link.study_uids:
        raise InputError("that study is not one that the report may be about")
    decision = Decision(link.key, action, actor, add_to_total(txn, "decision", 1), locator, mark)
    earlier = report_links.get_decisions(txn, link.report_id)
    report_links.put_decisions(txn, link.report_id, (*earlier, decision))
    link_studies(txn, link.study_uids)
