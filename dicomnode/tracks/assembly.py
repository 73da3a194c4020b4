"""Assembles a patient's tracks from user edits, Tracking UIDs and the results of searches.

Links are applied in that order. One that would put two lesions of a scan in one track, or that a
user has split, is ignored, so that neighbouring lesions are never merged or swapped.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, product

from msgspec.structs import replace

from dicomnode.storage import cases, tracks
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.catalogue import STUDIES, Study
from dicomnode.storage.patients import are_compatible, get_identity, list_studies_with_id
from dicomnode.storage.same_lesions import is_same_location
from dicomnode.storage.stored_marks import StoredMark, create_stored_mark
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import Track, TrackSearch
from dicomnode.storage.user_labels import find_lesion_at
from dicomnode.tracks import planning
from dicomnode.util.grouping import group_by

MARK_ORIGIN = "track"

type _Link = tuple[int, int]  # case IDs


def create_track_mark(study_uid: str, search: TrackSearch) -> StoredMark:
    """Return the mark that makes the match of `search` an unconfirmed lesion, unless it is one."""
    location = study_uid, search.series_uid, search.phase, search.mark_mm
    return replace(
        create_stored_mark(*location, "detector", "propose", MARK_ORIGIN), box=search.box
    )


def find_searched_lesions(
    txn: Txn, study_uid: str, search: TrackSearch
) -> tuple[IndexedCase | None, IndexedCase | None]:
    """Return the source of a search in `study_uid` and its match, where they are indexed."""
    match_uid = create_track_mark(study_uid, search).uid if search.mark_mm else ""
    source, match = (
        next(iter(cases.list_cases_by_mark(txn, uid)), None) if uid else None
        for uid in (search.source_uid, match_uid)
    )
    return source, match


def update_tracks(txn: Txn, study_uid: str) -> set[str]:
    """Rebuild the tracks of a study's patient, and of any other that it was tracked with.

    Enqueues the searches that are missing. Returns the UIDs of the studies concerned.
    """
    concerned_uids: set[str] = set()
    uids = {study_uid, *_list_compatible_study_uids(txn, study_uid)}
    uids |= tracks.list_tracked_study_uids(txn, *uids)
    for uid in (study_uid, *sorted(uids)):
        if uid not in concerned_uids:
            studies = planning.list_patient_studies(txn, uid)
            concerned_uids.update(study.uid for study in studies)
            _TrackAssembler(txn, studies).store_tracks()
            planning.enqueue_outdated_searches(txn, studies)
    return concerned_uids


def _list_compatible_study_uids(txn: Txn, study_uid: str) -> list[str]:
    """A new study can show that two which were tracked together may be of two patients."""
    if (study := STUDIES.get(txn, study_uid)) is None:
        return []
    identity = get_identity(study)
    others = list_studies_with_id(txn, identity.patient_id)
    compatible = (other.uid for other in others if are_compatible(identity, get_identity(other)))
    return [uid for uid in compatible if any(tracks.iterate_tracked_study_uids(txn, uid))]


class _TrackAssembler:
    def __init__(self, txn: Txn, studies: Sequence[Study]) -> None:
        self._txn, self._study_uids = txn, [study.uid for study in studies]
        listers = cases.list_study_lesions, cases.list_study_detections
        lesions = (e for uid in self._study_uids for list_ in listers for e in list_(txn, uid))
        self._lesions = {entry.id: entry for entry in lesions}
        self._track_by_id = {case_id: frozenset([case_id]) for case_id in self._lesions}
        self._splits: set[frozenset[int]] = set()

    def store_tracks(self) -> None:
        joins = self._read_edits()
        for link in (*joins, *self._iterate_tracking_links(), *self._iterate_location_links()):
            self._join(link)
        group_by_id = dict(self._track_by_id)
        for link in self._list_matched_links():
            self._join(link)
        by_study: dict[str, list[Track]] = {uid: [] for uid in self._study_uids}
        for members in sorted({t for t in self._track_by_id.values() if len(t) > 1}, key=min):
            groups = sorted(tuple(sorted(group)) for group in {group_by_id[i] for i in members})
            for uid in {self._lesions[case_id].case.study_uid for case_id in members}:
                by_study[uid].append(Track(tuple(groups)))
        for uid, study_tracks in by_study.items():
            tracks.set_study_tracks(self._txn, uid, study_tracks)

    def _join(self, link: _Link) -> None:
        first, second = (self._track_by_id[case_id] for case_id in link)
        if first is not second and not any(self._are_distinct(*p) for p in product(first, second)):
            self._track_by_id |= dict.fromkeys(first | second, first | second)

    def _are_distinct(self, *case_ids: int) -> bool:
        stacks = {(self._lesions[i].case.series_uid, self._lesions[i].case.phase) for i in case_ids}
        return len(stacks) == 1 or frozenset(case_ids) in self._splits

    def _read_edits(self) -> list[_Link]:
        """Record the splits, and return the joins."""
        joins = []
        for edit in tracks.list_track_edits(self._txn, self._study_uids):
            first, second = (find_lesion_at(self._txn, at) for at in (edit.first, edit.second))
            if first and second and {first.id, second.id} <= self._lesions.keys():
                if edit.is_same:
                    joins.append((first.id, second.id))
                else:
                    self._splits.add(frozenset((first.id, second.id)))
        return joins

    def _iterate_tracking_links(self) -> Iterator[_Link]:
        uses = [u for uid in self._study_uids for u in planning.list_tracking_uids(self._txn, uid)]
        for group in group_by(uses, lambda use: use[0]):
            yield from combinations([case_id for _, case_id in group], 2)

    def _iterate_location_links(self) -> Iterator[_Link]:
        """Link the lesions at one location in two reconstructions or phases of a study."""
        for lesions in group_by(self._lesions.values(), lambda entry: entry.case.study_uid):
            stacks = group_by(lesions, lambda entry: (entry.case.series_uid, entry.case.phase))
            for a, b in (pair for two in combinations(stacks, 2) for pair in product(*two)):
                assert a.case.box and b.case.box
                locations = (a.case.series_uid, a.case.box), (b.case.series_uid, b.case.box)
                if is_same_location(self._txn, *locations):
                    yield a.id, b.id

    def _list_matched_links(self) -> list[_Link]:
        """Return the matches that are sure or mutual, unless two lesions of a scan share one."""
        sureness: dict[_Link, bool] = {}
        for uid in self._study_uids:
            rows = tracks.list_target_searches(self._txn, uid)
            for search in (search for row in rows for search in row.searches):
                source, match = find_searched_lesions(self._txn, uid, search)
                if source and match and {source.id, match.id} <= self._lesions.keys():
                    sureness[source.id, match.id] = search.is_sure

        def get_claim(link: _Link) -> tuple[str, int, int]:
            source = self._lesions[link[0]].case
            return source.series_uid, source.phase, link[1]

        claim_counts = Counter(map(get_claim, sureness))
        unrivalled = [link for link in sureness if claim_counts[get_claim(link)] == 1]
        accepted = [link for link in unrivalled if sureness[link] or link[::-1] in sureness]
        return sorted(accepted, key=lambda link: link[::-1] not in sureness)
