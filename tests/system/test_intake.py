"""Success means that the object is served, and every conflict can be resolved."""

from copy import deepcopy
from unittest.mock import patch

import pytest
from pydicom.encaps import encapsulate
from pydicom.uid import ImplicitVRLittleEndian, RLELossless

from dicomnode.dicom.building import encode_file
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.conflicts import iterate_quarantined
from retrieval import InputError
from tests.indexing.test_arrival import create_rejection_kos
from tests.maintenance.helpers import create_marked_scan


def get_stored_path(hospital, dataset):
    with hospital.node.store.read() as txn:
        return hospital.node.store.files.get_path(
            INSTANCES.require(txn, dataset.SOPInstanceUID).file
        )


def test_a_truncated_file_is_refused_and_the_whole_one_is_stored(hospital):
    study, images, marks = create_marked_scan("truncated")
    with pytest.raises(InputError, match="truncated"):
        hospital.node.receive(encode_file(images[3])[:-300], source="import", live=False)
    assert set(hospital.receive(*images, marks)) == {"stored"}
    assert len(hospital.local.list_lesions(study)) == 1


@pytest.mark.parametrize("damage", ["codestream", "truncation"])
def test_a_decodable_copy_replaces_an_undecodable_one(hospital, damage):
    study, images, marks = create_marked_scan("undecodable")
    broken = deepcopy(images[3])
    if damage == "codestream":
        broken.compress(RLELossless, generate_instance_uid=False)
        broken.PixelData = encapsulate([bytes(70)])
    else:  # as format 1 stored it
        broken.PixelData = broken.PixelData[:100]
    with patch("dicomnode.storage.intake.check_complete_encoding"):
        hospital.receive(*images[:3], broken, *images[4:], marks, source="import")
    assert hospital.list_problems() and not hospital.local.list_lesions(study)
    hospital.receive(images[3], source="web:token@127.0.0.1")
    assert hospital.list_problems() == [] and len(hospital.list_accepted(study)) == 4


@pytest.mark.parametrize("is_recoded", [False, True])
def test_resending_a_corrupt_instance_repairs_it_and_its_lesion(hospital, is_recoded):
    study, images, _ = hospital.add_study("damaged")
    [before], path = hospital.local.list_lesions(study), get_stored_path(hospital, images[3])
    path.write_bytes(path.read_bytes()[:-800] + bytes(800))
    if is_recoded:
        images[3].file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    hospital.receive(images[3], live=False)
    assert get_stored_path(hospital, images[3]).read_bytes() == encode_file(images[3])
    assert hospital.local.list_lesions(study) == [before]
    assert hospital.list_problems() == hospital.run_json("check")["problems"] == []


def test_a_study_returns_after_its_retention_expiry_and_stays_through_a_rebuild(hospital):
    study, images, marks = hospital.add_study("expired")
    note = create_rejection_kos(study, marks, [*images, marks])
    note.ConceptNameCodeSequence[0].CodeValue = "113039"
    hospital.receive(note)
    assert study.uid not in hospital.list_hits(hospital.earlier[0])
    assert set(hospital.receive(*images, marks)) == {"stored"}
    assert study.uid in hospital.list_hits(hospital.earlier[0])
    hospital.run("check", "--rebuild")
    assert study.uid in hospital.list_hits(hospital.earlier[0])


@pytest.mark.parametrize("title", ["113001", "113037", "113038"])
def test_storing_a_rejected_object_fails_with_the_cause(hospital, title):
    study, images, marks = hospital.add_study("rejected")
    note = create_rejection_kos(study, marks, images)
    note.ConceptNameCodeSequence[0].CodeValue = title
    hospital.node.receive(
        encode_file(note), source="PACS", live=True
    )  # and do not wait for its job
    with pytest.raises(InputError, match=f"rejection note {note.SOPInstanceUID}"):
        hospital.receive(images[0])


@pytest.mark.parametrize("decision", ["accept", "discard"])
@pytest.mark.parametrize("keyword", ["PixelData", "SeriesInstanceUID", "StudyInstanceUID"])
def test_a_conflict_is_one_problem_and_can_be_resolved(hospital, keyword, decision):
    _, images, _ = hospital.add_study("conflict")
    changed = deepcopy(images)
    for image in changed:
        setattr(image, keyword, image.PixelData[::-1] if keyword == "PixelData" else "1.2.3")
    hospital.receive(*changed, live=False)
    [problem], [conflict] = hospital.list_problems(), hospital.list_conflicts()
    assert f"and {len(images) - 1} more" in problem and conflict.id in problem
    hospital.run("conflicts", decision, conflict.id)
    hospital.wait_until_idle()
    expected = changed if decision == "accept" else images
    assert [get_stored_path(hospital, i).read_bytes() for i in images] == [
        *map(encode_file, expected)
    ]
    assert hospital.list_conflicts() == hospital.run_json("check")["problems"] == []


def test_a_merge_does_not_scan_the_quarantine_once_for_each_image(hospital):
    _, images, _ = hospital.add_study("merged")
    for image in images:
        image.PatientID = "NEW"
    with patch(
        "dicomnode.indexing.quarantine_job.iterate_quarantined", wraps=iterate_quarantined
    ) as scans:
        hospital.receive(*images, live=False)
    assert scans.call_count == 1
