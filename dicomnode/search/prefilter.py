"""Narrows a similarity search to a mask of candidates, by scanning the filter columns.

The mask includes every case that `build_hit_filter` admits, and few others. That predicate still
decides on each neighbour, so it alone covers exclusions, disputed patients and rejected images.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from math import inf

import numpy as np

from dicomnode.dicom import matching
from dicomnode.models import LesionCase
from dicomnode.search.closeness import OPPOSITE_DENSITIES
from dicomnode.search.query import SimilarityQuery, ValueRange, requires_same_site
from dicomnode.search.text_matching import encode_literal, encode_wildcard, select_matching
from dicomnode.storage import cases
from dicomnode.storage import filter_columns as columns
from dicomnode.storage.cases import FOCUS_GROUP, LESION_GROUP_PREFIX, IndexedCase
from dicomnode.storage.catalogue import STUDIES, STUDIES_BY
from dicomnode.storage.columns import IdMaskArray, NumberColumn, TextColumn
from dicomnode.storage.patients import get_identity, list_aliases
from dicomnode.storage.tables import Txn
from retrieval.contract import MAX_SIZE_RATIO

MAX_UNSCANNED_COUNT = 32
"""Testing this many cases or studies one by one costs less than scanning another column."""

_ANY_TEXT = encode_wildcard("*")
_ROUNDING_FACTOR = 1 + 1e-9

type _Condition = Callable[[IdMaskArray], IdMaskArray]
"""Returns the candidates that may pass."""


class Prefilter:
    def __init__(self, txn: Txn, query: SimilarityQuery, query_entry: IndexedCase) -> None:
        self._txn, self._query, self._query_entry = txn, query, query_entry

    def build_mask(
        self, method: str, word_mask: IdMaskArray | None, must_be_compatible: bool
    ) -> IdMaskArray:
        """`word_mask` is the result of the word filter, if the query has one."""
        mask = np.ones(cases.get_id_count(self._txn), bool) if word_mask is None else word_mask
        conditions = [*self._iterate_filters(), *self._iterate_kind_conditions(method)]
        if must_be_compatible and self._query_entry.case.kind == "lesion":
            conditions += self._iterate_compatibility_conditions(self._query_entry.case)
        if not self._query.same_patient:
            conditions += self._iterate_patient_conditions()
        for condition in conditions:
            if np.count_nonzero(mask) <= MAX_UNSCANNED_COUNT:
                break
            mask = condition(mask)
        return mask

    def _iterate_filters(self) -> Iterator[_Condition]:
        """Yield the query's own filters. Those on text come last, and match only what is left."""
        query = self._query
        keys = {name: key for name, key in query.keys.items() if not matching.is_universal(key)}
        if "StudyInstanceUID" in keys:
            yield partial(self._select_studies, matching.split_values(keys["StudyInstanceUID"]))
        if query.known_outcome:
            yield self._require_range(columns.MAY_HAVE_OUTCOME, (1, 1))
        if query.age_years != (None, None):
            yield self._require_range(columns.AGE_YEARS, query.age_years)
        if query.size_mm != (None, None):
            yield self._require_range(columns.SIZE_MM, query.size_mm)
        for keyword, column in columns.DATE_TIME_COLUMNS.items():
            if keyword in keys:
                limits = matching.list_date_time_limits(keyword, keys[keyword])
                yield self._require_range(column, *limits)
        if query.label_match == "wildcard":
            if not matching.is_universal(query.label):
                pattern = encode_wildcard(columns.fold_characters(query.label))
                yield self._require_text(columns.FOLDED_LABEL, pattern)
        elif label := encode_literal(columns.normalize_text(query.label)):
            margin = _ANY_TEXT if query.label_match == "contains" else b""
            yield self._require_text(columns.NORMALIZED_LABEL, margin + label + margin)
        if site := columns.normalize_text(query.site):
            yield self._require_text(columns.SITE, encode_literal(site))
        for keyword in (keyword for keyword in columns.TEXT_COLUMNS if keyword in keys):
            for patterns in matching.list_required_patterns(keyword, keys[keyword]):
                yield self._require_text(
                    columns.TEXT_COLUMNS[keyword], *map(encode_wildcard, patterns)
                )

    def _iterate_kind_conditions(self, method: str) -> Iterator[_Condition]:
        entry, unknown = self._query_entry, encode_literal(LESION_GROUP_PREFIX)
        if entry.case.kind != "lesion":
            yield self._require_text(columns.TRACER, encode_literal(columns.get_tracer(entry.case)))
            if entry.has_focus:
                yield self._require_text(columns.GROUP, encode_literal(FOCUS_GROUP))
        elif requires_same_site(entry.case.site, method):
            yield self._require_text(columns.GROUP, encode_literal(entry.group))
        elif entry.case.site:
            yield self._require_text(columns.GROUP, encode_literal(entry.group), unknown)
        else:
            yield self._forbid_text(columns.GROUP, unknown + b"lung")

    def _iterate_compatibility_conditions(self, case: LesionCase) -> Iterator[_Condition]:
        ratio, long_axis_mm = MAX_SIZE_RATIO * _ROUNDING_FACTOR, case.long_axis_mm
        yield self._require_range(
            columns.LONG_AXIS_MM, (long_axis_mm / ratio, long_axis_mm * ratio)
        )
        if opposite := OPPOSITE_DENSITIES.get(case.density):
            yield self._forbid_text(columns.DENSITY, encode_literal(opposite))

    def _iterate_patient_conditions(self) -> Iterator[_Condition]:
        """Leave out the query's patient if many studies have that ID, such as "ANONYMOUS"."""
        study = STUDIES.require(self._txn, self._query_entry.case.study_uid)
        for alias in list_aliases(self._txn, get_identity(study)):
            patient_id = alias.patient_id
            uids = STUDIES_BY["PatientID"].iterate_range(self._txn, patient_id, patient_id)
            if patient_id and any(islice(uids, MAX_UNSCANNED_COUNT, None)):
                without_issuer = encode_literal(columns.format_patient(patient_id, ""))
                with_issuer = without_issuer + (encode_literal(alias.issuer) or _ANY_TEXT)
                yield self._forbid_text(columns.PATIENT, without_issuer, with_issuer)

    def _require_range(self, column: NumberColumn, *ranges: ValueRange) -> _Condition:
        """An infinite value is one that a number cannot represent, and so always passes."""

        def select(candidates: IdMaskArray) -> IdMaskArray:
            values = column.read_values(self._txn, len(candidates))
            passes: IdMaskArray = values == inf
            for low, high in ranges:
                is_above = values >= (-inf if low is None else low)
                passes |= is_above if high is None else is_above & (values <= high)
            return candidates & passes

        return select

    def _require_text(self, column: TextColumn, *patterns: bytes) -> _Condition:
        return partial(select_matching, self._txn, column, patterns)

    def _forbid_text(self, column: TextColumn, *patterns: bytes) -> _Condition:
        return lambda mask: mask & ~select_matching(self._txn, column, patterns, mask)

    def _select_studies(self, study_uids: Iterable[str], candidates: IdMaskArray) -> IdMaskArray:
        is_listed = np.zeros_like(candidates)
        for study_uid in study_uids:
            is_listed[list(cases.get_study_case_ids(self._txn, study_uid).all_ids)] = True
        return candidates & is_listed
