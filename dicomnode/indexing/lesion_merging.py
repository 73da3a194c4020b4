"""Combines a study's DICOM marks, stored marks and detections into one list of lesions.

They are added in that order, and the first at a location gives the lesion its outline. So no
review or detection changes the outline or the ID of a lesion that a reader has marked.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from math import dist, prod
from typing import get_args

import numpy as np
from msgspec.structs import replace

from dicomnode.annotations.locating import Figure
from dicomnode.annotations.model import (
    Annotation,
    Mark,
    MarkedLesion,
    MarkSource,
    OrganMask,
    PendingMark,
)
from dicomnode.annotations.organs import find_enclosing_organ
from dicomnode.annotations.placement import place_marks
from dicomnode.imaging import layout
from dicomnode.imaging.model import Diagnostic, Stack
from dicomnode.indexing.lesion_analysis import LesionAnalyser
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.models import LesionCase, LesionSource
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.detections import Detection
from dicomnode.storage.lesion_analyses import DismissedMark, LesionAnalysis, LesionSeed
from dicomnode.storage.stored_marks import StoredMark
from dicomnode.storage.user_labels import CaseLocator
from retrieval.errors import ReportableError
from retrieval.geometry import Box, Point

_SOURCES: tuple[LesionSource, ...] = get_args(LesionSource.__value__)
_MIN_RADIUS_MM = 2.0
_OTHER_STACK_TOLERANCE_MM = 2.5  # half of a thick slice
_MAX_OVERRULE_OFFSET, _MAX_OVERRULE_RATIO = 0.25, 2.5  # relative to a figure's diagonal


@dataclass
class FoundLesion:
    stack: Stack
    analysis: LesionAnalysis
    case: LesionCase
    entry: IndexedCase  # all but its case, which is `case`
    marked: MarkedLesion | None = None  # if DICOM objects mark it

    @property
    def indexed_case(self) -> IndexedCase:
        return replace(self.entry, case=self.case)


class LesionCollector:
    """`labelled` locates the lesions that have a diagnosis, and so are never dismissed."""

    def __init__(
        self,
        stacks: Sequence[Stack],
        reader: InstanceReader,
        known_uids: Collection[str],
        analyser: LesionAnalyser,
        stored_marks: Sequence[StoredMark] = (),
        labelled: Sequence[CaseLocator] = (),
    ) -> None:
        self.pending_marks: list[PendingMark] = []
        self.dismissed_marks: list[DismissedMark] = []
        self.diagnostics: list[Diagnostic] = []
        self._stacks = {(stack.series_uid, stack.phase): stack for stack in stacks}
        self._reader, self._known_uids, self._analyser = reader, known_uids, analyser
        self._stored_marks = stored_marks
        overrules = (mark for mark in stored_marks if mark.effect == "overrule")
        self._overruled = [(m.mark.target.series_uid, m.box) for m in overrules]
        self._overruled += [(locator.series_uid, locator.box) for locator in labelled]
        self._lesions: list[FoundLesion] = []

    def collect_lesions(
        self,
        annotations: Iterable[Annotation],
        organs: Sequence[OrganMask] = (),
        detections: Sequence[Detection] = (),
    ) -> list[FoundLesion]:
        """Return the marked lesions, largest first, and then the others in the same order."""
        for marked in self._place_annotations(annotations):
            self._add_marked(marked)
        self._add_stored_marks(detections)
        for detection in _sort_detections(detections):
            self._add_detection(detection)
        for lesion in self._lesions:
            _apply_organ_site(lesion, organs)
            lesion.case = clear_nodule_appearance(lesion.case)
        return sorted(self._lesions, key=_get_sort_key)

    def _place_annotations(self, annotations: Iterable[Annotation]) -> Sequence[MarkedLesion]:
        stacks, open_dataset = list(self._stacks.values()), self._reader.read_image
        placement = place_marks(annotations, stacks, open_dataset, self._known_uids, self._find_box)
        self.pending_marks += placement.pending_marks
        self.diagnostics += placement.notes
        return placement.lesions

    def _find_box(self, stack: Stack, figure: Figure, has_finding: bool) -> Box | None:
        """Return the box of a planar figure's outline, or None if the figure is no lesion."""
        seed = LesionSeed(tuple(map(tuple, figure.points.tolist())))
        analysis = self._analyser.analyse_seed(stack, seed)
        uids = tuple(sorted({source.annotation_uid for source in figure.sources}))
        is_dismissed = self._dismiss_mark(stack, analysis, figure.box, uids, has_finding)
        return None if is_dismissed else analysis.case.box

    def _dismiss_mark(
        self,
        stack: Stack,
        analysis: LesionAnalysis,
        box: Box,
        uids: tuple[str, ...],
        has_finding: bool,
    ) -> bool:
        """Record the figure in `box` and return True, if it is no lesion."""
        if analysis.is_in_air:
            reason = "it lies in air"
        elif (structure := analysis.case.normal_structure) and not has_finding:
            reason = f"it spans a normal {structure}"
        else:
            return False
        for series_uid, other in self._overruled:
            if series_uid == stack.series_uid and other and _is_same_figure(box, other):
                return False
        self.dismissed_marks.append(DismissedMark(uids, stack.series_uid, stack.phase, box, reason))
        self.diagnostics += (Diagnostic(uid, f"a mark is no lesion: {reason}") for uid in uids)
        return True

    def _add_marked(self, marked: MarkedLesion, stored: Sequence[StoredMark] = ()) -> None:
        """`stored` are the marks behind `marked`, if those are not DICOM objects."""
        stack, uids = self._stacks[marked.series_uid, marked.phase], marked.annotation_uids
        box = marked.box if marked.is_solid else None
        seed = LesionSeed(marked.points_mm, box, marked.is_solid, marked.sections)
        if not (analysis := self._try_analysis(stack, seed, uids[0])):
            return
        if box and self._dismiss_mark(stack, analysis, box, uids, has_finding=True):
            return
        if stored:
            lesion = self._merge_or_add(stack, analysis, LesionSeed(marked.points_mm, box), stored)
        elif identical := self._find_identical(analysis):
            lesion = identical
        else:
            lesion = self._add_lesion(stack, analysis, marked.source, None)
            lesion.marked = marked
        if error_message := analysis.case.outline_error:
            message = f"a lesion is indexed without measurements: {error_message}"
            self.diagnostics.append(Diagnostic(uids[0], message))
        _add_description(lesion, uids, marked, marked.finding_source)
        if marked.lines_mm and not lesion.case.mark_lines and lesion.stack is stack:
            lesion.case = add_mark_lines(lesion.case, stack, marked.lines_mm)
        lesion.case = replace(lesion.case, normal_structure="")

    def _add_stored_marks(self, detections: Sequence[Detection]) -> None:
        marks = [mark for mark in self._stored_marks if mark.effect in ("confirm", "propose")]
        by_uid = {mark.uid: mark for mark in marks if mark.phase is None}
        annotations = [Annotation(uid, "", (mark.mark,)) for uid, mark in by_uid.items()]
        for marked in self._place_annotations(annotations):
            self._add_marked(marked, [by_uid[uid] for uid in marked.annotation_uids])
        located = {(d.series_uid, d.phase, d.points_mm, d.box) for d in detections}
        for mark in sorted(marks, key=_get_mark_priority):
            stack = self._stacks.get((mark.mark.target.series_uid, mark.phase or 0))
            if mark.phase is None or stack is None:
                continue
            seed = LesionSeed(mark.points_mm, mark.box)
            if (mark.box or mark.effect == "propose") and self._is_rejected(stack, seed):
                continue
            is_located = (stack.series_uid, stack.phase, seed.points_mm, seed.box) in located
            if analysis := self._try_analysis(stack, seed, mark.uid, is_located):
                lesion = self._merge_or_add(stack, analysis, seed, [mark])
                _add_description(lesion, (mark.uid,), mark.mark, mark.mark.source)

    def _merge_or_add(
        self, stack: Stack, analysis: LesionAnalysis, seed: LesionSeed, marks: Sequence[StoredMark]
    ) -> FoundLesion:
        first = min(marks, key=lambda mark: _SOURCES.index(mark.source))
        # As between DICOM marks, two drawn on different stacks are two lesions.
        is_drawn = first.source in ("reader", "collection")
        if not (lesion := self._find_lesion(stack, analysis.case.box, not is_drawn)):
            lesion = self._add_lesion(stack, analysis, first.source, seed)
        case = lesion.case
        lesion.case = replace(
            case,
            source=min(case.source, first.source, key=_SOURCES.index),
            confirmed=case.confirmed or any(mark.effect == "confirm" for mark in marks),
            collection=case.collection or first.collection,
            labelled_by=case.labelled_by or first.labelled_by,
        )
        return lesion

    def _add_detection(self, detection: Detection) -> None:
        if (stack := self._stacks.get((detection.series_uid, detection.phase))) is None:
            return
        seed = LesionSeed(detection.points_mm, detection.box)
        is_active = detection.is_above_threshold and not self._is_rejected(stack, seed)
        own = (lesion for lesion in self._lesions if lesion.entry.seed == seed)
        lesion = next(own, None) or self._find_lesion(stack, detection.box)
        if (
            detection.is_above_threshold
        ):  # its analysis outlasts a mark or rejection, and the images
            analysis = self._try_analysis(stack, seed, stack.series_uid, is_located=True)
            if analysis and is_active and lesion is None:
                lesion = self._find_lesion(stack, analysis.case.box)
                lesion = lesion or self._add_lesion(stack, analysis, "detector", seed)
        if lesion is None:
            return
        if lesion.entry.seed == seed:
            lesion.case = replace(lesion.case, score=detection.score)
            if detection.site and not lesion.entry.site_is_named:
                _set_site(lesion, detection.site, detection.side, detection.lobe)
        if is_active and (detection.suv_max or 0) > (lesion.case.suv_max or 0):
            suv_max, volume_mm3 = detection.suv_max, detection.metabolic_volume_mm3
            lesion.case = replace(lesion.case, suv_max=suv_max, metabolic_volume_mm3=volume_mm3)

    def _is_rejected(self, stack: Stack, seed: LesionSeed) -> bool:
        """A later detector may find a rejected lesion again, with another box or on another CT."""
        for mark in self._stored_marks:
            other = self._stacks.get((mark.mark.target.series_uid, mark.phase or 0))
            if mark.effect != "reject" or other is None or not _share_frame(stack, other):
                continue
            if mark.points_mm == seed.points_mm:
                return True
            if mark.box and seed.box and are_coincident(mark.box, seed.box, is_mutual=True):
                return True
        return False

    def _try_analysis(
        self, stack: Stack, seed: LesionSeed, uid: str, is_located: bool = False
    ) -> LesionAnalysis | None:
        try:
            return self._analyser.analyse_seed(stack, seed, is_located)
        except ReportableError as error:
            message = f"a lesion is not indexed: {error}"
            self.diagnostics.append(Diagnostic(uid, message, problem=not is_located))
            return None

    def _add_lesion(
        self, stack: Stack, analysis: LesionAnalysis, source: LesionSource, seed: LesionSeed | None
    ) -> FoundLesion:
        case = replace(analysis.case, source=source, confirmed=seed is None)
        entry = IndexedCase(case, analysis.content_digest, seed=seed)
        self._lesions.append(FoundLesion(stack, analysis, case, entry))
        return self._lesions[-1]

    def _find_identical(self, analysis: LesionAnalysis) -> FoundLesion | None:
        """Two marks that were drawn apart may give one outline."""
        key = IndexedCase(analysis.case, analysis.content_digest).key
        return next((lesion for lesion in self._lesions if lesion.entry.key == key), None)

    def _find_lesion(self, stack: Stack, box: Box, in_any_stack: bool = True) -> FoundLesion | None:
        def is_match(lesion: FoundLesion) -> bool:
            if lesion.stack is stack:
                return are_coincident(lesion.case.box, box)
            other_box = lesion.case.box.padded(_OTHER_STACK_TOLERANCE_MM)
            is_comparable = in_any_stack and _share_frame(stack, lesion.stack)
            return is_comparable and are_coincident(other_box, box)

        matches = filter(is_match, self._lesions)
        return min(matches, key=lambda lesion: dist(lesion.case.centre, box.centre), default=None)


def are_coincident(box: Box, other: Box, is_mutual: bool = False) -> bool:
    """Return whether the ellipsoid in either box, or in both, holds the centre of the other."""
    radii_mm = np.maximum(np.divide([box.widths, other.widths], 2), _MIN_RADIUS_MM)
    distances = np.linalg.norm(np.subtract(box.centre, other.centre) / radii_mm, axis=1)
    return bool((distances.max() if is_mutual else distances.min()) <= 1)


def add_mark_lines(
    case: LesionCase, stack: Stack, lines_mm: tuple[tuple[Point, ...], ...]
) -> LesionCase:
    """Return `case` with those of `lines_mm` that are on the same image as the first."""
    images = [layout.find_images_in_box(stack, Box.from_points(line))[0] for line in lines_mm]
    shown = (line for line, image in zip(lines_mm, images, strict=True) if image == images[0])
    return replace(case, mark_lines=tuple(dict.fromkeys(shown)), marked_image=images[0])


def clear_nodule_appearance(case: LesionCase) -> LesionCase:
    """Density and margin are classified only against aerated lung."""
    if case.site == "lung" or case.measurements is None:
        return case
    return replace(case, measurements=replace(case.measurements, density="", margin=""))


def _share_frame(stack: Stack, other: Stack) -> bool:
    uid = stack.frame_of_reference_uid
    return stack is other or (bool(uid) and uid == other.frame_of_reference_uid)


def _is_same_figure(box: Box, other: Box) -> bool:
    smaller_mm, larger_mm = sorted(max(b.diagonal, _MIN_RADIUS_MM) for b in (box, other))
    is_alike = not box.diagonal or larger_mm <= _MAX_OVERRULE_RATIO * smaller_mm
    return is_alike and dist(box.centre, other.centre) <= _MAX_OVERRULE_OFFSET * larger_mm


def _add_description(
    lesion: FoundLesion, uids: Sequence[str], mark: Mark | MarkedLesion, source: MarkSource
) -> None:
    """Add a mark's UIDs, and its finding and site unless an earlier mark gave one."""
    entry = lesion.entry
    mark_uids = dict.fromkeys((*entry.mark_uids, *uids, *mark.tracking_uids))
    entry = replace(entry, mark_uids=tuple(mark_uids))
    if mark.finding and not entry.finding:
        entry = replace(entry, finding=mark.finding, finding_source=source)
        entry = replace(entry, finding_is_coded=mark.finding_is_coded)
    if mark.site and not entry.site_is_named:
        entry = replace(entry, site_is_named=True)
        _set_site(lesion, mark.site)
    lesion.entry = entry


def _set_site(lesion: FoundLesion, site: str, side: str = "", lobe: str = "") -> None:
    """The inferred side and lobe remain where they do not contradict the given ones."""
    case = lesion.case
    if case.site == site and side in ("", case.side):
        side, lobe = case.side, lobe or case.lobe
    lesion.case = replace(case, site=site, side=side, lobe=lobe)


def _apply_organ_site(lesion: FoundLesion, organs: Sequence[OrganMask]) -> None:
    uid = lesion.stack.frame_of_reference_uid
    in_frame = [organ for organ in organs if uid and organ.frame_of_reference_uid == uid]
    organ = find_enclosing_organ(in_frame, lesion.case.box)
    if organ and (not lesion.entry.site_is_named or organ.site == lesion.case.site):
        _set_site(lesion, organ.site, organ.side, organ.lobe)


def _get_mark_priority(mark: StoredMark) -> tuple[bool, bool, int]:
    """If a match could outline a confirmed lesion, two studies would search each other for ever."""
    return mark.effect == "propose", mark.box is None, _SOURCES.index(mark.source)


def _sort_detections(detections: Sequence[Detection]) -> list[Detection]:
    """A focus stays on its own CT, and a nodule there takes its outline from the CT alone."""
    focus_stacks = {(d.series_uid, d.phase) for d in detections if d.suv_max}

    def get_sort_key(d: Detection) -> tuple[bool, bool, bool, float]:
        is_small = len(d.points_mm) == 1
        return (d.series_uid, d.phase) not in focus_stacks, is_small, bool(d.suv_max), -d.score

    return sorted(detections, key=get_sort_key)


def _get_sort_key(lesion: FoundLesion) -> tuple[object, ...]:
    case = lesion.case
    return not lesion.marked, -prod(case.box.widths), case.series_uid, case.phase, case.box.low
