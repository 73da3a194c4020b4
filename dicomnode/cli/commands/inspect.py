from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from dicomnode.cli.options import JsonOption
from dicomnode.cli.output import print_json, print_line, print_lines, print_table, show_progress
from retrieval.errors import InputError
from retrieval.paths import is_dir


def command(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or directories.")],
    png: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the lesions and each CT here.")
    ] = None,
    vocabulary: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A site's own phrases for reports.")
    ] = None,
    detect: Annotated[
        bool, typer.Option("--detect", help="Also detect lung nodules and FDG-avid foci.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show how DICOM files and reports are understood, storing nothing."""
    from contextlib import closing

    from dicomnode.inspection.inspector import inspect_paths
    from dicomnode.jobs.worker_pool import WorkerPool

    if png and not is_dir(png.parent):
        raise InputError(f"no such directory: {png.parent}")
    with closing(WorkerPool(1)) as workers:
        with show_progress(transient=True, terminal_only=True) as progress:
            report = inspect_paths(paths, workers, progress, vocabulary, detect)
        (print_json if as_json else _print_report)(report.to_json())
        if png:
            from dicomnode.inspection.contact_sheet import draw_inspection_sheet

            workers.call(draw_inspection_sheet, report).save(png, "PNG")


def _print_report(report: dict[str, Any]) -> None:
    volumes, pairs, lesions, problems = (
        report[key] for key in ("volumes", "pairs", "lesions", "problems")
    )
    numbers = {(item["series"], item["phase"]): n for n, item in enumerate(volumes, start=1)}
    if volumes:
        header = ("Volume", "Modality", "Shape", "Voxel (mm)", "Values", "Description", "Series")
        print_table(header, ((n, *_format_volume_row(v)) for n, v in enumerate(volumes, start=1)))
        print_line()
    if lesions:
        rows = (
            (n, numbers[lesion["series"], lesion["phase"]], *_format_lesion_row(lesion))
            for n, lesion in enumerate(lesions, start=1)
        )
        box_header = "Box (mm: x, y, z low, then high)"
        print_table(("Lesion", "Volume", box_header, "Finding", "Source", "Site"), rows)
        print_line()
    if detections := report.get("detections"):
        rows = (
            (n, numbers[item["series"], item["phase"]], *_format_detection_row(item))
            for n, item in enumerate(detections, start=1)
        )
        print_table(("Detection", "Volume", "Box (mm)", "Score", "Site", "SUVmax"), rows)
        print_line()
    if report["reports"]:
        from dicomnode.inspection.reports import iterate_report_rows

        report_header = ("Report", "Kind", "Status", "Site", "Lesion or diagnosis")
        print_table(report_header, iterate_report_rows(report["reports"]))
        print_line()
    paired = [
        f"the PET of volume {numbers[item['pet_series'], item['pet_phase']]} goes with "
        f"the CT of volume {numbers[item['ct_series'], item['ct_phase']]}"
        for item in pairs
    ]
    for title, lines in (("Pairs", paired), ("Notes", report["notes"]), ("Problems", problems)):
        if lines:
            print_lines([f"{title}:", *(f"  {line}" for line in lines), ""])
    print_line(f"Volumes: {len(volumes)}. Lesions: {len(lesions)}. Problems: {len(problems)}.")


def _format_detection_row(detection: dict[str, Any]) -> tuple[str, ...]:
    site = " ".join(filter(None, (detection[key] for key in ("site", "side", "lobe"))))
    box, score = _join_numbers(detection["box"], " ", ".1f"), f"{detection['score']:.2f}"
    return box, score, site, str(detection["suv_max"] or "")


def _format_lesion_row(lesion: dict[str, Any]) -> tuple[str, ...]:
    source = "model-made" if (lesion["finding_source"] or lesion["source"]) == "model" else "reader"
    return _join_numbers(lesion["box"], " ", ".1f"), lesion["finding"], source, lesion["site"]


def _format_volume_row(volume: dict[str, Any]) -> tuple[str, ...]:
    format_spec = ".0f" if volume["modality"] == "CT" else ".2f"
    extremes = (volume["min"], volume["max"])
    return (
        f"{volume['modality']} {volume['tracer']}",
        _join_numbers(volume["shape"], " × ", "d"),
        _join_numbers(volume["spacing_mm"], " × ", ".3g"),
        "unknown"
        if None in extremes
        else f"{_join_numbers(extremes, ' to ', format_spec)} {volume['units']}",
        volume["description"],
        volume["series"],
    )


def _join_numbers(numbers: Iterable[float], separator: str, format_spec: str) -> str:
    return separator.join(format(number, format_spec) for number in numbers)
