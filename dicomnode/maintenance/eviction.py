"""Keeps received files within the disk budget, by evicting images that the PACS also holds.

The slices through each lesion and its margin are retained as received, so searching, rendering
and reindexing need nothing from the PACS.
"""

from functools import partial
from itertools import product

import numpy as np
from pydicom import Dataset

from dicomnode.dicom.building import build_dataset
from dicomnode.dicom.sop_classes import IMAGE_CLASSES
from dicomnode.dicom.values import get_string
from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.network.client import RequestRefusedError, connect_to_peer
from dicomnode.network.negotiation import STUDY_FIND
from dicomnode.network.series_fetch import fetch_series
from dicomnode.node import Node
from dicomnode.settings import Settings
from dicomnode.storage import cases, eviction, eviction_files, retention, tasks
from dicomnode.storage.catalogue import SERIES, Instance, is_rejected, list_instances
from dicomnode.storage.commitments import is_committed
from dicomnode.storage.eviction import CACHED_SERIES, RESTORE_REQUESTS
from dicomnode.storage.job_queue import FAILED_JOBS, JOBS
from dicomnode.storage.peer_states import record_peer_response
from dicomnode.storage.tables import Txn
from dicomnode.storage.tasks import Task
from dicomnode.tracks import planning
from dicomnode.util.errors import PeerError
from dicomnode.util.logs import describe_error
from retrieval.geometry import Box

RETAINED_MARGIN_MM = 25.0  # plus the lesion's width: covers segmentation and every method


def evict_oldest_series(node: Node, ae_title: str, received_before: float) -> bool:
    """Evict the evictable images of the oldest series, if the peer `ae_title` can return them.

    Returns False if no series predates `received_before` (seconds since 1970).
    """
    store = node.store
    eviction_files.delete_evicted_files(store)
    with store.read() as txn:
        if (uid := eviction.find_oldest_series(txn, received_before)) is None:
            return False
        images = _list_evictable_images(txn, uid)
    try:
        safe_uids = find_retrievable_uids(node.settings, ae_title, images[0]) if images else set()
    except RequestRefusedError:
        with store.write() as txn:
            eviction.enqueue_for_eviction(txn, uid)  # so that it does not block newer series
        raise
    with store.write() as txn:
        images = _list_evictable_images(txn, uid)  # a storage commitment may be new
        evicted = [image for image in images or () if image.uid in safe_uids]
        if evicted == images:
            eviction.dequeue_from_eviction(txn, uid)
        else:  # retry later: the study's work may end, and the PACS may yet receive the rest
            eviction.enqueue_for_eviction(txn, uid)
        if evicted:
            eviction_files.evict_instances(store.files, txn, evicted, ae_title)
    if evicted:
        eviction_files.delete_evicted_files(store)
        study_uid = evicted[0].study_uid
        store.audit.record("node", "evict", study=study_uid, series=uid, images=len(evicted))
    return True


def has_pending_work(txn: Txn, study_uid: str) -> bool:
    """Return whether a queued or failed job, a waiting mark or a search may need its images."""
    keys = f"study {study_uid}", f"detection {study_uid}"
    has_job = any(table.has(txn, key) for table in (JOBS, FAILED_JOBS) for key in keys)
    if has_job or cases.WAITING_MARKS.has(txn, study_uid):
        return True
    # A search needs two studies at once, so evicting one while the other returns would never end.
    awaited_uids = planning.list_awaited_series(txn, planning.list_patient_studies(txn, study_uid))
    is_restoring = planning.is_restoring(txn, awaited_uids)
    return is_restoring or bool(planning.list_unfinished_jobs(txn, study_uid))


def _list_evictable_images(txn: Txn, series_uid: str) -> list[Instance] | None:
    """Return the images that no case needs; None while work on their study is pending."""
    if (series := SERIES.get(txn, series_uid)) is None:
        return []
    if has_pending_work(txn, series.study_uid):
        return None
    images = [i for i in list_instances(txn, series_uid) if i.sop_class_uid in IMAGE_CLASSES]
    images = [image for image in images if not eviction.is_evicted(txn, image)]
    regions = _list_retained_regions(txn, series.study_uid, series_uid)
    retained_uids = set()
    for stack, box in product(cases.list_series_stacks(txn, series_uid), regions):
        retained_uids |= _find_intersecting_uids(stack, box)
    evictable = [i for i in images if i.uid not in retained_uids and not is_committed(txn, i.uid)]
    return evictable[1:] if evictable == images else evictable  # a rebuild needs one header


def _list_retained_regions(txn: Txn, study_uid: str, series_uid: str) -> list[Box]:
    """Return the regions that the series' cases need: around lesions, and a PET-CT's chest."""
    study_cases = (entry.case for entry in retention.list_study_cases(txn, study_uid))
    own_cases = [case for case in study_cases if series_uid in case.series_uids]
    regions = [c.box.padded(max(c.box.widths) + RETAINED_MARGIN_MM) for c in own_cases if c.box]
    if centres := [case.centre for case in own_cases if not case.box]:
        regions.append(Box.from_points(centres).padded(RETAINED_MARGIN_MM))
    return regions


def _find_intersecting_uids(stack: Stack, box: Box) -> set[str]:
    """Return the UIDs of the images that intersect `box`, and one more on either side."""
    depths = box.corners @ layout.compute_normal(stack.orientation)
    first, last = np.searchsorted(layout.compute_depths(stack), [depths.min(), depths.max()])
    return {s.image.sop_instance_uid for s in stack.slices[max(first - 1, 0) : last + 1]}


def find_retrievable_uids(settings: Settings, ae_title: str, image: Instance) -> set[str]:
    """Return the SOP Instance UIDs in the series of `image` that the peer can send back.

    Where an image has no InstanceAvailability, that of its series applies.
    """
    keys = {"StudyInstanceUID": image.study_uid, "SeriesInstanceUID": image.series_uid}
    build_query = partial(build_dataset, InstanceAvailability="", **keys)
    with connect_to_peer(settings, ae_title, STUDY_FIND) as pacs:
        matches = list(pacs.send_find(build_query(QueryRetrieveLevel="IMAGE", SOPInstanceUID="")))
        if not all(map(_get_availability, matches)):
            series_matches = list(pacs.send_find(build_query(QueryRetrieveLevel="SERIES")))
            if not all(map(_is_retrievable, series_matches)):
                matches = list(filter(_get_availability, matches))
    return {get_string(match, "SOPInstanceUID") for match in matches if _is_retrievable(match)}


def _get_availability(match: Dataset) -> str:
    return get_string(match, "InstanceAvailability").upper()


def _is_retrievable(match: Dataset) -> bool:
    """OFFLINE needs manual intervention, and UNAVAILABLE cannot be sent (PS3.4 C.4.1.1.3.2)."""
    return _get_availability(match) in ("", "ONLINE", "NEARLINE")


def restore_evicted_series(node: Node, task: Task) -> None:
    """Fetch an evicted series that a caller waits for. A failure is stored for that caller."""
    with node.store.read() as txn:
        request = RESTORE_REQUESTS.get(txn, task.subject)
    if request and not request.error_message:
        _refetch_series(node, request)
    with node.store.write() as txn:
        request = RESTORE_REQUESTS.get(txn, task.subject)
        if request is None and (source := node.settings.disk.source):
            record_peer_response(txn, source)
        if request is None or request.error_message:  # else it has been requested again
            tasks.remove_task(txn, task.kind, task.subject)


def get_series_source(txn: Txn, settings: Settings, series_uid: str) -> str:
    """Return the peer that must confirm a series' images before they go, and sends them again."""
    cached = CACHED_SERIES.get(txn, series_uid)
    if cached and (cached.peer in settings.peers or not settings.disk.source):
        return cached.peer
    return settings.disk.source or eviction.EVICTED_TO.get(txn, series_uid) or ""


def _refetch_series(node: Node, request: eviction.RestoreRequest) -> None:
    uid, error_message = request.series_uid, ""
    with node.store.read() as txn:
        ae_title = get_series_source(txn, node.settings, uid)
    try:
        fetch_series(node, ae_title, request.study_uid, uid)
        with node.store.read() as txn:
            evicted = eviction_files.list_evicted_instances(txn, uid)
            if missing := [image for image in evicted if not is_rejected(txn, image.uid)]:
                raise PeerError(f"{ae_title} did not send {len(missing)} images of series {uid}")
    except Exception as error:
        error_message = describe_error(error)
    with node.store.write() as txn:
        eviction.finish_restore(txn, request, error_message)
