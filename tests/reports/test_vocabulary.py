import pytest

from dicomnode.reports import pathology_diagnosis
from dicomnode.reports.pathology import parse_diagnosis
from dicomnode.reports.radiology import extract_mentions
from dicomnode.reports.vocabulary import load_vocabulary, parse_vocabulary
from retrieval.errors import InputError

EXTENSION = """
[locations]
"/right" = ["rechts|rechten"]
"//upper" = ["oberlappen"]

[radiology.findings]
nodule = ["herd"]

[diagnoses.Adenocarcinoma]
phrases = ["drüsenkrebs"]

[diagnoses."NUT carcinoma"]
class = "malignant"
morphology = "8023/3"
parent = "Carcinoma"
phrases = ["nut midline? carcinoma"]
"""


def test_a_site_adds_phrases_and_diagnoses(tmp_path):
    (path := tmp_path / "site.toml").write_text(EXTENSION, "utf-8")
    vocabulary = load_vocabulary(path)
    (mention,) = extract_mentions("Ein 9 mm Herd im rechten Oberlappen.", vocabulary)
    assert (mention.finding, mention.site, mention.side) == ("nodule", "lung", "right")
    assert parse_diagnosis("NUT midline carcinoma", vocabulary).morphology == "8023/3"
    for text in ("Drüsenkrebs", "adenocarcinoma"):
        assert parse_diagnosis(text, vocabulary).morphology == "8140/3"
    assert vocabulary.version != load_vocabulary().version
    assert parse_diagnosis("Drüsenkrebs", load_vocabulary()) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    {
        "[locations": "invalid",
        "[location]": "unknown field `location`",
        "[locations]\nlung = 'lunge'": "Expected `array`",
        "[locations]\n'lung/up' = []": "not site/side/lobe",
        "[cues]\nnegations = []": "unknown key cues.negations",
        "[diagnoses.X]": "has no class",
        "[diagnoses.X]\nclass = 'bad'": "invalid",
        "[diagnoses.X]\nclass = 'benign'\nparent = 'Y'": "unknown term 'Y'",
        f"[cues]\nnegation = ['{'a|b ' * 11}']": "2,000 forms",
    }.items(),
)
def test_an_invalid_extension_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_vocabulary(text)


def test_each_term_that_the_code_names_exists_and_codes_agree_with_classes():
    diagnoses = load_vocabulary().diagnoses
    constants = vars(pathology_diagnosis).items()
    terms = {value for name, value in constants if name.isupper() and str(value)[0].isupper()}
    assert terms and terms <= set(diagnoses)
    for term, entry in diagnoses.items():
        assert entry.outcome_class == "malignant" or not entry.morphology.endswith("/3"), term
        assert entry.outcome_class != "benign" or entry.morphology[-1:] in ("", "0"), term


def test_each_specific_term_reads_as_itself():
    vocabulary = load_vocabulary()
    for term, entry in vocabulary.diagnoses.items():
        if entry.phrases and not entry.role:
            assert parse_diagnosis(term, vocabulary).term == term
