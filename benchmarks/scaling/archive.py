"""Commands and routes on an archive of real lung nodules, each a patient's CT with a mark."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from pydicom import Dataset
from pydicom.uid import generate_uid

from benchmarks.copies import NODULES_DIRECTORY, copy_series, iterate_nodules
from benchmarks.measurement import measure_seconds
from benchmarks.scaling.reports import measure_reports
from benchmarks.scaling.timing import Timings, measure_command, measure_routes, write_table
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series, save_datasets
from dicomnode.synthetic.reports import build_report
from retrieval import Box
from tests.running_node import run_cli
from tests.web.servers import TOKEN, WEB_SETTINGS, WebNode

STUDY_COUNT, SLICE_COUNT, ROW_COUNT = 10, 100, 5_000  # at the usual size


def measure_at_scale(directory: Path, factor: int) -> Timings:
    studies = _write_archive(directory, STUDY_COUNT * factor)
    node = WebNode(directory / "node", web=WEB_SETTINGS, workers=2)
    yield from _measure_imports(node, directory, len(studies))
    yield from measure_reports(node, directory, studies)
    yield from _measure_commands(node, directory, studies, ROW_COUNT * factor)
    with node:
        yield from _measure_routes(node, len(studies), SLICE_COUNT * factor)


def _write_archive(directory: Path, count: int) -> list[SyntheticStudy]:
    """Write the studies, and the same lesions as a NIfTI manifest and as a table of calipers."""
    studies, rows, calipers = [], [], []
    for number, (row, ct, box) in enumerate(islice(iterate_nodules(), count)):
        studies.append(SyntheticStudy.from_name(f"N{number}"))
        images = build_ct_series(ct, studies[-1])
        mark = build_report(images, box, finding="Nodule")
        save_datasets([*images, mark], directory / "archive" / str(number))
        rows.append(row | {"image": NODULES_DIRECTORY / row["image"]})
        calipers.append(_create_caliper(images[len(images) // 2], box))
    write_table(directory / "cases.csv", rows)
    write_table(directory / "calipers.csv", calipers)
    return studies


def _create_caliper(image: Dataset, box: Box) -> dict[str, object]:
    y_mm, z_mm = box.centre[1], image.ImagePositionPatient[2]
    ends = {"x1": box.low[0], "y1": y_mm, "z1": z_mm, "x2": box.high[0], "y2": y_mm, "z2": z_mm}
    return {"image_uid": image.SOPInstanceUID, **ends}


def _measure_imports(node: WebNode, directory: Path, count: int) -> Timings:
    archive, cases, size = directory / "archive", directory / "cases.csv", f"{count} studies"
    other = WebNode(directory / "other", workers=2)
    yield f"`inspect`, {size}", measure_seconds(lambda: run_cli("inspect", archive))
    yield f"`evaluate`, {count} lesions", measure_seconds(lambda: run_cli("evaluate", cases))
    yield f"`import`, {size}", measure_command(node, "import", archive)
    steps = {
        f"`backfill --survey`, {size}": ("backfill", archive, "--survey"),
        f"`backfill`, {size}": ("backfill", archive),
        f"`import`, {count} calipers": ("import", directory / "calipers.csv"),
        f"`import --collection`, {count} lesions": ("import", cases, "--collection", "LIDC"),
    }
    for work, arguments in steps.items():
        yield work, measure_command(other, *arguments)


def _measure_commands(
    node: WebNode, directory: Path, studies: Sequence[SyntheticStudy], row_count: int
) -> Timings:
    """The tables name every study, or one patient in ten, and many that are not stored."""
    unknown, size = [f"X{number}" for number in range(row_count)], f"{len(studies)} studies"
    accessions = [*(study.accession for study in studies), *unknown][:row_count]
    labels = [{"accession": accession, "label": "benign"} for accession in accessions]
    patient_ids = [*(study.patient_id for study in studies[::10]), *unknown][:row_count]
    opt_outs = write_table(directory / "opt-outs.csv", [{"mrn": mrn} for mrn in patient_ids])
    steps = {
        f"`label`, {row_count:,} rows": ("label", write_table(directory / "labels.csv", labels)),
        f"`exclude sync`, {row_count:,} patients": ("exclude", "sync", opt_outs),
        f"`exclude list`, {row_count:,} patients": ("exclude", "list"),
        f"`similar`, {row_count:,} patients excluded": ("similar", studies[1].uid),
        f"`lesions`, {size}": ("lesions",),
        f"`export`, {size}": ("export", directory / "export"),
        f"`train`, {len(studies)} lesions": ("train", directory / "cases.csv", "--force"),
        f"`reindex`, {size}": ("reindex",),
        f"`check`, {size}": ("check",),
        f"`backup`, {size}": ("backup", directory / "backup"),
        f"`forget`, one of {size}": ("forget", "--study", studies[2].uid),
    }
    for work, arguments in steps.items():
        yield work, measure_command(node, *arguments)


def _measure_routes(node: WebNode, study_count: int, slice_count: int) -> Timings:
    image = copy_series("ct/nlst-sybil/ct", node.directory / "ct", generate_uid(), slice_count)
    node.send(node.directory / "ct", "-xt")
    node.wait_until_idle()
    series = f"/dicom-web/studies/{image.StudyInstanceUID}/series/{image.SeriesInstanceUID}"
    instance, size = f"{series}/instances/{image.SOPInstanceUID}", f"{slice_count:,} slices"
    routes = {
        f"QIDO-RS, {study_count} studies": "/dicom-web/studies",
        f"WADO-RS metadata, {size}": f"{series}/metadata",
        f"WADO-RS series, {size}": series,
        f"WADO-RS frame, one of {size}": f"{instance}/frames/1",
        f"WADO-RS rendered, one of {size}": f"{instance}/rendered",
        f"Console: a search among {study_count} studies": "/api/studies?q=SYN",
        f"Console: opening a study of {size}": f"/api/studies/{image.StudyInstanceUID}",
        f"Console: one of {size}": f"/api/series/{image.SeriesInstanceUID}/slices/9",
        "Console: the exclusion list": "/api/admin/exclusions",
    }
    with node.create_client(TOKEN) as web:
        yield from measure_routes(web, routes)
