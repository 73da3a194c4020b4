"""The state of unfinished backfills. Each has its own tables of remaining work."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from dicomnode.storage.cases import add_to_total
from dicomnode.storage.tables import Table, Txn

if TYPE_CHECKING:
    from dicomnode.dicom.files import DicomFile


@dataclass(frozen=True)
class BackfillRequest:
    """The parameters of a backfill. A backfill with equal parameters resumes where it stopped."""

    source: str  # an AE title, or a directory's absolute path
    first: date | None = None
    last: date | None = None

    @property
    def id(self) -> str:
        """It is stored in table names, so the hashed text must never change."""
        text = f"Order(source={self.source!a}, first={self.first!a}, last={self.last!a})"
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def includes_date(self, study_date: date | None) -> bool:
        if study_date is None:
            return self.first is None and self.last is None
        return (self.first or study_date) <= study_date <= (self.last or study_date)


class BackfillProgress(Struct, frozen=True, array_like=True):
    listed_from: date | None = None  # of a PACS, which is listed backwards in time
    is_listed: bool = False
    study_count: int = 0  # listed as possibly having cases
    instance_count: int = 0  # fetched
    failure_count: int = 0
    scanned_count: int = 0  # studies of any kind, in a PACS
    excluded_count: int = 0  # studies that the exclusion list kept from being fetched
    found_counts: dict[str, int] = {}  # studies by kind; one may be of several
    skipped_counts: dict[str, int] = {}  # studies by cause


class PendingStudy(Struct, frozen=True, array_like=True):
    study_uid: str
    study_date: date | None = None
    series_count: int | None = None  # if the archive reports it
    description: str = ""

    @property
    def key(self) -> str:
        """Sorts the newest first."""
        return f"{(date.max - (self.study_date or date.min)).days:07} {self.study_uid}"


class ArchiveSeries(Struct, frozen=True, array_like=True):
    """A series, as an archive describes it. All but the UIDs may be unknown."""

    study_uid: str
    uid: str
    modality: str = ""
    frame_of_reference_uid: str = ""
    instance_count: int | None = None
    description: str = ""
    body_part: str = ""

    @classmethod
    def from_file(cls, file: DicomFile, instance_count: int) -> ArchiveSeries:
        location = file.study_uid, file.series_uid, file.modality, file.frame_of_reference_uid
        return cls(*location, instance_count, file.series_description, file.body_part)


class ArchiveFile(Struct, frozen=True, array_like=True):
    path: bytes
    uid: str
    sop_class_uid: str
    number: int | None = None  # InstanceNumber

    @classmethod
    def from_file(cls, file: DicomFile) -> ArchiveFile:
        return cls(os.fsencode(file.path), file.uid, file.sop_class_uid, file.instance_number)


BACKFILLS = Table("backfills", BackfillProgress, rebuild="keep", erase="keep")  # by request ID


class BackfillState:
    """The tables of one backfill."""

    def __init__(self, request: BackfillRequest) -> None:
        self.request = request
        self.pending_studies = self._create_table("todo", PendingStudy)
        self.studies_to_answer = self._create_table("to-answer", str)  # if answers were requested
        # The contents of a source directory, by `make_archive_key`.
        self.paths = self._create_table("paths", bool)
        self.series = self._create_table("series", ArchiveSeries)
        self.files = self._create_table("files", ArchiveFile)

    def _create_table[V](self, suffix: str, row_type: type[V]) -> Table[V]:
        name = f"backfill-{self.request.id}-{suffix}"
        return Table(name, row_type, rebuild="keep", erase="sweep")

    def get_progress(self, txn: Txn) -> BackfillProgress:
        return BACKFILLS.get(txn, self.request.id) or BackfillProgress()

    def set_progress(self, txn: Txn, **fields: object) -> None:
        BACKFILLS.put(txn, self.request.id, replace(self.get_progress(txn), **fields))

    def add_to_counts(self, txn: Txn, **increments: int) -> None:
        progress = self.get_progress(txn)
        self.set_progress(txn, **{k: getattr(progress, k) + n for k, n in increments.items()})

    def count_studies(self, txn: Txn, found: Iterable[str], skipped: Mapping[str, int]) -> None:
        progress = self.get_progress(txn)
        found_counts = Counter(progress.found_counts) + Counter(found)
        skipped_counts = Counter(progress.skipped_counts) + Counter(skipped)
        self.set_progress(txn, found_counts=dict(found_counts), skipped_counts=dict(skipped_counts))

    def has_study_files(self, txn: Txn, study_uid: str) -> bool:
        return bool(self.series.list_by_prefix(txn, make_archive_key(study_uid)))

    def add_studies(self, txn: Txn, studies: Iterable[PendingStudy]) -> None:
        for study in studies:
            self.pending_studies.put(txn, study.key, study)

    def complete_study(self, txn: Txn, study: PendingStudy, uids_to_answer: Iterable[str]) -> None:
        self.pending_studies.delete(txn, study.key)
        for uid in uids_to_answer:
            self.studies_to_answer.put(txn, uid, uid)

    def complete_answer(self, txn: Txn, study_uid: str) -> None:
        self.studies_to_answer.delete(txn, study_uid)

    def add_file(self, txn: Txn, file: DicomFile) -> None:
        """Of two files with one UID in a series, the first is kept."""
        self.paths.put(txn, make_archive_key(file.path), True)
        series_key = make_archive_key(file.study_uid, file.series_uid)
        if not self.files.has(txn, key := series_key + make_archive_key(file.uid)):
            self.files.put(txn, key, ArchiveFile.from_file(file))
            series = self.series.get(txn, series_key) or ArchiveSeries.from_file(file, 0)
            count = (series.instance_count or 0) + 1
            self.series.put(txn, series_key, replace(series, instance_count=count))

    def finish(self, txn: Txn) -> BackfillProgress:
        """Delete the state, so that the same request starts anew, and return the final counts."""
        progress = self.get_progress(txn)
        BACKFILLS.delete(txn, self.request.id)
        add_to_total(txn, "backfills", not progress.failure_count)  # those that were complete
        for table in (
            self.pending_studies,
            self.studies_to_answer,
            self.paths,
            self.series,
            self.files,
        ):
            table.clear(txn)
        return progress


def make_archive_key(*parts: str | Path) -> str:
    """Hash each part to a fixed length, so that a key prefix selects a study or a series."""
    return "".join(hashlib.sha256(os.fsencode(part)).hexdigest()[:24] for part in parts)
