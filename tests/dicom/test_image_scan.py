"""`scan_image` agrees with the plain reader, or declines."""

import random
from io import BytesIO

import pytest
from pydicom import dcmwrite, uid

from dicomnode.dicom.building import encode_file
from dicomnode.dicom.header import read_header, split_file_meta
from dicomnode.dicom.image_scan import scan_image
from dicomnode.dicom.truncation import check_complete_encoding
from dicomnode.dicom.values import get_string, get_transfer_syntax
from dicomnode.storage.intake import HEADER_TAGS
from tests.network.helpers import create_images

SYNTAXES = [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian]


def encode_image(syntax):
    image, output = create_images("scan", count=1, size=4)[0], BytesIO()
    image.SpecificCharacterSet, image.PatientName = "ISO_IR 192", "Müller^Zoë"
    image.file_meta.TransferSyntaxUID = syntax
    dcmwrite(output, image, enforce_file_format=True)
    return output.getvalue()


def assert_equals_plain_reader(content, image):
    meta, dataset = split_file_meta(content)
    check_complete_encoding(meta, dataset)
    header, scanned = read_header(meta, dataset, only=HEADER_TAGS), image.shared.parse()
    values = {tag: get_string(scanned, tag) for tag in HEADER_TAGS}
    values |= {0x00080018: image.uid, 0x00200013: image.instance_number}
    assert values == {tag: get_string(header, tag) for tag in HEADER_TAGS}
    assert image.shared.transfer_syntax_uid == get_transfer_syntax(header)
    assert image.dataset == dataset


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_scan_of_mutated_files_equals_the_plain_reader(syntax):
    original, generator, scanned_count = encode_image(syntax), random.Random(0), 0
    assert_equals_plain_reader(original, scan_image(original, HEADER_TAGS))
    for _ in range(400):
        mutated = bytearray(original)
        mutated[generator.randrange(128, len(mutated))] = generator.choice(b"\0 \\1\x10\x7f\xff")
        content = bytes(
            mutated[: generator.choice([None] * 9 + [generator.randrange(len(mutated))])]
        )
        if image := scan_image(content, HEADER_TAGS):
            assert_equals_plain_reader(content, image)
            scanned_count += 1
    assert 100 < scanned_count < 400


def test_the_images_of_a_series_share_their_elements():
    first, second = (scan_image(encode_file(i), HEADER_TAGS) for i in create_images("scan"))
    assert first.shared == second.shared
    assert first.uid != second.uid


def test_an_element_after_the_pixels_is_left_to_the_plain_reader():
    content = encode_image(uid.ExplicitVRLittleEndian) + b"\x10\0\x20\0LO\4\0LATE"
    assert scan_image(content, HEADER_TAGS) is None


def test_a_long_run_of_spaces_is_declined_without_backtracking():
    """With backtracking, this value takes over an hour."""
    content, tag = encode_image(uid.ImplicitVRLittleEndian), b"\x20\0\x13\0"
    value, start = b" " * (1 << 20) + b"\\1", content.index(tag) + len(tag)
    end = start + 4 + int.from_bytes(content[start : start + 4], "little")
    content = content[:start] + len(value).to_bytes(4, "little") + value + content[end:]
    assert scan_image(content, HEADER_TAGS) is None
