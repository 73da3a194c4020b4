"""Stacks and their slices, without pixels. The catalogue stores these types by field name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from retrieval.geometry import Point

if TYPE_CHECKING:
    from pydicom import Dataset


type DatasetOpener = Callable[[str], Dataset]
"""Returns the whole dataset, with its pixels, that has this SOP Instance UID."""


@dataclass(frozen=True)
class Diagnostic:
    """A one-line message about an object, series or study, without patient names or IDs.

    A `problem` needs an operator. Any other says what was skipped, or how a value was interpreted.
    """

    uid: str
    text: str
    problem: bool = False

    @classmethod
    def for_skipped(cls, uid: str, reason: str) -> Self:
        return cls(uid, f"passed over: {reason}")


@dataclass(frozen=True)
class ImageReference:
    """Identifies one image, or one `frame` (from 1) of a multi-frame image."""

    series_uid: str
    sop_class_uid: str
    sop_instance_uid: str
    frame: int | None = None


@dataclass(frozen=True)
class Slice:
    """An image in a stack. `slope` and `intercept` turn its stored values into HU or SUVbw."""

    image: ImageReference
    position: Point  # of the first pixel's centre
    slope: float
    intercept: float
    twins: tuple[ImageReference, ...] = ()  # duplicates under other UIDs, which marks may reference


@dataclass(frozen=True)
class Stack:
    """Parallel slices of one series that form one volume, in order along their normal."""

    study_uid: str
    series_uid: str
    phase: int  # counts the stacks of a series, from 0
    frame_of_reference_uid: str
    modality: str  # CT or PT
    rows: int
    columns: int
    orientation: tuple[float, ...]  # ImageOrientationPatient
    pixel_spacing: tuple[float, float]  # between rows, between columns
    slices: tuple[Slice, ...]
    tracer: str = ""  # of a PET, normalised: "FDG"; empty if the header does not state it
    thickness_mm: float = 0.0  # SliceThickness, or 0; it sets the step only of a single slice
    derived: bool = False  # made from other images, as a reformat is
    doubtful: bool = False  # a PET that does not state whether it is attenuation-corrected
    monoenergetic: bool = False  # a virtual monoenergetic CT, whose HU depend on the chosen keV


@dataclass(frozen=True)
class SeriesAssembly:
    """The stacks of one series, and diagnostics on the images that are in none."""

    stacks: tuple[Stack, ...]
    notes: tuple[Diagnostic, ...]


@dataclass(frozen=True)
class PixelCrop:
    """A rectangle of one frame, in HU or SUVbw, compressed without loss."""

    frame: int  # from 1
    top: int
    left: int
    rows: int
    columns: int
    is_integer: bool
    data: bytes


@dataclass(frozen=True)
class CoarseVolume:
    """A compressed low-resolution copy of a CT stack."""

    affine: tuple[float, ...]  # 4 × 4, row by row
    planes: tuple[bytes, ...]


@dataclass(frozen=True)
class RetainedPixels:
    """What stays of a series' images after their release."""

    crops: dict[str, tuple[PixelCrop, ...]]  # by SOP Instance UID
    headers: dict[str, bytes]  # of the cropped images: their files up to the pixel data
    coarse_volumes: dict[int, CoarseVolume]  # by phase
