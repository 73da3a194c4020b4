"""The cases of a similarity query whose reports have certain words."""

import numpy as np

from dicomnode.storage import cases, report_words
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.columns import IdMaskArray
from dicomnode.storage.filter_columns import FIRST_CASE_ID
from dicomnode.storage.reports import get_vocabulary
from dicomnode.storage.tables import Txn


def parse_words(txn: Txn, words: str) -> set[str]:
    """Return the stems that a lesion must have. Raises InputError if `words` is invalid."""
    from dicomnode.reports.words import parse_query  # slow to import

    return parse_query(words, get_vocabulary(txn))


class WordFilter:
    """A lesion passes by its own reports, and a PET-CT by those of any lesion in its study."""

    def __init__(self, txn: Txn, words: str) -> None:
        self._txn = txn
        self._has_words = report_words.build_word_mask(txn, parse_words(txn, words))

    def is_admitted(self, entry: IndexedCase) -> bool:
        if entry.case.kind == "lesion":
            return bool(self._has_words[entry.id])
        lesion_ids = cases.get_study_case_ids(self._txn, entry.case.study_uid).lesions
        return any(self._has_words[lesion_id] for lesion_id in lesion_ids)

    def build_mask(self, query_entry: IndexedCase) -> IdMaskArray:
        """Return a mask that includes every admitted case of the query's kind."""
        if query_entry.case.kind == "lesion":
            return self._has_words
        first_ids = FIRST_CASE_ID.read_values(self._txn, len(self._has_words))
        studies = np.fmax(first_ids, 0).astype(np.intp)  # 0 is no case's ID
        study_has_words = np.zeros_like(self._has_words)
        study_has_words[studies[self._has_words]] = True
        return study_has_words[studies]
