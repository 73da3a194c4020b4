"""Reads a case's label from its diagnoses, its derived outcome and its marks."""

from dicomnode.models import Label
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.outcomes import get_derived_outcome
from dicomnode.storage.tables import Txn
from dicomnode.storage.user_labels import DIAGNOSES, CaseLocator, StoredDiagnosis, find_lesion_at


def get_label(txn: Txn, entry: IndexedCase) -> Label | None:
    """Return the lesion's diagnosis, or else its study's, or else the finding in its marks."""
    if text := get_lesion_diagnosis(txn, entry):
        return Label(text, "diagnosis", "lesion")
    if (outcome := get_derived_outcome(txn, entry)) and outcome.basis in ("pathology", "manual"):
        return Label(outcome.term, "diagnosis", "lesion")
    for diagnosis in DIAGNOSES.get(txn, entry.case.study_uid) or ():
        if diagnosis.locator.box is None:
            return Label(diagnosis.text, "diagnosis", "study")
    if not entry.finding:
        return None
    return Label(entry.finding, "model" if entry.finding_source == "model" else "finding", "lesion")


def get_lesion_diagnosis(txn: Txn, entry: IndexedCase) -> str:
    """Return the diagnosis that a user has given this lesion, or ""."""
    diagnoses = DIAGNOSES.get(txn, entry.case.study_uid)
    lesion_diagnoses = select_lesion_diagnoses(txn, entry, diagnoses) if diagnoses else []
    return lesion_diagnoses[-1].text if lesion_diagnoses else ""


def select_lesion_diagnoses(
    txn: Txn, entry: IndexedCase, diagnoses: tuple[StoredDiagnosis, ...]
) -> list[StoredDiagnosis]:
    """Each diagnosis belongs to the one lesion that overlaps its locator most."""
    locator = CaseLocator.from_case(entry.case)
    nearby = (d for d in diagnoses if d.locator.box and d.locator.compute_overlap(locator))
    return [d for d in nearby if (best := find_lesion_at(txn, d.locator)) and best.id == entry.id]
