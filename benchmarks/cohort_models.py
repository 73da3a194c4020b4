"""Rebuild the shipped PET-CT models from the real study and the semi-synthetic cohort.

Weights are learned from the cohort's similarities. All words of a block share one weight, so that
the weights cannot fit words that only painted scans have.
"""

import numpy as np

from benchmarks.cohort import CohortStudy, build_cohort, describe_studies
from benchmarks.cohort_shapes import ChestMasks, compute_similarities
from benchmarks.hsm import load_real_petct
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.model import SHIPPED_MODEL_DIRECTORY, save_model
from retrieval.petct.words import WORD_COUNT


def rebuild_shipped_models(shapes: list[ChestMasks], painted: list[CohortStudy]) -> None:
    real = CohortStudy.from_volumes(*load_real_petct())
    studies = [*painted, real]
    layouts = [study.layout for study in studies]
    truth = GroundTruth(np.arange(len(studies)), pairs=compute_similarities(shapes).pairs)
    seen = np.unique([study.fingerprint for study in studies])
    # A third of what the codebook learns from is real, so that its words suit real scans.
    for method, codebook, vectors in describe_studies(
        studies, painted + [real] * (len(painted) // 2)
    ):
        model = {**codebook, **method.fit_spaces(layouts, vectors, truth, WORD_COUNT), "seen": seen}
        save_model(SHIPPED_MODEL_DIRECTORY / f"{method.name}.npz", model)


if __name__ == "__main__":
    rebuild_shipped_models(*build_cohort())
