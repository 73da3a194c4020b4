"""A user's corrections of tracks. They are primary data, and precede every automatic link."""

from itertools import product

from dicomnode.storage import tracks
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.report_links import enqueue_linking
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import TrackEdit
from dicomnode.storage.user_labels import CaseLocator
from dicomnode.tracks.assembly import update_tracks
from dicomnode.tracks.planning import list_patient_studies
from retrieval.errors import InputError


def join_tracks(txn: Txn, first: IndexedCase, second: IndexedCase, actor: str) -> None:
    """State that two lesions are one. Raises InputError unless both must be of one patient."""
    if not (first.case.box and second.case.box):
        raise InputError("only lesions can be joined")
    if (first.case.series_uid, first.case.phase) == (second.case.series_uid, second.case.phase):
        raise InputError("two lesions of one scan cannot be joined")
    if all(s.uid != second.case.study_uid for s in list_patient_studies(txn, first.case.study_uid)):
        raise InputError("the two lesions are not certain to be of one patient")
    first_track, second_track = (tracks.list_same_lesions(txn, e) for e in (first, second))
    if first.id not in (entry.id for entry in second_track):  # undo what has kept them apart
        for pair in product(first_track, second_track):
            tracks.remove_track_edit(txn, *_locate(*pair))
    tracks.put_track_edit(txn, TrackEdit(*_locate(first, second), True, actor))
    _rebuild_tracks(txn, first)
    if second.id not in tracks.get_track(txn, first).case_ids:
        raise InputError(
            "an earlier join or split contradicts this one: split one of the two first"
        )


def split_track(txn: Txn, entry: IndexedCase, actor: str) -> None:
    """Take a lesion out of its track. Raises InputError if it is alone in it."""
    if not (others := tracks.list_same_lesions(txn, entry)[1:]):
        raise InputError("the lesion is the only one in its track")
    for other in others:
        tracks.put_track_edit(txn, TrackEdit(*_locate(entry, other), False, actor))
    _rebuild_tracks(txn, entry)


def _locate(first: IndexedCase, second: IndexedCase) -> tuple[CaseLocator, CaseLocator]:
    return CaseLocator.from_case(first.case), CaseLocator.from_case(second.case)


def _rebuild_tracks(txn: Txn, entry: IndexedCase) -> None:
    """The tracks change at once, and their outcomes with the job."""
    update_tracks(txn, entry.case.study_uid)
    enqueue_linking(txn, entry.case.study_uid)
