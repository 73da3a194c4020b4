import pytest
from hypothesis import given
from hypothesis import strategies as st

from retrieval import InputError, assess_change

volumes_mm3 = st.floats(10, 1e6)


def test_doubling_time():
    change = assess_change(1000, 4000, 280)
    assert (change.kind, change.ratio, change.doubling_days) == ("grew", 4, pytest.approx(140))


def test_change_within_the_repeatability_is_not_measurable():
    assert assess_change(8000, 9900, 100).kind == "unchanged"
    assert assess_change(8000, 11000, 100).kind == "grew"
    assert assess_change(80, 110, 100).kind == "unchanged"


def test_lung_lesion_must_gain_mass_unless_its_volume_leaves_no_doubt():
    assert assess_change(1000, 1500, 100, (-50, -50)).kind == "grew"
    assert assess_change(1000, 1500, 100, (-50, -300)).kind == "unchanged"
    assert assess_change(1500, 1000, 100, (-300, -50)).kind == "unchanged"
    assert assess_change(1000, 3000, 100, (-50, -600)).kind == "grew"


@given(volumes_mm3, volumes_mm3)
def test_reversing_time_reverses_the_verdict(first_mm3, second_mm3):
    kinds = (
        assess_change(first_mm3, second_mm3, 9).kind,
        assess_change(second_mm3, first_mm3, 9).kind,
    )
    assert set(kinds) in ({"unchanged"}, {"grew", "shrank"})


def test_empty_volume_is_refused():
    with pytest.raises(InputError, match="positive"):
        assess_change(0, 100, 10)
