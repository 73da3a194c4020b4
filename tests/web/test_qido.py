"""QIDO-RS parameters, against PS3.18 8.3."""

import pytest

from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.eviction import EVICTED_TO, mark_evicted
from tests.web.objects import create_capture
from tests.web.servers import run_local_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_local_server(tmp_path_factory.mktemp("qido")) as server:
        online = create_capture(
            PatientName="van der Berg^Pieter", PatientID="Ab1", StudyDate="20240102"
        )
        evicted = create_capture(
            SpecificCharacterSet="ISO_IR 192", PatientName="Müller", PatientID="E"
        )
        online.StudyTime = "080000"
        server.store_datasets(online, evicted)
        with server.node.store.write() as txn:
            mark_evicted(txn, INSTANCES.require(txn, evicted.SOPInstanceUID))
            EVICTED_TO.put(txn, evicted.SeriesInstanceUID, "PACS")
        yield server


def search_values(server, query, tag="00100020", resource="studies"):
    response = server.http.get(f"/dicom-web/{resource}?{query}")
    assert response.status_code in (200, 204), response.text
    values = [match[tag]["Value"][0] for match in response.json()] if response.content else []
    return values, response.headers.get("Warning", "")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("fuzzymatching=true&PatientName=van der Berg, Pieter*", ["Ab1"]),
        ("fuzzymatching=true&00100010=*Pieter van der Berg*", ["Ab1"]),
        ("fuzzymatching=true&PatientName=muller", ["E"]),
        ("fuzzymatching=true&PatientID=aB1", ["Ab1"]),
        ("fuzzymatching=false&PatientName=muller", []),
        ("StudyDate=20240101-20240103&StudyTime=1000-1800", ["Ab1"]),
        ("StudyDate=20240101-20240103&StudyTime=1800-0600", ["Ab1"]),
        ("StudyDate=20240101-20240102&StudyTime=0500-0700", []),
        ("emptyvaluematching=false&charset=utf-8&accept=application/dicom+json", ["Ab1", "E"]),
    ],
)
def test_supported_parameters(server, query, expected):
    assert search_values(server, query) == (expected, "")


@pytest.mark.parametrize(
    ("query", "warning"),
    [
        ("emptyvaluematching=true", "The emptyvaluematching parameter is not supported."),
        ("multiplevaluematching=true", "The multiplevaluematching parameter is not supported."),
        ("orderby=-StudyDate&_=1", "These parameters are not supported: orderby, _"),
        ("00091001=x&%0D%0A%E5%B1%B1=1", "These parameters are not supported: 00091001, ???"),
    ],
)
def test_unsupported_parameters_are_ignored_with_a_warning(server, query, warning):
    patient_ids, header = search_values(server, query)
    assert patient_ids == ["Ab1", "E"]
    assert header.startswith(f"299 {server.url}/dicom-web: {warning}")


@pytest.mark.parametrize("query", ["patientid=E", "Patient_Name=x", "fuzzymatching=maybe"])
def test_a_misspelt_keyword_or_an_invalid_value_is_refused(server, query):
    assert server.http.get(f"/dicom-web/studies?{query}").status_code == 400


@pytest.mark.parametrize("resource", ["studies", "series", "instances"])
def test_evicted_images_are_nearline(server, resource):
    assert search_values(server, "", "00080056", resource)[0] == ["ONLINE", "NEARLINE"]
