import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.routing.rules import select_rules
from dicomnode.settings import load_settings
from dicomnode.settings.sections import Rule
from dicomnode.storage.tasks import OUTAGE_POLICY
from retrieval import InputError
from tests.network.helpers import format_peer_settings
from tests.routing.helpers import ORTHANC_CONFIG_DIRECTORY, format_rule

PACS = format_peer_settings("PACS", 104)


def load_toml(directory, text):
    (directory / "node.toml").write_text(text)
    return load_settings(directory / "node.toml")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (format_rule("PACS"), r"list it as \[peers.PACS\]"),
        (format_peer_settings("PACS") + format_rule("PACS"), "with a port or a url"),
        (PACS + format_rule("PACS", Modalty="SR"), "did you mean 'Modality'"),
        (PACS + format_rule("PACS", ContentSequence="x"), "cannot match"),
        (PACS + format_rule("PACS", StudyDate="last week"), "StudyDate"),
        (PACS + format_rule("PACS", 'method = "har"'), r"not among \[index\] methods"),
        (PACS + format_rule("PACS", "count = 0"), "rules.1.count"),
        (PACS + '[fetch]\nfrom_peers = ["OTHER"]', r"list \[peers.OTHER\]"),
        (format_peer_settings("PACS", more='url = "pacs/dicom-web"'), "url must be like"),
        (format_peer_settings("PACS", more='url = "http://a:secret@pacs/"'), "takes no user"),
        (format_peer_settings("PACS", more='token = "secret"'), "add a url"),
    ],
)
def test_invalid_rule_is_refused_at_startup(tmp_path, text, expected_message):
    with pytest.raises(InputError, match=expected_message) as raised:
        load_toml(tmp_path, text)
    assert "secret" not in str(raised.value)


def test_keys_may_be_written_as_toml_values(tmp_path):
    when = 'when = { modality = ["SR", "SEG"], StudyDate = 2024-01-31, SeriesNumber = 3 }'
    [loaded_rule] = load_toml(tmp_path, f'{PACS}[[rules]]\nsend_to = "PACS"\n{when}').rules
    assert loaded_rule.when == {"Modality": "SR\\SEG", "StudyDate": "20240131", "SeriesNumber": "3"}


def test_sender_is_the_first_source_unless_from_peers_is_set(tmp_path):
    text = (
        PACS
        + format_peer_settings("OTHER", 104)
        + format_peer_settings("VIEWER")
        + format_rule("PACS")
    )
    assert load_toml(tmp_path, text).list_fetch_sources("OTHER") == ["OTHER", "PACS"]
    assert load_toml(tmp_path, text).list_fetch_sources("VIEWER") == ["PACS"]
    assert load_toml(tmp_path, text + "[fetch]\nfrom_peers = []").list_fetch_sources("OTHER") == []


@given(st.lists(st.tuples(st.sampled_from("ABC"), st.sampled_from(["SR", "S*", "PT", ""]))))
def test_each_peer_gets_the_first_rule_that_matches(rule_specs):
    rules = [Rule(send_to=ae_title, when={"Modality": key}) for ae_title, key in rule_specs]
    matching = [(n, ae_title) for n, (ae_title, key) in enumerate(rule_specs, 1) if key != "PT"]
    expected = {ae_title: number for number, ae_title in reversed(matching)}
    assert {r.send_to: n for n, r in select_rules(rules, {"Modality": "SR"}).items()} == expected


def test_outage_backoff_doubles_up_to_its_maximum():
    delays = [OUTAGE_POLICY.compute_delay_seconds(count) for count in range(1, 2001)]
    assert delays == [1, 2, 4, 8, 16] + [30] * 1995


def test_the_manual_and_the_example_file_give_the_same_rule(tmp_path):
    page = (ORTHANC_CONFIG_DIRECTORY.parents[1] / "docs/pacs.md").read_text()
    documented = load_toml(tmp_path, page.split("```toml")[1].split("```")[0])
    example = load_settings(ORTHANC_CONFIG_DIRECTORY.parent / "dicomnode.toml")
    assert (documented.rules, documented.peers) == (example.rules, example.peers)
