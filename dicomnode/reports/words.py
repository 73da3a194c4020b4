"""The search words of a report and of a query, both reduced to the same stems."""

import re
from functools import lru_cache

from dicomnode.reports.anatomy import parse_location
from dicomnode.reports.tokens import fold_text
from dicomnode.reports.vocabulary import Vocabulary
from retrieval.errors import InputError

MAX_QUERY_LENGTH = 500

# A longer number may be an identifier or a date. Each ideograph is a word.
_WORD = re.compile(r"(?:non[- ])?[^\W\d_\u3040-\u9fff]{2,40}|[\u3040-\u9fff]|(?<!\d)\d{1,3}(?!\d)")
_SUFFIX = re.compile(r"(?<=\w{4})(?:ations?|at(?:ed|es?|ing)|ed|ing|ies|y|e?s(?<![sui]s)|e)$")
_NEGATION = r"\b(?:no|not|without|negative for|free of|absence of)\b"
_DENIED_AFTER_CUE = re.compile(
    rf"{_NEGATION}(?! (?:\w+ )?change)[^.;:()•]*?"
    r"(?=[.;:()•]|\n\n|\bbut\b|, (?:an?|with|measuring) |$)"
)
_DENIAL_AFTER_SUBJECT = re.compile(
    r"(?:not (?:seen|identified|present|found)|absent|(?<=: )(?:no|none|negative))"
    r"(?=\s*(?:[.;,\n]|$))"
)
_STOP_WORDS = frozenset(
    {"an", "and", "are", "as", "at", "be", "by", "for", "from", "has", "in", "is", "it", "of"}
    | {"on", "or", "that", "the", "there", "this", "to", "was", "were", "which", "with"}
)
_MAX_SUBJECT_LENGTH = 80


def list_asserted_words(text: str, vocabulary: Vocabulary) -> set[str]:
    """Return the stems of `text`, without those that it negates."""
    parts = _DENIAL_AFTER_SUBJECT.split(fold_text(text))
    for index, part in enumerate(parts[:-1]):
        start = max(part.rfind(mark, -_MAX_SUBJECT_LENGTH) for mark in ".;,\n")
        parts[index] = part[: max(start, len(part) - _MAX_SUBJECT_LENGTH, 0)]
    return _list_stems(_DENIED_AFTER_CUE.sub(" ", " ".join(parts)), vocabulary)


def list_context_words(text: str, vocabulary: Vocabulary) -> set[str]:
    """Return the stems of a whole report but for sites and diagnoses, which may be another's."""
    return list_asserted_words(text, vocabulary) - _list_specific_stems(vocabulary)


def parse_query(query: str, vocabulary: Vocabulary) -> set[str]:
    """Return the stems that a case must have. Raises InputError if there is none."""
    if len(query) > MAX_QUERY_LENGTH:
        raise InputError(f"the words to search for are over {MAX_QUERY_LENGTH} characters long")
    text = fold_text(query)
    if re.search(_NEGATION, text):
        raise InputError("negated words are not indexed: search without 'no', 'not' or 'without'")

    def expand_lobe(match: re.Match[str]) -> str:
        location = parse_location(match[0], vocabulary)
        return f"{location.side} {location.lobe} lobe" if location.lobe else match[0]

    if not (stems := _list_stems(re.sub(r"\b[a-z]{3}\b", expand_lobe, text), vocabulary)):
        raise InputError("give a word to search for, such as 'spiculated'")
    return stems


def _list_stems(folded_text: str, vocabulary: Vocabulary) -> set[str]:
    words = set(_WORD.findall(folded_text)) - _STOP_WORDS
    return {_reduce_word(vocabulary.spellings.get(word, word)) for word in words}


@lru_cache(maxsize=2**15)
def _reduce_word(word: str) -> str:
    """ "Non-calcified" is one word, so that it does not match "calcified"."""
    return _SUFFIX.sub("", word.replace("-", "").replace(" ", ""))


@lru_cache(maxsize=4)
def _list_specific_stems(vocabulary: Vocabulary) -> frozenset[str]:
    """The words of the terms for diagnoses, and of the locations that a lesion is indexed under."""
    terms = [term for term, entry in vocabulary.diagnoses.items() if entry.role in ("", "generic")]
    locations = "left right upper middle lower lobe lung liver kidney adrenal node"
    return frozenset(
        _list_stems(fold_text(f"{' '.join(terms)} {locations} cancer metastatic"), vocabulary)
    )
