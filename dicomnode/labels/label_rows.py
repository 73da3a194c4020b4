"""Matches a row of a label file to studies or lesions, at once or when its study arrives."""

from contextlib import suppress

from dicomnode.labels.diagnoses import assign_diagnosis
from dicomnode.storage import patients, pending_labels
from dicomnode.storage.case_codes import list_studies_with_accession
from dicomnode.storage.cases import (
    IndexedCase,
    compute_lesion_uid,
    list_cases_by_mark,
    list_study_lesions,
)
from dicomnode.storage.catalogue import STUDIES, STUDIES_BY, Study
from dicomnode.storage.pending_labels import PENDING_LABELS, LabelRow
from dicomnode.storage.tables import Txn
from dicomnode.util.errors import NotFoundError
from retrieval.errors import InputError

_MAX_ACCESSION_LENGTH = 16


def resolve_row(txn: Txn, row: LabelRow) -> list[IndexedCase] | list[Study]:
    """The most specific key selects the targets, and the other keys must agree with it.

    Raises NotFoundError if a later study may match, and InputError if the row is ambiguous.
    """
    if row.lesion_uid:
        if not (lesions := list_cases_by_mark(txn, row.lesion_uid)):
            raise NotFoundError(f"no lesion has the UID {row.lesion_uid}")
        studies = [STUDIES.require(txn, lesion.case.study_uid) for lesion in lesions]
        study_uids = [study.uid for study in _filter_by_keys(txn, row, studies)]
        if len(set(study_uids)) < len(study_uids):
            raise InputError(f"{row.lesion_uid} marks several lesions; give one's Tracking UID")
        return [lesion for lesion in lesions if lesion.case.study_uid in study_uids]
    if row.study_uid:
        if (study := STUDIES.get(txn, row.study_uid)) is None:
            raise NotFoundError(f"no study has the UID {row.study_uid}")
        return _filter_by_keys(txn, row, [study])
    return _filter_by_keys(txn, row, _find_by_accession(txn, row.accession_number))


def apply_pending_labels(txn: Txn, study_uid: str) -> None:
    """Apply, and then delete, the kept rows that now match a study or one of its lesions."""
    if not PENDING_LABELS.count(txn) or (study := STUDIES.get(txn, study_uid)) is None:
        return
    keys = [study_uid, study.attributes.get("AccessionNumber", "")]
    for lesion in list_study_lesions(txn, study_uid):
        keys += (compute_lesion_uid(lesion), *lesion.mark_uids)
    for row in pending_labels.list_pending_labels(txn, keys):
        _try_row(txn, row)


def keep_row(txn: Txn, row: LabelRow) -> None:
    """Keep a row that matched nothing, unless its study has arrived since."""
    pending_labels.put_pending_label(txn, row)
    _try_row(txn, row)


def _try_row(txn: Txn, row: LabelRow) -> None:
    with suppress(InputError):
        for target in resolve_row(txn, row):
            assign_diagnosis(txn, target, row.text)
        pending_labels.remove_pending_label(txn, row)


def _find_by_accession(txn: Txn, accession: str) -> list[Study]:
    if uids := list_studies_with_accession(txn, accession):
        return [STUDIES.require(txn, uid) for uid in uids]
    message = f"no study has the accession number {accession}"
    for padded in map(accession.zfill, range(len(accession), _MAX_ACCESSION_LENGTH + 1)):
        if STUDIES_BY["AccessionNumber"].list_members(txn, padded):
            advice = "export the column as text, so that it keeps its leading zeros"
            raise InputError(f"{message}, but one has {padded}: {advice}")
    raise NotFoundError(message)


def _filter_by_keys(txn: Txn, row: LabelRow, studies: list[Study]) -> list[Study]:
    """A patient ID also matches the studies that a merge has moved from it."""
    keys = {"StudyInstanceUID": row.study_uid, "AccessionNumber": row.accession_number}
    merged = patients.resolve_merges(txn, patients.PatientIdentity(row.patient_id))
    for keyword, value in (keys | {"PatientID": merged.patient_id}).items():
        if expected := value.casefold():
            studies = [s for s in studies if s.attributes.get(keyword, "").casefold() == expected]
            if not studies:
                raise NotFoundError(f"the study that it names has another {keyword}")
    if not all(patients.must_share_patient(txn, studies[0], study) for study in studies):
        raise InputError(
            "it matches studies of several patients; add a column 'patient id' or 'study'"
        )
    return studies
