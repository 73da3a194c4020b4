"""The options and the case loading that `evaluate` and `train` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dicomnode.cli.environment import open_node_store
from retrieval.errors import InputError
from retrieval.progress import ProgressCallback

if TYPE_CHECKING:
    from dicomnode.research.collection import CaseCollection


ManifestArgument = Annotated[
    Path | None,
    typer.Argument(
        metavar="[MANIFEST]",
        help="CSV or Excel, one case a row: patient, and either image and x_min to z_max, or ct "
        "and pet; with a label, ratings or --pairs. [default: the labelled cases of the node]",
    ),
]
MethodsOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="One or more, or 'all'. [default: comb,nodule or hsm]"),
]
PairsOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Judged pairs: a, b, and score (0 to 100) or similar."),
]


def load_labelled_cases(
    manifest: Path | None,
    pairs: Path | None,
    config: Path | None,
    requested_methods: list[str],
    progress: ProgressCallback,
) -> CaseCollection:
    """Return the cases of `manifest`, or without one those of the node that `config` names."""
    from dicomnode.research.manifest import read_manifest
    from dicomnode.research.stored_cases import load_stored_cases
    from retrieval.table import METHODS

    if manifest and config:
        with open_node_store(config) as store:
            return read_manifest(manifest, pairs, progress, store)
    if manifest:
        return read_manifest(manifest, pairs, progress)
    if pairs or not config:
        raise InputError("give a MANIFEST, or else --config FILE alone for a node's own cases")
    kind = next((METHODS[name].kind for name in requested_methods if name in METHODS), None)
    with open_node_store(config) as store:
        return load_stored_cases(store, kind, progress)
