"""Reading the outline network's data, and its split by patient."""

import csv
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

import numpy as np

from retrieval.cases.nifti import read_nifti
from retrieval.geometry import Volume

TEST_FOLD = 0
"""The shipped network is not trained on this fold."""

# These collections supply test lesions, so none of their scans is a background for painting.
_TEST_COLLECTIONS = {
    "C4KC-KiTS",
    "Colorectal-Liver-Metastases",
    "HCC-TACE-Seg",
    "LIDC-IDRI",
    "Lung-PET-CT-Dx",
    "Soft-tissue-Sarcoma",
}


def compute_patient_fold(patient_id: str) -> int:
    return int(sha256(patient_id.encode()).hexdigest(), 16) % 5


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def iterate_lesions(directory: Path, folds: set[int]) -> Iterator[tuple[Volume, Volume]]:
    """Yield the CT and the mask of each row of `lesions.csv` whose patient is in `folds`."""
    for row in read_rows(directory / "lesions.csv"):
        if compute_patient_fold(row["patient"]) in folds:
            image = directory / row["image"]
            yield read_nifti(image), read_nifti(directory / "masks" / image.name)


def load_cubes(directory: Path, folds: set[int]) -> list[np.ndarray]:
    """Return the nodules of `lidc-cubes`, each as `[HU or mask, z, y, x]`."""
    return [np.stack([ct.voxels, mask.voxels]) for ct, mask in iterate_lesions(directory, folds)]


def load_backgrounds(directory: Path) -> list[np.ndarray]:
    """Return the scans of `organs` to paint lesions into, each as `[HU or label, z, y, x]`."""
    paths = [
        [directory / kind / f"{row['id']}.nii.gz" for kind in ("images", "labels")]
        for row in read_rows(directory / "series.csv")
        if row["collection"] not in _TEST_COLLECTIONS
    ]
    return [np.stack([read_nifti(path).voxels for path in pair]) for pair in paths]
