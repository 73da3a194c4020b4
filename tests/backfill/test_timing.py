"""Dates, hours and rates."""

from datetime import date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.backfill.arguments import parse_date_range
from dicomnode.backfill.throttle import Clock, Throttle
from dicomnode.settings.sections import WorkingHours
from retrieval.errors import InputError

TODAY = date(2024, 6, 15)
MONDAY = datetime(2024, 6, 10)
DATE_FORMATS = [
    "%Y-%m-%d",
    "%Y%m%d",
    " %Y/%m/%d",
    "%Y.%-m.%-d",
    "%-d %B %Y",
    "%b %d, %Y",
    "%d-%b-%Y",
]


class FakeTime:
    """A clock that moves only when it is slept on."""

    def __init__(self, start):
        self.elapsed = 0.0
        self.clock = Clock(
            lambda: start + timedelta(0, self.elapsed), lambda: self.elapsed, self.advance
        )

    def advance(self, seconds):
        self.elapsed += seconds


@given(st.dates(date(1950, 1, 1), TODAY), st.sampled_from(DATE_FORMATS))
def test_date_is_parsed_in_every_format(day, date_format):
    assert parse_date_range(day.strftime(date_format), TODAY) == (day, day)


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("2020", "2020-01-01", "2020-12-31"),
        *((text, "2020-02-01", "2020-02-29") for text in ("2020-02", "2/2020", "Feb 2020")),
        *((text, "2021-03-31", "2021-03-31") for text in ("31.3.2021", "3/31/2021")),
        ("March 1st, 2021", "2021-03-01", "2021-03-01"),
        ("Yesterday", "2024-06-14", "2024-06-14"),
    ],
)
def test_year_month_or_day_is_parsed_as_a_range(text, first, last):
    assert [*map(str, parse_date_range(text, TODAY))] == [first, last]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("03/04/2021", "could be 2021-04-03 or 2021-03-04"),
        *((text, "not a day") for text in ("2021-02-30", "2021-00", "31122021", "00/13/2021")),
        ("010203", "reads as the year 102"),
        *((text, "four-digit year") for text in ("1/2/21", "", "soon")),
    ],
)
def test_invalid_or_ambiguous_date_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_date_range(text, TODAY)


@pytest.mark.parametrize("text", ["19:00-06:00", "19-6", "7pm to 6 AM", "1900–0600", "19-24, 0-6"])
def test_hours_run_over_midnight(text):
    open_ = [h for h in range(24) if WorkingHours.parse(text).includes(MONDAY + timedelta(hours=h))]
    assert open_ == [*range(6), *range(19, 24)]


@pytest.mark.parametrize("text", ["night", "25-6", "6-6", "7-11pm", "19:60-6", "13pm-2am"])
def test_unclear_hours_are_refused(text):
    with pytest.raises(InputError, match=text):
        WorkingHours.parse(text)


@pytest.mark.parametrize(("day", "waited_hours"), [(0, 7), (5, 0)])
def test_work_waits_for_its_hours(day, waited_hours):
    time, reasons = FakeTime(MONDAY + timedelta(day, hours=12)), set()
    Throttle(
        hours=WorkingHours.parse("19-6, weekends"), report_wait=reasons.add, clock=time.clock
    ).wait()
    assert time.elapsed == 3600 * waited_hours
    assert ("waits for its hours" in reasons) == bool(waited_hours)


@given(st.lists(st.tuples(st.integers(0, 500), st.floats(0, 100))))
def test_the_rate_is_kept_and_no_time_is_wasted(series):
    time = FakeTime(MONDAY)
    throttle = Throttle(10, clock=time.clock)
    for instance_count, seconds in series:
        throttle.wait()
        time.advance(seconds)
        throttle.record_work(instance_count)
    throttle.wait()
    assert time.elapsed == pytest.approx(sum(max(n / 10, seconds) for n, seconds in series))


def test_work_waits_for_queue_capacity():
    time = FakeTime(MONDAY)
    Throttle(has_queue_capacity=lambda: time.elapsed > 5, clock=time.clock).wait()
    assert 5 < time.elapsed < 6
