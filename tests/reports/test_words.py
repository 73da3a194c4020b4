import pytest

from dicomnode.reports.vocabulary import load_vocabulary
from dicomnode.reports.words import list_asserted_words, list_context_words, parse_query
from retrieval.errors import InputError


@pytest.mark.parametrize(
    ("query", "text", "is_match"),
    [
        ("Spiculation", "A SPICULATED mass.", True),
        ("masses nodules opacities", "A mass, a nodule and an opacity.", True),
        ("tumor cafe", "Tumours; café.", True),
        ("ground-glass in the RUL", "Ground glass, right upper lobe of the lung.", True),
        ("結節", "見實性結節", True),
        ("calcified", "A non-calcified nodule.", False),
        ("noncalcified", "A non-calcified nodule.", True),
        ("small cell", "Non-small cell carcinoma.", False),
        ("cavitation", "A nodule without calcification or cavitation.", False),
        ("spiculated", "A nodule without calcification, with spiculated margins.", True),
        ("invasion", "Carcinoma. Pleural invasion: not identified.", False),
        ("carcinoma", "Carcinoma. Pleural invasion: not identified.", True),
        ("spiculated", "No change in the spiculated nodule.", True),
    ],
)
def test_matching(query, text, is_match):
    vocabulary = load_vocabulary()
    assert (parse_query(query, vocabulary) <= list_asserted_words(text, vocabulary)) == is_match


def test_context_has_no_site_diagnosis_or_long_number():
    text = "Left lung melanoma, 123456; emphysema."
    assert list_context_words(text, load_vocabulary()) == {"emphysema"}


@pytest.mark.parametrize("query", ["", "of the ?", "no calcification", "nodule " * 100])
def test_a_query_that_cannot_be_answered_is_refused(query):
    with pytest.raises(InputError):
        parse_query(query, load_vocabulary())
