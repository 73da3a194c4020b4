import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.storage.exclusion_list import ExclusionList
from dicomnode.storage.patients import PatientIdentity, may_be_same, must_be_same

IDENTITIES = st.builds(
    PatientIdentity,
    *(
        st.sampled_from(["", *values])
        for values in ("12", "AB", "xy", ["19600101", "19700101"], "FM")
    ),
)


@given(IDENTITIES, IDENTITIES, st.lists(IDENTITIES, max_size=4))
def test_both_rules_are_symmetric_and_must_implies_may(a, b, known):
    assert may_be_same(a, b) == may_be_same(b, a)
    assert must_be_same(a, b, known) == must_be_same(b, a, known)
    assert may_be_same(a, b) >= must_be_same(a, b, known)
    assert may_be_same(a, a) == must_be_same(a, a, known) == bool(a.patient_id)


@given(IDENTITIES.filter(lambda identity: identity.patient_id), IDENTITIES)
def test_the_hashed_list_matches_like_may_be_same(excluded, other):
    exclusions = ExclusionList("key")
    exclusions.add(exclusions.create_entry(excluded, "never-hit", "manual"))
    assert bool(exclusions.find_entries([other])) == may_be_same(excluded, other)


def test_an_identity_without_an_issuer_is_ambiguous_between_two_patients():
    first, second, no_issuer = (PatientIdentity("7", issuer) for issuer in ("A", "B", ""))
    assert must_be_same(first, no_issuer, [first, no_issuer])
    assert not must_be_same(first, no_issuer, [first, second, no_issuer])
    assert must_be_same(first, first, [first, second, no_issuer])


@pytest.mark.parametrize(
    "spelling", ["MÜLLER^ANNA", "Muller^Anna Maria^^Dr", "Anna Müller", "Müller^Anna^^=X^Y"]
)
def test_spellings_of_one_name_do_not_differ(spelling):
    names = [PatientIdentity.from_attributes({"PatientName": n}) for n in (spelling, "Müller^Anna")]
    assert names[0] == names[1]
