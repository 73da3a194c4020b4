"""Rewrites an object uncompressed, for a peer that does not accept its stored transfer syntax."""

from io import BytesIO

import numpy as np
from pydicom import Dataset, dcmread, dcmwrite, uid

from dicomnode.dicom import values
from dicomnode.dicom.decoder import PixelDecoder, pack_bits
from dicomnode.dicom.transfer_syntaxes import NATIVE_SYNTAXES
from dicomnode.util.errors import wrap_input_errors
from retrieval.errors import InputError

_WORD_BYTES = {"OW": 2, "OF": 4, "OL": 4, "OD": 8, "OV": 8}
_ALWAYS_LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)


def transcode_instance(content: bytes, syntax: str) -> bytes:
    """Return the file in `content` in `syntax`, Explicit or Implicit VR Little Endian.

    The SOP Instance UID is kept. Decodes pixels, so the node calls it in a worker. Raises
    InputError if the object cannot be decoded.
    """
    with wrap_input_errors("an object cannot be decoded"):
        dataset = dcmread(BytesIO(content), force=True)
        stored_syntax = values.get_transfer_syntax(dataset)
        is_big_endian = stored_syntax == uid.ExplicitVRBigEndian
        if stored_syntax not in NATIVE_SYNTAXES and "PixelData" in dataset:
            _decompress_pixel_data(dataset, stored_syntax)
        elif is_big_endian:
            _swap_words(dataset)
        dataset.file_meta.TransferSyntaxUID = uid.UID(syntax)
        output = BytesIO()
        unencoded = Dataset(dataset)  # has no original encoding, so pydicom converts byte order
        unencoded.file_meta = dataset.file_meta
        dcmwrite(output, unencoded if is_big_endian else dataset, enforce_file_format=True)
    return output.getvalue()


def _decompress_pixel_data(dataset: Dataset, stored_syntax: str) -> None:
    frames = PixelDecoder.from_header(dataset).decode_frames(dataset.PixelData)
    try:
        rgb_frames = [frame.convert_to_rgb() for frame in frames]
    except InputError as error:
        raise InputError(f"cannot be decoded: {error}") from error
    arrays = [frame.pixels for frame in rgb_frames]
    if dataset.BitsAllocated == 1:  # native one-bit frames follow each other without padding
        arrays = [pack_bits(arrays)]
    padding = bytes(sum(array.nbytes for array in arrays) % 2)
    pixel_data = b"".join([*(np.ascontiguousarray(array).data for array in arrays), padding])
    dataset.add_new("PixelData", "OW" if dataset.BitsAllocated > 8 else "OB", pixel_data)
    dataset.PhotometricInterpretation = rgb_frames[0].photometric_interpretation
    if dataset.SamplesPerPixel > 1:
        dataset.PlanarConfiguration = 0
    if stored_syntax in _ALWAYS_LOSSY:  # the transfer syntax will no longer imply it
        dataset.LossyImageCompression = "01"
    for keyword in ("ExtendedOffsetTable", "ExtendedOffsetTableLengths"):
        dataset.pop(keyword, None)
    icon = values.get_first_item(dataset, "IconImageSequence")
    if "PixelData" in icon and icon["PixelData"].is_undefined_length:  # compressed too
        del dataset.IconImageSequence


def _swap_words(dataset: Dataset) -> None:
    """Byte-swap big-endian bulk data; pydicom does so only for the values that it parses."""
    for element in dataset.iterall():
        if element.VR in _WORD_BYTES and element.value:
            size = _WORD_BYTES[element.VR]
            element.value = np.frombuffer(element.value, f"u{size}").byteswap().tobytes()
