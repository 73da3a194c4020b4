"""The outline, measurements and site computed for each figure, and the marks that are no lesion."""

from msgspec import Struct

from dicomnode.annotations.model import OutlineSection
from dicomnode.models import LesionCase
from dicomnode.storage.tables import Table
from retrieval.geometry import Box, Point

ANALYSIS_VERSION = 1
"""Increase it when outlines or sites change. Stored lesions are then analysed again."""


class LesionSeed(Struct, frozen=True, array_like=True):
    """The figure that a lesion is outlined from, in patient mm."""

    points_mm: tuple[Point, ...]
    box: Box | None = None  # the lesion's extent, if that is known
    is_box_drawn: bool = False  # then it stays the lesion's box; otherwise it is an estimate
    sections: tuple[OutlineSection, ...] = ()  # of a 3D outline, which is kept as it is


class LesionAnalysis(Struct, frozen=True):
    """All that the voxels say of one seed."""

    case: LesionCase
    content_digest: str
    is_in_air: bool
    version: int = ANALYSIS_VERSION


class DismissedMark(Struct, frozen=True):
    """A mark that is no lesion, unless an administrator overrules that."""

    mark_uids: tuple[str, ...]
    series_uid: str
    phase: int
    box: Box  # of the figure
    reason: str


# By study, and then by a digest of the series' files and the seed. A rebuild keeps it, since the
# images may have been evicted.
LESION_ANALYSES = Table(
    "mark-analyses", dict[str, LesionAnalysis], rebuild="recover", erase="sweep"
)
# By study.
DISMISSED_MARKS = Table(
    "dismissed-marks", tuple[DismissedMark, ...], rebuild="clear", erase="sweep"
)
