"""Spools an image whose commit can only add it to a stored series. All else is `intake.py`'s."""

from dataclasses import dataclass
from functools import lru_cache

from imagecodecs import zlibng_crc32
from pydicom import Dataset

from dicomnode.dicom.image_scan import ScannedImage, SharedElements, scan_image
from dicomnode.dicom.provenance import CARD_CLASS
from dicomnode.dicom.sop_classes import ANNOTATION_CLASSES, DOCUMENT_CLASSES, IMAGE_CLASSES
from dicomnode.dicom.values import get_string
from dicomnode.storage import admission, catalogue, screening
from dicomnode.storage.catalogue import PACKED_INSTANCES, SERIES, STUDIES, Attributes, Instance
from dicomnode.storage.eviction import CACHED_SERIES
from dicomnode.storage.exclusion_list import ExclusionList
from dicomnode.storage.expected_series import is_expected
from dicomnode.storage.files import ObjectFiles, compute_digest
from dicomnode.storage.intake import HEADER_TAGS
from dicomnode.storage.spool import Arrival, SpooledInstance
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn

# These have jobs of their own, or may be a part of an answer.
_UNSPOOLED_CLASSES = ANNOTATION_CLASSES | DOCUMENT_CLASSES | {CARD_CLASS}


@dataclass
class _SeriesHeader:
    """What the images of a series have in common."""

    dataset: Dataset
    uids: tuple[str, str, str]  # of the SOP class, the series and the study
    attributes: Attributes  # of each instance, but for its UID and number
    is_spoolable: bool
    last_decision: tuple[object, Arrival | None] = (None, None)  # its inputs, and its result


@lru_cache(maxsize=64)
def _parse_series_header(shared: SharedElements) -> _SeriesHeader:
    dataset = shared.parse()
    sop_class, series, study = (
        get_string(dataset, keyword)
        for keyword in ("SOPClassUID", "SeriesInstanceUID", "StudyInstanceUID")
    )
    attributes = admission.get_attributes(dataset, catalogue.INSTANCE_KEYWORDS)
    has_usable_class = 0 < len(sop_class) <= 64 and sop_class not in _UNSPOOLED_CLASSES
    # A row that the catalogue cannot encode must be refused now, or it would fail every commit.
    is_encodable = all(map(str.isascii, attributes.values()))
    is_spoolable = has_usable_class and is_encodable and not screening.is_confidential(dataset)
    return _SeriesHeader(dataset, (sop_class, series, study), attributes, is_spoolable)


def try_spool_image(store: Store, content: bytes, arrival: Arrival) -> Instance | None:
    """Store and audit the DICOM file `content`, or return None. On return it is durable.

    Raises OSError if the write fails.
    """
    spool, image = store.spool, scan_image(content, HEADER_TAGS)
    if image is None or spool.has_failed or spool.is_pending(image.uid):
        return None
    series = _parse_series_header(image.shared)
    if not series.is_spoolable:
        return None
    exclusions = store.exclusions.load()
    with store.read() as txn:  # after `is_pending`, so that no commit falls between the two
        inputs = txn.id(), exclusions, arrival
        last_inputs, spooled_arrival = series.last_decision
        if last_inputs != inputs:
            spooled_arrival = _decide_arrival(txn, exclusions, series, arrival)
            series.last_decision = inputs, spooled_arrival
        if spooled_arrival is None or not admission.is_new_instance(txn, image.uid):
            return None
    file_name = spooled_arrival.make_file_name(zlibng_crc32(content))
    entry = None
    try:
        with store.disk_guard.guard_write(len(content)), spool.write_file(file_name, content):
            # The hash and the audit record cost no time here, while the disk works.
            entry = _create_entry(file_name, spooled_arrival, image, series, len(content))
            store.audit.record_store(entry.instance, "stored")
    except OSError:
        if entry:
            store.audit.record_store(entry.instance, "failed")
        raise
    spool.schedule_commit(entry)
    return entry.instance


def _decide_arrival(
    txn: Txn, exclusions: ExclusionList, header: _SeriesHeader, arrival: Arrival
) -> Arrival | None:
    """Return the arrival with which a new image of this series is spooled; None if it is not."""
    sop_class_uid, series_uid, study_uid = header.uids
    series, study = SERIES.get(txn, series_uid), STUDIES.get(txn, study_uid)
    live = arrival.live and not is_expected(txn, series_uid)
    is_plain_addition = (
        series is not None
        and study is not None
        and series.study_uid == study_uid
        and (study.from_images or sop_class_uid not in IMAGE_CLASSES)
        and study.patient == admission.get_patient_key(header.dataset)
        and not PACKED_INSTANCES.has(txn, series_uid)
        and not (live and CACHED_SERIES.has(txn, series_uid))
        and not screening.is_header_banned(txn, exclusions, header.dataset)
    )
    return arrival._replace(live=live) if is_plain_addition and arrival.fits_file_name else None


def _create_entry(
    file_name: str, arrival: Arrival, image: ScannedImage, series: _SeriesHeader, size_bytes: int
) -> SpooledInstance:
    digest, syntax = compute_digest(image.dataset), image.shared.transfer_syntax_uid
    file = ObjectFiles.make_name(series.uids[2], digest)
    attributes = {"SOPInstanceUID": image.uid, **series.attributes}
    if image.instance_number:
        attributes["InstanceNumber"] = image.instance_number
    instance = Instance(
        image.uid, *series.uids, syntax, file, size_bytes, digest, arrival.source, attributes
    )
    return SpooledInstance(file_name, arrival, instance, series.dataset)
