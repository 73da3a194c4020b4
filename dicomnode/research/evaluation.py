"""Scoring several methods on one collection against chance, as a table or as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan

from dicomnode.research.collection import CaseCollection
from retrieval.errors import InputError
from retrieval.evaluation.experiment import build_unbiased_ranker, jitter_boxes
from retrieval.evaluation.measures import Estimate, QueryScores, compute_chance_scores
from retrieval.model import ModelSource
from retrieval.progress import ProgressCallback, ignore_progress
from retrieval.table import list_methods

type MeasureEstimates = dict[str, Estimate]

_RELEVANCE_DEFINITIONS = {
    "labels": "it has the query's label",
    "ratings": "its ratings differ from the query's by at most 0.5 on average",
    "pair scores": "its pair scores 50 or more; pairs without a score are not ranked",
}
_WITH_INTERVAL = ("MAP", "nDCG@10", "P@5")


@dataclass(frozen=True, eq=False)
class MethodResult:
    """One method's scores. `model_note` says which model ranked; `jittered` is for moved boxes."""

    name: str
    model_note: str
    scores: QueryScores
    measures: MeasureEstimates
    jittered: MeasureEstimates | None = None

    @property
    def title(self) -> str:
        return self.name if self.name == "chance" else self.name.upper()


def evaluate_methods(
    collection: CaseCollection,
    names: Sequence[str],
    models: ModelSource,
    *,
    jitter: float = 0.0,
    progress: ProgressCallback = ignore_progress,
) -> list[MethodResult]:
    """Score chance, then the baseline for this kind of case, then each method in `names`.

    With `jitter`, score again with each box face moved by up to that fraction of the width.
    """
    cases, truth = collection.cases, collection.truth
    truth.check_informative()
    if jitter and collection.kind != "lesion":
        raise InputError("jitter moves boxes, and PET-CTs have none")

    chance = compute_chance_scores(truth)
    results = [MethodResult("chance", "a random ranking", chance, chance.estimate_means(truth))]
    moved_cases = jitter_boxes(cases, jitter) if jitter else None
    for name in collection.select_methods([*list_methods(collection.kind, "baseline"), *names]):
        method_progress = prefix_progress(progress, name)
        ranker = build_unbiased_ranker(name, models, cases, truth, method_progress)
        scores = ranker.score(cases, truth, method_progress)
        measures, jittered = scores.estimate_means(truth), None
        if moved_cases:
            jittered = ranker.score(moved_cases, truth, method_progress).estimate_means(truth)
        results.append(MethodResult(name, ranker.model_note, scores, measures, jittered))
    return results


def prefix_progress(progress: ProgressCallback, method_name: str) -> ProgressCallback:
    return lambda stage, done, total: progress(f"{method_name.upper()}: {stage}", done, total)


def format_table(
    results: Sequence[MethodResult], jitter: float
) -> tuple[list[str], list[list[str]]]:
    """Return a header and rows. To limit the width, only three measures show their interval."""
    header = ["Method", *results[0].measures]
    if jitter:
        header.append(f"MAP, jitter {jitter:.0%}")
    rows = []
    for result in results:
        cells = [format_estimate(e, name in _WITH_INTERVAL) for name, e in result.measures.items()]
        if jitter:
            cells.append(format_estimate((result.jittered or result.measures)["MAP"], False))
        rows.append([result.title, *cells])
    return header, rows


def format_legend(collection: CaseCollection) -> list[str]:
    """Return the sentences that explain the table."""
    criterion = "that are relevant" if collection.truth.labels is None else "with the query's label"
    return [
        "Each case queries those of all other patients. In brackets: 95% interval, by patient.",
        f"A hit is relevant when {_RELEVANCE_DEFINITIONS[collection.truth.kind]}.",
        f"P@k is the share of the first k hits {criterion}.",
        *collection.notes,
    ]


def format_estimate(value: Estimate, with_interval: bool = True) -> str:
    if isnan(value.mean):
        return "-"
    return f"{value.mean:.3f}" + (f" [{value.low:.3f}, {value.high:.3f}]" if with_interval else "")


def serialize_measures(measures: MeasureEstimates) -> dict[str, object]:
    return {name: None if isnan(e.mean) else e._asdict() for name, e in measures.items()}
