"""A collection of labelled cases, from a manifest or a node, and the methods that apply to it."""

from collections.abc import Sequence
from dataclasses import dataclass

from retrieval.errors import InputError
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.geometry import Box
from retrieval.learning.cases import LazyCases
from retrieval.table import get_method_entry, list_methods

MAX_JITTER = 0.4


_PLURAL_BY_KIND = {"lesion": "lesions", "petct": "PET-CTs"}


def compute_crop_margin_mm(box: Box) -> float:
    """Return the margin around `box` that every method, a jittered box and a picture need."""
    return MAX_JITTER * max(box.widths) + 20


@dataclass(frozen=True, eq=False)
class CaseCollection:
    """Cases and their ground truth. `kind` is "lesion" or "petct"; `notes` list skipped input."""

    kind: str
    cases: LazyCases
    truth: GroundTruth
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        truth = self.truth
        source = f"{len(truth.rating_names)} ratings" if truth.kind == "ratings" else truth.kind
        qualifier = "without labels" if truth.kind == "none" else f"judged by {source}"
        cases = f"{len(truth):,} {_PLURAL_BY_KIND[self.kind]}"
        return f"{cases} of {truth.count_patients():,} patients, {qualifier}"

    def select_methods(self, requested: Sequence[str]) -> list[str]:
        """Return `requested` without duplicates, or the defaults if it is empty.

        "all" expands to every method of this kind. A method of another kind raises `InputError`.
        """
        names = []
        for name in requested or list_methods(self.kind, "default"):
            if name == "all":
                names += list_methods(self.kind)
            elif get_method_entry(name).kind == self.kind:
                names.append(name)
            else:
                raise InputError(f"{name.upper()} is not a method for {_PLURAL_BY_KIND[self.kind]}")
        return list(dict.fromkeys(names))


def parse_method_names(arguments: Sequence[str]) -> list[str]:
    """Split `arguments` at commas and spaces. Raises `InputError` for an unknown method."""
    names = [name for argument in arguments for name in argument.lower().replace(",", " ").split()]
    for name in names:
        if name != "all":
            get_method_entry(name)
    return names
