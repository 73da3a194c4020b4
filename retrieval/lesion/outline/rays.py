"""The ray method's surface, as a `Prediction`."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from retrieval.geometry import Volume
from retrieval.lesion import grow
from retrieval.lesion.outline.patch import PATCH_SIZE, Patch
from retrieval.lesion.outline.prediction import Prediction
from retrieval.metrics import FloatArray

_LOGITS_PER_MM = 2.0
_MAX_LOGITS_PER_VOXEL = 2.5  # about the network's slope, so that neither outweighs the other
_MARGIN_MM = 3.0


def predict_with_rays(volume: Volume, points_mm: FloatArray) -> Prediction:
    """Return the region inside the surface that `grow_mark` finds for `points_mm`."""
    prior = grow.estimate_prior(volume, points_mm)
    rays = grow.RaySamples.cast(volume, prior.centre_mm, prior.radius_mm)
    lengths_mm = prior.radius_mm * grow.find_surface(rays, prior)
    patch = Patch(prior.centre_mm, 2 * (lengths_mm.max() + _MARGIN_MM))
    radii, ray_indices = _find_nearest_rays()
    depths_mm = lengths_mm[ray_indices].mean(axis=0) - radii * patch.width_mm
    logits = (min(_LOGITS_PER_MM, _MAX_LOGITS_PER_VOXEL / patch.step_mm) * depths_mm).astype(
        np.float32
    )
    return Prediction.from_logits(patch, logits)


@cache
def _find_nearest_rays() -> tuple[FloatArray, NDArray[np.intp]]:
    """Return each patch voxel's distance from the centre in widths, and its three nearest rays."""
    offsets = (np.moveaxis(np.indices([PATCH_SIZE] * 3)[::-1], 0, -1) + 0.5) / PATCH_SIZE - 0.5
    radii = np.linalg.norm(offsets, axis=-1)
    ray_indices = KDTree(grow.DIRECTIONS).query(offsets / radii[..., None], 3)[1]
    return radii, np.ascontiguousarray(np.moveaxis(ray_indices, -1, 0))
