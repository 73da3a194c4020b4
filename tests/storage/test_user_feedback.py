"""Ratings of hits, as they are stored: per user and per query, beside those of format 1."""

from copy import replace

import msgspec
import pytest

from dicomnode.models import LesionCase
from dicomnode.storage.migrations import open_store
from dicomnode.storage.user_labels import (
    FEEDBACK,
    CaseLocator,
    StoredFeedback,
    get_user_feedback,
    set_feedback,
    set_user_feedback,
)
from retrieval.geometry import Box

BOX = Box((0, 0, 0), (9, 9, 9))
QUERY = LesionCase("1.1", "1.1.1", 0, BOX.centre, (), BOX)
HIT = replace(QUERY, study_uid="1.2", series_uid="1.2.1")


@pytest.fixture
def txn(tmp_path):
    with open_store(tmp_path / "data") as store, store.write() as txn:
        yield txn


def list_ratings(txn):
    return [(row.user, row.alike) for row in FEEDBACK.get(txn, QUERY.study_uid) or ()]


def test_a_format_1_rating_is_shown_until_overridden_and_is_never_removed(txn):
    encoded = msgspec.msgpack.encode(
        [CaseLocator.from_case(QUERY), CaseLocator.from_case(HIT), True]
    )
    FEEDBACK.put(txn, QUERY.study_uid, (msgspec.msgpack.decode(encoded, type=StoredFeedback),))
    for alike in (False, None, None):
        set_user_feedback(txn, "first", QUERY, HIT, alike)
        assert get_user_feedback(txn, "first", QUERY, HIT) is alike
        assert get_user_feedback(txn, "second", QUERY, HIT) is True
    assert list_ratings(txn) == [("", True)]


def test_each_phase_is_its_own_query_and_erasure_removes_every_rating(txn):
    for user, phase, alike in (("first", 0, True), ("first", 1, False), ("second", 0, False)):
        set_user_feedback(txn, user, replace(QUERY, phase=phase), HIT, alike)
    assert list_ratings(txn) == [("first", True), ("first", False), ("second", False)]
    assert get_user_feedback(txn, "second", replace(QUERY, phase=1), HIT) is None
    set_feedback(txn, CaseLocator.from_case(QUERY), CaseLocator.from_case(HIT), None)
    assert list_ratings(txn) == []
