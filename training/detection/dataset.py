"""Reading the data directory: nodule cubes, whole chests with their findings, and mass shapes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dicomnode.research.scans import open_ct
from dicomnode.synthetic.anatomy import AxialGrid, Phantom
from retrieval.cases.nifti import read_nifti
from retrieval.detection.lungs import compute_lung_distances, find_index_bounds
from retrieval.geometry import Box, Volume, to_point
from retrieval.lesion.sampling import sample_box
from retrieval.petct.grid import VoxelGrid
from training.detection.sources import HU_OFFSET, HU_STEP, Label, Source, SourceKind
from training.outline.dataset import compute_patient_fold, read_rows

TEST_FOLD = 0
"""The shipped networks are not trained on this fold."""

MIN_READER_COUNT = 3
MIN_MASS_MM = 30
_IGNORED_MARGIN_MM = 3.0
_PHANTOM_COUNT = 2
_MAX_SHAPE_COUNT = 100
_MIN_SHAPE_VOXELS = 200
_TUMOUR_LABEL = 2
_WHOLE_SCAN = Box((-1e4,) * 3, (1e4,) * 3)

# Directory, patient ID and known lesions. The ACRIN boxes are model-labelled, on its CT.
# ct/ibsi-lung is licensed for non-commercial use only.
_DICOM_SCANS = [
    ("ct/nlst-sybil", "101287", [Box((-7.4, -6.5, 1173), (14.2, 11.8, 1189))]),
    ("ct/crlm-1004", "CRLM-CT-1004", []),
    (
        "petct/acrin-nsclc-042/ct",
        "ACRIN-NSCLC-FDG-PET-042",
        [Box((-68, -50, -152), (-25, 2, -102)), Box((-96, -62, -128), (-80, -46, -112))],
    ),
]
NON_COMMERCIAL_SCAN = ("ct/ibsi-lung", "1", [Box((-124.7, -29.9, -49.4), (-27.0, 66.8, 25.6))])

# Model-labelled masses in `organs`.
_ORGANS_MASSES = {
    "LCTSC-Train-S2-003": [Box((-77, 10, -15), (-19, 56, 43))],
    "LCTSC-Train-S3-006": [Box((44, 47, 346), (78, 81, 374))],
    "case_0837": [Box((-81, 34, 1802), (-27, 82, 1854))],
}


@dataclass(frozen=True)
class Chest:
    """A whole scan. A detection on one of `doubtful` counts as neither true nor false."""

    patient_id: str
    read_ct: Callable[[], Volume]
    lesions: Sequence[Box]
    doubtful: Sequence[Box] = ()


def parse_box(row: dict[str, str]) -> Box:
    low, high = ([float(row[f"{axis}_{end}"]) for axis in "xyz"] for end in ("min", "max"))
    return Box(low, high)


def list_read_chests(data_directory: Path) -> list[Chest]:
    """Return the scans of `chest-scans`, whose findings are complete."""
    rows_by_image = defaultdict(list)
    for row in read_rows(data_directory / "chest-scans" / "findings.csv"):
        rows_by_image[row["image"]].append(row)
    chests = []
    for image, rows in rows_by_image.items():
        counted = [row for row in rows if int(row["reader_count"] or 4) >= MIN_READER_COUNT]
        read_ct = partial(read_nifti, data_directory / "chest-scans" / image)
        doubtful = [parse_box(row) for row in rows if row not in counted]
        chests.append(Chest(rows[0]["patient"], read_ct, list(map(parse_box, counted)), doubtful))
    return chests


def list_dicom_chests(data_directory: Path, *, non_commercial: bool = False) -> list[Chest]:
    scans = [*_DICOM_SCANS, NON_COMMERCIAL_SCAN] if non_commercial else _DICOM_SCANS
    return [
        Chest(patient_id, partial(_read_dicom_ct, data_directory / directory), lesions)
        for directory, patient_id, lesions in scans
    ]


def list_coarse_chests(data_directory: Path) -> list[Chest]:
    """Return the scans of `organs` that are not also in `chest-scans`."""
    return [
        Chest(
            row["patient"],
            partial(read_nifti, data_directory / "organs" / "images" / f"{row['id']}.nii.gz"),
            _ORGANS_MASSES.get(row["id"], []),
        )
        for row in read_rows(data_directory / "organs" / "series.csv")
        if row["collection"] not in ("LIDC-IDRI", "Lung-PET-CT-Dx")
    ]


def _read_dicom_ct(directory: Path) -> Volume:
    return open_ct(directory)(_WHOLE_SCAN, 0)


def load_sources(data_directory: Path, folds: set[int]) -> list[Source]:
    """Return all that may be fitted on, of the patients in `folds`, and synthetic chests."""
    chests = [*list_read_chests(data_directory), *list_dicom_chests(data_directory)]
    scans = [
        _convert_chest(chest, kind)
        for kind, group in (
            (SourceKind.SCAN, chests),
            (SourceKind.COARSE_SCAN, list_coarse_chests(data_directory)),
        )
        for chest in group
        if compute_patient_fold(chest.patient_id) in folds
    ]
    for seed in range(_PHANTOM_COUNT):
        phantom = Chest("", partial(_paint_phantom, seed), [])
        scans.append(_convert_chest(phantom, SourceKind.COARSE_SCAN))
    return [
        *_iterate_cubes(data_directory / "lidc-cubes", folds),
        *filter(None, scans),
        *_iterate_shapes(data_directory / "lung-masks"),
    ]


def _iterate_cubes(directory: Path, folds: set[int]) -> Iterator[Source]:
    rows = read_rows(directory / "lesions.csv")
    for row in rows:
        if compute_patient_fold(row["patient"]) in folds:
            ct = read_nifti(directory / row["image"])
            labels = np.where(ct.voxels < -500, Label.LUNG, Label.BACKGROUND).astype(np.uint8)
            boxes = [parse_box(other) for other in rows if other["patient"] == row["patient"]]
            _label_ignored_boxes(Volume(labels, ct.affine), boxes)
            labels[read_nifti(directory / row["mask"]).voxels > 0] = Label.TARGET
            is_subsolid = float(row["texture"]) < 3.5
            yield Source(
                SourceKind.CUBE,
                row["patient"],
                _quantize_hu(ct.voxels),
                labels,
                (1, 1, 1),
                is_subsolid,
            )


def _convert_chest(chest: Chest, kind: SourceKind) -> Source | None:
    """Return the part of `chest` around its lungs, or None if it has none."""
    ct = chest.read_ct()
    distances = compute_lung_distances(ct)
    if distances is None:
        return None
    bounds = Box(
        np.maximum(distances.bounds.low, ct.bounds.low),
        np.minimum(distances.bounds.high, ct.bounds.high),
    )
    if ct.spacing[-1] >= 1:
        ct = ct.crop(bounds)
    else:
        grid = VoxelGrid.from_box(bounds, np.maximum(ct.spacing, 1))
        ct = Volume(sample_box(ct, bounds, grid.shape, extend=True), grid.affine)
    is_near_lung = sample_box(distances, ct.bounds, ct.voxels.shape, extend=True) < 5
    labels = np.where(is_near_lung, Label.LUNG, Label.BACKGROUND).astype(np.uint8)
    _label_ignored_boxes(Volume(labels, ct.affine), [*chest.lesions, *chest.doubtful])
    for mass in (box for box in chest.lesions if max(box.widths) > MIN_MASS_MM):
        crop = Volume(labels, ct.affine).crop(mass)
        offsets_mm = crop.to_mm(np.moveaxis(np.indices(crop.voxels.shape), 0, -1)) - mass.centre
        is_in_ellipsoid = np.linalg.norm(2 * offsets_mm / mass.widths, axis=-1) <= 1
        crop.voxels[is_in_ellipsoid] = Label.TARGET
    return Source(kind, chest.patient_id, _quantize_hu(ct.voxels), labels, to_point(ct.spacing))


def _paint_phantom(seed: int) -> Volume:
    grid, phantom = AxialGrid((0, 0, -20), (110, 220, 300), 2.5, 1.1), Phantom(seed)
    slices = [phantom.paint_slice(grid, z_mm, pet=False) for z_mm in grid.slice_positions_mm]
    return Volume(ndimage.gaussian_filter(np.array(slices), (0, 0.6, 0.6)), grid.affine)


def _iterate_shapes(directory: Path) -> Iterator[Source]:
    """Yield the largest tumour of each mask. ACRIN patient 042 supplies a test mass."""
    paths = [path for path in sorted(directory.iterdir()) if "PET-042_" not in path.name]
    for path in paths[:_MAX_SHAPE_COUNT]:
        mask = read_nifti(path)
        components, _ = ndimage.label(mask.voxels == _TUMOUR_LABEL)
        sizes = np.bincount(components[components > 0], minlength=1)
        if sizes.max() >= _MIN_SHAPE_VOXELS:
            tumour = Volume(components == sizes.argmax(), mask.affine)
            tumour = tumour.crop_indices(*find_index_bounds(tumour.voxels))
            labels = np.pad(tumour.voxels, 2).astype(np.uint8) * np.uint8(Label.TARGET)
            yield Source(SourceKind.SHAPE, "", 0 * labels, labels, to_point(mask.spacing))


def _label_ignored_boxes(labels: Volume, boxes: Sequence[Box]) -> None:
    for box in boxes:
        padded = box.padded(_IGNORED_MARGIN_MM - 1)
        if padded.compute_intersection_mm3(labels.bounds):
            labels.crop(padded).voxels[:] = Label.IGNORED


def _quantize_hu(hu: NDArray[np.float32]) -> NDArray[np.uint8]:
    return np.clip(np.rint((hu - HU_OFFSET) / HU_STEP), 0, 255).astype(np.uint8)
