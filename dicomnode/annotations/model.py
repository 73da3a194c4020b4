"""Annotations, marks and lesions. The catalogue stores them by field name. Cheap to import."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from dicomnode.imaging.model import Diagnostic, ImageReference
from dicomnode.models import PackedMask
from retrieval.geometry import Box, Point

type MarkSource = Literal["reader", "model"]


@dataclass(frozen=True, slots=True)
class MarkTarget:
    """The images of a mark, as far as its object identifies them. Any field may be empty."""

    study_uid: str = ""
    series_uid: str = ""
    frame_of_reference_uid: str = ""
    image_uids: tuple[str, ...] = ()  # a sample, where the object names only whole series
    segmentation_uid: str = ""  # of the SEG or RTSTRUCT that a report points to
    modality: str = ""  # of the images: CT or PT
    image_frames: tuple[tuple[str, int], ...] = ()  # image UID and ReferencedFrameNumber
    is_sample: bool = False  # `image_uids` come from the object's evidence, not from the mark


@dataclass(frozen=True, slots=True)
class MarkShape:
    """One figure, reduced to its extreme points. An `area` is planar; a `solid` is not.

    With an `image_uid`, points are (column, row) from that image's outer corner, so that the
    first pixel's centre is (0.5, 0.5). Without one, they are x, y, z in patient mm.
    """

    kind: Literal["point", "line", "area", "solid"]
    points: tuple[tuple[float, ...], ...]
    image_uid: str = ""
    frame: int | None = None


@dataclass(frozen=True, slots=True)
class SegmentMask:
    """The rectangle around a segment in a SEG frame that has a source image and no position."""

    image_uid: str
    frame: int | None
    image_shape: tuple[int, int]  # Rows and Columns of the SEG
    start: tuple[int, int]  # row and column
    shape: tuple[int, int]
    packed_bits: bytes  # row by row, from `numpy.packbits`


@dataclass(frozen=True, slots=True)
class PlanarMask:
    """The pixels of one connected region of a SEG frame, in patient mm."""

    origin_mm: Point  # the centre of the first pixel
    row_step_mm: Point  # from one row to the next
    column_step_mm: Point
    shape: tuple[int, int]
    packed_bits: bytes  # row by row, from `numpy.packbits`


type OutlineSection = PlanarMask | bytes
"""Part of a 3D outline in one plane: pixels, or a contour's x, y, z as little-endian float32."""


@dataclass(frozen=True, slots=True)
class Mark:
    """What was drawn as one finding: a measurement group, a segment, an ROI or a graphic."""

    target: MarkTarget
    tracking_uids: tuple[str, ...] = ()
    finding: str = ""
    site: str = ""
    finding_is_coded: bool = False
    shapes: tuple[MarkShape, ...] = ()  # none if it has `masks`, or references a segment
    segment: int | None = None  # the number of the segment or ROI that it is, or points to
    source: MarkSource = "reader"
    masks: tuple[SegmentMask, ...] = ()  # placement converts them to shapes
    frame_corners: tuple[tuple[float, ...], ...] = ()  # of one of a SEG's frames, in patient mm
    sections: tuple[OutlineSection, ...] = ()  # of a segment or ROI, which `shapes` only enclose


@dataclass(frozen=True, slots=True)
class OrganMask:
    """A segment that is an organ, or one lung or lobe, at a resolution of a few mm."""

    frame_of_reference_uid: str
    site: str
    side: str
    lobe: str
    mask: PackedMask


@dataclass(frozen=True, slots=True)
class Annotation:
    """An SR, SEG, RTSTRUCT, presentation state or KOS."""

    sop_instance_uid: str
    study_uid: str
    marks: tuple[Mark, ...] = ()
    replaces: tuple[str, ...] = ()  # SOP Instance UIDs of predecessors that it withdraws whole
    rejects: tuple[str, ...] = ()  # SOP Instance UIDs, where it is an IHE rejection note
    notes: tuple[Diagnostic, ...] = ()
    revises: tuple[str, ...] = ()  # predecessors that lose their marks on the images that it marks
    is_replaced: bool = False  # set for placement, where its marks then only supersede earlier ones
    is_expiry: bool = False  # it rejects objects only because their retention period has ended
    organs: tuple[OrganMask, ...] = ()  # of a SEG


@dataclass(frozen=True, slots=True)
class MarkedLesion:
    """All the marks on one lesion, as a box on one CT stack."""

    series_uid: str
    phase: int
    box: Box
    images: tuple[ImageReference, ...]  # those that intersect the box, the central one first
    annotation_uids: tuple[str, ...]
    tracking_uids: tuple[str, ...]
    finding: str = ""
    site: str = ""  # the organ, normalised, such as "lung" or "liver"; empty if not named
    finding_is_coded: bool = False  # from a standard scheme; otherwise it may name the patient
    source: MarkSource = "reader"  # "model" if no reader has marked it
    finding_source: MarkSource = "reader"  # of the mark that gave `finding`
    # The figure to measure it by, and that figure's sections if it is a 3D segment or ROI.
    points_mm: tuple[Point, ...] = field(default=(), compare=False, repr=False)
    sections: tuple[OutlineSection, ...] = field(default=(), compare=False, repr=False)
    is_solid: bool = field(default=False, compare=False)  # `box` was drawn, in all three axes
    # Each planar figure as drawn: a point, a line or a closed polygon.
    lines_mm: tuple[tuple[Point, ...], ...] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class PendingMark:
    """A mark whose images, or whose SEG, have not been received."""

    annotation_uid: str
    target: MarkTarget

    @property
    def diagnostic(self) -> Diagnostic:
        """The problem that is reported while the mark is pending."""
        dependencies = (
            ("segmentation", self.target.segmentation_uid),
            ("series", self.target.series_uid),
            ("image", next(iter(self.target.image_uids), "")),
            ("a CT in frame of reference", self.target.frame_of_reference_uid),
        )
        missing = next((f"{kind} {uid}" for kind, uid in dependencies if uid), "its images")
        text = f"a mark waits for {missing}: send it to the node"
        return Diagnostic(self.annotation_uid, text, problem=True)


@dataclass(frozen=True, slots=True)
class Placement:
    """The lesions of one study, largest first, and the marks that gave none."""

    lesions: tuple[MarkedLesion, ...]
    pending_marks: tuple[PendingMark, ...]
    notes: tuple[Diagnostic, ...]


def find_ancestors(
    annotation: Annotation, get_annotation: Callable[[str], Annotation | None]
) -> tuple[str, ...]:
    """Return the UIDs that `annotation` replaces or revises, directly or through other versions.

    `get_annotation` returns None for an object that is absent or rejected, which ends that chain.
    """
    ancestor_uids: set[str] = set()
    pending = [annotation]
    while pending:
        version = pending.pop()
        new_uids = {*version.replaces, *version.revises} - ancestor_uids
        ancestor_uids |= new_uids
        pending += filter(None, map(get_annotation, new_uids))
    return tuple(sorted(ancestor_uids - {annotation.sop_instance_uid}))
