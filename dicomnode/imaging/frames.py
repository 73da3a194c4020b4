"""A uniform view of a slice, whether it is a single-frame image or a frame of a multi-frame one."""

from dataclasses import dataclass
from math import hypot

from pydicom import Dataset

from dicomnode.dicom.functional_groups import PER_FRAME_GROUPS, flatten_frame_groups
from dicomnode.dicom.sop_classes import MODALITY_BY_SOP_CLASS
from dicomnode.dicom.values import get_floats, get_integer, get_items, get_string, get_strings
from dicomnode.imaging.model import ImageReference
from retrieval.errors import InputError
from retrieval.geometry import Point

MAX_FRAMES = 20_000  # in one object
MAX_SIDE_PIXELS = 4096  # rows or columns
_POSITION_RANGE_MM = (-1e5, 1e5)
_SPACING_RANGE_MM = (0.001, 100.0)

# Functional groups whose attributes stand for those of a single-frame image. Later ones win.
_FUNCTIONAL_GROUPS = (
    "UnassignedSharedConvertedAttributesSequence",
    "UnassignedPerFrameConvertedAttributesSequence",
    "CTImageFrameTypeSequence",
    "PETFrameTypeSequence",
    "CTReconstructionSequence",
    "CardiacSynchronizationSequence",
    "RespiratorySynchronizationSequence",
    "FrameContentSequence",
    "PixelMeasuresSequence",
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelValueTransformationSequence",
)

# Values of ImageType, FrameType and SeriesType of images that are not slices of the patient.
_NON_SLICE_TYPES = {
    "a scout": {"LOCALIZER", "SCOUT", "TOPOGRAM", "SURVIEW"},
    "a dose sheet or saved screen": {"SCREEN SAVE", "DOSE_INFO", "DOSE REPORT", "CT_SOM5 PROT"},
    "a projection, such as a MIP": {
        *("MIP", "MINIP", "MIN IP", "CSA MIP", "CSA MIP THIN", "CT_SOM5 MIP", "MAXIMUM"),
        *("MINIMUM", "VRT", "PJN", "PROJECTION IMAGE", "REPROJECTION"),
    },
}


class SkippedImage(Exception):
    """The image is valid, but not a slice to index. The message says what it is."""


@dataclass(frozen=True, eq=False)
class SliceFrame:
    """A slice with known geometry. `header` holds its attributes, without functional groups."""

    image: ImageReference
    header: Dataset
    modality: str
    rows: int
    columns: int
    position: Point
    orientation: tuple[float, ...]
    pixel_spacing: tuple[float, float]


def split_frames(header: Dataset) -> list[tuple[ImageReference, Dataset]]:
    """Return a reference to each frame, and its attributes with the functional groups merged in."""
    keywords = ("SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
    series_uid, class_uid, uid = (get_string(header, keyword) for keyword in keywords)
    if class_uid not in MODALITY_BY_SOP_CLASS:
        raise SkippedImage("not a CT or PET image")
    if not uid:
        raise InputError("SOPInstanceUID is missing")
    frame_count = get_integer(header, "NumberOfFrames") or 1
    if frame_count > MAX_FRAMES:
        raise InputError(f"NumberOfFrames is {frame_count}, past the limit of {MAX_FRAMES}")
    if frame_count == 1 and not get_items(header, PER_FRAME_GROUPS):
        return [(ImageReference(series_uid, class_uid, uid), header)]
    frames = enumerate(flatten_frame_groups(header, _FUNCTIONAL_GROUPS), start=1)
    return [(ImageReference(series_uid, class_uid, uid, number), flat) for number, flat in frames]


def read_frame(image: ImageReference, header: Dataset) -> SliceFrame:
    """Return a slice's geometry. Raises SkippedImage for a non-slice, InputError if invalid."""
    image_type = get_image_type(header)
    for description, terms in _NON_SLICE_TYPES.items():
        if terms.intersection(image_type):
            raise SkippedImage(description)
    is_palette = get_string(header, "PhotometricInterpretation") == "PALETTE COLOR"
    if is_palette or get_integer(header, "SamplesPerPixel") not in (None, 1):
        raise SkippedImage("a colour picture")
    if {"DERIVED", "SECONDARY"}.intersection(image_type) and not (
        get_string(header, "ImagePositionPatient")
        and any(get_floats(header, "ImageOrientationPatient"))
    ):
        raise SkippedImage("a derived picture with no place in the patient")

    x, y, z = _require_floats(header, "ImagePositionPatient", 3, _POSITION_RANGE_MM)
    row_spacing, column_spacing = _require_floats(header, "PixelSpacing", 2, _SPACING_RANGE_MM)
    return SliceFrame(
        image=image,
        header=header,
        modality=MODALITY_BY_SOP_CLASS[image.sop_class_uid],
        rows=int(require_float(header, "Rows", 1, MAX_SIDE_PIXELS)),
        columns=int(require_float(header, "Columns", 1, MAX_SIDE_PIXELS)),
        position=(x, y, z),
        orientation=_read_orientation(header),
        pixel_spacing=(row_spacing, column_spacing),
    )


def get_image_type(header: Dataset) -> tuple[str, ...]:
    """Return the values of FrameType or else ImageType, then of SeriesType, in upper case."""
    terms = get_strings(header, "FrameType") or get_strings(header, "ImageType")
    return tuple(term.upper() for term in (*terms, *get_strings(header, "SeriesType")))


def require_float(header: Dataset, keyword: str, low: float, high: float) -> float:
    """Return a number from `low` to `high`, or raise InputError naming the attribute."""
    return _require_floats(header, keyword, 1, (low, high))[0]


def get_rescale(header: Dataset) -> tuple[float, float]:
    """Return RescaleSlope and RescaleIntercept."""
    slope = require_float(header, "RescaleSlope", -1e12, 1e12)
    return slope, require_float(header, "RescaleIntercept", -1e12, 1e12)


def _require_floats(
    header: Dataset, keyword: str, count: int, bounds: tuple[float, float]
) -> tuple[float, ...]:
    floats, (low, high) = get_floats(header, keyword, count), bounds
    if not floats:
        if not get_string(header, keyword):
            raise InputError(f"{keyword} is missing or empty")
        raise InputError(f"{keyword} is not {'a number' if count == 1 else f'{count} numbers'}")
    for number in floats:
        if not low <= number <= high:
            raise InputError(f"{keyword} holds {number:g}, outside {low:g} to {high:g}")
    return floats


def _read_orientation(header: Dataset) -> tuple[float, ...]:
    cosines = _require_floats(header, "ImageOrientationPatient", 6, (-1.01, 1.01))
    ax, ay, az, bx, by, bz = cosines
    errors = (hypot(ax, ay, az) - 1, hypot(bx, by, bz) - 1, ax * bx + ay * by + az * bz)
    if max(map(abs, errors)) > 0.01:
        raise InputError("ImageOrientationPatient is not two unit vectors at right angles")
    return cosines
