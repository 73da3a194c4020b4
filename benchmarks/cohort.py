"""Both experiments of the HSM paper, for every PET-CT method, on a semi-synthetic cohort.

Studies query all other patients' studies. Each study's five slices with the most tumour query all
other patients' slices. A query's codebook and weights come from the other four folds of patients.

Two tumours are similar if they touch the same structures (wall, mediastinum), on either side, and
their diameters differ by a factor of at most 1.3. That rule was fixed before any result. The rules
that locate the origin were adjusted on these shapes, so its accuracy here is optimistic.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from rich.console import Console
from rich.progress import track
from scipy.spatial.distance import cdist

from benchmarks.cohort_painting import paint_petct
from benchmarks.cohort_shapes import ChestMasks, compute_similarities, read_cohort_masks
from retrieval.evaluation.ground_truth import FOLD_COUNT, MIN_RELEVANT_SIMILARITY, GroundTruth
from retrieval.evaluation.measures import compute_chance_scores, estimate_mean, score_rankings
from retrieval.geometry import Volume
from retrieval.learning.fitting import compute_case_fingerprint
from retrieval.metrics import Canberra
from retrieval.petct import bosw, hsm, region
from retrieval.petct.thorax import ThoraxLayout, find_thorax
from retrieval.petct.words import WORD_COUNT
from tests.prerequisites import DATA_DIRECTORY

TOP_K = (3, 5, 7)
KEY_SLICES = 5
TIED_ROW = "hsm, tied per block"

# Each method's descriptor is the leading columns of the first of its family.
FAMILIES = (
    (hsm.Hsm, hsm.Uniform, hsm.PyramidWeights, hsm.Levels01, hsm.Level0),
    (hsm.PlainLevel0,),
    (hsm.Spm, hsm.WeightedSpm, hsm.Bow, hsm.WeightedBow),
    (bosw.Bosw, bosw.WeightedBosw),
    (region.HotRegion,),
)


@dataclass(frozen=True, eq=False)
class CohortStudy:
    layout: ThoraxLayout
    features: dict
    """By the `extract` that made them."""
    fingerprint: int

    @classmethod
    def from_volumes(
        cls, ct: Volume, suv: Volume, families: Sequence[Sequence] = FAMILIES
    ) -> CohortStudy:
        thorax = find_thorax(ct, suv)
        features = {first.extract: thorax.compute_cached(first.extract) for first, *_ in families}
        return cls(thorax.layout, features, compute_case_fingerprint(ct, suv))


def build_cohort() -> tuple[list[ChestMasks], list[CohortStudy]]:
    shapes = read_cohort_masks(DATA_DIRECTORY / "lung-masks")
    return shapes, [
        CohortStudy.from_volumes(*paint_petct(shapes[i], i))
        for i in _track_progress(range(len(shapes)), "painting")
    ]


def describe_studies(
    studies: list[CohortStudy], training_studies: list[CohortStudy]
) -> Iterator[tuple]:
    """Yield each method, its codebook from `training_studies`, and the vectors of `studies`."""
    for family in FAMILIES:
        first = family[0]
        codebook = first.fit_codebook([study.features[first.extract] for study in training_studies])
        full = [
            first.compute_descriptors(codebook, s.layout, s.features[first.extract])
            for s in studies
        ]
        for method in family:
            stop = method.parts[-1].stop
            yield method, codebook, [(study[:stop], slices[:, :stop]) for study, slices in full]


def run_experiment(shapes: list[ChestMasks], studies: list[CohortStudy]) -> list[dict]:
    """Return one row a method, and one for chance. Each figure has a 95% interval by patient."""
    ground_truth = compute_similarities(shapes)
    count, folds = len(ground_truth), ground_truth.assign_folds()
    owners = np.repeat(np.arange(count), [len(study.layout.z_mm) for study in studies])
    names = [method.name for family in FAMILIES for method in family]
    names.insert(1, TIED_ROW)
    distance_matrices = {name: np.zeros((count, count)) for name in names}
    precisions = {name: np.zeros((count, len(TOP_K))) for name in names}
    for fold in _track_progress(range(FOLD_COUNT), "folds"):
        training_indices = np.flatnonzero(folds != fold)
        training_studies, training_truth = (
            [studies[i] for i in training_indices],
            ground_truth.subset(training_indices),
        )
        described = list(describe_studies(studies, training_studies))
        variants = [(method.name, method, 1, vectors) for method, _, vectors in described]
        variants.append((TIED_ROW, hsm.Hsm, WORD_COUNT, described[0][2]))
        for name, method, block_size, vectors in variants:
            layouts = [study.layout for study in training_studies]
            model = method.fit_spaces(
                layouts, [vectors[i] for i in training_indices], training_truth, block_size
            )
            study_metric = method.build_metric(model["study_weights"])
            slice_metric = method.build_metric(model["slice_weights"])
            study_vectors, slices = zip(*vectors, strict=True)
            gallery = np.concatenate(slices, dtype=np.float64)
            for query in np.flatnonzero(folds == fold):
                distance_matrices[name][query] = study_metric.distances(
                    study_vectors[query], study_vectors
                )
                keys = slices[query][_select_key_slices(shapes[query], studies[query].layout)]
                distances = _compute_pairwise_distances(slice_metric, keys, gallery)
                precisions[name][query] = _compute_precisions(
                    distances, ground_truth.compute_similarities(query)[owners]
                )

    rows = [
        _build_row(
            name,
            score_rankings(ground_truth, distance_matrices[name].__getitem__),
            precisions[name],
            ground_truth,
        )
        for name in names
    ]
    similar = [ground_truth.compute_similarities(query)[owners] for query in range(count)]
    fractions = [
        [np.mean(scores[~np.isnan(scores)] >= MIN_RELEVANT_SIMILARITY)] * len(TOP_K)
        for scores in similar
    ]
    return [
        *rows,
        _build_row(
            "chance", compute_chance_scores(ground_truth), np.array(fractions), ground_truth
        ),
    ]


def count_origins_in_tumour(shapes: list[ChestMasks], studies: list[CohortStudy]) -> int:
    """Count the studies whose origin lies within 12 mm of tumour, which allows for breathing."""
    count = 0
    for shape, study in zip(shapes, studies, strict=True):
        points_mm = Volume(shape.tumour, shape.grid.affine).to_mm(np.argwhere(shape.tumour))
        origin = study.layout.get_origin_mm(study.layout.key_slice)
        count += cdist([origin], points_mm).min() <= 12
    return count


def _select_key_slices(shape: ChestMasks, layout: ThoraxLayout) -> np.ndarray:
    areas = np.interp(layout.z_mm, shape.grid.compute_axis_mm(0), shape.primary.sum(axis=(1, 2)))
    return np.argsort(-areas)[: np.clip(np.count_nonzero(areas), 1, KEY_SLICES)]


def _compute_pairwise_distances(metric, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    if not isinstance(metric, Canberra):
        return np.array([metric.distances(query, gallery) for query in queries])
    return cdist(queries, gallery, "canberra", w=metric.column_weights)  # compiled, for 10⁷ pairs


def _compute_precisions(distances: np.ndarray, similarity: np.ndarray) -> list[float]:
    judged = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(similarity)))
    hits = judged[np.argsort(distances[:, judged], axis=1, kind="stable")]
    return [np.mean(similarity[hits[:, :top]] >= MIN_RELEVANT_SIMILARITY) for top in TOP_K]


def _build_row(name: str, scores, precisions: np.ndarray, ground_truth: GroundTruth) -> dict:
    measures = {key: scores.get_main_measures()[key] for key in ("MAP", "nDCG@10", "P@5")}
    measures |= {
        f"slices, top {top}": values for top, values in zip(TOP_K, precisions.T, strict=True)
    }
    return {"method": name} | {
        key: estimate_mean(values, ground_truth) for key, values in measures.items()
    }


def _track_progress(steps: Iterable[int], description: str) -> Iterable[int]:
    return track(steps, description, console=Console(stderr=True))


def print_report(shapes: list[ChestMasks], studies: list[CohortStudy]) -> None:
    rows = run_experiment(shapes, studies)
    print(f"Semi-synthetic cohort of {len(shapes)} patients.")
    print(f"The origin lies in tumour in {count_origins_in_tumour(shapes, studies)}.\n")
    print("|", " | ".join(rows[0]), "|\n|" + "---|" * len(rows[0]))
    for name, *figures in (row.values() for row in rows):
        cells = [f"{mean:.3f} [{low:.2f}, {high:.2f}]" for mean, low, high in figures]
        print("|", " | ".join([name, *cells]), "|")


if __name__ == "__main__":
    print_report(*build_cohort())
