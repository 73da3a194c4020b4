"""Tracks, the searches and user edits that they are assembled from, and requests for priors."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, filterfalse
from typing import Literal

from msgspec import Struct

from dicomnode.storage import job_queue, tasks
from dicomnode.storage.cases import INDEXED_CASES, IndexedCase, compute_lesion_uid
from dicomnode.storage.stale_cases import mark_study_stale
from dicomnode.storage.tables import SecondaryIndex, Table, Txn
from dicomnode.storage.user_labels import CaseLocator
from retrieval.geometry import Box, Point

type SearchStatus = Literal["found", "not there", "not covered", "unsure", "evicted"]
"""evicted: the search runs again once the series `evicted_uid` has been restored."""


class TrackSearch(Struct, frozen=True):
    """The result of looking for one confirmed lesion, the source, in another study, the target."""

    key: str  # a digest of the lesion, the target's images and the algorithm's version
    source_uid: str  # the lesion's UID
    status: SearchStatus
    series_uid: str = ""
    phase: int = 0
    centre_mm: Point | None = None  # where the lesion is, or would be
    box: Box | None = None  # of the lesion that was found
    mark_mm: tuple[Point, ...] = ()  # the figure that outlines it
    is_sure: bool = False
    evicted_uid: str = ""


class StudyPairSearches(Struct, frozen=True):
    target_study_uid: str
    source_study_uid: str
    searches: tuple[TrackSearch, ...]


class TrackEdit(Struct, frozen=True):
    """A user's statement that two lesions are one, or that they are not."""

    first: CaseLocator
    second: CaseLocator
    is_same: bool
    actor: str


class Track(Struct, frozen=True, array_like=True):
    """Case IDs, in groups that a Tracking UID or a user has joined. Only matching joins groups."""

    groups: tuple[tuple[int, ...], ...]

    @property
    def case_ids(self) -> list[int]:
        return [case_id for group in self.groups for case_id in group]


class PriorRequest(Struct, frozen=True):
    """A study with a live mark, whose rules are applied again if a prior is found late."""

    study_uid: str
    trigger_uids: tuple[str, ...]
    created: float
    peers: tuple[str, ...]  # the archives that are yet to be asked, in order

    @property
    def is_fetched(self) -> bool:
        return not self.peers


# By target and source study. A rebuild keeps them, since repeating one may need evicted images.
TRACK_SEARCHES = Table("track-searches", StudyPairSearches, rebuild="recover", erase="sweep")
_TARGETS_BY_SOURCE = SecondaryIndex("searched-studies", rebuild="recover", erase="sweep")
# By the two studies, in the order of their UIDs.
TRACK_EDITS = Table("track-edits", tuple[TrackEdit, ...], rebuild="recover", erase="sweep")
# By study: those with more than one lesion.
TRACKS = Table("tracks", tuple[Track, ...], rebuild="clear", erase="sweep")
# By study.
PRIOR_REQUESTS = Table("prior-requests", PriorRequest, rebuild="recover", erase="sweep")


def get_track(txn: Txn, entry: IndexedCase) -> Track:
    tracks = TRACKS.get(txn, entry.case.study_uid) or ()
    matches = (track for track in tracks for group in track.groups if entry.id in group)
    return next(matches, None) or Track(((entry.id,),))


def list_same_lesions(txn: Txn, entry: IndexedCase) -> list[IndexedCase]:
    """Return the lesion's track: itself, and itself in the patient's other series and studies."""
    other_ids = (case_id for case_id in get_track(txn, entry).case_ids if case_id != entry.id)
    return [entry, *filter(None, (INDEXED_CASES.get(txn, str(i)) for i in other_ids))]


class TrackUidCache:
    """Computes each track's UID once, in a pass over many lesions."""

    def __init__(self) -> None:
        self._uids: dict[Track, str] = {}

    def get_track_uid(self, txn: Txn, entry: IndexedCase) -> str:
        """Return the lowest lesion UID in the track of `entry`."""
        if len((track := get_track(txn, entry)).case_ids) == 1:
            return compute_lesion_uid(entry)
        if track not in self._uids:
            self._uids[track] = min(map(compute_lesion_uid, list_same_lesions(txn, entry)))
        return self._uids[track]


def set_study_tracks(txn: Txn, study_uid: str, tracks: Iterable[Track]) -> None:
    if (new := tuple(tracks)) != (TRACKS.get(txn, study_uid) or ()):
        TRACKS.put_or_delete(txn, study_uid, new)
        mark_study_stale(txn, study_uid)


def list_target_searches(txn: Txn, study_uid: str) -> list[StudyPairSearches]:
    return TRACK_SEARCHES.list_by_prefix(txn, f"{study_uid} ")


def set_target_searches(txn: Txn, study_uid: str, rows: Sequence[StudyPairSearches]) -> None:
    """Replace the results of all searches in the study `study_uid`."""
    if (before := list_target_searches(txn, study_uid)) == list(rows):
        return
    for row in before:
        TRACK_SEARCHES.delete(txn, f"{study_uid} {row.source_study_uid}")
        _TARGETS_BY_SOURCE.remove(txn, row.source_study_uid, study_uid)
    for row in rows:
        TRACK_SEARCHES.put(txn, f"{study_uid} {row.source_study_uid}", row)
        _TARGETS_BY_SOURCE.add(txn, row.source_study_uid, study_uid)


def list_tracked_study_uids(txn: Txn, *study_uids: str) -> set[str]:
    """Return the other studies whose stored tracks or searches depend on one of `study_uids`."""
    return set(iterate_tracked_study_uids(txn, *study_uids))


def iterate_tracked_study_uids(txn: Txn, *study_uids: str) -> Iterator[str]:
    """Lazily yield what `list_tracked_study_uids` returns, with repeats."""
    study_tracks = {track for uid in study_uids for track in TRACKS.get(txn, uid) or ()}
    case_ids = (case_id for track in study_tracks for case_id in track.case_ids)
    members = filter(None, (INDEXED_CASES.get(txn, str(case_id)) for case_id in case_ids))
    uids = chain(
        (member.case.study_uid for member in members),
        (target for uid in study_uids for target in _TARGETS_BY_SOURCE.list_members(txn, uid)),
        (row.source_study_uid for uid in study_uids for row in list_target_searches(txn, uid)),
    )
    return filterfalse(set(study_uids).__contains__, uids)


def enqueue_dependent_linking(txn: Txn, study_uid: str) -> None:
    """Have the tracks that depend on a study rebuilt, before it is removed.

    The tracking jobs remove the matches of its lesions, even if its searches are erased first.
    """
    for uid in _TARGETS_BY_SOURCE.list_members(txn, study_uid):
        job_queue.enqueue_job(txn, "tracking", uid, triggers_rules=False)
    for uid in list_tracked_study_uids(txn, study_uid):
        job_queue.enqueue_job(txn, "link", uid, triggers_rules=False)


def list_track_edits(txn: Txn, study_uids: Iterable[str]) -> list[TrackEdit]:
    rows = (row for uid in study_uids for row in TRACK_EDITS.list_by_prefix(txn, f"{uid} "))
    return [edit for row in rows for edit in row]


def put_track_edit(txn: Txn, edit: TrackEdit) -> None:
    """Store `edit` in place of any earlier one of the same two lesions."""
    key, others = _list_other_edits(txn, edit.first, edit.second)
    TRACK_EDITS.put(txn, key, (*others, edit))


def remove_track_edit(txn: Txn, first: CaseLocator, second: CaseLocator) -> None:
    TRACK_EDITS.put_or_delete(txn, *_list_other_edits(txn, first, second))


def _list_other_edits(
    txn: Txn, first: CaseLocator, second: CaseLocator
) -> tuple[str, tuple[TrackEdit, ...]]:
    """Return the key of the two lesions' studies, and its edits of other pairs of lesions."""

    def is_same_pair(edit: TrackEdit) -> bool:
        pairs = (edit.first, edit.second), (edit.second, edit.first)
        return any(first.compute_overlap(a) and second.compute_overlap(b) for a, b in pairs)

    key = " ".join(sorted((first.study_uid, second.study_uid)))
    return key, tuple(edit for edit in TRACK_EDITS.get(txn, key) or () if not is_same_pair(edit))


def put_prior_request(txn: Txn, request: PriorRequest) -> None:
    uid, peer = request.study_uid, next(iter(request.peers), "")
    PRIOR_REQUESTS.put(txn, uid, request)
    tasks.schedule_task(txn, "priors", uid, peer=peer, study_uid=uid)


def remove_prior_request(txn: Txn, study_uid: str) -> None:
    PRIOR_REQUESTS.delete(txn, study_uid)
    tasks.remove_task(txn, "priors", study_uid)
