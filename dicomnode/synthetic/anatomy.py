"""A schematic adult from the neck to the kidneys, painted one axial slice at a time.

Lengths are patient mm for a body of average size, with the carina at z = 0.
"""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw

from retrieval.geometry import Point, build_grid_affine

_SUPERSAMPLING = 2  # anti-aliases the edges of shapes
_ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])


@dataclass(frozen=True)
class AxialGrid:
    """Axial voxels around `centre_mm`, with `shape` as slices, rows and columns."""

    centre_mm: tuple[float, float, float]
    shape: tuple[int, int, int]
    slice_mm: float
    pixel_mm: float

    @property
    def affine(self) -> NDArray[np.float64]:
        step_mm = self.slice_mm, self.pixel_mm, self.pixel_mm
        return build_grid_affine(self.centre_mm, step_mm, self.shape)

    @property
    def slice_positions_mm(self) -> NDArray[np.float64]:
        return np.asarray(self.affine[2, 3] + self.slice_mm * np.arange(self.shape[0]))


class Canvas:
    """One slice of a grid. Points are (x, y) in mm, and are first multiplied by `scale`."""

    def __init__(self, grid: AxialGrid, scale: NDArray[np.float64], background: float) -> None:
        self.thickness_mm = grid.slice_mm
        _, rows, columns = grid.shape
        self._image = Image.new("F", (columns * _SUPERSAMPLING, rows * _SUPERSAMPLING), background)
        self._draw = ImageDraw.Draw(self._image)
        self._px_per_mm = _SUPERSAMPLING / grid.pixel_mm
        self._scale = scale * self._px_per_mm
        self._origin = np.divide(self._image.size, 2)
        self._origin -= np.multiply(grid.centre_mm[:2], self._px_per_mm)

    def draw_polygon(self, points_mm: ArrayLike, value: float) -> None:
        self._draw.polygon(self._to_px(points_mm), value)

    def draw_ellipse(
        self, centre_mm: ArrayLike, half_mm: ArrayLike, value: float, degrees: float = 0
    ) -> None:
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        self.draw_polygon((_CIRCLE * half_mm) @ [(cos, sin), (-sin, cos)] + centre_mm, value)

    def draw_tubes(self, paths_mm: ArrayLike, radius_mm: float, value: float) -> None:
        """Paint lines with round ends. `paths_mm` has shape (paths, points, 2)."""
        radius = radius_mm * self._px_per_mm
        for path in self._to_px(paths_mm):
            self._draw.line(path, value, max(round(2 * radius), 1))
            for index in range(0, len(path), 2):
                self._draw.circle(path[index : index + 2], max(radius - 0.5, 0.5), value)

    def paste_inside(self, outline_mm: ArrayLike, other: Canvas) -> None:
        """Copy `other` into the polygon `outline_mm`."""
        mask = Image.new("1", self._image.size)
        ImageDraw.Draw(mask).polygon(self._to_px(outline_mm), 1)
        self._image.paste(other._image, mask=mask)

    def replace_value(self, value: float, other: Canvas) -> None:
        """Copy `other` into the pixels that equal `value`."""
        self._image.paste(other._image, mask=Image.fromarray(np.asarray(self._image) == value))

    def to_array(self) -> NDArray[np.float32]:
        return np.asarray(self._image.reduce(_SUPERSAMPLING))

    def _to_px(self, points_mm: ArrayLike) -> Any:
        """Turn points, shape (..., n, 2), into lists of x, y, x, y... as Pillow takes them."""
        points = np.asarray(points_mm) * self._scale + self._origin
        return points.reshape(*points.shape[:-2], -1).tolist()


_BRANCH_DEVIATION = 0.5  # how far a branch turns from its parent
_BRANCH_LENGTH_RATIO, _BRANCH_RADIUS_RATIO = 0.8, 0.74


@dataclass(frozen=True, eq=False)
class VesselTree:
    """Straight segments: `starts` and `steps` have shape (n, 3), in mm."""

    starts: NDArray[np.float64]
    steps: NDArray[np.float64]
    radii_mm: NDArray[np.float64]

    @classmethod
    def generate(
        cls,
        seed: int,
        roots: ArrayLike,
        trunks: int,
        levels: int,
        length_mm: float,
        radius_mm: float,
    ) -> Self:
        """Grow `trunks` binary trees, each `levels` deep, outwards from each of `roots`."""
        rng = np.random.default_rng(seed)
        starts = np.repeat(roots, trunks, axis=0)
        directions = rng.normal(size=starts.shape)
        directions[:, 0] = np.copysign(directions[:, 0], starts[:, 0])  # away from the midline
        segments = []
        for level in range(levels):
            directions /= np.linalg.norm(directions, axis=1, keepdims=True)
            steps = directions * rng.uniform(0.6, 1.3, (len(starts), 1))
            steps *= length_mm * _BRANCH_LENGTH_RATIO**level
            radii_mm = np.full(len(starts), radius_mm * _BRANCH_RADIUS_RATIO**level)
            segments.append((starts, steps, radii_mm))
            deviations = rng.normal(0, _BRANCH_DEVIATION, starts.shape)
            starts = np.tile(starts + steps, (2, 1))
            directions = np.concatenate([directions + deviations, directions - deviations])
        return cls(*map(np.concatenate, zip(*segments, strict=True)))

    def paint_slice(self, canvas: Canvas, z_mm: float, background: float, value: float) -> None:
        """Paint what lies within the slice. A vessel thinner than the slice is fainter."""
        extent_mm = (canvas.thickness_mm + self.radii_mm[:, None]) / 2 * (-1, 1)
        fractions = np.clip((z_mm + extent_mm - self.starts[:, 2:]) / self.steps[:, 2:], 0, 1)
        inside = fractions[:, 0] != fractions[:, 1]
        offsets = fractions[inside, :, None] * self.steps[inside, None, :2]
        paths = self.starts[inside, None, :2] + offsets
        radii_mm = self.radii_mm[inside]
        for radius_mm in np.unique(radii_mm).tolist():
            contrast = min(1.7 * radius_mm / canvas.thickness_mm, 1) * (value - background)
            canvas.draw_tubes(paths[radii_mm == radius_mm], radius_mm, background + contrast)


class Tissue(Enum):
    """Each has a density in HU, in the portal venous phase, and an FDG uptake in SUVbw."""

    AIR = (-1000, 0.0)
    LUNG = (-850, 0.45)
    FAT = (-100, 0.3)
    FLUID = (10, 0.6)
    MUSCLE = (50, 0.7)
    MYOCARDIUM = (90, 2.0)
    SPLEEN = (120, 1.9)
    LIVER = (110, 2.3)
    KIDNEY = (175, 3.2)
    BLOOD = (170, 1.6)
    MARROW = (150, 1.2)
    BONE = (750, 0.6)


type _TissueValues = dict[Tissue, float]

T = Tissue
_APEX_Z, _WIDEST_Z, _DOME_Z = 112.0, -60.0, -98.0
_CAVITY_MM = (132.0, 90.0)  # half its width and depth
_CHEST_MM = (-130, -90, -140), (130, 90, 105)
_BOTH_SIDES = np.array([[(-1, 1)], [(1, 1)]])
_RIB_STEP_MM, _RIB_DROP_MM = 25.0, 85.0

# Ellipsoids (centre, half-axes, rotation in degrees), painted in order inside the rib cage.
type _Ellipsoid = tuple[Tissue, Point, Point, float]
_LIVER: list[_Ellipsoid] = [
    (T.FAT, (-55, 0, -200), (112, 125, 104), 0),
    (T.FAT, (62, 0, -215), (108, 125, 100), 0),
    (T.LIVER, (-78, 2, -190), (66, 92, 92), 8),
    (T.LIVER, (-10, -52, -165), (80, 34, 50), -12),
]
_ORGANS: list[_Ellipsoid] = [
    (T.SPLEEN, (98, 44, -180), (46, 24, 58), -52),
    (T.MUSCLE, (58, -10, -175), (36, 29, 50), -30),  # stomach
    (T.FLUID, (58, -10, -175), (31, 24, 45), -30),
    (T.AIR, (61, -24, -170), (18, 7, 30), -8),
    (T.KIDNEY, (-58, 54, -265), (27, 22, 52), 30),
    (T.KIDNEY, (60, 54, -258), (27, 22, 52), -30),
    (T.FAT, (0, -12, 20), (27, 74, 190), 0),  # mediastinum
    (T.FAT, (2, -30, -10), (42, 40, 75), 0),
    (T.FAT, (16, -32, -74), (69, 50, 56), -25),
    (T.MYOCARDIUM, (16, -32, -74), (65, 46, 52), -25),
    (T.BLOOD, (42, -32, -80), (27, 17, 27), -42),  # ventricles and atria
    (T.BLOOD, (10, -58, -78), (28, 14, 30), -15),
    (T.BLOOD, (-26, -26, -72), (18, 22, 32), 0),
    (T.BLOOD, (6, -4, -52), (28, 15, 22), 0),
    (T.BLOOD, (-9, -42, -8), (15, 15, 58), 0),  # ascending aorta and arch
    (T.BLOOD, (9, -8, 34), (46, 14, 17), 64),
    (T.BLOOD, (22, -36, -14), (14, 19, 28), 0),  # pulmonary trunk and arteries
    (T.BLOOD, (-18, -14, -16), (36, 9, 11), -10),
    (T.BLOOD, (36, -6, -6), (28, 10, 11), 50),
    (T.BLOOD, (-30, -27, 25), (8, 10, 80), 0),  # venae cavae
    (T.BLOOD, (-24, 14, -190), (12, 10, 110), 0),
    (T.BLOOD, (4, -26, 85), (6, 6, 55), 0),  # arteries to the neck
    (T.BLOOD, (19, -10, 85), (5, 5, 55), 0),
    (T.FAT, (14, 36, -130), (27, 26, 185), 0),
    (T.BLOOD, (23, 30, -130), (12, 12, 175), 0),  # descending aorta
    (T.MUSCLE, (3, 21, 0), (7, 5, 160), 0),  # oesophagus
]
_MUSCLES: list[_Ellipsoid] = [
    (T.MUSCLE, (66, -88, 50), (62, 13, 110), 10),  # pectoral
    (T.MUSCLE, (104, 70, 50), (58, 21, 120), -40),  # around the scapula
    (T.BONE, (106, 73, 50), (44, 2.5, 85), -40),
    (T.MUSCLE, (27, 90, -80), (25, 15, 400), 0),  # beside the spine
]


@dataclass(frozen=True)
class Phantom:
    """One synthetic body. `seed` determines its size and the course of its vessels."""

    seed: int

    @cached_property
    def scale(self) -> NDArray[np.float64]:
        """The width and depth relative to the average size."""
        return np.random.default_rng(self.seed).uniform(0.9, 1.03, 2)

    @cached_property
    def _lung_vessels(self) -> list[VesselTree]:
        """Small branches throughout the lungs, then the trees that spread from the hila."""
        roots = np.random.default_rng(self.seed).uniform(*_CHEST_MM, (2600, 3))
        hila = [(side * 38.0, 4.0, -16.0) for side in (-1, 1)]
        return [
            VesselTree.generate(self.seed, roots, trunks=1, levels=2, length_mm=7, radius_mm=0.62),
            VesselTree.generate(self.seed, hila, trunks=11, levels=6, length_mm=26, radius_mm=2.3),
        ]

    @cached_property
    def _liver_vessels(self) -> VesselTree:
        porta = [(-48.0, -8.0, -180.0)]
        return VesselTree.generate(
            self.seed, porta, trunks=8, levels=5, length_mm=30, radius_mm=3.2
        )

    def paint_slice(self, grid: AxialGrid, z_mm: float, *, pet: bool) -> NDArray[np.float32]:
        """Return the unblurred slice `[row, column]` at `z_mm`, in HU or, with `pet`, in SUVbw."""
        values = {tissue: float(tissue.value[pet]) for tissue in Tissue}
        below_apex = np.clip((_APEX_Z - z_mm) / (_APEX_Z - _WIDEST_Z), 0, 1)
        cavity_scale = float(below_apex * (2 - below_apex)) ** 0.36
        cavity = np.multiply(_CAVITY_MM, cavity_scale)

        canvas = Canvas(grid, self.scale, values[T.AIR])
        canvas.draw_polygon(_compute_outline((168, 116), indentation=0.03), values[T.FAT])
        canvas.draw_polygon(_compute_outline(np.maximum(cavity + 13, (118, 84))), values[T.MUSCLE])
        for side in (-1, 1):
            _paint_ellipsoids(canvas, _MUSCLES, z_mm, values, side)

        cavity_canvas = Canvas(grid, self.scale, values[T.LUNG])
        if not pet:
            for vessels in self._lung_vessels:
                vessels.paint_slice(cavity_canvas, z_mm, values[T.LUNG], values[T.MUSCLE])
        _paint_ellipsoids(cavity_canvas, _LIVER, z_mm, values)
        if not pet and z_mm < _DOME_Z:
            liver = Canvas(grid, self.scale, values[T.LIVER])
            self._liver_vessels.paint_slice(liver, z_mm, values[T.LIVER], values[T.BLOOD])
            cavity_canvas.replace_value(values[T.LIVER], liver)
        _paint_ellipsoids(cavity_canvas, _ORGANS, z_mm, values)
        _paint_airways(cavity_canvas, z_mm, values)
        canvas.paste_inside(_compute_outline(cavity, indentation=0.12), cavity_canvas)

        _paint_ribs(canvas, _compute_outline(cavity + 5, indentation=0.12), z_mm, values)
        _paint_spine(canvas, z_mm, values)
        return canvas.to_array()


def _compute_outline(half_mm: ArrayLike, indentation: float = 0.0) -> NDArray[np.float64]:
    """Return a closed superellipse that starts posteriorly, indented at the front and back."""
    angles = np.linspace(0, 2 * np.pi, 181)
    unit = np.column_stack([np.sin(angles), np.cos(angles)])
    points = unit / np.linalg.norm(unit, ord=2.5, axis=1, keepdims=True)
    points[:, 1] *= 1 - indentation * np.exp(-((points[:, 0] / 0.25) ** 2))
    points[:, 0] *= 1 + 0.07 * points[:, 1]  # wider behind
    return np.asarray(points * half_mm)


def _paint_ellipsoids(
    canvas: Canvas, ellipsoids: list[_Ellipsoid], z_mm: float, values: _TissueValues, side: int = 1
) -> None:
    for tissue, (x, y, z), (a, b, c), degrees in ellipsoids:
        if abs(z_mm - z) < c:
            fraction = (1 - ((z_mm - z) / c) ** 2) ** 0.4  # a little fuller than an ellipsoid
            half_mm = a * fraction, b * fraction
            canvas.draw_ellipse((side * x, y), half_mm, values[tissue], side * degrees)


def _paint_airways(canvas: Canvas, z_mm: float, values: _TissueValues) -> None:
    if z_mm > -38:
        offset_mm = max(-z_mm, 0) * 1.2
        radius_mm = 8.5 - offset_mm / 10
        for tissue, wall_mm in ((T.MUSCLE, 1.8), (T.AIR, 0)):
            for side in (-1, 1):
                half_mm = (radius_mm + wall_mm + offset_mm / 12, radius_mm + wall_mm)
                centre_mm = (side * offset_mm - 4, 5 + offset_mm / 6)
                canvas.draw_ellipse(centre_mm, half_mm, values[tissue])


def _paint_ribs(
    canvas: Canvas, path: NDArray[np.float64], z_mm: float, values: _TissueValues
) -> None:
    """Paint where the slice cuts the ribs, which fall from the spine towards the front."""
    arc_fraction = np.linspace(0, 1, len(path) // 2 + 1)
    phase = (z_mm + _RIB_DROP_MM * arc_fraction) / _RIB_STEP_MM
    is_in_slice = (phase % 1 < 0.42) & (arc_fraction > 0.05) & (arc_fraction < 0.86)
    for rib in np.unique(phase[is_in_slice] // 1):
        arc = path[: len(arc_fraction)][is_in_slice & (phase // 1 == rib)]
        canvas.draw_tubes(arc * _BOTH_SIDES, 4.0, values[T.BONE])
        canvas.draw_tubes(arc * _BOTH_SIDES, 2.2, values[T.MARROW])
    if -120 < z_mm < 80:
        for tissue, half_mm in ((T.BONE, (15, 6)), (T.MARROW, (13.4, 4.4))):
            canvas.draw_ellipse((0, path[len(path) // 2, 1] - 2), half_mm, values[tissue])


def _paint_spine(canvas: Canvas, z_mm: float, values: _TissueValues) -> None:
    canvas.draw_ellipse((0, 64), (22, 32), values[T.FAT])
    for tissue, inset_mm in ((T.BONE, 0.0), (T.MARROW, 1.6)):
        canvas.draw_ellipse((0, 51), (18 - inset_mm, 16 - inset_mm), values[tissue])
        arch = _BOTH_SIDES * [(11, 62), (12, 77), (0, 86), (0, 100)]
        canvas.draw_tubes(arch, 3.4 - inset_mm, values[tissue])
        if z_mm % _RIB_STEP_MM < 14:  # the transverse processes
            canvas.draw_tubes(_BOTH_SIDES * [(12, 77), (28, 88)], 3.8 - inset_mm, values[tissue])
    canvas.draw_ellipse((0, 73), (8, 8), values[T.FLUID])
