import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.dicom.matching import build_matcher, compile_wildcard, get_exact_values
from retrieval.errors import InputError


@pytest.mark.parametrize(
    ("keyword", "key", "matching", "others"),
    [
        ("PatientID", "", ["", "A"], []),
        ("StudyDate", "*", ["", "20240101"], []),
        ("PatientID", "A1 ", ["A1", " A1"], ["a1", "A11", ""]),
        ("PatientID", "A?[1]*", ["AB[1]", "AB[1]2"], ["AB1", "A[1]"]),
        ("PatientName", "synthetic^case*", ["Synthetic^Case007"], ["Synthetic", ""]),
        ("PatientName", "Synthetic^^", ["SYNTHETIC", "Synthetic^"], ["Synthetic^Case"]),
        ("PatientName", "Synth*^*", ["Synthetic", "Synthetic^Case"], ["Other^Synthetic"]),
        ("PatientName", "合成^*", ["Gousei^Rei=合成^例"], ["Gousei^Rei"]),
        ("PatientName", "=合成^例", ["Gousei^Rei=合成^例=ご"], ["合成^例", "Gousei^Rei"]),
        ("PatientName", "müller", ["MÜLLER"], ["Muller"]),
        ("ModalitiesInStudy", "PT", ["CT\\PT", "PT"], ["CT", ""]),
        ("ModalitiesInStudy", "MR\\PT", ["CT\\PT", "MR"], ["CT\\SR"]),
        ("StudyInstanceUID", "1.2\\1.3\0", ["1.2", "1.3"], ["1.22", "1"]),
        ("StudyInstanceUID", "1.*", [], ["1.2"]),
        ("StudyDate", "20240229", ["20240229", "2024.02.29"], ["20240301", "", "soon"]),
        ("StudyDate", "20240101-20240131", ["20240101", "20240131"], ["20231231", "20240201"]),
        ("StudyDate", "-20240131", ["19990101"], ["20240201", "", "00000000"]),
        ("StudyDate", "20240131-", ["20990101"], ["20240130"]),
        ("StudyTime", "10-1130", ["10", "113059.9", "10:15:00"], ["095959", "1131"]),
        ("StudyTime", "1015", ["101500", "101559"], ["1016"]),
        ("AcquisitionDateTime", "2023-2024", ["20241231235959", "2023"], ["20250101"]),
        ("AcquisitionDateTime", "20240101120000-0500", ["20240101120000.5"], ["20240101"]),
        ("SeriesNumber", "02", ["2", "+2"], ["20", "", "two"]),
        ("ImageComments", "a\\b*", ["a\\b\nc"], ["a", "b"]),
    ],
)
def test_each_kind_of_matching(keyword, key, matching, others):
    matches = build_matcher({keyword: key})
    assert [value for value in matching + others if matches({keyword: value})] == matching


def test_every_key_must_match_and_an_absent_attribute_is_empty():
    matches = build_matcher({"Modality": "CT", "PatientID": "A*", "StudyDate": ""})
    assert matches({"Modality": "CT", "PatientID": "A1"})
    assert not matches({"Modality": "CT"})


@pytest.mark.parametrize(
    ("keyword", "key"),
    [
        ("StudyDate", "2024-01-31"),
        ("StudyDate", "2024*"),
        ("StudyDate", "20241301"),
        ("StudyDate", "20240201-20240101"),
        ("StudyTime", "noon"),
        ("SeriesNumber", "one"),
        ("Modalty", "CT"),
    ],
)
def test_a_malformed_key_is_named(keyword, key):
    with pytest.raises(InputError, match=f"^{keyword}"):
        build_matcher({keyword: key})


@functools.cache
def match_wildcard_naively(pattern, text):
    if not pattern:
        return not text
    if pattern[0] == "*":
        return any(
            match_wildcard_naively(pattern[1:], text[start:]) for start in range(len(text) + 1)
        )
    return (
        bool(text)
        and pattern[0] in ("?", text[0])
        and match_wildcard_naively(pattern[1:], text[1:])
    )


@given(st.text("ab*?[]!^-.\\\n", max_size=6), st.text("ab[]!^-.\\\n", max_size=6))
def test_wildcards_equal_the_naive_implementation(pattern, text):
    assert compile_wildcard(pattern)(text) == match_wildcard_naively(pattern, text)


def test_a_pattern_that_backtracking_would_never_finish():
    assert not compile_wildcard("*a" * 200 + "b")("a" * 1000)


def test_only_keys_without_wildcards_can_use_an_index():
    assert get_exact_values("1.2\\1.3 ") == ["1.2", "1.3"]
    assert get_exact_values("A\\B*") == get_exact_values("") == []
