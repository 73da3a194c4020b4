"""Synthetic balls in a uniform organ, on any grid."""

import numpy as np
from scipy.special import expit

from retrieval import Box, Volume

AXIAL_AFFINE = np.array([[0, 0, 0.8, -24.1], [0, 0.8, 0, -23.7], [2.5, 0, 0, -23.3], [0, 0, 0, 1]])


def make_ball(
    radius_mm=10.0, hu=40, background_hu=-850, *, noise_hu=12, seed=0, affine=AXIAL_AFFINE
):
    """Return a CT with a slightly oval ball at the origin, and a box around that."""
    grid = Volume(np.zeros((20, 60, 62)), affine)
    points = grid.to_mm(np.moveaxis(np.indices(grid.voxels.shape), 0, -1))
    inside = expit((radius_mm - np.linalg.norm(points / (1, 0.9, 0.8), axis=-1)) / 0.6)
    noise = np.random.default_rng(seed).normal(0, noise_hu, inside.shape)
    voxels = np.rint(background_hu + (hu - background_hu) * inside + noise).astype(np.int16)
    half_mm = np.multiply(radius_mm, (1, 0.9, 0.8)) + 0.43
    return Volume(voxels, affine), Box(-half_mm, half_mm)


def reorient_volume(volume, order=(0, 1, 2), flips=()):
    """Return the same anatomy with some axes reversed, and then put in another order."""
    affine = volume.affine.copy()
    for axis in flips:
        affine[:, 3] += affine[:, axis] * (volume.voxels.shape[axis] - 1)
        affine[:, axis] *= -1
    return Volume(np.flip(volume.voxels, flips).transpose(order), affine[:, [*order, 3]])
