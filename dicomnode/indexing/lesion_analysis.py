"""Outlines, locates and describes the lesion at a seed, unless a stored result still holds."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

import msgspec
import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace
from numpy.typing import ArrayLike

from dicomnode.annotations.placement import grow_box
from dicomnode.annotations.shapes import PointArray
from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.indexing import sites
from dicomnode.indexing.measuring import create_measurements, outline_seed
from dicomnode.indexing.study_input import StoredDescriptors
from dicomnode.indexing.voxels import StackVoxels, has_evicted_slices, select_local_slices
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.models import LesionCase, PackedMask
from dicomnode.storage.lesion_analyses import ANALYSIS_VERSION, LesionAnalysis, LesionSeed
from dicomnode.storage.search_indexes import MethodSpec, get_index_spaces
from retrieval.contract import LesionMethod
from retrieval.errors import InputError, ReportableError
from retrieval.geometry import Box, Volume
from retrieval.lesion.outline.measurement import Outline
from retrieval.lesion.outline.segment import MarkInAirError, NoOutlineError
from retrieval.metrics import Descriptor
from retrieval.sites.site_map import SiteMap

_MIN_CLICK_CONTEXT_MM = 20.0
_MIN_CONTEXT_FRACTION = 0.6  # of a planar figure's diagonal


class _SeededLesion:
    """The steps that growing a mark and analysing it share."""

    def __init__(self, voxels: StackVoxels, seed: LesionSeed) -> None:
        self.voxels, self.seed = voxels, seed
        self.box, self.outline, self.outline_error = _find_outline(voxels, seed)

    @cached_property
    def site_map(self) -> SiteMap | None:
        return sites.load_site_map(self.voxels, self.box)


# A mark that `find_figure_box` has grown is searched by next, and usually in the same worker.
_grown_marks: LRUCache[Hashable, _SeededLesion] = LRUCache(1)


class LesionAnalyser:
    """Analyses the lesions of one study. `analyses` and `descriptors` collect the results."""

    def __init__(
        self,
        reader: InstanceReader,
        method_specs: Sequence[MethodSpec] = (),
        series_digests: Mapping[str, str] | None = None,
        stored_analyses: Mapping[str, LesionAnalysis] | None = None,
        stored_descriptors: StoredDescriptors | None = None,
    ) -> None:
        self.analyses: dict[str, LesionAnalysis] = {}
        self._reader, self._series_digests = reader, series_digests or {}
        self._stored_analyses = stored_analyses or {}
        self.descriptors = dict(stored_descriptors or {})
        methods = (m for m in map(MethodSpec.load, method_specs) if isinstance(m, LesionMethod))
        self._methods = {next(iter(get_index_spaces(method))): method for method in methods}

    def analyse_seed(
        self, stack: Stack, seed: LesionSeed, is_located: bool = False, loaded: Volume | None = None
    ) -> LesionAnalysis:
        """Raises `ReportableError` if the lesion's own slices are missing or unreadable.

        `is_located` skips the site network. `loaded` is a part of `stack` that is in memory.
        """
        inputs = self._series_digests.get(stack.series_uid), stack.series_uid, stack.phase, seed
        key = hashlib.sha256(msgspec.msgpack.encode((inputs, is_located))).hexdigest()[:24]
        if key in self.analyses:
            return self.analyses[key]
        analysis = self._stored_analyses.get(key)
        if analysis is None or not (
            analysis.version == ANALYSIS_VERSION or has_evicted_slices(stack, self._reader)
        ):
            local_stack = select_local_slices(stack, self._reader, _get_required_region(seed))
            grown = _grown_marks.pop(_get_mark_key(local_stack, self._reader, seed), None)
            lesion = grown or _SeededLesion(StackVoxels(local_stack, self._reader, loaded), seed)
            analysis = _analyse_lesion(stack, lesion, is_located)
            self.describe_lesion(stack, analysis, lesion.voxels)
        self.analyses[key] = analysis
        return analysis

    def describe_lesion(
        self, stack: Stack, analysis: LesionAnalysis, voxels: StackVoxels | None = None
    ) -> dict[str, Descriptor]:
        """Return the descriptors by index name. Only the missing ones are computed.

        A method for one site describes the outline. The others are defined on a reader's box, and
        so describe that if one was drawn in 3D.
        """
        case, voxels = analysis.case, voxels or StackVoxels(stack, self._reader)
        key = (stack.series_uid, stack.phase, analysis.content_digest), case.outline_box
        descriptors = dict(self.descriptors.get(key, {}))
        missing = {name: m for name, m in self._methods.items() if name not in descriptors}
        for name, method in sorted(missing.items(), key=lambda item: -item[1].margin_mm):
            box = key[1] if method.site else case.box
            descriptors[name] = method.describe(voxels.load_volume(box, method.margin_mm), box)
        self.descriptors[key] = descriptors
        return descriptors


def _get_required_region(seed: LesionSeed) -> Box:
    """Return the least of the scan from which `seed` can be outlined."""
    if seed.box:
        return seed.box
    box = Box.from_points(seed.points_mm)
    return box.padded(_MIN_CONTEXT_FRACTION * box.diagonal or _MIN_CLICK_CONTEXT_MM)


def find_figure_box(stack: Stack, reader: InstanceReader, points_mm: PointArray) -> Box:
    """Return the box that a planar figure gives its lesion, without describing that.

    Raises `InputError` for a line across a normal structure.
    """
    seed = create_figure_seed(points_mm)
    voxels = StackVoxels(select_local_slices(stack, reader, _get_required_region(seed)), reader)
    lesion = _grown_marks[_get_mark_key(voxels.stack, reader, seed)] = _SeededLesion(voxels, seed)
    box = lesion.box
    if len(points_mm) == 2 and sites.locate_lesion(voxels, None, box).site != "lung":
        structure = sites.find_normal_structure(lesion.site_map, points_mm)
        if structure:
            raise InputError(
                f"no lesion there: the line spans a normal {structure}; "
                "to search anyway, draw a rectangle"
            )
    return box


def _get_mark_key(stack: Stack, reader: InstanceReader, seed: LesionSeed) -> Hashable:
    """A file's name is a hash of its content, so a corrected image changes the key."""
    uids = (item.image.sop_instance_uid for item in stack.slices)
    return stack.phase, tuple(map(reader.files.get, uids)), seed


def _find_outline(
    voxels: StackVoxels, seed: LesionSeed
) -> tuple[Box, Outline | None, ReportableError | None]:
    """Return the lesion's box, and its outline or else the reason why it has none."""
    try:
        outline = outline_seed(voxels, seed)
        layout.check_no_gap(voxels.stack, outline.box)
    except ReportableError as error:  # `grow_box` raises it again if it concerns the lesion itself
        points = np.array(seed.points_mm)
        return seed.box or grow_box(voxels.stack, voxels.reader.read_image, points), None, error
    return seed.box if seed.box and seed.is_box_drawn else outline.box, outline, None


def _analyse_lesion(stack: Stack, lesion: _SeededLesion, is_located: bool) -> LesionAnalysis:
    voxels, seed, points = lesion.voxels, lesion.seed, np.array(lesion.seed.points_mm)
    box, outline, error = lesion.box, lesion.outline, lesion.outline_error
    digest = hash_arrays(np.round([box.low, box.high], 2) + 0.0, voxels.load_volume(box).voxels)
    site_map = None if is_located else lesion.site_map
    location = sites.locate_lesion(voxels, site_map, outline.box if outline else box)
    case = LesionCase(
        *(stack.study_uid, stack.series_uid, stack.phase),
        centre=box.centre,
        images=layout.find_images_in_box(stack, box),
        box=box,
        site=location.site,
        side=location.side,
        lobe=location.lobe,
        outline_error=str(error or ""),
        normal_structure="" if seed.box else sites.find_normal_structure(site_map, points),
    )
    if outline:
        measurements = create_measurements(voxels, seed, outline)
        case = replace(
            case, measurements=measurements, outline=PackedMask.from_volume(outline.mask)
        )
    # Version 0 is never reused: an unreadable slice beside the lesion may become readable.
    version = ANALYSIS_VERSION if error is None or isinstance(error, NoOutlineError) else 0
    return LesionAnalysis(case, digest, isinstance(error, MarkInAirError), version)


def create_figure_seed(points_mm: ArrayLike) -> LesionSeed:
    """Points are rounded as the console rounds them between growing a mark and searching by it."""
    return LesionSeed(tuple(map(tuple, np.asarray(points_mm).round(3).tolist())))


def create_box_seed(box: Box) -> LesionSeed:
    return LesionSeed(tuple(map(tuple, box.corners.tolist())), box, is_box_drawn=True)


def hash_arrays(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:24]
