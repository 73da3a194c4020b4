"""The header reader, compared with pydicom's."""

import random
import struct
import zlib
from io import BytesIO

import pytest
from pydicom import Dataset, dcmread, dcmwrite, uid

from dicomnode.dicom import header as header_module
from dicomnode.dicom.building import build_dataset
from dicomnode.dicom.header import read_header, read_pixel_module, split_file_meta
from dicomnode.dicom.values import get_string, get_transfer_syntax
from retrieval.errors import InputError
from tests.prerequisites import require_data

SYNTAXES = [
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
]
UNDEFINED_LENGTH = b"\xff" * 4
ITEM, END_OF_ITEM, END_OF_SEQUENCE = (
    b"\xfe\xff\0\xe0",
    b"\xfe\xff\x0d\xe0\0\0\0\0",
    b"\xfe\xff\xdd\xe0\0\0\0\0",
)


def parse_header(content):
    return read_header(*split_file_meta(content))


def make_content_tree(rng, depth=0):
    node = build_dataset(CodeMeaning="é" * rng.randrange(5), Rows=rng.randrange(9))
    if depth < 3:
        node.ContentSequence = [make_content_tree(rng, depth + 1) for _ in range(rng.randrange(3))]
        node["ContentSequence"].is_undefined_length = rng.random() < 0.7
    node.is_undefined_length_sequence_item = rng.random() < 0.7
    return node


def encode_tree_file(syntax, seed=0):
    instance = make_content_tree(random.Random(seed))
    instance.update(build_dataset(SpecificCharacterSet="ISO_IR 192", PatientName="Synthetic^合成"))
    instance.update(build_dataset(SOPClassUID="1.2", SOPInstanceUID="1.3", ContentLabel="LAST"))
    instance.add_new("PixelData", "OW", bytes(8))
    instance.ensure_file_meta()
    instance.file_meta.TransferSyntaxUID = syntax
    dcmwrite(file := BytesIO(), instance, enforce_file_format=True)
    return file.getvalue()


def assert_matches_pydicom(content):
    actual, expected = (
        parse_header(content),
        dcmread(BytesIO(content), force=True, stop_before_pixels=True),
    )
    assert list(map(repr, actual.iterall())) == list(
        map(repr, expected.iterall())
    )  # NaN is unequal
    assert get_transfer_syntax(actual) == get_transfer_syntax(expected)


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_any_nesting_in_any_syntax_is_read_as_pydicom_does(syntax):
    for seed in range(15):
        assert_matches_pydicom(content := encode_tree_file(syntax, seed))
    if not syntax.is_deflated:
        assert_matches_pydicom(bytes(split_file_meta(content)[1]))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_real_files_are_read_as_pydicom_does():
    for path in {path.parent: path for path in sorted(require_data().rglob("*.dcm"))}.values():
        assert_matches_pydicom(path.read_bytes())


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_a_header_is_complete_wherever_the_first_read_ends(syntax, monkeypatch):
    content = encode_tree_file(syntax)
    expected = list(map(repr, parse_header(content).iterall()))
    for size in range(132, len(content)):
        monkeypatch.setattr(header_module, "_FIRST_READ_BYTES", size)
        header = header_module.read_header_from_file(BytesIO(content))
        assert list(map(repr, header.iterall())) == expected, size


def test_reading_a_header_stops_before_most_of_the_pixel_data():
    file = BytesIO(encode_tree_file(uid.ExplicitVRLittleEndian) + bytes(1 << 20))
    assert header_module.read_header_from_file(file).ContentLabel == "LAST"
    assert file.tell() < 1 << 18


def test_a_private_sequence_of_unknown_vr_is_skipped():
    letters_as_length = b"\x09\0\1\x10OB\0\0" + bytes(0x424F)
    private = (
        b"\x09\0\0\x10UN\0\0"
        + UNDEFINED_LENGTH
        + ITEM
        + UNDEFINED_LENGTH
        + letters_as_length
        + END_OF_ITEM
        + END_OF_SEQUENCE
    )
    assert get_string(parse_header(private + b"\x10\0\x20\0LO\2\0ID"), "PatientID") == "ID"


def test_element_and_inflation_limits_are_enforced(monkeypatch):
    monkeypatch.setattr(header_module, "MAX_NESTED_ELEMENTS", 1000)
    monkeypatch.setattr(header_module, "MAX_INFLATED_BYTES", 1000)
    many = b"".join(struct.pack("<HHL", 9 + n // 0xFFFF, n % 0xFFFF, 0) for n in range(70_000))
    with pytest.raises(InputError, match="over 65536 elements"):
        parse_header(many)
    with pytest.raises(InputError, match="nested elements"):
        parse_header((b"\x40\0\x30\xa7" + UNDEFINED_LENGTH + ITEM + UNDEFINED_LENGTH) * 600)
    meta, _ = split_file_meta(encode_tree_file(uid.DeflatedExplicitVRLittleEndian))
    with pytest.raises(InputError, match="when inflated"):
        read_header(meta, memoryview(zlib.compress(bytes(2000), wbits=-zlib.MAX_WBITS)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_corrupt_header_is_read_or_detected_as_truncated():
    rng, outcomes = random.Random(0), set()
    meta, encoded = split_file_meta(encode_tree_file(uid.ExplicitVRLittleEndian))
    for _ in range(1000):
        corrupt = bytearray(encoded)
        corrupt[rng.randrange(len(corrupt))] = rng.choice([0, 255, rng.randrange(256)])
        try:
            outcomes.add(type(header := read_header(meta, memoryview(corrupt))))
            get_string(header, "PatientName")
        except struct.error:
            outcomes.add(struct.error)
    assert outcomes == {Dataset, struct.error}


@pytest.mark.parametrize("syntax", [*SYNTAXES, uid.RLELossless, uid.JPEGLSLossless], ids=str)
def test_the_pixel_module_decodes_like_the_whole_file(syntax):
    instance = dcmread(min(require_data("ct/crlm-1004").glob("*.dcm")))
    pixels = instance.pixel_array
    if syntax.is_compressed:
        instance.compress(syntax)
    else:
        instance.file_meta.TransferSyntaxUID = syntax
        instance.PixelData = pixels.astype("<i2" if syntax.is_little_endian else ">i2").tobytes()
    encoding = {"implicit_vr": syntax.is_implicit_VR, "little_endian": syntax.is_little_endian}
    dcmwrite(file := BytesIO(), instance, force_encoding=True, **encoding)
    image = read_pixel_module(file.getvalue())
    assert (image.pixel_array == pixels).all()
    assert "PatientID" not in image
