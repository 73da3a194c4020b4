"""The lesions and detections that a report may describe, and their comparison by anatomy."""

from dataclasses import dataclass, replace

from dicomnode.reports.model import Mention, Specimen
from dicomnode.storage import cases
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.detections import Detection, list_detections
from dicomnode.storage.same_lesions import is_same_location
from dicomnode.storage.stored_marks import list_stored_marks
from dicomnode.storage.tables import Txn
from dicomnode.storage.user_labels import CaseLocator, find_lesion_at
from retrieval.geometry import Box

PAIRED_SITES = frozenset({"lung", "pleura", "kidney", "adrenal", "breast", "ovary"})


@dataclass(frozen=True)
class Candidate:
    """Either an indexed lesion (`entry`) or a detection. An empty attribute is unknown."""

    study_uid: str
    series_uid: str
    box: Box
    site: str
    side: str
    lobe: str
    long_axis_mm: float
    entry: IndexedCase | None = None
    detection: Detection | None = None

    @classmethod
    def from_lesion(cls, entry: IndexedCase) -> Candidate:
        case = entry.case
        assert case.kind == "lesion"
        size_mm = case.measurements.long_axis_mm if case.measurements else max(case.box.widths[:2])
        anatomy = case.site, case.side, case.lobe
        return cls(case.study_uid, case.series_uid, case.box, *anatomy, size_mm, entry=entry)

    @classmethod
    def from_detection(cls, txn: Txn, study_uid: str, detection: Detection) -> Candidate:
        """Its outline is more exact than the detector's box.

        Below the threshold it has one only while it is linked, so that one must not count.
        """
        series_uid, box = detection.series_uid, detection.box
        size_mm = max(box.widths[:2])
        locator = CaseLocator(study_uid, series_uid, box)
        if detection.is_above_threshold and (entry := find_lesion_at(txn, locator)):
            outlined = cls.from_lesion(entry)
            box, size_mm = outlined.box, outlined.long_axis_mm
        anatomy = detection.site, detection.side, detection.lobe
        return cls(study_uid, series_uid, box, *anatomy, size_mm, detection=detection)

    @property
    def sizes_mm(self) -> list[float]:
        """The diameters that a report may state: axial or craniocaudal, and the detector's."""
        detected_mm = [max(self.detection.box.widths[:2])] if self.detection else []
        return [self.long_axis_mm, max(self.long_axis_mm, self.box.widths[2]), *detected_mm]

    @property
    def locator(self) -> CaseLocator:
        return CaseLocator(self.study_uid, self.series_uid, self.box)

    @property
    def is_below_threshold(self) -> bool:
        return self.detection is not None and not self.detection.is_above_threshold

    def with_anatomy_of(self, mention: Mention) -> Candidate:
        """Prefer the radiologist's site, side and lobe to those inferred from the voxels."""
        site, side = mention.site or self.site, mention.side or self.side
        return replace(self, site=site, side=side, lobe=mention.lobe or self.lobe)

    def may_be_at(self, finding: Mention | Specimen) -> bool:
        """Return whether site and side do not conflict. A lesion of unknown site is not in lung."""
        if finding.site == "lung" and self.entry and not self.site:
            return False
        has_other_side = differ(self.side, finding.side) and self.site != "liver"
        return not differ(self.site, finding.site) and not has_other_side

    def is_certainly_at(self, finding: Mention | Specimen) -> bool:
        """Return whether the site, and in a paired organ any stated side, are known to agree."""
        has_side = finding.side in ("", self.side) or self.site not in PAIRED_SITES
        return self.site == finding.site != "" and has_side


def differ(first: str, second: str) -> bool:
    return bool(first and second) and first != second


def list_mention_candidates(txn: Txn, study_uid: str) -> list[Candidate]:
    """Return a study's lesions and detections, as they would be without any report.

    Each physical lesion is listed once: as a lesion if it is one, or else by its best detection.
    """
    independent = [
        Candidate.from_lesion(entry)
        for entry in cases.list_study_lesions(txn, study_uid)
        if entry.case.kind == "lesion" and entry.case.source != "report"
    ]
    rejections = [mark for mark in list_stored_marks(txn, study_uid) if mark.effect == "reject"]
    rejected_points = [p for r in rejections for shape in r.mark.shapes for p in shape.points]
    detections = [
        Candidate.from_detection(txn, study_uid, detection)
        for detection in list_detections(txn, study_uid)
        if not any(r.box and r.box.iou(detection.box) > 0.5 for r in rejections)
        and not any(_contains(detection.box, point) for point in rejected_points)
    ]
    candidates: list[Candidate] = []
    for candidate in (*independent, *detections):
        if not any(_is_duplicate(txn, candidate, other) for other in candidates):
            candidates.append(candidate)
    return candidates


def _is_duplicate(txn: Txn, candidate: Candidate, other: Candidate) -> bool:
    if candidate.detection and candidate.series_uid == other.series_uid:
        return _contains(other.box, candidate.box.centre) and not other.is_below_threshold
    return is_same_location(
        txn, (candidate.series_uid, candidate.box), (other.series_uid, other.box)
    )


def _contains(box: Box, point: tuple[float, ...]) -> bool:
    return all(low <= mm <= high for low, mm, high in zip(box.low, point, box.high, strict=False))
