"""Turns the indexing of live instances into events, in the transaction that stores its result."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from dicomnode.annotations.model import Annotation
from dicomnode.indexing.context import StudyChange
from dicomnode.indexing.pipeline import Pipeline
from dicomnode.node import Node
from dicomnode.routing.priors import request_priors
from dicomnode.routing.state_machine import Event, advance_evaluation, advance_fetch
from dicomnode.settings import Settings
from dicomnode.storage import cases, tasks, triggers
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.job_queue import Job
from dicomnode.storage.lesion_analyses import ANALYSIS_VERSION
from dicomnode.storage.tables import Txn


def create_pipeline(node: Node) -> Pipeline:
    """Return a pipeline whose jobs trigger the node's rules."""
    return Pipeline(node, TriggerListener(node.settings))


@dataclass(frozen=True)
class TriggerListener:
    """The pipeline's `IndexingListener`, so that `indexing` need not import `routing`."""

    settings: Settings

    def before_annotation_stored(self, txn: Txn, job: Job, annotation: Annotation) -> None:
        """Record a live annotation. Reading a stored one again triggers nothing."""
        uid = annotation.sop_instance_uid
        earlier = cases.ANNOTATIONS.get(txn, uid)  # perhaps of a truncated copy
        has_new_marks = annotation.marks and not (earlier and earlier.marks)
        if job.live and self.settings.peers and has_new_marks:
            triggers.put_live_annotation(txn, uid, placed_in=())

    def after_study_stored(self, txn: Txn, job: Job, change: StudyChange) -> None:
        """Trigger the rules for the study's live marks and PET-CT, and fetch what is missing."""
        if not job.triggers_rules:
            return
        study_uid, live_uids, trigger_uids = job.subject, set(), []
        failed_uids = {diagnostic.uid for diagnostic in change.diagnostics if diagnostic.problem}
        owner_uids: dict[str, str] = {}  # the unplaced live annotation that needs each object
        for annotation in change.annotations:
            uid = annotation.sop_instance_uid
            if (placed_in := triggers.LIVE_MARKS.get(txn, uid)) is None:
                continue
            live_uids.add(uid)
            if study_uid not in placed_in:
                trigger_uids.append(uid)
                owner_uids |= dict.fromkeys(_iterate_source_uids(annotation), uid)
                if failed_uids.isdisjoint(_iterate_source_uids(annotation)):
                    triggers.put_live_annotation(txn, uid, (*placed_in, study_uid))
        # New outlines change the IDs of lesions whose marks and images have not changed.
        previous = change.previous_ids
        is_upgraded = bool(previous.lesions) and previous.analysis_version != ANALYSIS_VERSION
        for lesion in (
            cases.list_study_lesions(txn, study_uid) if job.live and not is_upgraded else ()
        ):
            if lesion.id not in change.previous_ids.lesions:
                trigger_uids += [uid for uid in lesion.mark_uids if uid in live_uids]
        if trigger_uids and cases.get_study_case_ids(txn, study_uid).lesions:
            request_priors(txn, self.settings, study_uid, trigger_uids)
        if _is_petct_trigger(txn, job, change.previous_ids.petct):
            trigger_uids.append(study_uid)
        if trigger_uids and self.settings.rules:
            advance_evaluation(txn, study_uid, Event.TRIGGER_RECEIVED, trigger_uids)
        self._update_fetch(txn, study_uid, owner_uids)

    def _update_fetch(self, txn: Txn, study_uid: str, owner_uids: dict[str, str]) -> None:
        marks = cases.WAITING_MARKS.get(txn, study_uid) or ()
        waiting = tuple(mark for mark in marks if mark.annotation_uid in owner_uids)
        if fetch := triggers.SERIES_FETCHES.get(txn, study_uid):
            if not (waiting or triggers.list_partial_series(txn, fetch)):
                advance_fetch(txn, study_uid, Event.FETCH_ENDED)
            elif fetch.waiting != waiting:
                triggers.put_series_fetch(txn, replace(fetch, waiting=waiting))
                self._schedule_fetch(txn, fetch, delay_seconds=0)
        elif waiting:
            instance = INSTANCES.get(txn, owner_uids[waiting[0].annotation_uid])
            sender = instance.source if instance else ""
            if self.settings.list_fetch_sources(sender):
                fetch = triggers.PendingSeriesFetch(study_uid, waiting, sender)
                advance_fetch(txn, study_uid, Event.MARK_UNPLACED, fetch)
                # A sender that forwards the whole study gets time to start on the images.
                self._schedule_fetch(txn, fetch, self.settings.fetch.wait_seconds)

    def _schedule_fetch(
        self, txn: Txn, fetch: triggers.PendingSeriesFetch, delay_seconds: float
    ) -> None:
        reachable = list_reachable_sources(txn, self.settings, fetch.sender)
        peer = next(iter(reachable or self.settings.list_fetch_sources(fetch.sender)), "")
        uid = fetch.study_uid
        tasks.schedule_task(
            txn, "fetch", uid, peer=peer, study_uid=uid, delay_seconds=delay_seconds
        )


def list_reachable_sources(txn: Txn, settings: Settings, sender: str) -> list[str]:
    """Return the peers to ask for the images of a mark, without those that are known to be down."""
    sources = settings.list_fetch_sources(sender)
    return [peer for peer in sources if not tasks.get_lane(txn, "fetch", peer).outage]


def _is_petct_trigger(txn: Txn, job: Job, previous_ids: tuple[int, ...]) -> bool:
    """Any source may complete a live PET-CT, but a later change must itself arrive live."""
    case_ids = cases.get_study_case_ids(txn, job.subject).petct
    if not case_ids or case_ids[0] in previous_ids or (previous_ids and not job.live):
        return False
    series_uids = cases.get_indexed_case(txn, case_ids[0]).case.series_uids
    return any(triggers.LIVE_SERIES.has(txn, uid) for uid in series_uids)


def _iterate_source_uids(annotation: Annotation) -> Iterator[str]:
    """Yield the annotation's UID, and those of the segmentations that its marks reference."""
    yield annotation.sop_instance_uid
    yield from filter(None, (mark.target.segmentation_uid for mark in annotation.marks))
