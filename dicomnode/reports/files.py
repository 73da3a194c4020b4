"""Recognises and reads report files other than DICOM: HL7 v2, FHIR and spreadsheets."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from dicomnode.reports import fhir_reader
from dicomnode.reports.fields import NO_REPORT
from dicomnode.reports.hl7_reader import read_hl7_message
from dicomnode.reports.hl7_segments import split_messages
from dicomnode.reports.model import ReportBatch
from dicomnode.reports.spreadsheet_reader import load_report_table, read_report_table
from retrieval.errors import InputError
from retrieval.paths import is_file

MAX_HL7_FILE_BYTES = 2**30
BATCH_SIZE = 500

type _Format = Literal["hl7", "json", "ndjson", "spreadsheet"]
type _Part = tuple[str, Callable[[], ReportBatch]]  # a position in a file, and its reader

_PREFIX_BYTES = 2**16


def is_report_file(path: Path) -> bool:
    """Return whether `path` is an HL7 or FHIR file, or a spreadsheet with a report column."""
    try:
        file_format = _detect_format(path) if is_file(path) else None
        return bool(load_report_table(path).sheets if file_format == "spreadsheet" else file_format)
    except InputError, OSError:
        return False


def read_report_files(
    paths: Iterable[Path], default_charset: str = ""
) -> Iterator[tuple[Path, ReportBatch]]:
    """Yield at least one batch for each file. Whatever is unreadable is a cause in `skipped`.

    FHIR references are resolved among all of `paths`. Within a batch, merges follow the reports.
    """
    paths = list(paths)
    index = _index_resources(paths)
    for path in paths:
        batch, is_empty = ReportBatch(), True
        for part in _read_parts(_iterate_parts(path, index, default_charset)):
            is_empty = is_empty and part == ReportBatch()
            batch.reports += part.reports
            batch.merges += part.merges
            batch.skipped += part.skipped
            if batch.merges or len(batch.reports) >= BATCH_SIZE:
                yield path, batch
                batch = ReportBatch()
        if is_empty:
            batch.skipped.append(NO_REPORT)
        if batch != ReportBatch():
            yield path, batch


def _detect_format(path: Path) -> _Format | None:
    with path.open("rb") as file:
        prefix = file.read(_PREFIX_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    suffix = path.suffix.lower()
    if suffix == ".hl7" or re.match(rb"(MSH|FHS|BHS)[^\w\s]{4}", prefix):
        return "hl7"
    is_fhir = prefix[:1] in (b"{", b"[") and re.search(rb'"(resourceType|presentedForm)"', prefix)
    if suffix == ".ndjson" or (is_fhir and (suffix == ".jsonl" or re.search(rb"}\r?\n{", prefix))):
        return "ndjson"
    if is_fhir:
        return "json"
    return "spreadsheet" if suffix in (".csv", ".tsv", ".xlsx") else None


def _index_resources(paths: list[Path]) -> fhir_reader.ResourceIndex:
    index = fhir_reader.ResourceIndex()
    for path in paths:
        with suppress(InputError, OSError):  # reported when the file is read for its reports
            if (file_format := _detect_format(path)) in ("json", "ndjson"):
                for _, content in _iterate_json(path, file_format == "ndjson"):
                    with suppress(InputError):
                        index.add_document(fhir_reader.parse_json(content))
    return index


def _iterate_json(path: Path, is_line_delimited: bool) -> Iterator[tuple[str, bytes]]:
    limit = fhir_reader.MAX_JSON_BYTES + 1
    with path.open("rb") as file:
        if not is_line_delimited:
            yield "", file.read(min(limit, path.stat().st_size))
            return
        for number, line in enumerate(iter(partial(file.readline, limit), b""), 1):
            if line.strip():
                yield f"line {number}: ", line
            while len(line) == limit and not line.endswith(b"\n"):  # the rest of a refused line
                line = file.readline(limit)


def _iterate_parts(path: Path, index: fhir_reader.ResourceIndex, charset: str) -> Iterator[_Part]:
    def read_fhir(content: bytes) -> ReportBatch:
        return fhir_reader.read_fhir_document(fhir_reader.parse_json(content), index)

    match file_format := _detect_format(path):
        case "hl7":
            if path.stat().st_size > MAX_HL7_FILE_BYTES:
                raise InputError(f"the file is over {MAX_HL7_FILE_BYTES // 2**20} MB; split it")
            for number, message in enumerate(split_messages(path.read_bytes()), 1):
                yield f"message {number}: ", partial(read_hl7_message, message, charset)
        case "json" | "ndjson":
            for position, content in _iterate_json(path, file_format == "ndjson"):
                yield position, partial(read_fhir, content)
        case "spreadsheet":
            yield "", partial(read_report_table, load_report_table(path))
        case None:
            raise InputError("it is not HL7 v2, FHIR JSON, CSV or Excel")


def _read_parts(parts: Iterator[_Part]) -> Iterator[ReportBatch]:
    try:
        for position, read_part in parts:
            try:
                batch = read_part()
            except InputError as error:
                batch = ReportBatch(skipped=[str(error)])
            batch.skipped = [position + cause for cause in batch.skipped]
            yield batch
    except InputError as error:
        yield ReportBatch(skipped=[str(error)])
    except OSError as error:
        yield ReportBatch(skipped=[f"cannot be read: {error.strerror}"])
