"""The search for studies by a label gives the newest matches, however many studies have it."""

import pytest

from dicomnode.models import PetCtCase
from dicomnode.storage.cases import IndexedCase, StudyCaseIds, put_study_case_ids
from dicomnode.storage.catalogue import Study, put_study
from dicomnode.storage.migrations import open_store
from dicomnode.storage.study_results import DescribedCase, replace_cases
from dicomnode.storage.user_labels import CaseLocator, set_diagnosis
from dicomnode.web.api import study_search

DAYS = {f"1.{n}": f"20{10 + n % 20}01{n // 20 + 1:02}" for n in range(400)}
DIAGNOSED, MARKED = list(DAYS)[::3], list(DAYS)[::7]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with open_store(tmp_path_factory.mktemp("studies")) as store:
        with store.write() as txn:
            for uid, day in DAYS.items():
                put_study(txn, Study(uid, {"StudyInstanceUID": uid, "StudyDate": day}, True, 1, 1))
                set_diagnosis(txn, CaseLocator(uid), "Simple cyst" if uid in DIAGNOSED else "Other")
            for uid in MARKED:
                entry = IndexedCase(PetCtCase(uid, uid, 0, (0, 0, 0), ()), "", finding="Cyst")
                ids = replace_cases(txn, {}, (), [DescribedCase(entry, {})])
                put_study_case_ids(txn, uid, StudyCaseIds(petct=ids))
        yield store


@pytest.mark.parametrize("max_sorted", [0, 1000])
@pytest.mark.parametrize("last_day", ["20150110", "20300101"])
@pytest.mark.parametrize("max_count", [1, 70, 400])
def test_a_label_finds_the_newest_studies(store, monkeypatch, max_sorted, last_day, max_count):
    monkeypatch.setattr(study_search, "MAX_SORTED_MATCHES", max_sorted)
    matches = (uid for uid in {*DIAGNOSED, *MARKED} if DAYS[uid] <= last_day)
    uids = study_search.find_study_uids(store, "cyst", {"StudyDate": f"-{last_day}"}, max_count)
    assert uids == sorted(matches, key=DAYS.get, reverse=True)[:max_count]
