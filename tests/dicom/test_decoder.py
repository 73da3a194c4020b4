"""The pixel decoder, against DCMTK, Pillow and pydicom's own encoders."""

import random
import struct
import zlib
from functools import partial
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, dcmwrite, uid
from pydicom.encaps import encapsulate, get_frame

from dicomnode.dicom.decoder import PixelDecoder, decode_pixel_array
from dicomnode.dicom.transcoding import transcode_instance
from dicomnode.dicom.transfer_syntaxes import DEFLATED_IMAGE_FRAMES, ENCAPSULATED_SYNTAXES
from dicomnode.synthetic.datasets import save_datasets
from dicomnode.web.dicomweb import frames
from dicomnode.web.dicomweb.frames import ObjectSource
from retrieval.errors import InputError
from tests.imaging.phantoms import make_ct, set_attributes
from tests.running_node import run_dcmtk

ROWS, COLUMNS = 37, 49
DCMTK_COMMANDS = {  # the encoder with its options, and the decoder
    uid.JPEGLosslessSV1: ("dcmcjpeg +e1", "dcmdjpeg"),
    uid.JPEGLossless: ("dcmcjpeg +el +sv 7", "dcmdjpeg"),
    uid.JPEGBaseline8Bit: ("dcmcjpeg +eb", "dcmdjpeg"),
    uid.JPEGExtended12Bit: ("dcmcjpeg +ee +bt", "dcmdjpeg"),
    uid.JPEGLSLossless: ("dcmcjpls", "dcmdjpls"),
    uid.JPEGLSNearLossless: ("dcmcjpls +en", "dcmdjpls"),
    uid.RLELossless: ("dcmcrle", "dcmdrle"),
}
PIXEL_FORMATS = {  # BitsAllocated, BitsStored, PixelRepresentation and SamplesPerPixel
    "12 bits": (16, 12, 0, 1),
    "13 bits, signed": (16, 13, 1, 1),
    "16 bits, signed": (16, 16, 1, 1),
    "8 bits": (8, 8, 0, 1),
    "colour": (8, 8, 0, 3),
}


def create_image(pixel_format="12 bits"):
    allocated, stored, signed, samples = PIXEL_FORMATS[pixel_format]
    low = -(1 << stored - 1) if signed else 0
    pixels = np.random.default_rng(0).integers(low, low + (1 << stored), (ROWS, COLUMNS, samples))
    [image] = set_attributes(
        make_ct()[:1],
        Rows=ROWS,
        Columns=COLUMNS,
        BitsAllocated=allocated,
        BitsStored=stored,
        HighBit=stored - 1,
        PixelRepresentation=signed,
        SamplesPerPixel=samples,
        PixelData=pixels.astype(f"<i{allocated // 8}").tobytes(),
    )
    if samples == 3:
        set_attributes([image], PhotometricInterpretation="RGB", PlanarConfiguration=0)
    return image


def set_codestreams(image, syntax, *codestreams):
    image.file_meta.TransferSyntaxUID = syntax
    image.NumberOfFrames = len(codestreams)
    image.add_new("PixelData", "OB", encapsulate(list(codestreams)))
    image["PixelData"].is_undefined_length = True
    return image


def compress_image(image, syntax, directory):
    if syntax in DCMTK_COMMANDS:
        [path] = save_datasets([image], directory)
        run_dcmtk(*DCMTK_COMMANDS[syntax][0].split(), path, path)
        return dcmread(path)
    if syntax == DEFLATED_IMAGE_FRAMES:
        return set_codestreams(image, syntax, zlib.compress(image.PixelData, wbits=-15))
    if syntax in (uid.JPEG2000Lossless, uid.JPEG2000):
        return image.compress(syntax, j2k_cr=[1] if syntax == uid.JPEG2000 else None) or image
    codestream = imagecodecs.htj2k_encode(image.pixel_array, reversible=True, rgb=False)
    return set_codestreams(image, syntax, codestream)


def encode_file(image):
    encoding = {"implicit_vr": False, "little_endian": True, "force_encoding": True}
    dcmwrite(file := BytesIO(), image, **encoding)
    return file.getvalue()


def decode_pixels(image, index=0):
    frame = PixelDecoder.from_header(image).decode_frame(image.PixelData, index)
    return frame.convert_to_rgb().pixels


def decode_codestream(image, codestream):
    return decode_pixels(set_codestreams(image, image.file_meta.TransferSyntaxUID, codestream))


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
@pytest.mark.parametrize("syntax", sorted(ENCAPSULATED_SYNTAXES), ids=str)
def test_every_accepted_syntax_is_decoded_on_every_path(syntax, pixel_format, tmp_path):
    if syntax == uid.JPEGLSNearLossless and "signed" in pixel_format:
        pixel_format = "12 bits"  # DCMTK refuses the combination
    expected = create_image(pixel_format).pixel_array
    image = compress_image(create_image(pixel_format), syntax, tmp_path)
    assert image.file_meta.TransferSyntaxUID == syntax
    content, tolerance = encode_file(image), 0
    if syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless):
        (path := tmp_path / "lossy.dcm").write_bytes(content)
        run_dcmtk(DCMTK_COMMANDS[syntax][1], path, path)
        expected, tolerance = dcmread(path).pixel_array, int(pixel_format == "colour")
    elif syntax == uid.JPEG2000:
        expected = dcmread(BytesIO(content)).pixel_array  # by pylibjpeg
    pixels = decode_pixels(image)
    assert pixels.dtype == expected.dtype
    assert np.abs(pixels.astype(int) - expected).max() <= tolerance
    native = dcmread(BytesIO(transcode_instance(content, uid.ExplicitVRLittleEndian)))
    assert np.array_equal(native.pixel_array, pixels)
    assert np.array_equal(frames.read_frame_array(ObjectSource(content), 0), pixels)
    assert np.array_equal([decode_pixel_array(image), decode_pixel_array(native)], [[pixels]] * 2)


@pytest.mark.parametrize("pixel_format", ["12 bits", "colour"])
@pytest.mark.parametrize("syntax", sorted(ENCAPSULATED_SYNTAXES), ids=str)
def test_a_truncated_codestream_never_gives_other_pixels(syntax, pixel_format, tmp_path):
    image = compress_image(create_image(pixel_format), syntax, tmp_path)
    codestream, expected = get_frame(image.PixelData, 0), decode_pixels(image)
    has_end_marker = syntax not in (uid.RLELossless, DEFLATED_IMAGE_FRAMES)
    size = len(codestream)
    accepted_sizes = []
    for cut in {*random.Random(0).sample(range(2, size), 100), *range(size - 40, size - 4)}:
        if cut % 2 and not has_end_marker:  # the fragment's pad byte would stand in for data
            continue
        try:
            pixels = decode_codestream(image, codestream[:cut] + b"\xff\xd9" * has_end_marker)
        except InputError:
            continue
        assert np.array_equal(pixels, expected), cut
        accepted_sizes.append(cut)
    assert all(cut > size - 10 for cut in accepted_sizes)


def test_a_jpeg_with_restart_markers_must_have_every_interval():
    image = create_image("8 bits")
    Image.fromarray(image.pixel_array).save(file := BytesIO(), "JPEG", restart_marker_blocks=3)
    codestream = file.getvalue()
    set_codestreams(image, uid.JPEGBaseline8Bit, codestream)
    assert np.array_equal(decode_pixels(image), Image.open(file))
    second, third = (codestream.index(marker) for marker in (b"\xff\xd1", b"\xff\xd2"))
    for damaged in (
        codestream[:third] + b"\xff\xd9",
        codestream[: third + 2] + b"\xff\xd9",
        codestream[:second] + codestream[third:],
        codestream[: third - 30] + codestream[third:],
    ):
        with pytest.raises(InputError, match="truncated"):
            decode_codestream(image, damaged)


@pytest.mark.parametrize("syntax", sorted(ENCAPSULATED_SYNTAXES), ids=str)
def test_a_corrupt_codestream_gives_an_image_or_an_input_error(syntax, tmp_path):
    image = compress_image(create_image(), syntax, tmp_path)
    codestream, generator, outcomes = get_frame(image.PixelData, 0), random.Random(0), set()
    for _ in range(200):
        corrupt = bytearray(codestream)
        corrupt[generator.randrange(150)] = generator.choice([0, 255, generator.randrange(256)])
        try:
            outcomes.add(decode_codestream(image, bytes(corrupt)).shape)
        except InputError:
            outcomes.add(InputError)
    assert outcomes == {(ROWS, COLUMNS), InputError}


@pytest.mark.parametrize("padding", [b"\0", b"\xff", b"\0\xff", bytes(2), bytes(9)], ids=bytes.hex)
@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEGLosslessSV1, partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=12)),
    ],
    ids=["JPEG-LS", "JPEG"],
)
def test_padding_before_the_end_marker_is_ignored(syntax, encode, padding):
    """What CharLS tolerates depends on where the scan ends, so many images are tried."""
    image, generator = create_image(), np.random.default_rng(0)
    for _ in range(150):
        pixels = generator.integers(0, 1 << generator.integers(1, 13), (ROWS, COLUMNS), np.uint16)
        padded = bytes(encode(pixels)).removesuffix(b"\xff\xd9") + padding + b"\xff\xd9"
        assert np.array_equal(decode_pixels(set_codestreams(image, syntax, padded)), pixels)


def encode_rle(*planes, padding=b""):
    segments = [imagecodecs.packbits_encode(plane) + padding for plane in planes]
    offsets = 64 + np.cumsum([0, *map(len, segments[:-1])])
    return struct.pack(f"<{len(planes) + 1}L", len(planes), *offsets).ljust(64, b"\0") + b"".join(
        segments
    )


@pytest.mark.parametrize("padding", [b"\0", b"\x7f", b"\0\0"])
def test_padding_in_an_rle_segment_shifts_no_pixel(padding):
    expected = create_image().pixel_array
    planes = (plane.astype(np.uint8).tobytes() for plane in divmod(expected, 256))
    image = set_codestreams(create_image(), uid.RLELossless, encode_rle(*planes, padding=padding))
    assert np.array_equal(decode_pixels(image), expected)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.RLELossless, lambda mask: encode_rle(np.packbits(mask, bitorder="little").tobytes())),
        (uid.RLELossless, lambda mask: encode_rle(mask.tobytes())),
        (
            DEFLATED_IMAGE_FRAMES,
            lambda mask: zlib.compress(np.packbits(mask, bitorder="little"), wbits=-15),
        ),
    ],
    ids=["RLE of bits", "RLE of bytes", "deflate"],
)
def test_one_bit_frames_are_unpacked_and_packed_again(syntax, encode):
    masks = np.random.default_rng(0).integers(0, 2, (3, ROWS, COLUMNS), np.uint8)
    [image] = set_attributes([create_image("8 bits")], BitsAllocated=1, BitsStored=1, HighBit=0)
    content = encode_file(set_codestreams(image, syntax, *map(encode, masks)))
    assert np.array_equal([decode_pixels(image, index) for index in range(3)], masks)
    packed_frame = np.packbits(masks[1], bitorder="little").tobytes()
    assert frames.read_uncompressed_frame(ObjectSource(content), 1) == packed_frame
    native = dcmread(BytesIO(transcode_instance(content, uid.ExplicitVRLittleEndian)))
    assert np.array_equal(native.pixel_array, masks)
    assert np.array_equal([decode_pixel_array(image), decode_pixel_array(native)], [masks] * 2)
    assert np.array_equal(frames.read_frame_array(ObjectSource(encode_file(native)), 1), masks[1])


def test_an_unsupported_syntax_that_is_already_stored_is_named():
    image = set_codestreams(create_image(), uid.MPEG4HP41, b"video ")
    with pytest.raises(InputError, match=f"unsupported transfer syntax {uid.MPEG4HP41}"):
        transcode_instance(encode_file(image), uid.ExplicitVRLittleEndian)
