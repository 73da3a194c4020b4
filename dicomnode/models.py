"""The result types of a search, shared by every interface.

They are stored by field name and hashed into answer UIDs: never rename a field or a tag.
"""

import zlib
from dataclasses import dataclass
from datetime import date, datetime
from math import prod
from typing import ClassVar, Literal, Self

import numpy as np
from msgspec import Struct

from dicomnode.dicom.provenance import derive_answer_series_uid
from dicomnode.imaging.model import ImageReference
from retrieval.contract import MIN_CLOSENESS
from retrieval.geometry import Box, Point, Volume
from retrieval.tracking.growth import VolumeChange

DISCLAIMER = "Earlier cases for reference. Not a diagnosis. Not a certified medical device."


type LesionSource = Literal["reader", "collection", "model", "report", "detector"]
"""In order of precedence: a lesion has the first source among its marks."""


class LesionMeasurements(Struct, frozen=True):
    """The measurements of a lesion's 3D outline, as `retrieval.Outline` defines them."""

    long_axis_mm: float
    short_axis_mm: float
    volume_mm3: float
    mean_hu: float
    is_segmented_by_node: bool = True  # otherwise the outline is that of a SEG, RTSTRUCT or mask
    long_axis_ends_mm: tuple[Point, ...] = ()
    density: str = ""  # in lung: "solid", "part-solid" or "ground-glass"
    margin: str = ""  # in lung: "smooth", "irregular" or "ill-defined"; empty when unsure


class PackedMask(Struct, frozen=True):
    """A boolean `Volume`, compressed."""

    shape: tuple[int, ...]
    affine: tuple[float, ...]  # row by row
    compressed_bits: bytes

    @classmethod
    def from_volume(cls, mask: Volume) -> Self:
        bits = zlib.compress(np.packbits(mask.voxels).tobytes())
        return cls(mask.voxels.shape, tuple(mask.affine.ravel().tolist()), bits)

    def to_volume(self) -> Volume:
        packed = np.frombuffer(zlib.decompress(self.compressed_bits), np.uint8)
        voxels = np.unpackbits(packed, count=prod(self.shape)).view(bool)
        return Volume(voxels.reshape(self.shape), np.reshape(self.affine, (4, 4)))


class _BaseCase(Struct, frozen=True, tag_field="kind"):
    study_uid: str
    series_uid: str  # of the CT
    phase: int
    centre: Point  # of a lesion's box, or HSM's origin
    images: tuple[ImageReference, ...]  # the images that show the case, the central CT image first

    @property
    def series_uids(self) -> tuple[str, ...]:
        return (self.series_uid,)


class LesionCase(_BaseCase, frozen=True, tag="lesion"):
    kind: ClassVar[Literal["lesion"]] = "lesion"
    box: Box  # as drawn, if that was in 3D; otherwise of the outline
    site: str = ""  # empty where unknown
    side: str = ""  # "left" or "right", in lung and kidney
    lobe: str = ""  # "upper", "middle" or "lower"
    source: LesionSource = "reader"
    confirmed: bool = True
    collection: str = ""  # the reference collection that it is from
    measurements: LesionMeasurements | None = None  # None if it has no outline
    outline: PackedMask | None = None
    outline_error: str = ""  # why it has no outline
    normal_structure: str = ""  # such as "great vessel", if its mark spans one
    mark_lines: tuple[
        tuple[Point, ...], ...
    ] = ()  # each planar figure as drawn: a point or polyline
    marked_image: ImageReference | None = None  # the CT image nearest to that figure
    score: float | None = None  # of the detection that it is, or that it merged with
    suv_max: float | None = None  # of an FDG-avid focus
    metabolic_volume_mm3: float | None = None
    labelled_by: str = ""  # whose finding a collection's lesion carries

    @property
    def long_axis_mm(self) -> float:
        """The outline's long axis or, without an outline, the box's longest axial side."""
        return self.measurements.long_axis_mm if self.measurements else max(self.box.widths[:2])

    @property
    def density(self) -> str:
        return self.measurements.density if self.measurements else ""

    @property
    def outline_box(self) -> Box:
        """The box of `outline`; without one, `box`."""
        return self.outline.to_volume().bounds if self.outline else self.box

    @property
    def mark_points_mm(self) -> tuple[Point, ...]:
        """The points of `mark_lines`, without the one that closes a polygon."""
        return tuple(p for line in self.mark_lines for p in (line[:-1] if len(line) > 2 else line))


class PetCtCase(_BaseCase, frozen=True, tag="study"):
    """The chest of a PET-CT study."""

    kind: ClassVar[Literal["study", "slice"]] = "study"
    box: ClassVar[None] = None
    site: ClassVar[str] = "lung"
    pet_series_uid: str = ""
    pet_phase: int = 0
    suv_max: float | None = None
    tracer: str = ""

    @property
    def series_uids(self) -> tuple[str, ...]:
        return self.series_uid, self.pet_series_uid


class SliceCase(PetCtCase, frozen=True, tag="slice"):
    """One axial slice of a PET-CT."""

    kind: ClassVar[Literal["study", "slice"]] = "slice"


type Case = LesionCase | PetCtCase | SliceCase
"""The unit that is indexed and compared."""


@dataclass(frozen=True, slots=True)
class Label:
    """A case's diagnosis or finding, with its source and scope."""

    text: str
    source: Literal["diagnosis", "finding", "model"]  # confirmed, or a reader's or model's finding
    scope: Literal["lesion", "study"]


type OutcomeBasis = Literal["pathology", "follow-up", "report", "reader", "manual"]


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a lesion turned out to be, and how that is known."""

    term: str  # a short name from the vocabulary
    outcome_class: Literal["malignant", "benign", "indeterminate"]
    basis: OutcomeBasis
    morphology: str = ""  # ICD-O-3, such as "8140/3"
    is_coded: bool = True  # otherwise `term` is a user's words, which may identify the patient

    def to_json(self) -> dict[str, str]:
        return {"term": self.term, "class": self.outcome_class, "basis": self.basis}


@dataclass(frozen=True, slots=True)
class Prior:
    """The query lesion in its patient's previous scan."""

    case: LesionCase
    study_date: date
    query_date: date
    change: VolumeChange | None  # None unless both have an outline, made in the same way
    is_automatic: bool  # matched by registration, and not by a Tracking UID or a user


@dataclass(frozen=True, slots=True)
class LaterScan:
    """A hit's lesion in a later scan. It has no date, which could identify the patient."""

    case: LesionCase
    interval_days: int  # since the hit's scan


@dataclass(frozen=True, slots=True)
class Hit:
    rank: int
    distance: float
    closeness: float | None  # the fraction of reference pairs farther apart; None if uncalibrated
    case: Case
    case_code: str
    same_patient: bool
    label: Label | None  # may identify the hit's patient, so never filed in the query study
    card_label: Label | None  # `label` without identifiers, safe to file in the query study
    kos_series_uid: str
    kos_uid: str
    card_uid: str
    outcome: Outcome | None = None  # the lesion's own, and safe to file in the query study
    is_close: bool | None = None  # None is "closeness unknown": alike in size and density, no more
    later_scans: tuple[LaterScan, ...] = ()

    def __post_init__(self) -> None:
        if self.is_close is None and self.closeness is not None:  # format 1 stored no verdict
            object.__setattr__(self, "is_close", self.closeness >= MIN_CLOSENESS)


type MeasurementKind = Literal["sr", "seg"]
"""An object that holds the query lesion's measurements."""


@dataclass(frozen=True, slots=True)
class Answer:
    query: Case
    method: str
    hits: tuple[Hit, ...]
    kos_series_uid: str
    kos_uid: str
    card_series_uid: str
    made: datetime  # creation time, stored so that a rebuilt object has the same bytes
    subject: str = ""  # which lesion it is for, such as "Lesion 2 of 3"
    replaces: str = ""  # SOP Instance UID of the answer KOS that it supersedes
    has_summary: bool = False  # an answer of format 1 has only its KOSs and cards
    prior: Prior | None = None

    def list_other_cases(self) -> list[Case]:
        """Return every case that it shows, other than the query."""
        later_cases = (scan.case for hit in self.hits for scan in hit.later_scans)
        prior_cases = [self.prior.case] if self.prior else []
        return [*(hit.case for hit in self.hits), *later_cases, *prior_cases]

    def list_derived_kinds(self) -> list[Literal["summary"] | MeasurementKind]:
        """Return the kinds of its objects that each have a series of their own."""
        if not self.has_summary:
            return []
        is_measured = self.query.kind == "lesion" and self.query.measurements and self.query.outline
        return ["summary", "sr", "seg"] if is_measured else ["summary"]

    def derive_series_uid(self, kind: Literal["summary"] | MeasurementKind) -> str:
        return derive_answer_series_uid(self.kos_uid, kind)
