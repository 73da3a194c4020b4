"""Seeded corruption of headers: each gives stacks, diagnostics or InputError, and nothing else."""

import random
from contextlib import suppress
from io import BytesIO

import msgspec
import numpy as np
import pytest
from pydicom import dcmread
from pydicom.dataelem import RawDataElement

from dicomnode.dicom import values
from dicomnode.dicom.building import encode_file
from dicomnode.imaging.pairing import select_pet_ct
from dicomnode.imaging.series import assemble_series
from dicomnode.imaging.volume import load_volume
from retrieval.errors import InputError
from tests.imaging.phantoms import (
    ENHANCED_CT,
    ENHANCED_PET,
    assemble_stack,
    make_ct,
    make_enhanced,
    make_noise,
    make_pet,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")

ROUNDS = 150
VALUES = [
    *b"0 -1 1 1e-300 1e300 9e11 nan x 235960 00010101 99991231 99991231235959+1400".split(),
    *b"NONE GML CNTS CPS DYNAMIC".split(),
    *b"0\\0 0\\0\\0 0\\0\\0.03 0\\0\\99999 9e4\\0\\1 1\\0\\0\\0\\0\\1".split(),
    *(b"", b"\xff\xff", b"\0\0", b"\\", b"9" * 400),
]
SCANS = {
    "CT": lambda: make_ct(make_noise(4)),
    "PET": make_pet,
    "PET without decay correction": lambda: make_pet(DecayCorrection="NONE"),
    "PET by lean mass": lambda: make_pet(Units="GML", SUVType="LBM", PatientSize=1.7),
    "Enhanced CT": lambda: [make_enhanced(make_ct(make_noise(4)), ENHANCED_CT)],
    "Enhanced PET": lambda: [make_enhanced(make_pet(), ENHANCED_PET)],
}


def iterate_elements(dataset):
    for tag in list(dataset.keys()):
        yield dataset, dataset.get_item(tag, keep_deferred=True)
        if dataset.get_item(tag, keep_deferred=True).VR == "SQ":
            for item in dataset[tag].value:
                yield from iterate_elements(item)


def corrupt_values(files, rng):
    images = [dcmread(BytesIO(file)) for file in files]
    elements_by_image = [list(iterate_elements(image)) for image in images]
    for index in rng.sample(range(len(elements_by_image[0])), 4):
        value = rng.choice(VALUES)
        for image_elements in (
            elements_by_image if rng.random() < 0.6 else [rng.choice(elements_by_image)]
        ):
            owner, element = image_elements[index]
            vr = element.VR if rng.random() < 0.9 else rng.choice(["SQ", "UN", "FD", "LO"])
            with suppress(Exception):  # pydicom parses some elements as they are set
                owner[element.tag] = RawDataElement(
                    element.tag, vr, len(value), value, 0, False, True
                )
    return images


def corrupt_bytes(files, rng):
    images = []
    for file in map(bytearray, files):
        for _ in range(rng.randrange(3)):
            file[rng.randrange(132, len(file))] = rng.randrange(256)
        with suppress(Exception):  # what pydicom cannot read never gets this far
            images.append(dcmread(BytesIO(file)))
    return images


@pytest.mark.parametrize("name", SCANS)
def test_corrupt_headers_never_crash_the_reader(name):
    files, ct_stack = [encode_file(image) for image in SCANS[name]()], assemble_stack(make_ct())
    rng, outcomes = random.Random(name), set()
    for _ in range(ROUNDS):
        images = rng.choice([corrupt_values, corrupt_bytes])(files, rng)
        assembly = assemble_series(images)
        msgspec.msgpack.encode(assembly)
        select_pet_ct([ct_stack, *assembly.stacks])
        assert assembly.stacks or assembly.notes or not images
        outcomes.add(bool(assembly.stacks))
        by_uid = {values.get_string(image, "SOPInstanceUID"): image for image in images}
        for stack in assembly.stacks:
            with suppress(InputError):
                assert np.isfinite(load_volume(stack, by_uid.__getitem__).voxels).all()
    assert outcomes == {True, False}
