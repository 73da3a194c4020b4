"""Score NODULE's hits on unseen patients: their size, and how much they depend on the mark.

A mark takes the node's path: `segment_lesion`, then `describe` on the outline's box. The queries
are the nodules of the fold that neither the outline network nor this fit of NODULE has seen.
They are marked by their exact long axis, and by a click anywhere in their inner half.

Alternatives that do not raise MAP, by four-fold cross-validation within each training fold and
without the size and density terms, where the chosen design has 0.548: extra trees 0.518, an ordinal
Gaussian process 0.530, a small network 0.539, a small CNN 0.507, ensembles 0.544, a ranking loss
0.540, 8 mm of surroundings 0.543, features of the readers' own masks 0.549. With 60, 120, 250 and
490 training nodules, MAP is 0.487, 0.521, 0.537 and 0.546.
"""

from time import process_time

import numpy as np

import retrieval
from benchmarks.outline import draw_marks
from dicomnode.research.collection import CaseCollection
from dicomnode.research.manifest import read_manifest
from retrieval.cases.nifti import read_nifti
from retrieval.contract import MAX_SIZE_RATIO
from retrieval.evaluation.experiment import build_unbiased_ranker
from retrieval.learning.cases import LazyCases
from retrieval.learning.fitting import fit_method
from retrieval.model import ModelSource
from tests.prerequisites import DATA_DIRECTORY
from training.outline.dataset import TEST_FOLD, compute_patient_fold, read_rows

HIT_COUNT = 10


def compute_off_size_rate(cases: LazyCases, hits: np.ndarray) -> float:
    """Return the fraction of top-5 `hits` whose longest axial box side is over 1.5 times off."""
    sizes_mm = np.array([max(case.load()[1].widths[:2]) for case in cases])
    log_ratios = np.log(sizes_mm[hits[:, :5]] / sizes_mm[:, None])
    return float(np.mean(np.abs(log_ratios) > np.log(MAX_SIZE_RATIO)))


def print_ranking_scores(nodules: CaseCollection) -> None:
    cases, truth = nodules.cases, nodules.truth
    scores = build_unbiased_ranker("nodule", ModelSource(), cases, truth).score(cases, truth)
    for name in ("MAP", "P@5"):
        print(f"{name}: {np.nanmean(scores.get_main_measures()[name]):.3f}")
    print(f"Top-5 hits off in size: {compute_off_size_rate(cases, scores.hits):.1%}")


def print_mark_overlap(nodules: CaseCollection, rows: list[dict[str, str]]) -> None:
    """Search `lidc-cubes` from a line and from a click. A mark without an outline has no hits."""
    training = [
        i for i, row in enumerate(rows) if compute_patient_fold(row["patient"]) != TEST_FOLD
    ]
    cases, truth = [nodules.cases[i] for i in training], nodules.truth.subset(training)
    method = retrieval.method("nodule", fit_method("nodule", ModelSource(), cases, truth))
    directory = DATA_DIRECTORY / "lidc-cubes"
    cubes = read_rows(directory / "lesions.csv")
    patients = np.array([row["patient"] for row in cubes])
    gallery, queries, seconds = [], [], []
    for seed, row in enumerate(cubes):
        ct, mask = (read_nifti(directory / row[column]) for column in ("image", "mask"))
        reference = retrieval.measure_mask(ct, mask)
        gallery.append(method.describe(ct, reference.box))
        if compute_patient_fold(row["patient"]) != TEST_FOLD:
            continue
        marks, descriptors = draw_marks(reference.mask, reference, np.random.default_rng(seed)), []
        for name in ("Line", "Click"):
            start = process_time()
            try:
                outline = retrieval.segment_lesion(ct, marks[name])
            except retrieval.NoOutlineError:
                continue
            descriptors.append(method.describe(ct, outline.box))
            seconds.append(process_time() - start)
        queries.append((row["patient"], descriptors))

    def find_hits(patient: str, descriptor: np.ndarray) -> set[int]:
        distances = np.where(patients == patient, np.inf, method.distances(descriptor, gallery))
        return set(np.argsort(distances)[:HIT_COUNT].tolist())

    common_count = sum(
        len(find_hits(patient, descriptors[0]) & find_hits(patient, descriptors[1]))
        for patient, descriptors in queries
        if len(descriptors) == 2
    )
    overlap = common_count / HIT_COUNT / len(queries)
    print(f"Top {HIT_COUNT} in common between a click and a line: {overlap:.2f} of {len(queries)}")
    print(f"Outline and descriptor, median CPU time: {1000 * np.median(seconds):.0f} ms")


if __name__ == "__main__":
    manifest_path = DATA_DIRECTORY / "lidc-nodules" / "lesions.csv"
    collection = read_manifest(manifest_path)
    print_ranking_scores(collection)
    print_mark_overlap(collection, read_rows(manifest_path))
