"""Which timestamps belong to a contact gap, whatever the zones of the writer and the node."""

import random
import time
from datetime import UTC, datetime, timedelta

import pytest

from dicomnode.backfill.gap_search import SCAN_DELAY_SECONDS, GapTiming, GapWindow
from dicomnode.dicom.building import build_dataset
from dicomnode.storage.contact_gaps import ContactGap
from tests.backfill.outage import set_timestamp

START = datetime(2026, 3, 8, 9, 55, tzinfo=UTC)  # 5 minutes before daylight saving in Los Angeles
MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)


@pytest.fixture(params=["UTC", "PST8PDT", "NZST-12"], autouse=True)
def node_zone(request, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", request.param)
        time.tzset()
        yield
    time.tzset()


def create_window(first_contact=START - 1000 * HOUR, **options):
    times = (timestamp.timestamp() for timestamp in (START, START + 10 * MINUTE, first_contact))
    return GapWindow(ContactGap("PACS", *times), **options)


def create_match(timestamp, prefix="Content", **values):
    return set_timestamp([build_dataset(**values)], prefix, timestamp=timestamp)[0]


def test_an_object_of_the_gap_is_inside_in_every_zone_and_with_a_skewed_clock():
    generator, window = random.Random(0), create_window()
    for _ in range(500):
        offset = generator.randint(-48, 56) * 15 * MINUTE
        timestamp = START + generator.uniform(-14, 24) * MINUTE + offset
        match = create_match(timestamp)
        if generator.random() < 0.5:
            hours, minutes = divmod(abs(offset) // MINUTE, 60)
            match.TimezoneOffsetFromUTC = f"{'-' if offset.days else '+'}{hours:02}{minutes:02}"
        if generator.random() < 0.2:
            del match.ContentTime
        assert window.classify(match, ["ContentDate"]) == GapTiming.INSIDE
        assert window.date_range[0] <= timestamp.date() <= window.date_range[1]


@pytest.mark.parametrize(
    "match",
    [
        create_match(START - 13 * HOUR),
        create_match(START + 15 * HOUR),
        create_match(START - 20 * MINUTE, TimezoneOffsetFromUTC="+0000"),
        create_match(START, TimezoneOffsetFromUTC="+0100"),
        build_dataset(ContentDate="20260306"),
        build_dataset(ContentDate=""),
    ],
)
def test_timestamp_outside_the_gap_in_every_zone_is_outside(match):
    assert create_window().classify(match, ["ContentDate"]) == GapTiming.OUTSIDE


def test_timestamp_before_the_first_contact_is_ambiguous():
    window = create_window(first_contact=START - MINUTE)
    earlier = min(START.astimezone().replace(tzinfo=UTC), START) - HOUR
    assert window.classify(create_match(earlier), ["ContentDate"]) == GapTiming.AMBIGUOUS
    for timestamp in (START, START.astimezone()):
        assert window.classify(create_match(timestamp), ["ContentDate"]) == GapTiming.INSIDE


def test_the_newest_study_rules_out_zones_for_the_scanners():
    now = (START + 10 * MINUTE).astimezone()
    site_start = now.replace(tzinfo=UTC) - 10 * MINUTE
    earlier, running = (create_match(site_start - n * HOUR, "Study") for n in (3.5, 1.5))
    window = create_window(delay_seconds=SCAN_DELAY_SECONDS)
    assert (
        window.narrow_to_site([earlier], now).classify(earlier, ["StudyDate"]) == GapTiming.INSIDE
    )
    narrowed = window.narrow_to_site([create_match(site_start + 20 * HOUR, "Study")], now)
    assert narrowed.classify(earlier, ["StudyDate"]) == GapTiming.OUTSIDE
    assert narrowed.classify(running, ["StudyDate"]) == GapTiming.INSIDE
