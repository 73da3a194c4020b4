"""Fetches the cases of one study: its marks and their series, its PET-CT, and its chest CT."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from dicomnode.annotations.model import MarkTarget
from dicomnode.annotations.targets import find_target_series
from dicomnode.backfill import archives
from dicomnode.backfill.archives import (
    DOCUMENT_MODALITIES,
    IMAGE_MODALITIES,
    MARK_MODALITIES,
    REJECTION_MODALITIES,
)
from dicomnode.backfill.chest_selection import ChestSelector, SkipCause
from dicomnode.backfill.petct_selection import select_petct_series
from dicomnode.dicom.sop_classes import (
    ANNOTATION_CLASSES,
    ANNOTATION_KIND_BY_SOP_CLASS,
    DOCUMENT_CLASSES,
)
from dicomnode.indexing import annotation_job
from dicomnode.indexing.detection_series import list_detection_stacks
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.jobs.worker_pool import WorkerPool, WorkerTaskError
from dicomnode.network.client import RequestRefusedError
from dicomnode.network.remote_series import ExcludedStudyError
from dicomnode.storage import job_queue, retention
from dicomnode.storage.backfills import ArchiveSeries, PendingStudy
from dicomnode.storage.calipers import WAITING_CALIPERS
from dicomnode.storage.cases import ANNOTATIONS, list_series_stacks
from dicomnode.storage.catalogue import Instance, list_instance_uids, list_instances
from dicomnode.storage.detections import DETECTIONS
from dicomnode.storage.eviction_files import list_evicted_instances
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from retrieval.detection import DETECTOR_VERSION
from retrieval.errors import ReportableError


def may_contain_marks(sop_class_uid: str) -> bool:
    """An archive need not return SOPClassUID, so an empty one may."""
    return not sop_class_uid or ANNOTATION_KIND_BY_SOP_CLASS.get(sop_class_uid, "dose") != "dose"


def _awaits_detector(txn: Txn, series: ArchiveSeries) -> bool:
    """Return whether the current detector has yet to read a series that the node has indexed."""
    if stored := DETECTIONS.get(txn, series.study_uid):
        used_uids = {stored.series_uid, *(detection.series_uid for detection in stored.detections)}
        is_input = series.uid in used_uids or series.modality == "PT"
        return is_input and stored.version != DETECTOR_VERSION
    return bool(list_detection_stacks(list_series_stacks(txn, series.uid)))


def wait_for_annotation_jobs(store: Store, uids: Collection[str], timeout_seconds: float) -> bool:
    """Wait until the pipeline has read the instances `uids`. Return False on a timeout."""

    def are_read() -> bool:
        with store.read() as txn:
            return not any(job_queue.find_job(txn, "annotation", uid) for uid in uids)

    return store.wait_until(are_read, timeout_seconds)


@dataclass
class CaseFetcher:
    """Fetches one study. What the node already stores is not fetched again."""

    store: Store
    archive: archives.Archive
    annotation_workers: WorkerPool  # the pipeline's workers may be busy for a long time
    before_fetch: Callable[[], None] = lambda: None
    after_fetch: Callable[[int], None] = lambda instance_count: None
    takes_chest_cts: bool = True
    study_uids: set[str] = field(default_factory=set)  # whose images make cases
    annotation_uids: set[str] = field(default_factory=set)  # of instances that may hold marks
    instance_count: int = 0  # fetched
    excluded_study_uids: set[str] = field(default_factory=set)  # never stored
    kinds: set[str] = field(default_factory=set)  # "marked_studies", "petct_studies", "chest_cts"
    skip_cause: SkipCause | None = None  # if it is of no kind
    _series_by_study: dict[str, list[ArchiveSeries]] = field(default_factory=dict)
    _petct_series_by_study: dict[str, list[ArchiveSeries]] = field(default_factory=dict)
    _refusals: list[RequestRefusedError] = field(default_factory=list)

    def fetch_study(self, pending_study: PendingStudy) -> None:
        """Fetch every required series. If any was refused, raise the first refusal at the end."""
        study_uid = pending_study.study_uid
        self._series_by_study, self._refusals = {}, []  # of an attempt that an outage ended
        modalities = {s.modality for s in self._list_series(study_uid, pending_study.series_count)}
        if not archives.may_contain_cases(modalities):
            self.skip_cause = "no_ct"
            return
        targets = self._fetch_marks(study_uid)
        for other_uid in {t.study_uid for t in targets if t.segmentation_uid} - {"", study_uid}:
            targets |= self._fetch_marks(other_uid)
        required: set[ArchiveSeries] = set()
        for target in targets:  # its images are in the study that it names, or else in this one
            uids = dict.fromkeys((target.study_uid, study_uid))
            by_study = (self._list_target_series(target, uid) for uid in uids)
            required.update(next(filter(None, by_study), ()))
        required.update(self._list_caliper_series(study_uid))
        marked, has_new_marks = set(required), self.instance_count > 0
        self.kinds = {"marked_studies"} if marked else set()
        if modalities >= IMAGE_MODALITIES:
            self.kinds.add("petct_studies")
            required.update(self._list_petct_series(study_uid))
        elif chest := self._select_chest_series(pending_study, marked):
            self.kinds.add("chest_cts")
            if chest not in required:
                self._mark_cached(chest)
            required.add(chest)
        self.study_uids = {series.study_uid for series in required}
        for uid in sorted(self.study_uids):
            for series in self._list_notes_and_documents(uid):
                self._fetch_series(series)
            for series in sorted((s for s in required if s.study_uid == uid), key=lambda s: s.uid):
                self._fetch_series(series, has_new_marks and series in marked)
            with self.store.write() as txn:
                job_queue.end_quiet_period(txn, uid)
        self.study_uids -= self.excluded_study_uids
        if self._refusals:
            raise self._refusals[0]

    def cache_series(self, series: ArchiveSeries) -> None:
        """Fetch one series only to detect or track lesions in. Raises its refusal, if any."""
        earlier_count = self.instance_count
        self._mark_cached(series)
        self._fetch_series(series)
        if self._refusals:
            raise self._refusals[0]
        if self.instance_count > earlier_count:
            with self.store.write() as txn:
                job_queue.end_quiet_period(txn, series.study_uid)

    def _list_caliper_series(self, study_uid: str) -> list[ArchiveSeries]:
        """Return the series that imported calipers wait for. A caliper names only its image."""

        def is_awaited(series: ArchiveSeries) -> bool:
            uids = self.archive.list_instances(series)
            with self.store.read() as txn:
                return any(WAITING_CALIPERS.has(txn, uid) for uid in uids)

        with self.store.read() as txn:
            modalities = ["CT"] if WAITING_CALIPERS.count(txn) else []
        return list(filter(is_awaited, self._select_series(study_uid, modalities)))

    def _select_chest_series(
        self, study: PendingStudy, marked: Collection[ArchiveSeries]
    ) -> ArchiveSeries | None:
        if not self.takes_chest_cts:
            self.skip_cause = None if marked else "detection_off"
            return None
        cts = self._select_series(study.study_uid, ["CT"])
        with self.store.read() as txn:
            detections = DETECTIONS.get(txn, study.study_uid)
        if detected := [s for s in cts if detections and s.uid == detections.series_uid]:
            return detected[0]
        if study.study_uid in self.excluded_study_uids:
            return None
        free_uids = {s.uid for s in cts if s in marked or self._get_stored_uids(s)}
        selector = ChestSelector(self.archive, self.annotation_workers)
        try:
            selected = selector.select_series(cts, study.description, free_uids)
        except ExcludedStudyError:
            self.excluded_study_uids.add(study.study_uid)
            return None
        if isinstance(selected, ArchiveSeries):
            return selected
        self.skip_cause = None if marked else selected
        return None

    def _mark_cached(self, series: ArchiveSeries) -> None:
        """A directory cannot confirm that it will return images, so those are no cache."""
        if isinstance(self.archive, archives.PacsArchive):
            with self.store.write(notify=False) as txn:
                retention.mark_cached(txn, series.study_uid, series.uid, self.archive.ae_title)

    def _list_notes_and_documents(self, study_uid: str) -> list[ArchiveSeries]:
        """Return the KOSs, which may reject images, and the series of reports in PDF."""

        def has_reports(series: ArchiveSeries) -> bool:
            sop_classes = set(self.archive.list_instances(series).values())
            return bool(sop_classes) and sop_classes <= ANNOTATION_CLASSES | DOCUMENT_CLASSES

        documents = filter(has_reports, self._select_series(study_uid, DOCUMENT_MODALITIES))
        return [*self._select_series(study_uid, REJECTION_MODALITIES), *documents]

    def _fetch_marks(self, study_uid: str) -> set[MarkTarget]:
        """Fetch a study's marks, and return the targets that they refer to."""
        targets: set[MarkTarget] = set()
        mark_series = self._select_series(study_uid, MARK_MODALITIES)
        for series in filter(self._may_contain_marks, mark_series):
            self._fetch_series(series)
            with self.store.read() as txn:
                instances = list_instances(txn, series.uid)
            for instance in instances:
                if instance.sop_class_uid in ANNOTATION_CLASSES:
                    self.annotation_uids.add(instance.uid)
                    targets.update(self._read_targets(instance))
        return targets

    def _may_contain_marks(self, series: ArchiveSeries) -> bool:
        """Nearly every CT has a dose report, which is an SR too."""
        if series.modality != "SR" or self._get_stored_uids(series):
            return True
        sop_classes = self.archive.list_instances(series).values()
        is_incomplete = len(sop_classes) < (series.instance_count or 1)
        return is_incomplete or any(map(may_contain_marks, sop_classes))

    def _read_targets(self, instance: Instance) -> Iterator[MarkTarget]:
        with self.store.read() as txn:
            annotation = ANNOTATIONS.get(txn, instance.uid)
            reader = InstanceReader.from_instances(self.store, txn, [instance])
        try:
            annotation = annotation or self.annotation_workers.call(
                annotation_job.read_stored_annotation, reader, instance.uid
            )
        except (ReportableError, WorkerTaskError) as error:
            message = f"the marks of {instance.uid} are unread: {error}"
            self._refusals.append(RequestRefusedError(message))
        else:
            yield from (mark.target for mark in annotation.marks)

    def _list_target_series(self, target: MarkTarget, study_uid: str) -> list[ArchiveSeries]:
        """Return the series that locate a mark. One on a PET series needs all of the PET-CT."""
        by_uid = {s.uid: s for s in self._select_series(study_uid, IMAGE_MODALITIES)}
        frames = {uid: series.frame_of_reference_uid for uid, series in by_uid.items()}
        uids = find_target_series(target, frames, lambda s, uid: self._has_instance(by_uid[s], uid))
        is_pet = any(by_uid[uid].modality == "PT" for uid in uids)
        return [
            *(by_uid[uid] for uid in uids),
            *(self._list_petct_series(study_uid) if is_pet else ()),
        ]

    def _list_petct_series(self, study_uid: str) -> list[ArchiveSeries]:
        if study_uid not in self._petct_series_by_study:
            selected = self._select_series(study_uid, IMAGE_MODALITIES)
            try:
                if not all(map(self._is_complete, selected)):
                    selected = select_petct_series(self.archive, self.annotation_workers, selected)
            except ExcludedStudyError:
                self.excluded_study_uids.add(study_uid)
            self._petct_series_by_study[study_uid] = selected
        return self._petct_series_by_study[study_uid]

    def _has_instance(self, series: ArchiveSeries, uid: str) -> bool:
        return uid in self._get_stored_uids(series) or self.archive.has_instance(series, uid)

    def _fetch_series(self, series: ArchiveSeries, has_new_marks: bool = False) -> None:
        if series.study_uid in self.excluded_study_uids:
            return
        if self._needs_evicted_images(series, has_new_marks) or not self._is_complete(series):
            self.before_fetch()
            try:
                instance_count = self.archive.fetch_series(series)
            except ExcludedStudyError:
                self.excluded_study_uids.add(series.study_uid)
            except RequestRefusedError as refusal:
                self._refusals.append(refusal)
            else:
                self.instance_count += instance_count
                self.after_fetch(instance_count)

    def _needs_evicted_images(self, series: ArchiveSeries, has_new_marks: bool) -> bool:
        """A job cannot fetch them by itself unless the node is serving."""
        with self.store.read() as txn:
            has_failed = job_queue.FAILED_JOBS.has(txn, f"study {series.study_uid}")
            is_needed = has_new_marks or has_failed
            is_needed |= self.takes_chest_cts and _awaits_detector(txn, series)
            return is_needed and bool(list_evicted_instances(txn, series.uid))

    def _is_complete(self, series: ArchiveSeries) -> bool:
        stored_uids = self._get_stored_uids(series)
        if not stored_uids or series.instance_count:
            return len(stored_uids) >= (series.instance_count or 1)
        return stored_uids == self.archive.list_instances(series).keys()

    def _get_stored_uids(self, series: ArchiveSeries) -> set[str]:
        with self.store.read() as txn:
            return set(list_instance_uids(txn, series.uid))

    def _select_series(self, study_uid: str, modalities: Collection[str]) -> list[ArchiveSeries]:
        return [series for series in self._list_series(study_uid) if series.modality in modalities]

    def _list_series(self, study_uid: str, count: int | None = None) -> list[ArchiveSeries]:
        if study_uid not in self._series_by_study and archives.is_literal_key(study_uid):
            all_series, is_truncated = self.archive.list_series(study_uid, count)
            self._series_by_study[study_uid] = all_series
            if is_truncated:
                message = "a limit on C-FIND results hides some of its series"
                self._refusals.append(RequestRefusedError(message))
        return self._series_by_study.get(study_uid, [])
