"""Hits are restricted by the query's site and, of a PET-CT slice, by its focus."""

import numpy as np
import pytest

from dicomnode.search import prefilter
from dicomnode.search.query import SimilarityQuery
from dicomnode.search.summary import summarise_answer
from dicomnode.storage import cases
from dicomnode.synthetic.archive import TUMOURS, generate_petct_case
from dicomnode.synthetic.reports import build_report
from tests.local_node import create_marked_study

# The synthetic lesion type, and the site that its report names.
LESIONS = {
    "named lung": ("solid", "Lung"),
    "inferred lung": ("solid", ""),
    "liver": ("cyst", "Liver"),
    "other liver": ("cyst", "Liver"),
    "kidney": ("cyst", "Kidney"),
    "unknown": ("cyst", ""),
}
EXPECTED_HITS = {
    "named lung": {"inferred lung"},
    "inferred lung": {"named lung"},
    "liver": {"other liver", "unknown"},
    "kidney": {"unknown"},
    "unknown": {"liver", "other liver", "kidney"},
}


@pytest.fixture(scope="module")
def studies(node):
    studies_by_name = {}
    for name, (kind, site) in LESIONS.items():
        study, images, _, box = create_marked_study(name, 1, kind)
        node.send(*images, build_report(images, box, site=site), settle=False)
        studies_by_name[name] = study
    node.wait_until_idle()
    return studies_by_name


@pytest.mark.parametrize("method", ["", "comb", "nodule"])
@pytest.mark.parametrize("name", EXPECTED_HITS)
def test_sites_must_agree_with_every_method(node, studies, name, method):
    expected_uids = {studies[hit_name].uid for hit_name in EXPECTED_HITS[name]}
    assert set(node.find_hit_studies(studies[name].uid, method=method)) == expected_uids


@pytest.mark.parametrize("name", ["inferred lung", "unknown"])
def test_a_box_has_the_hits_of_an_unnamed_mark(node, studies, name):
    [lesion] = node.list_lesions(studies[name])
    hit_uids = node.find_hit_studies(lesion.case.series_uid, box=lesion.case.box, method="comb")
    assert set(hit_uids) == {studies[hit_name].uid for hit_name in EXPECTED_HITS[name]}


@pytest.mark.parametrize(
    ("name", "site", "expected"),
    [
        ("unknown", " Liver", {"liver", "other liver"}),
        ("liver", "unknown", {"unknown"}),
        ("liver", "kidney", set()),
        ("named lung", "lung", {"inferred lung"}),
    ],
)
def test_the_site_filter_narrows_the_hits(node, studies, name, site, expected):
    expected_uids = {studies[hit_name].uid for hit_name in expected}
    assert set(node.find_hit_studies(studies[name].uid, site=site)) == expected_uids


def test_only_the_methods_that_apply_are_offered(node, studies):
    for name, expected in {"named lung": ["nodule", "comb"], "liver": ["comb"]}.items():
        answer = node.search_similar(studies[name].uid)
        with node.store.read() as txn:
            assert summarise_answer(txn, answer).methods == expected


def test_the_mask_holds_only_lesions_at_a_matching_site(node, studies, monkeypatch):
    monkeypatch.setattr(prefilter, "MAX_UNSCANNED_COUNT", 0)
    [kidney], [unknown] = (node.list_lesions(studies[name]) for name in ("kidney", "unknown"))
    with node.store.read() as txn:
        query = SimilarityQuery("1", same_patient=True)
        mask = prefilter.Prefilter(txn, query, kidney).build_mask("comb", None, False)
        assert set(np.flatnonzero(mask)) == {kidney.id, unknown.id}


def test_a_slice_with_a_focus_matches_only_slices_with_one(node):
    petcts = [
        generate_petct_case(50 + index, tumour, small=True)
        for index, tumour in enumerate([TUMOURS[0], TUMOURS[3], TUMOURS[0]._replace(peak_suv=0.5)])
    ]
    node.send(*(dataset for petct in petcts for dataset in petct.datasets))
    query_uid, hot_uid, cold_uid = (petct.study.uid for petct in petcts)
    with node.store.read() as txn:
        query_slices, hot_slices = (
            [cases.get_indexed_case(txn, i) for i in cases.get_study_case_ids(txn, uid).petct[1:]]
            for uid in (query_uid, hot_uid)
        )
    hottest = max(query_slices, key=lambda entry: entry.case.suv_max)
    assert hottest.has_focus and not query_slices[0].has_focus
    [hit] = node.search_similar(query_uid, case_id=hottest.id).hits
    assert hit.case in [entry.case for entry in hot_slices if entry.has_focus]
    assert set(node.find_hit_studies(query_uid, case_id=query_slices[0].id)) == {hot_uid, cold_uid}
    assert set(node.find_hit_studies(query_uid)) == {hot_uid, cold_uid}
    assert set(node.find_hit_studies(query_uid, site="lung")) == {hot_uid, cold_uid}
    assert node.find_hit_studies(query_uid, site="liver") == []
