"""Reading the scans that a manifest names: NIfTI files or DICOM directories."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from weakref import finalize

import numpy as np
from pydicom import Dataset

from dicomnode.dicom import values
from dicomnode.dicom.files import find_dicom_files, read_dicom_file, read_file_header
from dicomnode.imaging.model import Diagnostic, Stack
from dicomnode.imaging.pairing import select_pet_ct
from dicomnode.imaging.series import assemble_series
from dicomnode.imaging.volume import load_volume
from retrieval.cases.nifti import is_nifti, read_nifti, read_nifti_ct
from retrieval.errors import InputError
from retrieval.geometry import Box, Volume

_MAX_SUV = 100  # only specks of a PET are hotter than this, and in Bq/ml most of the body is


def open_ct(path: Path, series_uid: str = "") -> Callable[[Box, float], Volume]:
    """Return a function `(box, margin_mm)` that crops the CT at `path`.

    `series_uid` selects one of several series in a DICOM directory.
    """
    if not is_nifti(path):
        directory = _DicomDirectory([path])
        stack = directory.select_stack("CT", series_uid)
        return partial(load_volume, stack, directory.read_instance)
    ct = _read_volume(path, "CT")

    def read_crop(box: Box, margin_mm: float) -> Volume:
        ct.crop(box)  # raises if only the margin would reach the scan
        return ct.crop(box.padded(margin_mm))

    return read_crop


def read_petct(ct_path: Path, pet_path: Path) -> tuple[Volume, Volume]:
    """Return CT in HU and PET in SUVbw. For DICOM, both paths may name the same directory."""
    if is_nifti(ct_path) or is_nifti(pet_path):
        return _read_volume(ct_path, "CT"), _read_volume(pet_path, "PT")
    directory = _DicomDirectory([ct_path, pet_path])
    petct, notes = select_pet_ct(directory.stacks)
    if not petct:
        raise _make_error([*directory.notes, *notes], "the directories hold no PET-CT")
    ct, suv = (load_volume(stack, directory.read_instance) for stack in (petct.ct, petct.pet))
    return ct, suv


class CropSpool:
    """Stores crops in an anonymous temporary file, which saves memory and is never left behind."""

    def __init__(self) -> None:
        self._file = TemporaryFile()  # noqa: SIM115 (it lives as long as the cases do)
        finalize(self, self._file.close)

    def add_crop(self, crop: Volume, box: Box) -> Callable[[], tuple[Volume, Box]]:
        offset, affine = self._file.seek(0, 2), crop.affine
        np.save(self._file, np.ascontiguousarray(crop.voxels))

        def load() -> tuple[Volume, Box]:
            self._file.seek(offset)
            return Volume(np.load(self._file), affine), box

        return load


class _DicomDirectory:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths: dict[str, Path] = {}
        series: dict[str, list[Dataset]] = {}
        for path in find_dicom_files(paths):
            header = read_file_header(path)
            self._paths[values.get_string(header, "SOPInstanceUID")] = path
            series.setdefault(values.get_string(header, "SeriesInstanceUID"), []).append(header)
        if not series:
            raise InputError("the image is neither NIfTI (.nii, .nii.gz) nor DICOM")
        assemblies = [assemble_series(headers) for headers in series.values()]
        self.stacks = [stack for assembly in assemblies for stack in assembly.stacks]
        self.notes = [note for assembly in assemblies for note in assembly.notes]

    def read_instance(self, uid: str) -> Dataset:
        return read_dicom_file(self._paths[uid])

    def select_stack(self, modality: str, series_uid: str = "") -> Stack:
        stacks = [s for s in self.stacks if s.modality == modality]
        stacks = [s for s in stacks if series_uid in ("", s.series_uid)]
        if not stacks:
            expected = "that series" if series_uid else f"a {modality} volume"
            raise _make_error(self.notes, f"the directory does not hold {expected}")
        if len(stacks) > 1:
            raise InputError(
                f"the directory holds {len(stacks)} {modality} volumes: "
                "give each its own directory, or name one in a column 'series'"
            )
        return stacks[0]


def _read_volume(path: Path, modality: str) -> Volume:
    if not is_nifti(path):
        directory = _DicomDirectory([path])
        return load_volume(directory.select_stack(modality), directory.read_instance)
    volume = read_nifti_ct(path) if modality == "CT" else read_nifti(path)
    if modality == "PT" and np.mean(volume.voxels > _MAX_SUV) > 0.01:
        raise InputError("the PET is not in SUVbw: is it in Bq/ml? Use its DICOM directory")
    return volume


def _make_error(notes: Sequence[Diagnostic], default: str) -> InputError:
    """Return an error with the first problem in `notes`, or else with `default`."""
    return InputError(next((note.text for note in notes if note.problem), default))
