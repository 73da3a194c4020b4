"""One level of affine registration by block matching.

Each block is correlated separately and outliers are rejected, so a lesion that has changed, a
contrast agent or a sliding pleura does not distort the result.
"""

from dataclasses import dataclass

import numpy as np
from numba import njit
from scipy import ndimage

from retrieval.geometry import Box, Volume
from retrieval.lesion.sampling import sample_box
from retrieval.metrics import FloatArray

_BLOCK_CELLS = 7
_MAX_BLOCK_COUNT = 60
_MIN_BLOCK_COUNT = 5
_MIN_BLOCK_STD_HU = 8.0
_MIN_CORRELATION = 0.45
_MIN_VARIANCE = 1e-6  # in HU²; less is rounding error
_FIT_ITERATIONS = 6
_STIFFNESS = 0.3  # the ridge on the linear part, in blocks: it matters only where they are few


@dataclass(frozen=True, eq=False)
class Alignment:
    """`matrix`, 4×4, takes one scan's patient mm to the other's.

    `agreement` is the fraction of blocks that support it; None if there were too few to compare.
    """

    matrix: FloatArray
    agreement: float | None = None

    def map_points(self, points_mm: FloatArray | tuple[float, ...]) -> FloatArray:
        return np.asarray(np.asarray(points_mm) @ self.matrix[:3, :3].T + self.matrix[:3, 3])

    def pull_back(self, other: Volume) -> Volume:
        """Return the voxels of `other` in the first scan's coordinates, without resampling."""
        return Volume(other.voxels, np.linalg.solve(self.matrix, other.affine))


@dataclass(frozen=True)
class Level:
    """Blocks of `step_mm` cells within `region` are sought up to `search_cells` away."""

    region: Box
    step_mm: float
    search_cells: int
    window_hu: tuple[float, float]
    excluded: Box | None = None  # no block is centred in it
    max_median_hu: float = np.inf  # restricts the blocks to lung


def sample_grid(volume: Volume, box: Box, step_mm: float) -> FloatArray:
    """Return the mean HU `[z, y, x]` in cubic cells from `box.low`; NaN outside the scan."""
    counts = np.maximum(np.rint(np.divide(box.widths, step_mm)), 1).astype(int)
    box = Box(box.low, box.low + counts * step_mm)
    if not box.compute_intersection_mm3(volume.bounds):
        return np.full(counts[::-1], np.nan, np.float32)
    factor = 2 if step_mm >= 2 * volume.spacing.min() else 1
    try:
        samples = sample_box(volume, box, factor * counts[::-1])
    except ValueError:  # it touches only the bounds of an oblique scan
        return np.full(counts[::-1], np.nan, np.float32)
    offsets = np.ndindex(factor, factor, factor)
    total = sum(samples[z::factor, y::factor, x::factor] for z, y, x in offsets)
    return np.asarray(total / factor**3)


def sample_pair(
    volume: Volume, other: Volume, box: Box, step_mm: float
) -> tuple[FloatArray, FloatArray]:
    """Sample two aligned scans, and blur the one with thinner slices to the other's thickness."""
    grids = [sample_grid(scan, box, step_mm) for scan in (volume, other)]
    thickness_mm = [max(get_slice_step_mm(scan), step_mm) for scan in (volume, other)]
    sigma = np.sqrt(abs(thickness_mm[0] ** 2 - thickness_mm[1] ** 2) / 6) / step_mm
    if sigma > 0.4:
        thinner = grids[int(np.argmin(thickness_mm))]
        is_known = np.isfinite(thinner)
        sums = ndimage.gaussian_filter1d(np.where(is_known, thinner, 0), sigma, axis=0)
        weights = ndimage.gaussian_filter1d(is_known.astype(np.float32), sigma, axis=0)
        np.divide(sums, weights, out=thinner, where=is_known)
    return grids[0], grids[1]


def get_slice_step_mm(volume: Volume) -> float:
    """Return the extent of one voxel along the patient's long axis."""
    return float(np.abs(volume.affine[2, :3]).max())


def refine_alignment(volume: Volume, other: Volume, initial: Alignment, level: Level) -> Alignment:
    """Return `initial` corrected by the blocks of `level`, or unchanged if none can be matched."""
    margin_cells = level.search_cells + _BLOCK_CELLS // 2
    box = level.region.padded(margin_cells * level.step_mm)
    grids = sample_pair(volume, initial.pull_back(other), box, level.step_mm)
    fixed, moving = (np.clip(grid, *level.window_hu) for grid in grids)
    centres = _select_blocks(fixed, moving, box, level)
    if len(centres) < _MIN_BLOCK_COUNT:
        return Alignment(initial.matrix)
    moving = np.nan_to_num(moving, nan=level.window_hu[0])
    matches = np.array([_match_block(fixed, moving, c, level.search_cells) for c in centres])
    points_mm = _convert_cells_to_mm(centres, box, level.step_mm)
    shifts_mm, is_matched = matches[:, 2::-1] * level.step_mm, matches[:, 3] >= _MIN_CORRELATION
    if is_matched.sum() < _MIN_BLOCK_COUNT:
        return Alignment(initial.matrix, 0.0)
    correction, inlier_count = _fit_affine(points_mm[is_matched], shifts_mm[is_matched], level)
    return Alignment(initial.matrix @ correction, inlier_count / len(centres))


def _convert_cells_to_mm(cells: np.ndarray, box: Box, step_mm: float) -> FloatArray:
    return np.asarray(box.low + (cells[:, ::-1] + 0.5) * step_mm)


def _select_blocks(fixed: FloatArray, moving: FloatArray, box: Box, level: Level) -> np.ndarray:
    """Return the centre cells of blocks that both scans cover and that have structure."""
    margin = level.search_cells + _BLOCK_CELLS // 2
    if min(fixed.shape) <= 2 * margin:
        return np.empty((0, 3), int)
    stride = max(2, round(np.cbrt(np.prod(np.subtract(fixed.shape, 2 * margin)) / 600)))
    axes = [np.arange(margin, size - margin, stride) for size in fixed.shape]
    cells = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 3)
    windows = np.lib.stride_tricks.sliding_window_view(fixed, (_BLOCK_CELLS,) * 3)
    blocks = windows[*(cells - _BLOCK_CELLS // 2).T]
    flat = blocks.reshape(len(cells), -1)
    is_usable = (flat.std(axis=1) >= _MIN_BLOCK_STD_HU) & np.isfinite(moving[*cells.T])
    is_usable &= np.median(flat, axis=1) <= level.max_median_hu
    if level.excluded:
        points_mm = _convert_cells_to_mm(cells, box, level.step_mm)
        radii_mm = np.divide(level.excluded.widths, 2)
        is_usable &= np.linalg.norm((points_mm - level.excluded.centre) / radii_mm, axis=1) > 1
    # A block that is flat along one direction, such as a piece of pleura, could slide along it.
    gradients = np.stack(np.gradient(blocks[is_usable], axis=(1, 2, 3)), axis=1)
    gradients = gradients.reshape(len(gradients), 3, _BLOCK_CELLS**3)
    cornerness = np.linalg.eigvalsh(gradients @ gradients.transpose(0, 2, 1))[:, 0]
    ranked = cells[is_usable][np.argsort(-cornerness, kind="stable")]
    best = ranked[: max(_MAX_BLOCK_COUNT, len(ranked) // 2)]
    return np.asarray(best[:: max(1, -(-len(best) // _MAX_BLOCK_COUNT))])


def _match_block(
    fixed: FloatArray, moving: FloatArray, centre: np.ndarray, search_cells: int
) -> list[float]:
    """Return the block's shift in cells along z, y and x, and its correlation there."""

    def cut(grid: FloatArray, radius: int) -> FloatArray:
        return grid[tuple(slice(index - radius, index + radius + 1) for index in centre)]

    radius = _BLOCK_CELLS // 2
    scores = correlate_template(cut(moving, radius + search_cells), cut(fixed, radius))
    return [*(find_peak(scores) - search_cells), float(scores.max())]


def correlate_template(window: FloatArray, template: FloatArray) -> FloatArray:
    """Return the normalised cross-correlation at each offset of `template` within `window`.

    It is 0 where either is constant. For a block, direct sums are ten times as fast as an FFT.
    """
    window, template = (np.array(a, np.float64, order="C") for a in (window, template))
    window -= window.mean()
    template -= template.mean()
    covariances = _correlate_valid(window, template)
    valid = tuple(
        slice(n // 2, n // 2 + m) for n, m in zip(template.shape, covariances.shape, strict=True)
    )
    means, mean_squares = (
        ndimage.uniform_filter(values, template.shape)[valid] for values in (window, window**2)
    )
    variances = np.maximum(mean_squares - means**2, 0)
    norms = np.sqrt(variances * template.size * np.sum(template**2))
    is_varied = (variances > _MIN_VARIANCE) & (norms > 0)
    return np.asarray(np.divide(covariances, norms, out=np.zeros_like(norms), where=is_varied))


@njit(cache=True, nogil=True)
def _correlate_valid(window: FloatArray, template: FloatArray) -> FloatArray:
    """Each template cell adds a shifted run of the flattened window, which vectorises."""
    depth, height, width = window.shape
    counts = depth - template.shape[0] + 1, height - template.shape[1] + 1
    values, sums = window.ravel(), np.zeros(window.size)
    length = (counts[1] - 1) * width + width - template.shape[2] + 1
    for plane in range(counts[0]):
        run = sums[plane * height * width :][:length]
        for (z, y, x), weight in np.ndenumerate(template):
            shifted = values[((plane + z) * height + y) * width + x :]
            for index in range(length):
                run[index] += weight * shifted[index]
    return sums.reshape(window.shape)[: counts[0], : counts[1], : width - template.shape[2] + 1]


def find_peak(scores: FloatArray) -> FloatArray:
    """Return the fractional index of the maximum, by a parabola along each axis."""
    peak = np.array(np.unravel_index(scores.argmax(), scores.shape))
    position = peak.astype(np.float64)
    for axis, step in enumerate(np.eye(3, dtype=int)):
        if 0 < peak[axis] < scores.shape[axis] - 1:
            before, at, after = (scores[*(peak + sign * step)] for sign in (-1, 0, 1))
            position[axis] += (before - after) / (2 * (before - 2 * at + after) - 1e-9)
    return position


def _fit_affine(
    points_mm: FloatArray, shifts_mm: FloatArray, level: Level
) -> tuple[FloatArray, int]:
    """Fit `shifts_mm` robustly, starting from their mode. Return the matrix and inlier count."""
    centre_mm, scale_mm = np.array(level.region.centre), max(level.region.widths) / 2
    design = np.column_stack([(points_mm - centre_mm) / scale_mm, np.ones(len(points_mm))])
    distances = np.linalg.norm(shifts_mm[:, None] - shifts_mm, axis=2) / level.step_mm
    residuals = distances[np.exp(-((distances / 2) ** 2)).sum(axis=1).argmax()]
    ridge = np.diag([_STIFFNESS] * 3 + [1e-6])
    for cutoff in np.linspace(4, 2, _FIT_ITERATIONS):
        weighted = design.T * np.maximum(1 - (residuals / cutoff) ** 2, 0) ** 2  # Tukey's biweight
        coefficients = np.linalg.solve(weighted @ design + ridge, weighted @ shifts_mm)
        residuals = np.linalg.norm(design @ coefficients - shifts_mm, axis=1) / level.step_mm
    matrix, linear = np.eye(4), coefficients[:3].T / scale_mm
    matrix[:3, :3] += linear
    matrix[:3, 3] = coefficients[3] - linear @ centre_mm
    return matrix, int((residuals < 1.25).sum())
