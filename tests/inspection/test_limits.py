"""Files far past each limit, inspected by a process with little memory and CPU time."""

import json
import os
import resource
import subprocess
import sys
import zlib
from struct import pack

from pydicom.dataelem import RawDataElement
from pydicom.encaps import encapsulate
from pydicom.uid import DeflatedExplicitVRLittleEndian, RLELossless

from dicomnode.dicom.header import split_file_meta
from tests.annotations import drawing
from tests.imaging.phantoms import make_ct, make_noise

CONTENT, ROIS = 0x0040A730, 0x30060020


def set_resource_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def encode_item(content):
    return pack("<HHL", 0xFFFE, 0xE000, len(content)) + content


def set_raw_items(instance, tag, items):
    instance = drawing.round_trip(instance)
    instance[tag] = RawDataElement(tag, "SQ", len(items), items, 0, False, True)
    return instance


def encode_nested_items(levels):
    items = encode_item(b"")
    for _ in range(levels):
        items = encode_item(pack("<HH2sHL", 0x0040, 0xA730, b"SQ", 0, len(items)) + items)
    return items


def test_each_oversized_file_is_rejected_with_its_reason(tmp_path):
    [image], segmentation = (
        make_ct(make_noise(1), PixelData=encapsulate([bytes(64)])),
        drawing.make_seg(drawing.make_mask(drawing.BALL)),
    )
    image.file_meta.TransferSyntaxUID = RLELossless
    image.Rows = image.Columns = segmentation.Rows = segmentation.Columns = 65_535
    deflated = drawing.make_sr()
    deflated.file_meta.TransferSyntaxUID = DeflatedExplicitVRLittleEndian
    objects = {
        "Rows holds": image,
        "pixels in a frame": segmentation,
        "levels of nesting": set_raw_items(drawing.make_sr(), CONTENT, encode_nested_items(3000)),
        "sequence items": set_raw_items(drawing.make_sr(), CONTENT, encode_item(b"") * 4_000_000),
        "5,000 marks": set_raw_items(drawing.make_rtstruct(), ROIS, encode_item(b"") * 5001),
        "when inflated": deflated,
    }
    for number, instance in enumerate(objects.values()):
        instance.SeriesInstanceUID = f"1.2.{number}"
        instance.save_as(path := tmp_path / f"{number}.dcm", enforce_file_format=True)
    content, compressor = path.read_bytes(), zlib.compressobj(wbits=-zlib.MAX_WBITS)
    megabyte = compressor.compress(bytes(1 << 20)) + compressor.flush(zlib.Z_FULL_FLUSH)
    path.write_bytes(content[: -len(split_file_meta(content)[1])] + megabyte * 2048)

    result = subprocess.run(
        [sys.executable, "-m", "dicomnode", "inspect", tmp_path, "--json"],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=set_resource_limits,
        capture_output=True,
        check=True,
    )
    problems = json.loads(result.stdout)["problems"]
    assert [reason for reason in objects if not any(reason in line for line in problems)] == []
    assert len(problems) == len(objects), problems
