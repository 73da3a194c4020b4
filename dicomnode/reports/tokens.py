"""Splits text into tokens, and finds a vocabulary's phrases among them in linear time."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Mapping, Sequence, Set
from functools import lru_cache
from itertools import accumulate, compress
from typing import Any, NamedTuple

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"

# A word, a number, a line break or one other character. An apostrophe is no token, and nor is a
# hyphen that follows a word or number and precedes a word, or one after "non".
_TOKEN = re.compile(
    rf"([^\W\d_{_IDEOGRAPHS}]+|\d+(?:\.\d+)?|\n|[^\s'_-]|(?<![^\W_])-|-(?![^\W\d_])(?<!non-))"
)
_PUNCTUATION = dict(zip("\u2019\u2010\u2011–—。、ς", "'---•.,σ", strict=True))


class Phrase(NamedTuple):
    """A vocabulary phrase in tokens `first` to `stop - 1`."""

    first: int
    stop: int
    category: str
    value: str


class TokenizedText:
    """`words` are folded, and `starts` and `ends` are their offsets in `text` and `folded`."""

    __slots__ = ("ends", "folded", "starts", "text", "words")

    def __init__(self, text: str, spellings: Mapping[str, str]) -> None:
        self.text, self.folded = text, fold_text(text)
        parts = _TOKEN.split(self.folded)
        offsets = list(accumulate(map(len, parts)))
        self.starts, self.ends = offsets[:-1:2], offsets[1::2]
        words = parts[1::2]
        self.words = list(map(spellings.get, words, words, strict=False))

    def get_word(self, index: int) -> str:
        """Return a token; beyond either end of the text, a line break."""
        return self.words[index] if 0 <= index < len(self.words) else "\n"

    def remove_tokens(self, indexes: Set[int]) -> None:
        if indexes:
            is_kept = [index not in indexes for index in range(len(self.words))]
            self.words, self.starts, self.ends = (
                list(compress(self.words, is_kept)),
                list(compress(self.starts, is_kept)),
                list(compress(self.ends, is_kept)),
            )

    def find_token(self, offset: int) -> int:
        """Return the index of the first token that starts at or after `offset`."""
        return bisect_left(self.starts, offset)

    def is_capitalised(self, index: int) -> bool:
        return index < len(self.words) and self.text[self.starts[index]].isupper()

    def quote(self, first: int, stop: int) -> str:
        """Return the original text of a range of tokens, on one line."""
        if first >= stop:
            return ""
        return " ".join(self.text[self.starts[first] : self.ends[stop - 1]].split())


class PhraseMatcher:
    """A trie of token sequences."""

    def __init__(self) -> None:
        self._root: dict[str, Any] = {}
        self._words: set[str] = set()

    def has_word(self, word: str) -> bool:
        return word in self._words

    def add(
        self, words: Sequence[str], category: str, value: str, is_derived: bool = False
    ) -> None:
        """Add a phrase. A derived form, such as a plural, replaces only another derived form."""
        self._words.update(words)
        node = self._root
        for word in words:
            node = node.setdefault(word, {})
        if not is_derived or "" not in node or node[""][2]:
            node[""] = category, value, is_derived

    def find_phrases(self, words: list[str], skippable: tuple[str, ...] = ("\n",)) -> list[Phrase]:
        """Return the longest phrases from left to right, without those to be ignored.

        A token of `skippable` may stand between two words of a phrase, as where a line is wrapped.
        """
        root, count, phrases, resume = self._root, len(words), [], 0
        nodes = list(map(root.get, words))
        for first in compress(range(count), nodes):
            if first < resume:
                continue
            node, index, meaning = nodes[first], first + 1, None
            while node:
                if "" in node:
                    meaning, resume = node[""], index
                if index + 1 < count and words[index] in skippable and words[index] not in node:
                    index += 1
                node = node.get(words[index]) if index < count else None
                index += 1
            if meaning and meaning[0] != "ignored":
                phrases.append(Phrase(first, resume, meaning[0], meaning[1]))
        return phrases


def fold_text(text: str) -> str:
    """Return `text` in lower case, without accents or full-width forms, at the same length."""
    return text.lower() if text.isascii() else "".join(map(_fold_character, text))


@lru_cache(maxsize=8192)
def _fold_character(character: str) -> str:
    if character in "²³":
        return character
    plain = unicodedata.normalize("NFKD", character.lower())[0]
    is_syllable = "\u3040" <= character <= "\ud7ff"  # whose decomposition is another syllable
    return _PUNCTUATION.get(character) or (character if is_syllable else plain)
