"""Painting a CT and a PET onto real shapes. Nothing painted depends on what counts as similar."""

import numpy as np
from scipy import ndimage

from benchmarks.cohort_shapes import STEP_MM, ChestMasks
from retrieval.geometry import Volume
from retrieval.petct.lungs import IN_PLANE, compute_convex_hulls


def paint_petct(shape: ChestMasks, seed: int) -> tuple[Volume, Volume]:
    """Return a noisy CT and PET. Kidneys are hotter than the tumour, and often so is the heart."""
    rng = np.random.default_rng(seed)
    uniform = rng.uniform
    size = shape.lungs.shape
    z, y, x = np.meshgrid(*map(shape.grid.compute_axis_mm, range(3)), indexing="ij", sparse=True)
    (base, apex), (front, back), (right, left) = (
        np.percentile(np.broadcast_to(axis, size)[shape.lungs], (0.5, 99.5)) for axis in (z, y, x)
    )
    middle = (right + left) / 2

    def compute_ellipsoid(centre, radii):
        return sum(((a - c) / r) ** 2 for a, c, r in zip((z, y, x), centre, radii, strict=True))

    def generate_texture(grain_mm):
        noise = ndimage.gaussian_filter(rng.standard_normal(size, "f"), grain_mm / STEP_MM)
        return noise / noise.std()

    outline = compute_convex_hulls((shape.lungs | shape.tumour).any(axis=0)[None])
    muscle = ndimage.binary_dilation(outline, IN_PLANE, iterations=5)
    body = ndimage.binary_dilation(muscle, IN_PLANE, iterations=rng.integers(2, 7))
    dome = base + 0.2 * (apex - base)
    heart = dome + 25, front + 0.33 * (back - front), middle
    ventricle = compute_ellipsoid(np.add(heart, (-5, 0, 35)), (35, 38, 40))
    kidneys = [
        compute_ellipsoid((base - 25, back - 45, middle + side), (25, 15, 15)) for side in (-60, 60)
    ]
    blood, tumour, lung_hu = uniform(1.3, 2.0), uniform(4, 16), uniform(-860, -680)
    heterogeneity = 1 + 0.15 * generate_texture(8)
    tissues = [  # where, HU, SUV; later rows paint over earlier ones
        (body, -100, 0.3),
        (muscle, 45, 0.7),
        (outline & (generate_texture(6) > 0.6), -70, 0.6),
        (compute_ellipsoid((apex, heart[1] + 15, middle), (apex - dome, 40, 35)) < 1, 40, blood),
        (
            compute_ellipsoid((dome - 50, (front + back) / 2, middle - 55), (70, 85, 85)) < 1,
            55,
            1.4 * blood,
        ),
        (compute_ellipsoid(heart, (55, 55, 70)) < 1, 40, blood),
        ((ventricle < 1) & (ventricle > 0.45), 45, uniform(1.5, 12)),
        (np.minimum(*kidneys) < 1, 30, uniform(15, 45)),
        (compute_ellipsoid((0, back - 30, middle), (np.inf, 18, 18)) < 1, 250, 1.5),
        (
            shape.lungs,
            lung_hu + 20 * generate_texture(10) + 250 * (generate_texture(2) > 1.7),
            uniform(0.3, 0.7),
        ),
        (shape.tumour, 35, 0.6 * tumour * heterogeneity),
        (shape.primary, 35, tumour * heterogeneity),
    ]
    hu, suv = np.full(size, -1000, dtype=np.float32), np.zeros(size, dtype=np.float32)
    for mask, tissue_hu, tissue_suv in tissues:
        hu, suv = np.where(mask, tissue_hu, hu), np.where(mask, tissue_suv, suv)

    hu = ndimage.uniform_filter(hu.astype("f").repeat(2, axis=1).repeat(2, axis=2), (1, 3, 3))
    hu += uniform(8, 25) * rng.standard_normal(hu.shape, "f")
    suv = ndimage.gaussian_filter(suv, uniform(2.5, 3.8) / STEP_MM)
    suv += uniform(0.06, 0.14) * np.sqrt(suv) * generate_texture(3)
    shifted_affine = shape.grid.affine
    shifted_affine[:3, 3] += rng.normal(0, (1, 1.5, 4))
    ct = Volume(hu.astype(np.int16), shape.grid.subdivide(2).affine)
    return ct, Volume(np.maximum(suv, 0).astype("f"), shifted_affine)
