"""Matches the configured rules against an instance's attributes."""

from collections.abc import Mapping, Sequence

from pydicom import Dataset

from dicomnode.dicom.matching import build_matcher
from dicomnode.dicom.values import get_string
from dicomnode.settings.sections import Rule

SENDER_KEYWORD = "SourceApplicationEntityTitle"
SUPPORTED_TRACERS = ("FDG", "")  # an unnamed tracer may be FDG


def collect_attributes(
    rules: Sequence[Rule], header: Dataset, sender: str, study: Mapping[str, str]
) -> dict[str, str]:
    """Return the attributes that `rules` match on: from `header` or, where empty, from `study`."""
    keywords = {keyword for rule in rules for keyword in rule.when}
    attributes = {key: get_string(header, key) or study.get(key, "") for key in keywords}
    return attributes | {SENDER_KEYWORD: sender}


def list_mismatches(rule: Rule, attributes: Mapping[str, str]) -> list[str]:
    """Return the keywords in `rule.when` that `attributes` do not match."""
    matchers = {keyword: build_matcher({keyword: key}) for keyword, key in rule.when.items()}
    return [keyword for keyword, matches in matchers.items() if not matches(attributes)]


def select_rules(rules: Sequence[Rule], attributes: Mapping[str, str]) -> dict[int, Rule]:
    """Return the first matching rule for each peer, by its number in the settings.

    Shadow rules compete only with each other, so that trying one changes nothing that is filed.
    """
    first_by_peer: dict[tuple[str, bool], tuple[int, Rule]] = {}
    for number, rule in enumerate(rules, start=1):
        if not list_mismatches(rule, attributes):
            first_by_peer.setdefault((rule.send_to, rule.shadow), (number, rule))
    return dict(first_by_peer.values())
