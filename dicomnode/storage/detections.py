"""The detector's candidates in each study, those below its threshold too."""

from msgspec import Struct
from msgspec.structs import replace

from dicomnode.models import LesionSource
from dicomnode.storage.lesion_analyses import LESION_ANALYSES, LesionAnalysis
from dicomnode.storage.stored_marks import MarkEffect, StoredMark, create_stored_mark
from dicomnode.storage.tables import Table, Txn
from retrieval.geometry import Box, Point

MAX_CLICK_WIDTH_MM = 30.0  # a wider detection is outlined from its box, and not from its centre


class Detection(Struct, frozen=True):
    """A nodule candidate or an FDG-avid focus, on one CT stack."""

    series_uid: str
    phase: int
    box: Box
    score: float  # from 0 to 1
    is_above_threshold: bool  # otherwise it is a lesion only where a stored mark says so
    site: str = "lung"
    side: str = ""
    lobe: str = ""
    suv_max: float | None = None  # of a focus
    metabolic_volume_mm3: float | None = None

    @property
    def points_mm(self) -> tuple[Point, ...]:
        """The figure that it is outlined from: its centre, or the central section of its box."""
        (left, front, _), (right, back, _), centre = self.box.low, self.box.high, self.box.centre
        if max(self.box.widths) <= MAX_CLICK_WIDTH_MM:
            return (centre,)
        corners = (left, front), (right, front), (right, back), (left, back)
        return tuple((x, y, centre[2]) for x, y in corners)

    def create_mark(
        self, study_uid: str, source: LesionSource, effect: MarkEffect = "confirm"
    ) -> StoredMark:
        """Return a mark that gives the same lesion, whatever a later detector finds."""
        location = study_uid, self.series_uid, self.phase
        return replace(create_stored_mark(*location, self.points_mm, source, effect), box=self.box)


class StudyDetections(Struct, frozen=True):
    version: str  # of the detector
    input_digest: str  # a fingerprint of the stacks that it ran on
    detections: tuple[Detection, ...] = ()  # highest score first
    series_uid: str = ""  # the CT that the nodule detector ran on; empty if it holds no lung


class DetectionResult(Struct, frozen=True):
    """What a worker returns for `StudyDetections`, with the outlines that it has made."""

    detections: tuple[Detection, ...]
    series_uid: str
    analyses: dict[str, LesionAnalysis]


# By study. A rebuild keeps it, since the images may have been evicted.
DETECTIONS = Table("detections", StudyDetections, rebuild="recover", erase="sweep")


def put_detections(
    txn: Txn, study_uid: str, row: StudyDetections, analyses: dict[str, LesionAnalysis]
) -> None:
    """Store a study's detections, and add their `analyses` for its study job to reuse."""
    DETECTIONS.put(txn, study_uid, row)
    LESION_ANALYSES.put_or_delete(
        txn, study_uid, (LESION_ANALYSES.get(txn, study_uid) or {}) | analyses
    )


def list_detections(txn: Txn, study_uid: str) -> tuple[Detection, ...]:
    """Return a study's candidates, highest score first, whatever their reviews say."""
    stored = DETECTIONS.get(txn, study_uid)
    return stored.detections if stored else ()
