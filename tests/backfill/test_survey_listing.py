"""A survey of a large archive lists a part of it, and estimates the rest."""

from datetime import date, timedelta
from types import SimpleNamespace

import pytest

from dicomnode.backfill import listing
from dicomnode.backfill.throttle import Throttle
from dicomnode.dicom.building import build_dataset
from dicomnode.storage.backfills import BackfillRequest

FIRST_DATE, LAST_DATE = date(2020, 1, 1), date(2022, 12, 31)


def count_daily_studies(day):
    return 0 if day < FIRST_DATE else 4 if day.weekday() >= 5 else 20


@pytest.mark.parametrize("first", [FIRST_DATE, None])
def test_totals_are_estimated_from_a_fraction_of_the_days(monkeypatch, first):
    monkeypatch.setattr(listing, "_TARGET_MATCH_COUNT", 10)
    monkeypatch.setattr(listing, "_MAX_FULLY_LISTED_STUDIES", 200)
    listed_uids = []

    def list_days(start, end):
        return [start + timedelta(offset) for offset in range((end - start).days + 1)]

    def find_studies(query):
        matches = {
            f"1.{day:%Y%m%d}.{number}": build_dataset(
                StudyDate=f"{day:%Y%m%d}", ModalitiesInStudy="MR" if number % 4 else "CT"
            )
            for day in list_days(*query.date_range)
            for number in range(count_daily_studies(day))
        }
        listed_uids.extend(matches)
        return matches, []

    request, pacs = (
        BackfillRequest("PACS", first, LAST_DATE),
        SimpleNamespace(find_studies=find_studies),
    )
    listed = listing.sample_pacs_studies(request, pacs, Throttle(), lambda *_: None)

    total = sum(map(count_daily_studies, list_days(FIRST_DATE, LAST_DATE)))
    assert sum(listed.weights.values()) == pytest.approx(total / 4, rel=0.1)
    assert listed.other_count == pytest.approx(3 * total / 4, rel=0.1)
    assert len(listed_uids) < total / 10
