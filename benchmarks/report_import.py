"""`dicomnode import` of real pathology reports as HL7 messages, each linked to a stored lesion.

The 403 texts are repeated, and nothing is cached by text. The time includes the start of the worker
processes that extract the findings, and not that of the command.
"""

import csv
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks.measurement import Measurement, measure_seconds
from dicomnode.indexing.report_import import import_report_files
from dicomnode.indexing.report_intake import ReportIntake
from dicomnode.storage.migrations import open_store
from tests.labels.catalogue_builder import CatalogueBuilder, Nodule
from tests.labels.hl7_messages import build_pathology, format_pid
from tests.prerequisites import DATA_DIRECTORY

REPORT_COUNTS = 1000, 4000

_WITHOUT_DELIMITERS = str.maketrans("|^~\\&\r\n", " " * 7)


def run_benchmark() -> list[Measurement]:
    """Return the wall-clock seconds per report, with and without a study of each patient."""
    with (DATA_DIRECTORY / "reports" / "pathology.csv").open(encoding="utf-8") as file:
        texts = [row["text"].translate(_WITHOUT_DELIMITERS) for row in csv.DictReader(file)]
    rows = []
    for count in REPORT_COUNTS:
        messages = (
            build_pathology(format_pid(f"P{number}"), "20240201", texts[number % len(texts)])
            for number in range(count)
        )
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory) / "reports.hl7").write_bytes(b"".join(messages))
            rows.append(_measure_import(path, "of a patient with no study", count, study_count=0))
            rows.append(_measure_import(path, "that is read and linked", count, count))
    return rows


def _measure_import(path: Path, name: str, report_count: int, study_count: int) -> Measurement:
    with open_store(path.with_name(f"data-{study_count}")) as store:
        builder = CatalogueBuilder(store)
        with patch("tests.labels.catalogue_builder.SLICE_COUNT", 2):  # pathology cites no image
            for number in range(study_count):
                builder.add_study(str(number), Nodule(), patient_id=f"P{number}")
        intake = ReportIntake(store, "import")
        seconds = measure_seconds(lambda: import_report_files(intake, [path], ""))
    assert intake.outcomes["stored"] == report_count
    note = f"{report_count / seconds:,.0f} a second, of {report_count:,}"
    return Measurement(
        f"Import of a report {name}", seconds / report_count, target="2 ms", note=note
    )
