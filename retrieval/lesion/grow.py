"""Growing a point or a 2D mark into the 3D box of its lesion, by casting rays from its centre.

`points_mm`, shape (n, 3), is the mark in any plane: one point inside the lesion, the ends of its
long axis or of two crossed axes, the corners of a rectangle, or points along an outline.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter, map_coordinates

from retrieval.errors import InputError
from retrieval.geometry import Box, Volume
from retrieval.lesion.lung import AERATED_HU
from retrieval.lesion.sampling import check_box, sample_box
from retrieval.metrics import FloatArray

RAY_LENGTH = 1.8
"""The rays' length, in radii."""

RAY_STEP = 0.05
RAY_POSITIONS = np.arange(RAY_STEP / 2, RAY_LENGTH, RAY_STEP)
"""Where each ray is read, in radii."""

_CELLS_PER_AXIS = 41


def _generate_directions(pair_count: int) -> FloatArray:
    """Return unit vectors on a Fibonacci spiral, followed by their opposites."""
    z = (np.arange(pair_count) + 0.5) / pair_count
    angle = np.arange(pair_count) * np.pi * (3 - np.sqrt(5))
    ring = np.sqrt(1 - z**2)
    upper = np.column_stack([ring * np.cos(angle), ring * np.sin(angle), z])
    return np.vstack([upper, -upper])


DIRECTIONS = _generate_directions(160)


@dataclass(frozen=True, eq=False)
class RaySamples:
    """`hu[direction, step]` around `centre_mm`; NaN outside the scan."""

    centre_mm: FloatArray
    radius_mm: float
    hu: FloatArray

    @classmethod
    def cast(cls, volume: Volume, centre_mm: FloatArray, radius_mm: float) -> Self:
        cube = Box(centre_mm, centre_mm).padded(RAY_LENGTH * radius_mm)
        cells = sample_box(volume, cube, [_CELLS_PER_AXIS] * 3, extend=True)
        offsets = DIRECTIONS[:, None] * RAY_POSITIONS[:, None]
        coordinates = np.moveaxis((offsets / RAY_LENGTH + 1) * _CELLS_PER_AXIS / 2 - 0.5, -1, 0)
        hu = map_coordinates(gaussian_filter(cells, 0.7).T, coordinates, order=1, mode="nearest")
        indices = volume.to_indices(centre_mm + radius_mm * offsets) + 0.5
        is_scanned = ((indices >= 0) & (indices <= volume.voxels.shape)).all(axis=-1)
        return cls(centre_mm, radius_mm, np.where(is_scanned, hu, np.nan))

    def get_shell(self, near: float, far: float) -> FloatArray:
        """Return the HU between `near` and `far`, in radii, that lie inside the scan."""
        shell = self.hu[:, (near <= RAY_POSITIONS) & (far > RAY_POSITIONS)]
        return shell[np.isfinite(shell)]

    def to_points_mm(self, lengths: FloatArray) -> FloatArray:
        """Return the point on each ray at its length, given in radii."""
        return self.centre_mm + self.radius_mm * lengths[:, None] * DIRECTIONS


_RECTANGLE_TOLERANCE_MM = 0.1
_MIN_RADIUS_MM = 1.0
_MAX_RIM_POINTS = 64


@dataclass(frozen=True, eq=False)
class ShapePrior:
    """What a 2D mark implies about its lesion, before any voxel is read.

    `rim` has points on the lesion's surface, shape (n, 3), in radii from the centre. `fixed_axes`
    says for x, y and z whether the mark alone gives the lesion's extent.
    """

    centre_mm: FloatArray
    radius_mm: float
    rim: FloatArray
    fixed_axes: tuple[bool, ...] = (False, False, False)

    @classmethod
    def from_ball(cls, centre_mm: FloatArray, radius_mm: float) -> Self:
        return cls(centre_mm, max(radius_mm, _MIN_RADIUS_MM), np.empty((0, 3)))

    @classmethod
    def from_points(cls, points_mm: FloatArray) -> Self:
        """Read a line, the ends of two crossed lines, a rectangle or an outline."""
        points_mm = np.unique(points_mm, axis=0)
        box = Box.from_points(points_mm)
        rim_mm = points_mm - box.centre
        is_rectangle = len(rim_mm) == 4 and _is_rectangle(rim_mm)
        # Other sets of up to four points are the ends of axes, and a lesion bulges between those.
        is_outline = is_rectangle or len(rim_mm) > 4
        fixed_axes = tuple(is_outline and width > max(box.widths) / 10 for width in box.widths)
        if is_rectangle:  # its corners miss the lesion, but the middles of its sides touch it
            rim_mm = (rim_mm[[0, 0, 3, 3]] + rim_mm[[1, 2, 1, 2]]) / 2
        radius_mm = max(np.linalg.norm(rim_mm, axis=1).max(), _MIN_RADIUS_MM)
        rim = rim_mm[:: 1 + len(rim_mm) // _MAX_RIM_POINTS] / radius_mm
        if all(fixed_axes):  # an oblique outline spans all three axes, and fixes none
            fixed_axes = False, False, False
        return cls(np.array(box.centre), radius_mm, rim, fixed_axes)

    @property
    def default_length(self) -> float:
        """The radius, in radii, of the ball that is assumed where the voxels are uninformative."""
        return float(np.linalg.norm(self.rim, axis=1).mean()) if len(self.rim) else 1.0


def _is_rectangle(offsets_mm: FloatArray) -> bool:
    """Return whether `offsets_mm` are the corners of a centred, axis-aligned rectangle."""
    return bool(np.ptp(np.abs(offsets_mm), axis=0).max() < _RECTANGLE_TOLERANCE_MM)


_LUNG_EDGE, _LUNG_BLUR = 0.3, 0.15  # as fractions of the way from lung to lesion
_LESION_WEIGHT, _BACKGROUND_WEIGHT = 7.0, 14.0
_BALL_SCALE, _INSIDE_BALL_WEIGHT, _OUTSIDE_BALL_WEIGHT = 0.9, 2.0, 6.0
_RIM_WEIGHT = 60.0
_SMOOTHNESS_WEIGHT = 12.0
_SMOOTHING_ITERATIONS = 4

_STEP_ENDS = RAY_POSITIONS + RAY_STEP / 2


def _compute_angular_weights(directions: FloatArray) -> FloatArray:
    """Weight each of `directions` for each ray, by a kernel about 12° wide."""
    return np.asarray(np.exp(25 * (DIRECTIONS @ directions.T - 1)))


_NEIGHBOUR_WEIGHTS = _compute_angular_weights(DIRECTIONS)
_NEIGHBOUR_WEIGHTS /= _NEIGHBOUR_WEIGHTS.sum(axis=1, keepdims=True)


def find_surface(rays: RaySamples, prior: ShapePrior) -> FloatArray:
    """Return each ray's length to the lesion's surface, in radii.

    Each ray weighs its voxels against a ball, the mark and its neighbours. Resembling the lesion
    has a low weight, since vessels and the chest wall do too; differing from it has a higher one.
    """
    evidence = np.nan_to_num(_compute_lesion_evidence(rays, prior.default_length))
    # A ray that runs on into wall or vessel, and never leaves, says nothing about the surface.
    exit_evidence = np.clip(-evidence.min(axis=1, keepdims=True), 0, 1)
    evidence = np.where(evidence > 0, exit_evidence * evidence, evidence)
    evidence *= np.where(evidence > 0, _LESION_WEIGHT, _BACKGROUND_WEIGHT)
    ball = _BALL_SCALE * prior.default_length
    ball_weights = np.where(ball < _STEP_ENDS, _OUTSIDE_BALL_WEIGHT, _INSIDE_BALL_WEIGHT)
    gain = np.cumsum(evidence, axis=1) * RAY_STEP - ball_weights * (_STEP_ENDS - ball) ** 2
    if len(prior.rim):
        rim_lengths = np.linalg.norm(prior.rim, axis=1) + 1e-9
        rim_weights = _compute_angular_weights(prior.rim / rim_lengths[:, None])
        rim_weights /= np.maximum(rim_weights.sum(axis=1, keepdims=True), 1)
        gain -= _RIM_WEIGHT * rim_weights @ (_STEP_ENDS - rim_lengths[:, None]) ** 2
    lengths = np.full(len(DIRECTIONS), ball)
    for _ in range(_SMOOTHING_ITERATIONS):
        roughness = _SMOOTHNESS_WEIGHT * (_STEP_ENDS - (_NEIGHBOUR_WEIGHTS @ lengths)[:, None]) ** 2
        lengths = _STEP_ENDS[np.argmax(gain - roughness, axis=1)]
    return lengths


def _compute_lesion_evidence(rays: RaySamples, default_length: float) -> FloatArray:
    """Return from −1 to 1 how much more each sample resembles the lesion than its background."""
    inside, outside = (rays.get_shell(0, 0.6 * default_length), rays.get_shell(1.1, 1.5))
    if not (inside.size and outside.size):
        return np.zeros_like(rays.hu)
    aerated = outside[outside < AERATED_HU]
    if aerated.size > 0.3 * outside.size:
        lung = np.percentile(aerated, 40)
        contrast = min(np.percentile(inside, 75), 0) - lung
        if contrast < 30:
            return np.zeros_like(rays.hu)
        return np.asarray(np.tanh(((rays.hu - lung) / contrast - _LUNG_EDGE) / _LUNG_BLUR))

    low, level, high = np.percentile(inside, (16, 50, 84))
    spread, towards_outside = (high - low) / 2 + 2, np.median(outside) - level
    contrast = abs(towards_outside)
    edge = np.tanh((contrast / 2 - (rays.hu - level) * np.sign(towards_outside)) / spread)
    # Fat, gas and bone end a lesion whether it is darker or brighter than its organ.
    is_other_tissue = np.abs(rays.hu - level) > contrast + 3 * spread + 30
    return np.where(is_other_tissue, -1, edge * min(contrast / spread, 1))


_TRIAL_RADII_MM = 2.5 * 1.5 ** np.arange(8)
_DEFAULT_RADIUS_MM = 5.0
_MIN_CONTRAST = 0.8
_NOISE_HU, _NOISE_HU_MM = 4.0, 50.0  # a small ball stands out by chance more easily
_CALCIUM_HU = 200.0
_CENTRING_ITERATIONS = 2
_LONG_AXIS_RATIO = 1.2  # half of a lesion's long axis, over its median radius


def _estimate_prior_from_point(volume: Volume, point_mm: FloatArray) -> ShapePrior:
    """Return the ball that a line along the lesion's long axis would have given."""
    radius_mm = find_first_edge_mm(volume, point_mm)
    if radius_mm is None:
        return ShapePrior.from_ball(point_mm, _DEFAULT_RADIUS_MM)
    prior = ShapePrior.from_ball(point_mm, _LONG_AXIS_RATIO * radius_mm)
    for _ in range(_CENTRING_ITERATIONS):
        rays = RaySamples.cast(volume, prior.centre_mm, prior.radius_mm)
        surface_mm = rays.to_points_mm(find_surface(rays, prior))
        centre_mm = surface_mm.mean(axis=0)
        radius_mm = float(np.median(np.linalg.norm(surface_mm - centre_mm, axis=1)))
        prior = ShapePrior.from_ball(centre_mm, _LONG_AXIS_RATIO * radius_mm)
    return prior


def find_first_edge_mm(volume: Volume, point_mm: FloatArray) -> float | None:
    """Return the radius at the first peak of contrast. A later one is the edge of the organ."""
    best_contrast, best_mm = _MIN_CONTRAST, None
    for radius_mm in _TRIAL_RADII_MM:
        contrast = _measure_contrast(RaySamples.cast(volume, point_mm, radius_mm))
        if contrast > best_contrast:
            best_contrast, best_mm = contrast, radius_mm
        elif best_mm:
            break
    return best_mm


def _measure_contrast(rays: RaySamples) -> float:
    """Return the contrast between a ball and the shell around it, relative to the ball's spread."""
    inside, outside = rays.get_shell(0, 0.6), rays.get_shell(1.0, 1.5)
    if not (inside.size and outside.size):
        return 0.0
    low, level, high = np.percentile(np.minimum(inside, _CALCIUM_HU), (25, 50, 75))
    contrast = abs(level - min(float(np.median(outside)), _CALCIUM_HU))
    return float(contrast / (high - low + _NOISE_HU + _NOISE_HU_MM / rays.radius_mm))


MAX_POINT_SIZE_MM = 1.0  # a mark smaller than this measures nothing, and is a point
_POINT_SEARCH_RADIUS_MM = 70.0
_RIM_MM = 0.3  # readers outline just outside the edge


def compute_search_region(points_mm: ArrayLike) -> Box:
    """Return the region of the scan that `grow_mark` may read for `points_mm`."""
    points = validate_points(points_mm)
    mark_box = Box.from_points(points)
    if mark_box.diagonal < MAX_POINT_SIZE_MM:
        return mark_box.padded(_POINT_SEARCH_RADIUS_MM)
    radius_mm = ShapePrior.from_points(points).radius_mm
    return Box(mark_box.centre, mark_box.centre).padded(RAY_LENGTH * radius_mm)


def grow_mark(volume: Volume, points_mm: ArrayLike) -> Box:
    """Return the box of the lesion that `points_mm` marks in a CT. It contains the whole mark.

    Raises `InputError` if the mark is malformed or lies outside `volume`.
    """
    points = validate_points(points_mm)
    mark_box = Box.from_points(points)
    check_box(volume, mark_box)
    volume = volume.crop(compute_search_region(points))
    prior = estimate_prior(volume, points)
    rays = RaySamples.cast(volume, prior.centre_mm, prior.radius_mm)
    surface = Box.from_points(rays.to_points_mm(find_surface(rays, prior)))
    grown = _snap_to_voxels(volume, surface.padded([_RIM_MM, _RIM_MM, 0]))
    union = Box.from_points([grown.low, grown.high, mark_box.low, mark_box.high])
    return Box(*np.where(prior.fixed_axes, (mark_box.low, mark_box.high), (union.low, union.high)))


def estimate_prior(volume: Volume, points_mm: FloatArray) -> ShapePrior:
    """Return the shape that a mark implies. For a single point, it is estimated from the voxels."""
    mark_box = Box.from_points(points_mm)
    if mark_box.diagonal < MAX_POINT_SIZE_MM:
        return _estimate_prior_from_point(volume, np.array(mark_box.centre))
    return ShapePrior.from_points(points_mm)


def validate_points(points_mm: ArrayLike) -> FloatArray:
    points = np.asarray(points_mm, dtype=np.float64)
    if points.ndim != 2 or points.shape[1] != 3 or not points.size:
        raise InputError(f"a mark needs points of shape (n, 3), not {points.shape}")
    return points


def _snap_to_voxels(volume: Volume, box: Box) -> Box:
    """Clip `box` to the scan, and move its faces to the voxel faces that are parallel to them."""
    bounds = volume.bounds
    faces = np.clip([box.low, box.high], bounds.low, bounds.high)
    for axis, steps_mm in enumerate(np.abs(volume.affine[:3, :3])):
        if steps_mm.sum() < 1.0001 * (step := steps_mm.max()):
            low, high = (faces[:, axis] - bounds.low[axis]) / step
            # The odd offset breaks ties; a box that would vanish keeps the voxel at its middle.
            first = min(np.floor(low + 0.5137), np.floor((low + high) / 2))
            last = max(np.floor(high + 0.5137), first + 1)
            faces[:, axis] = bounds.low[axis] + step * np.array([first, last])
    return Box(*faces)
