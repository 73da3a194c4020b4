"""Recognises an addendum that corrects its report in prose, which no extractor can apply."""

import re

from dicomnode.reports.vocabulary import Vocabulary

_ADDENDUM = re.compile(r"(?i)addend(?:um|a)|supplement(?:al|ary) report")


def has_correction(text: str, vocabulary: Vocabulary, is_addendum: bool = False) -> bool:
    """Return whether an addendum in `text`, or `text` if `is_addendum`, has a correction phrase."""
    if not is_addendum:
        if not (heading := _ADDENDUM.search(text)):
            return False
        text = text[heading.end() :]
    return bool(vocabulary.corrections.find_phrases(vocabulary.tokenize(text).words))
