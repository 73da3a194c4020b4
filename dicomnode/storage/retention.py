"""Released series: their images are evicted, their rows packed into one, and their crops retained.

A series is unpacked when one of its images arrives again, and is then like any evicted series.
"""

from collections.abc import Collection, Iterator
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from dicomnode.dicom.sop_classes import IMAGE_CLASSES
from dicomnode.storage import cases, catalogue, eviction
from dicomnode.storage.cases import ASSEMBLED_SERIES, IndexedCase, add_to_total
from dicomnode.storage.catalogue import PACKED_INSTANCES, SERIES, STUDIES, Instance
from dicomnode.storage.detections import DETECTIONS
from dicomnode.storage.eviction import CACHED_SERIES, EVICTED_INSTANCES, EVICTED_TO, CachedSeries
from dicomnode.storage.files import iterate_object_paths
from dicomnode.storage.job_queue import enqueue_job
from dicomnode.storage.lesion_analyses import LESION_ANALYSES
from dicomnode.storage.retained_files import (
    RETAINED_SUFFIX,
    SeriesRecord,
    make_retained_name,
    read_retained_file,
)
from dicomnode.storage.store import META, Store
from dicomnode.storage.tables import TABLES, Table, Txn


class RetainedSeries(Struct, frozen=True, array_like=True):
    series_uid: str
    study_uid: str
    size: int  # of its file, in bytes

    @property
    def file(self) -> str:
        return make_retained_name(self.study_uid, self.series_uid)


RETAINED_SERIES = Table("retained-series", RetainedSeries, rebuild="clear", erase="custom")


def mark_cached(txn: Txn, study_uid: str, series_uid: str, ae_title: str) -> None:
    """Call it before fetching a series only to detect or track. A stored one is unaffected."""
    if not SERIES.has(txn, series_uid):
        CACHED_SERIES.put(txn, series_uid, CachedSeries(study_uid, ae_title))


def list_study_cases(txn: Txn, study_uid: str) -> list[IndexedCase]:
    """Return every case of a study, the confirmed lesions before the unconfirmed ones."""
    case_ids = cases.get_study_case_ids(txn, study_uid).all_ids
    return [cases.get_indexed_case(txn, case_id) for case_id in case_ids]


def create_series_record(txn: Txn, series_uid: str, peer: str) -> SeriesRecord:
    series = SERIES.require(txn, series_uid)
    instances = catalogue.list_instances(txn, series_uid)
    shown = chain.from_iterable(e.case.images for e in list_study_cases(txn, series.study_uid))
    return SeriesRecord(
        series,
        STUDIES.require(txn, series.study_uid),
        peer,
        tuple(instance for instance in instances if instance.sop_class_uid in IMAGE_CLASSES),
        ASSEMBLED_SERIES.get(txn, series_uid),
        tuple(sorted({i.sop_instance_uid for i in shown if i.series_uid == series_uid})),
        tuple(_iterate_analyses(txn, series.study_uid)),
    )


def _iterate_analyses(txn: Txn, study_uid: str) -> Iterator[tuple[str, bytes, bytes]]:
    for table in (DETECTIONS, LESION_ANALYSES):
        if record := table.get_record(txn, study_uid):
            yield table.name, *record


def release_images(txn: Txn, record: SeriesRecord, uids: Collection[str], file_size: int) -> None:
    """Evict the images `uids`, and pack all evicted rows. The retained file must be on disk.

    Call `eviction_files.delete_evicted_files` after the commit.
    """
    series_uid = record.series.uid
    unpack_series(txn, series_uid)
    for image in record.images:
        if image.uid in uids:
            eviction.mark_evicted(txn, image)
    _pack_evicted_images(txn, record)
    _put_retained_row(txn, record, file_size)
    META.put(txn, "evicting", series_uid)


def _pack_evicted_images(txn: Txn, record: SeriesRecord) -> None:
    series_uid = record.series.uid
    evicted = [image for image in record.images if EVICTED_INSTANCES.has(txn, image.uid)]
    for image in evicted:
        EVICTED_INSTANCES.delete(txn, image.uid)
    catalogue.pack_instances(txn, series_uid, evicted, record.case_image_uids)
    EVICTED_TO.put(txn, series_uid, record.peer)


def unpack_series(txn: Txn, series_uid: str) -> None:
    """Give each packed image of a series its row again, as an evicted instance."""
    if instances := catalogue.unpack_instances(txn, series_uid):
        for instance in instances:
            EVICTED_INSTANCES.put(txn, instance.uid, True)
        eviction.enqueue_for_eviction(txn, series_uid)


def _put_retained_row(txn: Txn, record: SeriesRecord, size: int) -> None:
    series = record.series
    remove_retained_row(txn, series.uid)
    RETAINED_SERIES.put(txn, series.uid, RetainedSeries(series.uid, series.study_uid, size))
    add_to_total(txn, "bytes", size)


def remove_retained_row(txn: Txn, series_uid: str) -> RetainedSeries | None:
    """Return the removed row, whose file the caller deletes."""
    if row := RETAINED_SERIES.get(txn, series_uid):
        RETAINED_SERIES.delete(txn, series_uid)
        add_to_total(txn, "bytes", -row.size)
    return row


def catalogue_released_series(store: Store, txn: Txn, old_txn: Txn) -> None:
    """In a rebuild, add the images that have no file, from the retained files or else `old_txn`."""
    for path in iterate_object_paths(store.files.objects_directory, RETAINED_SUFFIX):
        if retained := read_retained_file(path):
            record = retained.record
            if study := STUDIES.get(old_txn, record.study.uid):  # it has any later correction
                record = replace(record, study=study) if study.from_images else record
            if _catalogue_record(txn, record):
                _put_retained_row(txn, record, path.stat().st_size)
    for packed in PACKED_INSTANCES.values(old_txn):
        series = SERIES.get(old_txn, uid := packed.series_uid)
        study = STUDIES.get(old_txn, series.study_uid) if series else None
        if series and study and not RETAINED_SERIES.has(txn, uid):
            images = tuple(catalogue.list_packed_instances(old_txn, uid))
            peer, assembled = EVICTED_TO.get(old_txn, uid) or "", ASSEMBLED_SERIES.get(old_txn, uid)
            _catalogue_record(txn, SeriesRecord(series, study, peer, images, assembled))
            eviction.request_restore(txn, eviction.RestoreRequest(uid, study.uid))


def _catalogue_record(txn: Txn, record: SeriesRecord) -> bool:
    """Return False, and add nothing, if the series has since moved to another study."""
    series_uid, study_uid = record.series.uid, record.study.uid
    if (SERIES.get(txn, series_uid) or record.series).study_uid != study_uid:
        return False
    study = STUDIES.get(txn, study_uid) or catalogue.Study(study_uid, {}, False)
    if not study.from_images:
        modalities = {"ModalitiesInStudy": study.attributes.get("ModalitiesInStudy", "")}
        attributes = record.study.attributes | modalities
        catalogue.put_study(txn, replace(study, attributes=attributes, from_images=True))
    for image in record.images:
        if not catalogue.INSTANCES.has(txn, image.uid):
            _add_evicted_image(txn, record, image)
    if record.assembled:
        ASSEMBLED_SERIES.put(txn, series_uid, record.assembled)
    for name, key, value in record.analyses:
        if txn.get(key) is None:  # a recovered row is at least as new
            TABLES[name].put_record(txn, key, value)
    images = tuple(catalogue.list_instances(txn, series_uid))
    _pack_evicted_images(txn, replace(record, images=images))
    enqueue_job(txn, "study", study_uid, triggers_rules=False)
    return True


def _add_evicted_image(txn: Txn, record: SeriesRecord, image: Instance) -> None:
    series = SERIES.get(txn, image.series_uid) or replace(record.series, instance_count=0)
    catalogue.put_instance(txn, image, series, STUDIES.require(txn, image.study_uid))
    EVICTED_INSTANCES.put(txn, image.uid, True)
