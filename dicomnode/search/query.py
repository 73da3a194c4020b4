"""A similarity query, the same from every interface, and the filters that its hits must pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from dicomnode.dicom.matching import build_matcher, compile_wildcard, is_universal
from dicomnode.labels.outcomes import has_known_outcome
from dicomnode.storage.case_labels import get_label
from dicomnode.storage.cases import (
    FOCUS_GROUP,
    LESION_GROUP_PREFIX,
    IndexedCase,
)
from dicomnode.storage.catalogue import STUDIES, compute_age_years, is_rejected
from dicomnode.storage.exclusion_list import ExclusionList
from dicomnode.storage.filter_columns import UNKNOWN_SITE, get_tracer, normalize_text
from dicomnode.storage.patients import get_identity, list_aliases, may_share_patient
from dicomnode.storage.screening import may_be_hit
from dicomnode.storage.tables import Txn
from retrieval.errors import InputError
from retrieval.geometry import Box, Point
from retrieval.table import get_method_entry, import_method_class

DEFAULT_COUNT = 10
MAX_COUNT = 1000
MAX_BOX_MM = 2000

type ValueRange = tuple[float | None, float | None]
"""Inclusive lower and upper limits; None is unbounded."""

type LabelMatch = Literal["wildcard", "contains", "exact"]
"""Only "wildcard" gives `*` and `?` a meaning. Letter case never counts."""


@dataclass(frozen=True)
class SimilarityQuery:
    uid: str  # of a mark, lesion, study, series or image
    box: Box | None = None
    method: str = ""  # empty selects the default for the query case
    count: int = DEFAULT_COUNT
    same_patient: bool = False
    label: str = ""
    keys: Mapping[str, str] = field(default_factory=dict)  # of the study, matched as in C-FIND
    age_years: ValueRange = (None, None)  # at the time of the study
    size_mm: ValueRange = (None, None)  # the widest side of a lesion's box
    case_id: int | None = None  # selects one indexed case of the study `uid`
    phase: int | None = None  # selects the stack of the series that `box` is on
    label_match: LabelMatch = "wildcard"
    known_outcome: bool = field(default=False, kw_only=True)  # see `has_known_outcome`
    unconfirmed: bool = False  # unconfirmed detections may be hits too
    points_mm: tuple[Point, ...] = ()  # the planar figure that `box` was grown from
    site: str = ""  # of the hits, in any letter case; `UNKNOWN_SITE` selects those without one
    words: str = ""  # that the reports of each hit must have
    searches_prior: bool = False  # look for the lesion in `box` in the patient's earlier CTs

    def __post_init__(self) -> None:
        if not self.uid:
            raise InputError("SimilarTo is empty: give the UID to search by")
        if not 1 <= self.count <= MAX_COUNT:
            raise InputError(f"Count must be from 1 to {MAX_COUNT}, not {self.count}")
        if self.box and max(self.box.widths) > MAX_BOX_MM:
            raise InputError(f"the box is over {MAX_BOX_MM} mm wide")
        if self.box and not self.box.diagonal:
            raise InputError("the box is a single point: give the lesion's extent")
        if self.points_mm and not (
            self.box and Box.from_points(self.points_mm).diagonal <= MAX_BOX_MM
        ):
            raise InputError(f"points need a box, and must lie within {MAX_BOX_MM} mm")
        if self.method:
            get_method_entry(self.method)


def build_hit_filter(
    txn: Txn,
    exclusions: ExclusionList,
    query: SimilarityQuery,
    query_entry: IndexedCase,
    method: str,
) -> Callable[[IndexedCase], bool]:
    """Return a predicate that is true of the cases that may be hits for `query`."""
    query_study = STUDIES.require(txn, query_entry.case.study_uid)
    aliases = list_aliases(txn, get_identity(query_study))
    keys_match = build_matcher(query.keys)
    label_matches = _build_label_matcher(query)
    group_matches = _build_group_matcher(query, query_entry, method)
    tracer = get_tracer(query_entry.case)

    @cache
    def is_study_admitted(uid: str) -> bool:
        study = STUDIES.require(txn, uid)
        return (
            uid != query_study.uid
            and (query.same_patient or not may_share_patient(aliases, study))
            and keys_match(study.attributes)
            and _is_within(query.age_years, lambda: compute_age_years(study))
            and may_be_hit(txn, exclusions, study)
        )

    def is_admitted(entry: IndexedCase) -> bool:
        case = entry.case
        if group_matches and not group_matches(entry.group):
            return False
        if get_tracer(case) != tracer or not is_study_admitted(case.study_uid):
            return False
        if any(is_rejected(txn, image.sop_instance_uid) for image in case.images):
            return False  # its study's job has yet to remove it
        if query.known_outcome and not has_known_outcome(txn, entry):
            return False
        if label_matches and not ((label := get_label(txn, entry)) and label_matches(label.text)):
            return False
        return _is_within(query.size_mm, lambda: max(case.box.widths) if case.box else None)

    return is_admitted


def requires_same_site(site: str, method: str) -> bool:
    """Return whether a query lesion at `site` has no hits of unknown site."""
    return site == "lung" or (site != "" and site == import_method_class(method).site)


def _build_label_matcher(query: SimilarityQuery) -> Callable[[str], bool] | None:
    """Return None if the query does not filter by label."""
    label = query.label
    if query.label_match == "wildcard":
        return None if is_universal(label) else compile_wildcard(label, ignore_case=True)
    if not (expected := normalize_text(label)):
        return None
    if query.label_match == "exact":
        return lambda text: expected == normalize_text(text)
    return lambda text: expected in normalize_text(text)


def _build_group_matcher(
    query: SimilarityQuery, query_entry: IndexedCase, method: str
) -> Callable[[str], bool] | None:
    """Return a predicate on a hit's `IndexedCase.group`; None if every group is admitted."""
    expected_site = normalize_text(query.site)
    if query_entry.case.kind != "lesion":
        if expected_site not in ("", query_entry.case.site):  # all PET-CTs have the same site
            return lambda _: False
        return (lambda group: group == FOCUS_GROUP) if query_entry.has_focus else None
    site = query_entry.case.site
    is_site_required = requires_same_site(site, method)

    def matches_group(group: str) -> bool:
        if not group.startswith(LESION_GROUP_PREFIX):
            return False
        hit_site = group.removeprefix(LESION_GROUP_PREFIX)
        if expected_site not in ("", normalize_text(hit_site) or UNKNOWN_SITE):
            return False
        # Every lesion is tested for being in the lung, so one of unknown site lies outside it.
        if is_site_required or hit_site == "lung":
            return site == hit_site
        return site == hit_site or not site or not hit_site

    return matches_group


def _is_within(limits: ValueRange, get_value: Callable[[], float | None]) -> bool:
    """A case whose value is unknown passes only where no limit is set."""
    low, high = limits
    if low is None and high is None:
        return True
    value = get_value()
    return value is not None and (low is None or low <= value) and (high is None or value <= high)
