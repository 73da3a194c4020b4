import pytest

from dicomnode.indexing import report_extraction
from dicomnode.indexing.report_import import import_report_files
from dicomnode.indexing.report_intake import ReportIntake
from dicomnode.labels import report_findings
from dicomnode.storage.report_links import EXTRACTIONS, LINKS
from dicomnode.storage.reports import VOCABULARY
from tests.labels.catalogue_builder import Nodule
from tests.labels.hl7_messages import build_merge, build_pathology, build_radiology, format_pid

EXTENSION = """
[diagnoses."Site carcinoma"]
class = "malignant"
phrases = ["site tumour"]
"""


@pytest.mark.parametrize("uses_workers", [False, True])
def test_workers_extract_what_linking_would(archive, tmp_path, monkeypatch, uses_workers):
    with archive.store.write() as txn:
        VOCABULARY.put(txn, "extension", EXTENSION)
    archive.add_study("1", Nodule(), patient_id="P1")
    archive.add_study("2", Nodule(score=0.9), patient_id="P2")
    biopsy = "Lung, right upper lobe, biopsy: {}.".format
    messages = [
        build_pathology(format_pid("UNKNOWN"), "20240201", biopsy("adenocarcinoma")),
        build_pathology(format_pid("P1"), "20240201", biopsy("site tumour")),
        build_merge("FORMER", format_pid("OTHER")),  # ends a batch
        build_radiology(format_pid("P2"), "A9", "A 30 mm mass in the left lower lobe."),
        build_radiology(format_pid("P2"), "A2", "A 12 mm nodule in the right upper lobe."),
        build_pathology(format_pid("P2"), "20240201", biopsy("hamartoma")),
    ]
    (path := tmp_path / "reports.hl7").write_bytes(b"".join(messages))
    if uses_workers:
        monkeypatch.setattr(report_extraction, "MIN_REPORT_COUNT", 1)
        monkeypatch.delattr(report_findings, "extract_findings")

    intake = ReportIntake(archive.store, "import")
    updates = []
    assert import_report_files(intake, [path], "", lambda *update: updates.append(update)) == []
    assert updates == [("Reading reports", 0, 1), ("Reading reports", 1, 1)]
    archive.run_jobs()

    assert intake.outcomes == {"stored": 5, "merged": 1}
    assert archive.get_terms("1") == {20: "Site carcinoma"}
    assert archive.get_terms("2") == {20: "Hamartoma"}
    with archive.store.read() as txn:
        assert EXTRACTIONS.count(txn) == LINKS.count(txn) == 3
        assert VOCABULARY.has(txn, "version")
