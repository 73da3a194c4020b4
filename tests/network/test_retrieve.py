"""C-MOVE and C-GET of received objects."""

import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate, get_frame
from pynetdicom import build_role, evt

from dicomnode.network.c_store import build_send_contexts
from dicomnode.network.negotiation import PATIENT_GET, STORAGE_CLASSES, STUDY_GET, STUDY_MOVE
from dicomnode.search.outgoing import OutgoingInstance
from tests.network.helpers import (
    create_identifier,
    create_images,
    format_peer_settings,
    run_storage_scp,
)
from tests.orthanc import Orthanc
from tests.ports import find_free_port


def create_study_identifier(objects):
    return create_identifier(StudyInstanceUID=objects[0].StudyInstanceUID)


def send_move(node, identifier, destination="SINK"):
    with node.associate(STUDY_MOVE) as association:
        return list(association.send_c_move(identifier, destination, STUDY_MOVE))[-1]


def send_get(node, identifier, model=STUDY_GET, classes=(uid.CTImageStorage,), **options):
    received = []
    options = {"ext_neg": [build_role(sop_class, scp_role=True) for sop_class in classes]} | options
    handlers = [(evt.EVT_C_STORE, lambda event: received.append(event.dataset) or 0)]
    with node.associate(model, *classes, evt_handlers=handlers, **options) as association:
        return received, list(association.send_c_get(identifier, model))[-1][0]


def create_compressed_study():
    objects = create_images("a", count=3, size=64)
    objects[1].SOPClassUID = uid.PositronEmissionTomographyImageStorage
    pixels = [instance.pixel_array for instance in objects[:2]]
    for instance in objects[:2]:
        instance.compress(uid.JPEG2000Lossless, generate_instance_uid=False)
    objects[2].SOPClassUID = uid.KeyObjectSelectionDocumentStorage
    del objects[2].PixelData
    return objects, pixels


def test_a_move_to_a_peer_that_takes_only_implicit_vr_is_decompressed(start_node, tmp_path):
    port, output_directory = find_free_port(), tmp_path / "moved"
    output_directory.mkdir()
    node = start_node(more=format_peer_settings("MOVESCU", port))
    objects, pixels = create_compressed_study()
    node.store_datasets(objects)
    study = [
        "-k",
        "QueryRetrieveLevel=STUDY",
        "-k",
        f"StudyInstanceUID={objects[0].StudyInstanceUID}",
    ]
    node.run_dcmtk("movescu", "-S", "+P", port, "+xi", "-od", output_directory, *study)
    moved = sorted(
        map(dcmread, output_directory.iterdir()), key=lambda instance: instance.InstanceNumber
    )
    assert [instance.SOPInstanceUID for instance in moved] == [
        instance.SOPInstanceUID for instance in objects
    ]
    assert {instance.file_meta.TransferSyntaxUID for instance in moved} == {
        uid.ImplicitVRLittleEndian
    }
    assert np.array_equal([instance.pixel_array for instance in moved[:2]], pixels)
    assert '"action": "retrieve", "to": "MOVESCU"' in node.read_audit_log()


def test_a_move_to_orthanc_leaves_the_objects_compressed(start_node, tmp_path):
    with Orthanc(tmp_path / "orthanc", {"DICOMNODE": 1}) as pacs:
        node = start_node(
            more=format_peer_settings("PACS", pacs.port) + format_peer_settings("VIEWER")
        )
        objects, _ = create_compressed_study()
        node.store_datasets(objects)
        status, _ = send_move(node, create_study_identifier(objects), "PACS")
        assert (status.Status, status.NumberOfCompletedSuboperations) == (0, 3)
        moved = sorted(pacs.list_instances(), key=lambda instance: instance.InstanceNumber)
    assert [instance.get("PixelData") for instance in moved] == [
        instance.get("PixelData") for instance in objects
    ]


def test_at_most_128_contexts_are_proposed_and_every_class_has_one():
    classes = sorted(STORAGE_CLASSES)[:100]
    proposed = build_send_contexts(
        OutgoingInstance("1", sop_class, uid.JPEG2000, "2", bytes) for sop_class in classes
    )
    assert len(proposed) == 128
    assert [c.abstract_syntax for c in proposed if len(c.transfer_syntax) == 2] == classes


def test_a_move_that_cannot_start_has_an_error_comment(start_node):
    node = start_node(
        more=format_peer_settings("VIEWER") + format_peer_settings("DOWN", find_free_port())
    )
    node.store_datasets(objects := create_images("a"))
    for title, code, error_message in [
        ("NOBODY", 0xA801, "NOBODY is not among"),
        ("VIEWER", 0xA801, "VIEWER has no port"),
        ("DOWN", 0xA702, "DOWN is down"),
    ]:
        status, _ = send_move(node, create_study_identifier(objects), title)
        assert (status.Status, status.ErrorComment[: len(error_message)]) == (code, error_message)


def test_objects_that_fail_are_listed_and_the_others_arrive(start_node):
    objects = create_images("a", count=4, size=64)
    refused, truncated, lost, valid = objects
    truncated.compress(uid.JPEGLSLossless, generate_instance_uid=False)
    truncated.PixelData = encapsulate([get_frame(truncated.PixelData, 0)[:500]])

    def get_status(event):
        return 0xA700 if event.request.AffectedSOPInstanceUID == refused.SOPInstanceUID else 0

    with run_storage_scp(get_status=get_status) as (port, received):
        node = start_node(more=format_peer_settings("VIEWER") + format_peer_settings("SINK", port))
        node.store_datasets(objects)
        node.node.store.files.remove(node.get_instances()[lost.SOPInstanceUID].file)
        status, failed = send_move(node, create_study_identifier(objects))
    assert (status.Status, status.NumberOfCompletedSuboperations) == (0xB000, 1)
    assert "A700" in status.ErrorComment
    assert failed.FailedSOPInstanceUIDList == [instance.SOPInstanceUID for instance in objects[:3]]
    assert (received[-1].SOPInstanceUID, received[-1].originator) == (
        valid.SOPInstanceUID,
        "VIEWER",
    )


def test_a_get_takes_the_unique_keys_of_each_level(node):
    first, second = create_images("a", patient="p"), create_images("a", patient="p", number=2)
    node.store_datasets([*first, *second, *create_images("b", patient="p"), *create_images("c")])
    study = {"StudyInstanceUID": first[0].StudyInstanceUID}
    uids = [first[0].SOPInstanceUID, second[1].SOPInstanceUID]
    assert len(send_get(node, create_identifier("PATIENT", PatientID="SYN-p"), PATIENT_GET)[0]) == 6
    assert len(send_get(node, create_identifier(**study, PatientName="ignored"))[0]) == 4
    assert (
        send_get(
            node,
            create_identifier("SERIES", **study, SeriesInstanceUID=second[0].SeriesInstanceUID),
        )[0]
        == second
    )
    assert [
        instance.SOPInstanceUID
        for instance in send_get(node, create_identifier("IMAGE", SOPInstanceUID=uids))[0]
    ] == uids


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize(
    ("identifier", "error_message"),
    [
        ({"StudyInstanceUID": "1.2.3"}, "nothing is stored under that StudyInstanceUID"),
        ({"StudyInstanceUID": ""}, "StudyInstanceUID must be given, without wildcards"),
        ({"level": "PATIENT", "PatientID": "*"}, "PatientID must be given, without wildcards"),
    ],
)
def test_a_get_that_names_nothing_stored_sends_nothing_and_says_so(node, identifier, error_message):
    node.store_datasets(create_images("a"))
    received, status = send_get(node, create_identifier(**identifier))
    assert (received, status.Status, status.ErrorComment) == ([], 0xC000, error_message)


def test_a_get_without_role_selection_is_served(node, monkeypatch):
    node.store_datasets(objects := create_images("a"))
    # Such viewers take the objects all the same, which pynetdicom must be talked into.
    monkeypatch.setattr("pynetdicom.presentation.PresentationContext.as_scp", True)
    received, status = send_get(node, create_study_identifier(objects), ext_neg=[])
    assert (received, status.Status) == (objects, 0)


def test_a_get_without_a_storage_context_names_the_class(node):
    node.store_datasets(objects := create_images("a"))
    _, status = send_get(node, create_study_identifier(objects), classes=())
    assert (status.Status, status.ErrorComment) == (
        0xA702,
        "VIEWER does not accept CT Image Storage",
    )


def test_a_cancel_ends_a_get_after_the_object_in_flight(node):
    node.store_datasets(objects := create_images("a", count=5))

    def cancel(event):
        event.assoc.send_c_cancel(1, query_model=STUDY_GET)
        return 0

    options = {
        "ext_neg": [build_role(uid.CTImageStorage, scp_role=True)],
        "evt_handlers": [(evt.EVT_C_STORE, cancel)],
    }
    with node.associate(STUDY_GET, uid.CTImageStorage, **options) as association:
        status, _ = list(association.send_c_get(create_study_identifier(objects), STUDY_GET))[-1]
    assert (status.Status, status.NumberOfRemainingSuboperations) == (0xFE00, 4)
