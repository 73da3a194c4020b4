"""The similarity C-FIND, by private keys and at the title for stock viewers."""

import threading
from functools import partial

import pytest
from pydicom import dcmread
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

from dicomnode.network import admission, find
from dicomnode.network.negotiation import STUDY_FIND
from dicomnode.network.similarity_keys import CREATOR, SIMILARITY_KEYS
from dicomnode.search.engine import search_similar
from dicomnode.search.query import SimilarityQuery
from dicomnode.settings.sections import Peer
from dicomnode.storage.cases import list_study_lesions
from dicomnode.storage.report_words import LesionWords, set_words
from dicomnode.synthetic.archive import generate_lesion_case
from dicomnode.synthetic.datasets import SyntheticStudy
from tests.network.helpers import InProcessNode, create_identifier, create_images

KINDS = ["solid", "solid", "solid", "calcified", "ground-glass"]


@pytest.fixture(scope="module")
def cases():
    return [generate_lesion_case(number, kind, small=True) for number, kind in enumerate(KINDS)]


@pytest.fixture(scope="module")
def node(tmp_path_factory, cases):
    node = InProcessNode(tmp_path_factory.mktemp("node"), more='methods = ["comb", "size"]')
    node.indexing = True
    with node:
        node.store_datasets(instance for case in cases for instance in case.datasets)
        node.store_datasets(
            create_images(
                SyntheticStudy.from_name(
                    "later", patient_id=cases[0].study.patient_id, date="20300101"
                )
            )
        )
        node.wait_until_idle()
        yield node


def create_similarity_identifier(
    block=0x10, creator=CREATOR, level="STUDY", standard=(), **private
):
    """Private keys go as UN, the form in which a caller without our dictionary has them."""
    identifier = create_identifier(level, **{"StudyInstanceUID": "", **dict(standard)})
    if creator:
        identifier.add_new((0x0077, block), "LO", creator)
    for name, value in private.items():
        padded = value.encode() + b"\0" * (len(value) % 2)
        identifier.add_new((0x0077, block << 8 | SIMILARITY_KEYS[name][0]), "UN", padded)
    return identifier


def send_find(node, identifier, **options):
    with node.associate(STUDY_FIND, **options) as association:
        *matches, (final_status, _) = association.send_c_find(identifier, STUDY_FIND)
    return [match for _, match in matches], final_status


def get_key_value(response, name):
    raw_value = response.private_block(0x0077, CREATOR)[SIMILARITY_KEYS[name][0]].value
    return raw_value.decode().strip("\0 ") if isinstance(raw_value, bytes) else raw_value


def test_findscu_gets_the_answer_of_the_search(node, cases):
    answer = search_similar(node.node, SimilarityQuery(cases[0].query_uid), actor="test")
    matches, _ = node.find_similar(cases[0].query_uid, "PatientID=")
    patients = {case.study.uid: case.study.patient_id for case in cases}
    assert len(matches) == 4
    for response, hit in zip(matches, answer.hits, strict=True):
        assert response.StudyInstanceUID == hit.case.study_uid
        assert response.PatientID == patients[hit.case.study_uid]
        expected = {
            "Method": "COMB",
            "Label": hit.label.text,
            "Rank": hit.rank,
            "Distance": pytest.approx(hit.distance),
            "HitSeries": hit.case.series_uid,
            "HitKOSSeries": hit.kos_series_uid,
            "HitKOSInstance": hit.kos_uid,
            "AnswerStudy": cases[0].study.uid,
            "AnswerSeries": answer.kos_series_uid,
            "AnswerKOSInstance": answer.kos_uid,
            "CardInstance": hit.card_uid,
            "CaseCode": hit.case_code,
        }
        assert {name: get_key_value(response, name) for name in expected} == expected
        box = [*hit.case.box.low, *hit.case.box.high]
        assert list(get_key_value(response, "HitBox")) == pytest.approx(box)


@pytest.mark.parametrize("syntax", [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
@pytest.mark.parametrize("block", [0x10, 0x42, 0xFF])
def test_keys_read_the_same_in_any_syntax_and_block(node, cases, syntax, block):
    answer = search_similar(
        node.node, SimilarityQuery(cases[0].query_uid, method="size", count=2), actor="test"
    )
    identifier = create_similarity_identifier(
        block, SimilarTo=cases[0].query_uid, Method="Size", Count="2"
    )
    matches, final_status = send_find(node, identifier, syntax=syntax)
    assert [get_key_value(match, "HitKOSInstance") for match in matches] == [
        h.kos_uid for h in answer.hits
    ]
    assert (matches[0][0x0077, block].value, final_status.Status) == (CREATOR, 0)


def test_filters_apply_before_the_count(node, cases):
    create_query = partial(create_similarity_identifier, SimilarTo=cases[0].query_uid, Count="1")
    for case, identifier in [
        (cases[3], create_query(Label=f"{cases[3].finding[:5].upper()}*")),
        (cases[4], create_query(standard={"StudyDate": f"{cases[4].study.date}-"})),
    ]:
        assert [match.StudyInstanceUID for match in send_find(node, identifier)[0]] == [
            case.study.uid
        ]


def test_a_box_on_a_series_is_the_lesion_in_it(node, cases):
    box = "\\".join(f"{side:.4f}" for side in (*cases[0].box.low, *cases[0].box.high))
    by_box, _ = send_find(
        node,
        create_similarity_identifier(SimilarTo=cases[0].datasets[0].SeriesInstanceUID, Box=box),
    )
    by_mark, _ = send_find(node, create_similarity_identifier(SimilarTo=cases[0].query_uid))
    assert [match.StudyInstanceUID for match in by_box] == [
        match.StudyInstanceUID for match in by_mark
    ]


@pytest.mark.parametrize(
    ("changes", "error_message"),
    [
        ({"creator": ""}, "private creator DICOMNODE SIMILARITY 1 is missing"),
        ({"creator": "DICOMNODE SIMILARITY"}, "private creator"),
        ({"SimilarTo": "1.2.3"}, "unknown UID"),
        ({"level": "SERIES"}, "SimilarTo needs QueryRetrieveLevel STUDY"),
        ({"Count": "0"}, "Count must be from 1"),
        ({"Count": "1001"}, "Count must be from 1"),
        ({"Count": "few"}, "Count must be a whole number"),
        ({"Method": "magic"}, "magic"),
        ({"SamePatient": "MAYBE"}, "SamePatient must be YES or NO"),
        ({"Box": "1\\2\\3"}, "Box must be six numbers"),
        ({"Box": "0\\0\\0\\0\\0\\0"}, "the box is a single point"),
        ({"Box": "0\\0\\0\\1\\1\\nan"}, "Box must be six finite"),
        ({"Box": "5000\\0\\0\\5010\\10\\10"}, "outside the scan"),
    ],
)
def test_an_invalid_similarity_query_fails_with_an_error_comment(
    node, cases, changes, error_message
):
    matches, final_status = send_find(
        node, create_similarity_identifier(**{"SimilarTo": cases[0].study.uid} | changes)
    )
    assert (matches, final_status.Status) == ([], 0xC000)
    assert error_message in final_status.ErrorComment


def test_without_similar_to_it_is_an_ordinary_query(node):
    assert len(send_find(node, create_similarity_identifier(Count="2"))[0]) == 6


def test_the_objects_of_an_answer_are_found_and_fetched_by_their_uids(node, cases):
    hit = send_find(node, create_similarity_identifier(SimilarTo=cases[0].query_uid, Count="2"))[0][
        0
    ]
    query_study_uid, cards = cases[0].study.uid, get_key_value(hit, "CardSeries")
    for study, kind in [(query_study_uid, "Answer"), (hit.StudyInstanceUID, "HitKOS")]:
        instance = get_key_value(hit, "AnswerKOSInstance" if kind == "Answer" else "HitKOSInstance")
        (kos,) = map(dcmread, node.get(study, get_key_value(hit, f"{kind}Series"), instance))
        assert (kos.Modality, kos.StudyInstanceUID, kos.SOPInstanceUID) == ("KO", study, instance)
    listed, _ = send_find(
        node, create_identifier("IMAGE", SeriesInstanceUID=cards, SOPInstanceUID="")
    )
    fetched = [dcmread(path).SOPInstanceUID for path in node.get(query_study_uid, cards)]
    assert sorted(match.SOPInstanceUID for match in listed) == fetched
    assert listed[0].SOPInstanceUID == get_key_value(hit, "CardInstance")
    assert len(node.get(query_study_uid)) == len(cases[0].datasets)


def test_a_stock_viewer_gets_ranked_studies_and_opens_them_as_usual(node, cases):
    hits = search_similar(node.node, SimilarityQuery(cases[0].query_uid), actor="test").hits
    study = cases[0].study
    for key in [
        f"AccessionNumber={study.accession}",
        f"StudyInstanceUID={study.uid}",
        f"PatientID=*{study.patient_id}*",  # whose newest study has no mark
    ]:
        query_keys = ["QueryRetrieveLevel=STUDY", "StudyInstanceUID=", "StudyDescription=", key]
        matches, _ = node.find(*query_keys, title="SIMILAR")
        assert [match.StudyInstanceUID for match in matches] == [hit.case.study_uid for hit in hits]
        assert matches[0].StudyDescription.startswith(f"01 {hits[0].label.text}")
    study_key = f"StudyInstanceUID={hits[0].case.study_uid}"
    series, _ = node.find("QueryRetrieveLevel=SERIES", study_key, "Modality=", title="SIMILAR")
    assert [match.Modality for match in series] == ["CT", "SR"]


@pytest.mark.parametrize(
    ("key", "error_message"),
    [
        ("PatientName=Syn*", "give an AccessionNumber"),
        ("PatientID=SYN*", "more than one patient"),
        ("AccessionNumber=NONE", "no stored study matches"),
    ],
)
def test_an_ambiguous_viewer_query_fails_with_an_error_comment(node, key, error_message):
    matches, log = node.find("QueryRetrieveLevel=STUDY", key, title="SIMILAR")
    assert not matches
    assert error_message in log


def test_a_date_filters_the_hits_only_if_the_query_study_does_not_match_it(node, cases):
    def find_hits(*date_keys):
        accession = f"AccessionNumber={cases[0].study.accession}"
        query_keys = ["QueryRetrieveLevel=STUDY", "StudyInstanceUID=", accession, *date_keys]
        return [hit.StudyInstanceUID for hit in node.find(*query_keys, title="SIMILAR")[0]]

    all_hits, date = find_hits(), cases[0].study.date
    assert len(all_hits) > 1
    assert find_hits(f"StudyDate={date}") == all_hits
    assert find_hits(f"StudyDate={date}-{date}", "StudyTime=000000-235959") == all_hits
    assert find_hits(f"StudyDate={cases[4].study.date}") == [cases[4].study.uid]


def test_waiting_for_the_index_ends_at_a_timeout_or_an_abort(start_node, monkeypatch):
    node = start_node()  # which never indexes
    node.store_datasets(waiting := create_images("a"))
    identifier = create_similarity_identifier(SimilarTo=waiting[0].StudyInstanceUID)
    monkeypatch.setattr(find, "search_similar", partial(search_similar, timeout_seconds=0.1))
    assert "still being indexed" in send_find(node, identifier)[1].ErrorComment

    started, ended = threading.Event(), threading.Event()

    def search_with_long_timeout(*args, **kwargs):
        started.set()
        try:
            return search_similar(*args, **kwargs, timeout_seconds=120)
        finally:
            ended.set()

    monkeypatch.setattr(find, "search_similar", search_with_long_timeout)
    with node.associate(STUDY_FIND) as association:
        association.send_c_find(identifier, STUDY_FIND)
        assert started.wait(30)
        association.abort()
    assert ended.wait(30)


def test_site_filters_the_hits_and_is_returned(node, cases):
    for site, expected in (("LUNG", ["lung"] * 4), ("liver", [])):
        identifier = create_similarity_identifier(SimilarTo=cases[0].query_uid, Site=site)
        matches, _ = send_find(node, identifier, syntax=ExplicitVRLittleEndian)
        assert [match[0x00771007].value for match in matches] == expected


def test_words_filter_the_hits_only_for_a_peer_that_may_search_reports(node, cases, monkeypatch):
    expected = cases[2].study
    with node.node.store.write() as txn:
        [lesion] = list_study_lesions(txn, expected.uid)
        words = LesionWords((1,), "", "", lambda: ({"chondroid"}, set()))
        set_words(txn, {expected.uid: {lesion.id: words}})
    identifier = create_similarity_identifier(SimilarTo=cases[0].query_uid, Words="Chondroid")
    [match], _ = send_find(node, identifier)
    assert (match.StudyInstanceUID, get_key_value(match, "Words")) == (expected.uid, "Chondroid")
    monkeypatch.setattr(admission, "authenticate_peer", lambda *_: Peer())
    matches, status = send_find(node, identifier)
    assert not matches
    assert '"reports"' in status.ErrorComment
