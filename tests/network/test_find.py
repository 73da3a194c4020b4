"""Ordinary C-FIND, and the catalogue queries under it."""

import random
import threading
from io import BytesIO

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset
from pydicom.uid import ImplicitVRLittleEndian
from pynetdicom import dsutils

from dicomnode.dicom.building import build_dataset
from dicomnode.dicom.matching import build_matcher
from dicomnode.network import find
from dicomnode.network.codec import create_match_encoder, encode_elements, parse_identifier
from dicomnode.network.negotiation import PATIENT_FIND, STUDY_FIND
from dicomnode.network.similarity_keys import CREATOR, find_similarity_block
from dicomnode.search import browse
from dicomnode.storage.catalogue import STUDIES, WITHDRAWN, Withdrawal
from dicomnode.synthetic.datasets import SyntheticStudy
from retrieval.errors import InputError
from tests.network.helpers import InProcessNode, create_identifier, create_images
from tests.orthanc import Orthanc

STUDY = {
    "A": SyntheticStudy.from_name("A", "Ann", accession="A", date="20230105"),
    "B": SyntheticStudy.from_name("B", "Ann", accession="B", date="20240301", description="Chest"),
    "C": SyntheticStudy.from_name(
        "C", accession="C", date="20240302", patient_name="Synthetic^Müller"
    ),
    "D": SyntheticStudy.from_name(
        "D", accession="D", date="20220101", patient_name="Synthetic^D=合成^例"
    ),
    "E": SyntheticStudy.from_name("E", "Ann", accession="E", date="20210101", issuer="ELSEWHERE"),
    "F": SyntheticStudy.from_name("F", accession="F", date="", patient_id=""),
    "G": SyntheticStudy.from_name("G", accession="G", date="20200101", patient_id=""),
}
SECOND_SERIES = create_images(STUDY["B"], count=11, number=10)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    for image in SECOND_SERIES:
        image.Modality = "PT"
    with InProcessNode(tmp_path_factory.mktemp("node")) as node:
        node.store_datasets(
            image for study in STUDY.values() for image in create_images(study, number=2)
        )
        node.store_datasets(SECOND_SERIES)
        yield node


def send_find(node, identifier, model=STUDY_FIND, **options):
    with node.associate(model, **options) as association:
        *matches, (final_status, _) = association.send_c_find(identifier, model)
    return [match for _, match in matches], final_status, {status.Status for status, _ in matches}


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("StudyID=", "CBADEGF"),
        ("PatientID=SYN-Ann", "BAE"),
        ("PatientID=SYN-A*", "BAE"),
        ("PatientName=*ANN", "BAE"),
        ("IssuerOfPatientID=ELSEWHERE", "E"),
        ("StudyDate=20230105-20240301", "BA"),
        ("StudyDate=-20211231", "EG"),
        ("StudyDate=20240302", "C"),
        ("ModalitiesInStudy=PT", "B"),
        ("Modality=PT", "B"),
        ("StudyDescription=Ch?st", "B"),
        (f"StudyInstanceUID={STUDY['A'].uid}\\{STUDY['C'].uid}\\1.2.3", "CA"),
        ("PatientID=" + "x" * 600, ""),
    ],
    ids=lambda value: value[:30],
)
def test_studies_come_newest_first(node, key, expected):
    matches, _ = node.find("QueryRetrieveLevel=STUDY", "AccessionNumber=", key)
    assert "".join(study.AccessionNumber for study in matches) == expected


def test_each_level_returns_the_requested_keys(node):
    (study,), _, _ = send_find(
        node,
        create_identifier(
            AccessionNumber="B",
            ModalitiesInStudy="",
            PatientWeight="",
            NumberOfStudyRelatedSeries="",
            NumberOfStudyRelatedInstances="",
        ),
    )
    assert [str(element.value) for element in study] == [
        "B",
        "STUDY",
        "DICOMNODE",
        "['CT', 'PT']",
        "2",
        "13",
    ]
    parent_keys = {"StudyInstanceUID": STUDY["B"].uid}
    series, _, _ = send_find(
        node,
        create_identifier(
            "SERIES", **parent_keys, SeriesNumber="", NumberOfSeriesRelatedInstances=""
        ),
    )
    assert [(s.SeriesNumber, s.NumberOfSeriesRelatedInstances) for s in series] == [
        (2, 2),
        (10, 11),
    ]
    parent_keys["SeriesInstanceUID"] = SECOND_SERIES[0].SeriesInstanceUID
    for syntax in ({}, {"syntax": ImplicitVRLittleEndian}):
        matches, _, _ = send_find(
            node, create_identifier("IMAGE", **parent_keys, SOPInstanceUID="", Rows=16), **syntax
        )
        assert [(i.SOPInstanceUID, i.Rows) for i in matches] == [
            (image.SOPInstanceUID, 16) for image in SECOND_SERIES
        ]
    assert not send_find(
        node, create_identifier("IMAGE", **parent_keys | {"StudyInstanceUID": STUDY["A"].uid})
    )[0]


def test_a_patient_is_an_id_with_its_issuer_and_an_empty_id_joins_nothing(node):
    identifier = create_identifier("PATIENT", PatientID="", NumberOfPatientRelatedStudies="")
    matches, _, _ = send_find(node, identifier, PATIENT_FIND)
    assert [(patient.PatientID, patient.NumberOfPatientRelatedStudies) for patient in matches] == [
        ("SYN-C", 1),
        ("SYN-Ann", 2),
        ("SYN-D", 1),
        ("SYN-Ann", 1),
        ("", 1),
        ("", 1),
    ]


@pytest.mark.parametrize(
    ("request_charset", "name", "study", "response_charset"),
    [
        ("ISO_IR 100", "*MÜLLER", "C", "ISO_IR 100"),
        ("ISO_IR 192", "*müller", "C", "ISO_IR 192"),
        ("ISO_IR 100", "Synthetic^D", "D", "ISO_IR 192"),
        (["", "ISO 2022 IR 87"], "=合成^例", "D", "ISO_IR 192"),
    ],
)
def test_names_survive_any_character_set(node, request_charset, name, study, response_charset):
    (match,), _, _ = send_find(
        node, create_identifier(SpecificCharacterSet=request_charset, PatientName=name)
    )
    assert match.SpecificCharacterSet == response_charset
    assert match.PatientName == STUDY[study].patient_name


@pytest.mark.parametrize(
    ("key", "status"),
    [
        ({"PatientWeight": ""}, 0xFF01),
        ({"PatientWeight": "70"}, 0xFF01),
        ({"SeriesDescription": ""}, 0xFF01),
        ({"ProcedureCodeSequence": [build_dataset(CodeValue="NOSUCH")]}, 0xFF01),
        ({"TimezoneOffsetFromUTC": ""}, 0xFF00),
        ({"Modality": "CT"}, 0xFF00),
    ],
)
def test_an_unsupported_key_is_flagged_and_not_returned(node, key, status):
    (study,), _, statuses = send_find(node, create_identifier(AccessionNumber="B", **key))
    assert statuses == {status}
    assert study.dir() == ["AccessionNumber", "QueryRetrieveLevel", "RetrieveAETitle"]


def test_a_value_in_a_key_that_is_only_returned_is_flagged(node):
    (study,), _, statuses = send_find(
        node, create_identifier(AccessionNumber="B", NumberOfStudyRelatedSeries=9)
    )
    assert (study.NumberOfStudyRelatedSeries, statuses) == (2, {0xFF01})


@pytest.mark.parametrize(
    ("query_keys", "error_message"),
    [
        (["QueryRetrieveLevel=STUDY", "StudyDate=2024"], "StudyDate is no value or range"),
        (["QueryRetrieveLevel=FRAME"], "QueryRetrieveLevel must be"),
        (["PatientID=SYN-Ann"], "QueryRetrieveLevel must be"),
    ],
)
def test_an_invalid_query_fails_with_an_error_comment(node, query_keys, error_message):
    matches, log = node.find(*query_keys)
    assert not matches
    assert "0xc000" in log
    assert error_message in log


@pytest.mark.parametrize("disconnects", [False, True])
def test_a_cancel_or_a_disconnect_stops_an_endless_query(node, monkeypatch, disconnects):
    stopped = threading.Event()

    def find_endlessly(*_):
        try:
            while True:
                yield {"PatientID": "SYN", "StudyInstanceUID": "1.2"}
        finally:
            stopped.set()

    monkeypatch.setattr(find.browse, "find_matches", find_endlessly)
    if disconnects:
        with node.associate(STUDY_FIND) as association:
            for _ in association.send_c_find(create_identifier(PatientID=""), STUDY_FIND):
                association.acse_timeout = 0.1  # no release can be answered after this
                association.dul.socket.close()
                break
    else:
        process = node.run_dcmtk(
            "findscu", "-S", "-v", "--cancel", 1, "--hide-responses", "-k", "0008,0052=STUDY"
        )
        assert "Final Find Response (Cancel" in process.stdout + process.stderr
    assert stopped.wait(30)


def test_orthanc_can_query_and_the_audit_log_names_no_patient(node, tmp_path):
    with Orthanc(tmp_path, {"DICOMNODE": node.port}) as pacs:
        query = {"Level": "Study", "Query": {"PatientID": "SYN-C", "PatientName": ""}}
        path = pacs.call_rest("/modalities/DICOMNODE/query", query)["Path"]
        (match,) = pacs.call_rest(f"{path}/answers?expand&simplify")
    assert match["PatientName"] == STUDY["C"].patient_name
    (line,) = [line for line in node.read_audit_log().splitlines() if '"PACS"' in line]
    assert STUDY["C"].uid in line
    assert "SYN-" not in node.read_audit_log()


@given(
    st.dictionaries(
        st.sampled_from(["PatientID", "AccessionNumber", "PatientName", "StudyDescription"]),
        st.lists(
            st.sampled_from(
                [
                    "SYN-",
                    "synthetic",
                    "^",
                    "A",
                    "Ann",
                    "B",
                    "Chest",
                    "合成",
                    "Ü",
                    "=",
                    "LLER",
                    *"*?\\ ",
                ]
            ),
            max_size=4,
        ).map("".join),
        max_size=2,
    ),
    st.sampled_from(["", "*", "20240301", "20220101-", "-20230105", "2021.01.01-2023.01.05"]),
)
def test_the_indexes_find_what_a_scan_finds(node, query_keys, date):
    query_keys = query_keys | {"StudyDate": date}
    with node.node.store.read() as txn:
        scanned = [
            study.uid
            for study in STUDIES.values(txn)
            if build_matcher(query_keys)(study.attributes)
        ]
    matches = browse.find_matches(node.node.store, "STUDY", query_keys)
    assert sorted(study["StudyInstanceUID"] for study in matches) == sorted(scanned)


def test_pages_are_consecutive(node):
    pages = [
        browse.find_matches(node.node.store, "STUDY", {}, offset=offset, limit=3)
        for offset in (0, 3, 6)
    ]
    assert ["".join(s["AccessionNumber"] for s in page) for page in pages] == ["CBA", "DEG", "F"]


def test_rejected_objects_are_hidden_at_every_level(start_node):
    node = start_node()
    visible, rejected, notes = (create_images("a", number=number) for number in (1, 2, 3))
    notes[0].Modality = "KO"
    node.store_datasets([*visible, *rejected, notes[0]])
    with node.node.store.write() as txn:
        for image in (*rejected, visible[0]):
            WITHDRAWN.put(txn, image.SOPInstanceUID, Withdrawal(str(notes[0].SOPInstanceUID), True))
    matches = {
        level: list(browse.find_matches(node.node.store, level, {}))
        for level in browse.KEYWORDS_BY_LEVEL
    }
    assert matches["STUDY"][0]["NumberOfStudyRelatedInstances"] == "2"
    assert [series["SeriesNumber"] for series in matches["SERIES"]] == ["1", "3"]
    assert len(matches["IMAGE"]) == len(node.get(visible[0].StudyInstanceUID)) == 2
    assert not node.get(
        rejected[0].StudyInstanceUID, rejected[0].SeriesInstanceUID, rejected[0].SOPInstanceUID
    )


@given(st.text("Aé合 ^", max_size=9).map(str.strip), st.integers(0, 65535), st.booleans())
def test_responses_are_encoded_as_pydicom_would(text, rows, implicit):
    reference = Dataset()
    reference.SpecificCharacterSet, reference.StudyDescription = "ISO_IR 192", text
    reference.StudyInstanceUID, reference.Rows, reference.TextValue = "1.2.3", rows, text
    elements = [(int(element.tag), element.VR, element.value) for element in reference]
    assert encode_elements(elements, implicit) == dsutils.encode(reference, implicit, True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("implicit", [True, False])
def test_a_corrupt_identifier_gives_matches_or_an_input_error(node, implicit):
    identifier = create_identifier(
        "IMAGE",
        SpecificCharacterSet=["", "ISO 2022 IR 87"],
        PatientName="=合成*",
        Rows=16,
        StudyDate="20200101-",
        StudyTime="08-12",
        SeriesNumber="2",
        SOPInstanceUID="",
        ReferencedStudySequence=[create_identifier()],
    )
    block = identifier.private_block(0x0077, CREATOR, create=True)
    for element, vr, value in [(1, "UI", "1.2"), (2, "DS", [0, 0, 0, 1, 1, 1]), (4, "IS", 3)]:
        block.add_new(element, vr, value)
    encoded = dsutils.encode(identifier, implicit, True)
    rng = random.Random(0)
    match_count = 0
    for _ in range(1500):
        corrupt = bytearray(encoded)
        for _ in range(rng.randint(1, 4)):
            corrupt[rng.randrange(len(corrupt))] = rng.choice(
                [*b"\0\xff\\*-.e\x1b", rng.randrange(256)]
            )
        try:
            parsed = parse_identifier(BytesIO(corrupt), implicit)
            if (block := find_similarity_block(parsed.private)) and block.has_query:
                block.build_query({})
            for match in browse.find_matches(node.node.store, parsed.level, parsed.keys):
                match_count += bool(create_match_encoder(parsed, implicit, parsed.keys)(match, ()))
        except InputError:
            continue
    assert match_count
