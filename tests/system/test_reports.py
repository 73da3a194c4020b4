"""Reports in a serving node: every route in, the hits, exclusion, `forget`, repair and backup."""

import shutil
from copy import deepcopy
from io import BytesIO

import numpy as np
import pytest
from matplotlib.figure import Figure
from pydicom import Dataset, uid

from dicomnode.labels import link_review
from dicomnode.storage import format_2, report_links
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.detections import DETECTIONS
from dicomnode.storage.outcomes import OUTCOMES
from dicomnode.storage.reports import REPORTS, REPORTS_BY_KEY
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series, save_datasets
from retrieval import Volume
from tests.labels.hl7_messages import (
    build_merge,
    build_pathology,
    build_radiology,
    connect_mllp,
    format_pid,
    format_segment,
)
from tests.maintenance.helpers import (
    InProcessService,
    create_marked_scan,
    is_idle,
    run_json_command,
)
from tests.maintenance.test_forget import find_files_containing
from tests.network.helpers import format_peer_settings
from tests.orthanc import Orthanc
from tests.ports import find_free_port
from tests.prerequisites import require_data
from tests.running_node import get_private_value

OUTCOME_KEYS = 0x2A, 0x2B, 0x2C
SCAN_DATE, COLLECTED = "20240101", "20240201"
CANCER = "Lung, biopsy: Adenocarcinoma."
ADENOCARCINOMA = {"term": "Adenocarcinoma", "class": "malignant", "basis": "pathology"}


class ReportNode(InProcessService):
    def __init__(self, directory, extra_settings="", **options):
        self.hl7_port = find_free_port()
        super().__init__(directory, f"[hl7]\nport = {self.hl7_port}\n{extra_settings}", **options)

    def add_study(self, name, **fields):
        scan = create_marked_scan(name, date=SCAN_DATE, **fields)
        self.add_scans(scan)
        return scan

    def send_messages(self, *messages):
        with connect_mllp(self.hl7_port) as client:
            assert {client.send_message(message)["MSA"][1] for message in messages} == {"AA"}
        self.wait_until(is_idle)

    def run_json(self, *arguments, **options):
        return run_json_command(self.config, *arguments, **options)

    def get_outcome(self, study):
        [lesion] = self.run_json("lesions", "--study", study.uid)["lesions"]
        return lesion["outcome"]

    def count_reports(self):
        return self.run_json("status")["reports"]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with ReportNode(tmp_path_factory.mktemp("reports")) as running:
        running.query_study, *_ = running.add_study("query")
        yield running


def build_document(marks, sop_class_uid, title):
    """Return an instance in a new series of the study of `marks`, without content."""
    document = deepcopy(marks)
    for keyword in ("ContentSequence", "ContentTemplateSequence", "PreliminaryFlag"):
        document.pop(keyword, None)
    document.SOPClassUID = document.file_meta.MediaStorageSOPClassUID = sop_class_uid
    document.SOPInstanceUID = document.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid()
    document.SeriesInstanceUID, document.CompletionFlag = uid.generate_uid(), "COMPLETE"
    concept = document.ConceptNameCodeSequence[0]
    concept.CodeValue, concept.CodingSchemeDesignator, concept.CodeMeaning = "1", "99TEST", title
    return document


def build_text_report(marks, text):
    document = build_document(marks, uid.BasicTextSRStorage, "Radiology report")
    item = Dataset()
    item.RelationshipType, item.ValueType, item.TextValue = "CONTAINS", "TEXT", text
    document.ContentSequence = [item]
    return document


def build_pdf_report(marks, text):
    document = build_document(marks, uid.EncapsulatedPDFStorage, "Pathology report")
    figure, content = Figure(), BytesIO()
    figure.text(0, 0.5, text)
    figure.savefig(content, format="pdf")
    document.Modality, document.EncapsulatedDocument = "DOC", content.getvalue()
    return document


def test_hits_show_and_are_filtered_by_their_outcome(node, tmp_path):
    studies = [node.add_study(f"hit {number}")[0] for number in range(4)]
    texts = CANCER, "Lung, biopsy: Non-diagnostic sample."
    node.send_messages(
        *(
            build_pathology(format_pid(s.patient_id), COLLECTED, t)
            for s, t in zip(studies, texts, strict=False)
        )
    )
    [lesion] = node.run_json("lesions", "--study", studies[2].uid)["lesions"]
    path = tmp_path / "labels.csv"
    path.write_text(f"lesion,diagnosis\n{lesion['uid']},hamartoma according to Dr Quimby\n")
    node.run_json("label", path)
    assert node.get_outcome(studies[0]) == ADENOCARCINOMA
    assert node.get_outcome(studies[1])["class"] == "indeterminate"
    hits = node.run_json("similar", node.query_study.uid, "--known-outcome", "--count", 100)["hits"]
    outcomes = {hit["study"]: hit["outcome"] for hit in hits if hit["study"] in str(studies)}
    hamartoma = {"term": "Hamartoma", "class": "benign", "basis": "manual"}
    assert outcomes == {studies[0].uid: ADENOCARCINOMA, studies[2].uid: hamartoma}
    [hit] = node.local.search_similar(node.query_study.uid, label="*quimby").hits
    assert hit.card_label.text == "Hamartoma"
    assert studies[0].uid in node.local.find_hit_studies(node.query_study.uid, label="adenoc*")
    responses, _ = node.find_similar(node.query_study.uid, count=100, known_outcome="YES")
    by_study = {
        r.StudyInstanceUID: [get_private_value(r, n) for n in OUTCOME_KEYS] for r in responses
    }
    assert by_study.keys() == {hit["study"] for hit in hits}
    assert by_study[studies[0].uid] == ["Adenocarcinoma", "MALIGNANT", "PATHOLOGY"]


def test_dicom_reports_are_read(node):
    study, _, marks = node.add_study("dicom")
    text_report = build_text_report(marks, "A 10 mm lung nodule on image 3.")
    node.local.send(text_report, build_pdf_report(marks, f"Final diagnosis: {CANCER}"))
    assert node.get_outcome(study) == ADENOCARCINOMA
    with node.node.store.read() as txn:
        links = report_links.list_lesion_links(txn, node.local.list_lesions(study)[0])
    assert sorted(bool(link.mention) for link in links) == [False, True]
    corrupt = build_pdf_report(marks, "")
    corrupt.EncapsulatedDocument = b"%PDF-1.4 cut off"
    node.local.send(corrupt)
    assert len(node.local.list_problems(corrupt.SOPInstanceUID)) == 1


def test_backfill_reads_reports_and_so_do_an_upgrade_and_a_new_vocabulary(tmp_path):
    study, images, marks = create_marked_scan("backfilled", date=SCAN_DATE)
    documents = (
        build_text_report(marks, "No effusion."),
        build_pdf_report(marks, "Diagnosis: Lung, biopsy: Quagga."),
    )
    with Orthanc(tmp_path / "orthanc", {"DICOMNODE": 1}) as pacs:
        pacs.upload(*images, marks, *documents)
        with ReportNode(tmp_path / "node", format_peer_settings("PACS", pacs.port)) as served:
            served.run_json("backfill", "PACS", "--from", "2024-01", "--to", "2024-01")
            served.wait_until(is_idle)
            assert served.count_reports() == 2
            assert served.get_outcome(study)["class"] == "indeterminate"
            with served.node.store.write() as txn:  # as if 0.1.0 had stored them
                for document in documents:
                    report_links.remove_instance_report(txn, document.SOPInstanceUID)
                format_2.migrate_tables(served.node.store, txn)
            served.wait_until(is_idle)
            assert served.count_reports() == 2
    (served.directory / "site.toml").write_text('[diagnoses.Hamartoma]\nphrases = ["quagga"]')
    served.config.write_text(f'{served.config.read_text()}[reports]\nvocabulary = "site.toml"')
    with served:
        served.wait_until(
            lambda txn: "Hamartoma" in (r.outcome.term for r in OUTCOMES.get(txn, study.uid) or ())
        )


def test_a_mention_goes_to_review_once_detection_has_found_nothing(tmp_path):
    study = SyntheticStudy.from_name("no lung")
    volume = Volume(
        np.zeros((30, 16, 16), "i2"), [[0, 0, 12, 0], [0, 12, 0, 0], [4, 0, 0, 0], [0, 0, 0, 1]]
    )
    text = "A 12 mm liver lesion on image 3."
    with ReportNode(tmp_path, detection=True) as served:
        served.send_messages(build_radiology(format_pid(study.patient_id), study.accession, text))
        served.local.send(*build_ct_series(volume, study))
        with served.node.store.read() as txn:
            assert DETECTIONS.has(txn, study.uid) and report_links.REVIEW_QUEUE.count(txn) == 1


def test_import_takes_report_files_beside_dicom(node, tmp_path):
    study, images, marks = create_marked_scan("import", date=SCAN_DATE)
    save_datasets([*images, marks], tmp_path)
    (tmp_path / "export.csv").write_text(
        f'MRN,Report type,Date,Report text\n{study.patient_id},Pathology,2024-02-01,"{CANCER}"\n'
        "P2,Pathology,yesterday,Hamartoma\n"
    )
    result = node.run_json("import", tmp_path)
    assert (result["stored"], result["reports"]["stored"]) == (len(images) + 1, 1)
    assert [line.split(": ")[1] for line in result["skipped"]] == ["row 3"]
    assert node.get_outcome(study) == ADENOCARCINOMA
    samples = require_data("reports/hl7"), require_data("reports/fhir")
    first, second = (node.run_json("import", *samples) for _ in range(2))
    assert second["reports"]["repeats"] >= first["reports"]["stored"] > 30
    assert (second["reports"]["stored"], first["failed"]) == (0, [])


def test_a_merge_moves_studies_and_admits_late_images_with_the_former_id(node):
    study, images, marks = create_marked_scan("merged", date=SCAN_DATE)
    node.local.send(*images[:3])
    pid = format_pid("SURVIVOR")
    node.send_messages(build_merge(study.patient_id, pid), build_pathology(pid, COLLECTED, CANCER))
    assert set(node.local.send(*images[3:], marks)) == {"stored"}
    with node.node.store.read() as txn:
        assert STUDIES.require(txn, study.uid).patient[0] == "SURVIVOR"
    assert node.get_outcome(study) == ADENOCARCINOMA
    assert not node.local.list_problems(study.uid)


def test_an_exclusion_holds_for_reports_and_follows_a_merge(node):
    study, *_ = node.add_study("opted out")
    node.run_json("exclude", "add", "--patient", "OPTED-OUT")
    node.run_json("exclude", "add", "--patient", "BANNED-1", "--never-stored")
    count = node.count_reports()
    node.send_messages(
        build_merge("OPTED-OUT", format_pid(study.patient_id)),
        build_merge("BANNED-1", format_pid("BANNED-2", "Banning^Bea")),
        *(build_pathology(format_pid(f"BANNED-{n}"), COLLECTED, CANCER) for n in (1, 2)),
    )
    assert node.count_reports() == count
    assert study.uid not in node.local.find_hit_studies(node.query_study.uid, count=100)
    assert not find_files_containing(node.data, [b"BANNED-", b"Banning"])


def test_a_confidentiality_flag_in_a_report_keeps_its_patient_out_of_the_hits(node):
    flagged, unflagged = (node.add_study(name)[0] for name in ("protected", "unprotected"))
    for study, value in ((flagged, "Y"), (unflagged, "N")):
        segments = f"{format_pid(study.patient_id)}\r{format_segment('PD1', {12: value})}"
        node.send_messages(build_radiology(segments, study.accession, "No change."))
    hit_uids = node.local.find_hit_studies(node.query_study.uid, count=100)
    assert (flagged.uid in hit_uids, unflagged.uid in hit_uids) == (False, True)


def test_forget_leaves_no_trace_of_a_report(node, tmp_path):
    study, _, marks = node.add_study("forgotten")
    pid, word = format_pid(study.patient_id, "Quaggamann^Quentin"), "zebrafinch"
    messages = [
        build_radiology(pid, study.accession, f"A 40 mm {word} liver mass on image 2."),
        build_pathology(pid, COLLECTED, f"{CANCER} {word}", "P"),
        build_pathology(format_pid("FORMER-77"), COLLECTED, f"Lung, {word}: Adenocarcinoma."),
        build_pathology(format_pid("LONER-5"), COLLECTED, f"{CANCER} {word}"),
        build_merge("FORMER-77", pid),
    ]
    count = node.count_reports()
    node.send_messages(*messages)
    node.local.send(build_text_report(marks, f"A {word} nodule of 10 mm."))
    (path := tmp_path / "labels.csv").write_text(f"mrn,accession,diagnosis\nLONER-5,NEW,{word}\n")
    assert node.run_json("label", path)["kept"] == 1
    assert node.get_outcome(study) == ADENOCARCINOMA
    traces = [t.encode() for t in (word, "FORMER-77", "LONER-5", "uaggamann", study.patient_id)]
    assert "catalogue" in find_files_containing(node.data, traces[:1])

    result = node.run_json("forget", "--patient", study.patient_id, "--patient", "LONER-5")

    assert (result["reports"], result["review_reports"]) == (5, [])
    node.send_messages(*messages)
    assert node.count_reports() == count
    assert find_files_containing(node.data, traces) == set()
    assert find_files_containing(node.data, [study.uid.encode()]) == {"audit"}


def test_forgetting_one_of_two_candidates_does_not_link_the_other(node):
    kept, erased = (node.add_study(name, patient="Twice")[0] for name in ("kept", "erased"))
    pid = format_pid(kept.patient_id)
    radiology = build_radiology(pid, erased.accession, "A 10 mm okapi nodule on image 3.")
    node.send_messages(radiology, build_pathology(pid, COLLECTED, CANCER))
    assert node.run_json("forget", "--study", erased.uid)["reports"] == 1
    node.send_messages(radiology)
    assert not find_files_containing(node.data, [b"okapi"])
    with node.node.store.read() as txn:
        [link] = report_links.list_study_links(txn, kept.uid)
    assert (link.state, node.get_outcome(kept)) == ("review", None)
    assert node.run_json("forget", "--report", link.report_id)["reports"] == 1


def test_a_rebuild_and_a_backup_keep_reports_decisions_and_merges(tmp_path):
    def read_state(served):
        with served.node.store.read() as txn:
            links = [link for row in report_links.LINKS.values(txn) for link in row]
            patient_id = STUDIES.require(txn, study.uid).patient[0]
            reports = list(REPORTS.values(txn))
        return served.get_outcome(study), patient_id, reports, [(k.state, k.actor) for k in links]

    with ReportNode(tmp_path / "old") as old:
        study, _, marks = old.add_study("rebuilt")
        pid = format_pid("NEW")
        old.send_messages(
            build_merge(study.patient_id, pid), build_pathology(pid, "20290101", CANCER)
        )
        old.local.send(build_text_report(marks, "A 10 mm lung nodule on image 3."))
        lesion = old.local.list_lesions(study)[0]
        with old.node.store.write() as txn:
            [key] = report_links.REVIEW_QUEUE.values(txn)
            link_review.link_to_lesion(txn, link_review.require_link(txn, *key), lesion, "ann")
        expected = read_state(old)
        assert expected[:2] == (ADENOCARCINOMA, "NEW")
        old.run_json("backup", tmp_path / "backup")
    new = ReportNode(tmp_path / "new")
    shutil.copytree(tmp_path / "backup", new.data)
    with new:
        with new.node.store.write() as txn:
            REPORTS_BY_KEY.clear(txn)
        assert "cannot be found" in str(new.run_json("check", exit_code=1))
        new.run_json("check", "--repair")
        new.wait_until(is_idle)
        assert read_state(new) == expected
        new.run_json("check")
