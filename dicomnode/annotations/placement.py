"""Converts the marks of one study that no later version supersedes to boxes on its CT stacks."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import batched
from math import ceil, floor

import numpy as np

from dicomnode.annotations import locating, model
from dicomnode.annotations.collector import MarkCollector
from dicomnode.annotations.components import resolve_masks
from dicomnode.annotations.locating import Figure, MarkLocator, MarkOrigin, StackSpace
from dicomnode.annotations.merging import FigureCluster, merge_figures
from dicomnode.annotations.model import Annotation, MarkedLesion, MarkTarget, PendingMark, Placement
from dicomnode.annotations.outlines import compute_section_centres, select_outline
from dicomnode.annotations.semantics import rank_finding
from dicomnode.annotations.shapes import PointArray
from dicomnode.annotations.stacking import stack_figures
from dicomnode.imaging import layout
from dicomnode.imaging.model import DatasetOpener, Diagnostic, Stack
from dicomnode.imaging.volume import load_volume
from dicomnode.util.errors import CorruptionError
from dicomnode.util.grouping import group_by
from retrieval.errors import InputError
from retrieval.geometry import Box, Point

type BoxFinder = Callable[[Stack, Figure, bool], Box | None]
"""Returns the box of the lesion at a planar figure, given whether its marks state a finding.

None means that the figure is no lesion.
"""

type _SliceKey = tuple[StackSpace, int]
type _SlicesByMark = dict[MarkOrigin, set[_SliceKey]]

MAX_LESION_WIDTH_MM = 250.0  # anything wider is an organ or a distance, unless coded as a lesion
_OUTSIDE_STACKS = "its image, such as a scout, is in no CT or PET volume"
_LEVEL_TOLERANCE = 0.2  # of a slice step


def place_marks(
    annotations: Iterable[Annotation],
    stacks: Sequence[Stack],
    open_dataset: DatasetOpener,
    known_images: Collection[str],
    find_box: BoxFinder | None = None,
) -> Placement:
    """Return the lesions that a study's `annotations` mark on its `stacks`, whatever their order.

    `known_images` are the SOP Instance UIDs stored for the study, in a stack or not. The notes
    are those of placement; each annotation has its own. Without `find_box`, a planar mark is grown
    by rays, which alone reads pixels.
    """
    find_box = find_box or (lambda stack, figure, _: grow_box(stack, open_dataset, figure.points))
    return _Placer(annotations, MarkLocator(stacks, known_images), find_box).run()


def grow_box(stack: Stack, open_dataset: DatasetOpener, points_mm: PointArray) -> Box:
    """Return a box for a planar mark, even where no lesion can be outlined."""
    from retrieval.lesion.grow import compute_search_region, grow_mark  # imports numba

    region, drawn = compute_search_region(points_mm), Box.from_points(points_mm)
    margin_mm = float(np.abs(region.corners - drawn.corners).max())
    box = grow_mark(load_volume(stack, open_dataset, drawn, margin_mm), points_mm)
    layout.check_no_gap(stack, box)
    return box


def list_figure_lines(kind: str, points_mm: PointArray) -> list[tuple[Point, ...]]:
    """Return the point, the lines or the closed polygon of a figure; nothing for a solid."""
    points = tuple(map(tuple, points_mm.tolist()))
    if kind == "line":
        return list(batched(points, 2, strict=False))
    return {"point": [points], "area": [(*points, points[0])]}.get(kind, [])


def _find_superseded(
    annotations: Mapping[str, Annotation], sources: Sequence[MarkOrigin], study: MarkLocator
) -> set[MarkOrigin]:
    """Return the `sources` that share a slice with a mark of one of their object's successors.

    Outlines that form one solid are superseded together, so that no partial lesion is left.
    """
    ancestors = {
        uid: set(model.find_ancestors(annotation, annotations.get)) & annotations.keys()
        for uid, annotation in annotations.items()
    }
    segments = locating.index_segments(sources)
    groups = group_by(sources, lambda source: source.annotation_uid)
    sources_by_uid = {group[0].annotation_uid: group for group in groups}

    @cache
    def get_drawn_slices(uid: str) -> _SlicesByMark:
        return _find_drawn_slices(sources_by_uid[uid], study)

    def get_slices(source: MarkOrigin) -> set[_SliceKey]:
        mark = source.mark
        pointer = mark.target.segmentation_uid, mark.segment
        drawn = [source] if mark.shapes else segments.get(pointer, [])
        return {key for part in drawn for key in get_drawn_slices(part.annotation_uid)[part]}

    marked_later: dict[str, set[_SliceKey]] = defaultdict(set)
    for uid, own_sources in sources_by_uid.items():
        # In a reference cycle no object is the later one.
        if earlier_uids := [other for other in ancestors[uid] if uid not in ancestors[other]]:
            slices = {key for source in own_sources for key in get_slices(source)}
            for earlier_uid in earlier_uids:
                marked_later[earlier_uid] |= slices
    earlier = (source for source in sources if source.annotation_uid in marked_later)
    return {s for s in earlier if not marked_later[s.annotation_uid].isdisjoint(get_slices(s))}


def _find_drawn_slices(sources: Sequence[MarkOrigin], study: MarkLocator) -> _SlicesByMark:
    """Return the slices that each mark of one object covers; none where it is not located."""
    figures_by_scan: dict[StackSpace, list[Figure]] = defaultdict(list)
    for source in sources:
        with suppress(InputError):  # `_Placer` reports it
            for scan, figure in study.locate_mark(source).figures if source.mark.shapes else ():
                figures_by_scan[scan].append(figure)
    slices: _SlicesByMark = defaultdict(set)
    for scan, figures in figures_by_scan.items():
        for figure in stack_figures(scan, figures):
            keys = {(scan, index) for index in _compute_slice_indices(scan, figure)}
            for source in figure.sources:
                slices[source] |= keys
    return slices


def _compute_slice_indices(scan: StackSpace, figure: Figure) -> range:
    """Return the slices that cut `figure`, or the nearest if it lies between two."""
    depths_mm = figure.points @ scan.normal
    low, high = scan.compute_level(depths_mm.min()), scan.compute_level(depths_mm.max())
    first, last = ceil(low - _LEVEL_TOLERANCE), floor(high + _LEVEL_TOLERANCE)
    if first > last:
        first = last = round((low + high) / 2)
    return range(max(first, 0), min(last + 1, len(scan.stack.slices)))


def _inherit_source(report: MarkOrigin, segment: MarkOrigin) -> MarkOrigin:
    """Give a report's mark the source of its segment, unless it has a finding of its own.

    Measuring tools copy the segment's type into a report, whoever they name as its observer.
    """
    if report.mark.finding not in ("", segment.mark.finding):
        return report
    return MarkOrigin(report.annotation_uid, replace(report.mark, source=segment.mark.source))


class _Placer:
    def __init__(
        self, annotations: Iterable[Annotation], study: MarkLocator, find_box: BoxFinder
    ) -> None:
        self._annotations = dict(sorted({a.sop_instance_uid: a for a in annotations}.items()))
        self._study, self._find_box = study, find_box
        self._pending: dict[PendingMark, None] = {}
        self._notes: dict[Diagnostic, None] = {}
        self._incomplete_uids: set[str] = set()  # annotations with figures on missing images
        self._reports: dict[MarkOrigin, list[MarkOrigin]] = defaultdict(list)  # on each segment
        self._get_section_centres = cache(compute_section_centres)

    def run(self) -> Placement:
        drawn: dict[StackSpace, list[Figure]] = defaultdict(list)
        for source in self._list_drawn_sources():
            for scan, figure in self._locate_figures(source):
                drawn[scan].append(figure)
        on_ct: dict[StackSpace, list[Figure]] = defaultdict(list)
        for scan, figures in drawn.items():
            for figure in stack_figures(scan, figures):
                if ct := self._find_ct(scan, figure):
                    on_ct[ct].append(figure)
        lesions = [
            self._build_lesion(ct, cluster)
            for ct, figures in on_ct.items()
            for cluster in merge_figures(ct, figures, partial(self._grow_box, ct))
        ]
        lesions.sort(key=lambda x: (-np.prod(x.box.widths), x.series_uid, x.phase, x.box.low))
        return Placement(tuple(lesions), tuple(self._pending), tuple(self._notes))

    def _list_drawn_sources(self) -> list[MarkOrigin]:
        """Return the current marks that have shapes, and record the reports that reference them."""
        sources = self._list_current_sources()
        segments = locating.index_segments(sources)
        for report in (source for source in sources if not source.mark.shapes):
            uid = report.mark.target.segmentation_uid
            if components := segments.get((uid, report.mark.segment)):
                for component in components:
                    self._reports[component].append(_inherit_source(report, component))
            elif uid in self._incomplete_uids:  # the segment waits for its images
                continue
            elif uid in self._annotations or self._study.has_instance(uid):
                self._skip_marks([report], "the segment that it points to is not a lesion")
            else:
                self._add_pending(report, report.mark.target)
        return [source for source in sources if source.mark.shapes]

    def _list_current_sources(self) -> list[MarkOrigin]:
        """Return the marks that no later version withdraws, and note the others."""
        annotations = self._annotations
        replaced_uids = {uid for annotation in annotations.values() for uid in annotation.replaces}
        sources, replaced_sources = [], []
        for uid, annotation in annotations.items():
            is_replaced = annotation.is_replaced or uid in replaced_uids
            own_sources = list(self._resolve_sources(annotation, is_replaced))
            if is_replaced:
                self._notes[Diagnostic.for_skipped(uid, "a later version replaces it")] = None
                replaced_sources += own_sources
            else:
                sources += own_sources
        superseded = _find_superseded(annotations, sources + replaced_sources, self._study)
        reason = "a later version marks the same images"
        self._skip_marks((source for source in sources if source in superseded), reason)
        return [source for source in sources if source not in superseded]

    def _resolve_sources(self, annotation: Annotation, is_replaced: bool) -> Iterator[MarkOrigin]:
        """Yield an object's marks, with masks turned into shapes once their images are stored."""
        uid = annotation.sop_instance_uid
        collector = MarkCollector(uid, "segment")
        for mark in annotation.marks:
            unresolved = [] if is_replaced else [MarkOrigin(uid, mark)]  # nothing waits if replaced
            if not mark.masks:
                yield MarkOrigin(uid, mark)
            elif not all(map(self._study.has_instance, mark.target.image_uids)):
                self._incomplete_uids.add(uid)
                for source in unresolved:
                    self._add_pending(source, mark.target)
            else:
                try:
                    resolved = list(resolve_masks(mark, self._study, collector))
                except InputError as error:
                    self._report_problem(unresolved, str(error))
                    continue
                if not resolved:
                    self._skip_marks(unresolved, _OUTSIDE_STACKS)
                yield from (MarkOrigin(uid, component) for component in resolved)
        self._notes.update(dict.fromkeys(collector.list_notes()))

    def _locate_figures(self, source: MarkOrigin) -> Iterator[tuple[StackSpace, Figure]]:
        try:
            location = self._study.locate_mark(source)
        except InputError as error:
            self._report_problem([source], str(error))
            return
        if location.is_pending:
            self._add_pending(source, source.mark.target)
            self._incomplete_uids.add(source.annotation_uid)
        if location.is_outside_stacks:
            self._skip_marks([source], _OUTSIDE_STACKS)
        yield from location.figures

    def _find_ct(self, scan: StackSpace, figure: Figure) -> StackSpace | None:
        """Return the CT on which the figure can be a lesion, or record why there is none."""
        ct = scan if scan.stack.modality == "CT" else self._study.find_ct_for_pet(scan, figure.box)
        if ct is None:
            stack = scan.stack
            target = MarkTarget(stack.study_uid, "", stack.frame_of_reference_uid, modality="CT")
            self._add_pending(figure.sources[0], target)
            return None
        try:
            if any(source.annotation_uid in self._incomplete_uids for source in figure.sources):
                # The missing images may hold the rest of this lesion.
                extended = figure.box.padded(np.abs(scan.normal) * scan.step_mm * 0.75)
                layout.check_no_gap(scan.stack, extended)
                if not scan.contains_points(extended.corners):
                    self._add_pending(figure.sources[0], figure.sources[0].mark.target)
                    return None
            if not ct.contains_points(np.array(figure.box.centre)):
                raise InputError("it lies outside the scan")
            layout.check_no_gap(ct.stack, figure.box)
        except InputError as error:
            self._report_problem(figure.sources, str(error))
            return None
        is_coded = any(source.mark.finding_is_coded for source in self._list_sources([figure]))
        if max(figure.box.widths) > MAX_LESION_WIDTH_MM and not is_coded:
            reason = f"it is over {MAX_LESION_WIDTH_MM:.0f} mm wide, so no lesion"
            self._skip_marks(figure.sources, reason)
            return None
        return ct

    def _grow_box(self, ct: StackSpace, figure: Figure) -> Box | None:
        has_finding = any(source.mark.finding for source in self._list_sources([figure]))
        try:
            return self._find_box(ct.stack, figure, has_finding)
        except (InputError, CorruptionError) as error:
            self._report_problem(figure.sources, str(error))
            return None

    def _list_sources(self, figures: Iterable[Figure]) -> list[MarkOrigin]:
        """Return all the marks that describe `figures`; reports come before their segments."""
        sources = [source for figure in figures for source in figure.sources]
        return [report for source in sources for report in self._reports.get(source, ())] + sources

    def _build_lesion(self, ct: StackSpace, cluster: FigureCluster) -> MarkedLesion:
        sources = self._list_sources(cluster.figures)
        marks = [source.mark for source in sources]
        # Editors preset a segment's type, so a report that references it takes precedence.
        reported = [mark for mark in marks if mark.finding and not mark.shapes]
        unsegmented = [mark for mark in marks if mark.segment is None]
        best_mark = max(reported + unsegmented if reported else marks, key=rank_finding)
        points_mm, sections = select_outline(cluster.figures, self._get_section_centres)
        return MarkedLesion(
            series_uid=ct.stack.series_uid,
            phase=ct.stack.phase,
            box=cluster.box,
            images=layout.find_images_in_box(ct.stack, cluster.box),
            annotation_uids=tuple(sorted({source.annotation_uid for source in sources})),
            tracking_uids=tuple(sorted({uid for mark in marks for uid in mark.tracking_uids})),
            finding=best_mark.finding,
            site=next((mark.site for mark in [best_mark, *marks] if mark.site), ""),
            finding_is_coded=best_mark.finding_is_coded,
            source="model" if all(mark.source == "model" for mark in marks) else "reader",
            finding_source=best_mark.source,
            points_mm=points_mm,
            sections=sections,
            is_solid=cluster.figures[0].kind == "solid",
            lines_mm=tuple(
                line for f in cluster.figures for line in list_figure_lines(f.kind, f.points)
            ),
        )

    def _add_pending(self, source: MarkOrigin, target: MarkTarget) -> None:
        self._pending[PendingMark(source.annotation_uid, target)] = None

    def _skip_marks(self, sources: Iterable[MarkOrigin], reason: str) -> None:
        for source in sources:
            self._notes[Diagnostic(source.annotation_uid, f"passed over a mark: {reason}")] = None

    def _report_problem(self, sources: Iterable[MarkOrigin], reason: str) -> None:
        text = f"a mark is not searched: {reason}"
        for source in sources:
            self._notes[Diagnostic(source.annotation_uid, text, problem=True)] = None
