"""The console's upload: stores a DICOM file, or those in a ZIP file, and reports each outcome."""

import errno
import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from io import BytesIO
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Literal
from urllib.parse import unquote
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

import msgspec
from fastapi import APIRouter, Header, Response
from starlette.concurrency import run_in_threadpool

from dicomnode.network.dimse import report_failure
from dicomnode.settings import Settings
from dicomnode.storage import job_queue
from dicomnode.storage.catalogue import INSTANCES, Instance
from dicomnode.storage.conflicts import CONFLICT_MESSAGES, PATIENT_CLAIMS, QUARANTINE
from dicomnode.storage.intake import identify_instance
from dicomnode.storage.store import Store
from dicomnode.util.errors import wrap_input_errors
from dicomnode.web.context import AdminContext, RequestContext
from dicomnode.web.dicomweb.streaming import MAX_IN_MEMORY_BYTES, ChunkedResponse
from retrieval.errors import InputError

MAX_ZIP_DEPTH = 2  # an archive may hold archives, but those may hold none
MAX_ZIP_FILES = 100_000
COMPARISON_TIMEOUT_SECONDS = 45  # for a worker to compare a file with the stored one of its UID

_ENCRYPTED_FLAG = 0x1
_DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")

type NamedContent = tuple[str, bytes | InputError]  # a path, and its bytes or why it is unreadable
type UploadOutcome = Literal[
    "new", "corrected", "repeated", "conflicting", "undecided", "excluded", "skipped", "failed"
]

router = APIRouter(tags=["DICOMweb"])


def _is_zip_name(name: str) -> bool:
    return name.lower().endswith(".zip") and not _is_resource_fork(name)


def _is_resource_fork(name: str) -> bool:
    """macOS adds a file "._NAME" of its own metadata for each file that it archives."""
    return name.rpartition("/")[2].startswith("._")


@dataclass
class ZipReader:
    """Reads one upload. Nested archives count against the same limits. It writes no file."""

    max_file_count: int
    max_total_bytes: int
    max_file_bytes: int
    file_count: int = 0
    total_bytes: int = 0

    def iterate_files(self, name: str, file: IO[bytes], depth: int = 1) -> Iterator[NamedContent]:
        """Yield each file's path, with its content or with why that cannot be read."""
        try:
            archive, members = self._open_archive(file, depth)
        except InputError as error:
            yield name, error
            return
        with archive:
            for member in members:
                path = f"{name}/{member.filename}"
                try:
                    content = self._read_member(archive, member)
                except InputError as error:
                    yield path, error
                    continue
                if _is_zip_name(path):
                    yield from self.iterate_files(path, BytesIO(content), depth + 1)
                else:
                    yield path, content

    def _open_archive(self, file: IO[bytes], depth: int) -> tuple[ZipFile, list[ZipInfo]]:
        """Check the declared sizes, beyond which `_read_member` never reads."""
        if depth > MAX_ZIP_DEPTH:
            raise InputError(f"ZIP files are nested more than {MAX_ZIP_DEPTH} deep")
        with wrap_input_errors("not readable as a ZIP file"):
            archive = ZipFile(file)
        members = [member for member in archive.infolist() if not member.is_dir()]
        file_count = self.file_count + len(members)
        total_bytes = self.total_bytes + sum(member.file_size for member in members)
        if file_count > self.max_file_count:
            raise InputError(f"the ZIP file holds over {self.max_file_count:,} files")
        if total_bytes > self.max_total_bytes:
            limit_mb = self.max_total_bytes >> 20
            raise InputError(f"the ZIP file unpacks to over {limit_mb} MB (web.max_upload_mb)")
        self.file_count, self.total_bytes = file_count, total_bytes
        return archive, members

    def _read_member(self, archive: ZipFile, member: ZipInfo) -> bytes:
        _check_file_size(member.file_size, self.max_file_bytes)
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise InputError("the file is encrypted: unpack the ZIP file with its password first")
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # others inflate without bound
            raise InputError(
                f"ZIP compression method {member.compress_type} is not supported: unpack it first"
            )
        with wrap_input_errors("the file is damaged in its ZIP"), archive.open(member) as stream:
            return stream.read(member.file_size + 1)


def _check_file_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise InputError(f"the file is over {max_bytes >> 20} MB (dicom.max_object_mb)")


class UploadResult(msgspec.Struct):
    name: str
    outcome: UploadOutcome
    study: str = ""
    detail: str = ""


@router.post("/files", response_class=Response)
async def upload_file(
    context: AdminContext,
    x_file_name: Annotated[str, Header(description="Percent-encoded; NAME.zip is unpacked")] = "",
) -> Response:
    """Store a DICOM file, or those in a ZIP file. The reply has one line of JSON for each."""
    store = context.store
    with ExitStack() as stack:
        file = stack.enter_context(
            SpooledTemporaryFile(MAX_IN_MEMORY_BYTES, dir=str(store.files.incoming_directory))
        )
        async for chunk in context.request.stream():
            await run_in_threadpool(_append_chunk, store, file, chunk)
        lines = _generate_lines(context, unquote(x_file_name), file)
        response = await run_in_threadpool(ChunkedResponse, lines, "application/x-ndjson")
        stack.pop_all()  # `lines` closes the file
    return response


def _append_chunk(store: Store, file: IO[bytes], chunk: bytes) -> None:
    if not store.disk_guard.has_space_for(len(chunk)):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    file.write(chunk)


def _generate_lines(context: RequestContext, name: str, file: IO[bytes]) -> Generator[bytes]:
    with file:
        for result in _store_files(context, name, file):
            yield msgspec.json.encode(result) + b"\n"
    yield b"\n"  # an empty archive has no other line


def _store_files(context: RequestContext, name: str, file: IO[bytes]) -> Iterator[UploadResult]:
    quarantined: list[tuple[str, Instance]] = []
    for path, content in _read_files(context.node.settings, name, file):
        result = _store_file(context, path, content)
        if isinstance(result, Instance):
            quarantined.append((path, result))
        else:
            yield result
    timeout_seconds = COMPARISON_TIMEOUT_SECONDS
    for path, instance in quarantined:
        result = _wait_for_comparison(context.store, path, instance, timeout_seconds)
        timeout_seconds = 0 if result.outcome == "undecided" else timeout_seconds
        yield result


def _read_files(settings: Settings, name: str, file: IO[bytes]) -> Iterator[NamedContent]:
    max_file_bytes = settings.dicom.max_object_mb << 20
    if _is_zip_name(name):
        reader = ZipReader(MAX_ZIP_FILES, settings.web.max_upload_mb << 20, max_file_bytes)
        yield from reader.iterate_files(name, file)
        return
    try:
        _check_file_size(file.tell(), max_file_bytes)
    except InputError as error:
        yield name, error
    else:
        file.seek(0)
        yield name, file.read()


def _store_file(
    context: RequestContext, name: str, content: bytes | InputError
) -> UploadResult | Instance:
    """Return the instance if it is quarantined, since its outcome is not known yet."""
    store = context.store
    if isinstance(content, InputError):
        return UploadResult(name, "failed", detail=str(content))
    if not _is_meant_as_dicom(name, content):
        return UploadResult(name, "skipped", detail="not a DICOM object")
    try:
        receipt = context.node.receive(content, source=context.actor, live=True)
    except Exception as error:  # the other files may be valid
        status = report_failure(error, context.actor)
        return UploadResult(name, "failed", detail=status.error_message)
    instance = receipt.instance
    match receipt.outcome:
        case "aside":
            return instance
        case "excluded":
            return UploadResult(name, "excluded")
        case "repeat":
            return UploadResult(name, "repeated", instance.study_uid)
    with store.read() as txn:
        claims = PATIENT_CLAIMS.get(txn, instance.study_uid) or ()
    if any(claim.instance_uid == instance.uid for claim in claims):
        return UploadResult(name, "conflicting", instance.study_uid, CONFLICT_MESSAGES["report"])
    return UploadResult(name, "new", instance.study_uid)


def _is_meant_as_dicom(name: str, content: bytes) -> bool:
    """Tell a DICOM object, valid or damaged, from a file that is none."""
    if name.rpartition("/")[2].upper() == "DICOMDIR" or _is_resource_fork(name):
        return False
    if content[128:132] == b"DICM" or name.lower().endswith(_DICOM_SUFFIXES):
        return True
    try:
        identify_instance(content, "")
    except InputError:
        return False
    return True


def _wait_for_comparison(
    store: Store, name: str, instance: Instance, timeout_seconds: float
) -> UploadResult:
    def is_compared() -> bool:
        with store.read() as txn:
            return job_queue.find_job(txn, "aside", instance.file) is None

    store.wait_until(is_compared, timeout_seconds)
    with store.read() as txn:
        quarantined, stored = QUARANTINE.get(txn, instance.file), INSTANCES.get(txn, instance.uid)
    if quarantined and quarantined.cause:
        message = CONFLICT_MESSAGES[quarantined.cause]
        return UploadResult(name, "conflicting", instance.study_uid, message)
    if quarantined:
        return UploadResult(name, "undecided", instance.study_uid)
    is_replacement = stored is not None and stored.file == instance.file
    return UploadResult(name, "corrected" if is_replacement else "repeated", instance.study_uid)
