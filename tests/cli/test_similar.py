from pathlib import Path

import pytest
from pydicom import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian

from dicomnode.cli import answers
from dicomnode.cli.commands import similar
from dicomnode.dicom.building import build_dataset, encode_file
from dicomnode.dicom.provenance import KOS_CLASS, MANUFACTURER
from retrieval import Box, InputError
from tests.rendering.factories import make_answer, make_hit, make_lesion


@pytest.mark.parametrize(
    ("options", "error_message"),
    [
        ({"where": ["Modality=CT"]}, "ModalitiesInStudy"),
        ({"where": ["PatientSex"]}, "KEYWORD=VALUE"),
        ({"png": Path("nowhere/cards.png")}, "no directory at nowhere"),
    ],
)
def test_invalid_options_are_refused_before_the_search(options, error_message):
    with pytest.raises(InputError, match=error_message):
        similar.command("1.2.3", **options)


def test_saving_an_answer_deletes_the_files_of_the_previous_one(tmp_path, monkeypatch):
    generated = build_dataset(
        Manufacturer=MANUFACTURER, SOPClassUID=KOS_CLASS, SOPInstanceUID="1.2"
    )
    generated.file_meta = FileMetaDataset(build_dataset(TransferSyntaxUID=ExplicitVRLittleEndian))
    monkeypatch.setattr(answers, "render_instance", lambda *_: encode_file(generated))
    case = make_lesion(Box((0, 0, 0), (9, 9, 9)))
    (tmp_path / "hit-7.dcm").write_text("someone's own file")
    answers.save_answer_objects(
        None, make_answer(case, make_hit(case), make_hit(case, 2)), tmp_path
    )
    answers.save_answer_objects(None, make_answer(case, make_hit(case)), tmp_path)
    names = {path.stem for path in tmp_path.iterdir()}
    assert names == {"answer", "summary", "card-1", "hit-1", "hit-7"}
