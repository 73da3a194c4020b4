"""Finds the sentences and section headings of a report, whose lines may be wrapped anywhere."""

import re
from collections.abc import Container, Iterable, Iterator
from itertools import compress, takewhile
from typing import NamedTuple

from dicomnode.reports.tokens import Phrase, PhraseMatcher, TokenizedText
from dicomnode.reports.vocabulary import Vocabulary

MAX_SENTENCE_TOKENS = 250
"""A longer run is cut, which bounds the cost of the rules that compare phrases in a sentence."""

BULLETS = frozenset({"-", "•", "*", "·", "#", "="})

_STOPS = frozenset({".", "!", "\n"})
_HEADING_PREFIXES = _STOPS | BULLETS | {":", "[", ")", ";"}
_HEADING_ENDS = frozenset({":", "\n", ".", ";", "]", "-", "*"})
_HEADING_LINKS = frozenset({"/", "&", "and", "or"})
_REFERRING_WORDS = frozenset({"see", "the", "of", "for", "above", "with", "and", ",", "("})
_ITEM_NUMBER = re.compile(r"\n*(?:part|specimen|[(#])?(?:\d\d?|[a-z])(?:[,&-]\w\d?){0,2}\)?")
_MIN_WRAPPED_LINE_LENGTH = 50
_MAX_FIELD_NAME_TOKENS = 16


class Section(NamedTuple):
    """A range of tokens: a heading with its colon, or the text under it."""

    first: int
    stop: int
    kind: str


def find_headings(text: TokenizedText, matcher: PhraseMatcher) -> list[Section]:
    """Return the heading phrases that stand as headings, and not as words of a sentence.

    "Diagnosis" after an unknown word, which may be a misread "Final", has the kind "unclear".
    """
    headings, previous = [], Phrase(0, 0, "", "")
    for phrase in matcher.find_phrases(text.words, ()):
        first, stop, _, kind = phrase
        has_colon = text.get_word(stop) == ":"
        is_compound = first == previous.stop + 1 and text.words[first - 1] in _HEADING_LINKS
        if previous.value == "history" and is_compound and has_colon:
            first, kind = previous.first, previous.value  # "Clinical history/diagnosis:"
        previous = phrase
        if _is_heading(text, first, stop):
            headings.append(Section(first, stop + has_colon, kind))
        elif kind == "diagnosis" and text.is_capitalised(first) and first > 0:
            is_title = (
                text.get_word(first - 2) in _HEADING_PREFIXES
                and text.get_word(stop) in _HEADING_ENDS
            )
            if is_title and text.words[first - 1] not in _REFERRING_WORDS:
                headings.append(Section(first, stop + has_colon, "unclear"))
    return headings


def _is_heading(text: TokenizedText, first: int, stop: int) -> bool:
    before, after = text.get_word(first - 1), text.get_word(stop)
    is_capitalised, is_compound = text.is_capitalised(first), stop - first > 1
    if before not in _HEADING_PREFIXES:  # as in a report on one line
        is_distinct = not before.isalpha() or (
            is_capitalised and not text.is_capitalised(first - 1)
        )
        return after == ":" and (is_compound or is_distinct) and before not in _REFERRING_WORDS
    if after in _HEADING_ENDS:
        return is_capitalised or after == ":" or before == after == "\n"
    # "Findings The lungs ...", but not "Findings are ..." or "FINDINGS ARE ...".
    is_title = before == "\n" or is_compound or text.quote(first, stop).isupper()
    next_word = text.quote(stop, stop + 1)
    starts_text = after.isdigit() or after == "(" or next_word.istitle()
    is_unmistakable = text.words[first] == "final" and text.is_capitalised(stop)
    return is_capitalised and is_title and (starts_text or is_unmistakable)


def split_sentences(
    text: TokenizedText,
    first: int,
    stop: int,
    vocabulary: Vocabulary,
    protected: Container[int] = (),
) -> Iterator[tuple[int, int]]:
    """Yield the token ranges of the sentences in a range. No token of `protected` ends one."""
    words, start, line_start = text.words, first, first
    stops = compress(range(first, stop), map(_STOPS.__contains__, words[first:stop]))
    for index in [*stops, stop]:
        is_end = index == stop or (
            index not in protected and _ends_sentence(text, start, line_start, index, vocabulary)
        )
        if text.get_word(index) == "\n":
            line_start = index + 1
        if is_end:
            while start < index and words[start] == "\n":
                start += 1
            for part_start in range(start, index, MAX_SENTENCE_TOKENS):
                yield part_start, min(part_start + MAX_SENTENCE_TOKENS, index)
            start = index + 1


def list_inner_tokens(phrases: Iterable[Phrase]) -> set[int]:
    return {index for phrase in phrases for index in range(phrase.first + 1, phrase.stop)}


def _ends_sentence(
    text: TokenizedText, start: int, line_start: int, index: int, vocabulary: Vocabulary
) -> bool:
    before, after = text.get_word(index - 1), text.get_word(index + 1)
    if index == start or index + 1 >= len(text.words):
        return True
    is_connected = before in vocabulary.words["connectives"]
    is_lower_case = text.text[text.starts[index + 1]].islower()
    if text.words[index] != "\n":
        if index - start <= 5 and _ITEM_NUMBER.fullmatch("".join(text.words[start:index])):
            return after == "\n"
        if after == "\n" or before == "vs":
            return before != "vs"
        if before in vocabulary.words["abbreviations"] and not text.is_capitalised(index + 1):
            return False
        if text.ends[index] == text.starts[index + 1] and after.isdigit():
            return False
        if len(after) == 1 and text.get_word(index + 2) == ")":
            return True
        is_stray = is_connected and before not in ("a", "x") and after not in BULLETS
        return not (is_stray or (is_lower_case and not text.text[text.starts[start]].islower()))
    is_numbered = len(after) <= 2 and text.get_word(index + 2) in (".", ")", ":")
    if after == "\n" or after in BULLETS or (is_numbered and after.isalnum() and not is_connected):
        return True
    if is_connected or after == "(":
        return False
    # After one field, such as "Left lung: carcinoma", the next may have a longer name.
    name_stop = index + (_MAX_FIELD_NAME_TOKENS if ":" in text.words[start:index] else 5)
    next_line = takewhile(lambda word: word not in _STOPS, text.words[index + 2 : name_stop])
    if ":" in next_line and not is_lower_case:
        return True
    is_short_line = text.starts[index] - text.starts[line_start] < _MIN_WRAPPED_LINE_LENGTH
    if is_lower_case:
        return is_short_line and text.text[text.starts[start]].islower()
    next_word = text.text[text.starts[index + 1] : text.ends[index + 1]]
    return is_short_line or next_word.istitle() or after == "no"
