"""Fuzzy matching, and combined date-time matching."""

import pytest

from dicomnode.dicom.matching import build_matcher
from retrieval.errors import InputError


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("van der Berg^Pieter", "Pieter van der Berg"),
        ("van der Berg^Pieter", "van der Berg, Pieter"),
        ("van der Berg^Pieter", "berg piet"),
        ("van der Berg^Pieter", "vanderberg"),
        ("Berg^Pieter^^van der", "Pieter van der Berg"),
        ("Müller^Jürgen", "muller"),
        ("Müller^Jürgen", "JUERGEN MULLER"),
        ("MUELLER^JURGEN", "Jürgen Müller"),
        ("Mu\u0308ller", "Müller"),
        ("Müller", "m?ller"),
        ("O'Brien^Seán", "sean obrien"),
        ("OBRIEN^SEAN", "O\u2019Brien, Sean"),
        ("Smith^Jones^A", "Jones-Smith, A."),
        ("Smith-Jones^Ann", "ann jones"),
        ("Wałęsa^Søren", "soren walesa"),
        ("Strauß^Iş\u0131k", "isik strauss"),
        ("Yamada^Tarou=山田^太郎", "太郎 Yamada"),
    ],
)
@pytest.mark.parametrize("template", ["{}", "{}*", "*{}*"])
def test_a_name_matches_as_people_type_it(name, key, template):
    matches = build_matcher({"PatientName": template.format(key)}, fuzzy=True)
    assert matches({"PatientName": name})
    assert not matches({"PatientName": "Other^Person"})
    assert not matches({})


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("van der Berg^Pieter", "Anna van der Berg"),
        ("Lindberg^Pieter", "berg*"),
        ("Li^Sarah", "lisa"),
        ("Müller", "-,"),
        ("Müller", "x.+(["),
    ],
)
def test_every_word_must_start_a_word_of_the_name(name, key):
    assert not build_matcher({"PatientName": key}, fuzzy=True)({"PatientName": name})


def test_a_key_longer_than_any_name_is_refused():
    with pytest.raises(InputError, match="PatientName is over 1024 characters"):
        build_matcher({"PatientName": "a " * 1000}, fuzzy=True)


def test_a_leading_wildcard_matches_within_a_word():
    assert build_matcher({"PatientName": "*berg"}, fuzzy=True)({"PatientName": "Lindberg^Pieter"})


@pytest.mark.parametrize("keyword", ["PatientID", "AccessionNumber"])
def test_identifiers_match_in_any_case_only_when_fuzzy(keyword):
    assert build_matcher({keyword: "ab-1*"}, fuzzy=True)({keyword: "Ab-12"})
    assert not build_matcher({keyword: "ab-1"}, fuzzy=True)({keyword: "Ab-12"})
    assert not build_matcher({keyword: "ab-1*"})({keyword: "Ab-12"})


@pytest.mark.parametrize(
    ("dates", "times", "expected"),
    [
        ("20240101-20240103", "1000-1800", ["01 19", "02 08", "03 05"]),
        ("20240101-20240103", "2000-0600", ["02 08", "03 05"]),
        ("20240101-", "1000-", ["01 19", "02 08", "03 05", "03 19"]),
        ("-20240102", "-0700", ["01 09", "01 19"]),
        ("20240101-", "0800-1000", ["01 09", "02 08"]),  # of different forms, so not combined
        ("20240101", "1000-", ["01 19"]),
    ],
)
def test_ranges_of_one_form_are_one_period(dates, times, expected):
    matches = build_matcher({"StudyDate": dates, "StudyTime": times}, combine_date_time=True)
    assert expected == [
        day_hour
        for day_hour in ["01 09", "01 19", "02 08", "03 05", "03 19"]
        if matches({"StudyDate": f"202401{day_hour[:2]}", "StudyTime": f"{day_hour[3:]}0000"})
    ]


def test_a_period_that_ends_before_it_starts_is_refused():
    with pytest.raises(InputError, match="ends before it starts"):
        build_matcher(
            {"StudyDate": "20240101-20240101", "StudyTime": "18-06"}, combine_date_time=True
        )
