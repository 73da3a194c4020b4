"""Which studies a search returns, in which order, and why a query is refused."""

from io import BytesIO

import numpy as np
import pytest
from pydicom import dcmread

import retrieval
from dicomnode.search.answer_objects import render_instance
from dicomnode.search.engine import search_similar
from dicomnode.search.query import SimilarityQuery
from dicomnode.storage.answers import find_virtual_instances, iterate_virtual_instances
from dicomnode.synthetic.archive import TUMOURS, generate_lesion_case, generate_petct_case
from dicomnode.synthetic.reports import build_report, get_tracking_uid
from retrieval import Box, InputError
from tests.local_node import create_marked_study

SEEDS = range(20, 32)


@pytest.fixture(scope="module")
def archive(node):
    """Twelve lung lesions by seed, each of a different patient, and a liver cyst."""
    studies = {
        seed: create_marked_study(
            seed,
            seed,
            finding=("Nodule", "Granuloma", "Mass")[seed % 3],
            date=f"20{seed}0101",
            sex="FM"[seed % 2],
        )
        for seed in SEEDS
    }
    studies["liver"] = create_marked_study("liver", 1, "cyst", "Cyst", "Liver")
    node.send(
        *(item for _, images, document, _ in studies.values() for item in (*images, document))
    )
    return studies


@pytest.fixture(scope="module")
def petcts(node):
    cases = [generate_petct_case(50 + n, TUMOURS[n], small=True) for n in range(3)]
    for case, name in zip(cases[1:], ["", "PSMA-1007"], strict=True):  # unnamed counts as FDG
        for image in case.datasets:
            for drug in image.get("RadiopharmaceuticalInformationSequence", ()):
                drug.Radiopharmaceutical = name
                del drug.RadiopharmaceuticalCodeSequence
    node.send(*(item for case in cases for item in case.datasets))
    return cases


def make_study_filter(archive, seeds=SEEDS):
    return {"StudyInstanceUID": "\\".join(archive[seed][0].uid for seed in seeds)}


def test_the_node_ranks_as_the_python_interface_does(node, archive):
    comb, cases = (
        retrieval.method("comb"),
        [generate_lesion_case(n, "spiculated", small=True) for n in SEEDS],
    )
    boxes = [node.list_lesions(archive[seed][0])[0].case.box for seed in SEEDS]
    vectors = [comb.describe(case.ct, box) for case, box in zip(cases, boxes, strict=True)]
    distances = comb.distances(vectors[0], vectors)
    answer = node.search_similar(
        archive[20][0].uid, method="Comb", count=11, keys=make_study_filter(archive)
    )
    order = np.argsort(distances)[1:]
    assert [hit.case.study_uid for hit in answer.hits] == [archive[20 + i][0].uid for i in order]
    assert [hit.distance for hit in answer.hits] == pytest.approx(distances[order], rel=0.01)
    assert [hit.rank for hit in answer.hits] == list(range(1, 12))


def test_every_uid_of_a_lesion_gives_the_same_answer(node, archive):
    study, images, document, _ = archive[21]
    middle = images[len(images) // 2]
    uids = [study.uid, middle.SeriesInstanceUID, middle.SOPInstanceUID, get_tracking_uid(document)]
    uids += [document.SOPInstanceUID, document.SeriesInstanceUID]
    assert len({node.search_similar(item).kos_uid for item in uids}) == 1


def test_a_box_gives_the_same_hits_as_the_equal_mark(node, archive):
    study, images, _, _ = archive[22]
    by_mark = node.search_similar(study.uid)
    by_box = node.search_similar(images[0].SeriesInstanceUID, box=by_mark.query.box)
    assert by_box.method == by_mark.method == "nodule"
    assert [(h.case, h.distance) for h in by_box.hits] == [
        (h.case, h.distance) for h in by_mark.hits
    ]


def test_count_is_filled_after_filtering(node, archive):
    uid, all_studies = archive[20][0].uid, make_study_filter(archive)
    ranked = node.find_hit_studies(uid, count=11, keys=all_studies)
    male_uids = {archive[seed][0].uid for seed in SEEDS if seed % 2}
    assert (
        node.find_hit_studies(uid, count=3, keys=all_studies | {"PatientSex": "M"})
        == [u for u in ranked if u in male_uids][:3]
    )
    assert set(node.find_hit_studies(uid, keys={"StudyDate": "20300101-"})) == {
        archive[n][0].uid for n in (30, 31)
    }
    assert {h.label.text for h in node.search_similar(uid, label="g*OM?").hits} == {"Granuloma"}
    assert node.find_hit_studies(uid, age_years=(71, None)) == [archive[31][0].uid]
    assert all(
        max(h.case.box.widths) <= 26 for h in node.search_similar(uid, size_mm=(None, 26)).hits
    )
    assert node.find_hit_studies(uid, label="nothing like it") == []


def test_a_patient_is_an_id_with_its_issuer_and_an_empty_id_joins_no_studies(node):
    fields = {"query": ("P", "A"), "same": ("P", "A"), "elsewhere": ("P", "B")}
    fields |= {"blank": ("", ""), "blank too": ("", "")}
    uids = {
        name: node.add_marked_study(
            name, look=40, patient_id=patient_id, issuer=issuer, accession="IDS"
        )[0].uid
        for name, (patient_id, issuer) in fields.items()
    }
    keys = {"AccessionNumber": "IDS"}
    all_uids = sorted(uids.values())  # all are equally near, so the order is that of ties
    second_of_track = max(uids["query"], uids["same"])  # one lesion of one patient is one hit
    assert node.find_hit_studies(uids["blank"], keys=keys) == [
        u for u in all_uids if u not in (uids["blank"], second_of_track)
    ]
    others = [u for u in all_uids if u != uids["query"]]
    assert node.find_hit_studies(uids["query"], keys=keys) == [
        u for u in others if u != uids["same"]
    ]
    answer = node.search_similar(uids["query"], keys=keys, same_patient=True)
    assert {hit.case.study_uid: hit.same_patient for hit in answer.hits} == {
        uid: uid == uids["same"] for uid in others
    }
    assert node.find_hit_studies(uids["query"], keys=keys, same_patient=True, count=1) == others[:1]


def test_a_study_is_a_hit_by_its_closest_lesion_and_a_query_by_its_largest(node, archive):
    study, images, _, box = create_marked_study("several", look=23)
    corner = np.array(images[2].ImagePositionPatient, float) + np.array([2, 2, -2])
    node.send(*images, build_report(images, Box(corner, corner + 6), box))
    assert len(node.list_lesions(study)) == 2
    [hit] = node.search_similar(archive[23][0].uid, keys={"StudyInstanceUID": study.uid}).hits
    assert hit.distance == 0
    answer = node.search_similar(study.uid)
    assert (answer.query, answer.subject) == (hit.case, "Lesion 1 of 2")


def test_hits_are_restricted_to_the_query_site(node, archive):
    unnamed, *_ = node.add_marked_study("unnamed", 2, "cyst", "Cyst", site="")
    assert archive["liver"][0].uid not in node.find_hit_studies(archive[20][0].uid, count=1000)
    answer = node.search_similar(archive["liver"][0].uid)
    assert answer.method == "comb"
    assert [(hit.case.study_uid, hit.case.site) for hit in answer.hits] == [(unnamed.uid, "")]


def test_a_petct_is_queried_whole_or_by_slice_and_matches_only_its_tracer(node, petcts):
    first, second, _ = petcts
    pet = [item for item in first.datasets if item.Modality == "PT"]
    for item in (first.study.uid, pet[0].SeriesInstanceUID, first.datasets[0].SeriesInstanceUID):
        answer = node.search_similar(item)
        assert (answer.method, answer.query.kind) == ("hsm", "study")
        assert [hit.case.study_uid for hit in answer.hits] == [second.study.uid]
    image = pet[len(pet) // 2]
    answer = node.search_similar(image.SOPInstanceUID)
    assert answer.query.centre[2] == pytest.approx(image.ImagePositionPatient[2], abs=5)
    assert [hit.case.kind for hit in answer.hits] == ["slice"]


def test_the_same_query_gives_the_same_virtual_instances(node, archive):
    first, repeat = (node.search_similar(archive[24][0].uid, count=3) for _ in range(2))
    assert first == repeat
    assert first.kos_uid != node.search_similar(archive[24][0].uid, count=2).kos_uid
    for instance in iterate_virtual_instances(first):
        with node.store.read() as txn:
            assert find_virtual_instances(txn, instance.uid) == [instance]
        content = render_instance(node.node, instance)
        assert content == render_instance(node.node, instance)
        dataset = dcmread(BytesIO(content))
        assert (dataset.StudyInstanceUID, dataset.SOPInstanceUID) == (
            instance.study_uid,
            instance.uid,
        )


def test_a_query_waits_for_indexing_until_its_timeout(node, archive):
    _, images, document, _ = create_marked_study("just sent")
    node.send(*images, document, settle=False)
    with pytest.raises(InputError, match="still being indexed"):
        search_similar(
            node.node, SimilarityQuery(get_tracking_uid(document)), actor="test", timeout_seconds=0
        )
    assert node.find_hit_studies(get_tracking_uid(document))


@pytest.mark.parametrize(
    ("query_fields", "message"),
    [
        ({"to": "1.2.3"}, "unknown UID"),
        ({"box": Box((900, 0, 0), (910, 10, 10))}, "outside the scan"),
        ({"method": "sift"}, "unknown method"),
        ({"method": "har"}, r"HAR is off: add it to \[index\] methods"),
        ({"method": "hsm"}, "has no PET"),
        ({"count": 1001}, "Count must be"),
        ({"keys": {"StudyDate": "yesterday-"}}, "StudyDate"),
    ],
)
def test_an_unanswerable_query_raises_with_the_reason(node, archive, query_fields, message):
    with pytest.raises(InputError, match=message):
        node.search_similar(**{"to": archive[20][1][0].SeriesInstanceUID, **query_fields})
