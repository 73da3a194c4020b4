"""Limits on items and nesting are checked in a file's bytes, in every encoding."""

import zlib
from struct import pack

import pytest
from pydicom import uid
from pydicom.tag import Tag

from dicomnode.annotations.limits import LIMITS, check_encoded_limits
from dicomnode.dicom.building import encode_file
from dicomnode.dicom.header import split_file_meta
from dicomnode.indexing import annotation_job
from dicomnode.jobs import instance_reader
from dicomnode.jobs.instance_reader import InstanceReader
from retrieval.errors import InputError
from tests import prerequisites
from tests.annotations import drawing

UNDEFINED = 0xFFFFFFFF
PRIVATE_SEQUENCE = 0x00711001
SYNTAXES = [
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
]


class SequenceEncoder:
    def __init__(self, syntax, is_undefined):
        self.syntax, self.is_undefined = syntax, is_undefined
        self.order = "<" if syntax.is_little_endian else ">"

    def encode_item(self, content=b""):
        return pack(f"{self.order}HH", 0xFFFE, 0xE000) + self._delimit(content, 0xE00D)

    def encode_sequence(self, key, items):
        vr = b"" if self.syntax.is_implicit_VR else b"SQ\0\0"
        tag = pack(f"{self.order}HH", Tag(key).group, Tag(key).element)
        return tag + vr + self._delimit(items, 0xE0DD)

    def encode_file(self, sequence):
        document = drawing.make_instance(uid.EnhancedSRStorage)
        document.file_meta.TransferSyntaxUID = self.syntax
        content = encode_file(document)
        body = bytes(split_file_meta(content)[1])
        if not self.syntax.is_deflated:
            return content + sequence
        inflated = zlib.decompress(body, -15) + sequence
        return content[: -len(body)] + zlib.compress(inflated, 1, -15)

    def _delimit(self, content, delimiter):
        if not self.is_undefined:
            return pack(f"{self.order}L", len(content)) + content
        end = pack(f"{self.order}HHL", 0xFFFE, delimiter, 0)
        return pack(f"{self.order}L", UNDEFINED) + content + end


@pytest.fixture(params=[(s, u) for s in SYNTAXES for u in (False, True)], ids=str)
def encoder(request):
    return SequenceEncoder(*request.param)


@pytest.mark.parametrize(
    ("key", "limit_name"),
    [
        (PRIVATE_SEQUENCE, "sequence items"),
        ("ContentSequence", "content items"),
        ("GraphicAnnotationSequence", "content items"),
        ("StructureSetROISequence", "marks"),
        ("PerFrameFunctionalGroupsSequence", "frames"),
    ],
)
def test_one_item_past_a_limit_is_refused(encoder, key, limit_name, monkeypatch):
    monkeypatch.setitem(LIMITS, limit_name, 50)

    def encode_file(item_count):
        items = encoder.encode_item() * item_count
        trailer = encoder.encode_sequence(0x7FD11001, b"") * 2
        return encoder.encode_file(encoder.encode_sequence(key, items) + trailer)

    check_encoded_limits(encode_file(50))
    with pytest.raises(InputError, match=f"more than 50 {limit_name}"):
        check_encoded_limits(encode_file(51))


@pytest.mark.parametrize("key", ["ContentSequence", PRIVATE_SEQUENCE])
def test_one_level_past_the_nesting_limit_is_refused(encoder, key):
    sequence = b""
    for _ in range(LIMITS["levels of nesting"]):
        sequence = encoder.encode_sequence(key, encoder.encode_item(sequence))
    check_encoded_limits(encoder.encode_file(sequence * 2))
    too_deep = encoder.encode_sequence(key, encoder.encode_item(sequence))
    with pytest.raises(InputError, match="levels of nesting"):
        check_encoded_limits(encoder.encode_file(too_deep))


def test_too_many_elements_are_refused(encoder, monkeypatch):
    monkeypatch.setitem(LIMITS, "elements", 50)
    elements = b"".join(encoder.encode_sequence(PRIVATE_SEQUENCE + n, b"") for n in range(60))
    sequence = encoder.encode_sequence("ContentSequence", encoder.encode_item(elements))
    with pytest.raises(InputError, match="50 elements"):
        check_encoded_limits(encoder.encode_file(sequence))


def test_an_oversized_report_is_a_problem_without_being_parsed(tmp_path, monkeypatch):
    encoder = SequenceEncoder(uid.DeflatedExplicitVRLittleEndian, is_undefined=True)
    sequence = encoder.encode_sequence("ContentSequence", encoder.encode_item() * 2_000_000)
    (tmp_path / "report.dcm").write_bytes(encoder.encode_file(sequence))
    monkeypatch.setattr(instance_reader, "dcmread", None)
    [note] = annotation_job.read_stored_annotation(
        InstanceReader(tmp_path, {"1.2": "report.dcm"}, {}), "1.2"
    ).notes
    assert note.problem and "1,000,000 sequence items" in note.text


@pytest.mark.parametrize("directory", ["marks", "ct/nlst-sybil", "petct/acrin-nsclc-042/seg"])
def test_other_softwares_files_are_within_the_limits(directory, monkeypatch):
    paths = [
        path
        for path in prerequisites.require_data(directory).rglob("*.dcm")
        if path.parent.name != "ct"
    ]
    monkeypatch.setitem(LIMITS, "levels of nesting", 8)  # a sequence left open would exceed it
    assert paths
    for path in paths:
        check_encoded_limits(path.read_bytes())
