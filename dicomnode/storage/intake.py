"""Stores any instance, whether by C-STORE, STOW-RS, import or backfill, in a commit of its own."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from pydicom import Dataset
from pydicom.tag import Tag

from dicomnode.annotations.limits import check_encoded_limits
from dicomnode.dicom.header import get_instance_uids, read_header, split_file_meta
from dicomnode.dicom.provenance import IDENTIFYING_KEYWORDS
from dicomnode.dicom.sop_classes import ANNOTATION_CLASSES, IMAGE_CLASSES
from dicomnode.dicom.transfer_syntaxes import check_decodable_syntax
from dicomnode.dicom.truncation import check_complete_encoding
from dicomnode.dicom.values import get_string, get_transfer_syntax
from dicomnode.storage import admission, catalogue, conflicts, job_queue, screening
from dicomnode.storage.admission import AdmissionOutcome, admit_instance, get_header_identity
from dicomnode.storage.cases import TOTALS
from dicomnode.storage.catalogue import INSTANCES, INSTANCES_BY_SERIES, STUDIES, WITHDRAWN, Instance
from dicomnode.storage.conflicts import PATIENT_CLAIMS, QUARANTINE, PatientClaim, add_patient_claim
from dicomnode.storage.eviction import CACHED_SERIES, EVICTED_INSTANCES, remove_from_cache
from dicomnode.storage.expected_series import is_expected
from dicomnode.storage.files import ObjectFiles, compute_digest
from dicomnode.storage.patients import PatientIdentity
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.util.errors import wrap_input_errors
from retrieval.errors import InputError
from retrieval.paths import exists

_KEYWORDS = ("SpecificCharacterSet", *IDENTIFYING_KEYWORDS, *screening.CONFIDENTIALITY_KEYWORDS)
HEADER_TAGS = frozenset(int(Tag(keyword)) for keyword in (*_KEYWORDS, *catalogue.KEYWORDS))
_NOTE_TIMEOUT_SECONDS = 10  # for a rejection note to be parsed


@dataclass(frozen=True)
class Receipt:
    instance: Instance
    outcome: AdmissionOutcome | Literal["excluded"]


class _ExcludedError(Exception):
    """The patient was put on the exclusion list while the instance's file was being written."""


def receive_instance(
    store: Store, content: bytes, *, source: str, live: bool, quiet_seconds: float
) -> Receipt:
    """Store the DICOM file `content` and enqueue its jobs. On return, both are durable.

    `live` lets it trigger rules. Its study is indexed once no image has arrived for
    `quiet_seconds`. An instance of an excluded patient is not stored: its outcome is "excluded".
    Raises InputError if it is unreadable, truncated or rejected, and OSError if the write fails.
    """
    with wrap_input_errors("not readable as DICOM"):
        meta, encoded = split_file_meta(content)
    if is_checked := get_string(meta, "MediaStorageSOPClassUID") in ANNOTATION_CLASSES:
        check_encoded_limits(content)  # before `identify_instance` parses every item
    header, instance = identify_instance(content, source)
    if not is_checked and instance.sop_class_uid in ANNOTATION_CLASSES:
        check_encoded_limits(content)
    check_decodable_syntax(instance.transfer_syntax_uid)
    check_complete_encoding(meta, encoded)
    identity, study_uid = get_header_identity(header), instance.study_uid
    store.spool.try_commit()  # what was acknowledged earlier comes first
    with store.read() as txn:
        bans = screening.find_storage_bans(txn, store.exclusions.load(), identity, study_uid)
    outcome: AdmissionOutcome | Literal["excluded"] = "excluded"
    if bans:
        screening.extend_bans(store.exclusions, bans, identity, study_uid)
        _dispute_stored_study(store, instance, identity)
    else:
        if screening.is_confidential(header):
            screening.exclude_confidential(store.exclusions, identity, study_uid)
        with suppress(_ExcludedError):
            outcome = _store_instance(store, content, header, instance, live, quiet_seconds)
    store.audit.record_store(instance, outcome)
    return Receipt(instance, outcome)


def _store_instance(
    store: Store,
    content: bytes,
    header: Dataset,
    instance: Instance,
    live: bool,
    quiet_seconds: float,
) -> AdmissionOutcome:
    with store.read() as txn:
        live = live and not is_expected(txn, instance.series_uid)
        is_repeat = live and INSTANCES.has(txn, instance.uid)
    if is_repeat:  # it may follow a rejection note that is stored, and not yet parsed
        store.wait_until(lambda: not _has_pending_note(store, instance), _NOTE_TIMEOUT_SECONDS)
    with store.read() as txn:
        stored, withdrawal = INSTANCES.get(txn, instance.uid), WITHDRAWN.get(txn, instance.uid)
        is_duplicate = stored is not None and stored.digest == instance.digest
        is_stored = is_duplicate and not EVICTED_INSTANCES.has(txn, instance.uid)
        copies = conflicts.list_quarantined_copies(txn, instance.uid)
        # What a peer sends unasked is retained like any forwarded image.
        leaves_cache = live and CACHED_SERIES.has(txn, instance.series_uid)
    is_expired = withdrawal is not None and withdrawal.is_expiry
    # A requested instance just stays withdrawn, since a refusal would fail the whole series.
    is_unrequested = live or instance.source == admission.IMPORT_SOURCE
    if withdrawal and withdrawal.is_rejected and not is_expired and is_unrequested:
        raise InputError(f"the object is withdrawn by rejection note {withdrawal.source_uid}")
    is_corrupt = is_stored and not has_valid_file(store, instance)
    has_pending_copy = any(not copy.cause for copy in copies)
    if is_stored and not (is_corrupt or is_expired or has_pending_copy or leaves_cache):
        return "repeat"

    def commit(txn: Txn) -> AdmissionOutcome:
        if screening.is_header_banned(txn, store.exclusions.load(), header):
            raise _ExcludedError
        if not exists(store.files.get_path(instance.file)):  # a duplicate was just discarded
            store.files.write(instance.file, content)
        TOTALS.put(txn, "last_arrival", int(time.time()))
        if leaves_cache:
            remove_from_cache(txn, instance.series_uid)
        outcome = admit_instance(txn, instance, header, live=live, quiet_seconds=quiet_seconds)
        if is_corrupt and outcome == "repeat":
            admission.mark_repaired(txn, instance, quiet_seconds)
            return "stored"
        return outcome

    with store.disk_guard.guard_write(len(content)), _remove_file_on_error(store, instance):
        if store.spool.has_failed:  # this instance must not overtake the spooled ones
            store.spool.commit()
        store.files.write(instance.file, content)
        outcome = store.group_commit.commit(commit)
    if instance.sop_class_uid not in IMAGE_CLASSES:  # an image's job is not due yet
        store.notify_waiters()
    return outcome


def _dispute_stored_study(store: Store, refused: Instance, identity: PatientIdentity) -> None:
    """`refused` may be the correction that shows a stored study to be the excluded patient's."""
    with store.read() as txn:
        study = STUDIES.get(txn, refused.study_uid)
        if not (study and conflicts.disputes_patient(txn, study, refused.uid, identity)):
            return
        if any(not claim.attributes for claim in PATIENT_CLAIMS.get(txn, study.uid) or ()):
            return
    with store.write() as txn:
        add_patient_claim(txn, study.uid, PatientClaim(refused.uid, refused.source, {}))


def _has_pending_note(store: Store, instance: Instance) -> bool:
    """Return whether a live KOS of the study, which may be a rejection note, awaits its job."""
    with store.read() as txn:
        series = catalogue.list_series(txn, instance.study_uid)
        kos_series = (row.uid for row in series if row.attributes.get("Modality") == "KO")
        uids = chain.from_iterable(INSTANCES_BY_SERIES.list_members(txn, uid) for uid in kos_series)
        jobs = (job_queue.find_job(txn, "annotation", uid) for uid in uids if uid != instance.uid)
        return any(job and job.live for job in jobs)


def is_file_referenced(txn: Txn, file: str, uid: str) -> bool:
    """Return whether the catalogue or the quarantine references `file` of instance `uid`."""
    stored = INSTANCES.get(txn, uid)
    is_catalogued = stored and stored.file == file and not EVICTED_INSTANCES.has(txn, uid)
    return bool(is_catalogued) or QUARANTINE.has(txn, file)


@contextmanager
def _remove_file_on_error(store: Store, instance: Instance) -> Iterator[None]:
    """Remove the file if its commit fails. Under the write lock, no duplicate commits meanwhile."""
    try:
        yield
    except OSError, _ExcludedError:
        with store.write() as txn:
            if not is_file_referenced(txn, instance.file, instance.uid):
                store.files.remove(instance.file)
        raise


def has_valid_file(store: Store, instance: Instance) -> bool:
    """Return whether the file of `instance` is readable and matches its digest."""
    try:
        return matches_digest(instance, store.files.get_path(instance.file).read_bytes())
    except OSError:
        return False


def matches_digest(instance: Instance, content: bytes) -> bool:
    try:
        return identify_instance(content, instance.source)[1].digest == instance.digest
    except InputError:
        return False


def identify_instance(content: bytes, source: str) -> tuple[Dataset, Instance]:
    """Return the catalogued header attributes of `content`, and the row that it would get."""
    with wrap_input_errors("not readable as DICOM"):
        meta, encoded = split_file_meta(content)
        header = read_header(meta, encoded, only=HEADER_TAGS)
    uid, sop_class, series, study = get_instance_uids(header)
    syntax = get_transfer_syntax(header)
    digest = compute_digest(encoded)
    file = ObjectFiles.make_name(study, digest)
    attributes = admission.get_attributes(header, catalogue.INSTANCE_KEYWORDS)
    return header, Instance(
        uid, sop_class, series, study, syntax, file, len(content), digest, source, attributes
    )
