"""Samples the displayed plane through a case, and maps its CT and PET values to colours."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import ceil, cos, radians
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dicomnode.models import Case
from dicomnode.rendering.outline import trace_outline
from retrieval.errors import InputError
from retrieval.geometry import Box, Volume

_MAX_FIELD_OF_VIEW_MM = 700.0  # the widest field of view of a CT scanner
_MIN_AXIAL_COSINE = cos(radians(35))  # gantries tilt up to 30°
_MAX_SNAP_MM = 5.0  # half the thickest slice in use
_MAX_MARK_DEPTH_MM = 1.0  # a mark that spans more depth was drawn in another plane

# The side letters (left, right, top, bottom) of each view, and its rightward and downward axes.
_VIEWS = {
    "RLAP": np.array([(1.0, 0, 0), (0, 1, 0)]),
    "RLHF": np.array([(1.0, 0, 0), (0, 0, -1)]),
    "APHF": np.array([(0.0, 1, 0), (0, 0, -1)]),
}


def get_display_region(case: Case) -> Box:
    """Return the region, in patient mm, that drawing `case` reads: the axial plane through it."""
    return Box(case.centre, case.centre).padded((_MAX_FIELD_OF_VIEW_MM, _MAX_FIELD_OF_VIEW_MM, 0))


@dataclass(frozen=True)
class FieldOfView:
    """A square in a scene's plane. Its centre is in mm right of and below the case's centre."""

    width_mm: float
    right_mm: float = 0.0
    down_mm: float = 0.0


@dataclass(frozen=True, eq=False)
class Scene:
    """A case with its CT in HU and, if it has one, its PET in SUVbw. Both may be crops.

    The plane is the CT's own slice if that is nearly axial or the only one; any other scan is
    reformatted to axial. The view follows radiological convention, whatever the storage order.
    """

    ct: Volume
    suv: Volume | None
    case: Case

    @cached_property
    def _normal(self) -> NDArray[np.float64]:
        normal = np.cross(self.ct.affine[:3, 1], self.ct.affine[:3, 2])
        normal /= np.linalg.norm(normal)
        uses_slice_plane = abs(normal[2]) >= _MIN_AXIAL_COSINE or len(self.ct.voxels) == 1
        return np.asarray(normal) if uses_slice_plane else np.array([0.0, 0, 1])

    @cached_property
    def side_letters(self) -> str:
        """The orientation letters at the image's left, right, top and bottom."""
        return max(_VIEWS, key=lambda sides: abs(np.cross(*_VIEWS[sides]) @ self._normal))

    @cached_property
    def _axes(self) -> NDArray[np.float64]:
        """Rows: the unit vectors to the image's right, to its bottom and out of its plane."""
        right, down = _VIEWS[self.side_letters]
        normal = self._normal * np.sign(np.cross(right, down) @ self._normal)
        right = right - (right @ normal) * normal
        right /= np.linalg.norm(right)
        return np.array([right, np.cross(normal, right), normal])

    @property
    def lesion_size_mm(self) -> tuple[float, float]:
        """The lesion's width and height in the plane; zero if the case has no box."""
        widths = self.case.box.widths if self.case.box else (0, 0, 0)
        width, height, _ = np.linalg.norm(self._axes * widths, axis=1)
        return float(width), float(height)

    @cached_property
    def _origin_mm(self) -> NDArray[np.float64]:
        """The case's centre, moved onto the marked slice if `ct` is that slice alone."""
        centre_mm = np.array(self.case.centre)
        if self.case.kind != "lesion" or not self.case.marked_image or len(self.ct.voxels) > 1:
            return centre_mm
        depth_mm = float((self.ct.to_mm((0, 0, 0)) - centre_mm) @ self._normal)
        return np.asarray(centre_mm + depth_mm * self._normal)

    @cached_property
    def _depth_mm(self) -> float:
        """The depth of the displayed CT slice, relative to the origin."""
        return _get_nearest_slice_depth_mm(self._align_to_plane(self.ct))

    @cached_property
    def outline_paths(self) -> list[NDArray[np.float64]]:
        """The outline's contours in the plane, in mm right of and below the case's centre."""
        if self.case.kind != "lesion" or self.case.outline is None:
            return []
        origin_mm = self._origin_mm + self._depth_mm * self._axes[2]
        contours = trace_outline(self.case.outline.to_volume(), origin_mm, self._axes[:2])
        return [(contour - origin_mm) @ self._axes[:2].T for contour in contours]

    @cached_property
    def mark_paths(self) -> list[NDArray[np.float64]]:
        """The figures that were drawn on this slice, in the coordinates of `outline_paths`."""
        lines = self.case.mark_lines if self.case.kind == "lesion" else ()
        paths = [(np.array(line) - self._origin_mm) @ self._axes.T for line in lines]
        max_offset_mm = float(np.abs(self._normal @ self.ct.affine[:3, :3]).max()) / 2 + 0.01
        return [
            path[:, :2]
            for path in paths
            if np.ptp(path[:, 2]) <= _MAX_MARK_DEPTH_MM
            and abs(path[:, 2].mean() - self._depth_mm) <= max_offset_mm
        ]

    @cached_property
    def full_view(self) -> FieldOfView:
        """The field of view that covers the CT's whole extent in the plane."""
        bounds = self._align_to_plane(self.ct).bounds
        width_mm = min(max(bounds.widths[:2]), 2 * _MAX_FIELD_OF_VIEW_MM)
        return FieldOfView(width_mm, *bounds.centre[:2])

    def sample_plane(self, volume: Volume, view: FieldOfView, max_px: int) -> NDArray[np.float32]:
        """Return `volume` within `view` as `[row, column]`; NaN outside the scan.

        Each side has two samples per voxel, which loses no visible detail, up to `max_px`.
        """
        from retrieval.lesion.sampling import sample_box

        aligned = self._align_to_plane(volume)
        size_px = min(max_px, max(ceil(2 * view.width_mm / volume.spacing.min()), 64))
        centre = (view.right_mm, view.down_mm, _get_nearest_slice_depth_mm(aligned))
        box = Box(centre, centre).padded((view.width_mm / 2, view.width_mm / 2, 0))
        try:
            return np.asarray(sample_box(aligned, box, (1, size_px, size_px))[0])
        except InputError:  # the volume does not intersect the view
            return np.full((size_px, size_px), np.nan, dtype=np.float32)

    def _align_to_plane(self, volume: Volume) -> Volume:
        """Return `volume` in the coordinates of the plane's axes, with the case at the origin."""
        transform = np.eye(4)
        transform[:3] = np.column_stack([self._axes, -self._axes @ self._origin_mm])
        return Volume(volume.voxels, transform @ volume.affine)


def _get_nearest_slice_depth_mm(aligned: Volume) -> float:
    """Return the depth of the slice nearest the origin, so that no two slices are blended."""
    depth_steps = aligned.affine[2, :3]
    axis = int(np.argmax(abs(depth_steps) / aligned.spacing))
    index = aligned.to_indices((0, 0, 0))[axis]
    nearest = np.clip(np.rint(index), 0, aligned.voxels.shape[axis] - 1)
    depth_mm = float((nearest - index) * depth_steps[axis])
    return depth_mm if abs(depth_mm) <= _MAX_SNAP_MM else 0.0


MAX_DISPLAY_SUV = 10.0
"""PET is coloured from 0 to this SUVbw in every image, so that any two are comparable."""

_CHEST_WIDTH_MM = 340.0
_BONE_HU = 250
_LUNG_MARGIN_MM, _MIN_LUNG_FRACTION = 10.0, 0.1  # the lung window needs this much lung nearby


@dataclass(frozen=True)
class CtWindow:
    name: str
    level_hu: float
    width_hu: float


LUNG_WINDOW = CtWindow("Lung", -600, 1500)
SOFT_TISSUE_WINDOW = CtWindow("Soft tissue", 40, 400)
LIVER_WINDOW = CtWindow("Liver", 70, 250)
BONE_WINDOW = CtWindow("Bone", 400, 1800)
BRAIN_WINDOW = CtWindow("Brain", 40, 100)
_WINDOWS_BY_SITE = {"liver": LIVER_WINDOW, "bone": BONE_WINDOW, "brain": BRAIN_WINDOW}

# Hot metal: red, green, blue and opacity at fractions of `MAX_DISPLAY_SUV`. Background is clear,
# and the CT shows through even the hottest focus.
_PET_COLOUR_STOPS = {
    0.00: (90, 0, 0, 0),
    0.08: (120, 0, 0, 0),
    0.25: (220, 30, 0, 120),
    0.50: (255, 120, 0, 170),
    0.80: (255, 220, 30, 190),
    1.00: (255, 255, 170, 195),
}
_CHANNELS = zip(*_PET_COLOUR_STOPS.values(), strict=True)
PET_PALETTE = np.column_stack(
    [np.interp(np.linspace(0, 1, 256), list(_PET_COLOUR_STOPS), channel) for channel in _CHANNELS]
).astype(np.uint8)


@dataclass(frozen=True)
class Display:
    """A CT window and a field-of-view width. Images that share both are visually comparable."""

    window: CtWindow
    width_mm: float


def choose_display(scene: Scene, *others: Scene) -> Display:
    """Return the display for `scene`, widened only if a lesion in `others` would not fit."""
    if scene.case.box is None:
        return Display(SOFT_TISSUE_WINDOW, _CHEST_WIDTH_MM)
    widths_mm = [1.25 * max(other.lesion_size_mm) for other in others]
    widths_mm += [2.2 * float(np.abs(path).max()) for path in scene.mark_paths]
    width_mm = max([1.6 * max(scene.lesion_size_mm) + 32, *widths_mm])
    return Display(_choose_window(scene, scene.case.box), width_mm)


def _choose_window(scene: Scene, box: Box) -> CtWindow:
    from retrieval.lesion.lung import AERATED_HU, is_in_lung

    if scene.case.site == "lung":
        # The lymph nodes of a lung cancer have this site too; the lung window would saturate them.
        view = FieldOfView(max(scene.lesion_size_mm) + 2 * _LUNG_MARGIN_MM)
        nearby_hu = scene.sample_plane(scene.ct, view, 32)
        if np.sum(nearby_hu < AERATED_HU) >= _MIN_LUNG_FRACTION * np.isfinite(nearby_hu).sum():
            return LUNG_WINDOW
    if scene.case.site in _WINDOWS_BY_SITE:
        return _WINDOWS_BY_SITE[scene.case.site]
    with suppress(InputError):  # a scan that misses the box is drawn blank, in any window
        if is_in_lung(scene.ct, box):
            return LUNG_WINDOW
    lesion_hu = scene.sample_plane(scene.ct, FieldOfView(min(scene.lesion_size_mm)), 16)
    return BONE_WINDOW if np.mean(lesion_hu > _BONE_HU) > 0.5 else SOFT_TISSUE_WINDOW


def apply_window(hu: NDArray[Any], window: CtWindow) -> Image.Image:
    """Return `hu`, indexed `[row, column]`, as an 8-bit greyscale image in `window`."""
    return _to_8_bit((hu - window.level_hu) / window.width_hu + 0.5)


def overlay_pet(image: Image.Image, suv: NDArray[Any]) -> None:
    """Blend `suv` (SUVbw, `[row, column]`) into the RGB `image` in place, scaled to its size."""
    overlay = _to_8_bit(suv / MAX_DISPLAY_SUV).resize(image.size, Image.Resampling.BICUBIC)
    overlay.putpalette(PET_PALETTE.tobytes(), "RGBA")
    overlay = overlay.convert("RGBA")
    image.paste(overlay, mask=overlay)


def render_plane(scene: Scene, view: FieldOfView, window: CtWindow, size_px: int) -> Image.Image:
    """Return `view` of the scene's plane in RGB, `size_px` a side, with PET and no annotations."""
    image = apply_window(scene.sample_plane(scene.ct, view, size_px), window)
    image = image.resize((size_px, size_px), Image.Resampling.BICUBIC).convert("RGB")
    if scene.suv is not None:
        overlay_pet(image, scene.sample_plane(scene.suv, view, size_px))
    return image


def _to_8_bit(fractions: NDArray[Any]) -> Image.Image:
    """Map `fractions` from 0 to 1 to 8-bit levels. NaN (outside the scan) becomes 0."""
    return Image.fromarray((np.fmin(np.fmax(fractions, 0), 1) * 255 + 0.5).astype(np.uint8))
