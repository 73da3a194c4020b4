"""Reading the `organs`, `body-lesions` and `chest-scans` data sets."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from retrieval.cases.nifti import read_nifti
from retrieval.geometry import Box, Volume
from retrieval.sites.classes import TISSUES_BY_SITE, Tissue
from training.outline.dataset import read_rows

# The numbers in organs/classes.csv. The kidneys (7) are split by side afterwards.
_TISSUE_BY_LABEL = {
    **{number: Tissue(number) for number in range(1, 8)},
    8: Tissue.SPLEEN,
    12: Tissue.HEART,
    13: Tissue.GREAT_VESSEL,
    14: Tissue.BONE,
}
_KIDNEY_LABEL = 7

TEST_FOLD = 3
"""The shipped network is not trained on this fold."""


@dataclass
class LabelledScan:
    """A CT at 3 mm, with arrays on its grid."""

    patient: str
    volume: Volume
    tissues: NDArray[np.uint8]
    alternatives: NDArray[np.int16]
    """Bit `t` is set where an unlabelled voxel may be of `Tissue` `t`: the labels have gaps."""
    lesions: NDArray[np.bool_]


def read_box(row: dict[str, str]) -> Box:
    return Box(*([float(row[f"{axis}_{end}"]) for axis in "xyz"] for end in ("min", "max")))


def load_scans(data_directory: Path) -> list[LabelledScan]:
    """Return the scans of `organs`, in which the known real lesions join their organs."""
    scans = [
        _load_scan(data_directory / "organs", row)
        for row in read_rows(data_directory / "organs/series.csv")
    ]
    scans_by_patient = {scan.patient: scan for scan in scans}
    for row in read_rows(data_directory / "body-lesions/lesions.csv"):
        mask = read_nifti(data_directory / "body-lesions" / row["mask"])
        _add_tumour(scans_by_patient[row["patient"]], mask, row["site"])
    for row in read_rows(data_directory / "chest-scans/findings.csv"):
        _add_lung_lesion(scans_by_patient[row["patient"]], read_box(row))
    return scans


def _load_scan(directory: Path, row: dict[str, str]) -> LabelledScan:
    volume = read_nifti(directory / f"images/{row['id']}.nii.gz")
    labels = read_nifti(directory / f"labels/{row['id']}.nii.gz").voxels.astype(np.uint8)
    tissues = np.array([_TISSUE_BY_LABEL.get(label, 0) for label in range(256)], np.uint8)[labels]
    is_left = _find_left_columns(tissues)
    tissues[(labels == _KIDNEY_LABEL) & is_left] = Tissue.LEFT_KIDNEY

    hu = volume.voxels
    alternatives = ndimage.maximum_filter(hu > 200, 3).astype(np.int16) << Tissue.BONE
    missing = set(Tissue) - set(np.unique(tissues).tolist())
    if Tissue.LIVER not in missing:  # otherwise the scan does not show the trunk
        for tissue in missing:
            plausible = hu < -400 if tissue in TISSUES_BY_SITE["lung"] else hu > -20
            if tissue in TISSUES_BY_SITE["kidney"]:
                plausible &= is_left == (tissue == Tissue.LEFT_KIDNEY)
            alternatives |= plausible.astype(np.int16) << tissue
    alternatives[labels != 0] = 0
    return LabelledScan(row["patient"], volume, tissues, alternatives, np.zeros(hu.shape, bool))


def _find_left_columns(tissues: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return which columns lie left of the skeleton's midline."""
    return np.arange(tissues.shape[2]) > np.median(np.nonzero(tissues == Tissue.BONE)[2])


def _add_tumour(scan: LabelledScan, mask: Volume, site: str) -> None:
    to_mask_indices = np.linalg.inv(mask.affine) @ scan.volume.affine
    inside = (
        ndimage.affine_transform(mask.voxels, to_mask_indices, 0, scan.tissues.shape, order=0) > 0
    )
    scan.lesions |= inside
    scan.alternatives[inside] = 0
    if site in TISSUES_BY_SITE:
        scan.tissues[inside] = TISSUES_BY_SITE[site][0]
    if site == "kidney":
        scan.tissues[inside & _find_left_columns(scan.tissues)] = Tissue.LEFT_KIDNEY


def _add_lung_lesion(scan: LabelledScan, box: Box) -> None:
    """Assign the soft tissue in the ellipsoid of `box` to the commonest lobe in that ellipsoid."""
    centre = scan.volume.to_indices(box.centre)
    semi_axes = np.abs(scan.volume.to_indices(box.high) - centre)
    axes = zip(np.indices(scan.tissues.shape, sparse=True), centre, semi_axes, strict=True)
    radii = np.sqrt(sum(((indices - middle) / length) ** 2 for indices, middle, length in axes))
    lobes = TISSUES_BY_SITE["lung"]
    lobe = lobes[np.bincount(scan.tissues[radii < 1.3], minlength=len(Tissue))[lobes].argmax()]
    is_tissue = np.isin(scan.tissues, [Tissue.OTHER, *lobes]) & (scan.volume.voxels > -400)
    inside = is_tissue & (radii < 0.9)
    scan.lesions |= inside
    scan.alternatives[inside] = 0
    scan.tissues[inside & (scan.tissues == Tissue.OTHER)] = lobe
