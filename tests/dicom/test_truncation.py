"""Truncated objects are rejected, and complete ones never are."""

import warnings
from io import BytesIO
from pathlib import Path

import pydicom.data
import pytest
from pydicom import dcmread, dcmwrite, uid
from pydicom.encaps import encapsulate

from dicomnode.dicom.building import build_dataset
from dicomnode.dicom.header import split_file_meta
from dicomnode.dicom.transfer_syntaxes import (
    ENCAPSULATED_SYNTAXES,
    NATIVE_SYNTAXES,
    UnsupportedSyntaxError,
    check_decodable_syntax,
)
from dicomnode.dicom.truncation import check_complete_encoding
from retrieval.errors import InputError
from tests.imaging.phantoms import make_ct, set_attributes
from tests.prerequisites import require_data

PYDICOM_FILES = Path(pydicom.data.__file__).with_name("test_files")


def encode_file(image, syntax=uid.ExplicitVRLittleEndian):
    image.file_meta.TransferSyntaxUID = syntax
    if syntax.is_compressed:
        image.PixelData = encapsulate([image.PixelData], fragments_per_frame=2)
        image["PixelData"].VR = "OB"
    dcmwrite(file := BytesIO(), image, enforce_file_format=True)
    return file.getvalue()


def create_image(is_undefined_length=True, **attributes):
    image = set_attributes(make_ct()[:1], **attributes)[0]
    item = build_dataset(PurposeOfReferenceCodeSequence=[build_dataset(CodeValue="121311")])
    image.ReferencedImageSequence = [item, build_dataset()]
    image["ReferencedImageSequence"].is_undefined_length = is_undefined_length
    item["PurposeOfReferenceCodeSequence"].is_undefined_length = is_undefined_length
    item.is_undefined_length_sequence_item = is_undefined_length
    return image


def is_complete(content):
    try:
        check_complete_encoding(*split_file_meta(content))
    except InputError as error:
        assert str(error).startswith("truncated object: ")
        return False
    return True


@pytest.mark.parametrize("is_undefined_length", [True, False])
@pytest.mark.parametrize("syntax", [*NATIVE_SYNTAXES, uid.JPEGLSLossless], ids=str)
def test_every_prefix_of_an_image_is_rejected(syntax, is_undefined_length):
    content = encode_file(create_image(is_undefined_length), syntax)
    assert is_complete(content)
    dataset_start = len(content) - len(split_file_meta(content)[1])
    end = len(content.removesuffix(b"\0") if syntax.is_deflated else content)  # less its pad byte
    assert [size for size in range(dataset_start - 8, end) if is_complete(content[:size])] == []


@pytest.mark.parametrize("is_undefined_length", [True, False])
def test_a_report_cut_anywhere_in_its_content_is_rejected(is_undefined_length):
    report = create_image(SOPClassUID=uid.ComprehensiveSRStorage, PixelData=None)
    header_size = len(encode_file(report))
    report.ContentSequence = [build_dataset(TextValue="text"), build_dataset(ValueType="CONTAINER")]
    report["ContentSequence"].is_undefined_length = is_undefined_length
    content = encode_file(report)
    complete_sizes = [
        n for n in range(header_size + 1, len(content) + 1) if is_complete(content[:n])
    ]
    assert complete_sizes == [len(content)]


@pytest.mark.parametrize(
    ("attributes", "byte_count"),
    [
        ({}, 84),
        ({"NumberOfFrames": 3}, 252),
        ({"NumberOfFrames": 0}, 84),
        ({"NumberOfFrames": 3, "BitsAllocated": 1}, 16),
        ({"SamplesPerPixel": 3, "BitsAllocated": 8, "PhotometricInterpretation": "RGB"}, 126),
        (
            {"SamplesPerPixel": 3, "BitsAllocated": 8, "PhotometricInterpretation": "YBR_FULL_422"},
            84,
        ),
    ],
)
@pytest.mark.parametrize("syntax", NATIVE_SYNTAXES, ids=str)
def test_native_pixel_data_must_fill_every_frame(attributes, byte_count, syntax):
    results = [
        is_complete(encode_file(create_image(PixelData=bytes(size), **attributes), syntax))
        for size in (0, byte_count - 2, byte_count, byte_count + 2)
    ]
    assert results == [False, False, True, True]


def test_float_pixel_data_is_measured_too():
    attributes = {"SOPClassUID": uid.ParametricMapStorage, "BitsAllocated": 32, "PixelData": None}
    assert is_complete(encode_file(create_image(FloatPixelData=bytes(168), **attributes)))
    assert not is_complete(encode_file(create_image(FloatPixelData=bytes(164), **attributes)))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"SOPClassUID": uid.SegmentationStorage}, False),
        ({"SOPClassUID": uid.RTDoseStorage}, False),
        ({"SOPClassUID": uid.RTDoseStorage, "Rows": None}, True),
        ({"SOPClassUID": uid.MRSpectroscopyStorage}, True),
        ({"SOPClassUID": "1.3.12.2.1107.5.9.1"}, True),
        ({"PixelDataProviderURL": "https://example.org/pixels"}, True),
    ],
)
def test_pixel_data_is_required_only_where_the_sop_class_requires_it(attributes, expected):
    assert is_complete(encode_file(create_image(PixelData=None, **attributes))) == expected


@pytest.mark.parametrize("padding", [b"\0", bytes(7), bytes(4096), b"\r\n"], ids=len)
def test_padding_after_the_last_element_is_accepted(padding):
    assert is_complete(encode_file(create_image()) + padding)


def test_a_cut_after_the_pixel_data_is_rejected():
    content = encode_file(create_image(DataSetTrailingPadding=bytes(16)))
    assert [n for n in range(28) if is_complete(content[: len(content) - n])] == [0]


def test_a_corrupt_deflate_stream_is_rejected():
    meta, _ = split_file_meta(encode_file(create_image(), uid.DeflatedExplicitVRLittleEndian))
    with pytest.raises(InputError, match="deflate stream is corrupt"):
        check_complete_encoding(meta, memoryview(b"\xff" * 64))


def test_of_other_writers_files_only_the_truncated_are_rejected():
    rejected = set()
    for path in PYDICOM_FILES.glob("*.dcm"):
        with warnings.catch_warnings(action="ignore"):
            is_object = "SOPClassUID" in dcmread(path, force=True)
        if is_object and not is_complete(path.read_bytes()):
            rejected.add(path.name)
    assert rejected == {"MR_truncated.dcm", "rtplan_truncated.dcm"}


def test_real_files_are_accepted():
    for path in {path.parent: path for path in sorted(require_data().rglob("*.dcm"))}.values():
        assert is_complete(content := path.read_bytes()), path
        assert not is_complete(content[:-3]), path


def test_only_decodable_transfer_syntaxes_are_accepted():
    for syntax in (*NATIVE_SYNTAXES, *ENCAPSULATED_SYNTAXES):
        check_decodable_syntax(str(syntax))
    for syntax in (uid.MPEG4HP41, uid.JPEG2000MC, "1.2.840.10008.1.2.4.110", "1.2.3"):
        with pytest.raises(UnsupportedSyntaxError, match=f"transfer syntax {syntax};"):
            check_decodable_syntax(syntax)
    with pytest.raises(UnsupportedSyntaxError, match="malformed UID"):
        check_decodable_syntax("Synthetic^Name")
