"""Score `detect_nodules` on patients that its networks were not trained on.

Sensitivity is measured on nodule cubes, cropped off centre, and false positives on whole scans. A
detection is true if its centre lies in a lesion's box. Times are CPU time on one core.

The nodules are those of patient fold 0 that at least three readers outlined. The nodule threshold
and the weights of the stages were chosen in the other folds. Five of the seven masses are training
data, and the other two were consulted for the mass threshold.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import process_time

import numpy as np

from retrieval import Box, Detection, Volume, detect_nodules
from retrieval.cases.nifti import read_nifti
from retrieval.detection import DEFAULT_MIN_SCORE
from retrieval.petct.grid import VoxelGrid, resample
from tests.prerequisites import DATA_DIRECTORY
from training.detection.dataset import (
    MIN_MASS_MM,
    TEST_FOLD,
    Chest,
    list_coarse_chests,
    list_dicom_chests,
    list_read_chests,
    parse_box,
)
from training.outline.dataset import compute_patient_fold, read_rows

FALSE_POSITIVE_RATES = (0.25, 0.5, 1, 2, 4, 8)
MAX_CROPPED_VOXELS = 12


@dataclass(frozen=True)
class NoduleScore:
    """`texture` is the readers' mean rating, from 1 (ground glass) to 5 (solid)."""

    width_mm: float
    texture: float
    score: float
    thick_slice_score: float
    iou: float


GROUPS: dict[str, Callable[[NoduleScore], bool]] = {
    "All": lambda nodule: True,
    "Under 6 mm": lambda nodule: nodule.width_mm < 6,
    "6 to 10 mm": lambda nodule: 6 <= nodule.width_mm < 10,
    "10 to 20 mm": lambda nodule: 10 <= nodule.width_mm < 20,
    "20 mm and over": lambda nodule: nodule.width_mm >= 20,
    "Solid": lambda nodule: nodule.texture >= 4,
    "Part-solid": lambda nodule: 2.5 <= nodule.texture < 4,
    "Ground-glass": lambda nodule: nodule.texture < 2.5,
}


def is_hit(detection: Detection, lesion: Box) -> bool:
    offsets_mm = np.abs(np.subtract(detection.box.centre, lesion.centre))
    return bool((offsets_mm <= np.divide(lesion.widths, 2)).all())


def match_lesion(detections: Sequence[Detection], lesion: Box) -> tuple[float, float]:
    """Return the score and the IoU of the best detection on `lesion`, or zeros."""
    hits = [detection for detection in detections if is_hit(detection, lesion)]
    return (hits[0].score, hits[0].box.iou(lesion)) if hits else (0.0, 0.0)


def iterate_cubes(folds: Sequence[int]) -> Iterator[tuple[Volume, Box, float]]:
    """Yield each cube, with up to `MAX_CROPPED_VOXELS` cut off one end of each axis."""
    directory = DATA_DIRECTORY / "lidc-cubes"
    for seed, row in enumerate(read_rows(directory / "lesions.csv")):
        if compute_patient_fold(row["patient"]) in folds:
            cube = read_nifti(directory / row["image"])
            shifts = np.random.default_rng(seed).integers(
                -MAX_CROPPED_VOXELS, MAX_CROPPED_VOXELS, 3
            )
            crop = cube.crop_indices(shifts.clip(min=0), cube.voxels.shape + shifts.clip(max=0))
            yield crop, parse_box(row), float(row["texture"])


def score_cube(ct: Volume, lesion: Box, texture: float) -> NoduleScore:
    grid = VoxelGrid.from_box(ct.bounds, (5, 1, 1))
    thick = Volume(resample(ct, grid, (-1000, 3000)), grid.affine)
    score, iou = match_lesion(detect_nodules(ct), lesion)
    thick_slice_score, _ = match_lesion(detect_nodules(thick), lesion)
    return NoduleScore(max(lesion.widths[:2]), texture, score, thick_slice_score, iou)


def score_chest(chest: Chest, is_unseen: bool) -> list[float]:
    """Print a table row for `chest`, and return the scores of its false positives."""
    ct = chest.read_ct()
    start = process_time()
    detections = detect_nodules(ct)
    seconds = process_time() - start
    known = [*chest.lesions, *chest.doubtful]
    false_scores = [
        detection.score
        for detection in detections
        if not any(is_hit(detection, lesion) for lesion in known)
    ]
    lesions = "; ".join(
        "{:.0f} mm: {:.2f}, {:.2f}".format(max(lesion.widths), *match_lesion(detections, lesion))
        for lesion in chest.lesions
    )
    false_count = sum(score >= DEFAULT_MIN_SCORE for score in false_scores)
    print_row(
        chest.patient_id, "no" if is_unseen else "yes", lesions, false_count, f"{seconds:.1f} s"
    )
    return false_scores


def compute_thresholds(false_scores_by_scan: Sequence[Sequence[float]]) -> list[float]:
    """Return for each of `FALSE_POSITIVE_RATES` the score that a detection must exceed."""
    scores = [*sorted(np.concatenate(false_scores_by_scan), reverse=True), 0.0]
    counts = [int(rate * len(false_scores_by_scan)) for rate in FALSE_POSITIVE_RATES]
    return [scores[min(count, len(scores) - 1)] for count in counts]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: object) -> None:
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.detection", description=__doc__)
    parser.add_argument("--test-folds", type=int, nargs="+", default=[TEST_FOLD])
    folds = parser.parse_args().test_folds
    read_chests = list_read_chests(DATA_DIRECTORY)
    other_chests = [
        *list_dicom_chests(DATA_DIRECTORY, non_commercial=True),
        *list_coarse_chests(DATA_DIRECTORY),
    ]
    detect_nodules(next(iterate_cubes(folds))[0])  # loads the networks
    print_header("Scan", "Trained on", "Lesions: score, IoU", "Other detections", "Time")
    false_scores_by_scan = []
    for chest in (*read_chests, *other_chests):
        is_unseen = compute_patient_fold(chest.patient_id) in folds
        if is_unseen and chest in read_chests:
            false_scores_by_scan.append(score_chest(chest, is_unseen))
        elif any(max(lesion.widths) > MIN_MASS_MM for lesion in chest.lesions):
            score_chest(chest, is_unseen)

    nodules = [score_cube(*cube) for cube in iterate_cubes(folds)]
    thresholds = [*compute_thresholds(false_scores_by_scan), DEFAULT_MIN_SCORE]
    rows = {
        name: [nodule.score for nodule in nodules if is_member(nodule)]
        for name, is_member in GROUPS.items()
    }
    rows["All, as 5 mm slices"] = [nodule.thick_slice_score for nodule in nodules]
    print_header("Nodules", "Count", *FALSE_POSITIVE_RATES, "Default score")
    print_row("Score", "", *(f"{threshold:.2f}" for threshold in thresholds))
    for name, scores in rows.items():
        sensitivities = (np.mean(np.greater(scores, threshold)) for threshold in thresholds)
        print_row(name, len(scores), *(f"{sensitivity:.2f}" for sensitivity in sensitivities))
    print(f"\nMedian IoU: {np.median([nodule.iou for nodule in nodules if nodule.score]):.2f}")


if __name__ == "__main__":
    main()
