"""Finds every matching study on a PACS that truncates its C-FIND responses.

Some refuse a query with too many matches. Others stop at their limit, and end with Cancel or even
Success. The limit is unknown, but any result shorter than another one is complete. So only one
that failed or equals the longest so far may be truncated, and its query is split: by date, by
time of day, and by a prefix of PatientID and AccessionNumber. Every archive matches on these
required keys.

A study whose required key is empty matches any value of that key (PS3.4 C.2.2.1.2), and so every
subquery. Splitting by a key stops where it separates nothing, and a search has a query budget.
"""

import math
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from statistics import median_low

from pydicom import Dataset

from dicomnode.dicom.values import get_date, get_string, get_time
from dicomnode.network.client import RequestRefusedError
from dicomnode.network.dimse import StatusCode

type FindFunction = Callable[[dict[str, str]], Iterator[Dataset]]
"""Yields the studies that match these keys, and may then raise RequestRefusedError."""

type MatchesByUid = dict[str, Dataset]  # by Study Instance UID
type FindResult = tuple[list[Dataset], RequestRefusedError | None]

MAX_QUERIES = 12_000  # in one search
_BASE_QUERIES = 3_000  # the budget of a search, which each study that it finds raises by 10
_MAX_VALUE_LENGTH = 64  # of a PatientID; it bounds the depth of the recursion
_MIN_PLAUSIBLE_LIMIT = 10  # of a PACS that truncates its replies

_WHOLE_DAY = (0, 86399)
_PREFIX_KEYWORDS = ("PatientID", "AccessionNumber")
_WILDCARDS = set("*?\\%_")  # of DICOM and of SQL
_LITERAL_CHARACTERS = set(string.digits + string.ascii_letters + string.punctuation) - _WILDCARDS
# A query that is refused outright is narrowed to these limits, where size cannot be the cause.
_MIN_SPAN_SECONDS, _MAX_PREFIX_LENGTH = 60, 24


@dataclass(frozen=True)
class SplittableQuery:
    date_range: tuple[date, date]
    time_range_seconds: tuple[int, int] = _WHOLE_DAY
    exact_values: tuple[str, ...] = ()  # values of the first keywords in `_PREFIX_KEYWORDS`
    prefix: str = ""  # of the next
    # The unique key, date and time. Others than these make it a query for series or instances.
    keywords: tuple[str, str, str] = ("StudyInstanceUID", "StudyDate", "StudyTime")

    @property
    def keys(self) -> dict[str, str]:
        keys = dict(zip(_PREFIX_KEYWORDS, self.exact_values, strict=False))
        _, date_keyword, time_keyword = self.keywords
        keys[date_keyword] = "-".join(dict.fromkeys(f"{bound:%Y%m%d}" for bound in self.date_range))
        if (seconds := self.time_range_seconds) != _WHOLE_DAY:
            start, end = (f"{s // 3600:02}{s // 60 % 60:02}{s % 60:02}" for s in seconds)
            keys[time_keyword] = f"{start if seconds[0] else '00'}-{end}.999999"
        if self.prefix:
            keys[_PREFIX_KEYWORDS[len(self.exact_values)]] = f"{self.prefix}*"
        return keys


def collect_matches(matches: Iterator[Dataset]) -> FindResult:
    """Return the matches of a C-FIND, and the refusal that ended it, if any."""
    collected = []
    try:
        for match in matches:
            collected.append(match)
    except RequestRefusedError as refusal:
        return collected, refusal
    return collected, None


@dataclass
class _Traversal:
    """The state of one call of `StudySearch.find_all`."""

    send_query: FindFunction
    matches_by_uid: MatchesByUid = field(default_factory=dict)
    # Each date whose result may be truncated, with that result's length.
    truncations: list[tuple[date, float]] = field(default_factory=list)
    query_count: int = 0

    @property
    def is_over_budget(self) -> bool:
        return self.query_count >= min(_BASE_QUERIES + 10 * len(self.matches_by_uid), MAX_QUERIES)

    def run_query(self, query: SplittableQuery) -> FindResult:
        self.query_count += 1
        matches, refusal = collect_matches(self.send_query(query.keys))
        (first, last), (uid_keyword, date_keyword, _) = query.date_range, query.keywords
        if not all(first <= (get_date(match, date_keyword) or first) <= last for match in matches):
            message = f"the PACS does not match on {date_keyword}, as DICOM requires"
            raise RequestRefusedError(message)
        self.matches_by_uid |= {uid: m for m in matches if (uid := get_string(m, uid_keyword))}
        return matches, refusal

    def record_truncation(self, query: SplittableQuery, match_count: float) -> None:
        self.truncations += [(study_date, match_count) for study_date in set(query.date_range)]


class StudySearch:
    """Learns the result limit of one PACS across searches.

    A result that ends with Success counts as complete unless `may_be_limit` accepts its length.
    """

    def __init__(self, may_be_limit: Callable[[int], bool] = lambda _: True) -> None:
        self._may_be_limit = may_be_limit
        self.max_match_count = 2  # any shorter result is complete
        self._undated_uids: set[str] = set()  # that an earlier search found, and nothing else

    def find_all(
        self, send_query: FindFunction, query: SplittableQuery
    ) -> tuple[MatchesByUid, list[date]]:
        """Return the matches of `query`, and the dates on which more may be hidden."""
        traversal = _Traversal(send_query)
        matches, refusal = result = traversal.run_query(query)
        # A few undated studies match every range of dates, and are split only the first time.
        if refusal or _get_uids(matches) != self._undated_uids:
            self._split_query(traversal, query, result)
        by_uid = traversal.matches_by_uid
        is_undated = not any(get_date(match, query.keywords[1]) for match in by_uid.values())
        if is_undated and len(by_uid) < _MIN_PLAUSIBLE_LIMIT:
            self._undated_uids = set(by_uid)
        dates = {day for day, count in traversal.truncations if count >= self.max_match_count}
        return by_uid, sorted(dates)

    def _split_query(
        self, traversal: _Traversal, query: SplittableQuery, result: FindResult
    ) -> None:
        """Run the subqueries of `query` recursively, unless `result` is known to be complete."""
        matches, refusal = result
        if not refusal and len(matches) < self.max_match_count:
            return
        if refusal and refusal.code == StatusCode.CANCELLED and query.prefix and not matches:
            return  # Orthanc has counted the names that match in the other letter case
        self.max_match_count = max(self.max_match_count, len(matches))
        if not (refusal or self._may_be_limit(len(matches))):
            return
        match_count = math.inf if refusal else len(matches)
        subqueries = (
            _split_by_date(query, matches)
            or _split_by_time(query, matches)
            or _split_by_prefix(query, matches)
        )
        if refusal and not subqueries and not matches:
            raise refusal
        # Subqueries by prefix omit the studies whose key is empty.
        if not subqueries or (subqueries[0].prefix and "" in _list_prefix_values(query, matches)):
            traversal.record_truncation(query, match_count)
        for subquery in subqueries:
            if traversal.is_over_budget:
                traversal.record_truncation(subquery, match_count)
                continue
            subquery_result = traversal.run_query(subquery)
            if _is_prefix_ineffective(subquery, matches, subquery_result[0]):
                traversal.record_truncation(query, match_count)
                next_key_query = replace(query, exact_values=(*query.exact_values, ""), prefix="")
                if not query.prefix and len(next_key_query.exact_values) < len(_PREFIX_KEYWORDS):
                    self._split_query(traversal, next_key_query, result)
                return
            self._split_query(traversal, subquery, subquery_result)


def _get_uids(matches: list[Dataset]) -> set[str]:
    return {get_string(match, "StudyInstanceUID") for match in matches}


def _is_prefix_ineffective(
    subquery: SplittableQuery, parent_matches: list[Dataset], matches: list[Dataset]
) -> bool:
    """Return whether `subquery` repeats its parent's matches, though none has its prefix.

    The key is then empty in those studies, or ignored, and every other subquery would do the same.
    """
    if not (subquery.prefix and matches) or _get_uids(matches) != _get_uids(parent_matches):
        return False
    prefix, values = subquery.prefix.casefold(), _list_prefix_values(subquery, matches)
    return not any(value.casefold().startswith(prefix) for value in values)


def _split_by_date(query: SplittableQuery, matches: list[Dataset]) -> list[SplittableQuery]:
    first, last = query.date_range
    dates = [day for match in matches if (day := get_date(match, query.keywords[1]))]
    if first == last or (matches and not dates):  # each subquery would return the same ones
        return []
    middle = median_low(dates) if dates else first + (last - first) / 2
    spans = (first, middle - timedelta(1)), (middle, middle), (middle + timedelta(1), last)
    return [replace(query, date_range=span) for span in spans if span[0] <= span[1]]


def _split_by_time(query: SplittableQuery, matches: list[Dataset]) -> list[SplittableQuery]:
    """The ranges overlap, since archives that compare times as text put 1030 before 103000."""
    start, end = query.time_range_seconds
    times = [get_time(match, query.keywords[2]) for match in matches]
    seconds = {t.hour * 3600 + t.minute * 60 + t.second for t in times if t is not None}
    if not matches:
        split_points = [(start + end) // 2] if end - start > _MIN_SPAN_SECONDS else []
    elif None in times or len(seconds) < 2 or min(seconds) < start or max(seconds) > end + 1:
        split_points = []  # a range would miss some, would not separate them, or is ignored
    else:
        split_points = [second for second in seconds if start < second < end]
    if not split_points:
        return []
    middle = median_low(split_points)
    return [replace(query, time_range_seconds=span) for span in ((start, middle), (middle, end))]


def _split_by_prefix(query: SplittableQuery, matches: list[Dataset]) -> list[SplittableQuery]:
    is_exhausted = not matches and len(query.prefix) >= _MAX_PREFIX_LENGTH
    if is_exhausted or len(query.exact_values) == len(_PREFIX_KEYWORDS):
        return []
    prefix, values = query.prefix, _list_prefix_values(query, matches)
    if not all(value.casefold().startswith(prefix.casefold()) for value in values if value):
        return []
    observed = {value[len(prefix) : len(prefix) + 1] for value in values} - {"", *"*?\\"}
    characters = sorted(_LITERAL_CHARACTERS | observed) if len(prefix) < _MAX_VALUE_LENGTH else []
    subqueries = [replace(query, prefix=prefix + character) for character in characters]
    if prefix:
        subqueries.append(replace(query, exact_values=(*query.exact_values, prefix), prefix=""))
    return subqueries


def _list_prefix_values(query: SplittableQuery, matches: list[Dataset]) -> list[str]:
    return [get_string(match, _PREFIX_KEYWORDS[len(query.exact_values)]) for match in matches]
