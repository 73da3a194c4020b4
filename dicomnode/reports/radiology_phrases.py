"""Indexes the phrases, sizes, citations and dates of a radiology report by their tokens."""

import re
from collections.abc import Container

from dicomnode.reports.line_wrapping import tokenize_unwrapped
from dicomnode.reports.measurements import find_citations, find_sizes
from dicomnode.reports.sentences import list_inner_tokens
from dicomnode.reports.tokens import Phrase
from dicomnode.reports.vocabulary import Vocabulary

_MAX_TOKENS_PER_ENGLISH_WORD = 40
_YEAR = r"(?:19|20)\d\d"
_DATE = re.compile(
    rf"\d(?<![\w./:-]\d)(?:\d?([./-])\d\d?\1(?:\d{{4}}|\d\d)|\d{{3}}-\d\d-\d\d|\d?/{_YEAR}"
    r"|(?<=[a-z,] [12])[09]\d\d(?![.,]?\d|\s?[a-z]))(?!\d)"
)


class RadiologyText:
    """`phrases`, `sizes` and `citations` are keyed by first token. No two phrases overlap."""

    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.tokens = tokenize_unwrapped(text, vocabulary, vocabulary.radiology_headings)
        self.phrases: dict[int, Phrase] = {}
        self._free_words = list(self.tokens.words)
        self.citations = {
            self._add_span(citation.start, citation.end, "citation"): citation
            for citation in find_citations(self.tokens, vocabulary)
        }
        self.sizes = {
            self._add_span(size.start, size.end, "size"): size
            for size in find_sizes(self.tokens.folded, vocabulary)
        }
        for match in _DATE.finditer(self.tokens.folded):
            self._add_span(*match.span(), "date")
        self.phrases |= {p.first: p for p in vocabulary.radiology.find_phrases(self._free_words)}
        self._phrases_by_stop = {phrase.stop: phrase for phrase in self.phrases.values()}
        self.inner_tokens = list_inner_tokens(self.phrases.values())
        self.is_english = self._detect_english(text)

    def _detect_english(self, text: str) -> bool:
        words, lists = self.tokens.words, self.vocabulary.words
        english_count, other_count = (
            sum(map(lists[name].__contains__, words)) for name in ("english", "other_languages")
        )
        if not text.isascii():
            other_count += len(re.findall(r"[^\W\0-\xbf]+", text))
        return english_count >= max(other_count, len(words) // _MAX_TOKENS_PER_ENGLISH_WORD)

    def _add_span(self, start: int, end: int, category: str) -> int:
        """Add a phrase between two offsets, and return its first token; -1 if it overlaps one."""
        first, stop = self.tokens.find_token(start), self.tokens.find_token(end)
        if first == stop or "\0" in self._free_words[first:stop]:
            return -1
        self._free_words[first:stop] = "\0" * (stop - first)
        self.phrases[first] = Phrase(first, stop, category, "")
        return first

    def list_phrases(self, first: int, stop: int) -> list[Phrase]:
        return [self.phrases[index] for index in range(first, stop) if index in self.phrases]

    def find_next(self, phrase: Phrase, fillers: Container[str] = ()) -> Phrase:
        """Return the phrase that only `fillers` separate from `phrase`, or an empty one."""
        index = phrase.stop
        for index in range(phrase.stop, min(phrase.stop + 6, len(self.tokens.words))):
            if index in self.phrases and not self._is_filler(self.phrases[index], fillers):
                return self.phrases[index]
            if self.tokens.words[index] not in fillers and self.tokens.words[index] != "\n":
                break
        return Phrase(index, index, "", "")

    def find_previous(self, phrase: Phrase, fillers: Container[str] = ()) -> Phrase:
        """As `find_next`, towards the start of the text."""
        stop = phrase.first
        for stop in range(phrase.first, max(phrase.first - 6, 0), -1):
            if (found := self._phrases_by_stop.get(stop)) and not self._is_filler(found, fillers):
                return found
            if self.tokens.words[stop - 1] not in fillers and self.tokens.words[stop - 1] != "\n":
                break
        return Phrase(stop, stop, "", "")

    def _is_filler(self, phrase: Phrase, fillers: Container[str]) -> bool:
        return phrase.stop - phrase.first == 1 and self.tokens.words[phrase.first] in fillers
