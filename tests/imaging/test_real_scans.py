import numpy as np
import pytest
from pydicom import dcmread

from dicomnode.dicom.files import find_dicom_files
from dicomnode.imaging.pairing import select_pet_ct
from dicomnode.imaging.series import assemble_series
from retrieval.geometry import Box
from tests.imaging.phantoms import get_voxel_centres, list_problems, load_images, make_opener
from tests.prerequisites import require_data

REFERENCE_OBJECTS = [
    "0_0",
    "1_0",
    "2_0",
    "2_1",
    "2_3",
    "2_4",
    "3_0",
    "3_1",
    "3_3",
    "4_0",
    "4_1",
    "5_0",
]


def read_series(directory):
    return [dcmread(path) for path in find_dicom_files([require_data(directory)])]


@pytest.mark.parametrize("name", REFERENCE_OBJECTS)
def test_every_suv_reference_object_reads_its_known_values(name):
    voxels = load_images(read_series(f"petct/suv-objects/DRO_{name}")).voxels
    inside = voxels[voxels > 0]
    tolerance = 0.03 if name == "2_3" else 0.005  # its stored values are rounded
    assert [inside.min(), np.median(inside), inside.max()] == pytest.approx(
        [0.2, 1, 4], abs=tolerance
    )


def test_two_liver_phases_in_one_series_are_two_volumes():
    images = read_series("ct/hcc-two-phases")
    assembly, open_dataset = assemble_series(images), make_opener(images)
    acquisitions = [
        [
            open_dataset(stack_slice.image.sop_instance_uid).AcquisitionNumber
            for stack_slice in stack.slices
        ]
        for stack in assembly.stacks
    ]
    assert acquisitions == [[2] * 11, [3] * 11]
    assert not assembly.notes
    for image in images:
        del image.AcquisitionNumber
    assert assemble_series(images) == assembly


def test_a_whole_pet_ct_pairs_and_its_mass_has_the_known_suv():
    names = ("scout", "pet-nac", "ct", "pet")
    scans = {name: read_series(f"petct/acrin-nsclc-042/{name}") for name in names}
    assert not any(map(list_problems, scans.values()))
    paired, notes = select_pet_ct(
        [stack for name in names for stack in assemble_series(scans[name]).stacks]
    )
    assert paired.ct.series_uid == scans["ct"][0].SeriesInstanceUID
    assert (paired.pet.series_uid, paired.pet.tracer) == (scans["pet"][0].SeriesInstanceUID, "FDG")
    assert not notes
    mass = load_images(scans["pet"], Box((-40, -26, -99), (-40, -26, -99)), 30)
    assert mass.voxels.max() == pytest.approx(42.2, abs=0.05)
    assert get_voxel_centres(mass).reshape(-1, 3)[mass.voxels.argmax()] == pytest.approx(
        (-40, -26, -99), abs=1
    )
