import struct
import subprocess
import sys
import warnings
from dataclasses import replace
from io import BytesIO

import highdicom
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as Pictures
from pydicom import dcmread
from pydicom.tag import Tag
from pydicom.uid import EnhancedCTImageStorage, ExplicitVRLittleEndian

from dicomnode.dicom.building import build_dataset, encode_file
from dicomnode.dicom.provenance import is_answer_object
from dicomnode.imaging.model import ImageReference
from dicomnode.models import DISCLAIMER, Label
from dicomnode.rendering.dicom_objects import (
    build_answer_kos,
    build_card_instance,
    build_hit_kos,
    build_summary_instance,
)
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report
from retrieval.geometry import Box, Volume
from tests import prerequisites
from tests.rendering.factories import make_answer, make_hit, make_lesion
from tests.rendering.validators import list_dciodvfy_errors, run_dsrdump

BOX = Box((0, 0, 0), (3, 3, 2))
VOLUME = Volume(np.zeros((3, 4, 4)), np.eye(4)[[2, 1, 0, 3]])
PICTURE = Pictures.fromarray(np.arange(5 * 7 * 3, dtype=np.uint8).reshape(5, 7, 3))
QUERY_STUDY = SyntheticStudy.from_name(
    "Asker", issuer="NORTH", date="20240506", birth_date="19510203"
)
HIT_STUDY = SyntheticStudy.from_name(
    "Earlier", issuer="SOUTH", date="20190708", birth_date="19620304"
)


def make_case(study):
    images = [
        ImageReference(image.SeriesInstanceUID, image.SOPClassUID, image.SOPInstanceUID)
        for image in build_ct_series(VOLUME, study)
    ]
    return make_lesion(
        BOX, study_uid=study.uid, series_uid=images[0].series_uid, images=tuple(images)
    )


def make_header(study, **raw):
    """Return a header as read from a file with these `raw` bytes; None omits an attribute."""
    defaults = {
        element.keyword: str(element.value).encode()
        for element in study.build_series_header("CT", 1, "CT")
    }
    implicit_vr = b""
    for keyword, value in sorted((defaults | raw).items(), key=lambda pair: Tag(pair[0])):
        if value is not None:
            tag, padded = Tag(keyword), value + b" " * (len(value) % 2)
            implicit_vr += struct.pack("<HHI", tag.group, tag.element, len(padded)) + padded
    return dcmread(BytesIO(implicit_vr), force=True)


IDENTIFYING_LABEL = Label(f"Carcinoma of {HIT_STUDY.patient_name}", "diagnosis", "study")
ANSWER = make_answer(
    make_case(QUERY_STUDY),
    *(make_hit(make_case(HIT_STUDY), rank, label=IDENTIFYING_LABEL) for rank in (1, 2, 3)),
    subject="Lesion 2 of 3",
)
HIT = ANSWER.hits[1]


def build_all_objects(header, answer=ANSWER):
    first_hit = answer.hits[0]
    return [
        build_answer_kos(answer, header),
        build_card_instance(answer, first_hit, PICTURE, header),
        build_hit_kos(answer, first_hit, header),
        build_summary_instance(answer, PICTURE, header),
    ]


def encode_and_read(instance):
    return dcmread(BytesIO(encode_file(instance)))


def list_selected_instances(kos):
    document = highdicom.ko.KeyObjectSelectionDocument.from_dataset(encode_and_read(kos))
    uids = [item.referenced_sop_instance_uid for item in document.content.get_references()]
    return [document.resolve_reference(uid) for uid in uids]


def list_identifiers(study):
    case = make_case(study)
    uids = [study.uid, study.frame_of_reference_uid, case.series_uid]
    uids += [image.sop_instance_uid for image in case.images]
    patient_values = [study.patient_id, study.patient_name, study.issuer, study.birth_date]
    return [*uids, *patient_values, study.accession, study.date]


def test_the_answer_selects_the_query_image_then_the_cards_in_order():
    query = ANSWER.query.images[0]
    assert list_selected_instances(build_answer_kos(ANSWER, make_header(QUERY_STUDY))) == [
        (QUERY_STUDY.uid, query.series_uid, query.sop_instance_uid),
        *((QUERY_STUDY.uid, ANSWER.card_series_uid, hit.card_uid) for hit in ANSWER.hits),
    ]


def test_a_hit_kos_selects_the_images_that_matched():
    kos = build_hit_kos(ANSWER, HIT, make_header(HIT_STUDY))
    assert (kos.SeriesInstanceUID, kos.SOPInstanceUID) == (HIT.kos_series_uid, HIT.kos_uid)
    assert list_selected_instances(kos) == [
        (HIT_STUDY.uid, image.series_uid, image.sop_instance_uid) for image in HIT.case.images
    ]


def test_a_card_holds_its_picture_and_warns_of_other_patients():
    card = encode_and_read(build_card_instance(ANSWER, HIT, PICTURE, make_header(QUERY_STUDY)))
    assert np.array_equal(card.pixel_array, np.asarray(PICTURE))
    assert (card.SOPInstanceUID, card.InstanceNumber) == (HIT.card_uid, 2)
    assert card.SeriesInstanceUID == ANSWER.card_series_uid
    assert card.ImageType[0] == "DERIVED"
    assert "OTHER PATIENTS" in card.SeriesDescription


def test_dcmtk_reads_the_answer(tmp_path):
    dump = run_dsrdump(build_answer_kos(ANSWER, make_header(QUERY_STUDY)), tmp_path)
    assert "Of Interest" in dump
    assert dump.count("contains IMAGE") == 4
    assert "Of Interest" in run_dsrdump(
        build_hit_kos(ANSWER, HIT, make_header(HIT_STUDY)), tmp_path
    )


def test_neither_study_receives_identifiers_of_the_other():
    answer = replace(ANSWER, replaces="1.2.3.4.5.6.7")
    header = make_header(QUERY_STUDY)
    query_bytes = encode_file(build_answer_kos(answer, header)) + encode_file(
        build_card_instance(answer, HIT, PICTURE, header)
    )
    hit_bytes = encode_file(build_hit_kos(answer, HIT, make_header(HIT_STUDY)))
    hit_identifiers = [*list_identifiers(HIT_STUDY), HIT.kos_uid, HIT.kos_series_uid]
    query_identifiers = [
        *list_identifiers(QUERY_STUDY),
        answer.kos_uid,
        answer.replaces,
        HIT.card_uid,
    ]
    assert [text for text in hit_identifiers if text.encode() in query_bytes] == []
    assert [text for text in query_identifiers if text.encode() in hit_bytes] == []
    assert (
        QUERY_STUDY.patient_id.encode() in query_bytes
        and HIT_STUDY.patient_id.encode() in hit_bytes
    )


def test_objects_are_deterministic():
    for first, second in zip(
        *(build_all_objects(make_header(QUERY_STUDY)) for _ in "12"), strict=True
    ):
        assert encode_file(first) == encode_file(second)
        assert (first.ContentDate, first.ContentTime) == ("20250304", "050607")
        assert first.file_meta.TransferSyntaxUID == ExplicitVRLittleEndian


def test_objects_depend_on_neither_the_clock_nor_the_highdicom_version():
    for instance in build_all_objects(make_header(QUERY_STUDY)):
        dates = {element.value for element in instance.iterall() if element.VR in ("DA", "DT")}
        assert dates == {"20250304", QUERY_STUDY.date, QUERY_STUDY.birth_date}
        assert b"highdicom" not in encode_file(instance).lower()


def test_image_items_have_no_purpose_of_reference():
    kos = build_answer_kos(ANSWER, make_header(QUERY_STUDY))
    assert not any("ConceptNameCodeSequence" in item for item in kos.ContentSequence[1:])


def test_a_replacement_names_the_old_answer_and_rejects_nothing(tmp_path):
    kos, card, *_ = build_all_objects(make_header(QUERY_STUDY), replace(ANSWER, replaces="1.2.3.4"))
    assert "Replaces the earlier answer. That was 1.2.3.4." in kos.ContentSequence[0].TextValue
    assert kos.ConceptNameCodeSequence[0].CodeValue == "113000"
    assert card.ReferencedInstanceSequence[0].ReferencedSOPInstanceUID == "1.2.3.4"
    for instance in (kos, card):
        assert "updated" in instance.SeriesDescription
        assert list_dciodvfy_errors(instance, tmp_path) == []


def test_an_answer_without_hits_has_a_notice(tmp_path):
    kos = build_answer_kos(replace(ANSWER, hits=()), make_header(QUERY_STUDY))
    assert len(list_selected_instances(kos)) == 1
    assert "No earlier case was found." in kos.ContentSequence[0].TextValue
    assert DISCLAIMER in kos.ContentSequence[0].TextValue
    assert list_dciodvfy_errors(kos, tmp_path) == []


def test_frames_of_one_image_are_each_selected_and_listed_once(tmp_path):
    frames = tuple(
        ImageReference("1.2.3", EnhancedCTImageStorage, "1.2.3.4", frame) for frame in (7, 6, 8)
    )
    kos = build_hit_kos(ANSWER, make_hit(make_lesion(BOX, images=frames)), make_header(HIT_STUDY))
    items = kos.ContentSequence[1:]
    assert [item.ReferencedSOPSequence[0].ReferencedFrameNumber for item in items] == [7, 6, 8]
    (series,) = kos.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence
    assert len(series.ReferencedSOPSequence) == 1
    assert list_dciodvfy_errors(kos, tmp_path) == []


def test_overlong_text_and_control_characters_give_valid_objects(tmp_path):
    label = Label("腺癌\\\t\0\ud800 x" * 3000, "diagnosis", "study")
    answer = make_answer(
        ANSWER.query, make_hit(HIT.case, card_label=label), subject="Läsion\\" * 20
    )
    for instance in build_all_objects(make_header(QUERY_STUDY), answer):
        assert list_dciodvfy_errors(instance, tmp_path) == []


TYPE_2 = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
JAPANESE = "Synthetic^Case=合成^症例"
MALFORMED_HEADERS = {
    "plain": ({}, {"PatientID": QUERY_STUDY.patient_id, "AccessionNumber": QUERY_STUDY.accession}),
    "absent": (dict.fromkeys(TYPE_2), dict.fromkeys(TYPE_2, "")),
    "corrected": (
        {"PatientSex": b"m", "StudyTime": b"10:00:00", "StudyDate": b"2024.05.06"},
        {"PatientSex": "M", "StudyTime": "100000", "StudyDate": "20240506"},
    ),
    "invalid": (
        {"PatientSex": b"U", "PatientBirthDate": b"00000000", "StudyTime": b"256199"},
        {"PatientSex": "", "PatientBirthDate": "", "StudyTime": ""},
    ),
    "names": (
        {"PatientName": b"Synthetic", "ReferringPhysicianName": b"A^B^C^D^E^F\\G\tH"},
        {"PatientName": "Synthetic", "ReferringPhysicianName": "A^B^C^D^E F/G H"},
    ),
    "overlong": (
        {"PatientName": b"S" * 90, "StudyDescription": b"d" * 90, "AccessionNumber": b"1" * 17},
        {"PatientName": "S" * 64, "AccessionNumber": ""},
    ),
    "latin-1 undeclared": (
        {"SpecificCharacterSet": None, "PatientName": "Synthétic^Cäse".encode("latin-1")},
        {"PatientName": "Synthétic^Cäse"},
    ),
    "utf-8 misspelt": (
        {"SpecificCharacterSet": b"ISO IR 192", "PatientName": JAPANESE.encode()},
        {"PatientName": JAPANESE},
    ),
    "iso 2022": (
        {
            "SpecificCharacterSet": b"ISO 2022 IR 6\\ISO 2022 IR 87",
            "PatientName": JAPANESE.encode("iso2022_jp"),
        },
        {"PatientName": JAPANESE},
    ),
}


@pytest.mark.parametrize(("raw", "expected"), MALFORMED_HEADERS.values(), ids=MALFORMED_HEADERS)
def test_any_header_gives_valid_objects(raw, expected, tmp_path, caplog):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for instance in build_all_objects(make_header(QUERY_STUDY, **raw)):
            decoded = encode_and_read(instance)
            assert {keyword: str(decoded[keyword].value) for keyword in expected} == expected
            assert (decoded.StudyInstanceUID, decoded.IssuerOfPatientID) == (
                QUERY_STUDY.uid,
                "NORTH",
            )
            assert list_dciodvfy_errors(instance, tmp_path) == []
    logged_text = caplog.text + "".join(str(warning.message) for warning in caught)
    assert "Synth" not in logged_text and "SSS" not in logged_text


@pytest.mark.filterwarnings("ignore")
def test_patient_id_and_study_uid_are_copied_even_if_invalid():
    header = make_header(QUERY_STUDY, PatientID=b"7" * 70, StudyInstanceUID=b"1.2.03.4")
    for decoded in map(encode_and_read, build_all_objects(header)):
        assert (decoded.PatientID, decoded.StudyInstanceUID) == ("7" * 70, "1.2.03.4")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("uid", "expected"), [("1.2.03.4", "1.2.03.4"), ("1.3\\1.4", "1.3"), ("\\1.4", "")]
)
def test_an_image_with_invalid_uids_is_selected(uid, expected):
    case = make_lesion(BOX, images=(ImageReference(uid, EnhancedCTImageStorage, uid),))
    kos = encode_and_read(build_hit_kos(ANSWER, make_hit(case), make_header(HIT_STUDY)))
    assert kos.ContentSequence[1].ReferencedSOPSequence[0].ReferencedSOPInstanceUID == expected


def test_a_valid_name_is_not_truncated_when_utf8_makes_it_longer():
    name = "Синтетический-Образцовый^Случай^Седьмой"
    raw = {"SpecificCharacterSet": b"ISO_IR 144", "PatientName": name.encode("iso8859_5")}
    assert (
        encode_and_read(build_answer_kos(ANSWER, make_header(QUERY_STUDY, **raw))).PatientName
        == name
    )


def test_issuers_are_kept(tmp_path):
    header = make_header(QUERY_STUDY)
    universal = build_dataset(UniversalEntityID="1.2.3", UniversalEntityIDType="ISO")
    header.IssuerOfPatientIDQualifiersSequence = [universal]
    header.IssuerOfAccessionNumberSequence = [build_dataset(LocalNamespaceEntityID="RIS")]
    for instance in build_all_objects(header):
        assert instance.IssuerOfPatientIDQualifiersSequence[0] == universal
        assert instance.IssuerOfAccessionNumberSequence[0].LocalNamespaceEntityID == "RIS"
        assert list_dciodvfy_errors(instance, tmp_path) == []


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.fixed_dictionaries(dict.fromkeys(TYPE_2, st.none() | st.binary(max_size=80))))
def test_arbitrary_header_bytes_still_give_an_answer(raw):
    kos = encode_and_read(build_answer_kos(ANSWER, make_header(QUERY_STUDY, **raw)))
    assert all(keyword in kos for keyword in TYPE_2)


@pytest.mark.parametrize(
    "directory", ["ct/nlst-sybil/ct", "petct/acrin-nsclc-042/pet", "ct/crlm-1004"]
)
def test_real_headers_give_valid_objects(directory, tmp_path):
    header = dcmread(
        min(prerequisites.require_data(directory).glob("*.dcm")), stop_before_pixels=True
    )
    for instance in build_all_objects(header):
        assert (instance.PatientID, instance.PatientName) == (header.PatientID, header.PatientName)
        assert list_dciodvfy_errors(instance, tmp_path) == []


def test_only_answer_objects_are_recognized():
    answer_objects = [
        encode_and_read(instance) for instance in build_all_objects(make_header(QUERY_STUDY))
    ]
    assert all(map(is_answer_object, answer_objects))
    images = build_ct_series(VOLUME, QUERY_STUDY)
    card_report = build_report(images, BOX)
    card_report.Manufacturer = answer_objects[1].Manufacturer
    answer_objects[0].Manufacturer = "A viewer"
    assert not any(
        map(is_answer_object, [images[0], card_report, answer_objects[0], build_dataset()])
    )


def test_provenance_and_wording_import_no_heavy_library():
    code = (
        "import sys, dicomnode.dicom.provenance, dicomnode.rendering.wording; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pydicom", "PIL", "numba", "scipy", "matplotlib"} & set(loaded)
