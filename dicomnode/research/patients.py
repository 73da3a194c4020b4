"""Grouping cases by patient, and screening out patients whose cases must not be used."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from pydicom import Dataset

from dicomnode.dicom.files import find_dicom_files, read_file_header
from dicomnode.dicom.values import get_string
from dicomnode.storage.admission import get_header_identity
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.patients import PatientIdentity, get_identity, list_aliases, may_be_same
from dicomnode.storage.screening import is_confidential, may_be_hit
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from retrieval.cases.nifti import is_nifti
from retrieval.errors import InputError
from retrieval.index.batches import map_in_batches
from retrieval.progress import ProgressCallback, track_items


def assign_patient_groups(store: Store, study_uids: Sequence[str]) -> list[str]:
    """Return a group for each study, such that any two that may be of one patient share one.

    That relation is not transitive, so the groups are its connected components. Each is named by
    its lowest study UID.
    """

    def read_aliases(txn: Txn, study_uid: str) -> tuple[str, set[PatientIdentity]]:
        study = STUDIES.get(txn, study_uid)
        return study_uid, list_aliases(txn, get_identity(study)) if study else set()

    by_patient_id: defaultdict[str, list[tuple[str, PatientIdentity]]] = defaultdict(list)
    for study_uid, aliases in map_in_batches(store.read, set(study_uids), read_aliases):
        for alias in aliases:
            by_patient_id[alias.patient_id].append((study_uid, alias))
    by_patient_id.pop("", None)
    groups = {study_uid: {study_uid} for study_uid in study_uids}
    for members in by_patient_id.values():
        for (first_uid, first), (second_uid, second) in combinations(members, 2):
            if groups[first_uid] is not groups[second_uid] and may_be_same(first, second):
                union = groups[first_uid] | groups[second_uid]
                groups |= dict.fromkeys(union, union)
    return [min(groups[study_uid]) for study_uid in study_uids]


def find_withheld_patients(
    scans: Sequence[tuple[str, Path, Path]], store: Store | None, progress: ProgressCallback
) -> set[str]:
    """Return the patients of a manifest, case folded, whose scans may not be used.

    Each of `scans` is a row's patient and its paths. One flagged file withholds the patient.
    """
    withheld = set()
    for patient, *paths in track_items(list(dict.fromkeys(scans)), "reading headers", progress):
        identities = {(PatientIdentity(patient), "")}
        for header in _iterate_headers(paths):
            identities.add((get_header_identity(header), get_string(header, "StudyInstanceUID")))
            if is_confidential(header):
                withheld.add(patient.casefold())
        if store and any(_is_excluded(store, identity, uid) for identity, uid in identities):
            withheld.add(patient.casefold())
    return withheld


def _iterate_headers(paths: Sequence[Path]) -> Iterator[Dataset]:
    for path in find_dicom_files(path for path in paths if not is_nifti(path)):
        with suppress(InputError):  # reading the scan reports it, with its row
            yield read_file_header(path)


def _is_excluded(store: Store, identity: PatientIdentity, study_uid: str) -> bool:
    exclusions = store.exclusions.load()
    with store.read() as txn:
        if (study := STUDIES.get(txn, study_uid)) and not may_be_hit(txn, exclusions, study):
            return True
        return bool(exclusions.find_entries(list_aliases(txn, identity), study_uid))
