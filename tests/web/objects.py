"""Small objects, and the bodies that carry them to STOW-RS."""

import numpy as np
from pydicom import Dataset, uid

from dicomnode.dicom.building import encode_file

MULTIPART_HEADERS = {"Content-Type": 'multipart/related; type="application/dicom"; boundary=parts'}


def create_capture(pixels=None, photometric="MONOCHROME2", bits=12, **attributes):
    """Return a Secondary Capture in a study of its own, which the node keeps and never indexes."""
    image = Dataset()
    image.SOPClassUID, image.Modality = uid.SecondaryCaptureImageStorage, "OT"
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID"):
        setattr(image, keyword, uid.generate_uid())
    image.set_pixel_data(
        create_noise(32, 40) if pixels is None else pixels,
        photometric,
        bits,
        generate_instance_uid=False,
    )
    image.update(attributes)
    return image


def create_noise(*shape):
    return np.random.default_rng(shape).integers(0, 4096, shape, np.uint16)


def build_multipart_body(*files):
    head = b"--parts\r\nContent-Type: application/dicom\r\n\r\n"
    contents = (file if isinstance(file, bytes) else encode_file(file) for file in files)
    return b"".join(head + content + b"\r\n" for content in contents) + b"--parts--"


def post_instances(http, *files, study=""):
    """Store `files` by STOW-RS, and return the status code and the response dataset."""
    path = f"/dicom-web/studies/{study}".rstrip("/")
    response = http.post(path, content=build_multipart_body(*files), headers=MULTIPART_HEADERS)
    return response.status_code, Dataset.from_json(response.json())


def get_uids(image):
    return image.StudyInstanceUID, image.SeriesInstanceUID, image.SOPInstanceUID


def build_instance_path(image):
    return "/dicom-web/studies/{}/series/{}/instances/{}".format(*get_uids(image))
