"""Screening of training data, and grouping of cases by patient."""

import pytest

from dicomnode.cli.research import load_labelled_cases
from dicomnode.dicom.building import build_dataset
from dicomnode.maintenance.exclusions import add_exclusions
from dicomnode.research.manifest import read_manifest
from dicomnode.research.patients import assign_patient_groups
from dicomnode.research.stored_cases import load_stored_cases
from dicomnode.storage import patients
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.migrations import open_store
from dicomnode.storage.user_labels import (
    CaseLocator,
    set_diagnosis,
    set_feedback,
    set_user_feedback,
)
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series, save_datasets
from retrieval import InputError
from retrieval.progress import ignore_progress
from tests.local_node import start_local_node
from tests.maintenance.helpers import create_marked_scan
from tests.retrieval.balls import make_ball


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with start_local_node(tmp_path_factory.mktemp("node") / "data", methods=("size",)) as node:
        yield node


def test_studies_that_may_not_be_hits_are_no_training_data(local):
    eligible = [create_marked_scan(f"eligible {number}") for number in range(6)]
    withheld = never_hit, never_stored, confidential, disputed = [
        create_marked_scan(name)
        for name in ("never hit", "never stored", "confidential", "disputed")
    ]
    confidential[1][0].ConfidentialityCode = "R"
    disputed[2].PatientID = "CLAIMED"
    for _, images, marks in (*eligible, *withheld):
        local.send(*images, marks, settle=False)
    local.wait_until_idle()
    locators = [
        CaseLocator.from_case(local.list_lesions(study)[0].case)
        for study, *_ in (*eligible, *withheld)
    ]
    with local.store.write() as txn:
        for number, locator in enumerate(locators):
            set_diagnosis(txn, locator, f"class {number % 2}")
        for locator in locators[1:]:
            set_feedback(txn, locators[0], locator, True)
        for locator in locators[len(eligible) :]:
            set_feedback(txn, locator, locators[1], False)
    add_exclusions(local.store, [never_hit[0].patient_id], [], "", "never-hit", "test")
    add_exclusions(local.store, [], [never_stored[0].uid], "", "never-stored", "test")

    collection = load_stored_cases(local.store, "lesion", ignore_progress)
    assert {case.name for case in collection.cases} == {f"study {s.uid}" for s, *_ in eligible}


def test_studies_that_may_be_of_one_patient_share_a_group(local):
    fields = {
        "issuer A": {"patient": "Jo", "issuer": "A"},
        "no issuer": {"patient": "Jo"},
        "issuer B": {"patient": "Jo", "issuer": "B", "birth_date": "19990101"},
        "former ID": {"patient": "Old"},
        "merged": {"patient": "Old"},
        "current ID": {"patient": "New"},
        "namesake A": {"patient": "Al", "issuer": "A"},
        "namesake B": {"patient": "Al", "issuer": "B", "birth_date": "19990101"},
        "no ID 1": {"patient_id": ""},
        "no ID 2": {"patient_id": ""},
    }
    local.send(*(create_marked_scan(name, **values)[1][0] for name, values in fields.items()))
    with local.store.write() as txn:
        merged = STUDIES.require(txn, SyntheticStudy.from_name("merged").uid)
        patients.replace_patient(txn, merged, merged.attributes | {"PatientID": "SYN-New"})
    groups = assign_patient_groups(
        local.store, [SyntheticStudy.from_name(name).uid for name in fields]
    )
    assert [groups.index(group) for group in groups] == [0, 0, 0, 3, 3, 3, 6, 7, 8, 9]


@pytest.mark.parametrize(
    "attributes",
    [
        {"ConfidentialityCode": "V"},
        {"ConfidentialityConstraintOnPatientDataDescription": "VIP"},
        {"RequestAttributesSequence": [build_dataset(ConfidentialityCode="R")]},
    ],
)
def test_one_confidential_file_leaves_its_patient_out_of_a_manifest(
    rows, write_table, tmp_path, attributes
):
    series = build_ct_series(make_ball(5, seed=0)[0], SyntheticStudy.from_name(1))
    series[-1].update(attributes)
    save_datasets(series, tmp_path / "scan")
    rows[0]["image"], rows[2]["patient"] = "scan", rows[0]["patient"].lower()
    collection = read_manifest(write_table(rows))
    assert len(collection.cases) == len(collection.truth) == len(rows) - 2
    assert collection.truth.labels.tolist() == [row["label"] for row in (rows[1], *rows[3:])]
    assert collection.notes == ("Left out as confidential or excluded: rows 2, 4.",)

    petct_rows = [{"ct": r["image"], "pet": r["image"], "patient": r["patient"]} for r in rows]
    assert len(read_manifest(write_table(petct_rows)).cases) == len(rows) - 2
    with pytest.raises(InputError, match=r"too few patients.*Left out as confidential"):
        read_manifest(write_table(rows[:6]))


def test_a_manifest_is_screened_against_the_exclusion_list_of_a_node(rows, write_table, tmp_path):
    study = SyntheticStudy.from_name(1)
    save_datasets(build_ct_series(make_ball(5, seed=0)[0], study), tmp_path / "scan")
    rows[0]["image"] = "scan"
    config = tmp_path / "node.toml"
    config.write_text('data = "data"')
    with open_store(tmp_path / "data") as store:
        add_exclusions(store, [study.patient_id, rows[3]["patient"]], [], "", "never-hit", "test")
    collection = load_labelled_cases(write_table(rows), None, config, [], ignore_progress)
    assert collection.notes == ("Left out as confidential or excluded: rows 2, 5.",)


def test_every_rating_of_a_pair_counts(local):
    scans = [create_marked_scan(f"rated {number}") for number in range(5)]
    local.send(*(dataset for _, images, marks in scans for dataset in (*images, marks)))
    query, *hits = (local.list_lesions(study)[0].case for study, *_ in scans)
    with local.store.write() as txn:
        for number, hit in enumerate(hits):
            set_feedback(
                txn, CaseLocator.from_case(query), CaseLocator.from_case(hit), number % 2 == 0
            )
        for user, alike in (("first", True), ("second", True), ("third", False)):
            set_user_feedback(txn, user, query, hits[0], alike)
    collection = load_stored_cases(local.store, "lesion", ignore_progress)
    names = [case.name for case in collection.cases]
    pair = sorted(names.index(f"study {case.study_uid}") for case in (query, hits[0]))
    assert collection.truth.pairs[tuple(pair)] == 75
