"""The file that replaces the images of a released series. It is primary data.

It holds the series' crops and coarse volumes, and all that a rebuild needs to catalogue it.
"""

import hashlib
from compression import zstd
from functools import lru_cache
from pathlib import Path

import msgspec

from dicomnode.imaging.model import RetainedPixels
from dicomnode.storage.cases import AssembledSeries
from dicomnode.storage.catalogue import Instance, Series, Study
from dicomnode.storage.files import ObjectFiles
from dicomnode.util.errors import CorruptionError

RETAINED_SUFFIX = ".retained"


class SeriesRecord(msgspec.Struct, frozen=True):
    """The rows of a series at its release."""

    series: Series
    study: Study
    peer: str  # that confirmed the images
    images: tuple[Instance, ...]
    assembled: AssembledSeries | None
    case_image_uids: tuple[str, ...] = ()
    # The table name, key and value of rows that cannot be derived again without the images.
    analyses: tuple[tuple[str, bytes, bytes], ...] = ()


class RetainedFile(msgspec.Struct, frozen=True):
    record: SeriesRecord
    pixels: RetainedPixels


def make_retained_name(study_uid: str, series_uid: str) -> str:
    """Return the name of a series' retained file, relative to `objects/`."""
    digest = hashlib.sha256(series_uid.encode()).hexdigest()[:32]
    return ObjectFiles.make_name(study_uid, digest).removesuffix(".dcm") + RETAINED_SUFFIX


def encode_retained_file(retained: RetainedFile) -> bytes:
    options: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}
    return zstd.compress(msgspec.msgpack.encode(retained), options=options)


def decode_retained_file(content: bytes) -> RetainedFile:
    """Raises CorruptionError unless `content` matches its checksum."""
    try:
        return msgspec.msgpack.decode(zstd.decompress(content), type=RetainedFile)
    except (zstd.ZstdError, msgspec.DecodeError) as error:
        raise CorruptionError("a retained file is damaged") from error


def read_retained_file(path: Path) -> RetainedFile | None:
    """Return None if the file is missing or corrupt."""
    try:
        stat = path.stat()
        return _read_version(path, (stat.st_ino, stat.st_mtime_ns, stat.st_size))
    except FileNotFoundError, CorruptionError:
        return None


@lru_cache(maxsize=2)  # a card reads two series, each slice by slice
def _read_version(path: Path, version: tuple[int, ...]) -> RetainedFile:
    return decode_retained_file(path.read_bytes())
