"""Catalogue queries: transaction length, cost, fuzzy lookup and availability."""

import random
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.dicom.matching import build_matcher
from dicomnode.network.negotiation import PATIENT_FIND, STUDY_FIND
from dicomnode.search import browse, time_slicing
from dicomnode.storage.catalogue import (
    INSTANCES,
    STUDIES,
    Study,
    get_study_sort_key,
    put_study,
    remove_instance,
)
from dicomnode.storage.eviction import EVICTED_TO, mark_evicted, mark_restored
from dicomnode.storage.migrations import open_store
from tests.network.helpers import create_identifier, create_images

NAMES = ["Müller^Jörg", "MUELLER^Ann", "van der Berg^Pieter", "O'Brien^Ann", "A^B=山田^太郎", ""]
STUDY_COUNT = 600


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    generator = random.Random(0)
    dates = ["", *["20240101"] * 30, *(f"2023{m:02}{d:02}" for m in (1, 2) for d in range(1, 29))]
    with open_store(tmp_path_factory.mktemp("catalogue")) as store:
        with store.write() as txn:
            for number in range(STUDY_COUNT):
                attributes = {
                    "StudyInstanceUID": f"2.25.{number}",
                    "StudyDate": generator.choice(dates),
                    "StudyTime": f"{generator.randrange(24):02}",
                    "PatientName": generator.choice([*NAMES, "Long" * 60 + "^Müller"]),
                    "PatientID": generator.choice(["", "ab1", "AB1", "aB12", "Ö1"]),
                    "IssuerOfPatientID": generator.choice(["", "A"]),
                }
                put_study(
                    txn, Study(f"2.25.{number}", attributes, True, series_count=1, instance_count=2)
                )
        yield store


def list_studies(store):
    with store.read() as txn:
        return [study.attributes for study in STUDIES.values(txn)]


def count_open_transactions(store):
    readers = [line.split() for line in store.env.readers().splitlines()[1:]]
    return sum(transaction_id != "-" for *_, transaction_id in readers)


@given(
    st.lists(
        st.sampled_from(["muller", "Mü", "berg", "ann", "o'", "brien", "太郎", *" *?,-"]),
        max_size=3,
    ).map("".join),
    st.sampled_from(["", "ab1", "Ab*", "*B1*", "ö1", "ab1\\AB12"]),
    st.sampled_from(["", "20240101", "20230115-20230220", "-20240101"]),
    st.booleans(),
)
def test_the_indexes_return_each_match_once_newest_first(store, name, patient_id, date, fuzzy):
    query = {"PatientName": name, "PatientID": patient_id, "StudyDate": date}
    expected = map(
        get_study_sort_key, filter(build_matcher(query, fuzzy=fuzzy), list_studies(store))
    )
    matches = browse.find_matches(store, "STUDY", query, fuzzy=fuzzy)
    assert list(map(get_study_sort_key, matches)) == sorted(expected, reverse=True)


@pytest.mark.parametrize("level", browse.KEYWORDS_BY_LEVEL)
@pytest.mark.parametrize("query", [{}, {"PatientID": "SYN*"}, {"PatientName": "*the*"}])
def test_no_transaction_is_open_while_the_caller_handles_a_match(node, level, query):
    node.store_datasets([*create_images("a"), *create_images("b")])
    store = node.node.store
    with store.read():
        assert count_open_transactions(store) == 1
    matches = browse.find_matches(store, level, query | {"NumberOfPatientRelatedStudies": ""})
    assert {count_open_transactions(store) for _ in matches} == {0}


def test_only_long_queries_queue_and_none_holds_the_run_lock_at_a_match(store, monkeypatch):
    def count_matches(query):
        return sum(1 for _ in browse.find_matches(store, "STUDY", query))

    with ThreadPoolExecutor() as pool:
        with time_slicing._run_lock:
            assert pool.submit(count_matches, {"StudyInstanceUID": "2.25.1"}).result(30) == 1
            monkeypatch.setattr(time_slicing, "SLICE_SECONDS", 0)
            monkeypatch.setattr(time_slicing, "_MIN_CPU_SECONDS", 0)
            long_query = pool.submit(count_matches, {})
            assert wait([long_query], 0.2).not_done
        assert long_query.result(30) == STUDY_COUNT
    assert {time_slicing._run_lock.locked() for _ in browse.find_matches(store, "STUDY", {})} == {
        False
    }


def test_a_study_that_is_erased_during_a_query_is_not_returned(node):
    node.store_datasets(
        [*create_images("a", date="20240102"), *(erased := create_images("b", date="20240101"))]
    )
    matches = browse.find_matches(node.node.store, "STUDY", {})
    assert next(matches)["StudyDate"] == "20240102"
    with node.node.store.write() as txn:
        remove_instances(txn, erased)
    assert not list(matches)


def remove_instances(txn, datasets):
    for dataset in datasets:
        remove_instance(txn, INSTANCES.require(txn, dataset.SOPInstanceUID))


def test_patient_counts_read_each_study_a_bounded_number_of_times(store, monkeypatch):
    studies, get_study, reads = list_studies(store), STUDIES.get, []
    monkeypatch.setattr(STUDIES, "get", lambda txn, uid: reads.append(uid) or get_study(txn, uid))
    matches = list(browse.find_matches(store, "STUDY", {"NumberOfPatientRelatedInstances": ""}))
    assert STUDY_COUNT == len(matches) <= len(reads) < 4 * STUDY_COUNT
    patients = [(study["PatientID"], study["IssuerOfPatientID"]) for study in studies]
    for match in matches:
        patient = (match["PatientID"], match["IssuerOfPatientID"])
        study_count = patients.count(patient) if match["PatientID"] else 1
        assert match["NumberOfPatientRelatedInstances"] == str(2 * study_count)


def test_each_study_without_a_patient_id_is_a_patient_of_its_own(store):
    patient_ids = [patient["PatientID"] for patient in browse.find_matches(store, "PATIENT", {})]
    assert patient_ids.count("") == sum(not study["PatientID"] for study in list_studies(store))


def test_evicted_images_and_their_series_study_and_patient_are_nearline(node):
    evicted, other_series = (create_images("a", number=n, date="20240102") for n in (1, 2))
    node.store_datasets([*evicted, *other_series, *create_images("b", count=1, date="20240101")])

    def find_availability(level):
        model = PATIENT_FIND if level == "PATIENT" else STUDY_FIND
        with node.associate(model) as association:
            responses = association.send_c_find(
                create_identifier(level, InstanceAvailability=""), model
            )
            return "".join(match.InstanceAvailability[0] for _, match in responses if match)

    with node.node.store.write() as txn:
        instance = INSTANCES.require(txn, evicted[1].SOPInstanceUID)
        mark_evicted(txn, instance)
        EVICTED_TO.put(txn, instance.series_uid, "PACS")
    assert list(map(find_availability, browse.KEYWORDS_BY_LEVEL)) == ["NO", "NO", "NOO", "ONOOO"]
    with node.node.store.write() as txn:
        mark_restored(txn, instance)
    assert list(map(find_availability, browse.KEYWORDS_BY_LEVEL)) == ["OO", "OO", "OOO", "OOOOO"]
