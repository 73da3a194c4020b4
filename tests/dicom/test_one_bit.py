"""One-bit frames in each layout and transfer syntax."""

import zlib
from struct import pack

import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from dicomnode.annotations.reader import read_annotation
from dicomnode.dicom.one_bit import decode_one_bit_frames
from dicomnode.dicom.transfer_syntaxes import DEFLATED_IMAGE_FRAMES
from retrieval.errors import InputError
from tests.annotations import drawing
from tests.annotations.drawing import BALL


def decode_frames(segmentation):
    """Return the frames in the order of the slices."""
    saved = drawing.round_trip(segmentation)
    return np.array(list(decode_one_bit_frames(saved, range(saved.NumberOfFrames))))[::-1]


def make_discs(generator, frame_count, rows, columns):
    row, column = np.mgrid[:rows, :columns]
    centre = generator.integers(7, min(rows, columns) - 7, 2)
    radii = generator.uniform(2, 6, (frame_count, 1, 1))
    return np.hypot(row - centre[0], column - centre[1]) < radii


def test_either_layout_is_decoded_correctly_or_padding_is_refused():
    generator, refused_count = np.random.default_rng(0), 0
    for _ in range(150):
        frames = make_discs(generator, *generator.integers((2, 16, 16), (6, 30, 30)).tolist())
        assert np.array_equal(decode_frames(drawing.make_seg(frames)), frames)
        try:
            assert np.array_equal(decode_frames(drawing.make_seg(frames, padded=True)), frames)
        except InputError as error:
            assert "padded" in str(error)
            refused_count += 1
    assert 0 < refused_count < 75


@pytest.mark.parametrize("padded", [False, True])
def test_set_bits_where_a_layout_has_padding_rule_it_out(padded):
    frames = np.ones((2, 21, 22), bool)  # 116 bytes in both layouts
    assert np.array_equal(decode_frames(drawing.make_seg(frames, padded=padded)), frames)


def test_big_endian_words_are_swapped():
    frames = drawing.make_mask(BALL)[7:14]
    segmentation = drawing.make_seg(frames)
    segmentation.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    packed = segmentation.PixelData + bytes(len(segmentation.PixelData) % 2)
    segmentation.add_new("PixelData", "OW", np.frombuffer(packed, "<u2").byteswap().tobytes())
    assert np.array_equal(decode_frames(segmentation), frames)


def pack_bits(frame):
    return np.packbits(frame, bitorder="little").tobytes()


def encode_rle(content):
    runs = (content[start : start + 128] for start in range(0, len(content), 128))
    return pack("<16L", 1, 64, *[0] * 14) + b"".join(bytes([len(run) - 1]) + run for run in runs)


ENCODERS = {
    "RLE of packed bits": (uid.RLELossless, lambda frame: encode_rle(pack_bits(frame))),
    "RLE of bytes": (uid.RLELossless, lambda frame: encode_rle(frame.astype(np.uint8).tobytes())),
    "deflate": (DEFLATED_IMAGE_FRAMES, lambda frame: zlib.compress(pack_bits(frame), wbits=-15)),
}


@pytest.mark.parametrize("encoding", ENCODERS)
def test_compressed_frames_give_the_same_marks(encoding):
    syntax, encode = ENCODERS[encoding]
    segmentation = drawing.round_trip(drawing.make_seg(drawing.make_mask(BALL)))
    plain = read_annotation(segmentation)
    segmentation.PixelData = encapsulate(
        [encode(f) for f in drawing.make_mask(BALL)[drawing.get_slice_indices(BALL)[::-1]]]
    )
    segmentation["PixelData"].VR, segmentation["PixelData"].is_undefined_length = "OB", True
    segmentation.file_meta.TransferSyntaxUID = syntax
    assert read_annotation(segmentation).marks == plain.marks != ()


def test_a_deflated_dataset_gives_the_same_lesion():
    segmentation = drawing.make_seg(drawing.make_mask(BALL))
    segmentation.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    assert drawing.find_boxes(segmentation) == [BALL]
