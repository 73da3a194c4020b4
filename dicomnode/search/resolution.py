"""Resolves a query's UID to an indexed lesion, PET-CT or slice, waiting for pending indexing."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import NoReturn

import numpy as np

from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.imaging.pairing import select_ct
from dicomnode.models import Case
from dicomnode.storage import annotation_index, cases, catalogue, job_queue
from dicomnode.storage.case_codes import find_study_uid
from dicomnode.storage.cases import ANNOTATIONS, CASES_BY_MARK_UID, IndexedCase
from dicomnode.storage.catalogue import STUDIES, WITHDRAWN, resolve_study_uid
from dicomnode.storage.diagnostics import get_diagnostics
from dicomnode.storage.generations import GENERATIONS
from dicomnode.storage.job_queue import JOBS, Job
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.util.errors import NotFoundError, NotReadyError
from retrieval.errors import InputError
from retrieval.geometry import Box

INDEXING_TIMEOUT_SECONDS = 20  # many clients time out at 30
MAX_WAITING_QUERIES = 64

_POLL_SECONDS = 0.01  # per waiting query, so that all of them together cost little CPU time
_MAX_SLICE_DISTANCE_MM = 10  # beyond the nearest described slice, an image is outside the chest
_MAX_REVISION_DEPTH = 100  # of reports that correct each other

_waiting_threads: set[threading.Thread] = set()
_waiting_lock = threading.Lock()


def resolve_name(txn: Txn, name: str) -> str:
    """Return the study UID if `name` is an accession number or a case code; otherwise `name`."""
    is_known_uid = resolve_study_uid(txn, name) or CASES_BY_MARK_UID.list_members(txn, name)
    return name if is_known_uid else find_study_uid(txn, name) or name


def resolve_case(txn: Txn, uid: str, kind: str | None) -> IndexedCase:
    """Return the case that `uid` identifies, or raise InputError with the reason.

    `kind` is that of the method, "lesion" or "petct"; None accepts either.
    """
    uid = _find_latest_revision(txn, uid)
    mark_uids = (uid, *_list_annotations_in_series(txn, uid))
    if lesions := [case for mark in mark_uids for case in cases.list_cases_by_mark(txn, mark)]:
        if kind == "petct":
            raise InputError("that method compares PET-CTs, and the UID names a lesion")
        return max(lesions, key=lambda lesion: _get_lesion_priority(txn, lesion.case))
    if (study_uid := resolve_study_uid(txn, uid)) is None:
        _raise_unknown_uid(txn, uid)
    if kind != "lesion" and (petct := _find_petct_case(txn, study_uid, uid)):
        return petct
    for lesion in cases.list_study_lesions(txn, study_uid) if kind != "petct" else ():
        image_uids = (image.sop_instance_uid for image in lesion.case.images)
        if uid in (study_uid, lesion.case.series_uid, *image_uids):
            return lesion
    return _raise_no_case(txn, study_uid, uid, kind)


def get_case_by_id(txn: Txn, case_id: int) -> IndexedCase:
    """Raise if `case_id` is not indexed. Ids are never reused, so a stale one is harmless."""
    if (entry := cases.INDEXED_CASES.get(txn, str(case_id))) is None:
        raise NotFoundError(f"unknown case: {case_id} is not, or no longer, indexed")
    return entry


def resolve_ct_stack(txn: Txn, uid: str, box: Box, phase: int | None = None) -> Stack:
    """Return the CT that contains `box`. `uid` is of a study, series or image."""
    if (study_uid := resolve_study_uid(txn, uid)) is None:
        raise NotFoundError(f"unknown UID: no series {uid} is stored")
    stacks = cases.list_study_stacks(txn, study_uid)
    named_stacks = [s for s in stacks if _identifies_stack(uid, s) and phase in (None, s.phase)]
    if not named_stacks:
        suffix = _format_diagnostic_suffix(txn, study_uid, uid)
        raise InputError(f"a box needs a CT series, and {uid} is not one{suffix}")
    # A box on a PET is described on the CT under it.
    stacks = [stack for stack in named_stacks if stack.modality == "CT"] or stacks
    for frame_uid in dict.fromkeys(stack.frame_of_reference_uid for stack in named_stacks):
        if stack := select_ct(stacks, frame_uid, box):
            return stack
    if named_stacks[0].modality == "CT" and not named_stacks[0].frame_of_reference_uid:
        return named_stacks[0]
    raise InputError("the box lies outside the scan")


def find_lesion_with_box(txn: Txn, stack: Stack, box: Box) -> IndexedCase | None:
    """Return the confirmed lesion on `stack` whose box is `box`, as a listing rounds it."""
    for entry in cases.list_study_lesions(txn, stack.study_uid):
        case = entry.case
        is_on_stack = (case.series_uid, case.phase) == (stack.series_uid, stack.phase)
        if is_on_stack and case.box and np.allclose(case.box.corners, box.corners, 0, 0.01):
            return entry
    return None


def _get_lesion_priority(txn: Txn, case: Case) -> tuple[object, ...]:
    """A Tracking UID resolves to its lesion's latest scan, and a report to its largest lesion."""
    study_key = catalogue.get_study_sort_key(STUDIES.require(txn, case.study_uid).attributes)
    return study_key, prod(case.box.widths) if case.box else 0.0, case.centre


def _find_latest_revision(txn: Txn, uid: str) -> str:
    for _ in range(_MAX_REVISION_DEPTH):
        if withdrawal := WITHDRAWN.get(txn, uid):
            successor_uid = None if withdrawal.is_rejected else withdrawal.source_uid
        elif CASES_BY_MARK_UID.list_members(txn, uid):
            break  # a revised report resolves to itself while it marks any lesion
        else:
            successor_uid = annotation_index.find_revision(txn, uid)
        if successor_uid is None:
            break
        uid = successor_uid
    return uid


def _list_annotations_in_series(txn: Txn, series_uid: str) -> list[str]:
    uids = catalogue.INSTANCES_BY_SERIES.list_members(txn, series_uid)
    return [uid for uid in uids if ANNOTATIONS.has(txn, uid)]


def _get_marked_studies(txn: Txn, annotation_uid: str) -> tuple[str, ...]:
    return annotation_index.STUDIES_BY_ANNOTATION.get(txn, annotation_uid) or ()


def _identifies_stack(uid: str, stack: Stack) -> bool:
    return uid in (stack.study_uid, stack.series_uid) or _find_slice_index(stack, uid) is not None


def _find_slice_index(stack: Stack, uid: str) -> int | None:
    for index, stack_slice in enumerate(stack.slices):
        if any(image.sop_instance_uid == uid for image in (stack_slice.image, *stack_slice.twins)):
            return index
    return None


def _find_petct_case(txn: Txn, study_uid: str, uid: str) -> IndexedCase | None:
    if not (ids := cases.get_study_case_ids(txn, study_uid).petct):
        return None
    study_case = cases.get_indexed_case(txn, ids[0])
    series_uids = study_case.case.series_uids
    if uid == study_uid or uid in series_uids:
        return study_case
    for stack in (stack for key in series_uids for stack in cases.list_series_stacks(txn, key)):
        if (index := _find_slice_index(stack, uid)) is not None:
            if stack.slices[index].image.frame is not None:  # one object holds all the slices
                return study_case
            slices = [cases.get_indexed_case(txn, case_id) for case_id in ids[1:]]
            normal = layout.compute_normal(stack.orientation)
            depths = np.array([entry.case.centre for entry in slices]) @ normal
            distances_mm = np.abs(depths - layout.compute_depths(stack)[index])
            if distances_mm.min() > _MAX_SLICE_DISTANCE_MM:
                raise InputError("the image lies outside the chest, so it is not indexed")
            return slices[int(distances_mm.argmin())]
    return None


def _raise_unknown_uid(txn: Txn, uid: str) -> NoReturn:
    """Nothing is stored under `uid`, but a mark may reference it as a Tracking UID or image."""
    for annotation_uid in annotation_index.ANNOTATIONS_BY_REFERENCE.list_members(txn, uid):
        annotation = ANNOTATIONS.get(txn, annotation_uid)
        if annotation and any(uid in mark.tracking_uids for mark in annotation.marks):
            _raise_no_case(txn, annotation.study_uid, annotation.sop_instance_uid, "lesion")
    raise NotFoundError(f"unknown UID: nothing is stored under {uid}")


def _raise_no_case(txn: Txn, study_uid: str, uid: str, kind: str | None) -> NoReturn:
    if catalogue.is_rejected(txn, uid):
        raise InputError("a rejection note has withdrawn that object")
    if WITHDRAWN.has(txn, uid):
        raise InputError("a corrected report has replaced that mark")
    if ANNOTATIONS.has(txn, uid):
        owners = [f"annotation {uid}", *(f"study {s}" for s in _get_marked_studies(txn, uid))]
        diagnostics = [d for owner in owners for d in get_diagnostics(txn, owner) if d.uid == uid]
        diagnostics.sort(key=lambda diagnostic: not diagnostic.problem)
        raise InputError(diagnostics[0].text if diagnostics else "the object marks no lesion")
    modalities = STUDIES.require(txn, study_uid).attributes.get("ModalitiesInStudy", "")
    if kind != "lesion" and "PT" in modalities.split("\\"):
        ids = cases.get_study_case_ids(txn, study_uid)
        if ids.petct:
            raise InputError("that series is not part of the study's indexed PET-CT")
        if diagnostics := [*ids.petct_diagnostics, *get_diagnostics(txn, f"study {study_uid}")]:
            raise InputError(diagnostics[0].text)
        raise InputError("the PET-CT is not indexed: is HSM turned off?")
    if kind == "petct":
        raise InputError("that method compares PET-CTs, and the study has no PET")
    suffix = _format_diagnostic_suffix(txn, study_uid, uid)
    if not suffix and cases.get_study_case_ids(txn, study_uid).detections:
        suffix = ", or the UID of one of its unconfirmed detections"
    raise InputError(f"no lesion is marked there: mark one, or give a box{suffix}")


def _format_diagnostic_suffix(txn: Txn, study_uid: str, uid: str) -> str:
    record = catalogue.INSTANCES.get(txn, uid) or catalogue.SERIES.get(txn, uid)
    diagnostics = get_diagnostics(txn, f"study {study_uid}")
    return next((f"; {d.text}" for d in diagnostics if d.problem or (record and d.uid == uid)), "")


def wait_until_indexed(
    store: Store, uid: str, timeout_seconds: float, is_cancelled: Callable[[], bool]
) -> None:
    """Prioritize the jobs that affect `uid`, and wait for them.

    Raises after `timeout_seconds`, or at once if `MAX_WAITING_QUERIES` are already waiting.
    """

    def is_indexed() -> bool:
        if is_cancelled():
            raise InputError("the client cancelled the query")
        with store.read() as txn:
            jobs = _find_pending_jobs(txn, uid)
            has_index = GENERATIONS.has(txn, "current")
        if any(not job.urgent for job in jobs):
            with store.write() as txn:
                for job in _find_pending_jobs(txn, uid):
                    job_queue.prioritize_job(txn, job)
        return has_index and not jobs

    if is_indexed():
        return
    deadline = time.monotonic() + timeout_seconds
    with _count_waiting_query():
        while not is_indexed():
            if time.monotonic() >= deadline:
                raise NotReadyError(
                    f"still being indexed after {timeout_seconds:g} s; ask again shortly"
                )
            time.sleep(_POLL_SECONDS * len(_waiting_threads))


@contextmanager
def _count_waiting_query() -> Iterator[None]:
    with _waiting_lock:
        if len(_waiting_threads) >= MAX_WAITING_QUERIES:
            raise NotReadyError(
                f"still being indexed, and {MAX_WAITING_QUERIES} queries wait; ask again"
            )
        _waiting_threads.add(threading.current_thread())
    try:
        yield
    finally:
        _waiting_threads.remove(threading.current_thread())


def _find_pending_jobs(txn: Txn, uid: str) -> list[Job]:
    """Return the jobs that could change what `uid` resolves to."""
    if not JOBS.count(txn):
        return []
    annotation_uids = {_find_latest_revision(txn, uid), *_list_annotations_in_series(txn, uid)}
    annotation_uids.update(annotation_index.ANNOTATIONS_BY_REFERENCE.list_members(txn, uid))
    study_uids = {study for key in annotation_uids for study in _get_marked_studies(txn, key)}
    if own_study_uid := resolve_study_uid(txn, uid):
        study_uids.add(own_study_uid)
    jobs = [job_queue.find_job(txn, "study", study_uid) for study_uid in study_uids]
    for job in JOBS.list_by_prefix(txn, "annotation "):
        # An unknown UID may be a Tracking UID in any report that is yet to be read.
        if not study_uids or resolve_study_uid(txn, job.subject) in study_uids:
            jobs.append(job)
    return [job for job in jobs if job and job.triggers_rules]
