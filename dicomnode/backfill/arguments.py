"""Parses the arguments of a backfill. Cheap to import, so that an error is reported at once."""

import calendar
import os
import re
from datetime import date, datetime, timedelta
from pathlib import Path

from dicomnode.settings import Settings
from dicomnode.storage.backfills import BackfillRequest
from retrieval.errors import InputError
from retrieval.paths import is_dir

_YEAR_FIRST = re.compile(r"(\d{4})(?:[-/. ](\d\d?)(?:[-/. ](\d\d?))?)?|(\d{4})(\d\d)(\d\d)?")
_YEAR_LAST = re.compile(r"(?:(\d\d?)[-/. ]+)?(\d\d?)[-/. ]+(\d{4})")
_DAYS_AGO = {"today": 0, "yesterday": 1}
_MIN_YEAR = 1900


def parse_date_range(text: str, today: date) -> tuple[date, date]:
    """Return the first and last day of the year, month or day in `text`.

    Raises InputError if `text` is invalid or ambiguous.
    """
    normalized = " ".join(text.lower().split())
    if normalized in _DAYS_AGO:
        return (today - timedelta(_DAYS_AGO[normalized]),) * 2
    year, month, day = _parse_date_fields(normalized)
    try:
        first = date(year, 1 if month is None else month, 1 if day is None else day)
    except ValueError:
        raise InputError(f"{text!r} is not a day of the calendar; write it as 2021-03-31") from None
    if not _MIN_YEAR <= year <= today.year + 100:
        raise InputError(f"{text!r} reads as the year {year}; write it as 2021-03-31")
    last_month = month or 12
    return first, date(year, last_month, day or calendar.monthrange(year, last_month)[1])


def _parse_date_fields(text: str) -> tuple[int, int | None, int | None]:
    if match := _YEAR_FIRST.fullmatch(text):
        year, *rest = (int(group) for group in match.groups() if group)
        month, day, *_ = *rest, None, None
        return year, month, day
    if match := _YEAR_LAST.fullmatch(text):
        if not match[1]:
            return int(match[3]), int(match[2]), None
        a, b, year = map(int, match.groups())
        if a != b and 1 <= a <= 12 and 1 <= b <= 12:
            raise InputError(
                f"{text!r} could be {year}-{b:02}-{a:02} or {year}-{a:02}-{b:02}: "
                "write the one that you mean"
            )
        return year, min(a, b), max(a, b)
    return _parse_named_month(text)


def _parse_named_month(text: str) -> tuple[int, int, int | None]:
    words = " ".join(re.sub(r"[-/.,]|(?<=\d)(st|nd|rd|th)\b", " ", text).split())
    for pattern in ("%d {} %Y", "{} %d %Y", "{} %Y"):
        for month_format in ("%b", "%B"):
            try:
                parsed = datetime.strptime(words, pattern.format(month_format))
            except ValueError:
                continue
            return parsed.year, parsed.month, parsed.day if "%d" in pattern else None
    raise InputError(f"{text!r} is not a date with a four-digit year; write it as 2021-03-31")


def parse_backfill_request(
    settings: Settings, source: str, first: str | None, last: str | None
) -> BackfillRequest:
    today = date.today()
    request = BackfillRequest(
        _resolve_source(settings, source),
        None if first is None else parse_date_range(first, today)[0],
        None if last is None else parse_date_range(last, today)[1],
    )
    if request.first and request.first > (request.last or today):
        raise InputError(f"--from {request.first} is after {request.last or 'today'}")
    return request


def _resolve_source(settings: Settings, text: str) -> str:
    """Return a peer's AE title or a directory's absolute path."""
    if text in settings.peers:
        return text
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises on an unknown user)
    if not text or not is_dir(path):
        peers = ", ".join(settings.peers) or "none are listed"
        raise InputError(f"{text!r} is neither a directory nor one of the [peers] ({peers})")
    return str(path.resolve())
