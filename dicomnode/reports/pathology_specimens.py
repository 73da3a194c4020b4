"""Divides a pathology report into sections, and a section into its specimens."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from dicomnode.reports.anatomy import LYMPH_NODE, Location, combine_locations
from dicomnode.reports.line_wrapping import tokenize_unwrapped
from dicomnode.reports.pathology_cues import LEADING_CUES, Sentence
from dicomnode.reports.sentences import (
    BULLETS,
    MAX_SENTENCE_TOKENS,
    Section,
    find_headings,
    list_inner_tokens,
    split_sentences,
)
from dicomnode.reports.tokens import Phrase
from dicomnode.reports.vocabulary import Vocabulary

MAX_SECTIONS = 300

_LABEL_WORDS = frozenset({"part", "specimen", "sample"})
_LABEL_MARKS = frozenset({".", ":", ")", "]"})
_MAX_HEADER_TOKENS = 40
_CANCER_SUFFIX = re.compile(r"(?:sarc|carcin)oma(?=s?\b)")


class _Label(NamedTuple):
    name: str  # such as "A" or "2"
    style: str  # equal for the labels of one list
    stop: int


@dataclass(slots=True)
class SpecimenText:
    """`header` holds the phrases of the line that names the specimen; `sentences` follow it."""

    first: int
    stop: int
    label: str = ""
    header: list[Phrase] = field(default_factory=list)
    has_procedure: bool = False
    sentences: list[Sentence] = field(default_factory=list)


class PathologyText:
    """A tokenised report. Text before the first heading is a section of the kind "untitled"."""

    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokens = tokenize_unwrapped(text, vocabulary, vocabulary.pathology_headings)
        words = self.tokens.words
        for match in _CANCER_SUFFIX.finditer(self.tokens.folded):  # an unlisted kind of sarcoma
            index = self.tokens.find_token(match.end()) - 1
            if not vocabulary.pathology.has_word(words[index]):
                words[index] = match[0]
        # Scanned reports have a full stop at the end of every line.
        self.phrases = vocabulary.pathology.find_phrases(words, ("\n", "."))
        self._firsts = [phrase.first for phrase in self.phrases]
        self._inner_tokens = list_inner_tokens(self.phrases)
        self.sections = list(islice(self._iterate_sections(), MAX_SECTIONS))

    def list_phrases(self, first: int, stop: int) -> list[Phrase]:
        return self.phrases[bisect_left(self._firsts, first) : bisect_left(self._firsts, stop)]

    def list_sentences(self, first: int, stop: int) -> list[Sentence]:
        """A list after "Negative for:" is one sentence, and two specimens in a line are two."""
        ranges: list[tuple[int, int]] = []
        is_in_list = False
        for start, end in split_sentences(
            self.tokens, first, stop, self._vocabulary, self._inner_tokens
        ):
            is_item = is_in_list and (
                self.tokens.words[start] in BULLETS or self._is_bare_item(start, end)
            )
            if is_item and end - ranges[-1][0] <= MAX_SENTENCE_TOKENS:
                ranges[-1] = ranges[-1][0], end
            else:
                ranges += self._split_at_semicolons(start, end)
                is_in_list = self.tokens.words[end - 1] == ":" and any(
                    p.category in LEADING_CUES and p.stop == end - 1
                    for p in self.list_phrases(start, end)
                )
        return [Sentence(start, end, self.list_phrases(start, end)) for start, end in ranges]

    def split_specimens(
        self, section: Section, is_listed_label: Callable[[str], bool] = lambda _: False
    ) -> list[SpecimenText]:
        """Split at each line that names a specimen. Items of an inner list stay together."""
        specimens: list[SpecimenText] = []
        style = None  # of the specimens' labels, once the first specimen has shown it
        for sentence in self.list_sentences(section.first, section.stop):
            label = self._read_label(sentence)
            start = label.stop if label else sentence.first
            header_stop, has_procedure = self._find_header(start, sentence)
            header, is_listed = self.list_phrases(start, header_stop), False
            if label and style in (None, label.style) and _follows(label, specimens):
                is_located = any(phrase.category == "location" for phrase in sentence.phrases)
                is_listed = is_located or section.kind == "specimen" or is_listed_label(label.name)
            is_header = not specimens or has_procedure or is_listed
            if is_header or self._is_other_site(header, sentence, specimens[-1]):
                if style is None and (is_listed or has_procedure):
                    style = label.style if label else ""
                part = SpecimenText(
                    sentence.first,
                    sentence.stop,
                    label.name if label else "",
                    header,
                    has_procedure,
                )
                if specimens and not label and self._is_unfinished_header(specimens[-1], header):
                    opening = specimens.pop()
                    part.first, part.label = opening.first, opening.label
                    part.header = self.list_phrases(opening.first, header_stop)
                specimens.append(part)
                sentence = Sentence(
                    header_stop, sentence.stop, self.list_phrases(header_stop, sentence.stop)
                )
            specimens[-1].stop = sentence.stop
            if sentence.first < sentence.stop:
                specimens[-1].sentences.append(sentence)
        return specimens

    def locate(self, phrases: list[Phrase]) -> Location:
        """Return the location of the first thing named: "kidney and adrenal" is the kidney."""
        words = self.tokens.words
        located = [phrase for phrase in phrases if phrase.category == "location"]
        node = next((phrase for phrase in located if phrase.value == LYMPH_NODE), None)
        if node:
            is_joined = not {"and", "with", "&", "+"}.isdisjoint(
                words[located[0].stop : node.first]
            )
            organs = [phrase for phrase in located if phrase.first < node.first]
            is_added = is_joined or any(
                words[phrase.stop - 1].endswith("ectomy") for phrase in organs
            )
            # "Left lower lobe and hilar nodes" is lung, and "peribronchial lymph node" is not.
            located = organs if is_added else [node, *located]
        return combine_locations(phrase.value for phrase in located)

    def _iterate_sections(self) -> Iterator[Section]:
        """Yield each section's token range and kind. A synopsis is one field inside a section."""
        words, section = self.tokens.words, Section(0, 0, "untitled")
        for heading in find_headings(self.tokens, self._vocabulary.pathology_headings):
            if heading.kind != "synopsis":
                yield Section(section.stop, heading.first, section.kind)
                section = heading
            elif section.kind != "history":
                stop = min(heading.stop + 2 * _MAX_HEADER_TOKENS, len(words))
                if value := self.list_sentences(heading.stop, stop)[:2]:
                    is_wrapped = ":" not in words[value[-1].first : value[-1].stop]
                    yield Section(heading.stop, value[-1 if is_wrapped else 0].stop, "synopsis")
        yield Section(section.stop, len(words), section.kind)

    def _is_bare_item(self, first: int, stop: int) -> bool:
        """Return whether a line holds one diagnosis and no other word."""
        spans = [(p.first, p.stop, p.category) for p in self.list_phrases(first, stop)]
        return spans == [(first, stop, "diagnosis")] and self.tokens.words[first - 2] != "."

    def _split_at_semicolons(self, first: int, stop: int) -> Iterator[tuple[int, int]]:
        words = self.tokens.words
        if ";" in words[first:stop]:
            for index in range(first, stop):
                if words[index] == ";" and ":" in words[first:index] and ":" in words[index:stop]:
                    yield first, index
                    first = index + 1
        yield first, stop

    def _read_label(self, sentence: Sentence) -> _Label | None:
        """Read "A.", "2)", "(B)", "Part C:" or "#1" at the start of a sentence."""
        get_word, index = self.tokens.get_word, sentence.first
        is_announced = get_word(index) in _LABEL_WORDS
        index += is_announced
        is_announced |= get_word(index) == "#"
        index += get_word(index) in ("(", "#", "[")
        name = get_word(index)
        while (
            get_word(index + 1) in (",", "-", "&")
            and len(get_word(index + 2)) == 1
            and index < sentence.stop
        ):
            index += 2  # "2-5." stands for several specimens
        mark = get_word(index + 1)
        is_name = (name.isdecimal() and len(name) <= 2) or (name.isalpha() and len(name) == 1)
        if not is_name or not (mark in _LABEL_MARKS or is_announced):
            return None
        stop = index + 1
        while stop < min(index + 3, sentence.stop) and get_word(stop) in _LABEL_MARKS:
            stop += 1
        style = ("1" if name.isdecimal() else "A") + (")" if mark == ")" else "")
        return _Label(name.upper(), style, min(stop, sentence.stop))

    def _is_specific(self, phrase: Phrase) -> bool:
        return phrase.category == "diagnosis" and not self._vocabulary.diagnoses[phrase.value].role

    def _find_header(self, start: int, sentence: Sentence) -> tuple[int, bool]:
        """Return where a header such as "Lung, left, biopsy:" ends, and if it has a procedure."""
        words, procedures = self.tokens.words, self._vocabulary.words["procedures"]
        stop = min(sentence.stop, start + _MAX_HEADER_TOKENS)
        window = words[start:stop]
        if ":" not in window and procedures.isdisjoint(window) and "ectomy" not in "".join(window):
            return start, False
        phrases = self.list_phrases(start, stop)
        site_first = next((p.first for p in phrases if p.category == "location"), stop)
        diagnosis_first = next((p.first for p in phrases if self._is_specific(p)), stop)
        header_stop, has_procedure, depth = start, False, 0
        for index in range(start, stop):
            word = words[index]
            if word in ("(", ")"):
                depth += 1 if word == "(" else -1
            elif word in procedures or word.endswith("ectomy"):
                is_margin = (
                    "margin" in words[index - 2 : index + 2]
                    or "margins" in words[index - 2 : index + 2]
                )
                has_procedure |= (depth <= 0 or site_first < index) and not is_margin
            elif depth <= 0 and (word == ":" or (word in BULLETS and has_procedure)):
                if has_procedure:
                    return index + 1, True
                if diagnosis_first < index:
                    break
                if site_first < index and header_stop == start:
                    header_stop = index + 1
        is_own_line = (
            has_procedure
            and header_stop == start
            and site_first < diagnosis_first == sentence.stop
            and words[start] not in BULLETS
            and not any(
                p.category in ("negation", "negation_after", "affirmation") for p in phrases
            )
            and {"is", "are", "was", "were"}.isdisjoint(words[start:stop])
            and not any(p.category == "diagnosis" and p.first > stop - 4 for p in phrases)
        )
        return (sentence.stop, True) if is_own_line else (header_stop, False)

    def _is_unfinished_header(self, part: SpecimenText, continuation: list[Phrase]) -> bool:
        """Recognise the first line of a header that is wrapped."""
        if part.stop - part.first > _MAX_HEADER_TOKENS:
            return False
        phrases = self.list_phrases(part.first, part.stop)
        has_diagnosis = any(self._is_diagnosis(phrase) for phrase in phrases)
        return not has_diagnosis and not self.locate(phrases).conflicts_with(
            self.locate(continuation)
        )

    def _is_diagnosis(self, phrase: Phrase) -> bool:
        entry = self._vocabulary.diagnoses[phrase.value] if phrase.category == "diagnosis" else None
        return phrase.category == "negation" or (entry is not None and entry.role != "denied")

    def _is_other_site(
        self, header: list[Phrase], sentence: Sentence, current: SpecimenText
    ) -> bool:
        """Recognise "Left lower lobe: carcinoma" after a specimen from somewhere else."""
        if not header or any(phrase.category in ("margin", "attribute") for phrase in header):
            return False
        location, other = self.locate(header), self.locate(current.header)
        has_diagnosis = any(
            self._is_specific(p) for p in sentence.phrases if p.first >= header[-1].stop
        )
        return location.conflicts_with(other) and (has_diagnosis or location.site == other.site)


def _follows(label: _Label, specimens: list[SpecimenText]) -> bool:
    previous = specimens[-1].label if specimens else ""
    return (len(label.name), label.name) > (len(previous), previous)
