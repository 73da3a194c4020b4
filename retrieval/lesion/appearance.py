"""A lung nodule's density class and margin, from its outline."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.special import expit

from retrieval.contract import DensityClass, MarginClass
from retrieval.geometry import Volume
from retrieval.lesion.nodule.embedding import standardise_features
from retrieval.lesion.nodule.features import extract_features
from retrieval.lesion.nodule.patch import blur_in_plane
from retrieval.lesion.outline.measurement import Outline
from retrieval.lesion.sampling import sample_box
from retrieval.metrics import FloatArray
from retrieval.model import SHIPPED_MODEL_DIRECTORY, ModelArrays, load_model

MARGIN_MODEL_PATH = SHIPPED_MODEL_DIRECTORY / "margin.npz"
MARGIN_FINDINGS: tuple[MarginClass, ...] = ("irregular", "ill-defined")
"""The outputs of the margin model, in order of precedence. A margin with neither is smooth."""

_MIN_PRESENT_PROBABILITY, _MAX_ABSENT_PROBABILITY = 0.6, 0.25

_MIN_STEP_MM, _MAX_CELLS = 0.5, 40
_MIN_PLANE_AREA_FRACTION = 0.6
_RIM_MM = 1.5
_PEAK_PERCENTILE, _MAX_GROUND_GLASS_PEAK_HU = 98, -350.0
_MAX_CAVITY_HU = -850.0
_MAX_GROUND_GLASS_FRACTION = 0.25  # of a solid nodule
# Partial volume lowers the HU of a small solid nodule.
_LONG_AXIS_MM, _MIN_SOLID_HU = (6.0, 14.0), (-700.0, -450.0)


@dataclass(frozen=True)
class NoduleAppearance:
    """`margin` is "" when unsure. "irregular" stands for spiculated or lobulated."""

    density: DensityClass
    margin: MarginClass | Literal[""]


def classify_nodule(volume: Volume, outline: Outline) -> NoduleAppearance:
    """Classify the lung lesion with `outline`. It reads the CT up to 3 mm beyond `outline.box`."""
    features = extract_features(volume, outline.box)
    margin = classify_margin(features, _load_margin_model())
    return NoduleAppearance(classify_density(volume, outline), margin)


def classify_density(volume: Volume, outline: Outline) -> DensityClass:
    hu = _sample_interior(volume, outline)
    if np.percentile(hu, _PEAK_PERCENTILE) < _MAX_GROUND_GLASS_PEAK_HU:
        return "ground-glass"
    is_subsolid = hu < np.interp(outline.long_axis_mm, _LONG_AXIS_MM, _MIN_SOLID_HU)
    ground_glass_fraction = np.mean(is_subsolid & (hu > _MAX_CAVITY_HU))
    is_solid = ground_glass_fraction < min(_MAX_GROUND_GLASS_FRACTION, np.mean(~is_subsolid))
    return "solid" if is_solid else "part-solid"


def classify_margin(features: FloatArray, model: ModelArrays) -> MarginClass | Literal[""]:
    """Apply a logistic regression for each of `MARGIN_FINDINGS` to NODULE's `features`."""
    standard = standardise_features(features, model["mean"], model["scale"])
    probabilities = expit(np.append(standard, 1) @ model["weights"])
    for finding, probability in zip(MARGIN_FINDINGS, probabilities, strict=True):
        if probability >= _MIN_PRESENT_PROBABILITY:
            return finding
    return "smooth" if probabilities.max() <= _MAX_ABSENT_PROBABILITY else ""


@cache
def _load_margin_model() -> ModelArrays:
    return load_model(MARGIN_MODEL_PATH)


def _sample_interior(volume: Volume, outline: Outline) -> NDArray[np.float32]:
    """Return the smoothed HU of the outline's largest axial planes, without their blurred rim."""
    step_mm = max(_MIN_STEP_MM, max(outline.box.widths) / _MAX_CELLS)
    box = outline.box.padded((2 * _MIN_STEP_MM, 2 * _MIN_STEP_MM, 0))
    shape = np.maximum(np.rint(np.divide(box.widths, step_mm) / (1, 1, 2)), 1).astype(int)[::-1]
    hu = blur_in_plane(sample_box(volume, box, shape, extend=True), _MIN_STEP_MM / step_mm)
    fractions = np.nan_to_num(sample_box(outline.mask, box, shape))
    is_inside = fractions >= fractions.max() / 2
    areas = is_inside.sum(axis=(1, 2))
    planes = np.flatnonzero(areas >= _MIN_PLANE_AREA_FRACTION * areas.max())
    depths = [ndimage.distance_transform_edt(np.pad(is_inside[plane], 1)) for plane in planes]
    depths_mm = np.array(depths)[:, 1:-1, 1:-1] * step_mm
    return np.asarray(hu[planes][depths_mm >= min(_RIM_MM, depths_mm.max() / 2)])
