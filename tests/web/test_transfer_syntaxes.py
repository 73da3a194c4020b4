"""STOW-RS takes only the transfer syntaxes that the node can decode."""

import pytest
from pydicom import uid

from tests.dicom.test_decoder import compress_image, create_image, encode_file, set_codestreams
from tests.web.objects import build_instance_path

DICOM = {"Content-Type": "application/dicom"}


def create_instance():
    image = create_image()
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
        setattr(image, keyword, uid.generate_uid())
    return image


@pytest.mark.parametrize("syntax", ["1.2.840.10008.1.2.4.110", uid.MPEG4HP41, "1.2.3"], ids=str)
def test_an_undecodable_syntax_fails_with_c122_and_is_not_stored(http, syntax):
    image = set_codestreams(create_instance(), syntax, b"codestream")
    response = http.post("/dicom-web/studies", content=encode_file(image), headers=DICOM)
    [failure] = response.json()["00081198"]["Value"]
    assert (response.status_code, failure["00081197"]["Value"]) == (409, [0xC122])
    assert failure["00081155"]["Value"] == [image.SOPInstanceUID]
    assert http.get(build_instance_path(image)).status_code == 404


@pytest.mark.parametrize("syntax", [uid.JPEGExtended12Bit, uid.HTJ2KLossless], ids=str)
def test_a_stored_image_is_rendered(http, syntax, tmp_path):
    image = compress_image(create_instance(), syntax, tmp_path)
    response = http.post("/dicom-web/studies", content=encode_file(image), headers=DICOM)
    assert response.status_code == 200
    rendered = http.get(f"{build_instance_path(image)}/rendered", headers={"Accept": "image/png"})
    assert (rendered.status_code, rendered.content[1:4]) == (200, b"PNG")
