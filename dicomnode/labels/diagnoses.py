"""Sets and deidentifies labels, and finds sent answers that show a since corrected diagnosis."""

from collections.abc import Iterable
from dataclasses import replace
from unicodedata import normalize

from dicomnode.labels.privacy import WITHHELD, remove_identifiers
from dicomnode.models import Label, Outcome
from dicomnode.storage import outbox, user_labels
from dicomnode.storage.case_labels import get_label, select_lesion_diagnoses
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.catalogue import STUDIES, Study
from dicomnode.storage.outbox import Delivery, compute_label_digest
from dicomnode.storage.outcomes import get_derived_outcome
from dicomnode.storage.report_links import enqueue_linking
from dicomnode.storage.reports import get_vocabulary
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import TRACKS
from dicomnode.storage.user_labels import (
    DIAGNOSES,
    CaseLocator,
    find_lesion_at,
    set_diagnosis,
)
from dicomnode.tracks.planning import list_patient_studies
from retrieval.errors import InputError

MAX_LABEL_LENGTH = 500
_MIN_PATIENTS_PER_TERM = 3  # a label that this many patients share identifies none


def code_diagnosis(txn: Txn, text: str) -> Outcome | None:
    """Return the term and class of a user's diagnosis; None if the vocabulary has none."""
    from dicomnode.reports.pathology import parse_diagnosis  # slow to import

    if (specimen := parse_diagnosis(text, get_vocabulary(txn))) is None:
        return None
    return Outcome(specimen.term, specimen.outcome_class, "manual", specimen.morphology)


def assign_diagnosis(txn: Txn, target: IndexedCase | Study, text: str) -> None:
    """Set the diagnosis of `target`, a lesion or a study, to `text`. Empty `text` removes it."""
    text = normalize_label(text)
    study_uid = target.uid if isinstance(target, Study) else target.case.study_uid
    if TRACKS.count(txn) and len(list_patient_studies(txn, study_uid)) > 1:
        enqueue_linking(txn, study_uid)  # a malignancy changes the outcomes from follow-up
    if isinstance(target, Study):
        set_diagnosis(txn, CaseLocator(target.uid), text)
        return
    diagnoses = DIAGNOSES.get(txn, target.case.study_uid) or ()
    for earlier in select_lesion_diagnoses(txn, target, diagnoses):
        set_diagnosis(txn, earlier.locator, "")
    set_diagnosis(txn, CaseLocator.from_case(target.case), text)


def normalize_label(text: str) -> str:
    """Return `text` as one printable NFC line. Raises InputError beyond `MAX_LABEL_LENGTH`."""
    text = normalize("NFC", text)
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    if len(text) > MAX_LABEL_LENGTH:
        raise InputError(f"the label is over {MAX_LABEL_LENGTH} characters long")
    return text


def deidentify_label(txn: Txn, label: Label, entry: IndexedCase, study: Study) -> Label:
    """Return the part of `label` that may be filed in another patient's study."""
    is_diagnosis, derived = label.source == "diagnosis", get_derived_outcome(txn, entry)
    if is_diagnosis and derived and derived.is_coded and derived.term == label.text:
        return label
    is_term = _is_common_term(txn, label.text) if is_diagnosis else entry.finding_is_coded
    if text := remove_identifiers(label.text, study, is_term):
        return replace(label, text=text)
    coded = code_diagnosis(txn, label.text) if is_diagnosis else None
    return replace(label, text=coded.term if coded else WITHHELD)


def _is_common_term(txn: Txn, text: str) -> bool:
    patient_ids, key = set(), text.casefold()
    for uid in user_labels.STUDIES_BY_DIAGNOSIS.iterate_range(txn, key, key):
        study = STUDIES.get(txn, uid)
        patient_ids.add(study.patient[0] if study else "")
        if len(patient_ids - {""}) >= _MIN_PATIENTS_PER_TERM:
            return True
    return False


def list_outdated_answers(txn: Txn, study_uids: Iterable[str]) -> list[Delivery]:
    """Return the sent, unreplaced answers that show a former diagnosis of `study_uids`.

    A queued answer is omitted, since it is rebuilt before it is sent.
    """
    outdated = {
        delivery.id: delivery
        for study_uid in study_uids
        for delivery in outbox.list_study_deliveries(txn, study_uid)
        if delivery.sent and shows_outdated_diagnosis(txn, delivery, study_uid)
    }
    return [d for _, d in sorted(outdated.items()) if not outbox.is_replaced(txn, d)]


def shows_outdated_diagnosis(txn: Txn, delivery: Delivery, study_uid: str = "") -> bool:
    """Check the cards of `delivery` that show `study_uid`, or all of them if it is empty."""
    return any(
        compute_label_digest(_get_current_diagnosis(txn, shown.locator)) != shown.digest
        for shown in delivery.shown_diagnoses
        if study_uid in ("", shown.locator.study_uid)
    )


def _get_current_diagnosis(txn: Txn, locator: CaseLocator) -> str:
    """Return the diagnosis that a card of this lesion or PET-CT would show now; "" if none."""
    if lesion := find_lesion_at(txn, locator):
        label = get_label(txn, lesion)
        return label.text if label and label.source == "diagnosis" else ""
    text_by_locator = {d.locator: d.text for d in DIAGNOSES.get(txn, locator.study_uid) or ()}
    return text_by_locator.get(locator) or text_by_locator.get(CaseLocator(locator.study_uid), "")
