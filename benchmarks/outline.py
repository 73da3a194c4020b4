"""Score `segment_lesion` against readers' masks of patients that its network was not trained on.

The marks are drawn from each mask. A line is its long axis, an inexact line has each end off by a
tenth of its length (one standard deviation), and a click is any voxel at least half as deep as the
deepest. `lidc-cubes` is resampled to 1 mm; `lidc-nodules` has mostly the same nodules at their
scans' resolution, padded with their own aerated voxels. Times are CPU time on one core.
"""

import argparse
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from time import process_time

import numpy as np
from scipy import ndimage

from benchmarks.grow import pad_with_lung
from retrieval import NoOutlineError, Outline, Volume, measure_mask, segment_lesion
from retrieval.networks import Network, load_network
from tests.prerequisites import DATA_DIRECTORY
from training.outline.dataset import TEST_FOLD, iterate_lesions

COLUMNS = (
    "Lesions",
    "Mark",
    "Volume error",
    "Long-axis error",
    "Dice",
    "Dice with the line's mask",
    "Same mask as the line",
    "No outline",
    "Time",
)


@dataclass(frozen=True)
class Score:
    volume_error: float
    long_axis_error_mm: float
    dice: float
    dice_with_line: float
    has_outline: bool
    seconds: float


def draw_marks(mask: Volume, truth: Outline, random: np.random.Generator) -> dict[str, np.ndarray]:
    """Return the long axis, the same with a deviation of 10% at each end, and a click.

    The click is any voxel at least half as far from the surface as the deepest one.
    """
    line = np.array(truth.long_axis_ends_mm)
    depths_mm = ndimage.distance_transform_edt(np.pad(mask.voxels, 1), sampling=mask.spacing)
    click = random.choice(np.argwhere(depths_mm >= depths_mm.max() / 2)) - 1
    return {
        "Line": line,
        "Inexact line": line + random.normal(0, truth.long_axis_mm / 10, (2, 3)) * (1, 1, 0),
        "Click": mask.to_mm([click]),
    }


def compute_dice(first: Outline | None, second: Outline | None) -> float:
    """Return the Dice coefficient of two masks that are crops of one grid."""
    if not (first and second):
        return 0.0
    indices = second.mask.to_indices(first.mask.to_mm(np.argwhere(first.mask.voxels)))
    overlap = ndimage.map_coordinates(second.mask.voxels, np.rint(indices).T, order=0).sum()
    return float(2 * overlap / (first.mask.voxels.sum() + second.mask.voxels.sum()))


def score_lesion(ct: Volume, mask: Volume, network: Network, seed: int) -> dict[str, Score]:
    """Score each kind of mark. A missing outline counts as an empty one."""
    truth, outlines, scores = measure_mask(ct, mask), {}, {}
    for name, points_mm in draw_marks(truth.mask, truth, np.random.default_rng(seed)).items():
        start = process_time()
        try:
            outline = segment_lesion(ct, points_mm, network=network)
        except NoOutlineError:
            outline = None
        seconds = process_time() - start
        outlines[name] = outline
        scores[name] = Score(
            abs((outline.volume_mm3 if outline else 0) / truth.volume_mm3 - 1),
            abs((outline.long_axis_mm if outline else 0) - truth.long_axis_mm),
            compute_dice(outline, truth),
            compute_dice(outline, outlines["Line"]),
            outline is not None,
            seconds,
        )
    return scores


def print_scores(name: str, lesions: Iterable[tuple[Volume, Volume]], network: Network) -> None:
    """Print a row of medians for each kind of mark."""
    scores = [score_lesion(ct, mask, network, seed) for seed, (ct, mask) in enumerate(lesions)]
    for mark in scores[0]:
        rows = np.array([list(vars(score[mark]).values()) for score in scores])
        volume_error, axis_error_mm, dice, dice_with_line, _, seconds = np.median(rows, axis=0)
        failure_count = sum(not score[mark].has_outline for score in scores)
        same_fraction = np.mean([score[mark].dice_with_line == 1 for score in scores])
        print(
            f"| {len(scores)} of `{name}` | {mark} | {volume_error:.1%} | {axis_error_mm:.2f} mm "
            f"| {dice:.2f} | {dice_with_line:.2f} | {same_fraction:.0%} | {failure_count} "
            f"| {1000 * seconds:.0f} ms |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.outline", description=__doc__)
    parser.add_argument("--network", type=Path, help="an ONNX file; by default the shipped one")
    parser.add_argument("--fold", type=int, default=TEST_FOLD, help="the fold that it left out")
    arguments = parser.parse_args()
    network = Network(arguments.network) if arguments.network else load_network("outline")
    print(f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|", sep="\n")
    cubes = iterate_lesions(DATA_DIRECTORY / "lidc-cubes", {arguments.fold})
    print_scores("lidc-cubes", cubes, network)
    crops = iterate_lesions(DATA_DIRECTORY / "lidc-nodules", {arguments.fold})
    print_scores("lidc-nodules", ((pad_with_lung(ct), mask) for ct, mask in crops), network)
    tumours = iterate_lesions(DATA_DIRECTORY / "body-lesions", set(range(5)))
    print_scores("body-lesions", tumours, network)


if __name__ == "__main__":
    main()
