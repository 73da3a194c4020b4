"""Looks for lesions of other studies in one study. Runs in a worker, read-only."""

from collections.abc import Sequence
from functools import cache

from msgspec.structs import replace

from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.imaging.retained import build_coarse_volume
from dicomnode.imaging.volume import load_volume
from dicomnode.indexing.detection_series import list_detection_stacks
from dicomnode.indexing.lesion_analysis import LesionAnalyser
from dicomnode.indexing.lesion_merging import clear_nodule_appearance
from dicomnode.indexing.voxels import has_evicted_slices, thin_stack
from dicomnode.jobs.instance_reader import InstanceEvictedError, InstanceReader
from dicomnode.models import LesionCase
from dicomnode.storage.lesion_analyses import LesionSeed
from dicomnode.storage.tracks import TrackSearch
from dicomnode.tracks.planning import PlannedSearch
from retrieval.errors import InputError
from retrieval.geometry import Box, Volume
from retrieval.tracking.block_matching import Alignment
from retrieval.tracking.registration import align_scans
from retrieval.tracking.search import (
    LesionMatch,
    compute_near_margin_mm,
    examine_location,
    predict_location,
)

_COARSE_STEP_MM = 5.0
_SOURCE_SLICES_PER_LESION = 10  # its template has nine cells; only the target is outlined
_MAX_TARGET_STACKS = 4
_STATUS_PRECEDENCE = ("found", "not there", "evicted", "unsure", "not covered")


def run_searches(
    searches: Sequence[tuple[PlannedSearch, Stack]],
    targets: Sequence[Stack],
    reader: InstanceReader,
) -> list[TrackSearch]:
    """Return the result of each search, given with its lesion's stack, in the best of `targets`."""
    searcher = _Searcher(targets, reader)
    return [searcher.search_study(planned, source) for planned, source in searches]


def match_drawn_lesion(
    case: LesionCase, source: Stack, targets: Sequence[Stack], reader: InstanceReader
) -> LesionCase | None:
    """Return the sure match of `case` in `targets`, measured as a track's match would be."""
    search = _Searcher(targets, reader).search_study(PlannedSearch("", "", case, None), source)
    stacks = {(stack.series_uid, stack.phase): stack for stack in targets}
    if search.evicted_uid:
        evicted = (uid for uid in reader.evicted if reader.locations[uid][1] == search.evicted_uid)
        raise InstanceEvictedError(next(evicted), search.evicted_uid)
    if not search.is_sure:
        return None
    seed = LesionSeed(search.mark_mm, search.box)
    analysis = LesionAnalyser(reader).analyse_seed(stacks[search.series_uid, search.phase], seed)
    return replace(clear_nodule_appearance(analysis.case), source="detector", confirmed=False)


class _Searcher:
    def __init__(self, targets: Sequence[Stack], reader: InstanceReader) -> None:
        preferred = list_detection_stacks(targets)
        others = [stack for stack in targets if stack not in preferred]
        others.sort(key=lambda stack: (not layout.is_axial(stack.orientation), stack.derived))
        self._targets = [*preferred, *others][:_MAX_TARGET_STACKS]
        self._reader = reader
        self._load_coarse = cache(self._read_coarse)
        self._align = cache(lambda *stacks: align_scans(*map(self._load_coarse, stacks)))

    def search_study(self, planned: PlannedSearch, source: Stack) -> TrackSearch:
        attempts = []
        for target in self._targets:
            attempts.append(self._search_stack(planned, source, target))
            if attempts[-1].status not in ("unsure", "not covered"):
                break
        return min(attempts, key=lambda result: _STATUS_PRECEDENCE.index(result.status))

    def _search_stack(self, planned: PlannedSearch, source: Stack, target: Stack) -> TrackSearch:
        ids = planned.key, planned.source_uid
        try:
            match = self._match_lesion(planned, source, target)
        except InstanceEvictedError as error:
            return TrackSearch(*ids, "evicted", evicted_uid=error.series_uid)
        except InputError:  # slices are missing or unreadable there, which their study reports
            match = LesionMatch("unsure")
        return TrackSearch(
            *ids,
            match.status,
            target.series_uid,
            target.phase,
            match.centre_mm,
            match.outline.box if match.outline else None,
            match.mark_mm,
            match.is_sure,
        )

    def _match_lesion(self, planned: PlannedSearch, source: Stack, target: Stack) -> LesionMatch:
        box, is_lung = planned.source.outline_box, planned.source.site == "lung"
        coarse, other = self._load_coarse(source), self._load_coarse(target)
        alignment = predict_location(
            coarse, box, other, self._align(source, target), is_lung=is_lung
        )
        if not isinstance(alignment, Alignment):
            return alignment
        margin_mm = compute_near_margin_mm(box)
        predicted = Box.from_points(alignment.map_points(box.corners))
        thinned = thin_stack(source, max(box.widths) / _SOURCE_SLICES_PER_LESION)
        volume = load_volume(thinned, self._reader.read_image, box, margin_mm)
        other = load_volume(target, self._reader.read_image, predicted, margin_mm)
        return examine_location(volume, box, other, alignment, is_lung=is_lung)

    def _read_coarse(self, stack: Stack) -> Volume:
        """Return the retained coarse volume of a released stack, or else every few slices."""
        is_evicted = has_evicted_slices(stack, self._reader)
        if is_evicted and (coarse := self._reader.read_coarse_volume(stack)):
            return coarse
        volume = load_volume(thin_stack(stack, _COARSE_STEP_MM), self._reader.read_image)
        return build_coarse_volume(volume)
