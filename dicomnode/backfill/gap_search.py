"""Finds by C-FIND the marks, rejection notes and PET-CTs that were created in a contact gap.

Every PACS matches on StudyDate, which finds new studies. Instances added to an older study are
found only by relational queries, on optional keys (PS3.4 C.4.1.2.2.1). Many writers omit
SeriesDate, so a modality is covered only if the PACS matches on its instance-level date.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from enum import IntEnum
from functools import partial

from pydicom import Dataset

from dicomnode.backfill import archives
from dicomnode.backfill.archives import IMAGE_MODALITIES, PacsArchive, is_literal_key
from dicomnode.backfill.study_search import MatchesByUid, SplittableQuery, StudySearch
from dicomnode.dicom.values import get_date, get_integer, get_string, get_time, get_timezone
from dicomnode.network.client import ConnectionLostError, RequestRefusedError
from dicomnode.network.dimse import StatusCode
from dicomnode.node import Node
from dicomnode.storage.backfills import ArchiveSeries
from dicomnode.storage.contact_gaps import ContactGap

_HOUR_SECONDS = 3600.0
CLOCK_SKEW_SECONDS = _HOUR_SECONDS / 4
SCAN_DELAY_SECONDS = 2 * _HOUR_SECONDS  # from the start of a scan until its last series is stored
_MIN_UTC_OFFSET_SECONDS, _MAX_UTC_OFFSET_SECONDS = -12 * _HOUR_SECONDS, 14 * _HOUR_SECONDS
_INSTANCE_DATE_KEYWORDS = {  # by modality, the date that its IOD requires
    "KO": "ContentDate",
    "SEG": "ContentDate",
    "SR": "ContentDate",
    "RTSTRUCT": "StructureSetDate",
    "PR": "PresentationCreationDate",
}
_SERIES_KEYWORDS = ("Manufacturer", "SeriesDate", "SeriesTime", "TimezoneOffsetFromUTC")
_UID_KEYWORDS = {"SERIES": "SeriesInstanceUID", "IMAGE": "SOPInstanceUID"}
_NO_PREFIX_SPLIT = ("", "")  # splitting one patient's instances would cost thousands of queries
_LIMIT_STATUSES = (StatusCode.OUT_OF_RESOURCES, StatusCode.CANCELLED)
_MAX_UNDATED_MATCHES = 1000  # of one query, on a PACS where an empty date matches any range
_SAMPLE_SEARCH_DAYS = (7, 365, 36_500)


class GapTiming(IntEnum):
    """Of several timestamps on one object, the highest counts."""

    OUTSIDE = 0
    AMBIGUOUS = 1  # in the gap in some time zone, but in the node's before its first contact
    INSIDE = 2


def _get_time_keyword(date_keyword: str) -> str:
    return date_keyword.removesuffix("Date") + "Time"


@dataclass(frozen=True)
class GapWindow:
    """Decides whether a DICOM timestamp lies in a contact gap.

    A timestamp is on the clock of the device that wrote it, and rarely names its zone. Web viewers
    write UTC and scanners local time, and a node in a container may know neither.
    """

    gap: ContactGap
    delay_seconds: float = 0  # by which a timestamp may precede the storing of its object
    min_utc_offset_seconds: float = _MIN_UTC_OFFSET_SECONDS

    @property
    def date_range(self) -> tuple[date, date]:
        """The first and last date that an object of the gap may have, in any zone."""
        first = self.gap.start - CLOCK_SKEW_SECONDS - self.delay_seconds + _MIN_UTC_OFFSET_SECONDS
        last = self.gap.end + CLOCK_SKEW_SECONDS + _MAX_UTC_OFFSET_SECONDS
        return datetime.fromtimestamp(first, UTC).date(), datetime.fromtimestamp(last, UTC).date()

    def classify(self, match: Dataset, date_keywords: Iterable[str]) -> GapTiming:
        timings = (self._classify_timestamp(match, keyword) for keyword in date_keywords)
        return max(timings, default=GapTiming.OUTSIDE)

    def narrow_to_site(self, studies: Iterable[Dataset], now: datetime) -> GapWindow:
        """Return the window for the site's scanners, whose clock has reached its newest study.

        `now` is in the node's zone, which is never ruled out.
        """
        spans = filter(None, (_read_time_span(study, "StudyDate") for study in studies))
        offsets = (first - now.timestamp() - CLOCK_SKEW_SECONDS for first, _ in spans)
        own_offset = now.replace(tzinfo=UTC).timestamp() - now.timestamp()
        min_offset = min(max((self.min_utc_offset_seconds, *offsets)), own_offset)
        return replace(self, min_utc_offset_seconds=min_offset)

    def _classify_timestamp(self, match: Dataset, date_keyword: str) -> GapTiming:
        if (span := _read_time_span(match, date_keyword)) is None:
            return GapTiming.OUTSIDE
        first, last = span
        if stated_zone := get_timezone(match):
            min_offset = max_offset = stated_zone.utcoffset(None).total_seconds()
            likely_offset = min_offset
        else:
            min_offset, max_offset = self.min_utc_offset_seconds, _MAX_UTC_OFFSET_SECONDS
            local_start = datetime.fromtimestamp(self.gap.start)
            likely_offset = min(local_start.replace(tzinfo=UTC).timestamp() - self.gap.start, 0)
        if (
            last - min_offset < self.gap.start - CLOCK_SKEW_SECONDS - self.delay_seconds
            or first - max_offset > self.gap.end + CLOCK_SKEW_SECONDS
        ):
            return GapTiming.OUTSIDE
        is_before_contact = last - likely_offset < self.gap.first_contact - CLOCK_SKEW_SECONDS
        return GapTiming.AMBIGUOUS if is_before_contact else GapTiming.INSIDE


def _read_time_span(match: Dataset, date_keyword: str) -> tuple[float, float] | None:
    """Return the first and last second since 1970 of a timestamp, read as UTC."""
    if (match_date := get_date(match, date_keyword)) is None:
        return None
    match_time = get_time(match, _get_time_keyword(date_keyword))
    first = datetime.combine(match_date, match_time or time.min, UTC)
    return first.timestamp(), datetime.combine(match_date, match_time or time.max, UTC).timestamp()


@dataclass
class GapCandidate:
    """A series with instances that were created in the gap."""

    series: ArchiveSeries
    manufacturer: str
    timing: GapTiming
    sop_classes: dict[str, str]  # by instance UID; empty for the whole series


class _UnsupportedQueryError(Exception):
    """The PACS refuses a relational query, or ignores its date."""


def _is_round_number(match_count: int) -> bool:
    return match_count >= 10 and (match_count % 5 == 0 or match_count.bit_count() == 1)


class GapSearch:
    """`run` fills `candidates`, and `limitations` with each reason why they may be incomplete."""

    def __init__(self, node: Node, gap: ContactGap) -> None:
        self.pacs = PacsArchive(node, gap.ae_title, may_be_limit=_is_round_number)
        self.candidates: list[GapCandidate] = []
        self.limitations: list[str] = []
        self._aborted_keywords: set[str] = set()  # each query by these may cost a whole timeout
        self._mark_window = GapWindow(gap)
        self.scan_window = GapWindow(gap, SCAN_DELAY_SECONDS)
        self._searches = {level: StudySearch(_is_round_number) for level in _UID_KEYWORDS}
        self._matched_series_uids: set[str] = set()  # by a query for instances

    def run(self) -> None:
        """Raises RequestRefusedError if the PACS refuses a query that DICOM requires of it."""
        query = SplittableQuery(self.scan_window.date_range, exact_values=_NO_PREFIX_SPLIT)
        studies, truncated_dates = self.pacs.find_studies(query, "TimezoneOffsetFromUTC")
        now = datetime.now().astimezone()
        self.scan_window = self.scan_window.narrow_to_site(studies.values(), now)
        self._search_marks()
        # Marks that the relational queries may have missed are looked for in the new studies.
        modalities = {"PT", *(_INSTANCE_DATE_KEYWORDS if self.limitations else ())}
        if truncated_dates:
            self.limitations.append("its limit on C-FIND results may hide studies")
        new_studies = {
            uid: study
            for uid, study in studies.items()
            if self.scan_window.classify(study, ["StudyDate"])
            if modalities & (archives.get_study_modalities(study) or modalities)
        }
        for match in self._find_relational("SERIES", "PT", "SeriesDate")[0].values():
            if self.scan_window.classify(match, ["SeriesDate"]):
                new_studies.setdefault(get_string(match, "StudyInstanceUID"), Dataset())
        for study_uid in filter(is_literal_key, new_studies):
            self._search_study(study_uid, new_studies[study_uid])

    def _search_marks(self) -> None:
        for modality, date_keyword in _INSTANCE_DATE_KEYWORDS.items():
            matches, limitation = self._find_relational("IMAGE", modality, date_keyword)
            self.limitations += filter(None, [limitation])
            matches |= self._find_relational("IMAGE", modality, "InstanceCreationDate")[0]
            for uid, match in matches.items():
                self._matched_series_uids.add(get_string(match, "SeriesInstanceUID"))
                keywords = date_keyword, "InstanceCreationDate", "SeriesDate"
                timing = self._mark_window.classify(match, keywords)
                self._add_candidate(match, modality, timing, uid)
            for uid, match in self._find_relational("SERIES", modality, "SeriesDate")[0].items():
                if limitation or uid not in self._matched_series_uids:
                    timing = self._mark_window.classify(match, ["SeriesDate"])
                    self._add_candidate(match, modality, timing)
        is_empty = not (self.limitations or self._matched_series_uids)
        if is_empty and not self._supports_relational_queries():
            self.limitations.append("it returns no matches to a relational C-FIND")

    def _search_study(self, study_uid: str, study: Dataset) -> None:
        """Add the marks of a study that is new, and all of a PET-CT of which a series is new."""
        series_count = get_integer(study, "NumberOfStudyRelatedSeries")
        matches, is_truncated = self.pacs.find_series(study_uid, series_count, *_SERIES_KEYWORDS)
        if is_truncated:
            self.limitations.append("its limit on C-FIND results may hide series")
        study_timing = self.scan_window.classify(study, ["StudyDate"])
        modalities = [get_string(match, "Modality").upper() for match in matches]
        scan_timings = (
            self.scan_window.classify(match, ["SeriesDate"])
            for match, modality in zip(matches, modalities, strict=True)
            if modality in IMAGE_MODALITIES
        )
        petct_timing = max((study_timing, *scan_timings))
        for match, modality in zip(matches, modalities, strict=True):
            match.StudyInstanceUID = study_uid
            if modality in _INSTANCE_DATE_KEYWORDS:
                if get_string(match, "SeriesInstanceUID") not in self._matched_series_uids:
                    self._add_candidate(match, modality, study_timing)
            elif modality in IMAGE_MODALITIES and IMAGE_MODALITIES.issubset(modalities):
                self._add_candidate(match, modality, petct_timing)

    def _add_candidate(
        self, match: Dataset, modality: str, timing: GapTiming, instance_uid: str = ""
    ) -> None:
        series = archives.create_archive_series(get_string(match, "StudyInstanceUID"), match)
        if timing and is_literal_key(series.study_uid) and is_literal_key(series.uid):
            series = replace(series, modality=modality)
            manufacturer = get_string(match, "Manufacturer")
            sop_classes = {instance_uid: get_string(match, "SOPClassUID")} if instance_uid else {}
            self.candidates.append(GapCandidate(series, manufacturer, timing, sop_classes))

    def _find_relational(
        self, level: str, modality: str, date_keyword: str
    ) -> tuple[MatchesByUid, str]:
        """Return the matches on a date by UID, and why they may be incomplete, or ""."""
        window = self.scan_window if modality in IMAGE_MODALITIES else self._mark_window
        keywords = _UID_KEYWORDS[level], date_keyword, _get_time_keyword(date_keyword)
        query = SplittableQuery(window.date_range, exact_values=_NO_PREFIX_SPLIT, keywords=keywords)
        undated_uids: set[str] = set()
        run_query = partial(self._iterate_dated_matches, level, modality, query, undated_uids)
        if date_keyword in self._aborted_keywords:
            return {}, f"it aborts a C-FIND by {date_keyword}"
        try:
            matches, truncated_dates = self._searches[level].find_all(run_query, query)
        except ConnectionLostError:
            self._aborted_keywords.add(date_keyword)
            return {}, f"it aborts a C-FIND for {modality} objects by {date_keyword}"
        except RequestRefusedError, _UnsupportedQueryError:
            return {}, f"it does not answer a C-FIND for {modality} objects by {date_keyword}"
        if truncated_dates:
            return matches, f"its limit on C-FIND results may hide {modality} objects"
        return matches, f"it has {modality} objects without {date_keyword}" if undated_uids else ""

    def _iterate_dated_matches(
        self,
        level: str,
        modality: str,
        query: SplittableQuery,
        undated_uids: set[str],
        keys: dict[str, str],
    ) -> Iterator[Dataset]:
        """Yield the dated matches. Only a refusal that a result limit may cause is re-raised."""
        uid_keyword, date_keyword, time_keyword = query.keywords
        return_keywords = ["StudyInstanceUID", "SeriesInstanceUID", time_keyword, *_SERIES_KEYWORDS]
        if level == "IMAGE":
            return_keywords += ["InstanceCreationDate", "InstanceCreationTime"]
        keys = dict.fromkeys(return_keywords, "") | keys | {"Modality": modality}
        has_match = False
        try:
            with self.pacs.connect(relational=True) as find:
                for match in find(level, **keys):
                    has_match = True
                    match_date, (first, last) = get_date(match, date_keyword), query.date_range
                    if (
                        date_keyword not in match
                        or not first <= (match_date or first) <= last
                        or get_string(match, "Modality").upper() not in ("", modality)
                        or not all(get_string(match, keyword) for keyword in return_keywords[:2])
                        or len(undated_uids) > _MAX_UNDATED_MATCHES
                    ):
                        raise _UnsupportedQueryError
                    if match_date:
                        yield match
                    else:
                        undated_uids.add(get_string(match, uid_keyword))
        except RequestRefusedError as refusal:
            if has_match or refusal.code in _LIMIT_STATUSES:
                raise
            raise _UnsupportedQueryError from refusal

    def _supports_relational_queries(self) -> bool:
        """Distinguish an empty gap from a PACS that returns no match to any relational query."""
        with suppress(RequestRefusedError):
            if (uid := self._find_sample_instance_uid()) is None:
                return True  # it holds nothing
            with self.pacs.connect(relational=True) as find:
                matches = list(find("IMAGE", SOPInstanceUID=uid, ContentDate="")) if uid else []
            return any("ContentDate" in match for match in matches)
        return False

    def _find_sample_instance_uid(self) -> str | None:
        """Return an instance by hierarchical queries; "" if the PACS lists a study without any."""
        last = self.scan_window.date_range[1]
        for day_count in _SAMPLE_SEARCH_DAYS:
            first = max(last - timedelta(day_count), archives.MIN_STUDY_DATE)
            with self.pacs.connect() as find:
                study = next(find("STUDY", **SplittableQuery((first, last)).keys), None)
            if study is not None:
                all_series, _ = self.pacs.list_series(get_string(study, "StudyInstanceUID"), 1)
                all_series.sort(key=lambda series: series.instance_count or 0)
                return next((uid for s in all_series for uid in self.pacs.list_instances(s)), "")
        return None
