"""A user's splits and joins, by case ID. Each is one audited transaction, or changes nothing."""

from dicomnode.search.resolution import get_case_by_id
from dicomnode.storage.store import Store
from dicomnode.tracks import edits


def split_lesion(store: Store, case_id: int, actor: str) -> None:
    """Take a lesion out of its track. Raises InputError if it is alone in it."""
    with store.write() as txn:
        entry = get_case_by_id(txn, case_id)
        edits.split_track(txn, entry, actor)
    store.audit.record(actor, "split", study=entry.case.study_uid, case=case_id)


def join_lesions(store: Store, case_id: int, other_case_id: int, actor: str) -> None:
    """State that two lesions are one, which also marks an automatic match as reviewed."""
    with store.write() as txn:
        first, second = get_case_by_id(txn, case_id), get_case_by_id(txn, other_case_id)
        edits.join_tracks(txn, first, second, actor)
    study_uids = [first.case.study_uid, second.case.study_uid]
    store.audit.record(actor, "join", studies=study_uids, cases=[case_id, other_case_id])
