"""A filtered search equals a plain scan of every case, also directly after any kind of write."""

import random
import re
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from dicomnode.dicom.matching import compile_wildcard, list_required_patterns
from dicomnode.imaging.model import ImageReference
from dicomnode.maintenance.check import list_table_faults
from dicomnode.models import LesionCase, LesionMeasurements, Outcome, SliceCase
from dicomnode.node import Node
from dicomnode.search import prefilter
from dicomnode.search.closeness import are_visually_compatible
from dicomnode.search.engine import rank_studies
from dicomnode.search.query import SimilarityQuery, build_hit_filter
from dicomnode.search.text_matching import encode_wildcard, select_matching
from dicomnode.search.word_filter import WordFilter
from dicomnode.storage import cases, filter_columns, removal, report_words, tracks
from dicomnode.storage.cases import IndexedCase, StudyCaseIds
from dicomnode.storage.catalogue import STUDIES, Study, put_study
from dicomnode.storage.columns import BLOCK_SIZE, Column, encode_texts
from dicomnode.storage.generations import GENERATIONS
from dicomnode.storage.migrations import open_store
from dicomnode.storage.outcomes import LesionOutcome, set_study_outcomes
from dicomnode.storage.patients import PatientIdentity
from dicomnode.storage.stale_cases import STALE_STUDIES
from dicomnode.storage.study_results import DescribedCase, replace_cases
from dicomnode.storage.table_registry import list_tables
from dicomnode.storage.user_labels import CaseLocator, set_diagnosis
from retrieval import Box
from tests.local_node import create_settings, start_local_node

STUDY_UIDS = [f"1.{number}" for number in range(150)]
WORDS = ["cyst", "liver", "mass", "rim"]
LABELS = ["", "", "Hamartoma", "Große  Zyste", "İleum*", "Atypical cells", "Adenocarcinoma"]
OUTCOMES = [
    Outcome("Adenocarcinoma", "malignant", "pathology"),
    Outcome("Stable", "benign", "follow-up"),
    Outcome("Growing", "indeterminate", "follow-up"),
]
# By keyword: the attributes that studies have, and the keys that queries have.
ATTRIBUTES_AND_KEYS = {
    "PatientID": (["ANON"] * 5 + ["", "P1", "P12", "Q\\P1"], ["P1", "P?*", "*2", "Q\\P12", "\\"]),
    "IssuerOfPatientID": (["", "A", "B"], ["A", "?"]),
    "PatientName": (
        ["", "Doe", "Doe^Jo^^", "Straße^Ann", "Yamada^T=山田^太郎", "^^", "=山田"],
        [
            "doe^*",
            "DOE",
            "*^ann",
            "strasse*",
            "*=山?^*",
            "Doe^??",
            "=山田",
            "doe=^\\y*",
            "^?",
            "d*=?",
        ],
    ),
    "PatientBirthDate": (["", "19500615", "1950.06.15", "19801231"], ["19500615", "19600101-"]),
    "PatientSex": (["F", "M", "O", ""], ["F", "F\\O", "f"]),
    "PatientAge": (["", "045Y", "006M", "old"], ["045Y", "*M"]),
    "StudyDate": (
        ["20200614", "20200615", "20240229", "", "never", "20200615\\20250101"],
        ["20200615", "-20200614", "20240101-\\20200614", "20250101"],
    ),
    "StudyTime": (["", "08", "0830", "173000.5"], ["08", "0815-1730", "-07"]),
    "AccessionNumber": (["", "A1", " A2 ", "aab"], ["A2", "A*", "*ab", "??"]),
    "StudyID": (["", "1"], ["1"]),
    "StudyDescription": (["", "CT chest", "CT [é] abdomen"], ["*chest*", "*[?]*n", "ct*"]),
    "ReferringPhysicianName": (["", "Who^Dr"], ["who*"]),
    "InstitutionName": (["", "North"], ["N*h"]),
    "ModalitiesInStudy": (["CT", "CT\\PT\\SR"], ["PT", "MR\\SR"]),
}


class RandomCatalogue:
    """Writes random synthetic cases through the storage layer."""

    def __init__(self, node):
        self.node, self.random, self.words_by_case = node, random.Random(0), {}
        with node.store.write() as txn:
            [self.index_name] = GENERATIONS.require(txn, "current").indexes["size"]
            self.indexes = node.indexes.open_active(txn)
            for uid in STUDY_UIDS:
                cases.add_to_total(txn, "id", 1500 if uid == "1.99" else 9)  # leaves a block empty
                for change in self.changes:
                    change(txn, uid)
        with node.store.exclusions.edit() as exclusions:
            for subject in ("1.7", PatientIdentity("P12")):
                exclusions.add(exclusions.create_entry(subject, "never-hit", "manual"))

    @property
    def changes(self):
        return self.put_study, self.put_cases, self.put_diagnosis, self.put_outcome, self.put_track

    def put_study(self, txn, uid):
        attributes = {k: self.random.choice(v) for k, (v, _) in ATTRIBUTES_AND_KEYS.items()}
        put_study(txn, Study(uid, attributes | {"StudyInstanceUID": uid}, True))

    def put_cases(self, txn, uid):
        self._remove_tracks(txn, uid)
        described = [self._create_lesion(uid, n) for n in range(self.random.randrange(5))]
        if self.random.random() < 0.3:
            case = SliceCase(uid, uid, 0, (0, 0, 0), (), tracer=self.random.choice(["", "PSMA"]))
            entry = IndexedCase(case, "slice", has_focus=self.random.random() < 0.5)
            described.append(DescribedCase(entry, {}))
        ids = replace_cases(
            txn, self.indexes, cases.get_study_case_ids(txn, uid).all_ids, described
        )
        entries = [cases.get_indexed_case(txn, case_id) for case_id in ids]
        lesions = tuple(e.id for e in entries if e.case.box and e.is_confirmed)
        petct = tuple(e.id for e in entries if not e.case.box)
        detections = tuple(e.id for e in entries if not e.is_confirmed)
        cases.put_study_case_ids(txn, uid, StudyCaseIds(lesions, petct, detections=detections))
        words = {case_id: set(self.random.sample(WORDS, 2)) for case_id in lesions}
        self.words_by_case |= dict.fromkeys(ids, frozenset()) | words
        rows = {
            case_id: report_words.LesionWords((), "", repr(w), lambda w=w: (w, set()))
            for case_id, w in words.items()
        }
        report_words.set_words(txn, {uid: rows})

    def _create_lesion(self, uid, number):
        choose, centre = self.random.choice, (100 * number, 0, 0)
        density, long_axis_mm = choose(["", "solid", "ground-glass"]), choose([4, 6, 9, 9.1])
        case = LesionCase(
            *(uid, uid, 0, centre, (ImageReference(uid, "CT", uid),)),
            box=Box(centre, centre).padded(choose([2, 3, 10])),
            site=choose(["lung", "lung", "liver", "Liver", ""]),
            confirmed=self.random.random() < 0.7,
            measurements=choose([None, LesionMeasurements(long_axis_mm, 1, 1, 0, density=density)]),
        )
        vector = np.array([self.random.randrange(1, 5) for _ in range(3)], np.float32)  # with ties
        entry = IndexedCase(case, str(number), finding=choose(LABELS))
        return DescribedCase(entry, {self.index_name: vector})

    def put_diagnosis(self, txn, uid):
        locators = [CaseLocator.from_case(e.case) for e in cases.list_study_lesions(txn, uid)]
        locator = self.random.choice([CaseLocator(uid), *locators])
        set_diagnosis(txn, locator, self.random.choice(LABELS))

    def put_outcome(self, txn, uid):
        ids = cases.get_study_case_ids(txn, uid).lesions[: self.random.randrange(2)]
        set_study_outcomes(txn, uid, [LesionOutcome(i, self.random.choice(OUTCOMES)) for i in ids])

    def put_track(self, txn, uid):
        uids = {uid, self.random.choice(STUDY_UIDS)}
        for member_uid in uids:
            self._remove_tracks(txn, member_uid)
        groups = tuple(cases.get_study_case_ids(txn, u).lesions[:1] for u in sorted(uids))
        for member_uid in uids if all(groups) else ():
            tracks.set_study_tracks(txn, member_uid, [tracks.Track(groups)])

    def _remove_tracks(self, txn, uid):
        for member_uid in (uid, *tracks.list_tracked_study_uids(txn, uid)):
            tracks.set_study_tracks(txn, member_uid, ())

    def scan_admitted(self, txn, query, query_entry, min_closeness):
        exclusions = self.node.store.exclusions.load()
        passes_filters = build_hit_filter(txn, exclusions, query, query_entry, "size")

        def has_words(entry):
            study_ids = cases.get_study_case_ids(txn, entry.case.study_uid).lesions
            word_sets = (
                self.words_by_case[i] for i in ([entry.id] if entry.case.box else study_ids)
            )
            return not query.words or any({*query.words.split()} <= words for words in word_sets)

        return [
            entry
            for entry in cases.INDEXED_CASES.values(txn)
            if entry.case.kind == query_entry.case.kind and passes_filters(entry)
            if has_words(entry)
            if not min_closeness or are_visually_compatible(query_entry.case, entry.case)
        ]

    def rank_by_scan(self, txn, query, query_entry, admitted):
        def get_vector(entry):
            return self.node.indexes.find_case_descriptor(txn, self.index_name, entry)

        def get_sort_key(entry):
            metric = self.indexes[self.index_name].space.metric
            [distance] = metric.distances(get_vector(query_entry), get_vector(entry)[None])
            return round(distance, 5), entry.case.study_uid, entry.case.centre

        hit_ids, seen = [], set()
        for entry in sorted(admitted, key=get_sort_key):
            keys = {entry.case.study_uid, tracks.get_track(txn, entry)}
            if (entry.is_confirmed or query.unconfirmed) and not keys & seen:
                hit_ids.append(entry.id)
                seen |= keys
        return hit_ids[: query.count]


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    directory = tmp_path_factory.mktemp("filters")
    with start_local_node(directory, methods=("size",)) as local_node:
        local_node.wait_until_idle()
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(prefilter, "MAX_UNSCANNED_COUNT", 0)
        yield RandomCatalogue(stack.enter_context(Node(create_settings(directory, ("size",)))))


FILTERS = [
    *({"keys": {name: key}} for name, (_, keys) in ATTRIBUTES_AND_KEYS.items() for key in keys),
    {"keys": {"StudyInstanceUID": "1.3\\1.140\\1.4*"}},
    *({"age_years": limits} for limits in [(100, None), (None, 0), (44.5, 69), (70, 70)]),
    *({"size_mm": limits} for limits in [(6, None), (None, 6), (4.1, 5.9)]),
    *({"label": label} for label in ["hamart*", "GRO?E*", "ileum?", "*a", "?", "*", "grosse*"]),
    *({"label": text, "label_match": "exact"} for text in ["grosse zyste", "ham*"]),
    *({"label": text, "label_match": "contains"} for text in ["m*", "SSE Z", " "]),
    *({"site": site} for site in ["lung", " LIVER", "unknown"]),
    *({"words": words} for words in ["cyst", "mass rim", "absent"]),
    {"known_outcome": True},
]


def build_mask(txn, query, query_entry, min_closeness=0):
    word_mask = WordFilter(txn, query.words).build_mask(query_entry) if query.words else None
    return prefilter.Prefilter(txn, query, query_entry).build_mask("size", word_mask, min_closeness)


@settings(max_examples=80)
@given(st.integers(0, 10**6))
def test_a_search_after_a_write_equals_a_plain_scan(catalogue, seed):
    generator, fields = random.Random(seed), {"keys": {}}
    for extra in generator.sample(FILTERS, generator.randrange(3)):
        fields |= extra | {"keys": fields["keys"] | extra.get("keys", {})}
    flags = {name: generator.random() < 0.5 for name in ("same_patient", "unconfirmed")}
    query = SimilarityQuery("1", method="size", count=generator.choice([1, 9]), **fields, **flags)
    min_closeness = generator.choice([0, 0, 1e-9])
    for change in generator.sample(catalogue.changes, 2):
        with catalogue.node.store.write() as txn:
            change(txn, generator.choice(STUDY_UIDS))
    with catalogue.node.store.read() as txn:
        entry = generator.choice(list(cases.INDEXED_CASES.values(txn)))
        admitted = catalogue.scan_admitted(txn, query, entry, min_closeness)
        assert build_mask(txn, query, entry, min_closeness)[[e.id for e in admitted]].all()
        if entry.case.kind == "lesion" and not min_closeness:
            ranking = rank_studies(catalogue.node, txn, query, entry)
            expected_ids = catalogue.rank_by_scan(txn, query, entry, admitted)
            assert [hit.id for _, hit in ranking.neighbours] == expected_ids


@pytest.mark.parametrize("fields", FILTERS, ids=ascii)
def test_the_mask_of_each_filter_has_every_hit_and_little_else(catalogue, fields):
    """Only names, outcomes and attributes with several dates are left to the predicate."""
    query = SimilarityQuery("1", same_patient=True, **fields)
    with catalogue.node.store.read() as txn:
        entries = list(cases.INDEXED_CASES.values(txn))
        query_entry = next(e for e in entries if e.case.kind == "lesion" and e.case.site == "lung")
        mask = build_mask(txn, query, query_entry)
        admitted = catalogue.scan_admitted(txn, query, query_entry, 0)
        eligible = catalogue.scan_admitted(
            txn, SimilarityQuery("1", same_patient=True), query_entry, 0
        )
    candidates = [entry for entry in eligible if mask[entry.id]]
    assert all(mask[entry.id] for entry in admitted)
    if query.known_outcome or {"PatientName", "StudyDate"} & {*query.keys}:
        assert len(candidates) < len(eligible)
    else:
        assert candidates == admitted


def test_the_mask_leaves_out_a_patient_id_that_many_studies_share(catalogue):
    with catalogue.node.store.read() as txn:
        lesions = [e for e in cases.INDEXED_CASES.values(txn) if e.group == "lesion:lung"]
        own = [
            e for e in lesions if STUDIES.require(txn, e.case.study_uid).patient == ("ANON", "A")
        ]
        own_ids, query = [entry.id for entry in own], SimilarityQuery("1")
        assert not build_mask(txn, query, own[0])[own_ids].any()
        assert build_mask(txn, replace(query, same_patient=True), own[0])[own_ids].all()


def test_check_finds_only_a_write_that_bypassed_the_columns(catalogue):
    assert not [fault for fault in list_table_faults(catalogue.node) if "column" in fault]
    with catalogue.node.store.write() as txn:
        study = STUDIES.require(txn, next(cases.INDEXED_CASES.values(txn)).case.study_uid)
        STUDIES.put(
            txn, study.uid, structs.replace(study, attributes=study.attributes | {"StudyID": "9"})
        )
    assert any("column-StudyID is wrong" in fault for fault in list_table_faults(catalogue.node))
    with catalogue.node.store.write() as txn:
        put_study(txn, study)


def test_removing_the_last_case_leaves_no_row(catalogue):
    with catalogue.node.store.write() as txn:
        for uid in STUDY_UIDS:
            removal.remove_cases(catalogue.node.indexes, txn, uid)
            report_words.remove_study_words(txn, uid)
    tables = [STALE_STUDIES, *(table for table in list_tables() if isinstance(table, Column))]
    with catalogue.node.store.read() as txn:
        assert not any(chain.from_iterable(table.iterate_records(txn) for table in tables))


def test_compiled_wildcards_equal_regular_expressions(tmp_path):
    generator, column = random.Random(0), filter_columns.SITE

    def draw_text(alphabet):
        return "".join(generator.choices(alphabet, k=generator.randrange(6)))

    rows = [[draw_text("abé山\0") for _ in range(n % 3)] for n in range(BLOCK_SIZE - 1)]
    with open_store(tmp_path) as store, store.write() as txn:
        column.update_block(txn, 0, dict(enumerate(map(encode_texts, rows))))
        for _ in range(150):
            patterns = [draw_text("abé山**??") for _ in range(generator.randrange(3))]
            predicates = list(map(compile_wildcard, patterns))
            expected = [any(p(text) for p in predicates for text in row) for row in rows]
            encoded, candidates = map(encode_wildcard, patterns), np.ones(len(rows), bool)
            assert select_matching(txn, column, encoded, candidates).tolist() == expected


def test_folding_equates_the_characters_that_a_label_pattern_does():
    letters = "".join(c for c in map(chr, range(0x1F000)) if c.lower() != c.upper())
    for letter in letters:
        folded = filter_columns.fold_characters("".join(re.findall(f"(?i){letter}", letters)))
        assert len(set(folded)) == 1, ascii(letter)


def test_the_patterns_of_a_name_key_grow_linearly_with_its_trailing_wildcards():
    key = "doe" + "^?" * 500
    assert list_required_patterns("PatientName", key) == [["doe*"]]
