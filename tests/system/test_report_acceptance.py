"""An unmarked real CT, its report and its pathology give another patient's card its diagnosis."""

from copy import deepcopy
from itertools import permutations

import pytest
from pydicom import dcmread
from pydicom.uid import generate_uid

from dicomnode.dicom.files import find_dicom_files
from dicomnode.routing import listing
from dicomnode.synthetic.reports import build_report
from tests.labels.hl7_messages import build_pathology, build_radiology, connect_mllp, format_pid
from tests.maintenance.helpers import InProcessService, is_idle, run_json_command
from tests.network.helpers import format_peer_settings
from tests.orthanc import Orthanc
from tests.ports import find_free_port
from tests.prerequisites import require_data
from tests.routing.helpers import create_modalities, filter_answer_instances, format_rule
from tests.web.console_page import NLST_NODULE

SLAB_MM = 110  # around the nodule, to save time
DIAGNOSES = (
    *("Adenocarcinoma", "Squamous cell carcinoma", "Hamartoma"),
    *("Small cell carcinoma", "Typical carcinoid", "Granuloma"),
)


def get_distance_mm(image):
    return abs(image.ImagePositionPatient[2] - NLST_NODULE.centre[2])


@pytest.fixture(scope="module")
def real_images():
    datasets = map(dcmread, find_dicom_files([require_data("ct/nlst-sybil")]))
    return [d for d in datasets if d.Modality == "CT" and get_distance_mm(d) <= SLAB_MM / 2]


def copy_as_patient(images, patient_id):
    """Return the same pixels as a new study of `patient_id`, which is its accession number too."""
    shared = {"PatientID": patient_id, "AccessionNumber": patient_id, "StudyDate": "20240101"}
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        shared[keyword] = generate_uid()
    copies = deepcopy(images)
    for image in copies:
        image.update(shared)
        image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = generate_uid()
    return copies


def test_reports_give_a_card_its_diagnosis_in_every_order(tmp_path, real_images):
    pacs, hl7_port = Orthanc(tmp_path / "orthanc"), find_free_port()
    settings = f"[hl7]\nport = {hl7_port}\n" + format_peer_settings("PACS", pacs.port)
    rule = format_rule("PACS", "known_outcome = true\ncount = 10", min_closeness=None)
    node = InProcessService(
        tmp_path / "node", settings + rule, 'methods = ["nodule"]\n', detection=True
    )
    pacs.modalities = create_modalities(node.port)
    central = min(real_images, key=get_distance_mm)
    citation = f"series {central.SeriesNumber}, image {central.InstanceNumber}"
    findings = f"FINDINGS: A 20 mm nodule in the left upper lobe ({citation}). No pleural effusion."

    def send_step(step):
        if isinstance(step, bytes):
            with connect_mllp(hl7_port) as client:
                assert client.send_message(step)["MSA"][1] == "AA"
        else:
            pacs.call_rest("/modalities/DICOMNODE/store", pacs.upload(*step))

    with pacs, node:
        steps_by_patient, expected_terms = [], {}
        for number, order in enumerate(permutations(range(3))):
            patient_id, diagnosis = f"PATIENT-{number}", DIAGNOSES[number]
            pid, images = format_pid(patient_id), copy_as_patient(real_images, patient_id)
            pathology = build_pathology(
                pid, "20240215", f"Lung, left upper lobe, biopsy: {diagnosis}."
            )
            steps = images, build_radiology(pid, patient_id, findings), pathology
            steps_by_patient.append([steps[index] for index in order])
            expected_terms[images[0].StudyInstanceUID] = diagnosis
        for stage in zip(*steps_by_patient, strict=True):
            for step in stage:
                send_step(step)
            node.wait_until(is_idle, 280)
        lesions = run_json_command(node.config, "lesions")["lesions"]
        confirmed = [lesion for lesion in lesions if lesion["confirmed"]]
        assert {
            lesion["study"]: lesion["outcome"]["term"] for lesion in confirmed
        } == expected_terms
        assert {(c["source"], c["outcome"]["basis"]) for c in confirmed} == {
            ("report", "pathology")
        }
        assert len(confirmed) == len(expected_terms)
        with node.node.store.read() as txn:
            assert listing.list_outbox_rows(txn) == []

        images = copy_as_patient(real_images, "NEW-PATIENT")
        send_step([*images, build_report(images, NLST_NODULE, as_line=True, site="")])
        node.wait_until(lambda txn: [r.state for r in listing.list_outbox_rows(txn)] == ["sent"])
        filed = filter_answer_instances(pacs.list_instances(images[0].StudyInstanceUID))

    comments = [instance.ImageComments for instance in filed if instance.SeriesNumber == 9002]
    assert len(comments) == len(DIAGNOSES)
    assert all(any(diagnosis in comment for comment in comments) for diagnosis in DIAGNOSES)
    assert not any("PATIENT-" in str(instance) for instance in filed)
    assert "PATIENT-" not in str(list(node.node.store.audit.iterate_records()))
