"""Synthetic lesions, CTs that hold one, and lung PET-CTs, generated from a seed.

They are schematic: they demonstrate the node, and are no evidence of retrieval quality.
"""

from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from dicomnode.synthetic import datasets
from dicomnode.synthetic.anatomy import AxialGrid, Phantom
from dicomnode.synthetic.datasets import SyntheticStudy
from dicomnode.synthetic.reports import build_report
from retrieval.geometry import Box, Point, Volume, to_point


@dataclass(frozen=True)
class LesionType:
    finding: str
    site: str
    diameters_mm: tuple[float, float]  # the smallest and the largest
    hu: float
    edge_mm: float  # how gradually it fades into its surroundings
    lobulation: float = 0.05  # amplitude, as a fraction of the radius
    spicules: int = 0
    core_hu: float = 0.0  # added towards its centre


LESION_TYPES = {
    "solid": LesionType("Smooth solid nodule", "Lung", (10, 16), 40, 0.35),
    "spiculated": LesionType("Spiculated nodule", "Lung", (18, 27), 45, 0.55, 0.14, spicules=40),
    "ground-glass": LesionType(
        "Ground-glass nodule", "Lung", (14, 22), -560, 0.7, 0.16, core_hu=90
    ),
    "calcified": LesionType("Calcified nodule", "Lung", (7, 11), 420, 0.3, core_hu=700),
    "cyst": LesionType("Liver cyst", "Liver", (16, 28), 6, 0.35, 0.02),
    "metastasis": LesionType("Liver metastasis", "Liver", (24, 38), 72, 0.7, 0.12, core_hu=-38),
}
_LUNG_TUMOUR = LesionType("Lung tumour", "Lung", (22, 52), 45, 0.8, 0.12, spicules=14)

_LOBULATION_TERMS = 8
_SPICULE_LENGTH = 1.0  # the maximum, as a fraction of the radius
_SPICULE_MM = 0.85


@dataclass(frozen=True)
class SyntheticLesion:
    kind: LesionType
    centre_mm: Point
    diameter_mm: float
    seed: int

    @property
    def box(self) -> Box:
        """What a reader would mark: the lesion's body, without the tips of its spicules."""
        half_mm = self._half_axes_mm * (1 + self.kind.lobulation) + self.kind.edge_mm
        return Box(self.centre_mm, self.centre_mm).padded(half_mm)

    @property
    def _half_axes_mm(self) -> NDArray[np.float64]:
        return self.diameter_mm / 2 * np.random.default_rng(self.seed).uniform(0.88, 1.08, 3)

    def add_to_ct(self, ct: Volume) -> None:
        crop, occupancy, depth = self._rasterize(ct)
        hu = self.kind.hu + self.kind.core_hu * depth
        if self.kind.site == "Lung":
            hu = np.maximum(hu, crop.voxels)  # vessels show through ground glass
        crop.voxels[:] += occupancy * (hu - crop.voxels)

    def add_to_pet(self, suv: Volume, peak_suv: float) -> None:
        crop, occupancy, depth = self._rasterize(suv)
        crop.voxels[:] += occupancy * (peak_suv * (0.7 + 0.3 * depth) - crop.voxels)

    def _rasterize(self, scan: Volume) -> tuple[Volume, NDArray[np.float64], NDArray[np.float64]]:
        """Return a view of the nearby voxels, and each one's occupancy and depth from 0 to 1."""
        rng, radius_mm = np.random.default_rng([self.seed, 1]), self.diameter_mm / 2
        margin = _SPICULE_LENGTH if self.kind.spicules else 0.3
        crop = scan.crop(self.box.padded(3 * self.kind.edge_mm + margin * radius_mm))
        offsets = crop.to_mm(np.moveaxis(np.indices(crop.voxels.shape), 0, -1)) - self.centre_mm
        offsets = (offsets / self._half_axes_mm).astype(np.float32)
        radii = np.linalg.norm(offsets, axis=-1) + 1e-6

        phases = offsets / radii[..., None] @ rng.normal(0, 2.4, (3, _LOBULATION_TERMS))
        phases += rng.uniform(0, 2 * np.pi, _LOBULATION_TERMS)
        lobulation = np.sin(phases).sum(axis=-1) / _LOBULATION_TERMS**0.5
        depth = 1 + self.kind.lobulation * lobulation - radii
        occupancy = expit(depth * radius_mm / self.kind.edge_mm)
        if self.kind.spicules:
            occupancy = np.maximum(occupancy, self._rasterize_spicules(offsets, radii, rng))
        return crop, occupancy, np.clip(2 * depth, 0, 1)

    def _rasterize_spicules(
        self, offsets: NDArray[Any], radii: NDArray[Any], rng: np.random.Generator
    ) -> NDArray[Any]:
        """Return how much of each voxel its nearest spicule fills. Lengths are in radii."""
        directions = rng.normal(0, (1, 1, 0.2), (self.kind.spicules, 3))  # mostly axial
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        projections = offsets @ directions.T.astype(np.float32)
        along = projections.max(axis=-1)
        lengths = _SPICULE_LENGTH * rng.uniform(0.4, 1, len(directions))
        off_axis_mm2 = (radii**2 - along**2) * (self.diameter_mm / 2) ** 2
        taper = np.clip(1 - (along - 1) / lengths[projections.argmax(axis=-1)], 0, 1)
        return np.asarray(taper * np.exp(-off_axis_mm2 / (2 * _SPICULE_MM**2)))


PETCT = "PET-CT"


class Tumour(NamedTuple):
    location: str
    centre_mm: Point
    diameter_mm: float
    peak_suv: float


TUMOURS = (
    Tumour("right upper lobe", (-72, 12, 48), 30, 11),
    Tumour("left upper lobe", (74, 16, 44), 34, 13),
    Tumour("right hilum", (-54, 6, -16), 50, 17),
    Tumour("left lower lobe", (84, 48, -66), 24, 7),
    Tumour("right lower lobe", (-80, 46, -52), 44, 14),
    Tumour("left hilum", (60, 14, -14), 42, 15),
)

# Where lesions lie: the low and high corner of a box in the right side of the body.
_LESION_REGIONS_MM = {
    "Lung": ((-96, 20, -55), (-82, 46, 10)),
    "Liver": ((-96, -28, -178), (-76, 22, -158)),
}
_NOISE_HU, _LUNG_NOISE_HU, _RELATIVE_SUV_NOISE = 10.0, 24.0, 0.09
_LUNG_HU = (-950, -400)
_CT_BLUR_PX, _PET_BLUR_MM = 0.6, 3.2


@dataclass(frozen=True, eq=False)
class SyntheticCase:
    """One study. `kind` is a key of `LESION_TYPES`, or `PETCT`. `box` holds its lesion."""

    study: SyntheticStudy
    kind: str
    finding: str
    box: Box
    ct: Volume
    suv: Volume | None
    datasets: list[Dataset]  # the images, then the report if it has one

    @property
    def query_uid(self) -> str:
        """The value for SimilarTo: the UID of the report, or of a PET-CT's study."""
        return self.study.uid if self.kind == PETCT else str(self.datasets[-1].SOPInstanceUID)


def generate_lesion_case(
    number: int, kind: str, *, seed: int = 0, small: bool = False
) -> SyntheticCase:
    """Return a CT with one marked lesion. A `small` one holds little more than the lesion."""
    rng = np.random.default_rng([seed, number])
    phantom, lesion_type = Phantom(_draw_seed(rng)), LESION_TYPES[kind]
    side = rng.choice((-1, 1)) if lesion_type.site == "Lung" else 1
    centre = rng.uniform(*_LESION_REGIONS_MM[lesion_type.site]) * (*phantom.scale, 1) * (side, 1, 1)
    diameter_mm = rng.uniform(*lesion_type.diameters_mm)
    lesion = SyntheticLesion(lesion_type, to_point(centre), diameter_mm, _draw_seed(rng))
    if small:
        grid = AxialGrid(lesion.centre_mm, (2 * int(diameter_mm / 4) + 3, 64, 64), 2.5, 1.1)
    else:
        grid = AxialGrid((0, 0, lesion.centre_mm[2]), (25, 256, 320), 2.5, 1.1)
    ct = generate_ct(phantom, lesion, grid, rng)
    study = generate_study(number, f"CT {'chest' if lesion_type.site == 'Lung' else 'liver'}", rng)
    images = datasets.build_ct_series(ct, study)
    report = build_report(images, lesion.box, finding=lesion_type.finding, site=lesion_type.site)
    return SyntheticCase(study, kind, lesion_type.finding, lesion.box, ct, None, [*images, report])


def generate_petct_case(
    number: int, tumour: Tumour = TUMOURS[0], *, seed: int = 0, small: bool = False
) -> SyntheticCase:
    """Return an FDG PET-CT of the chest with one tumour. A `small` one has coarser voxels."""
    rng = np.random.default_rng([seed, number])
    phantom = Phantom(_draw_seed(rng))
    centre = to_point(np.multiply(tumour.centre_mm, (*phantom.scale, 1)))
    lesion = SyntheticLesion(_LUNG_TUMOUR, centre, tumour.diameter_mm, _draw_seed(rng))
    slice_count, slice_mm = (30, 10.0) if small else (55, 5.5)
    rows, columns, pixel_mm = (80, 104, 3.5) if small else (200, 256, 1.4)
    ct_grid = AxialGrid((0, 0, -25), (slice_count, rows, columns), slice_mm, pixel_mm)
    ct = generate_ct(phantom, lesion, ct_grid, rng)
    pet_grid = AxialGrid((0, 0, -25), (slice_count, 72, 90), slice_mm, 4)
    uptake = _paint_volume(phantom, pet_grid, pet=True)
    lesion.add_to_pet(uptake, tumour.peak_suv)
    blurred = gaussian_filter(uptake.voxels, _PET_BLUR_MM / uptake.spacing)
    noise = _RELATIVE_SUV_NOISE * _generate_noise(pet_grid, rng)
    suv = Volume(blurred * (1 + noise), pet_grid.affine)
    study = generate_study(number, "FDG PET-CT", rng)
    images = [*datasets.build_ct_series(ct, study), *datasets.build_pet_series(suv, study)]
    return SyntheticCase(study, PETCT, f"Tumour, {tumour.location}", lesion.box, ct, suv, images)


def _draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


def generate_study(number: int, description: str, rng: np.random.Generator) -> SyntheticStudy:
    """Return a study with a unique patient. A higher `number` gives a later date."""
    study_date = date(2022, 1, 10) + timedelta(days=23 * (number % 1000))
    birth_date = date(1945, 1, 1) + timedelta(days=int(rng.integers(30 * 365)))
    return SyntheticStudy.from_name(
        number,
        uid=datasets.derive_uid(number, description, _draw_seed(rng)),  # differs if the voxels do
        description=f"Synthetic {description}",
        accession=f"SYN{number:05}",
        date=f"{study_date:%Y%m%d}",
        birth_date=f"{birth_date:%Y%m%d}",
        sex=str(rng.choice(["F", "M"])),
    )


def _paint_volume(phantom: Phantom, grid: AxialGrid, *, pet: bool) -> Volume:
    slices = [phantom.paint_slice(grid, z_mm, pet=pet) for z_mm in grid.slice_positions_mm]
    return Volume(slices, grid.affine)


def _generate_noise(grid: AxialGrid, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return unit-variance noise. For speed, the slices are crops of one larger field."""
    slice_count, rows, columns = grid.shape
    field = gaussian_filter(rng.standard_normal((rows + 64, columns + 64), np.float32), 0.6)
    field /= field.std()
    corners = rng.integers(64, size=(slice_count, 2))
    return np.array([field[row : row + rows, left : left + columns] for row, left in corners])


def generate_ct(
    phantom: Phantom, lesion: SyntheticLesion, grid: AxialGrid, rng: np.random.Generator
) -> Volume:
    """Return `phantom` with `lesion` on `grid`, in HU, with noise drawn from `rng`."""
    unblurred = _paint_volume(phantom, grid, pet=False)
    hu = Volume(gaussian_filter(unblurred.voxels, _CT_BLUR_PX, radius=1, axes=(1, 2)), grid.affine)
    lesion.add_to_ct(hu)
    is_lung = (hu.voxels > _LUNG_HU[0]) & (hu.voxels < _LUNG_HU[1])
    deviation_hu = np.where(is_lung, np.float32(_LUNG_NOISE_HU), np.float32(_NOISE_HU))
    noisy = hu.voxels + deviation_hu * _generate_noise(grid, rng)
    return Volume(np.rint(noisy).astype(np.int16), grid.affine)
