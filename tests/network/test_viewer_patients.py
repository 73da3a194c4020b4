"""Which patient a viewer's PatientID names."""

import pytest

from dicomnode.dicom.building import encode_file
from dicomnode.network.find import build_viewer_query
from dicomnode.node import Node
from retrieval import InputError
from tests.local_node import create_settings
from tests.network.helpers import create_images

OTHER_PERSON = {"issuer": "B", "birth_date": "19990101"}


@pytest.mark.parametrize(
    ("patients", "error_message"),
    [
        ([{"issuer": "A"}, {}], ""),
        ([{"issuer": "A"}, {"issuer": "B"}], ""),
        ([{"issuer": "A"}, OTHER_PERSON], "more than one patient has that ID"),
        ([{"issuer": "A"}, {}, OTHER_PERSON], "more than one patient has that ID"),
        ([{}, {"patient_id": "SYN-Joan"}], "more than one patient matches"),
    ],
)
def test_a_patient_id_must_name_studies_that_may_all_be_of_one_patient(
    tmp_path, patients, error_message
):
    with Node(create_settings(tmp_path / "data")) as node:
        for number, fields in enumerate(patients, start=1):
            [image, _] = create_images(
                f"study {number}", patient="Jo", date=f"2024010{number}", **fields
            )
            node.receive(encode_file(image), source="test", live=False)
        if error_message:
            with pytest.raises(InputError, match=error_message):
                build_viewer_query(node.store, {"PatientID": "SYN-J*"})
        else:
            assert (
                build_viewer_query(node.store, {"PatientID": "SYN-Jo"}).uid
                == image.StudyInstanceUID
            )
