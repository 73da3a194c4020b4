"""The sources of a backfill, a PACS and a directory, behind one `Archive` protocol."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import Protocol

from pydicom import Dataset

from dicomnode.backfill.study_search import (
    MatchesByUid,
    SplittableQuery,
    StudySearch,
    collect_matches,
)
from dicomnode.dicom.building import UTF8, build_dataset
from dicomnode.dicom.files import read_file_header
from dicomnode.dicom.values import get_date, get_integer, get_string, get_strings
from dicomnode.indexing.file_import import FileImport
from dicomnode.network.client import (
    ConnectionLostError,
    PeerConnection,
    RequestRefusedError,
    connect_to_peer,
)
from dicomnode.network.negotiation import STUDY_FIND
from dicomnode.network.remote_series import ExcludedStudyError, RemoteSeries
from dicomnode.network.sample_fetch import fetch_samples
from dicomnode.network.series_fetch import fetch_series
from dicomnode.node import Node
from dicomnode.storage.backfills import ArchiveFile, ArchiveSeries, BackfillState, make_archive_key
from dicomnode.storage.screening import is_banned
from dicomnode.storage.store import Store
from retrieval.errors import InputError

type SeriesListing = tuple[list[ArchiveSeries], bool]
"""A study's series, and whether relevant ones may be missing from the list."""

IMAGE_MODALITIES = frozenset({"CT", "PT"})
MARK_MODALITIES = frozenset({"SR", "SEG", "RTSTRUCT", "PR"})
REJECTION_MODALITIES = frozenset({"KO"})  # which may reject images or marks
DOCUMENT_MODALITIES = frozenset({"DOC", "OT"})  # which may be reports in PDF
FETCHED_MODALITIES = IMAGE_MODALITIES | MARK_MODALITIES | REJECTION_MODALITIES

MIN_STUDY_DATE = date(1900, 1, 1)

_RETURN_KEYWORDS = {
    "STUDY": "StudyInstanceUID StudyDate StudyTime AccessionNumber ModalitiesInStudy PatientID "
    "NumberOfStudyRelatedSeries StudyDescription",
    "SERIES": "SeriesInstanceUID Modality FrameOfReferenceUID NumberOfSeriesRelatedInstances "
    "SeriesDescription BodyPartExamined",
    "IMAGE": "SOPInstanceUID SOPClassUID InstanceNumber",
}


class Archive(Protocol):
    """Methods raise RequestRefusedError for one study's failure, and PeerError in an outage."""

    def list_series(self, study_uid: str, expected_count: int | None) -> SeriesListing:
        """`expected_count` is NumberOfStudyRelatedSeries, if known."""

    def list_instances(self, series: ArchiveSeries) -> dict[str, str]:
        """Return the SOP Class UID, which may be empty, by SOP Instance UID."""

    def has_instance(self, series: ArchiveSeries, uid: str) -> bool: ...

    def list_ordered_uids(self, series: ArchiveSeries) -> list[str]:
        """Return the SOP Instance UIDs by InstanceNumber; none if the archive refuses."""

    def read_samples(self, series: ArchiveSeries, uids: Sequence[str]) -> list[bytes]:
        """Return the files of `uids` without storing them; none if any is unavailable."""

    def fetch_series(self, series: ArchiveSeries) -> int:
        """Store `series` and return its instance count, or raise ExcludedStudyError."""


def is_literal_key(value: str) -> bool:
    """Return whether a value, used as a C-FIND key, matches itself and nothing else."""
    return bool(value) and not any(character in value for character in "*?\\")


def get_study_modalities(study: Dataset) -> set[str]:
    return {modality.upper() for modality in get_strings(study, "ModalitiesInStudy")}


def may_contain_cases(modalities: Collection[str]) -> bool:
    """Any CT may. Marks count beside a PET or in a study of their own, and not beside an MR."""
    present = set(modalities) - {*DOCUMENT_MODALITIES, "REG"}
    are_marks_usable = "PT" in present or present <= FETCHED_MODALITIES
    return "CT" in present or (are_marks_usable and bool(present & MARK_MODALITIES))


def _sort_by_number(numbers: Mapping[str, int | None]) -> list[str]:
    return sorted(numbers, key=lambda uid: (numbers[uid] or 0, len(uid), uid))


class DirectoryIndex(Protocol):
    """The headers of a directory tree."""

    def list_series(self, study_uid: str) -> list[ArchiveSeries]: ...

    def list_files(self, series: ArchiveSeries, *instance_uid: str) -> list[ArchiveFile]: ...


@dataclass(frozen=True)
class StoredDirectoryIndex:
    """What `list_directory_studies` has recorded in `state`."""

    store: Store
    state: BackfillState

    def list_series(self, study_uid: str) -> list[ArchiveSeries]:
        with self.store.read() as txn:
            return self.state.series.list_by_prefix(txn, make_archive_key(study_uid))

    def list_files(self, series: ArchiveSeries, *instance_uid: str) -> list[ArchiveFile]:
        prefix = make_archive_key(series.study_uid, series.uid, *instance_uid)
        with self.store.read() as txn:
            return self.state.files.list_by_prefix(txn, prefix)


class DirectoryArchive:
    def __init__(self, node: Node, index: DirectoryIndex) -> None:
        self._node, self._index, self._list_files = node, index, index.list_files

    def list_series(self, study_uid: str, expected_count: int | None) -> SeriesListing:
        return self._index.list_series(study_uid), False

    def list_ordered_uids(self, series: ArchiveSeries) -> list[str]:
        return _sort_by_number({file.uid: file.number for file in self._list_files(series)})

    def read_samples(self, series: ArchiveSeries, uids: Sequence[str]) -> list[bytes]:
        files = (file for uid in uids for file in self._list_files(series, uid))
        paths = [Path(os.fsdecode(file.path)) for file in files]
        if paths and self._is_banned(paths[0]):
            raise ExcludedStudyError(series.study_uid)
        try:
            return [path.read_bytes() for path in paths]
        except OSError:  # the import reports it
            return []

    def list_instances(self, series: ArchiveSeries) -> dict[str, str]:
        return {file.uid: file.sop_class_uid for file in self._list_files(series)}

    def has_instance(self, series: ArchiveSeries, uid: str) -> bool:
        return bool(self._list_files(series, uid))

    def fetch_series(self, series: ArchiveSeries) -> int:
        importer = FileImport(self._node, live=False)
        paths = [Path(os.fsdecode(file.path)) for file in self._list_files(series)]
        if paths and self._is_banned(paths[0]):
            raise ExcludedStudyError(series.study_uid)
        for path in paths:
            importer.import_file(path)
            if importer.outcomes["excluded"]:
                raise ExcludedStudyError(series.study_uid)
        self._node.store.spool.commit()
        if importer.failures:
            raise RequestRefusedError(importer.failures[0])
        return importer.outcomes.total()

    def _is_banned(self, path: Path) -> bool:
        try:
            header = read_file_header(path)
        except InputError:  # the import reports it
            return False
        return is_banned(self._node.store, header)


def create_archive_series(study_uid: str, match: Dataset) -> ArchiveSeries:
    return ArchiveSeries(
        study_uid,
        get_string(match, "SeriesInstanceUID"),
        get_string(match, "Modality").upper(),
        get_string(match, "FrameOfReferenceUID"),
        get_integer(match, "NumberOfSeriesRelatedInstances") or None,
        get_string(match, "SeriesDescription"),
        get_string(match, "BodyPartExamined"),
    )


class PacsArchive:
    """A PACS, queried hierarchically and on required keys only, with one association per call.

    `on_query` is called for each C-FIND and sample. `may_be_limit` is passed to `StudySearch`.
    """

    def __init__(
        self,
        node: Node,
        ae_title: str,
        on_query: Callable[[], None] = lambda: None,
        may_be_limit: Callable[[int], bool] = lambda _: True,
    ) -> None:
        self.ae_title = ae_title
        self._node, self._on_query = node, on_query
        self._search = StudySearch(may_be_limit)

    def check_connection(self) -> None:
        """Raise PeerError unless the PACS accepts a C-FIND association."""
        with self.connect():
            pass

    def find_studies(
        self, query: SplittableQuery, *return_keywords: str
    ) -> tuple[MatchesByUid, list[date]]:
        """Return the matches, and the dates on which a result limit may hide more."""
        with self.connect() as find:
            return_keys = dict.fromkeys(return_keywords, "")
            return self._search.find_all(lambda keys: find("STUDY", **return_keys | keys), query)

    def find_undated_studies(self) -> MatchesByUid:
        """Return the studies that no range of dates matches. Many archives refuse this query."""
        matches_by_uid = {}
        with suppress(ConnectionLostError, RequestRefusedError), self.connect() as find:
            for match in find("STUDY"):
                if not get_date(match, "StudyDate"):
                    matches_by_uid[get_string(match, "StudyInstanceUID")] = match
        return matches_by_uid

    def list_series(self, study_uid: str, expected_count: int | None) -> SeriesListing:
        matches, is_truncated = self.find_series(study_uid, expected_count)
        return [create_archive_series(study_uid, match) for match in matches], is_truncated

    def find_series(
        self, study_uid: str, expected_count: int | None, *return_keywords: str
    ) -> tuple[list[Dataset], bool]:
        """Return the matches, and whether some may be missing. Truncation splits by Modality."""
        keys = {"StudyInstanceUID": study_uid, **dict.fromkeys(return_keywords, "")}
        parts = []
        with self.connect() as find:
            matches, refusal = collect_matches(find("SERIES", **keys))
            if refusal and not matches:
                raise refusal
            count = len(matches)
            may_be_at_limit = count >= self._search.max_match_count
            if refusal or (count < expected_count if expected_count else may_be_at_limit):
                for modality in sorted(FETCHED_MODALITIES):
                    parts.append(collect_matches(find("SERIES", **keys, Modality=modality)))
        matches += (match for part, _ in parts for match in part)
        by_uid = {get_string(match, "SeriesInstanceUID"): match for match in matches}
        hit_limit = 0 < count < (expected_count or len(by_uid)) and len(by_uid) != expected_count
        is_truncated = any(error or (hit_limit and len(part) >= count) for part, error in parts)
        return [match for uid, match in by_uid.items() if is_literal_key(uid)], is_truncated

    def list_instances(self, series: ArchiveSeries, uid: str = "") -> dict[str, str]:
        matches = self._find_instances(series, uid)
        return {uid: get_string(match, "SOPClassUID") for uid, match in matches.items()}

    def list_ordered_uids(self, series: ArchiveSeries) -> list[str]:
        matches = {u: m for u, m in self._find_instances(series).items() if is_literal_key(u)}
        return _sort_by_number({u: get_integer(m, "InstanceNumber") for u, m in matches.items()})

    def _find_instances(self, series: ArchiveSeries, uid: str = "") -> MatchesByUid:
        keys = {"StudyInstanceUID": series.study_uid, "SeriesInstanceUID": series.uid}
        with self.connect() as find:
            matches, refusal = collect_matches(find("IMAGE", **keys, SOPInstanceUID=uid))
        return {} if refusal else {get_string(match, "SOPInstanceUID"): match for match in matches}

    def read_samples(self, series: ArchiveSeries, uids: Sequence[str]) -> list[bytes]:
        for _ in uids:
            self._on_query()
        remote = RemoteSeries(self._node, self.ae_title, series.study_uid, series.uid)
        return fetch_samples(remote, uids)

    def has_instance(self, series: ArchiveSeries, uid: str) -> bool:
        """A PACS that answers no IMAGE-level query is assumed to have the instance."""
        matches = self.list_instances(series, uid) if is_literal_key(uid) else {}
        return uid in matches or not (matches or self.list_instances(series))

    def fetch_series(self, series: ArchiveSeries) -> int:
        return fetch_series(self._node, self.ae_title, series.study_uid, series.uid)

    @contextmanager
    def connect(self, relational: bool = False) -> Iterator[Callable[..., Iterator[Dataset]]]:
        """Yield a function that takes a level and keys, and yields the matches of that C-FIND."""
        settings = self._node.settings
        with connect_to_peer(settings, self.ae_title, STUDY_FIND, relational=relational) as peer:
            yield partial(self._find, peer)

    def _find(self, connection: PeerConnection, level: str, **keys: str) -> Iterator[Dataset]:
        self._on_query()
        if not all(value.isascii() for value in keys.values()):
            keys["SpecificCharacterSet"] = UTF8
        return_keys = dict.fromkeys(_RETURN_KEYWORDS[level].split())
        return connection.send_find(build_dataset(QueryRetrieveLevel=level, **return_keys | keys))
