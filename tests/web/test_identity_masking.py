"""`identify=false` in DICOMweb, which OHIF's comparison uses for the hit."""

import json

from dicomnode.dicom.building import build_dataset
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from tests.web.servers import require_json

STUDY = SyntheticStudy.from_name(
    "Masked",
    patient_name="Müller^Quirin",
    patient_id="P-48151",
    accession="ACC-62342",
    birth_date="19470322",
    date="20190711",
    description="CT chest",
)


def test_headers_and_matches_hold_the_case_code_and_no_identity(node, reader, lesions):
    images = build_ct_series(lesions[0].ct, STUDY, description="Lung 1.25 mm, Quirin")[:2]
    for image in images:
        image.PatientWeight, image.PatientAddress = 70, "Secret Street"
        image.ImageComments = "see p-48151"
        image.OperatorsName = "Secret^Operator"
        image.RequestAttributesSequence = [build_dataset(RequestedProcedureID="Secret")]
        image.ReferencedImageSequence = [build_dataset(PatientID="Secret")]
        block = image.private_block(0x0029, "VENDOR", create=True)
        block.add_new(1, "LO", "MÜLLER")
        block.add_new(2, "OB", b"Secret")
    node.send(images)
    node.wait_until_idle()
    case_code = require_json(reader.get(f"/api/studies/{STUDY.uid}"))["case_code"]
    identifiers = ("müller", "quirin", "48151", "62342", "19470322", "secret", "u2vjcmv0")
    for path in ("/metadata", "/series", "/instances", f"?StudyInstanceUID={STUDY.uid}"):
        url = "/dicom-web/studies" + (path if path[0] == "?" else f"/{STUDY.uid}{path}")
        assert "Quirin" in reader.get(url).text
        response = reader.get(f"{url}{'&' if '?' in url else '?'}identify=false")
        text = json.dumps(require_json(response), ensure_ascii=False).casefold()
        assert [value for value in identifiers if value in text.replace(STUDY.uid, "")] == []
        assert "Warning" not in response.headers
        for header in response.json():
            assert header["00100010"]["Value"] == [{"Alphabetic": f"Case {case_code}"}]
            assert header["00100040"]["Value"] == [STUDY.sex] and "Value" not in header["00080020"]

    url = f"/dicom-web/studies/{STUDY.uid}/metadata"
    plain, masked = (
        require_json(reader.get(url, params={"identify": value}))[0] for value in (1, 0)
    )
    assert masked["0008103E"]["Value"] == ["Lung 1.25 mm"]
    kept_tags = [tag for tag in plain if tag[:4] in ("0018", "0028", "7FE0")]
    for tag in (*kept_tags, "00080018", "00101030", "00200032"):
        assert masked[tag] == plain[tag]
