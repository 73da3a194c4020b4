"""From stored bytes to HU."""

from io import BytesIO

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.encaps import encapsulate, get_frame

from dicomnode.dicom import decoder
from dicomnode.imaging import volume as volume_module
from retrieval.errors import InputError
from retrieval.geometry import Volume
from tests.imaging.phantoms import (
    DCMTK_ENCODERS,
    ENHANCED_CT,
    are_equal,
    encode_images,
    load_images,
    make_axial_affine,
    make_ct,
    make_enhanced,
    make_noise,
    set_attributes,
    set_pixels,
)

LARGE_VOLUME = Volume(
    np.random.default_rng(0).integers(-1000, 3000, (2, 40, 48)), make_axial_affine()
)


@pytest.mark.parametrize("syntax", [*DCMTK_ENCODERS, "JPEG 2000"])
def test_every_transfer_syntax_gives_the_same_values(syntax, tmp_path):
    assert are_equal(
        load_images(encode_images(make_ct(LARGE_VOLUME), syntax, tmp_path)), LARGE_VOLUME
    )
    assert are_equal(
        load_images(
            encode_images([make_enhanced(make_ct(LARGE_VOLUME), ENHANCED_CT)], syntax, tmp_path)
        ),
        LARGE_VOLUME,
    )


def test_signed_values_in_an_unsigned_jpeg_2000_codestream(tmp_path):
    images = make_ct(LARGE_VOLUME, BitsStored=13, HighBit=12)
    for image, plane in zip(images, LARGE_VOLUME.voxels, strict=True):
        set_pixels(image, plane & 0x1FFF, "<u2")
    images = set_attributes(encode_images(images, "JPEG 2000", tmp_path), PixelRepresentation=1)
    assert are_equal(load_images(images), LARGE_VOLUME)


def test_a_slice_is_decompressed_once_unless_it_is_corrected(tmp_path, monkeypatch):
    decoded, decode = [], decoder.decode_greyscale_frame
    monkeypatch.setattr(
        volume_module, "decode_greyscale_frame", lambda *a: decoded.append(a[1]) or decode(*a)
    )
    scan = Volume(np.random.default_rng(41).integers(-1000, 3000, (2, 9, 11)), make_axial_affine())
    images = encode_images(make_ct(scan), "JPEG-LS", tmp_path)
    assert are_equal(load_images(images), scan)
    assert are_equal(load_images(images), scan)
    assert len(decoded) == 2
    images[0].PixelData, images[1].PixelData = images[1].PixelData, images[0].PixelData
    assert np.array_equal(load_images(images).voxels, scan.voxels[::-1])
    assert load_images(set_attributes(images, PixelRepresentation=0)).voxels.min() >= 0


def test_bits_above_those_stored_are_ignored():
    images = make_ct(BitsStored=12, HighBit=11, RescaleIntercept=-1024)
    for image, plane in zip(images, make_noise().voxels, strict=True):
        set_pixels(image, (plane + 1024) | 0x4000, "<u2")
    assert are_equal(load_images(images), make_noise())


@pytest.mark.parametrize("syntax", ["JPEG lossless", "JPEG-LS", "JPEG 2000", "RLE"])
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"], ids=["open", "closed again"])
def test_a_truncated_codestream_is_an_error_that_names_the_image(syntax, ending, tmp_path):
    images = encode_images(make_ct(LARGE_VOLUME), syntax, tmp_path)
    stream = get_frame(images[1].PixelData, 0)
    images[1].PixelData = encapsulate([stream[: len(stream) // 2] + ending])
    with pytest.raises(InputError, match=f"cannot be decoded in image {images[1].SOPInstanceUID}"):
        load_images(images)


@pytest.mark.parametrize("syntax", ["JPEG lossless", "JPEG-LS", "JPEG 2000"])
def test_a_codestream_of_another_size_never_reaches_the_decoder(syntax, tmp_path):
    with pytest.raises(InputError, match="another size"):
        load_images(set_attributes(encode_images(make_ct(LARGE_VOLUME), syntax, tmp_path), Rows=20))


@pytest.mark.parametrize("kept_bytes", [-40, -96])
def test_a_truncated_file_is_an_error(kept_bytes):
    images, file = make_ct(), BytesIO()
    images[3].save_as(file)
    images[3] = dcmread(BytesIO(file.getvalue()[:kept_bytes]))
    with pytest.raises(InputError, match=images[3].SOPInstanceUID):
        load_images(images)


def test_each_slice_has_its_own_slope():
    images, slopes = make_ct(), [1, 1, 0.5, 0.25, 1, 0.125, 0.75, 1]
    for image, slope in zip(images, slopes, strict=True):
        image.RescaleSlope = slope
    voxels = load_images(images).voxels
    assert voxels.dtype == np.float32
    assert np.array_equal(voxels, make_noise().voxels * np.reshape(slopes, (-1, 1, 1)))


def test_integers_are_int16_only_where_they_fit():
    assert load_images(make_ct()).voxels.dtype == np.int16
    assert load_images(make_ct(RescaleSlope=50)).voxels.max() == 50 * int(make_noise().voxels.max())


def test_an_inverted_grey_scale_does_not_change_hu():
    assert are_equal(load_images(make_ct(PhotometricInterpretation="MONOCHROME1")), make_noise())


def make_padded_volume(value):
    voxels = make_noise().voxels
    voxels[:, ::5, ::6] = value
    return Volume(voxels, make_axial_affine())


@pytest.mark.parametrize(
    ("stored", "padding"),
    [(-2000, ("SS", -2000)), (-2000, ("US", 63536)), (-2000, None), (4095, ("SS", 4095))],
)
def test_padding_is_air(stored, padding):
    images = make_ct(make_padded_volume(stored))
    for image in images if padding else ():
        image.add_new("PixelPaddingValue", *padding)
    assert are_equal(load_images(images), make_padded_volume(-1000))


def test_padding_may_be_a_range():
    images = make_ct(make_padded_volume(4050))
    for image in images:
        image.add_new("PixelPaddingValue", "SS", 4095)
        image.add_new("PixelPaddingRangeLimit", "SS", 4000)
    assert are_equal(load_images(images), make_padded_volume(-1000))


def test_a_stale_padding_value_does_not_turn_water_into_air():
    volume = make_padded_volume(-1000)
    volume.voxels[:, 2:4, 2:4] = 0
    images = make_ct(volume)
    for image in images:
        image.add_new("PixelPaddingValue", "SS", 0)
    assert are_equal(load_images(images), volume)


def test_padding_is_air_before_slices_are_interpolated():
    padded, plain = make_ct(make_padded_volume(-2000)), make_ct(make_padded_volume(-1000))
    del padded[3], plain[3]
    assert are_equal(load_images(padded), load_images(plain))


@pytest.mark.parametrize("dtype", ["<i2", "<u2"])
@pytest.mark.parametrize("intercept", [0, -1024, -32768, 30000])
@pytest.mark.parametrize("max_value", [4095, 65535])
def test_an_integer_rescale_equals_the_formula_and_never_wraps(dtype, intercept, max_value):
    stored = np.random.default_rng(0).integers(0, max_value + 1, (2, 40, 48)).astype(dtype)
    images = make_ct(
        LARGE_VOLUME, RescaleIntercept=intercept, PixelRepresentation=int(dtype == "<i2")
    )
    for image, plane in zip(images, stored, strict=True):
        set_pixels(image, plane, dtype)
    hu = stored.astype(int) + intercept

    expected = np.where(hu <= -1500, -1000, np.maximum(hu, -1024))

    np.testing.assert_array_equal(load_images(images).voxels, expected)
