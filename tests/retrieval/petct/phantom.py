"""A synthetic chest of ellipsoids, whose heart, liver and kidney are hotter than its tumour."""

import numpy as np
from scipy import ndimage

from retrieval.geometry import Box, Volume
from retrieval.petct.grid import VoxelGrid

GRID = VoxelGrid.from_box(Box((-240, -130, -190), (240, 130, 160)), (5, 4, 4))
Z, Y, X = np.meshgrid(*map(GRID.compute_axis_mm, range(3)), indexing="ij", sparse=True)
IN_LUNG = (-80, 20, 30)


def make_ellipsoid(centre, radii):
    radii = np.broadcast_to(radii, 3)
    return sum(((a - c) / r) ** 2 for a, c, r in zip((X, Y, Z), centre, radii, strict=True)) < 1


def make_cylinder(x, y, radii):
    return make_ellipsoid((x, y, 0), (*radii, np.inf))


def make_chest(tumour=IN_LUNG, radius=15, lungs=(-1, 1), extra_tissues=(), seed=0):
    """Return CT and PET. `lungs` lists the aerated sides; `extra_tissues` holds (mask, HU, SUV)."""
    tissues = [
        (make_cylinder(0, 120, (200, 6)), 200, 0),
        (make_cylinder(0, 0, (165, 110)), 30, 0.8),
        *[(make_ellipsoid((70 * side, 0, -20), (58, 80, 140)), -820, 0.4) for side in lungs],
        (make_ellipsoid((-65, -5, -150), (75, 80, 80)), 55, 3),
        (make_ellipsoid((65, -5, -165), (75, 80, 80)), 45, 1.5),
        (make_ellipsoid((20, -30, -45), (55, 45, 45)), 40, 1.8),
        (make_ellipsoid((38, -32, -50), 35) & ~make_ellipsoid((38, -32, -50), 23), 45, 14),
        (make_ellipsoid((60, 45, -150), 20), 30, 40),
        (make_cylinder(0, 70, (17, 17)), 350, 1.5),
        *extra_tissues,
        *([(make_ellipsoid(tumour, radius), 35, 7)] if tumour else []),
    ]
    hu, suv = np.full(GRID.shape, -1000.0), np.zeros(GRID.shape)
    for mask, tissue_hu, tissue_suv in tissues:
        hu[mask], suv[mask] = tissue_hu, tissue_suv
    rng = np.random.default_rng(seed)
    hu += rng.normal(0, 12, GRID.shape)
    suv = ndimage.gaussian_filter(suv * rng.gamma(25, 1 / 25, GRID.shape), 0.8)
    return Volume(hu.astype(np.int16), GRID.affine), Volume(suv.astype(np.float32), GRID.affine)


def translate_volume(volume, offset_mm):
    affine = volume.affine.copy()
    affine[:3, 3] += offset_mm
    return Volume(volume.voxels, affine)


def mirror_volume(volume):
    return Volume(volume.voxels, np.diag([-1, 1, 1, 1]) @ volume.affine)


def crop_z_range(volume, low_z, high_z):
    return volume.crop(Box((-999, -999, low_z), (999, 999, high_z)))
