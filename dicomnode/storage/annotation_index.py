"""Stores annotations, and assigns each mark to the study of its images."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import chain

from dicomnode.annotations.model import Annotation, Mark, OrganMask, find_ancestors
from dicomnode.annotations.targets import find_target_study
from dicomnode.storage import catalogue
from dicomnode.storage.cases import ANNOTATIONS
from dicomnode.storage.catalogue import INSTANCES, STUDIES, WITHDRAWN, Withdrawal, is_rejected
from dicomnode.storage.job_queue import enqueue_job
from dicomnode.storage.patients import must_share_patient
from dicomnode.storage.tables import SecondaryIndex, Table, Txn

# By referenced UID.
ANNOTATIONS_BY_REFERENCE = SecondaryIndex("uid-annotations", rebuild="clear", erase="custom")
# The studies of its marks.
STUDIES_BY_ANNOTATION = Table("homes", tuple[str, ...], rebuild="clear", erase="custom")


def add_annotation(txn: Txn, annotation: Annotation, live: bool, triggers_rules: bool) -> None:
    """Replace any earlier reading, and queue each affected study with the given job flags."""
    uid = annotation.sop_instance_uid
    changed = remove_annotation(txn, uid)
    ANNOTATIONS.put(txn, uid, annotation)
    for referenced_uid in _list_referenced_uids(annotation):
        ANNOTATIONS_BY_REFERENCE.add(txn, referenced_uid, uid)
    STUDIES_BY_ANNOTATION.put(txn, uid, study_uids := _list_marked_studies(txn, annotation))
    for study_uid in {*changed, *study_uids, *_update_referenced(txn, annotation)}:
        enqueue_job(txn, "study", study_uid, live=live, triggers_rules=triggers_rules)


def remove_annotation(txn: Txn, uid: str) -> set[str]:
    """Undo `add_annotation`, and return the UIDs of the studies that this changes."""
    if (annotation := ANNOTATIONS.get(txn, uid)) is None:
        return set()
    study_uids = STUDIES_BY_ANNOTATION.get(txn, uid) or ()
    for referenced_uid in _list_referenced_uids(annotation):
        ANNOTATIONS_BY_REFERENCE.remove(txn, referenced_uid, uid)
    ANNOTATIONS.delete(txn, uid)
    STUDIES_BY_ANNOTATION.delete(txn, uid)
    return {*study_uids, *_update_referenced(txn, annotation)}


def _update_referenced(txn: Txn, annotation: Annotation) -> set[str]:
    """Update the withdrawals that depend on an annotation that was just added or removed.

    Return the UIDs of the studies that hold the affected objects or their marks.
    """
    get_annotation = cache(partial(ANNOTATIONS.get, txn))
    for uid in (annotation.sop_instance_uid, *annotation.rejects):
        _update_withdrawal(txn, uid, get_annotation)
    # A rejected object withdraws nothing, so its predecessors are affected too.
    versions = [annotation, *filter(None, map(get_annotation, annotation.rejects))]
    affected_uids = set(annotation.rejects)
    for version in versions:
        for uid in version.replaces:
            _update_withdrawal(txn, uid, get_annotation)
        affected_uids.update(find_ancestors(version, get_annotation))
    rejected = filter(None, map(partial(INSTANCES.get, txn), annotation.rejects))
    study_uids = {instance.study_uid for instance in rejected}
    if annotation.rejects:  # a packed image has no row, and a note is filed in its study
        series_uids = catalogue.SERIES_BY_STUDY.list_members(txn, annotation.study_uid)
        if any(catalogue.PACKED_INSTANCES.has(txn, uid) for uid in series_uids):
            study_uids.add(annotation.study_uid)
    return study_uids.union(*(STUDIES_BY_ANNOTATION.get(txn, uid) or () for uid in affected_uids))


def _update_withdrawal(
    txn: Txn, uid: str, get_annotation: Callable[[str], Annotation | None]
) -> None:
    """Derive an object's row in WITHDRAWN from the stored annotations, whatever their order."""
    candidate_uids = set(ANNOTATIONS_BY_REFERENCE.list_members(txn, uid))
    if current := WITHDRAWN.get(txn, uid):  # format 1 has no index entry for it
        candidate_uids.add(current.source_uid)
    candidates = list(filter(None, map(get_annotation, sorted(candidate_uids))))
    withdrawals = [
        Withdrawal(note.sop_instance_uid, True, note.is_expiry)
        for note in sorted(candidates, key=lambda candidate: candidate.is_expiry)
        if uid in note.rejects and not catalogue.REINSTATED.has(txn, uid, note.sop_instance_uid)
    ]
    withdrawals += [
        Withdrawal(candidate.sop_instance_uid, False)
        for candidate in candidates
        if uid in candidate.replaces and not is_rejected(txn, candidate.sop_instance_uid)
    ]
    if withdrawals:
        WITHDRAWN.put(txn, uid, withdrawals[0])
    else:
        WITHDRAWN.delete(txn, uid)


def find_revision(txn: Txn, uid: str) -> str | None:
    """Return the UID of an unrejected object that revises this one and marks the same study."""
    study_uids = set(STUDIES_BY_ANNOTATION.get(txn, uid) or ())
    for other_uid in ANNOTATIONS_BY_REFERENCE.list_members(txn, uid) if study_uids else ():
        other = _get_unrejected(txn, other_uid)
        is_revision = other is not None and uid in other.revises
        if is_revision and study_uids.intersection(STUDIES_BY_ANNOTATION.require(txn, other_uid)):
            return other_uid
    return None


def _get_unrejected(txn: Txn, uid: str) -> Annotation | None:
    return None if is_rejected(txn, uid) else ANNOTATIONS.get(txn, uid)


def _list_referenced_uids(annotation: Annotation) -> set[str]:
    uids = {annotation.study_uid} if annotation.marks or annotation.organs else set()
    uids.update(annotation.replaces, annotation.revises, annotation.rejects)
    for mark in annotation.marks:
        target = mark.target
        uids.update(mark.tracking_uids, target.image_uids[:1])
        uids.update((target.study_uid, target.series_uid, target.frame_of_reference_uid))
        uids.add(target.segmentation_uid)
    return uids - {""}


def list_study_annotations(txn: Txn, study_uid: str, uids: Iterable[str]) -> tuple[Annotation, ...]:
    """Return the marks on a study, given the UIDs of its series, frames and instances.

    Each annotation's `revises` lists all its ancestors, since a chain may cross other studies.
    """
    annotations = []
    get_annotation = cache(partial(_get_unrejected, txn))
    referencing = (ANNOTATIONS_BY_REFERENCE.list_members(txn, uid) for uid in (study_uid, *uids))
    for uid in sorted(set(chain.from_iterable(referencing))):
        if annotation := get_annotation(uid):
            find_study = partial(_find_marked_study, txn, annotation)
            marks = tuple(mark for mark in annotation.marks if find_study(mark) == study_uid)
            ancestor_uids = find_ancestors(annotation, get_annotation)
            is_replaced = WITHDRAWN.has(txn, uid)
            if marks and (ancestor_uids or not is_replaced):
                part = replace(annotation, marks=marks, notes=(), organs=())
                annotations.append(replace(part, revises=ancestor_uids, is_replaced=is_replaced))
    return tuple(annotations)


def list_study_organs(txn: Txn, study_uid: str) -> tuple[OrganMask, ...]:
    """Return the organs in the study's own current segmentations."""
    uids = ANNOTATIONS_BY_REFERENCE.list_members(txn, study_uid)
    current = (ANNOTATIONS.require(txn, uid) for uid in uids if not WITHDRAWN.has(txn, uid))
    return tuple(organ for a in current if a.study_uid == study_uid for organ in a.organs)


def update_annotation_studies(txn: Txn, study_uid: str, annotations: Iterable[Annotation]) -> None:
    """Queue the studies to which `annotations` were assigned until their images arrived here."""
    for uid in (annotation.sop_instance_uid for annotation in annotations):
        previous_uids = STUDIES_BY_ANNOTATION.get(txn, uid) or ()
        current_uids = _list_marked_studies(txn, ANNOTATIONS.require(txn, uid))
        if previous_uids != current_uids:
            STUDIES_BY_ANNOTATION.put(txn, uid, current_uids)
            for other_uid in set(previous_uids) - {study_uid}:
                enqueue_job(txn, "study", other_uid)


def _list_marked_studies(txn: Txn, annotation: Annotation) -> tuple[str, ...]:
    uids = {_find_marked_study(txn, annotation, mark) for mark in annotation.marks}
    return tuple(sorted(uids | {annotation.study_uid} if annotation.organs else uids))


def _find_marked_study(txn: Txn, annotation: Annotation, mark: Mark) -> str:
    def get_study_uid(uid: str) -> str | None:
        row = catalogue.find_instance(txn, uid) or catalogue.SERIES.get(txn, uid)
        return row.study_uid if row else None

    def list_frame_studies(frame_uid: str, study_uid: str) -> list[str]:
        own = STUDIES.get(txn, study_uid)
        uids = catalogue.STUDIES_BY_FRAME.list_members(txn, frame_uid)
        studies = (study for uid in uids if (study := STUDIES.require(txn, uid)).from_images)
        return [study.uid for study in studies if own and must_share_patient(txn, own, study)]

    get_annotation = partial(ANNOTATIONS.get, txn)
    return find_target_study(annotation, mark, get_annotation, get_study_uid, list_frame_studies)
