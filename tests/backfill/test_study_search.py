"""Study search against a simulated PACS with each known kind of result limit."""

from datetime import date, timedelta
from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dicomnode.backfill import study_search
from dicomnode.backfill.listing import iterate_candidate_studies
from dicomnode.backfill.study_search import SplittableQuery, StudySearch
from dicomnode.dicom.building import build_dataset
from dicomnode.network.client import RequestRefusedError

DAY = date(2021, 3, 4)
MONTH_QUERY = SplittableQuery((DAY, DAY + timedelta(30)))


def create_study_record(number, day=0, time="100000", patient="", accession=None):
    return {
        "StudyInstanceUID": f"1.{number}",
        "StudyDate": f"{DAY + timedelta(day):%Y%m%d}",
        "StudyTime": time,
        "PatientID": patient or f"P{number}",
        "AccessionNumber": f"A{number}" if accession is None else accession,
    }


class LimitedPacs:
    """Compares dates and times as text."""

    def __init__(self, studies, limit, ending="success", ignores=()):
        self.studies, self.limit, self.ending, self.ignores = studies, limit, ending, ignores
        self.query_count = 0

    def __call__(self, keys):
        self.query_count += 1
        keys = {name: key for name, key in keys.items() if name not in self.ignores}
        matches = [s for s in self.studies if all(self._matches(s, *item) for item in keys.items())]
        is_over = len(matches) > self.limit
        if not (is_over and self.ending == "refusal"):
            yield from (build_dataset(**item) for item in matches[: self.limit])
        if is_over and self.ending != "success":
            raise RequestRefusedError("too many", 0xFE00 if self.ending == "cancel" else 0xA700)

    @staticmethod
    def _matches(study, name, key):
        if name in ("StudyDate", "StudyTime"):
            return bool(study[name]) and key.split("-")[0] <= study[name] <= key.split("-")[-1]
        return fnmatchcase(study[name], key.replace("[", "[[]"))


TIMES = st.sampled_from(["0000", "000000", "1030", "103000", "103000.5", "103001", "235959.9"])
STUDIES = st.lists(st.tuples(st.sampled_from([0, 0, 1, 30]), TIMES, st.sampled_from(["", "", "7"])))


@settings(max_examples=40)
@given(STUDIES, st.integers(2, 5), st.sampled_from(["success", "cancel", "refusal"]))
def test_every_study_is_found_whatever_the_limit(drawn, limit, ending):
    studies = [create_study_record(number, *item) for number, item in enumerate(drawn)]
    matches_by_uid, truncated_dates = StudySearch().find_all(
        LimitedPacs(studies, limit, ending), MONTH_QUERY
    )
    assert (set(matches_by_uid), truncated_dates) == (
        {item["StudyInstanceUID"] for item in studies},
        [],
    )


@pytest.mark.parametrize(("time", "ignores"), [("", ()), ("10{:02}00", ("StudyTime",))])
def test_date_is_split_by_patient_if_times_are_absent_or_ignored(time, ignores):
    pacs = LimitedPacs(
        [create_study_record(n, time=time.format(n)) for n in range(12)], 4, ignores=ignores
    )
    assert len(StudySearch().find_all(pacs, MONTH_QUERY)[0]) == 12


def test_date_that_cannot_be_split_is_reported():
    identical_studies = [create_study_record(n, day=2, patient="7", accession="") for n in range(5)]
    matches_by_uid, truncated_dates = StudySearch().find_all(
        LimitedPacs([*identical_studies, create_study_record(9)], 3), MONTH_QUERY
    )
    assert (len(matches_by_uid), truncated_dates) == (4, [DAY + timedelta(2)])


def test_pacs_without_a_limit_needs_few_queries():
    pacs = LimitedPacs(
        [create_study_record(n, n % 30, f"{n % 24:02}{n % 60:02}") for n in range(300)], 10**6
    )
    assert len(StudySearch().find_all(pacs, MONTH_QUERY)[0]) == 300
    assert pacs.query_count == 4


@pytest.mark.parametrize(
    ("pacs", "message"),
    [
        (LimitedPacs([create_study_record(1)], -1, "refusal"), "too many"),
        (
            LimitedPacs([create_study_record(1, day=99)], 9, ignores=("StudyDate",)),
            "does not match on StudyDate",
        ),
    ],
)
def test_unlistable_pacs_fails_after_few_queries(pacs, message):
    with pytest.raises(RequestRefusedError, match=message):
        StudySearch().find_all(pacs, MONTH_QUERY)
    assert pacs.query_count < 50


class ConformantPacs(LimitedPacs):
    """An empty required key matches every value (PS3.4 C.2.2.1.2)."""

    @staticmethod
    def _matches(study, name, key):
        return not (study[name] and key) or LimitedPacs._matches(study, name, key)


def remove_values(record, *keywords):
    return record | dict.fromkeys(keywords, "")


PRIORS_QUERY = SplittableQuery((date(1900, 1, 1), DAY + timedelta(30)), exact_values=("7",))
REQUIRED_KEYS = ("StudyDate", "StudyTime", "PatientID", "AccessionNumber")


@settings(max_examples=60)
@given(
    st.lists(st.sets(st.sampled_from(REQUIRED_KEYS)), min_size=2, max_size=6),
    st.sampled_from([MONTH_QUERY, PRIORS_QUERY]),
)
def test_studies_with_empty_keys_are_all_found_in_few_queries(empty_keys, query):
    studies = [
        remove_values(create_study_record(n, patient="7"), *keys)
        for n, keys in enumerate(empty_keys)
    ]
    pacs = ConformantPacs(studies, 10**6)
    assert len(StudySearch().find_all(pacs, query)[0]) == len(studies)
    assert pacs.query_count < 500


def test_undated_studies_are_split_once_for_all_date_ranges():
    undated = [remove_values(create_study_record(n), "StudyDate") for n in range(2)]
    pacs, search = ConformantPacs([*undated, create_study_record(2, day=30)], 10**6), StudySearch()
    for day in range(31):
        matches_by_uid, truncated_dates = search.find_all(
            pacs, SplittableQuery((DAY + timedelta(day),) * 2)
        )
        assert (len(matches_by_uid), truncated_dates) == (2 + (day == 30), [])
    assert pacs.query_count < 500


@pytest.mark.parametrize("keywords", [["StudyDate"], ["StudyDate", "PatientID"]])
@pytest.mark.parametrize("ending", ["success", "cancel"])
def test_undated_studies_that_fill_a_reply_hide_no_other_silently(keywords, ending):
    undated = [remove_values(create_study_record(n), *keywords) for n in range(4)]
    pacs = ConformantPacs(
        [*undated, *(create_study_record(n, day=n) for n in range(4, 9))], 3, ending
    )
    assert len(StudySearch().find_all(pacs, MONTH_QUERY)[0]) == 9


def test_splitting_stops_at_a_key_that_the_pacs_ignores():
    studies = [create_study_record(n, patient="7") for n in range(5)]
    pacs = LimitedPacs(studies, 3, ignores=("AccessionNumber",))
    matches_by_uid, truncated_dates = StudySearch().find_all(pacs, PRIORS_QUERY)
    assert (len(matches_by_uid), truncated_dates) == (3, [DAY])
    assert pacs.query_count < 10


def test_search_ends_at_its_budget_and_reports_the_day(monkeypatch):
    monkeypatch.setattr(study_search, "MAX_QUERIES", 300)
    queries = []

    def invent_studies(keys):
        queries.append(keys)
        patient_id = keys.get("PatientID", "").rstrip("*").ljust(64, "x")
        return (
            build_dataset(**create_study_record(f"{len(queries)}.{n}", patient=patient_id))
            for n in range(2)
        )

    assert StudySearch().find_all(invent_studies, SplittableQuery((DAY, DAY)))[1] == [DAY]
    assert len(queries) == 300


@pytest.mark.parametrize(
    ("modalities", "is_candidate"),
    {"": 1, "CT SR": 1, "PT CT": 1, "SEG": 1, "CT": 1, "PT": 0, "MG SR": 0, "MR PR": 0}.items(),
)
def test_modalities_in_study_only_saves_queries(modalities, is_candidate):
    assert (
        len(
            [
                *iterate_candidate_studies(
                    {"1.2": build_dataset(ModalitiesInStudy=modalities.split())}
                )
            ]
        )
        == is_candidate
    )
