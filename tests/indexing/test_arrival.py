"""Instances arrive in any order, more than once, and sometimes conflict with each other."""

import random
from copy import deepcopy
from io import BytesIO

import pytest
from pydicom import dcmread
from pydicom.encaps import encapsulate, generate_frames
from pydicom.uid import ImplicitVRLittleEndian, RLELossless

from dicomnode.dicom.building import build_dataset, encode_file
from dicomnode.dicom.provenance import KOS_CLASS
from dicomnode.maintenance.status import get_status
from dicomnode.node import Node
from dicomnode.rendering.content import build_sop_reference
from dicomnode.search.answer_objects import render_instance
from dicomnode.storage.answers import iterate_virtual_instances
from dicomnode.storage.catalogue import INSTANCES, STUDIES
from dicomnode.synthetic.datasets import derive_uid
from dicomnode.synthetic.reports import build_report, get_tracking_uid
from retrieval import InputError
from tests.annotations.drawing import REPLACED, add_predecessor
from tests.local_node import LocalNode, create_marked_study, create_settings, start_local_node


def get_stored_path(node, image):
    with node.store.read() as txn:
        return node.store.files.get_path(INSTANCES.require(txn, image.SOPInstanceUID).file)


def create_evidence(study, images):
    series = build_dataset(
        SeriesInstanceUID=images[0].SeriesInstanceUID,
        ReferencedSOPSequence=[
            build_sop_reference(image.SOPClassUID, image.SOPInstanceUID) for image in images
        ],
    )
    return [build_dataset(StudyInstanceUID=study.uid, ReferencedSeriesSequence=[series])]


def create_rejection_kos(study, template, objects):
    note = deepcopy(template)
    note.SOPClassUID = note.file_meta.MediaStorageSOPClassUID = KOS_CLASS
    note.SOPInstanceUID, note.SeriesInstanceUID = (
        derive_uid(study.uid, "no"),
        derive_uid(study.uid, "nos"),
    )
    code = build_dataset(CodeValue="113037", CodingSchemeDesignator="DCM", CodeMeaning="Rejected")
    note.Modality, note.ConceptNameCodeSequence, note.ContentSequence = "KO", [code], []
    note.CurrentRequestedProcedureEvidenceSequence = create_evidence(study, objects)
    return note


@pytest.mark.parametrize("seed", range(4))
def test_any_order_with_pauses_and_duplicates_gives_the_same_lesion(node, seed):
    reference_study, *_ = node.add_marked_study(f"plain{seed}", look=3)
    study, images, marks, _ = create_marked_study(f"shuffled{seed}", look=3)
    objects = [*images, marks, *images[:3]]
    random.Random(seed).shuffle(objects)
    for start in range(0, len(objects), 6):
        node.send(*objects[start : start + 6])
    [hit] = node.search_similar(
        marks.SOPInstanceUID, keys={"StudyInstanceUID": reference_study.uid}
    ).hits
    assert hit.distance == 0
    assert not node.list_problems(marks.SOPInstanceUID, images[0].SeriesInstanceUID, study.uid)


def test_sending_twice_changes_nothing(node):
    study, images, marks, _ = node.add_marked_study("twice")
    before, lesions = get_status(node.store), node.list_lesions(study)
    modified_ns = get_stored_path(node, images[0]).stat().st_mtime_ns
    assert set(node.send(*images, marks, settle=False)) == {"repeat"}
    assert (get_status(node.store), node.list_lesions(study)) == (before, lesions)
    assert get_stored_path(node, images[0]).stat().st_mtime_ns == modified_ns


@pytest.mark.parametrize("syntax", [ImplicitVRLittleEndian, RLELossless])
def test_same_image_in_another_encoding_is_a_duplicate(node, syntax):
    _, images, _, _ = node.add_marked_study(f"recoded{syntax}")
    original_path, duplicate = get_stored_path(node, images[0]), deepcopy(images[0])
    if syntax.is_compressed:
        duplicate.compress(syntax, generate_instance_uid=False)
    duplicate.file_meta.TransferSyntaxUID = syntax
    node.send(duplicate, source="OTHER")
    assert not node.list_problems(duplicate.SOPInstanceUID)
    assert get_stored_path(node, duplicate) == original_path
    assert len(list(original_path.parent.iterdir())) == len(images) + 1


@pytest.mark.parametrize(
    ("change", "source", "expected_message"),
    [
        ({"SeriesInstanceUID": "1.2.3"}, "PACS", "another series"),
        ({"PixelData": None}, "PACS", "other content"),
        ({"PatientID": "someone else"}, "OTHER", "changed header"),
        ({"PatientID": "someone else", "SOPInstanceUID": "1.2.4"}, "PACS", "another PatientID"),
        ({"StudyInstanceUID": "1.2.5", "SOPInstanceUID": "1.2.6"}, "PACS", "another study"),
    ],
)
def test_conflicting_instance_is_quarantined_and_replaces_nothing(
    node, change, source, expected_message
):
    study, images, _, _ = node.add_marked_study(expected_message)
    lesions, conflicting = node.list_lesions(study), deepcopy(images[4])
    for keyword, value in change.items():
        setattr(conflicting, keyword, value or bytes(len(conflicting.PixelData)))
    assert node.send(conflicting, source=source) == ["aside"]
    [problem] = node.list_problems(f"{conflicting.SOPInstanceUID}:")
    assert expected_message in problem
    assert "someone else" not in problem
    assert get_stored_path(node, images[4]).read_bytes() == encode_file(images[4])
    assert node.list_lesions(study) == lesions
    assert encode_file(conflicting) in [
        path.read_bytes() for path in node.store.files.objects_directory.rglob("*.dcm")
    ]


def test_patient_merge_from_the_first_sender_is_applied_and_audited(node):
    other, *_ = node.add_marked_study("survivor")
    study, images, marks, _ = node.add_marked_study("merged")
    assert other.uid in node.find_hit_studies(study.uid, count=1000)
    for image in images:
        image.PatientID = other.patient_id
    node.send(*images)
    assert other.uid not in node.find_hit_studies(study.uid, count=1000)
    assert get_stored_path(node, images[0]).read_bytes() == encode_file(images[0])
    assert len(list(get_stored_path(node, marks).parent.iterdir())) == len(images) + 1
    log = "".join(path.read_text() for path in node.store.audit.directory.iterdir())
    assert log.count(f'"correct", "study": "{study.uid}"') == len(images)
    assert other.patient_id not in log


def test_a_mark_waits_visibly_for_its_images_across_a_restart(tmp_path):
    study, images, marks, _ = create_marked_study("early")
    with start_local_node(tmp_path) as node:
        node.send(marks)
        [problem] = node.list_problems(marks.SOPInstanceUID)
        assert images[0].SeriesInstanceUID in problem
        with pytest.raises(InputError, match="waits for series"):
            node.search_similar(marks.SOPInstanceUID)
    with Node(create_settings(tmp_path)) as stopped:
        LocalNode(stopped).send(*images, settle=False)
        assert get_status(stopped.store).pending == 1
    with start_local_node(tmp_path) as node:
        assert node.search_similar(get_tracking_uid(marks)).query.study_uid == study.uid
        assert (get_status(node.store).problems, get_status(node.store).waiting) == ([], 0)


def test_the_patient_is_the_images_and_not_the_reports(node):
    earlier, *_ = node.add_marked_study("earlier", patient="one")
    study, images, marks, _ = create_marked_study("anonymous report", patient="one")
    marks.PatientID = marks.PatientName = ""
    node.send(marks)
    node.send(*images)
    with node.store.read() as txn:
        assert STUDIES.require(txn, study.uid).patient == (study.patient_id, "")
    assert earlier.uid not in node.find_hit_studies(marks.SOPInstanceUID, count=1000)


def test_an_answer_carries_the_studys_patient_id_where_the_marked_image_has_none(node):
    study, images, marks, _ = create_marked_study("blank images")
    for image in images[1:]:
        image.PatientID = ""
    node.send(*images, marks)
    instance, *_ = iterate_virtual_instances(node.search_similar(marks.SOPInstanceUID, count=1))
    rendered = dcmread(BytesIO(render_instance(node.node, instance)))
    assert (rendered.StudyInstanceUID, rendered.PatientID) == (study.uid, study.patient_id)


def test_mark_stored_in_another_study_is_assigned_to_its_images(node):
    study, images, marks, _ = create_marked_study("prior")
    marks.StudyInstanceUID = derive_uid("the current study")
    node.send(marks)
    node.send(*images)
    assert node.search_similar(marks.SOPInstanceUID).query.study_uid == study.uid
    assert not node.list_problems(marks.SOPInstanceUID)


def test_resaved_report_adds_no_lesion_and_a_correction_replaces_it(node):
    study, images, first, box = node.add_marked_study("resaved")
    second = build_report(images, box, number=101)
    node.send(second)
    [lesion] = node.list_lesions(study)
    assert {get_tracking_uid(first), get_tracking_uid(second)} <= set(lesion.mark_uids)
    third = build_report(images, box.padded(-4), number=102)
    for predecessor in (first, second):
        add_predecessor(third, predecessor, REPLACED)
    node.send(third)
    [lesion] = node.list_lesions(study)
    assert lesion.case.box.widths[0] == pytest.approx(box.widths[0] - 8, abs=0.1)
    assert node.search_similar(first.SOPInstanceUID).query == lesion.case


@pytest.mark.parametrize("when", ["before", "after"])
def test_rejected_images_leave_the_search_even_if_sent_again(node, when):
    query_study, *_ = node.add_marked_study(f"asker {when}")
    study, images, marks, _ = create_marked_study(f"rejected {when}")
    note = create_rejection_kos(study, marks, images)
    for batch in ([note], [*images, marks])[:: 1 if when == "before" else -1]:
        node.send(*batch, live=False)  # as a backfill fetches them
    with pytest.raises(InputError, match="withdrawn by rejection note"):
        node.send(*images)
    node.send(*images, live=False)
    assert study.uid not in node.find_hit_studies(query_study.uid, count=1000)
    assert not node.list_problems(marks.SOPInstanceUID, study.uid)


def test_missing_slice_through_a_lesion_is_a_problem_until_it_arrives(node):
    study, images, marks, _ = create_marked_study("gap")
    middle = images.pop(len(images) // 2)
    node.send(*images, marks)
    assert not node.list_lesions(study)
    assert any("missing" in line for line in node.list_problems(middle.SeriesInstanceUID))
    node.send(middle)
    assert len(node.list_lesions(study)) == 1
    assert not node.list_problems(middle.SeriesInstanceUID, marks.SOPInstanceUID)


def test_truncated_image_is_a_problem_and_blocks_nothing_else(node):
    study, images, marks, _ = create_marked_study("cut")
    middle = images[len(images) // 2]
    middle.compress(RLELossless, generate_instance_uid=False)
    middle.PixelData = encapsulate([next(generate_frames(middle.PixelData))[:100]])
    node.send(*images, marks)
    assert not node.list_lesions(study)
    assert node.list_problems(middle.SOPInstanceUID)
    assert node.list_lesions(node.add_marked_study("after the cut")[0])


@pytest.mark.parametrize("keyword", ["StudyInstanceUID", "SeriesInstanceUID"])
def test_an_object_without_its_uids_is_refused(node, keyword):
    image = create_marked_study("nameless")[1][0]
    setattr(image, keyword, "")
    with pytest.raises(InputError, match=keyword):
        node.send(image)
    with pytest.raises(InputError):
        node.node.receive(b"\0" * 128 + b"DICM" + b"\xff" * 99, source="PACS", live=True)


@pytest.mark.filterwarnings("ignore:.*(exceeds the maximum|Invalid value)")
def test_invalid_uids_never_become_paths_and_long_values_stay_distinct(node):
    uids = ["../../../escape", "1." * 300 + "1", "1." * 300 + "2"]
    for value in uids:
        image = create_marked_study(value[-9:] + str(len(value)))[1][0]
        image.StudyInstanceUID, image.PatientID = value, "9" * 600
        node.send(image)
        assert (
            get_stored_path(node, image)
            .resolve()
            .is_relative_to(node.store.files.objects_directory)
        )
    with node.store.read() as txn:
        assert [STUDIES.require(txn, value).uid for value in uids] == uids


def test_a_study_gets_its_patient_though_its_first_image_names_none(node):
    study, images, marks, _ = create_marked_study("nameless at first", 61)
    images[0].PatientID = ""
    node.send(*images, marks)
    with node.store.read() as txn:
        assert STUDIES.require(txn, study.uid).patient[0] == study.patient_id
