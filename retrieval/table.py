"""The method registry. A new method is one module and one row here."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from retrieval.errors import InputError
from retrieval.model import ModelSource
from retrieval.paths import is_dir


@dataclass(frozen=True)
class MethodEntry:
    """What is known of a method without importing it.

    A "default" method is used where none is named, and a "baseline" is in every evaluation.
    """

    kind: Literal["lesion", "petct"]
    class_path: str  # module:class, below the package of its kind
    summary: str
    role: Literal["", "default", "baseline"] = ""


_lesion, _petct = partial(MethodEntry, "lesion"), partial(MethodEntry, "petct")


METHODS = {
    "size": _lesion("vector_methods:Size", "the box's three widths", "baseline"),
    "hist": _lesion("set_methods:Hist", "a histogram per slice"),
    "har": _lesion("set_methods:Har", "Haralick texture per slice"),
    "ref7": _lesion("set_methods:Ref7", "HIST, HAR and SIZE, 3 : 1 : 1"),
    "ehist": _lesion("vector_methods:EHist", "histograms of core, shell and corners"),
    "d10": _lesion("vector_methods:D10", "10-bin histograms of lesion and background"),
    "d100": _lesion("vector_methods:D100", "100-bin histograms of lesion and background"),
    "comb": _lesion("vector_methods:Comb", "EHIST, D10 and SIZE, 3 : 2 : 1", "default"),
    "nodule": _lesion("nodule:Nodule", "size, density and radiologists' likely ratings", "default"),
    "hsm": _petct("hsm:Hsm", "hierarchical spatial matching around the tumour", "default"),
    "hsm_l0": _petct("hsm:Level0", "HSM with level 0 alone"),
    "hsm_l01": _petct("hsm:Levels01", "HSM with levels 0 and 1"),
    "hsm_uniform": _petct("hsm:Uniform", "HSM that never learns weights"),
    "hsm_spm": _petct("hsm:PyramidWeights", "HSM with the level weights of SPM"),
    "hsm_l0_plain": _petct("hsm:PlainLevel0", "HSM's level 0 without autocorrelation"),
    "bow": _petct("hsm:Bow", "a bag of HSM's words"),
    "bow_w": _petct("hsm:WeightedBow", "BOW with learned weights"),
    "bosw": _petct("bosw:Bosw", "a bag of SIFT words"),
    "bosw_w": _petct("bosw:WeightedBosw", "BoSW with learned weights"),
    "spm": _petct("hsm:Spm", "spatial pyramid matching"),
    "spm_w": _petct("hsm:WeightedSpm", "SPM with learned weights"),
    "region": _petct("region:HotRegion", "features of the main hot region (an approximation)"),
}


def get_method_entry(name: str) -> MethodEntry:
    """Return the row for `name`, in any letter case. Raises `InputError` if there is none."""
    if name.lower() not in METHODS:
        raise InputError(f"unknown method {name!r}; the methods are {', '.join(METHODS)}")
    return METHODS[name.lower()]


def list_methods(kind: str, role: str | None = None) -> list[str]:
    """Return the names of the methods of `kind`, only those with `role` if it is given."""
    return [n for n, entry in METHODS.items() if entry.kind == kind and role in (None, entry.role)]


@cache
def import_method_class(name: str) -> Any:
    entry = get_method_entry(name)
    module, class_name = entry.class_path.split(":")
    return getattr(import_module(f"retrieval.{entry.kind}.{module}"), class_name)


def choose_default_method(kind: str, site: str, available: Collection[str]) -> str:
    """Return the method for a case of `kind` at `site`, from `available` if any is of that kind.

    A default made for `site` comes first, then a general default, then the first available one.
    """
    sites = {name: import_method_class(name).site for name in list_methods(kind, "default")}
    names = [name for preferred in (site, "") for name in sites if sites[name] == preferred]
    names += [name for name in available if name in METHODS and METHODS[name].kind == kind]
    return next((name for name in names if name in available), names[0])


def list_applicable_methods(kind: str, site: str, available: Collection[str]) -> list[str]:
    """Return those of `available` that are meant for a case of `kind` at `site`, default first."""
    names = [name for name in list_methods(kind) if name in available]
    applicable = [name for name in names if import_method_class(name).site in ("", site)]
    default = choose_default_method(kind, site, available)
    return sorted(applicable, key=lambda name: name != default)


def method(name: str, folder: ModelSource | Path | str | None = None) -> Any:
    """Return a `LesionMethod` or `PetCtMethod`. Models in `folder` replace the shipped ones."""
    method_class = import_method_class(name)
    if isinstance(folder, ModelSource):
        return method_class(folder)
    if folder and not is_dir(Path(folder)):
        raise InputError(f"there is no model directory at {folder}")
    return method_class(ModelSource(Path(folder) if folder else None))
