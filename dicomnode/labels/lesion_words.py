"""Derives the words that find a lesion from the reports that are linked to its track."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from dicomnode.reports.model import Mention, Specimen
from dicomnode.storage import cases
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.report_links import Link
from dicomnode.storage.report_words import LesionWords, set_words
from dicomnode.storage.reports import get_vocabulary, require_report
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import list_same_lesions


def index_lesion_words(txn: Txn, study_uids: Iterable[str], links: Sequence[Link]) -> None:
    """Index the lesions of a patient's studies. `links` are all of that patient's, in any state."""
    links_by_report, links_by_case = defaultdict(list), defaultdict(list)
    for link in links:
        links_by_report[link.report_id].append(link)
        if link.case_id is not None:
            links_by_case[link.case_id].append(link)

    @cache
    def list_context_words(report_id: int) -> set[str]:
        from dicomnode.reports import words  # slow to import

        text = _omit_mentions(txn, report_id, links_by_report[report_id])
        return words.list_context_words(text, get_vocabulary(txn))

    @cache
    def get_date(study_uid: str) -> str:
        return STUDIES.require(txn, study_uid).attributes.get("StudyDate", "")

    words_by_study: dict[str, dict[int, LesionWords]] = {uid: {} for uid in study_uids}
    while links_by_case:
        members = list_same_lesions(txn, cases.get_indexed_case(txn, next(iter(links_by_case))))
        own_links = [link for entry in members for link in links_by_case.pop(entry.id, ())]
        words = _describe_track(txn, own_links, list_context_words)
        for entry in members:
            if (study_uid := entry.case.study_uid) in words_by_study:
                date = get_date(study_uid)
                dated = words._replace(
                    study_date=date,
                    digest=f"{words.digest} {date}",
                    content_digest=entry.content_digest,
                )
                words_by_study[study_uid][entry.id] = dated
    set_words(txn, words_by_study)


def _describe_track(
    txn: Txn, own_links: list[Link], list_context_words: Callable[[int], set[str]]
) -> LesionWords:
    """Return the words that a track's lesions share, without a study date."""
    vocabulary = get_vocabulary(txn)
    report_ids = tuple(sorted({link.report_id for link in own_links}))

    @cache
    def list_words() -> tuple[set[str], set[str]]:
        from dicomnode.reports import words  # slow to import

        own_text = ". ".join(_format_finding(link.mention or link.specimen) for link in own_links)
        context = set[str]().union(*map(list_context_words, report_ids))
        return words.list_asserted_words(own_text, vocabulary), context

    sources = vocabulary.version, sorted((link.report_id, link.key) for link in own_links)
    digest = hashlib.sha256(repr(sources).encode()).hexdigest()[:16]
    return LesionWords(report_ids, "", digest, list_words)


def _format_finding(finding: Mention | Specimen | None) -> str:
    assert finding is not None
    location = f"{finding.side} {finding.lobe and f'{finding.lobe} lobe'} {finding.site}"
    if isinstance(finding, Mention):
        return f"{finding.sentence}. {location} {finding.density} {finding.finding}"
    return f"{finding.text}. {location} {finding.term} {finding.outcome_class}"


def _omit_mentions(txn: Txn, report_id: int, links: Sequence[Link]) -> str:
    """Return a report's text without the mentions in its `links`: each describes one lesion."""
    text = require_report(txn, report_id).report.text
    mentions = (link.mention for link in links if link.mention)
    parts, position = [], 0
    for start, end in sorted((mention.start, mention.end) for mention in mentions):
        parts.append(text[position:start])
        position = max(position, end)
    return ". ".join([*parts, text[position:]])
