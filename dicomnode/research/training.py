"""Training methods into a model directory, saving only the models that pass validation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dicomnode.research.collection import CaseCollection
from dicomnode.research.evaluation import format_estimate, prefix_progress, serialize_measures
from retrieval.contract import MIN_REFERENCE_PATIENTS
from retrieval.learning.training import TrainingTrial, train_method
from retrieval.model import ModelArrays, ModelSource, save_model
from retrieval.progress import ProgressCallback, ignore_progress


@dataclass(frozen=True)
class TrainingSummary:
    """`trial` is None if the method applies to no case. `files` are the saved models."""

    name: str
    trial: TrainingTrial | None
    files: tuple[Path, ...]

    def format_lines(self) -> Iterator[str]:
        name, trial = self.name.upper(), self.trial
        if not trial:
            yield f"{name}: not trained, since it is meant for none of these cases."
            return
        yield f"{name}, fitted on {trial.case_count:,} cases: {trial.verdict}."
        if scores := trial.comparison:
            new, current, gain = map(format_estimate, (scores.new, scores.current, scores.gain))
            yield f"  MAP on {scores.patient_count:,} patients, each unseen by the new fit:"
            yield f"  new {new}, current {current}, gain {gain}"
            if scores.current_had_seen:
                yield (
                    f"  The current model was fitted on {scores.current_had_seen:,} of them, "
                    "which flatters it. Only new patients allow a fair test."
                )
        paths = ", ".join(map(str, self.files))
        yield f"  Kept as {paths}" if paths else "  Not kept. --force keeps it all the same."
        if paths and trial.case_count < MIN_REFERENCE_PATIENTS:
            yield "  With so few cases, it cannot calibrate closeness."

    def to_json(self) -> dict[str, object]:
        scores = self.trial and self.trial.comparison
        means = scores and {"current": scores.current, "new": scores.new, "gain": scores.gain}
        return {
            "cases": self.trial.case_count if self.trial else 0,
            "verdict": self.trial.verdict if self.trial else "meant for none of these cases",
            "MAP": means and serialize_measures(means),
            "patients": scores and scores.patient_count,
            "current_had_seen": scores and scores.current_had_seen,
            "kept": list(map(str, self.files)),
        }


def train_methods(
    directory: Path,
    collection: CaseCollection,
    names: Sequence[str],
    *,
    force: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> list[TrainingSummary]:
    """Train each method in `names`, and save it in `directory` if it passes or `force` is set.

    A fit is compared with the model in `directory`, or else the shipped one. Nothing is written
    until all are trained, so an error leaves `directory` unchanged.
    """
    accepted: dict[str, ModelArrays] = {}
    summaries = []
    for name in names:
        current, method_progress = ModelSource(directory, accepted), prefix_progress(progress, name)
        trial = train_method(name, current, collection.cases, collection.truth, method_progress)
        fitted = trial.models.fitted if trial and (trial.passed or force) else {}
        new = {model: fitted[model] for model in fitted if fitted[model] is not accepted.get(model)}
        accepted = accepted | new
        summaries.append(TrainingSummary(name, trial, tuple(directory / f"{m}.npz" for m in new)))
    for model, arrays in accepted.items():
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A running node may read the directory at any time, and must never see a partial file.
        save_model(temporary_path := directory / f".{model}.new.npz", arrays)
        temporary_path.chmod(0o600)
        temporary_path.replace(directory / f"{model}.npz")
    return summaries
