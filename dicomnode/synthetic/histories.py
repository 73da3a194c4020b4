"""The demo's patients: unmarked chest CTs of one nodule over time, and the reports about it."""

from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property

import numpy as np
from pydicom import Dataset

from dicomnode.synthetic import datasets
from dicomnode.synthetic.anatomy import AxialGrid, Phantom
from dicomnode.synthetic.archive import (
    LESION_TYPES,
    LesionType,
    SyntheticLesion,
    generate_ct,
    generate_study,
)
from dicomnode.synthetic.datasets import SyntheticStudy
from dicomnode.synthetic.messages import build_pathology_message, build_radiology_message
from retrieval.geometry import Box, Point, Volume, to_point

_SERIES_NUMBER = 2
_SHAPE, _SLICE_MM, _PIXEL_MM = (42, 272, 368), 1.5, 0.9  # the part of the chest around the nodule
_MAX_COVERAGE_SHIFT_MM = 6.0
_MAX_TABLE_OFFSET_MM = 30.0
_BIOPSY_DELAY = timedelta(days=21)
_LOBE_CENTRES_MM: dict[str, Point] = {
    "right upper": (-76, 8, 34),
    "left upper": (76, 2, 36),
    "right lower": (-84, 48, -48),
    "left lower": (86, 48, -50),
}


@dataclass(frozen=True, eq=False)
class PatientHistory:
    """One patient. `number` seeds the body, and `diagnosis` is "" if there was no biopsy."""

    number: int
    kind: LesionType
    lobe: str
    diameters_mm: dict[str, float]  # by the ISO date of each CT, earliest first
    diagnosis: str = ""

    @cached_property
    def phantom(self) -> Phantom:
        return Phantom(self.number)

    def list_scans(self) -> list[SyntheticScan]:
        return [
            SyntheticScan(self, date.fromisoformat(iso_date), diameter_mm)
            for iso_date, diameter_mm in self.diameters_mm.items()
        ]

    @property
    def pathology_text(self) -> str:
        return f"Lung, {self.lobe} lobe, core biopsy: {self.diagnosis}."

    def build_pathology_message(self) -> str:
        """Return the report on a biopsy that followed the last CT."""
        scan = self.list_scans()[-1]
        return build_pathology_message(scan.study, scan.date + _BIOPSY_DELAY, self.pathology_text)


class SyntheticScan:
    """One CT of `history`, with coverage, table position and noise of its own."""

    def __init__(self, history: PatientHistory, scan_date: date, diameter_mm: float) -> None:
        self.date, self._history = scan_date, history
        self._seed = history.number, scan_date.toordinal()
        patient_rng, rng = np.random.default_rng(history.number), np.random.default_rng(self._seed)
        self.study = _move_study(generate_study(history.number, "CT chest", patient_rng), scan_date)
        centre_mm = np.add(_LOBE_CENTRES_MM[history.lobe], patient_rng.uniform(-6, 6, 3))
        centre_mm *= (*history.phantom.scale, 1)
        self._lesion = SyntheticLesion(
            history.kind, to_point(centre_mm), diameter_mm, history.number
        )
        z_mm = centre_mm[2] + _MAX_COVERAGE_SHIFT_MM * rng.uniform(-1, 1)
        self._grid = AxialGrid((0, 0, z_mm), _SHAPE, _SLICE_MM, _PIXEL_MM)
        self._offset_mm = _MAX_TABLE_OFFSET_MM * rng.uniform(-1, 1, 3)

    @property
    def box(self) -> Box:
        """The nodule, in the coordinates of this scan's images."""
        return Box(self._lesion.box.low + self._offset_mm, self._lesion.box.high + self._offset_mm)

    @property
    def finding_text(self) -> str:
        """The sentence about the nodule in the radiology report."""
        index = np.abs(self._grid.slice_positions_mm[::-1] - self._lesion.centre_mm[2]).argmin()
        size = f"{max(self.box.widths[:2]):.0f} mm"
        location = f"{self._history.lobe} lobe (series {_SERIES_NUMBER}, image {index + 1})"
        return f"{size} {self._history.kind.finding.lower()} in the {location}."

    def generate_images(self) -> list[Dataset]:
        """Return the series, numbered from the head down."""
        rng = np.random.default_rng([*self._seed, 1])
        ct = generate_ct(self._history.phantom, self._lesion, self._grid, rng)
        affine = ct.affine * (-1, 1, 1, 1)
        affine[:3, 3] = ct.to_mm((len(ct.voxels) - 1, 0, 0)) + self._offset_mm
        head_first = Volume(ct.voxels[::-1], affine)
        images = datasets.build_ct_series(head_first, self.study, number=_SERIES_NUMBER)
        for image in images:
            image.BodyPartExamined, image.WindowCenter, image.WindowWidth = "CHEST", -600, 1500
        return images

    def build_radiology_message(self) -> str:
        lines = "Synthetic report.", "FINDINGS:", self.finding_text, "No pleural effusion."
        return build_radiology_message(self.study, "\n".join(lines))


def _move_study(study: SyntheticStudy, study_date: date) -> SyntheticStudy:
    """Return another study of the same patient, on `study_date`."""
    return replace(
        study,
        uid=datasets.derive_uid(study.uid, study_date),
        frame_of_reference_uid=datasets.derive_uid(study.uid, study_date, "frame"),
        accession=f"{study.accession}-{study_date:%y%m}",
        date=f"{study_date:%Y%m%d}",
    )


_SPICULATED, _SMOOTH = LESION_TYPES["spiculated"], LESION_TYPES["solid"]
_IRREGULAR = replace(_SPICULATED, finding="Irregular nodule", spicules=26)
_GROUND_GLASS = LESION_TYPES["ground-glass"]

HISTORIES = (
    PatientHistory(201, _SPICULATED, "right upper", {"2022-05-16": 19}, "adenocarcinoma"),
    PatientHistory(202, _SPICULATED, "left upper", {"2022-09-05": 21}, "squamous cell carcinoma"),
    PatientHistory(203, _SPICULATED, "right lower", {"2023-07-10": 16}, "adenocarcinoma"),
    PatientHistory(204, _IRREGULAR, "left lower", {"2023-03-13": 16}, "necrotizing granuloma"),
    PatientHistory(205, _IRREGULAR, "right upper", {"2022-02-07": 16, "2024-04-15": 16}),
    PatientHistory(206, _SMOOTH, "left lower", {"2023-10-02": 15}, "hamartoma"),
    PatientHistory(207, _GROUND_GLASS, "left upper", {"2024-01-29": 18}, "adenocarcinoma in situ"),
)
# Its last CT is the demo's query, and the one before it is in the archive.
QUERY_HISTORY = PatientHistory(
    208, _SPICULATED, "right upper", {"2024-11-04": 12, "2025-06-09": 17}
)
