"""Scores tracking on semi-synthetic pairs: `python -m benchmarks.tracking [--tuning]`.

Real nodules of 5 to 30 mm, which the outline network has not seen, are pasted into four real
chests, every fourth beside another. The second scan is rotated by up to 6°, deformed by a breath
and smooth waves, and has another field of view, kernel, noise and slice thickness (2.5 to 5 mm).
Thresholds were chosen on two other chests, which `--tuning` selects.
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import process_time

import numpy as np

import retrieval
from benchmarks.tracking_pairs import PairedLesion, build_pair
from retrieval import Outline, Volume
from retrieval.cases.nifti import read_nifti
from retrieval.lesion.outline.segment import NoOutlineError
from retrieval.tracking.growth import assess_change
from retrieval.tracking.search import LesionMatch, match_lesion
from tests.prerequisites import require_data
from training.outline.dataset import TEST_FOLD, compute_patient_fold

TUNING_SCANS = ("LIDC-IDRI-0018", "LIDC-IDRI-0078")
TEST_SCANS = ("LIDC-IDRI-0053", "LIDC-IDRI-0134", "LIDC-IDRI-0208", "LIDC-IDRI-0217")
_NODULES_PER_PAIR = 14
_WIDTH_RANGE_MM = (5, 30)


@dataclass(frozen=True)
class Trial:
    lesion: PairedLesion
    match: LesionMatch
    first: Outline | None  # outlined from a line, as a reader's mark would be
    seconds: float

    @property
    def error_mm(self) -> float:
        assert self.match.outline
        return float(np.linalg.norm(self.match.outline.box.centre - self.lesion.centre_mm))

    @property
    def is_found(self) -> bool:
        """The match's centre lies within the true lesion."""
        return bool(self.match.outline) and self.error_mm <= max(self.lesion.box.widths) / 2

    @property
    def is_growth(self) -> bool:
        if not ((first := self.first) and (second := self.match.outline)):
            return False
        mean_hu = first.mean_hu, second.mean_hu
        return assess_change(first.volume_mm3, second.volume_mm3, 365, mean_hu).kind == "grew"


def iterate_trials(scans: Sequence[str], is_tuning: bool, pair_count: int) -> Iterator[Trial]:
    """The test's nodules are of patients that the outline network has not seen."""
    nodules = [
        case
        for case in retrieval.load_cases(require_data("lidc-cubes/lesions.csv"))
        if (compute_patient_fold(case.patient) == TEST_FOLD) != is_tuning
        if _WIDTH_RANGE_MM[0] <= max(case.box.widths) <= _WIDTH_RANGE_MM[1]
    ]
    for seed, name in enumerate(scans * pair_count):
        rng = np.random.default_rng(seed)
        scan = read_nifti(require_data(f"chest-scans/images/{name}.nii.gz"))
        chosen = [nodules[i] for i in rng.choice(len(nodules), _NODULES_PER_PAIR, replace=False)]
        first, second, lesions = build_pair(scan, chosen, rng)
        for lesion in lesions:
            start = process_time()
            match = match_lesion(first, lesion.box, second)
            seconds = process_time() - start
            yield Trial(lesion, match, _measure_from_line(first, lesion), seconds)


def _measure_from_line(volume: Volume, lesion: PairedLesion) -> Outline | None:
    axis = int(np.argmax(lesion.box.widths[:2]))
    half_mm = np.eye(3)[axis] * lesion.box.widths[axis] / 2
    try:
        line_mm = [lesion.box.centre - half_mm, lesion.box.centre + half_mm]
        return retrieval.segment_lesion(volume, line_mm)
    except NoOutlineError:
        return None


def print_scores(trials: Sequence[Trial]) -> None:
    def select(*changes: str) -> list[Trial]:
        return [trial for trial in trials if trial.lesion.change in changes]

    def print_rate(name: str, flags: list[bool]) -> None:
        print(f"{name}: {sum(flags)} of {len(flags)} ({np.mean(flags):.1%})")

    present, removed = select("unchanged", "doubled", "halved"), select("removed")
    print_rate("Found again", [trial.is_found for trial in present])
    print_rate("Sure", [trial.match.is_sure for trial in present])
    errors_mm = [trial.error_mm for trial in present if trial.match.outline]
    print(f"Centre error: mean {np.mean(errors_mm):.1f} mm, maximum {max(errors_mm):.1f} mm")
    print_rate("Removed, and matched", [bool(trial.match.outline) for trial in removed])
    print(f"Removed, by status: {dict(Counter(trial.match.status for trial in removed))}")
    print_rate("Doubled, and called growth", [trial.is_growth for trial in select("doubled")])
    print_rate("Unchanged, and called growth", [trial.is_growth for trial in select("unchanged")])
    ratios = [
        trial.match.outline.volume_mm3 / trial.first.volume_mm3
        for trial in select("unchanged")
        if trial.first and trial.match.outline
    ]
    low, median, high = 100 * (np.quantile(ratios, (0.025, 0.5, 0.975)) - 1)
    print(f"Unchanged, volume: median {median:+.0f}%, 95% within {low:+.0f}% to {high:+.0f}%")
    print(f"CPU time for one lesion: median {np.median([trial.seconds for trial in trials]):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="use the scans kept for tuning")
    parser.add_argument("--pairs", type=int, default=3, help="pairs per scan")
    arguments = parser.parse_args()
    scans = TUNING_SCANS if arguments.tuning else TEST_SCANS
    print_scores(list(iterate_trials(scans, arguments.tuning, arguments.pairs)))


if __name__ == "__main__":
    main()
