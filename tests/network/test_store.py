import errno
import os
import re
import socket
import subprocess
from copy import deepcopy

import numpy as np
import pytest
from pydicom import dcmread, uid
from pynetdicom import AE
from pynetdicom.dsutils import split_dataset

from dicomnode.dicom.sop_classes import CT_FOR_PROCESSING_CLASSES
from dicomnode.imaging.series import assemble_series
from dicomnode.synthetic.datasets import save_datasets
from tests.imaging.phantoms import list_problems, set_attributes
from tests.network.helpers import InProcessNode, create_images
from tests.orthanc import Orthanc
from tests.prerequisites import require_program
from tests.running_node import run_dcmtk

# The DCMTK command that encodes a file, and the option with which storescu proposes the result.
ENCODINGS = {
    uid.ExplicitVRLittleEndian: (["dcmconv", "+te"], "-x="),
    uid.ImplicitVRLittleEndian: (["dcmconv", "+ti"], "-x="),
    uid.ExplicitVRBigEndian: (["dcmconv", "+tb"], "-xb"),
    uid.JPEGLosslessSV1: (["dcmcjpeg"], "-xs"),
    uid.JPEGLSLossless: (["dcmcjpls"], "-xt"),
    uid.RLELossless: (["dcmcrle"], "-xr"),
    uid.JPEG2000Lossless: (None, "-xv"),
    uid.JPEGBaseline8Bit: (["dcmcjpeg", "+eb", "+un"], "-xy"),
}


def read_dataset_bytes(path):
    return path.read_bytes()[split_dataset(path)[1] :]


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory):
    with InProcessNode(tmp_path_factory.mktemp("node")) as node:
        yield node


@pytest.mark.parametrize("syntax", ENCODINGS, ids=lambda syntax: syntax.keyword)
def test_an_image_is_stored_unchanged_and_decompressed_on_retrieval(shared_node, tmp_path, syntax):
    command, proposal = ENCODINGS[syntax]
    image = create_images(syntax, size=64)[0]
    pixels = image.pixel_array
    if not command:
        image.compress(syntax, generate_instance_uid=False)
    (path,) = save_datasets([image], tmp_path)
    if command:
        run_dcmtk(*command, path, path)
    shared_node.send(path, proposal)
    stored = shared_node.get_instances()[image.SOPInstanceUID]
    assert (stored.transfer_syntax_uid, stored.source) == (syntax, "STORESCU")
    assert read_dataset_bytes(
        shared_node.node.store.files.get_path(stored.file)
    ) == read_dataset_bytes(path)

    (fetched,) = map(dcmread, shared_node.get(image.StudyInstanceUID))
    assert fetched.file_meta.TransferSyntaxUID == uid.ExplicitVRLittleEndian
    assert fetched.SOPInstanceUID == image.SOPInstanceUID
    if syntax == uid.JPEGBaseline8Bit:
        assert (fetched.LossyImageCompression, fetched.pixel_array.shape) == ("01", pixels.shape)
    else:
        assert np.array_equal(fetched.pixel_array, pixels)


def test_a_forwarded_study_may_hold_any_standard_class(node, tmp_path):
    retired_ultrasound = "1.2.840.10008.5.1.4.1.1.6"
    classes = [uid.XRayRadiationDoseSRStorage, uid.EncapsulatedPDFStorage, uid.MRImageStorage]
    objects = create_images("a", count=5, size=64)
    for instance, sop_class in zip(objects, [*classes, retired_ultrasound], strict=False):
        instance.SOPClassUID = sop_class
    objects[-1].compress(uid.JPEG2000Lossless, generate_instance_uid=False)
    with Orthanc(tmp_path / "orthanc", {"DICOMNODE": node.port}) as pacs:
        pacs.call_rest("/modalities/DICOMNODE/store", pacs.upload(*objects))
    assert {
        (instance.sop_class_uid, instance.transfer_syntax_uid)
        for instance in node.get_instances().values()
    } == {(instance.SOPClassUID, instance.file_meta.TransferSyntaxUID) for instance in objects}


@pytest.mark.parametrize(
    ("offered", "expected"),
    [
        ([uid.JPEGExtended12Bit, uid.ExplicitVRLittleEndian], uid.ExplicitVRLittleEndian),
        ([uid.JPEG2000, uid.ImplicitVRLittleEndian], uid.ImplicitVRLittleEndian),
        ([uid.JPEGBaseline8Bit, uid.ExplicitVRBigEndian], uid.ExplicitVRBigEndian),
        ([uid.HTJ2K, uid.JPEGLSLossless, uid.ExplicitVRLittleEndian], uid.JPEGLSLossless),
        ([uid.MPEG4HP41, uid.JPEGLSNearLossless, uid.JPEG2000], uid.JPEGLSNearLossless),
    ],
    ids=lambda value: getattr(value, "keyword", None) or value[0].keyword,
)
def test_a_lossy_syntax_is_accepted_only_if_no_lossless_one_is_offered(
    shared_node, offered, expected
):
    entity = AE("PACS")
    entity.add_requested_context(uid.CTImageStorage, offered)
    association = entity.associate("127.0.0.1", shared_node.port)
    [context] = association.accepted_contexts
    association.release()
    assert context.transfer_syntax == [expected]


@pytest.mark.parametrize("sop_class", sorted(CT_FOR_PROCESSING_CLASSES))
def test_a_ct_for_processing_is_stored_and_not_indexed(shared_node, sop_class):
    series = set_attributes(create_images(sop_class, count=3), SOPClassUID=sop_class)
    entity = AE("PACS")
    entity.add_requested_context(sop_class, uid.ExplicitVRLittleEndian)
    association = entity.associate("127.0.0.1", shared_node.port)
    statuses = [association.send_c_store(image).Status for image in series]
    association.release()
    assert statuses == [0, 0, 0]
    assert shared_node.get_instances()[series[0].SOPInstanceUID].sop_class_uid == sop_class
    assert (assemble_series(series).stacks, list_problems(series)) == ((), [])


def test_two_hundred_small_images_round_trip(node):
    series = create_images("a", count=200, size=4)
    node.send(series)
    assert len(node.get(series[0].StudyInstanceUID)) == 200


@pytest.mark.skipif(not hasattr(socket, "TCP_QUICKACK"), reason="needs Linux")
def test_neither_side_is_left_waiting_for_a_delayed_acknowledgement(node, tmp_path, monkeypatch):
    options = set()
    original = socket.socket.setsockopt
    monkeypatch.setattr(
        socket.socket, "setsockopt", lambda s, *args: options.add(args) or original(s, *args)
    )
    with_nagle = os.environ | {"TCP_NODELAY": "0"}
    command = [
        require_program("storescu"),
        "127.0.0.1",
        str(node.port),
        *save_datasets(create_images("a", 20), tmp_path),
    ]
    subprocess.run(command, env=with_nagle, check=True)
    assert {
        (socket.IPPROTO_TCP, o, 1) for o in (socket.TCP_NODELAY, socket.TCP_QUICKACK)
    } <= options


def test_an_object_of_80_mb_comes_back_unchanged(node, tmp_path):
    image = create_images("a", size=200)[0]
    image.NumberOfFrames, image.PixelData = 1000, image.PixelData * 1000
    (path,) = save_datasets([image], tmp_path)
    node.send(path)
    (fetched,) = node.get(image.StudyInstanceUID)
    assert read_dataset_bytes(fetched) == read_dataset_bytes(path)


def test_a_refused_object_gets_an_error_comment_and_blocks_no_other(start_node, caplog):
    node = start_node(dicom="max_object_mb = 1")
    large, without_study_uid, valid = create_images("a", size=800)[0], *create_images("b")
    del without_study_uid.StudyInstanceUID
    with node.associate(uid.CTImageStorage) as association:
        statuses = [
            association.send_c_store(instance) for instance in (large, without_study_uid, valid)
        ]
    assert [status.Status for status in statuses] == [0xA700, 0xC000, 0]
    assert "max_object_mb" in statuses[0].ErrorComment
    assert "StudyInstanceUID" in statuses[1].ErrorComment
    assert list(node.get_instances()) == [valid.SOPInstanceUID]
    assert "Synthetic" not in caplog.text


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_a_uid_never_becomes_a_path(node, tmp_path):
    image = create_images("a")[0]
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID"):
        setattr(image, keyword, f"../../../{keyword}")
    before = set(tmp_path.rglob("*"))
    with node.associate(uid.CTImageStorage) as association:
        assert association.send_c_store(image).Status == 0
    created = {path for path in set(tmp_path.rglob("*")) - before if path.suffix != ".jsonl"}
    assert len(created) == 3  # two directories and the file
    assert all(re.fullmatch(r"[0-9a-f]+(\.dcm)?", path.name) for path in created)
    assert all(path.is_relative_to(node.node.store.files.objects_directory) for path in created)


def test_a_duplicate_uid_is_acknowledged_and_replaces_nothing(node):
    image = create_images("a")[0]
    other = deepcopy(image)
    other.PatientID, other.PixelData = "SYN-other", bytes(len(image.PixelData))
    with node.associate(uid.CTImageStorage) as association:
        assert [
            association.send_c_store(instance).Status for instance in (image, image, other)
        ] == [0] * 3
    assert list(map(dcmread, node.get(image.StudyInstanceUID))) == [image]
    assert re.findall(r'"outcome": "(\w+)"', node.read_audit_log()) == ["stored", "repeat", "aside"]


def test_a_full_disk_is_a700_until_space_is_freed(node, monkeypatch):
    def raise_enospc(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    image = create_images("a")[0]
    with node.associate(uid.CTImageStorage) as association:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", raise_enospc)
            refused = association.send_c_store(image)
        assert (refused.Status, refused.ErrorComment) == (0xA700, "the node's disk is full")
        assert not node.get_instances()
        assert association.send_c_store(image).Status == 0


def test_an_internal_error_quotes_no_data(node, monkeypatch, caplog):
    monkeypatch.setattr(node.node, "receive", lambda *_, **__: int("Synthetic^Case007"))
    with node.associate(uid.CTImageStorage) as association:
        status = association.send_c_store(create_images("a")[0])
    assert status.Status == 0xC001
    assert "ValueError" in caplog.text
    assert "Case007" not in caplog.text + status.ErrorComment
