"""A lesion's outcome: the diagnosis that a user gave it, or else the one that the node derived."""

from dataclasses import replace

from dicomnode.labels.diagnoses import code_diagnosis, deidentify_label
from dicomnode.models import Label, Outcome
from dicomnode.storage.case_labels import get_lesion_diagnosis
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.catalogue import Study
from dicomnode.storage.outcomes import get_derived_outcome
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import list_same_lesions


def get_outcome(txn: Txn, entry: IndexedCase) -> Outcome | None:
    """Return the lesion's own outcome, never its study's diagnosis.

    A term that is not coded may identify the patient: see `get_card_outcome`.
    """
    if text := get_lesion_diagnosis(txn, entry):
        return code_diagnosis(txn, text) or Outcome(text, "indeterminate", "manual", is_coded=False)
    derived = get_derived_outcome(txn, entry)
    if derived and derived.basis != "follow-up":
        return derived
    # Only a coded term is taken from another study, whose identifiers free text may hold.
    texts = [get_lesion_diagnosis(txn, other) for other in list_same_lesions(txn, entry)[1:]]
    coded = filter(None, (code_diagnosis(txn, text) for text in texts if text))
    return next(coded, None) if any(texts) else derived


def get_card_outcome(txn: Txn, entry: IndexedCase, study: Study) -> Outcome | None:
    """Return the outcome with a term that may be filed in another patient's study."""
    outcome = get_outcome(txn, entry)
    if outcome and not outcome.is_coded:
        label = Label(outcome.term, "diagnosis", "lesion")
        return replace(outcome, term=deidentify_label(txn, label, entry, study).text)
    return outcome


def has_known_outcome(txn: Txn, entry: IndexedCase) -> bool:
    """Return whether the lesion is malignant or benign, or has a diagnosis without a code."""
    outcome = get_outcome(txn, entry)
    return bool(outcome and (outcome.outcome_class != "indeterminate" or not outcome.is_coded))
