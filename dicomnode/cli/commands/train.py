from pathlib import Path
from typing import Annotated

import typer

from dicomnode.cli import research
from dicomnode.cli.environment import load_node_settings, require_directory
from dicomnode.cli.options import JsonOption
from dicomnode.cli.output import print_json, print_lines, show_progress
from retrieval.errors import InputError
from retrieval.paths import exists


def command(
    manifest: research.ManifestArgument = None,
    method: research.MethodsOption = None,
    pairs: research.PairsOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the models in this directory.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Give the models to this node.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Keep a model even if it is worse, or untested.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Fit models to labelled cases, and keep those that are no worse on unseen patients."""
    from dicomnode.research.collection import parse_method_names
    from dicomnode.research.training import train_methods

    requested_methods = parse_method_names(method or [])
    if bool(out) == bool(config):
        raise InputError("say where the models go: either --out DIR, or --config FILE for a node")
    models_directory = out or load_node_settings(config).data / "models"
    if exists(models_directory):
        require_directory(models_directory)

    with show_progress(transient=True) as progress:
        cases = research.load_labelled_cases(manifest, pairs, config, requested_methods, progress)
        names = cases.select_methods(requested_methods)
        outcomes = train_methods(models_directory, cases, names, force=force, progress=progress)

    reindex = bool(config) and any(outcome.files for outcome in outcomes)
    if json:
        methods = {outcome.name: outcome.to_json() for outcome in outcomes}
        print_json({"methods": methods, "reindex": reindex, "notes": cases.notes})
        return
    print_lines([cases, *cases.notes])
    for outcome in outcomes:
        print_lines(["", *outcome.format_lines()])
    if reindex:
        print_lines(["", f"To put them to use, run: dicomnode reindex --config {config}"])
