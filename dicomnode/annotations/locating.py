"""Finds the stack that a mark was drawn on, and converts its shapes to patient mm."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from dicomnode.annotations.model import Mark, MarkTarget
from dicomnode.imaging import layout, pairing
from dicomnode.imaging.layout import Float64Array
from dicomnode.imaging.model import Slice, Stack
from retrieval.errors import InputError
from retrieval.geometry import Box, Volume


@dataclass(frozen=True, eq=False)
class StackSpace:
    """A stack, with its geometry computed once."""

    stack: Stack

    @cached_property
    def normal(self) -> Float64Array:
        return layout.compute_normal(self.stack.orientation)

    @cached_property
    def step_mm(self) -> float:
        return layout.compute_step_mm(self.stack)

    @cached_property
    def grid(self) -> Volume:
        return layout.compute_grid(self.stack)

    @cached_property
    def _depth_table(self) -> tuple[Float64Array, Float64Array]:
        """The depths and indices of the slices, extrapolated far past both ends."""
        depths, far = layout.compute_depths(self.stack), 1e7
        beyond = depths[0] - far * self.step_mm, depths[-1] + far * self.step_mm
        levels = np.r_[-far, np.arange(len(depths)), len(depths) - 1 + far]
        return np.r_[beyond[0], depths, beyond[1]], levels

    def compute_level(self, depth_mm: float) -> float:
        """Return the fractional slice index at a depth along the normal."""
        return float(np.interp(depth_mm, *self._depth_table))

    def compute_min_step_mm(self, index: int) -> float:
        """Return the distance from the slice at `index` to its nearer neighbour."""
        depths, levels = self._depth_table
        return float(np.diff(np.interp([index - 1, index, index + 1], levels, depths)).min())

    def contains_points(self, points_mm: Float64Array) -> bool:
        """Return whether all of `points_mm` lie in the stack, within rounding."""
        indices = self.grid.to_indices(points_mm)
        return bool(((indices >= -0.6) & (indices <= np.array(self.grid.voxels.shape) - 0.4)).all())


@dataclass(frozen=True, eq=False)
class MarkOrigin:
    """A mark, and the object that holds it."""

    annotation_uid: str
    mark: Mark


def index_segments(sources: Iterable[MarkOrigin]) -> dict[tuple[str, int | None], list[MarkOrigin]]:
    """Return the components of each segment or ROI, by object UID and number; under None, all."""
    segments: dict[tuple[str, int | None], list[MarkOrigin]] = defaultdict(list)
    for source in sources:
        if source.mark.shapes and source.mark.segment is not None:
            for number in (source.mark.segment, None):  # a report may name no segment
                segments[source.annotation_uid, number].append(source)
    return dict(segments)


@dataclass(frozen=True, eq=False)
class Figure:
    """A point, line, area or solid in patient mm, and the marks that it comes from."""

    kind: str
    points: Float64Array  # shape (n, 3)
    sources: tuple[MarkOrigin, ...]

    @classmethod
    def join(cls, kind: str, figures: Sequence[Figure], points: Float64Array | None = None) -> Self:
        """Return one figure for all, with all their points unless others are given."""
        if points is None:
            points = np.concatenate([figure.points for figure in figures])
        sources = dict.fromkeys(source for figure in figures for source in figure.sources)
        return cls(kind, points, tuple(sources))

    @cached_property
    def box(self) -> Box:
        return Box.from_points(self.points)

    @cached_property
    def radius_mm(self) -> float:
        return float(np.linalg.norm(self.points - self.box.centre, axis=1).max())

    @property
    def tracking_uids(self) -> set[str]:
        return {uid for source in self.sources for uid in source.mark.tracking_uids}


@dataclass
class MarkLocation:
    """A mark's figures on each stack, and why any others have none."""

    figures: list[tuple[StackSpace, Figure]] = field(default_factory=list)
    is_pending: bool = False
    is_outside_stacks: bool = False  # on images that are stored but form no volume


class MarkLocator:
    """The stacks of one study, indexed by the UIDs that a mark may reference."""

    def __init__(self, stacks: Sequence[Stack], known_images: Collection[str]) -> None:
        ordered = sorted(stacks, key=lambda stack: (stack.series_uid, stack.phase))
        self.scans = [StackSpace(stack) for stack in ordered]
        self._known_images = known_images
        self._frames: dict[str, dict[int | None, tuple[StackSpace, Slice]]] = defaultdict(dict)
        for scan in self.scans:
            for stack_slice in scan.stack.slices:
                for image in (stack_slice.image, *stack_slice.twins):
                    self._frames[image.sop_instance_uid][image.frame] = scan, stack_slice

    def has_instance(self, uid: str) -> bool:
        return uid in self._frames or uid in self._known_images

    def locate_mark(self, source: MarkOrigin) -> MarkLocation:
        """Return the mark's figures. Raises InputError if they cannot be placed on these stacks."""
        shapes = source.mark.shapes
        if not shapes[0].image_uid:
            return self._locate_in_patient_space(source)
        location = MarkLocation()
        for shape in shapes:
            if match := self.find_slice(shape.image_uid, shape.frame):
                scan, stack_slice = match
                points = layout.convert_pixels_to_mm(scan.stack, stack_slice, shape.points)
                location.figures.append((scan, Figure(shape.kind, points, (source,))))
            elif self.has_instance(shape.image_uid):
                location.is_outside_stacks = True
            else:
                location.is_pending = True
        return location

    def find_ct_for_pet(self, pet: StackSpace, box: Box) -> StackSpace | None:
        """Return the CT for `box` on `pet`; None if there is none in its frame of reference."""
        frame_uid = pet.stack.frame_of_reference_uid
        cts = [scan for scan in self._list_in_frame(frame_uid) if scan.stack.modality == "CT"]
        paired = [scan for scan in cts if self._pet_ct and scan.stack is self._pet_ct.ct]
        return _select_best_ct(paired, box) or _select_best_ct(cts, box) or next(iter(cts), None)

    @cached_property
    def _pet_ct(self) -> pairing.PetCtPair | None:
        return pairing.select_pet_ct([scan.stack for scan in self.scans])[0]

    def _list_in_frame(self, uid: str) -> list[StackSpace]:
        return [scan for scan in self.scans if uid and scan.stack.frame_of_reference_uid == uid]

    def find_slice(self, image_uid: str, frame: int | None) -> tuple[StackSpace, Slice] | None:
        """Return the slice of an image, or of one of its frames; None if it is in no stack."""
        frames = self._frames.get(image_uid, {})
        if frame is None and len(frames) > 1:
            raise InputError("it names no frame of its multi-frame image")
        if len(frames) == 1 and (frame is None or None in frames):
            return next(iter(frames.values()))
        return frames.get(frame)

    def _locate_in_patient_space(self, source: MarkOrigin) -> MarkLocation:
        target = source.mark.target
        figures = [Figure(s.kind, np.array(s.points), (source,)) for s in source.mark.shapes]
        box = Figure.join("solid", figures).box
        has_some = any(map(self.has_instance, target.image_uids))
        lacks_some = not all(map(self.has_instance, target.image_uids))
        scans = named = self._find_referenced_scans(target)
        if target.frame_of_reference_uid:
            in_frame = self._list_in_frame(target.frame_of_reference_uid)
            scans = [s for s in named if s in in_frame or not s.stack.frame_of_reference_uid]
            # Another CT in the frame may be another phase, so a series that is named is awaited.
            is_unnamed = not (target.series_uid or lacks_some)
            if not scans and (has_some or target.modality == "PT" or is_unnamed):
                scans = [scan for scan in in_frame if scan.stack.modality == "CT"]
        elif not target.series_uid and not target.image_uids:
            raise InputError("it names neither a frame of reference nor an image")
        if not scans and named and not lacks_some:
            scans = [scan for scan in named if self._fits_images(source.mark, scan)]
            if not scans:
                raise InputError("neither its frame of reference nor its geometry fits its images")
        if not scans:
            is_stored = has_some and not lacks_some
            return MarkLocation(is_pending=not is_stored, is_outside_stacks=is_stored)
        scan = _select_best_ct(scans, box) or scans[0]
        if lacks_some and not scan.contains_points(box.corners):
            return MarkLocation(is_pending=True)
        if target.modality != "PT":
            _check_phase_is_decided(scan, scans, box)
        return MarkLocation([(scan, figure) for figure in figures])

    def _fits_images(self, mark: Mark, scan: StackSpace) -> bool:
        """Return whether a mark lies on the images it references, whatever its frame of reference.

        Some writers generate a new FrameOfReferenceUID for unchanged coordinates. Segments and
        contours must then lie in the planes of those images, and within their field of view.
        """
        points = np.concatenate([shape.points for shape in mark.shapes])
        if not scan.contains_points(np.array([*points, *mark.frame_corners])):
            return False
        target = mark.target
        tolerance_mm = layout.compute_grid_tolerance(scan.step_mm) * scan.step_mm
        slices = [named for owner, named in self._list_named_slices(target) if owner is scan]
        if target.is_sample:
            slices = list(scan.stack.slices)
        elif mark.segment is None:  # a report's surface may lie on the faces of its slices
            tolerance_mm += scan.step_mm / 2
        planes_mm = np.reshape([named.position for named in slices], (-1, 3)) @ scan.normal
        depths_mm = np.unique((points @ scan.normal).round(2))
        return all((np.abs(planes_mm - depth_mm) <= tolerance_mm).any() for depth_mm in depths_mm)

    def _list_named_slices(self, target: MarkTarget) -> list[tuple[StackSpace, Slice]]:
        """Return the slices of the target's images: of a multi-frame one, the frames it names."""
        named_frames = set(target.image_frames)
        uids_with_frames = {uid for uid, _ in named_frames}
        return [
            located
            for uid in target.image_uids
            for frame, located in self._frames.get(uid, {}).items()
            if frame is None or uid not in uids_with_frames or (uid, frame) in named_frames
        ]

    def _find_referenced_scans(self, target: MarkTarget) -> list[StackSpace]:
        """Return the scans that hold the target's images: of one series, the phase with most."""
        named_slices = self._list_named_slices(target)
        images = {(scan, named.image.sop_instance_uid) for scan, named in named_slices}
        votes = Counter(scan for scan, _ in images)
        if not votes:
            return [scan for scan in self.scans if scan.stack.series_uid == target.series_uid]
        min_votes = max(votes.values()) if target.series_uid else 1
        return [scan for scan in self.scans if votes[scan] >= min_votes]


def _check_phase_is_decided(scan: StackSpace, candidates: Sequence[StackSpace], box: Box) -> None:
    """Raise InputError if another candidate phase of the same multi-frame CT holds the box too."""
    uid = scan.stack.slices[0].image.sop_instance_uid
    phases = [other for other in candidates if other.stack.slices[0].image.sop_instance_uid == uid]
    count = sum(phase.contains_points(np.array(box.centre)) for phase in phases)
    if scan.stack.modality == "CT" and count > 1:
        raise InputError(f"no ReferencedFrameNumber selects one of the {count} phases of its image")


def _select_best_ct(scans: Sequence[StackSpace], box: Box) -> StackSpace | None:
    """Return the best CT among scans in one frame of reference, if one holds the box."""
    stacks = [scan.stack for scan in scans]
    best = pairing.select_ct(stacks, stacks[0].frame_of_reference_uid, box) if stacks else None
    return next((scan for scan in scans if scan.stack is best), None)
