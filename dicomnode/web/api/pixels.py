"""The API's pixel operations: rendering a case, loading a slice and growing a mark.

They run in worker processes, so this module imports no web framework.
"""

from io import BytesIO
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.imaging.volume import load_slice, load_volume
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.models import Case
from dicomnode.rendering.display import Display, Scene, choose_display
from dicomnode.rendering.panel import draw_panel
from dicomnode.rendering.strip import choose_strip_display
from dicomnode.search.answer_objects import RenderInput
from retrieval.errors import InputError
from retrieval.geometry import Box, Volume

MIN_CLICK_HU = -750.0  # mean around a click: room air and normal lung are darker
MIN_DRAWN_HU = -880.0  # 99th percentile around a line or box: only room air and gas are darker

_MARGIN_MM = (2.0, 2.0, 0.5)
_CLICK_GRID, _DRAWN_GRID = (1, 5, 5), (3, 48, 48)
_SAMPLES_PER_PET_PIXEL = 2  # loses nothing visible


def render_case_png(
    render_input: RenderInput, size_px: int, reference: RenderInput | None
) -> bytes:
    """Return a square PNG of a case, in the display settings of `reference`, or else its own."""
    scene = render_input.load_scene()
    display = choose_display(reference.load_scene(), scene) if reference else None
    return _encode_panel(scene, size_px, display)


def render_strip_tile_png(
    render_input: RenderInput, size_px: int, reference: RenderInput, strip_cases: list[Case]
) -> bytes:
    """Return a square PNG of one of `strip_cases`, in the window of `reference`."""
    window = choose_display(reference.load_scene()).window
    display = choose_strip_display(window, strip_cases)
    return _encode_panel(render_input.load_scene(), size_px, display)


def _encode_panel(scene: Scene, size_px: int, display: Display | None) -> bytes:
    file = BytesIO()
    draw_panel(scene, size_px, display).save(file, "PNG", compress_level=1)
    return file.getvalue()


def load_slice_values(stack: Stack, reader: InstanceReader, allow_preview: bool) -> NDArray[Any]:
    """Return the stack's first slice as `[row, column]`: int16 HU, or float32 SUVbw."""
    values = load_slice(stack, 0, reader.read_image, allow_preview).voxels[0]
    if stack.modality != "CT":
        return np.asarray(values, "<f4")
    limits = np.iinfo(np.int16)
    return np.asarray(values.round().clip(limits.min, limits.max), "<i2")


def resample_suv(ct: Stack, pet: Stack, reader: InstanceReader) -> NDArray[np.float32]:
    """Return SUVbw `[row, column]` in equal cells of the CT's first slice; 0 beyond the PET."""
    from retrieval.lesion.sampling import sample_box

    step = max(min(pet.pixel_spacing) / _SAMPLES_PER_PET_PIXEL / max(ct.pixel_spacing), 1)
    shape = ceil(ct.rows / step), ceil(ct.columns / step)
    edges = Box((0, -0.5, -0.5), (0, ct.rows - 0.5, ct.columns - 0.5))  # as slice, row, column
    affine = layout.compute_slice_affine(ct, 0)
    plane = Box.from_points(layout.compute_grid(ct).to_mm(edges.corners))
    pet_bounds = layout.compute_bounds(pet)
    low, high = np.maximum(plane.low, pet_bounds.low), np.minimum(plane.high, pet_bounds.high)
    if (low > high).any():
        return np.zeros(shape, "<f4")
    suv = load_volume(pet, reader.read_image, Box(low, high))
    # Its x, y and z are the CT's column, row and slice indices.
    suv_in_ct_indices = Volume(suv.voxels, (np.linalg.inv(affine) @ suv.affine)[[2, 1, 0, 3]])
    cells = sample_box(suv_in_ct_indices, Box(edges.low[::-1], edges.high[::-1]), (1, *shape))[0]
    return np.asarray(np.fmax(cells, 0), "<f4")


def grow_lesion_box(stack: Stack, reader: InstanceReader, points_mm: NDArray[np.float64]) -> Box:
    """Grow `points_mm` (LPS, shape (n, 3)) into a lesion's box.

    Raises InputError if the mark lies in air, is too wide for a lesion, or is a line across a
    normal structure.
    """
    from dicomnode.annotations.placement import MAX_LESION_WIDTH_MM
    from dicomnode.indexing.lesion_analysis import find_figure_box
    from retrieval.lesion.sampling import sample_box

    mark_box = Box.from_points(points_mm)
    if max(mark_box.widths) > MAX_LESION_WIDTH_MM:
        raise InputError(f"the mark is over {MAX_LESION_WIDTH_MM:.0f} mm wide, so it is no lesion")
    volume = load_volume(stack, reader.read_image, mark_box, max(_MARGIN_MM))
    is_click = not mark_box.diagonal
    grid = _CLICK_GRID if is_click else _DRAWN_GRID
    values = sample_box(volume, mark_box.padded(_MARGIN_MM), grid, extend=True)
    if is_click and values.mean() < MIN_CLICK_HU:
        raise InputError(
            f"no lesion there: the point is in air or aerated lung ({values.mean():.0f} HU); "
            "for a faint or cavitary lesion, draw a line across it"
        )
    if np.percentile(values, 99) < MIN_DRAWN_HU:
        raise InputError("no lesion there: the mark lies in air")
    return find_figure_box(stack, reader, points_mm)
