"""DICOMweb, against a node in its own process, mostly through `dicomweb-client`."""

from copy import deepcopy
from io import BytesIO

import numpy as np
import pytest
from dicomweb_client import DICOMwebClient
from PIL import Image
from pydicom import Dataset, dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_modality_lut, apply_voi_lut
from pydicom.tag import Tag

from dicomnode.dicom.building import encode_file
from dicomnode.storage.catalogue import INSTANCES
from tests import prerequisites
from tests.running_node import run_dcmtk
from tests.web.objects import (
    MULTIPART_HEADERS,
    build_instance_path,
    build_multipart_body,
    create_capture,
    create_noise,
    get_uids,
    post_instances,
)
from tests.web.servers import TOKEN, require_json

AS_STORED = (("application/dicom", "*"),)
DECODED = ("application/octet-stream",)


@pytest.fixture(scope="module")
def client(node):
    web_client = DICOMwebClient(
        f"{node.url}/dicom-web", headers={"Authorization": f"Bearer {TOKEN}"}
    )
    web_client.set_http_retry_params(retry=False)
    return web_client


def fetch_bulk_data(client, url):
    assert url.startswith(client.base_url)
    [value] = client.retrieve_bulkdata(url)
    return bytes(value)


def parse_datasets(matches):
    return [Dataset.from_json(item) for item in matches]


def retrieve_as_stored(http, image):
    accept = {"Accept": "application/dicom; transfer-syntax=*"}
    return http.get(build_instance_path(image), headers=accept)


def test_a_stored_object_is_retrieved_byte_for_byte(node, client, http):
    images = [create_capture(), create_capture(create_noise(600, 600))]
    result = client.store_instances(images)
    for image, item in zip(images, result.ReferencedSOPSequence, strict=True):
        assert item.ReferencedSOPInstanceUID == image.SOPInstanceUID
        assert item.RetrieveURL == node.url + build_instance_path(image)
        assert client.retrieve_instance(*get_uids(image)) == image
    content = encode_file(image := create_capture())
    content_type = {"Content-Type": "application/dicom"}
    assert http.post("/dicom-web/studies", content=content, headers=content_type).status_code == 200
    assert retrieve_as_stored(http, image).content == content


def test_a_bad_object_fails_alone(http):
    first, last = create_capture(), create_capture()
    status, result = post_instances(http, first, b"a shopping list", b"", last)
    assert (status, len(result.ReferencedSOPSequence)) == (202, 2)
    assert [item.FailureReason for item in result.FailedSOPSequence] == [0xC000] * 2
    assert "SOPInstanceUID" in result.FailedSOPSequence[1].ErrorComment
    assert retrieve_as_stored(http, last).status_code == 200


def test_an_object_of_another_study_than_the_url_names_is_not_stored(http):
    image = create_capture()
    status, result = post_instances(http, image, study="1.2.3")
    assert status == 409
    assert result.FailedSOPSequence[0].ReferencedSOPInstanceUID == image.SOPInstanceUID
    assert retrieve_as_stored(http, image).status_code == 404
    assert post_instances(http, image, study=image.StudyInstanceUID)[0] == 200


def test_other_pixels_under_a_stored_uid_are_warned_of_and_replace_nothing(node, http):
    image = create_capture()
    assert [post_instances(http, image)[0] for _ in range(2)] == [200, 200]
    conflicting = deepcopy(image)
    conflicting.PixelData = conflicting.PixelData[::-1]
    status, result = post_instances(http, conflicting)
    assert status == 202
    assert "kept aside" in result.ReferencedSOPSequence[0].ErrorComment
    node.wait_until_idle()
    assert retrieve_as_stored(http, image).content == encode_file(image)


def test_a_truncated_body_stores_only_its_complete_objects(http):
    complete, truncated = create_capture(), create_capture()
    response = http.post(
        "/dicom-web/studies",
        content=build_multipart_body(complete, truncated)[:-99],
        headers=MULTIPART_HEADERS,
    )
    assert (response.status_code, "closing boundary" in response.text) == (400, True)
    assert [retrieve_as_stored(http, item).status_code for item in (complete, truncated)] == [
        200,
        404,
    ]


@pytest.mark.parametrize(
    ("content_type", "content", "status"),
    [
        ("text/plain", b"x", 415),
        ('multipart/related; type="application/dicom+json"; boundary=b', b"", 415),
        ('multipart/related; type="application/dicom"', b"", 400),
        ("multipart/related; boundary=b", b"--b--", 400),
        ("multipart/related; boundary=b", b"--b\r\n\0\0\0", 400),
    ],
)
def test_a_malformed_upload_is_refused(http, content_type, content, status):
    response = http.post(
        "/dicom-web/studies", content=content, headers={"Content-Type": content_type}
    )
    assert (response.status_code, list(response.json())) == (status, ["detail"])


def test_a_search_finds_what_c_find_does(node, client):
    matches = parse_datasets(client.search_for_studies(search_filters={"ModalitiesInStudy": "PT"}))
    responses, _ = node.find("QueryRetrieveLevel=STUDY", "StudyInstanceUID", "ModalitiesInStudy=PT")
    assert len(matches) == 2
    assert [item.StudyInstanceUID for item in matches] == [r.StudyInstanceUID for r in responses]


def test_series_and_instances_are_listed(client, lesions):
    *images, report = lesions[0].datasets
    study, series, _ = get_uids(images[0])
    series_matches = parse_datasets(client.search_for_series(study))
    counts = {item.Modality: item.NumberOfSeriesRelatedInstances for item in series_matches}
    assert counts == {"CT": len(images), "SR": 1}
    matches = parse_datasets(client.search_for_instances(study, series))
    assert [(get_uids(item), item.Rows) for item in matches] == [
        (get_uids(i), i.Rows) for i in images
    ]
    [report_match] = client.search_for_instances(search_filters={"00080018": report.SOPInstanceUID})
    assert Dataset.from_json(report_match).PatientName == report.PatientName


def test_a_search_is_paged_and_warns_of_ignored_keys(client, http, lesions):
    filters = {"StudyInstanceUID": ",".join(case.study.uid for case in lesions)}
    unpaged = client.search_for_studies(search_filters=filters)
    assert len(unpaged) == len(lesions)
    assert client.search_for_studies(search_filters=filters, limit=2, get_remaining=True) == unpaged
    page = http.get("/dicom-web/studies", params={**filters, "limit": 2, "KVP": "120"})
    assert "additional results" in page.headers["Warning"]
    assert "not matched: KVP" in page.headers["Warning"]
    assert http.get("/dicom-web/studies?PatientID=nobody").status_code == 204


def test_names_in_any_script_are_found_and_returned(client):
    name = "Yamada^Tarou=山田^太郎"
    image = create_capture(SpecificCharacterSet=["", "ISO 2022 IR 87"], PatientName=name)
    client.store_instances([image])
    [study] = client.search_for_studies(search_filters={"PatientName": "山田*"})
    header = client.retrieve_instance_metadata(*get_uids(image))
    groups = [{"Alphabetic": "Yamada^Tarou", "Ideographic": "山田^太郎"}]
    assert study["00100010"]["Value"] == header["00100010"]["Value"] == groups


def test_a_study_and_a_series_are_retrieved(client, lesions):
    *images, report = lesions[1].datasets
    study, series, _ = get_uids(images[0])
    assert client.retrieve_series(study, series) == images
    fetched_uids = {item.SOPInstanceUID for item in client.retrieve_study(study)}
    assert fetched_uids == {item.SOPInstanceUID for item in [*images, report]}


def assert_same_header(client, json_header, original):
    header = Dataset.from_json(json_header, lambda url: fetch_bulk_data(client, url))
    assert header.pop("AvailableTransferSyntaxUID")
    for element in original:
        if element.tag.element and element.keyword not in ("SpecificCharacterSet", "PixelData"):
            expected = Dataset.from_json({f"{element.tag:08X}": element.to_json_dict(None, 0)})
            assert header[element.tag] == expected[element.tag]
    if "PixelData" in original:
        assert header.PixelData == original.pixel_array.tobytes()


def test_metadata_holds_the_whole_header(client, lesions):
    originals = {d.SOPInstanceUID: dcmread(BytesIO(encode_file(d))) for d in lesions[2].datasets}
    for json_header in client.retrieve_study_metadata(lesions[2].study.uid):
        assert_same_header(client, json_header, originals.pop(json_header["00080018"]["Value"][0]))
    assert not originals


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
@pytest.mark.parametrize("directory", ["ct/nlst-sybil", "petct/acrin-nsclc-042"])
def test_metadata_of_real_images(client, http, directory):
    image = dcmread(min(prerequisites.require_data(directory).rglob("*.dcm")))
    image.SOPClassUID = uid.SecondaryCaptureImageStorage  # so that it is not indexed
    assert post_instances(http, image)[0] == 200
    assert_same_header(client, client.retrieve_instance_metadata(*get_uids(image)), image)


def test_a_long_series_with_a_malformed_value_and_bulk_data(client, http):
    images = [
        create_capture(SeriesInstanceUID="1.2.8", StudyInstanceUID="1.2.9") for _ in range(101)
    ]
    for number, image in enumerate(images):
        image.InstanceNumber = number
    images[7].add_new("ICCProfile", "OB", profile := bytes(range(256)) * 20)
    images[8][0x00180050] = RawDataElement(Tag(0x00180050), "DS", 4, b"2,5 ", 0, False, True)
    images[8].set_original_encoding(False, True, "iso8859")
    assert post_instances(http, *images)[0] == 200
    matches = client.retrieve_series_metadata("1.2.9", "1.2.8")
    assert [item["00200013"]["Value"] for item in matches] == [[n] for n in range(101)]
    assert fetch_bulk_data(client, matches[7]["00282000"]["BulkDataURI"]) == profile
    assert not any(matches[8]["00180050"].get("Value", ()))


@pytest.mark.parametrize(
    "command",
    ["dcmconv +te", "dcmconv +ti", "dcmconv +tb", "dcmconv +td", "dcmcrle", "dcmcjpls", "dcmcjpeg"],
)
def test_frames_in_each_transfer_syntax(client, http, tmp_path, command):
    pixels = create_noise(3, 32, 40)
    (tmp_path / "plain").write_bytes(encode_file(image := create_capture(pixels)))
    run_dcmtk(*command.split(), tmp_path / "plain", tmp_path / "coded")
    stored = dcmread(tmp_path / "coded")
    syntax = stored.file_meta.TransferSyntaxUID
    assert post_instances(http, (tmp_path / "coded").read_bytes())[0] == 200

    decoded_frames = [pixels[2].tobytes(), pixels[0].tobytes()]
    assert client.retrieve_instance_frames(*get_uids(image), [3, 1], DECODED) == decoded_frames
    stored_frames = (
        list(generate_frames(stored.PixelData))[2:] if syntax.is_compressed else decoded_frames[:1]
    )
    assert (
        client.retrieve_instance_frames(*get_uids(image), [3], ((*DECODED, "*"),)) == stored_frames
    )
    assert retrieve_as_stored(http, image).content == (tmp_path / "coded").read_bytes()
    [default] = client.retrieve_study(image.StudyInstanceUID)
    assert default.file_meta.TransferSyntaxUID == uid.ExplicitVRLittleEndian
    assert np.array_equal(default.pixel_array, pixels)


def test_frames_of_single_bits_each_start_on_a_byte(client):
    bits = (create_noise(3, 3, 5) % 2).astype(np.uint8)
    image = create_capture(bits, bits=1, BitsAllocated=1)
    image.PixelData = np.packbits(bits, bitorder="little").tobytes()
    client.store_instances([image])
    expected = [np.packbits(frame, bitorder="little").tobytes() for frame in bits]
    assert client.retrieve_instance_frames(*get_uids(image), [1, 2, 3], DECODED) == expected


def test_truncated_pixel_data_gives_an_error_and_no_frame(node, http):
    image = create_capture(create_noise(2, 32, 40))
    assert post_instances(http, encode_file(image)[:-100])[0] == 409
    assert post_instances(http, encode_file(image))[0] == 200
    with node.open_store() as store, store.read() as txn:
        path = store.files.get_path(INSTANCES.require(txn, image.SOPInstanceUID).file)
    path.write_bytes(path.read_bytes()[:-100])
    statuses = [http.get(f"{build_instance_path(image)}/frames/{n}").status_code for n in (1, 2)]
    assert statuses == [200, 400]


@pytest.mark.parametrize("function", ["linear", "linear-exact", "sigmoid"])
def test_a_rendered_image_is_windowed_as_pydicom_windows_it(client, lesions, function):
    image = deepcopy(lesions[0].datasets[2])
    params = {"window": f"-600,1500,{function}"}
    png = client.retrieve_instance_rendered(*get_uids(image), ("image/png",), params)
    image.WindowCenter, image.WindowWidth = -600, 1500
    image.VOILUTFunction = function.upper().replace("-", "_")
    low, high = apply_voi_lut(np.array([-1e5, 1e5]), image)
    intensities = apply_voi_lut(apply_modality_lut(image.pixel_array, image), image)
    assert (
        np.abs(np.array(Image.open(BytesIO(png))) - (intensities - low) / (high - low) * 255).max()
        < 1
    )


def test_a_thumbnail_keeps_its_shape(client, http):
    client.store_instances([image := create_capture()])
    series = build_instance_path(image).partition("/instances")[0]
    thumbnail = Image.open(BytesIO(http.get(f"{series}/thumbnail?viewport=80,80").content))
    assert (thumbnail.format, thumbnail.size) == ("JPEG", (80, 64))


def test_the_objects_of_an_answer_are_served(client, http, lesions):
    answer = require_json(http.get("/api/similar", params={"to": lesions[0].query_uid, "count": 2}))
    study, hit = answer["query"]["study"], answer["hits"][0]
    kos = client.retrieve_instance(hit["study"], hit["kos_series"], hit["kos"])
    assert kos.SOPClassUID == uid.KeyObjectSelectionDocumentStorage
    cards = client.retrieve_series(study, answer["card_series"])
    assert len(cards) == len(client.retrieve_series_metadata(study, answer["card_series"])) == 2
    [frame] = client.retrieve_instance_frames(*get_uids(cards[0]), [1], DECODED)
    assert frame == cards[0].pixel_array.tobytes()
    png = client.retrieve_instance_frames_rendered(*get_uids(cards[0]), [1], ("image/png",))
    assert np.array_equal(Image.open(BytesIO(png)), cards[0].pixel_array)


@pytest.mark.parametrize(
    ("path", "accept", "status", "cause"),
    [
        ("/dicom-web/studies?PatientsName=x", "*/*", 400, "PatientsName is not a DICOM keyword"),
        ("/dicom-web/studies?StudyDate=yesterday", "*/*", 400, "StudyDate"),
        ("/dicom-web/studies?limit=-1", "*/*", 400, "limit"),
        ("/dicom-web/studies", "application/dicom+xml", 406, "dicom+json"),
        ("/dicom-web/studies/*", "*/*", 400, "one UID"),
        ("/dicom-web/studies/%20/metadata", "*/*", 400, "one UID"),
        ("/dicom-web/studies/1.2.3/metadata", "*/*", 404, "nothing is stored"),
        ("/dicom-web/studies/1.2.3/series/{series}", "*/*", 404, "nothing is stored"),
        ("{image}", "application/dicom; transfer-syntax=1.2.840.10008.1.2.4.50", 406, "syntax"),
        ("{image}", "text/html, */*; q=0", 406, "application/dicom"),
        ("{image}/frames/0", "*/*", 404, "the object has 1"),
        ("{image}/frames/1,2", "*/*", 404, "the object has 1"),
        ("{image}/frames/1", 'multipart/related; type="image/jp2"', 406, "octet-stream"),
        ("{image}/bulk/00100010", "*/*", 404, "no such bulk data"),
        ("{image}/rendered?viewport=9999,9999", "*/*", 400, "4096"),
        ("{image}/rendered?window=lung", "*/*", 400, "window"),
        ("{report}/rendered", "*/*", 404, "the object has 0"),
    ],
)
def test_an_invalid_request_gets_a_status_and_message(http, lesions, path, accept, status, cause):
    image, *_, report = lesions[0].datasets
    path = path.format(
        image=build_instance_path(image),
        report=build_instance_path(report),
        series=image.SeriesInstanceUID,
    )
    response = http.get(path, headers={"Accept": accept})
    assert (response.status_code, cause in response.json()["detail"]) == (status, True)
