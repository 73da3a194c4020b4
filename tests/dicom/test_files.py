import os

import pytest
from pydicom.fileset import FileSet

from dicomnode.dicom.files import find_dicom_files, identify_files
from dicomnode.synthetic.datasets import save_datasets
from retrieval.errors import InputError
from tests.imaging.phantoms import make_ct, set_attributes


def test_objects_are_found_under_any_name_and_other_files_are_reported(tmp_path):
    image, other = make_ct()[:2]
    file_set = FileSet()
    file_set.add(image)
    file_set.write(tmp_path / "disc")
    other.preamble = None
    del other.file_meta
    other.save_as(tmp_path / "bare.txt", implicit_vr=True)
    (tmp_path / "notes.dcm").write_text("not DICOM")
    (tmp_path / "empty").touch()
    (tmp_path / "dangling").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")
    skipped = {}
    paths = find_dicom_files(
        [tmp_path], lambda path, _, problem: skipped.update({path.name: problem})
    )
    assert [path.name for path in paths] == ["bare.txt", "IM000000"]
    assert skipped == dict.fromkeys(["DICOMDIR", "notes.dcm", "empty", "pipe"], False) | {
        "dangling": True
    }


def test_symlinks_are_followed_and_each_file_is_yielded_once(tmp_path):
    paths = save_datasets(make_ct()[:2], tmp_path / "real")
    (tmp_path / "top").mkdir()
    (tmp_path / "top" / "link").symlink_to(tmp_path / "real")
    (tmp_path / "real" / "loop").symlink_to(tmp_path / "top")
    assert [path.resolve() for path in find_dicom_files([tmp_path / "top", paths[0]])] == sorted(
        paths
    )


def test_files_are_identified_and_those_without_a_uid_are_problems(tmp_path):
    images = make_ct(Modality="OT", SeriesDescription="Chest", StudyDate="20240229")[:2]
    valid, invalid = save_datasets(images, tmp_path)
    set_attributes(images[1:], StudyInstanceUID=None)[0].save_as(invalid)
    skipped = []
    [file] = identify_files([invalid, tmp_path / "gone", valid], lambda *a: skipped.append(a))
    assert (file.path, file.uid, file.modality) == (valid, images[0].SOPInstanceUID, "CT")
    assert (file.series_description, str(file.study_date)) == ("Chest", "2024-02-29")
    assert skipped == [
        (invalid, "the object has no usable StudyInstanceUID", True),
        (tmp_path / "gone", "cannot be read: No such file or directory", True),
    ]


def test_a_missing_path_raises_before_iteration(tmp_path):
    with pytest.raises(InputError, match=r"no such file or directory: .*typo"):
        find_dicom_files([tmp_path, tmp_path / "typo"])
