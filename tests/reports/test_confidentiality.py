"""Confidentiality flags in HL7 v2 and FHIR."""

from dataclasses import replace

import pytest

from dicomnode.reports.fhir_reader import ResourceIndex, read_fhir_document
from dicomnode.reports.hl7_reader import read_hl7_message
from tests.labels.hl7_messages import build_radiology, format_pid, format_segment


@pytest.mark.parametrize(
    ("name", "field", "value", "expected"),
    [
        ("PD1", 12, "Y", True),
        ("PV1", 16, "vip^Very important person", True),
        ("ORC", 28, "R^Restricted^HL70177", True),
        ("ORC", 28, "U^Usual control", False),
        ("PV1", 16, "0", False),
        ("PV1", 15, "Y", False),
    ],
)
def test_hl7_flag_applies_to_its_own_patient_alone(name, field, value, expected):
    segments = f"{format_pid('1')}\r{format_segment(name, {field: value})}"
    other = build_radiology(format_pid("2"), "A2", "No nodule.").partition(b"\r")[2]
    batch = read_hl7_message(build_radiology(segments, "A1", "No nodule.") + other)
    assert [report.is_confidential for report in batch.reports] == [expected, False]


def build_resources():
    return [
        {"resourceType": "Patient", "id": "p", "identifier": [{"value": "1"}]},
        {"resourceType": "Observation", "id": "o", "valueString": "No nodule."},
        {
            "resourceType": "DiagnosticReport",
            "status": "final",
            "category": [{"coding": [{"code": "RAD"}]}],
            "subject": {"reference": "Patient/p"},
            "result": [{"reference": "Observation/o"}],
        },
    ]


def read_report(resources):
    index = ResourceIndex()
    index.add_document(resources)
    [report] = read_fhir_document(resources, index).reports
    return report


@pytest.mark.parametrize("labelled_index", [0, 1, 2])
@pytest.mark.parametrize(("code", "expected"), [("R", True), ("V", True), ("N", False)])
def test_fhir_security_label_of_the_report_or_what_it_refers_to(labelled_index, code, expected):
    resources = build_resources()
    resources[labelled_index]["meta"] = {"security": [{"code": code}]}
    assert read_report(resources).is_confidential is expected


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize(("code", "expected"), [("R", True), ("N", False)])
def test_fhir_patient_whose_copies_differ_in_their_labels_is_one_patient(position, code, expected):
    resources = build_resources()
    resources.insert(position, resources[0] | {"meta": {"security": [{"code": code}]}})
    report = read_report(resources)
    assert (report.patient.patient_id, report.is_confidential) == ("1", expected)


@pytest.mark.parametrize(("code", "expected"), [("V", True), ("N", False)])
def test_fhir_security_label_of_a_bundle_covers_its_nested_entries(code, expected):
    resources = build_resources()
    resources[2]["meta"] = {"lastUpdated": "2024-01-02T03:04:05Z"}
    inner = {"resourceType": "Bundle", "entry": [{"resource": item} for item in resources]}
    outer = {"resourceType": "Bundle", "entry": [{"resource": inner}]}
    report = read_report(outer | {"meta": {"security": [{"code": code}]}})
    assert report == replace(read_report(outer), is_confidential=expected)
