"""Extracts the lesions that a radiology report asserts in the current study."""

from collections.abc import Iterator
from dataclasses import replace

from dicomnode.reports.anatomy import Location, combine_locations
from dicomnode.reports.model import Mention
from dicomnode.reports.radiology_clauses import read_clauses
from dicomnode.reports.radiology_lesions import LesionCollector
from dicomnode.reports.radiology_phrases import RadiologyText
from dicomnode.reports.sentences import Section, find_headings, split_sentences
from dicomnode.reports.vocabulary import Vocabulary

MAX_MENTIONS = 200
MAX_SENTENCE_LENGTH = 1000

_MAX_LABEL_TOKENS = 6
_MAX_SIZE_DIFFERENCE_MM = 0.5  # of one lesion in the findings and in the impression
_TRIGGERS = frozenset({"finding", "size", "citation", "anaphor", "resolution"})


def extract_mentions(text: str, vocabulary: Vocabulary) -> list[Mention]:
    """Return the lesions of the findings, then those that only the impression has.

    Negated and resolved lesions are left out, as are the history, and sizes and images of priors.
    """
    report, mentions = RadiologyText(text, vocabulary), list[Mention]()
    triggers = {phrase.first for phrase in report.phrases.values() if phrase.category in _TRIGGERS}
    candidate_count = 0
    for section in _iterate_sections(report):
        if triggers.isdisjoint(range(section.first, section.stop)):
            continue
        summarised_count = len(mentions) if section.kind == "impression" else 0
        for mention in _read_section(report, section, triggers):
            if (
                len(mentions) == MAX_MENTIONS
                or (candidate_count := candidate_count + 1) > 2 * MAX_MENTIONS
            ):
                return mentions
            shortened = replace(mention, sentence=mention.sentence[:MAX_SENTENCE_LENGTH])
            _merge_mention(mentions, shortened, summarised_count)
    return mentions


def _iterate_sections(text: RadiologyText) -> Iterator[Section]:
    """Yield the token ranges to read: all but history, comparison, technique and advice."""
    headings = [
        Section(0, 0, "findings"),
        *find_headings(text.tokens, text.vocabulary.radiology_headings),
    ]
    last_findings = max(heading.first for heading in headings if heading.kind == "findings")
    stops = [heading.first for heading in headings[1:]] + [len(text.tokens.words)]
    for heading, stop in zip(headings, stops, strict=True):
        if heading.kind != "ignored":
            yield Section(heading.stop, stop, heading.kind)
        else:
            are_findings_titled = heading.first < last_findings
            yield Section(
                _find_findings(text, heading.stop, stop, are_findings_titled), stop, "findings"
            )


def _find_findings(text: RadiologyText, first: int, stop: int, are_findings_titled: bool) -> int:
    """Return where an ignored section gives way to findings that have no heading of their own."""
    words = text.tokens.words
    if are_findings_titled and ":" not in words[first:stop]:
        return stop
    offsets = text.tokens.starts[first + 1 : stop]
    is_one_line = not offsets or "\n" not in text.tokens.text[offsets[0] : offsets[-1] + 1]
    sentences = list(split_sentences(text.tokens, first, stop, text.vocabulary))
    for start, end in sentences[1:]:
        starts_line = words[start - 1] == "\n"
        label = _read_label(text, start, end)
        if (label and label.site and starts_line) or (
            not are_findings_titled and (starts_line or is_one_line)
        ):
            return start
    return stop


def _read_section(text: RadiologyText, section: Section, triggers: set[int]) -> list[Mention]:
    collector, tokens = LesionCollector(text), text.tokens
    for first, stop in split_sentences(
        tokens, section.first, section.stop, text.vocabulary, text.inner_tokens
    ):
        label, previous = _read_label(text, first, stop), collector.previous
        if label is not None:
            collector.context = label
            if not (previous and previous.is_list and label.site in ("", previous.location.site)):
                collector.previous = None
        elif (
            tokens.words[max(first - 2, 0) : first] == ["\n", "\n"]
            and tokens.get_word(first - 3) != ":"
        ):
            collector.context = Location()
        if not triggers.isdisjoint(range(first, stop)):
            clauses = read_clauses(text, first, stop)
            if label is not None and (
                body := [i for i, c in enumerate(clauses) if c.separator == ":"]
            ):
                clauses = clauses[body[0] :]
            collector.add_sentence(clauses, first, stop)
        elif not (previous and (previous.is_list or ":" in tokens.words[first:stop])):
            collector.previous = None
    return collector.list_mentions()


def _read_label(text: RadiologyText, first: int, stop: int) -> Location | None:
    """Return the location of a sub-heading such as "Liver:"; None if the sentence has none."""
    words = text.tokens.words[first : min(first + _MAX_LABEL_TOKENS + 1, stop)]
    if ":" not in words and stop - first > 2:
        return None
    phrases = text.list_phrases(first, first + (words.index(":") if ":" in words else len(words)))
    keys = [phrase.value for phrase in phrases if phrase.category == "location"]
    is_statement = any(p.category in _TRIGGERS or p.category == "exemplar" for p in phrases)
    if is_statement or not (keys or ":" in words):
        return None
    sites = {combine_locations([key]).site for key in keys} - {""}
    return combine_locations(keys) if len(sites) == 1 or sites == {"lung", "pleura"} else Location()


def _get_location(mention: Mention) -> Location:
    return Location(mention.site, mention.side, mention.lobe)


def _may_be_same(a: Mention, b: Mention) -> bool:
    return not (
        _get_location(a).conflicts_with(_get_location(b))
        or (a.size_mm and b.size_mm and abs(a.size_mm - b.size_mm) > _MAX_SIZE_DIFFERENCE_MM)
        or (a.images and b.images and set(a.images).isdisjoint(b.images))
    )


def _merge_mention(mentions: list[Mention], mention: Mention, summarised_count: int) -> None:
    """Append `mention`, unless it repeats one of the first `summarised_count`, or a cited one."""
    indexes = [
        index
        for index, other in enumerate(mentions)
        if index < summarised_count
        or (mention.images and mention.images == other.images and mention.start != other.start)
        if _may_be_same(mention, other)
    ]
    matches = [mentions[index] for index in indexes]
    has_new_values = (mention.images and not any(match.images for match in matches)) or (
        mention.size_mm and not any(match.size_mm for match in matches)
    )
    # Two mentions complete each other only if something shows that they are of one lesion.
    other = matches[0] if len(matches) == 1 else None
    if (
        other
        and mention.is_multiple == other.is_multiple
        and (
            (mention.size_mm and other.size_mm)
            or (mention.images and other.images)
            or mention.site == other.site != ""
        )
    ):
        site, side, lobe = _get_location(other).complete_from(_get_location(mention))
        size_mm, images = other.size_mm or mention.size_mm, other.images or mention.images
        mentions[indexes[0]] = replace(
            other, site=site, side=side, lobe=lobe, size_mm=size_mm, images=images
        )
    elif has_new_values or not matches:
        mentions.append(mention)
