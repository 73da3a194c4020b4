"""Linking for one patient with many studies, and for one with many lesions in each study.

The catalogue is synthetic and has no pixels. Each lesion is in every study under one Tracking UID,
and each study has a radiology report that cites all its lesions. Every fifth study has a biopsy.
"""

from datetime import date, timedelta
from pathlib import Path

from benchmarks.measurement import measure_median_seconds
from benchmarks.scaling.timing import Timings, measure_routes
from dicomnode.indexing.report_intake import ReportIntake
from dicomnode.indexing.report_jobs import link_study
from dicomnode.reports.hl7_reader import read_hl7_message
from dicomnode.search.lesions import iterate_lesions
from dicomnode.storage.cases import list_study_lesions
from tests.labels.catalogue_builder import SERIES_NUMBER, SLICE_COUNT, CatalogueBuilder, Nodule
from tests.labels.hl7_messages import build_pathology, build_radiology, format_pid
from tests.web.servers import run_local_server

STUDY_COUNT, LESION_COUNT = 5, 4  # at the usual size

_PATIENT = format_pid("P1")
_DIAGNOSIS = "Lung, right upper lobe, biopsy: adenocarcinoma."


def measure_at_scale(directory: Path, factor: int) -> Timings:
    yield from _measure_patient(directory / "studies", STUDY_COUNT * factor, LESION_COUNT)
    yield from _measure_patient(directory / "lesions", STUDY_COUNT, LESION_COUNT * factor)


def _measure_patient(directory: Path, study_count: int, lesion_count: int) -> Timings:
    with run_local_server(directory) as server:
        store, size = server.node.store, f"{study_count} studies of {lesion_count} lesions"
        build_patient(CatalogueBuilder(store), study_count, lesion_count)
        intake = ReportIntake(store, "RIS")

        def receive_report(number: int) -> None:
            message = build_pathology(_PATIENT, "20100201", _DIAGNOSIS, number=f"NEW-{number}")
            intake.receive_batch(read_hl7_message(message))

        def link_patient(study_uid: str) -> None:
            with store.write() as txn:
                link_study(txn, study_uid)

        yield f"Linking a new report, {size}", measure_median_seconds(receive_report, range(3))
        yield f"Linking after a study's job, {size}", measure_median_seconds(link_patient, "012")
        yield (
            f"Listing a patient's lesions, {size}",
            measure_median_seconds(lambda _: list(iterate_lesions(store)), range(3)),
        )
        with store.read() as txn:
            entry = list_study_lesions(txn, "0")[0]
        box = ",".join(map(str, (*entry.case.box.low, *entry.case.box.high)))
        routes = {
            f"Console: a track, {size}": f"/api/cases/{entry.id}/track",
            f"Console: a hit's reports, {size}": f"/api/lesion-links?study=0&series=0.1&box={box}",
        }
        yield from measure_routes(server.http, routes)


def build_patient(builder: CatalogueBuilder, study_count: int, lesion_count: int) -> None:
    nodules = [
        Nodule(
            image=2 + 9 * index % (SLICE_COUNT - 2),
            size_mm=6 + index % 7,
            side=("right", "left")[index % 2],
            lobe=("upper", "lower")[index // 2 % 2],
            tracking_uid=f"9.{index}",
            y_mm=20 * index,
        )
        for index in range(lesion_count)
    ]
    text = " ".join(
        f"A {n.size_mm} mm nodule in the {n.side} {n.lobe} lobe "
        f"(series {SERIES_NUMBER}, image {n.image})."
        for n in nodules
    )
    messages = []
    for index in range(study_count):
        day = f"{date(2010, 1, 1) + timedelta(days=91 * index):%Y%m%d}"
        builder.add_study(str(index), *nodules, date=day)
        messages.append(build_radiology(_PATIENT, f"A{index}", text))
        if index % 5 == 0:
            messages.append(build_pathology(_PATIENT, day, _DIAGNOSIS, number=f"S-{index}"))
    batch = read_hl7_message(messages[0])
    batch.reports = [r for message in messages for r in read_hl7_message(message).reports]
    ReportIntake(builder.store, "RIS").receive_batch(batch)
    builder.run_jobs()
