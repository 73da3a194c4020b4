"""The rows of label files that name a study or lesion which is not stored yet."""

from collections.abc import Iterable

from msgspec import Struct

from dicomnode.storage.cases import add_to_total
from dicomnode.storage.tables import Table, Txn


class LabelRow(Struct, frozen=True, array_like=True):
    text: str
    lesion_uid: str
    study_uid: str
    accession_number: str
    patient_id: str

    @property
    def key(self) -> str:
        """The most specific of its identifiers."""
        return (self.lesion_uid or self.study_uid or self.accession_number).upper()


# By `LabelRow.key`. Each row follows its serial number, since a later one overrules an earlier.
PENDING_LABELS = Table(
    "pending-labels", tuple[tuple[int, LabelRow], ...], rebuild="recover", erase="sweep"
)


def list_pending_labels(txn: Txn, keys: Iterable[str]) -> list[LabelRow]:
    """Return the rows with any of `keys`, oldest first."""
    rows = (row for key in set(keys) if key for row in PENDING_LABELS.get(txn, key.upper()) or ())
    return [row for _, row in sorted(rows, key=lambda row: row[0])]


def put_pending_label(txn: Txn, row: LabelRow) -> None:
    remove_pending_label(txn, row)
    others = PENDING_LABELS.get(txn, row.key) or ()
    PENDING_LABELS.put(txn, row.key, (*others, (add_to_total(txn, "label row", 1), row)))


def remove_pending_label(txn: Txn, row: LabelRow) -> None:
    """Remove the row with the key and the patient ID of `row`, whatever its text."""
    rows = PENDING_LABELS.get(txn, row.key) or ()
    remaining = tuple(other for other in rows if other[1].patient_id != row.patient_id)
    PENDING_LABELS.put_or_delete(txn, row.key, remaining)
