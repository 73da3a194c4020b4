from pathlib import Path
from typing import Annotated

import typer

from dicomnode.cli import research
from dicomnode.cli.environment import load_node_settings, require_directory
from dicomnode.cli.options import JsonOption
from dicomnode.cli.output import print_json, print_line, print_lines, print_table, show_progress
from retrieval.errors import InputError
from retrieval.paths import is_dir, iterate_files


def command(
    manifest: research.ManifestArgument = None,
    method: research.MethodsOption = None,
    pairs: research.PairsOption = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write HTML with curves and pictures.")
    ] = None,
    jitter: Annotated[
        float,
        typer.Option(metavar="SHARE", help="Also score with box faces moved by up to, say, 0.15."),
    ] = 0.0,
    models: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Use these models before the shipped ones.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use the models of this node.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Score methods on labelled cases, beside chance."""
    from dicomnode.research import evaluation
    from dicomnode.research.collection import MAX_JITTER, parse_method_names
    from retrieval.model import ModelSource

    requested_methods = parse_method_names(method or [])
    if not 0 <= jitter <= MAX_JITTER:
        raise InputError(f"--jitter is a share of a box's width, from 0 to {MAX_JITTER}")
    if report and (is_dir(report) or report.suffix.lower() not in (".html", ".htm")):
        raise InputError("--report needs the name of a file that ends in .html")
    if report:
        require_directory(report.parent)
    if models and config:
        raise InputError("give --models or --config, not both")
    if models and not any(iterate_files(require_directory(models), ".npz", depth=0)):
        raise InputError(f"{models} holds no models; `dicomnode train --out` writes them")
    models_directory = load_node_settings(config).data / "models" if config else models

    with show_progress(transient=True) as progress:
        cases = research.load_labelled_cases(manifest, pairs, config, requested_methods, progress)
        names = cases.select_methods(requested_methods)
        method_results = evaluation.evaluate_methods(
            cases, names, ModelSource(models_directory), jitter=jitter, progress=progress
        )
        if report:
            from dicomnode.research.report import render_report

            report.write_text(
                render_report(cases, method_results, jitter, progress), encoding="utf-8"
            )

    if json:
        methods = {
            result.name: {
                **evaluation.serialize_measures(result.measures),
                "how": result.model_note,
                "jittered": result.jittered and evaluation.serialize_measures(result.jittered),
            }
            for result in method_results
        }
        counts = {"cases": len(cases.cases), "patients": cases.truth.count_patients()}
        print_json({**counts, "truth": cases.truth.kind, "methods": methods, "notes": cases.notes})
        return
    print_line(cases)
    print_line()
    print_table(*evaluation.format_table(method_results, jitter))
    print_line()
    print_lines(evaluation.format_legend(cases))
    print_lines(f"{r.title}: {r.model_note}." for r in method_results[1:])
    if report:
        print_line(f"Report: {report}")
