"""Real radiology and pathology reports in each format, each into its own copy of a node.

Every patient gets three radiology reports, of which one is about the stored study, and two
pathology reports. The texts are about other lesions, so most findings go to review.
"""

import csv
import json
import shutil
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from openpyxl import Workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from pydicom import Dataset
from pydicom.uid import BasicTextSRStorage

from benchmarks.measurement import measure_median_seconds, measure_seconds
from benchmarks.scaling.timing import Timings, measure_command, measure_routes, write_table
from dicomnode.dicom.building import add_file_meta, build_dataset
from dicomnode.storage.reports import REPORTS
from dicomnode.synthetic.datasets import SyntheticStudy, derive_uid, save_datasets
from dicomnode.synthetic.messages import build_pathology_message, build_radiology_message
from tests.labels.hl7_messages import connect_mllp
from tests.prerequisites import DATA_DIRECTORY
from tests.running_node import find_free_port
from tests.web.servers import TOKEN, WEB_SETTINGS, WebNode

_KINDS = ("radiology", "radiology", "radiology", "pathology", "pathology")
_COLLECTION_DATE = date(2024, 2, 1)
_WITHOUT_DELIMITERS = str.maketrans("|^~\\&", " " * 5)


class _Report(NamedTuple):
    study: SyntheticStudy  # with the report's own accession number
    kind: str
    text: str


def measure_reports(source: WebNode, directory: Path, studies: Sequence[SyntheticStudy]) -> Timings:
    """`source` holds `studies`, and is not changed."""
    reports, hl7_port = _list_reports(studies), find_free_port()
    messages, size = list(map(_encode_message, reports)), f"{len(reports)} reports"

    def copy_node(name: str) -> WebNode:
        shutil.copytree(source.directory, directory / name)
        settings = f"[hl7]\nport = {hl7_port}"
        return WebNode(directory / name, settings, web=WEB_SETTINGS, workers=2)

    for name, path in _write_files(directory, reports, messages).items():
        node = copy_node(name)
        yield f"`import`, {size} as {name}", measure_command(node, "import", path)
        with node.open_store() as store, store.read() as txn:
            assert REPORTS.count(txn) > 0.9 * len(reports), name
    with copy_node("MLLP") as node:
        with connect_mllp(hl7_port) as client:
            yield f"MLLP, {size}", measure_seconds(lambda: list(map(client.send_message, messages)))
        node.wait_until_idle()
        yield from _measure_review(node, size)
    yield f"`find`, {size}", measure_command(node, "find", "carcinoma")


def _measure_review(node: WebNode, size: str) -> Timings:
    with node.create_client(TOKEN) as web:
        items = web.get("/api/review/reports?limit=5").json()["items"]
        paths = [f"/api/reports/{item['report']}/links/{item['key']}" for item in items]
        routes = {
            f"Console: the findings to review, {size}": "/api/review/reports",
            f"Console: opening a finding, {size}": paths[0],
            f"Console: a word search, {size}": "/api/cases?words=carcinoma",
        }
        yield from measure_routes(web, routes)

        def dismiss_finding(path: str) -> None:
            web.put(path, json={"action": "dismiss"}).raise_for_status()

        yield (
            f"Console: dismissing a finding, {size}",
            measure_median_seconds(dismiss_finding, paths),
        )


def _list_reports(studies: Sequence[SyntheticStudy]) -> list[_Report]:
    texts = {kind: cycle(_read_texts(kind)) for kind in set(_KINDS)}
    return [
        _Report(replace(study, accession=study.accession + "X" * index), kind, next(texts[kind]))
        for study in studies
        for index, kind in enumerate(_KINDS)
    ]


def _read_texts(kind: str) -> list[str]:
    with (DATA_DIRECTORY / "reports" / f"{kind}.csv").open(encoding="utf-8") as file:
        return [row["text"].translate(_WITHOUT_DELIMITERS) for row in csv.DictReader(file)]


def _write_files(
    directory: Path, reports: Sequence[_Report], messages: Sequence[bytes]
) -> dict[str, Path]:
    """Return the path of each format, by its name."""
    names = {"HL7": "r.hl7", "FHIR": "r.ndjson", "CSV": "r.csv", "Excel": "r.xlsx", "SR": "sr"}
    paths = {name: directory / f"input-{file_name}" for name, file_name in names.items()}
    paths["HL7"].write_bytes(b"".join(messages))
    paths["FHIR"].write_text("\n".join(json.dumps(_build_resource(r)) for r in reports))
    rows = [
        {
            "mrn": s.patient_id,
            "accession": s.accession,
            "date": s.date,
            "kind": kind,
            "report text": t,
        }
        for s, kind, t in reports
    ]
    write_table(paths["CSV"], rows)
    workbook = Workbook()
    for cells in (rows[0].keys(), *(row.values() for row in rows)):
        workbook.active.append([ILLEGAL_CHARACTERS_RE.sub(" ", cell) for cell in cells])
    workbook.save(paths["Excel"])
    save_datasets(map(_build_document, reports), paths["SR"])
    return paths


def _encode_message(report: _Report) -> bytes:
    if report.kind == "radiology":
        return build_radiology_message(report.study, report.text).encode()
    return build_pathology_message(report.study, _COLLECTION_DATE, report.text).encode()


def _build_resource(report: _Report) -> dict[str, object]:
    content = b64encode(report.text.encode()).decode()
    return {
        "resourceType": "DiagnosticReport",
        "status": "final",
        "identifier": [{"value": report.study.accession}],
        "category": [{"coding": [{"code": "RAD" if report.kind == "radiology" else "SP"}]}],
        "subject": {"identifier": {"value": report.study.patient_id}},
        "effectiveDateTime": date.fromisoformat(report.study.date).isoformat(),
        "presentedForm": [{"contentType": "text/plain; charset=utf-8", "data": content}],
    }


def _build_document(report: _Report) -> Dataset:
    """Return a text SR. One that is about another examination gets a study of its own."""
    study = report.study
    if study.accession.endswith("X"):
        study = replace(study, uid=derive_uid(study.accession))
    document = study.build_series_header("SR", 500, f"{report.kind} report")
    document.SOPClassUID, document.SOPInstanceUID = BasicTextSRStorage, derive_uid(study.uid, "SR")
    item = build_dataset(RelationshipType="CONTAINS", ValueType="TEXT", TextValue=report.text)
    document.ContentSequence = [item]
    return add_file_meta(document)
