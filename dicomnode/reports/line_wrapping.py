"""Removes the line breaks that a fixed line width has put inside a report's sentences."""

import re

from dicomnode.reports.sentences import BULLETS, find_headings
from dicomnode.reports.tokens import PhraseMatcher, TokenizedText
from dicomnode.reports.vocabulary import Vocabulary

_MIN_LINE_WIDTH = 28  # characters; a text of shorter lines is a list
_MAX_SENTENCE_LENGTH = 400  # characters
_TERMINATORS = frozenset({".", "!", ":", "\n"})
_LABEL = re.compile(r"\(?(?:\d\d?|[a-z]|[ivx]{2,4})[.):](?!\d)")
_FIELD_NAME = re.compile(r"[^\n.:]{1,80}:(?!\d)")
_SENTENCE_REST = re.compile(r"(?:[^\n.]|\.\d|\n(?!\n))*+\.")
_WORD = re.compile(r"\S{1,40}")


def tokenize_unwrapped(text: str, vocabulary: Vocabulary, headings: PhraseMatcher) -> TokenizedText:
    """Tokenise `text` without its soft line breaks. The breaks around `headings` stay."""
    tokens = vocabulary.tokenize(text)
    if "\n" not in text:
        return tokens
    width = max(*map(len, text.split("\n")), _MIN_LINE_WIDTH)
    soft_indexes = {
        index
        for index, word in enumerate(tokens.words)
        if word == "\n" and _is_soft_break(tokens, index, width, vocabulary)
    }
    for first, stop, _ in find_headings(tokens, headings) if soft_indexes else ():
        soft_indexes -= {first - 1, stop}
    tokens.remove_tokens(soft_indexes)
    return tokens


def _is_soft_break(tokens: TokenizedText, index: int, width: int, vocabulary: Vocabulary) -> bool:
    """In upper-case text only the grammar, or a line that is full, shows that a break is soft."""
    before, after = tokens.get_word(index - 1), tokens.get_word(index + 1)
    if before == "." and tokens.get_word(index - 2) == "vs":
        return True
    if before in _TERMINATORS or after == "\n" or after in BULLETS:
        return False
    folded, start = tokens.folded, tokens.starts[index + 1]
    next_word = tokens.text[start : tokens.ends[index + 1]]
    if before in vocabulary.words["connectives"] or before == "non":
        return True
    if next_word.istitle() or _LABEL.match(folded, start):
        return False
    if after in vocabulary.words["continuations"]:
        return True
    if not next_word.islower() and (after == "no" or _FIELD_NAME.match(folded, start)):
        return False
    line_length = tokens.starts[index] - folded.rfind("\n", 0, tokens.starts[index]) - 1
    word = _WORD.match(folded, start)
    is_full = word is not None and line_length + 1 + len(word[0]) > width
    return is_full and bool(_SENTENCE_REST.match(folded, start, start + _MAX_SENTENCE_LENGTH))
