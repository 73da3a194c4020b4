"""The directory scan: finds DICOM files by content, whatever their names, and identifies them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from pydicom import Dataset, dcmread

from dicomnode.dicom.header import get_instance_uids, read_header_from_file
from dicomnode.dicom.sop_classes import MODALITY_BY_SOP_CLASS
from dicomnode.dicom.values import get_date, get_integer, get_string
from dicomnode.util.errors import wrap_input_errors
from retrieval.errors import InputError
from retrieval.paths import exists, is_dir, is_file

type SkipCallback = Callable[[Path, str, bool], None]
"""Called with a skipped path, the reason, and whether that is a problem."""

_DICOMDIR_SOP_CLASS = b"1.2.840.10008.1.3.10"
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")  # the last is big endian


@dataclass(frozen=True, slots=True)
class DicomFile:
    """A file, and the attributes that sort it into its series and study."""

    path: Path
    uid: str
    sop_class_uid: str
    series_uid: str
    study_uid: str
    modality: str
    frame_of_reference_uid: str
    series_description: str
    study_date: date | None
    study_description: str
    body_part: str
    instance_number: int | None


def find_dicom_files(
    paths: Iterable[Path], on_skip: SkipCallback = lambda *_: None
) -> Iterator[Path]:
    """Yield each DICOM file under `paths` once, in a fixed order. Symbolic links are followed.

    Raises InputError, before any file is yielded, if a path does not exist.
    """
    roots = list(paths)
    for root in roots:
        if not exists(root):
            raise InputError(f"no such file or directory: {root}")
    return _walk_paths(roots[::-1], on_skip)


def identify_files(paths: Iterable[Path], on_skip: SkipCallback) -> Iterator[DicomFile]:
    """Yield the files at `paths`. One that is unreadable or lacks a UID is a problem."""
    for path in paths:
        try:
            header = read_file_header(path)
            uids = get_instance_uids(header)
        except InputError as error:
            on_skip(path, str(error), True)
            continue
        modality = MODALITY_BY_SOP_CLASS.get(uids[1]) or get_string(header, "Modality").upper()
        frame_uid = get_string(header, "FrameOfReferenceUID")
        description, day = get_string(header, "SeriesDescription"), get_date(header, "StudyDate")
        texts = get_string(header, "StudyDescription"), get_string(header, "BodyPartExamined")
        number = get_integer(header, "InstanceNumber")
        yield DicomFile(path, *uids, modality, frame_uid, description, day, *texts, number)


def read_file_header(path: Path) -> Dataset:
    """Return the elements before the pixels of the file at `path`, or raise InputError."""
    with _wrap_read_errors(), path.open("rb") as file:
        return read_header_from_file(file)


def read_dicom_file(path: Path, **options: Any) -> Dataset:
    """Return the dataset at `path`, or raise InputError. `options` are those of `dcmread`."""
    with _wrap_read_errors():
        return dcmread(path, force=True, **options)


@contextmanager
def _wrap_read_errors() -> Iterator[None]:
    with wrap_input_errors("not readable as DICOM"):
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror or 'it is cut short'}") from error


def _walk_paths(pending: list[Path], on_skip: SkipCallback) -> Iterator[Path]:
    seen = set()
    while pending:
        path = pending.pop()
        try:
            stat = path.stat()
            # Some network shares give every file the inode 0.
            identity = (stat.st_dev, stat.st_ino) if stat.st_ino else path.resolve()
            if identity in seen:
                continue
            seen.add(identity)
            if is_dir(path):
                pending.extend(sorted(path.iterdir(), reverse=True))
            elif reason := _get_skip_reason(path):
                on_skip(path, reason, False)
            else:
                yield path
        except OSError as error:
            on_skip(path, f"cannot be read: {error.strerror}", True)


def _get_skip_reason(path: Path) -> str:
    if not is_file(path):  # opening a pipe would block
        return "not a regular file"
    with path.open("rb") as file:
        prefix = file.read(512)
    if prefix[128:132] == b"DICM":
        return "a DICOMDIR, which only lists other files" if _DICOMDIR_SOP_CLASS in prefix else ""
    # Without a preamble, the SOP Class UID is still among the first few elements.
    is_bare_dataset = prefix[:2] in _FIRST_GROUPS and b"1.2.840.10008." in prefix
    return "" if is_bare_dataset else "not a DICOM file"
