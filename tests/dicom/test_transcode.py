"""Decompressing for a peer: the same pixels, or an error, and never a made-up image."""

from io import BytesIO

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.encaps import encapsulate, get_frame
from pydicom.uid import ImplicitVRLittleEndian

from dicomnode.dicom.building import encode_file
from dicomnode.dicom.transcoding import transcode_instance
from retrieval.errors import InputError
from tests.imaging.phantoms import encode_images
from tests.network.helpers import create_images


@pytest.fixture(params=["JPEG lossless", "JPEG-LS", "JPEG 2000", "RLE"])
def image(request, tmp_path):
    return encode_images(create_images("a", size=64)[:1], request.param, tmp_path)[0]


def decompress_image(image):
    return dcmread(BytesIO(transcode_instance(encode_file(image), ImplicitVRLittleEndian)))


def test_every_frame_keeps_its_pixels(image):
    image.NumberOfFrames, image.PixelData = 2, encapsulate([get_frame(image.PixelData, 0)] * 2)
    assert np.array_equal(
        decompress_image(image).pixel_array, [create_images("a", size=64)[0].pixel_array] * 2
    )


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"], ids=["open", "closed again"])
def test_a_truncated_codestream_is_an_error(image, ending):
    codestream = get_frame(image.PixelData, 0)
    image.NumberOfFrames = 2
    image.PixelData = encapsulate([codestream, codestream[: len(codestream) // 2] + ending])
    with pytest.raises(InputError, match="cannot be decoded"):
        decompress_image(image)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_missing_frame_is_an_error(image):
    image.NumberOfFrames, image.PixelData = 3, encapsulate([get_frame(image.PixelData, 0)] * 2)
    with pytest.raises(InputError, match="cannot be decoded"):
        decompress_image(image)
