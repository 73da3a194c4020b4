"""The Python library on a real chest CT, resampled to few slices and to ten times as many.

The lesions are synthetic and are added to that scan. The larger has ten times the volume.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

import retrieval
from benchmarks.measurement import measure_seconds
from benchmarks.scaling.timing import Timings
from dicomnode.synthetic.archive import LESION_TYPES, SyntheticLesion
from retrieval import Volume
from retrieval.cases.nifti import read_nifti
from tests.prerequisites import DATA_DIRECTORY

SLICE_COUNT, DIAMETER_MM = 64, 25.0  # at the usual size

_SCAN = DATA_DIRECTORY / "chest-scans" / "images" / "LIDC-IDRI-0018.nii.gz"
_CENTRE_MM = (-75.0, 20.0, -150.0)
_TABLE_OFFSET_MM = (12.0, -9.0, 40.0)


def measure_at_scale(directory: Path, factor: int) -> Timings:
    ct = _resample_slices(read_nifti(_SCAN), SLICE_COUNT * factor)
    lesion = SyntheticLesion(LESION_TYPES["solid"], _CENTRE_MM, DIAMETER_MM * factor ** (1 / 3), 0)
    lesion.add_to_ct(ct)
    prior = Volume(np.rint(ct.voxels), ct.affine.copy())
    prior.affine[:3, 3] += _TABLE_OFFSET_MM
    box, radius_mm = lesion.box, (lesion.diameter_mm / 2, 0, 0)
    line = [np.subtract(box.centre, radius_mm), np.add(box.centre, radius_mm)]
    functions: dict[str, Callable[[], object]] = {
        "segment_lesion": lambda: retrieval.segment_lesion(ct, line),
        "identify_site": lambda: retrieval.identify_site(ct, box),
        "track_lesion": lambda: retrieval.track_lesion(ct, box, prior),
        "detect_nodules": lambda: retrieval.detect_nodules(ct),
        'method("nodule").describe': lambda: retrieval.method("nodule").describe(ct, box),
    }
    for name, function in functions.items():
        assert factor > 1 or function() is not None  # loads its model and compiled code
        size = f"{lesion.diameter_mm:.0f} mm in {len(ct.voxels)} slices"
        yield f"`{name}`, {size}", measure_seconds(function)


def _resample_slices(ct: Volume, count: int) -> Volume:
    """Spread `count` slices over the length of `ct`, each a copy of the nearest real one."""
    positions = np.linspace(0, len(ct.voxels) - 1, count)
    voxels = ct.voxels[positions.round().astype(int)].astype(np.float32)
    return Volume(voxels, ct.affine * (positions[1], 1, 1, 1))
