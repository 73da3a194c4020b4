"""Response bodies that are sent in chunks, so that a slow client holds little memory."""

import os
import re
import secrets
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from io import BytesIO
from tempfile import TemporaryFile
from typing import BinaryIO

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from dicomnode.storage.store import Store

CHUNK_BYTES = 1 << 20
MAX_IN_MEMORY_BYTES = 4 << 20


@dataclass(frozen=True)
class ResponsePart:
    media_type: str
    transfer_syntax: str
    location: str  # the URL of the resource (PS3.18 8.6.1.2.1)
    file: BinaryIO  # closed once it is sent


class ChunkedResponse(StreamingResponse):
    """Reads the first chunk at once, so that its failure has a status. Always closes `chunks`."""

    def __init__(self, chunks: Generator[bytes], media_type: str) -> None:
        self._chunks = chunks
        self._first_chunks = [next(chunks)]
        super().__init__(self._iterate_chunks(self._first_chunks, chunks), media_type=media_type)

    @staticmethod
    def _iterate_chunks(first_chunks: list[bytes], chunks: Iterator[bytes]) -> Iterator[bytes]:
        yield first_chunks.pop()
        yield from chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            with suppress(ValueError):  # at shutdown, a thread may still be running the generator
                self._chunks.close()


def spool_content(store: Store, content: bytes) -> BinaryIO:
    """Return `content` as a file: an unlinked one in the data directory if it is large and fits."""
    if len(content) <= MAX_IN_MEMORY_BYTES or not store.disk_guard.has_space_for(len(content)):
        return BytesIO(content)
    file = TemporaryFile(dir=store.files.incoming_directory)  # noqa: SIM115 (the response closes it)
    file.write(content)
    return file


def build_single_part_response(part: ResponsePart) -> ChunkedResponse:
    size = part.file.seek(0, os.SEEK_END)
    response = ChunkedResponse(_read_chunks(part.file), part.media_type)
    response.headers.update({"Content-Length": str(size), "Content-Location": part.location})
    return response


def build_multipart_response(media_type: str, parts: Iterator[ResponsePart]) -> ChunkedResponse:
    """Send `parts`, each of which is made only when the one before it has been sent."""
    boundary = secrets.token_hex(16)

    def generate_chunks() -> Generator[bytes]:
        delimiter = f"--{boundary}"
        for part in parts:
            syntax = re.sub(r"[^0-9.]", "", part.transfer_syntax)
            head = (
                f"{delimiter}\r\nContent-Type: {part.media_type}; transfer-syntax={syntax}\r\n"
                f"Content-Length: {part.file.seek(0, os.SEEK_END)}\r\n"
                f"Content-Location: {part.location}\r\n\r\n"
            )
            yield from _read_chunks(part.file, head.encode())
            delimiter = f"\r\n--{boundary}"
        yield f"{delimiter}--".encode()

    content_type = f'multipart/related; type="{media_type}"; boundary={boundary}'
    return ChunkedResponse(generate_chunks(), content_type)


def _read_chunks(file: BinaryIO, prefix: bytes = b"") -> Generator[bytes]:
    with closing(file):
        file.seek(0)
        yield prefix + file.read(CHUNK_BYTES)
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
