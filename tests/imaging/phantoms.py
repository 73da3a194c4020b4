"""Small synthetic scans, and the encodings in which scanners write them."""

import subprocess
from io import BytesIO

import numpy as np
from pydicom import dcmread
from pydicom.dataelem import RawDataElement
from pydicom.uid import JPEG2000Lossless

from dicomnode.dicom.building import add_file_meta, build_dataset
from dicomnode.imaging.series import assemble_series
from dicomnode.imaging.volume import load_volume
from dicomnode.synthetic.datasets import (
    SyntheticStudy,
    build_ct_series,
    build_pet_series,
    derive_uid,
    save_datasets,
)
from retrieval.geometry import Volume
from tests.prerequisites import require_program

STUDY = SyntheticStudy.from_name("Reading")
ENHANCED_CT, LEGACY_CT = "1.2.840.10008.5.1.4.1.1.2.1", "1.2.840.10008.5.1.4.1.1.2.2"
ENHANCED_PET, LEGACY_PET = "1.2.840.10008.5.1.4.1.1.130", "1.2.840.10008.5.1.4.1.1.128.1"
DCMTK_ENCODERS = {
    "JPEG lossless": ("dcmcjpeg", "+e1"),
    "JPEG lossless, any predictor": ("dcmcjpeg", "+el"),
    "JPEG-LS": ("dcmcjpls",),
    "JPEG-LS in fragments": ("dcmcjpls", "+fs", "1", "-ot"),
    "RLE": ("dcmcrle",),
    "deflate": ("dcmconv", "+td"),
    "big endian": ("dcmconv", "+tb"),
    "implicit VR": ("dcmconv", "+ti"),
    "no meta information": ("dcmconv", "+ti", "-F"),
    "no meta information, big endian": ("dcmconv", "+tb", "-F"),
}


def make_axial_affine(step_mm=3.0, pixel_mm=1.0, origin=(0, 0, 0)):
    affine = np.eye(4)
    affine[:3] = np.column_stack([(0, 0, step_mm), (0, pixel_mm, 0), (pixel_mm, 0, 0), origin])
    return affine


def make_noise(slices=8, seed=0, **grid):
    """Return a CT in which every voxel matters. Slice k lies at z = 3 k."""
    voxels = np.random.default_rng(seed).integers(-1000, 1000, (slices, 6, 7), dtype=np.int16)
    return Volume(voxels, make_axial_affine(**grid))


def sample_function(function, shape, affine):
    """Return the volume whose voxels are `function` of their position in mm."""
    empty = Volume(np.zeros(shape), affine)
    return Volume(function(get_voxel_centres(empty)), affine)


def get_voxel_centres(volume):
    return volume.to_mm(np.moveaxis(np.indices(volume.voxels.shape), 0, -1))


def make_ct(volume=None, number=1, **attributes):
    return set_attributes(
        build_ct_series(volume or make_noise(), STUDY, number=number), **attributes
    )


def make_pet(slices=4, number=2, drug=None, grid=None, **attributes):
    """Return 5,000 Bq/ml in 70 kg, one half-life after 350 MBq: SUVbw 2.0."""
    flat = Volume(np.ones((slices, 6, 7)), make_axial_affine(**grid or {}))
    images = build_pet_series(flat, STUDY, number=number)
    for image in images:
        set_pixels(image, np.full((6, 7), 5000))
    set_attributes(
        get_drug_items(images), RadionuclideHalfLife=6600, RadiopharmaceuticalStartTime="081000"
    )
    set_attributes(get_drug_items(images), **drug or {})
    return set_attributes(images, **{"RescaleSlope": 1, **attributes})


def get_drug_items(images):
    return [image.RadiopharmaceuticalInformationSequence[0] for image in images]


def set_attributes(datasets, **attributes):
    """Set attributes on each dataset. None removes one."""
    for instance in datasets:
        for keyword, value in attributes.items():
            if value is None:
                instance.pop(keyword, None)
            else:
                setattr(instance, keyword, value)
    return datasets


def set_raw_value(image, keyword, text):
    """Put bytes into an attribute that pydicom would refuse to write."""
    element = image[keyword]
    image[element.tag] = RawDataElement(element.tag, element.VR, len(text), text, 0, False, True)


def copy_with_new_uids(images, name, **attributes):
    """Return copies under new SOP Instance UIDs."""
    copies = [round_trip(image) for image in images]
    for copy in copies:
        copy.SOPInstanceUID = derive_uid(copy.SOPInstanceUID, name)
    return set_attributes(copies, **attributes)


def number_instances(images, first=1):
    for number, image in enumerate(images, first):
        image.InstanceNumber = number
    return images


def set_pixels(image, stored, dtype="<i2"):
    image.PixelData = np.asarray(stored).astype(dtype).tobytes()
    image.PixelRepresentation = int(np.dtype(dtype).kind == "i")


def round_trip(image):
    """Return the image as it is read from a file."""
    file = BytesIO()
    image.save_as(file, enforce_file_format=True)
    return dcmread(BytesIO(file.getvalue()))


def encode_images(images, syntax, directory):
    """Return the images in one of `DCMTK_ENCODERS`, or in "JPEG 2000"."""
    if syntax == "JPEG 2000":
        for image in images:
            image.compress(JPEG2000Lossless, generate_instance_uid=False)
        return [round_trip(image) for image in images]
    name, *options = DCMTK_ENCODERS[syntax]
    paths = save_datasets(images, directory)
    for path in paths:
        subprocess.run(
            [require_program(name), *options, path, path.with_suffix(".out")], check=True
        )
    return [dcmread(path.with_suffix(".out"), force=True) for path in paths]


def make_enhanced(images, sop_class, order=None):
    """Return the images as one object, with geometry and rescale only in functional groups."""
    images = [images[i] for i in order or range(len(images))]
    first, multi_frame = images[0], round_trip(images[0])

    def make_group(image, *keywords):
        return [build_dataset(**{keyword: image.get(keyword) for keyword in keywords})]

    shared = build_dataset(
        PixelMeasuresSequence=make_group(first, "PixelSpacing", "SliceThickness"),
        PlaneOrientationSequence=make_group(first, "ImageOrientationPatient"),
    )
    frames = [
        build_dataset(
            PlanePositionSequence=make_group(image, "ImagePositionPatient"),
            PixelValueTransformationSequence=make_group(image, "RescaleSlope", "RescaleIntercept"),
        )
        for image in images
    ]
    moved = "PixelSpacing SliceThickness ImageOrientationPatient ImagePositionPatient"
    set_attributes(
        [multi_frame], **dict.fromkeys([*moved.split(), "RescaleSlope", "RescaleIntercept"])
    )
    set_attributes(
        [multi_frame],
        SOPClassUID=sop_class,
        NumberOfFrames=len(images),
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=frames,
        PixelData=b"".join(image.PixelData for image in images),
    )
    return add_file_meta(multi_frame)


def make_opener(images):
    return {image.SOPInstanceUID: image for image in images}.__getitem__


def assemble_stack(images):
    [stack] = assemble_series(images).stacks
    return stack


def load_images(images, *region):
    return load_volume(assemble_stack(images), make_opener(images), *region)


def load_all_volumes(images):
    return [load_volume(stack, make_opener(images)) for stack in assemble_series(images).stacks]


def list_problems(images):
    return [note.text for note in assemble_series(images).notes if note.problem]


def join_notes(images):
    return " | ".join(note.text for note in assemble_series(images).notes if not note.problem)


def are_equal(a, b):
    return np.array_equal(a.voxels, b.voxels) and np.allclose(a.affine, b.affine, atol=1e-6)
