"""Prints an answer, and saves its objects and pictures."""

import re
from pathlib import Path

from dicomnode.cli.output import print_line, print_table, show_progress
from dicomnode.dicom.files import read_dicom_file
from dicomnode.dicom.provenance import MEASUREMENT_CLASSES, is_answer_object
from dicomnode.models import DISCLAIMER, Answer
from dicomnode.node import Node
from dicomnode.rendering import track_wording, wording
from dicomnode.search.answer_objects import render_instance
from dicomnode.storage.answers import iterate_virtual_instances
from retrieval.errors import InputError
from retrieval.paths import is_file
from retrieval.progress import track_items


def print_answer(answer: Answer) -> None:
    facts = [wording.format_subject(answer), wording.format_measurements(answer.query)]
    if answer.query.kind == "lesion":
        facts += [wording.format_appearance(answer.query), wording.format_site(answer.query)]
    print_line(f"{', '.join(filter(None, facts))}, by {answer.method.upper()}")
    if answer.query.kind == "lesion" and not answer.query.measurements:
        print_line(wording.format_measurement_note(answer.query))
    if comparison := track_wording.format_answer_comparison(answer):
        print_line(comparison)
    header = "Rank", "Distance", "Closeness", "Measure", "Site", "Source", "Label", "Case", "Study"
    rows = [
        (
            hit.rank,
            f"{hit.distance:.3f}",
            wording.format_closeness(hit),
            wording.format_measurements(hit.case),
            wording.format_site(hit.case),
            wording.format_source(hit.case),
            wording.format_outcome(hit.outcome) if hit.outcome else wording.format_label(hit.label),
            hit.case_code,
            hit.case.study_uid,
        )
        for hit in answer.hits
    ]
    if rows:
        print_table(header, rows)
    for hit in answer.hits:
        if hit.later_scans:
            print_line(f"Rank {hit.rank}, {track_wording.format_later_scans(hit)}")
    if caution := wording.format_caution(answer):
        print_line(wording.capitalize_first(caution))
    print_line(DISCLAIMER)


def save_answer_objects(
    node: Node, answer: Answer, output_directory: Path, *, with_measurements: bool = False
) -> None:
    """Write `answer.dcm`, `summary.dcm`, and `card-N.dcm` and `hit-N.dcm` for each rank.

    `with_measurements` adds `sr.dcm` and `seg.dcm`, if the query lesion has an outline.
    An earlier answer's files are deleted, or they would pass for the last ranks of this one.
    """
    output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for path in output_directory.iterdir():
        if re.fullmatch(r"((card|hit)-[0-9]+|sr|seg)\.dcm", path.name) and _is_generated_file(path):
            path.unlink()
    instances = [
        instance
        for instance in iterate_virtual_instances(answer)
        if with_measurements or instance.kind not in MEASUREMENT_CLASSES
    ]
    with show_progress(transient=True, terminal_only=True) as progress:
        for instance in track_items(instances, "Saving", progress):
            rank = f"-{instance.hit.rank:0{len(str(len(answer.hits)))}}" if instance.hit else ""
            path = output_directory / f"{instance.kind}{rank}.dcm"
            path.write_bytes(render_instance(node, instance))


def _is_generated_file(path: Path) -> bool:
    try:
        return is_file(path) and is_answer_object(read_dicom_file(path, stop_before_pixels=True))
    except InputError:
        return False
