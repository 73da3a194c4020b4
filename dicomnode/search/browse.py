"""Attribute queries of the catalogue, for C-FIND, QIDO-RS and the console.

Instances withdrawn by a rejection note are hidden. The objects of an answer match only by series
or instance UID, so that a similarity query changes no study. No read transaction is open while
the caller handles a match.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, islice

from dicomnode.dicom.matching import QueryKeys, build_matcher, get_exact_values, is_universal
from dicomnode.search.candidates import scan_candidates
from dicomnode.search.time_slicing import time_slicer
from dicomnode.storage import catalogue
from dicomnode.storage.answers import VirtualInstance, find_virtual_instances
from dicomnode.storage.catalogue import STUDIES, Attributes, Instance, Study, is_rejected
from dicomnode.storage.eviction import (
    EVICTED_INSTANCES,
    EVICTED_TO,
    has_evicted_instances,
    is_evicted,
)
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from retrieval.errors import InputError
from retrieval.index.batches import BeginTransaction, map_in_batches

type InstanceRecord = Instance | VirtualInstance
type _InstanceRow = tuple[InstanceRecord, Attributes]
type _PatientKey = tuple[str, str] | str

PATIENT_COUNTS = tuple(f"NumberOfPatientRelated{of}" for of in ("Studies", "Series", "Instances"))
STUDY_COUNTS = ("NumberOfStudyRelatedSeries", "NumberOfStudyRelatedInstances")
SERIES_COUNT = "NumberOfSeriesRelatedInstances"
COUNT_KEYWORDS = {*PATIENT_COUNTS, *STUDY_COUNTS, SERIES_COUNT}  # returned, never matched
AVAILABILITY = "InstanceAvailability"  # returned at every level if it is among the keys

_PATIENT_LEVEL = (*catalogue.PATIENT_KEYWORDS, *PATIENT_COUNTS)
_STUDY_LEVEL = (*_PATIENT_LEVEL, *catalogue.STUDY_KEYWORDS, "ModalitiesInStudy", *STUDY_COUNTS)
_SERIES_LEVEL = (*_STUDY_LEVEL, *catalogue.SERIES_KEYWORDS, SERIES_COUNT)
KEYWORDS_BY_LEVEL = {
    "PATIENT": _PATIENT_LEVEL,
    "STUDY": _STUDY_LEVEL,
    "SERIES": _SERIES_LEVEL,
    "IMAGE": (*_SERIES_LEVEL, *catalogue.INSTANCE_KEYWORDS, "AvailableTransferSyntaxUID"),
}
"""The keys of each level, with those of the levels above it."""


def select_matching_keys(level: str, keys: QueryKeys) -> dict[str, str]:
    """Return those of `keys` that restrict a query at `level`."""
    matchable = (keyword for keyword in KEYWORDS_BY_LEVEL[level] if keyword not in COUNT_KEYWORDS)
    return {name: keys[name] for name in matchable if not is_universal(keys.get(name, ""))}


def get_study_attributes(txn: Txn, study: Study, keys: QueryKeys) -> Attributes:
    """Return a study's attributes and counts, and its InstanceAvailability if that is in `keys`."""
    counts = map(str, _count_series_and_instances(txn, study))
    attributes = study.attributes | dict(zip(STUDY_COUNTS, counts, strict=True))
    if AVAILABILITY in keys:
        attributes[AVAILABILITY] = _format_availability(_is_study_evicted(txn, study.uid))
    return attributes


def _count_series_and_instances(txn: Txn, study: Study) -> tuple[int, int]:
    """Count without rejected instances. A rejection note is a KOS in the study."""
    has_kos = "KO" in study.attributes.get("ModalitiesInStudy", "")
    if not has_kos or not catalogue.WITHDRAWN.count(txn):
        return study.series_count, study.instance_count
    series_uids = catalogue.SERIES_BY_STUDY.list_members(txn, study.uid)
    counts = [_count_unrejected(txn, uid) for uid in series_uids]
    return sum(map(bool, counts)), sum(counts)


def _count_unrejected(txn: Txn, series_uid: str) -> int:
    uids = catalogue.list_instance_uids(txn, series_uid)
    return sum(not is_rejected(txn, uid) for uid in uids)


def _format_availability(is_nearline: bool) -> str:
    return "NEARLINE" if is_nearline else "ONLINE"


def _is_series_evicted(txn: Txn, series_uid: str) -> bool:
    """Return whether any instance of the series would have to be fetched again."""
    if not EVICTED_TO.has(txn, series_uid):
        return False
    if catalogue.PACKED_INSTANCES.has(txn, series_uid):
        return True
    uids = catalogue.INSTANCES_BY_SERIES.iterate_range(txn, series_uid, series_uid)
    return any(EVICTED_INSTANCES.has(txn, uid) and not is_rejected(txn, uid) for uid in uids)


def _is_study_evicted(txn: Txn, study_uid: str) -> bool:
    if not has_evicted_instances(txn):
        return False
    uids = catalogue.SERIES_BY_STUDY.list_members(txn, study_uid)
    return any(_is_series_evicted(txn, uid) for uid in uids)


def _get_patient_key(study: Attributes) -> _PatientKey:
    """Return PatientID and issuer. A study with an empty PatientID is a patient of its own."""
    patient_id, issuer = study.get("PatientID", ""), study.get("IssuerOfPatientID", "")
    return (patient_id, issuer) if patient_id else study["StudyInstanceUID"]


@dataclass(slots=True)
class _PatientTotals:
    study_count: int = 0
    series_count: int = 0
    instance_count: int = 0
    is_evicted: bool = False

    def format_counts(self) -> Attributes:
        counts = (self.study_count, self.series_count, self.instance_count)
        return dict(zip(PATIENT_COUNTS, map(str, counts), strict=True))


class _PatientTotalsCache:
    """Reads the studies of each PatientID once per query, however many of them match."""

    def __init__(self, begin: BeginTransaction) -> None:
        self._begin = begin
        self._totals: dict[_PatientKey, _PatientTotals] = defaultdict(_PatientTotals)
        self._counted_ids: set[str] = set()

    def get_totals(self, study: Attributes) -> _PatientTotals:
        key = _get_patient_key(study)
        if isinstance(key, str):
            self._add_studies([] if key in self._totals else [key])
        elif (patient_id := key[0]) not in self._counted_ids:
            self._counted_ids.add(patient_id)
            uids = catalogue.STUDIES_BY["PatientID"].scan_range(self._begin, patient_id, patient_id)
            self._add_studies(list(uids))
        return self._totals[key]

    def _add_studies(self, uids: list[str]) -> None:
        for _ in map_in_batches(self._begin, uids, self._add_study):
            pass

    def _add_study(self, txn: Txn, uid: str) -> None:
        if study := STUDIES.get(txn, uid):
            totals = self._totals[_get_patient_key(study.attributes)]
            series_count, instance_count = _count_series_and_instances(txn, study)
            totals.study_count += bool(instance_count)
            totals.series_count += series_count
            totals.instance_count += instance_count
            totals.is_evicted = totals.is_evicted or _is_study_evicted(txn, uid)


def find_matches(
    store: Store,
    level: str,
    keys: QueryKeys,
    *,
    offset: int = 0,
    limit: int | None = None,
    fuzzy: bool = False,
    combine_date_time: bool = False,
) -> Iterator[Attributes]:
    """Yield the matches: newest study first, then series and images by their numbers.

    Keys that are not in `KEYWORDS_BY_LEVEL[level]` are ignored. The patient's counts and the
    availability are computed only if they are among the keys. `fuzzy` and `combine_date_time` are
    as in `build_matcher`. What is stored or erased during the query may or may not be returned.
    """
    if level not in KEYWORDS_BY_LEVEL:
        raise InputError("QueryRetrieveLevel must be PATIENT, STUDY, SERIES or IMAGE")
    query = _CatalogueQuery(store, level, keys, fuzzy, combine_date_time)
    matches = {
        "PATIENT": query.find_patients,
        "STUDY": query.find_studies,
        "SERIES": query.find_series,
        "IMAGE": query.find_images,
    }[level]()
    stop = None if limit is None else offset + limit
    page = query.add_patient_counts(islice(matches, offset, stop))
    while True:
        with time_slicer:
            match = next(page, None)
        if match is None:
            return
        yield match


def find_instances(store: Store, keys: QueryKeys) -> Iterator[InstanceRecord]:
    """Yield the record of each instance that matches `keys` at IMAGE level."""
    return (record for record, _ in _CatalogueQuery(store, "IMAGE", keys).find_instances())


def read_studies(store: Store, uids: Iterable[str], keys: QueryKeys) -> Iterator[Attributes]:
    """Yield what a STUDY query returns for each of `uids` that is stored, without matching."""
    query = _CatalogueQuery(store, "STUDY", dict.fromkeys(keys, ""))
    return query.add_patient_counts(filter(None, map(query.read_study, uids)))


class _CatalogueQuery:
    def __init__(
        self, store: Store, level: str, keys: QueryKeys, fuzzy: bool = False, combine: bool = False
    ) -> None:
        build = partial(build_matcher, fuzzy=fuzzy, combine_date_time=combine)
        self._store, self._keys, self._fuzzy = store, keys, fuzzy
        self._filters = select_matching_keys(level, keys)
        self._matches = build(self._filters)
        self._matches_series = build(select_matching_keys("SERIES", self._filters))
        self._matches_study = build(select_matching_keys("STUDY", self._filters))
        self._patient_totals = _PatientTotalsCache(self._begin)

    def _begin(self) -> Txn:
        time_slicer.yield_if_expired()
        return self._store.read()

    def add_patient_counts(self, matches: Iterator[Attributes]) -> Iterator[Attributes]:
        if self._keys.keys().isdisjoint(PATIENT_COUNTS):
            return matches
        return (match | self._patient_totals.get_totals(match).format_counts() for match in matches)

    def find_patients(self) -> Iterator[Attributes]:
        seen: set[_PatientKey] = set()
        for study in self.find_studies():
            if (patient_key := _get_patient_key(study)) not in seen:
                seen.add(patient_key)
                if AVAILABILITY in self._keys:
                    is_nearline = self._patient_totals.get_totals(study).is_evicted
                    study[AVAILABILITY] = _format_availability(is_nearline)
                yield study

    def find_studies(self) -> Iterator[Attributes]:
        return filter(None, map(self.read_study, self._find_study_uids()))

    def read_study(self, uid: str) -> Attributes | None:
        """Return None if the study was erased, or corrected so that it no longer matches."""
        with self._begin() as txn:
            study = self._get_matching_study(txn, uid)
            return get_study_attributes(txn, study, self._keys) if study else None

    def find_series(self) -> Iterator[Attributes]:
        if series_uids := get_exact_values(self._filters.get("SeriesInstanceUID", "")):
            yield from self._read_series(series_uids)
            return
        for study_uid in self._find_study_uids():
            with self._begin() as txn:
                series_uids = catalogue.SERIES_BY_STUDY.list_members(txn, study_uid)
            yield from self._read_series(series_uids)

    def find_images(self) -> Iterator[Attributes]:
        return (attributes for _, attributes in self.find_instances())

    def find_instances(self) -> Iterator[_InstanceRow]:
        if uids := get_exact_values(self._filters.get("SOPInstanceUID", "")):
            read_series = lru_cache(lambda uid: self._read_series([uid]))
            with self._begin() as txn:
                series_uids = get_exact_values(self._filters.get("SeriesInstanceUID", "")) or ()
                packed = [catalogue.list_packed_instances(txn, uid) for uid in series_uids]
            read_instance = partial(_read_instance, {i.uid: i for i in chain(*packed)})
            for records in map_in_batches(self._begin, dict.fromkeys(uids), read_instance):
                for record, attributes in records:
                    for series in read_series(record.series_uid):
                        if self._matches(match := series | attributes):
                            yield record, match
            return
        for series in self.find_series():
            with self._begin() as txn:
                records = _read_series_instances(txn, series["SeriesInstanceUID"])
            for record, attributes in records:
                if self._matches(match := series | attributes):
                    yield record, match

    def _find_study_uids(self) -> Iterator[str]:
        def get_sort_key(txn: Txn, uid: str) -> tuple[str, ...] | None:
            study = self._get_matching_study(txn, uid)
            return (*catalogue.get_study_sort_key(study.attributes), uid) if study else None

        for group in scan_candidates(self._begin, self._filters, self._fuzzy):
            sort_keys = filter(None, map_in_batches(self._begin, set(group), get_sort_key))
            yield from (uid for *_, uid in sorted(sort_keys, reverse=True))

    def _get_matching_study(self, txn: Txn, uid: str) -> Study | None:
        study = STUDIES.get(txn, uid)
        if study and self._matches_study(study.attributes):
            return study if _count_series_and_instances(txn, study)[1] else None
        return None

    def _read_series(self, uids: list[str]) -> list[Attributes]:
        """Return those of the series that match, by SeriesNumber."""
        studies: dict[str, Attributes] = {}

        def read_one(txn: Txn, uid: str) -> Attributes | None:
            unstored = _list_unstored_instances(txn, uid)
            count = len(unstored)
            if series := catalogue.SERIES.get(txn, uid):
                study_uid, own_attributes = series.study_uid, series.attributes
                has_rejections = catalogue.WITHDRAWN.count(txn)
                count += _count_unrejected(txn, uid) if has_rejections else series.instance_count
            elif unstored:
                study_uid, modality = unstored[0].study_uid, unstored[0].modality
                own_attributes = {"SeriesInstanceUID": unstored[0].series_uid, "Modality": modality}
            if not count or (study := STUDIES.get(txn, study_uid)) is None:
                return None
            if study_uid not in studies:
                studies[study_uid] = get_study_attributes(txn, study, {})
            attributes = studies[study_uid] | own_attributes | {SERIES_COUNT: str(count)}
            if AVAILABILITY in self._keys:
                attributes[AVAILABILITY] = _format_availability(_is_series_evicted(txn, uid))
            return attributes

        series = filter(None, map_in_batches(self._begin, dict.fromkeys(uids), read_one))
        matches = filter(self._matches_series, series)
        return sorted(matches, key=lambda match: _parse_number(match, "SeriesNumber"))


def _list_unstored_instances(txn: Txn, uid: str) -> list[VirtualInstance]:
    """A PACS may have forwarded some of an answer's objects back, which are then stored."""
    instances = (i for i in find_virtual_instances(txn, uid) if not is_rejected(txn, i.uid))
    return [instance for instance in instances if not catalogue.INSTANCES.has(txn, instance.uid)]


def _read_instance(packed: dict[str, Instance], txn: Txn, uid: str) -> list[_InstanceRow]:
    if instance := packed.get(uid) or catalogue.find_instance(txn, uid):
        return [] if is_rejected(txn, uid) else _add_attributes(txn, [instance])
    return _add_attributes(txn, _list_unstored_instances(txn, uid))


def _read_series_instances(txn: Txn, series_uid: str) -> list[_InstanceRow]:
    stored = (i for i in catalogue.list_instances(txn, series_uid) if not is_rejected(txn, i.uid))
    rows = _add_attributes(txn, [*stored, *_list_unstored_instances(txn, series_uid)])
    return sorted(rows, key=lambda row: _parse_number(row[1], "InstanceNumber"))


def _add_attributes(txn: Txn, records: Iterable[InstanceRecord]) -> list[_InstanceRow]:
    has_evicted = has_evicted_instances(txn)
    rows: list[_InstanceRow] = []
    for record in records:
        if isinstance(record, Instance):
            values = record.attributes | {"AvailableTransferSyntaxUID": record.transfer_syntax_uid}
        else:
            values = {"SOPInstanceUID": record.uid, "SOPClassUID": record.sop_class_uid}
            values["InstanceNumber"] = str(record.hit.rank if record.hit else 1)
        is_nearline = has_evicted and isinstance(record, Instance) and is_evicted(txn, record)
        values[AVAILABILITY] = _format_availability(is_nearline)
        rows.append((record, values))
    return rows


def _parse_number(attributes: Attributes, keyword: str) -> int:
    text = attributes.get(keyword, "")
    return int(text) if re.fullmatch(r"[+-]?[0-9]{1,12}", text) else 0
