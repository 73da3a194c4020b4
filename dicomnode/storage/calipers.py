"""Imported calipers. Each becomes a stored mark of its image's study, once that is known."""

from collections.abc import Iterable

from dicomnode.storage.stored_marks import StoredMark, add_stored_marks
from dicomnode.storage.tables import Table, Txn

# By the SOP Instance UID of an image that has not been received.
WAITING_CALIPERS = Table(
    "waiting-calipers", tuple[StoredMark, ...], rebuild="recover", erase="sweep"
)


def add_waiting_caliper(txn: Txn, image_uid: str, caliper: StoredMark) -> None:
    others = (c for c in WAITING_CALIPERS.get(txn, image_uid) or () if c.uid != caliper.uid)
    WAITING_CALIPERS.put(txn, image_uid, (*others, caliper))


def adopt_waiting_calipers(txn: Txn, study_uid: str, image_uids: Iterable[str]) -> None:
    """Move the calipers that wait for any of `image_uids` to the study of those images."""
    calipers: list[StoredMark] = []
    for uid in image_uids if WAITING_CALIPERS.count(txn) else ():
        calipers += WAITING_CALIPERS.get(txn, uid) or ()
        WAITING_CALIPERS.delete(txn, uid)
    if calipers:
        add_stored_marks(txn, study_uid, calipers)
