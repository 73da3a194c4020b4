"""Fit the margin model, and score it and the density classes on the held-out patient fold."""

import argparse
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from retrieval import Outline, Volume, measure_mask
from retrieval.cases.nifti import read_nifti
from retrieval.lesion import appearance
from retrieval.lesion.nodule.embedding import fit_logistic, standardise_features
from retrieval.lesion.nodule.features import extract_features
from retrieval.model import ModelArrays, save_model
from training.outline.dataset import TEST_FOLD, compute_patient_fold, read_rows

DATASETS = ("lidc-cubes", "lidc-nodules")
_PENALTY, _INTERCEPT_PENALTY = 50.0, 0.01
_MIN_IRREGULAR_RATING, _MIN_DEFINED_RATING = 2.5, 3.0
_TEXTURE_LIMITS = (7 / 3, 11 / 3)  # thirds of the scale from 1 to 5


@dataclass(frozen=True)
class RatedNodule:
    ct: Volume
    outline: Outline
    row: dict[str, str]

    @property
    def density(self) -> str:
        index = int(np.digitize(float(self.row["texture"]), _TEXTURE_LIMITS))
        return ("ground-glass", "part-solid", "solid")[index]

    @property
    def findings(self) -> list[bool]:
        """Whether the readers' ratings show each of `MARGIN_FINDINGS`."""
        irregularity = max(float(self.row[name]) for name in ("spiculation", "lobulation"))
        is_ill_defined = float(self.row["margin"]) < _MIN_DEFINED_RATING
        return [irregularity >= _MIN_IRREGULAR_RATING, is_ill_defined]

    def has_margin(self, margin: str) -> bool:
        if margin == "smooth":
            return not any(self.findings)
        return dict(zip(appearance.MARGIN_FINDINGS, self.findings, strict=True)).get(margin, False)


def load_nodules(directory: Path, *, is_held_out: bool) -> list[RatedNodule]:
    nodules = []
    for row in read_rows(directory / "lesions.csv"):
        if (compute_patient_fold(row["patient"]) == TEST_FOLD) == is_held_out:
            ct = read_nifti(image := directory / row["image"])
            mask = read_nifti(directory / "masks" / image.name)
            nodules.append(RatedNodule(ct, measure_mask(ct, mask), row))
    return nodules


def fit_margin_model(nodules: list[RatedNodule]) -> ModelArrays:
    features = np.array([extract_features(nodule.ct, nodule.outline.box) for nodule in nodules])
    mean, scale = features.mean(axis=0), features.std(axis=0) + 1e-3
    inputs = np.column_stack([standardise_features(features, mean, scale), np.ones(len(nodules))])
    penalties = np.append(np.full(len(mean), _PENALTY), _INTERCEPT_PENALTY)
    findings = np.array([nodule.findings for nodule in nodules], dtype=float)
    weights = np.column_stack([fit_logistic(inputs, column, penalties) for column in findings.T])
    return {"mean": mean, "scale": scale, "weights": weights}


def print_scores(nodules: list[RatedNodule]) -> None:
    results = [(n, appearance.classify_nodule(n.ct, n.outline)) for n in nodules]
    densities = Counter((nodule.density, result.density) for nodule, result in results)
    for (rated, classified), count in sorted(densities.items()):
        print(f"  rated {rated}, classified as {classified}: {count}")
    for margin, count in Counter(result.margin for _, result in results).most_common():
        agreed_count = sum(n.has_margin(margin) for n, result in results if result.margin == margin)
        print(f"  margin {margin or 'not stated'}: {count}; the ratings agree in {agreed_count}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m training.margin", description=__doc__)
    parser.add_argument("data_directory", type=Path, help=f"holds {' and '.join(DATASETS)}")
    directories = [parser.parse_args().data_directory / name for name in DATASETS]
    nodules = [nodule for path in directories for nodule in load_nodules(path, is_held_out=False)]
    save_model(appearance.MARGIN_MODEL_PATH, fit_margin_model(nodules))
    for directory in directories:
        print(directory.name)
        print_scores(load_nodules(directory, is_held_out=True))


if __name__ == "__main__":
    main()
