"""Draws one case as a square panel, and the locator: a thumbnail of its whole slice."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from PIL.ImageDraw import ImageDraw

from dicomnode.rendering.display import (
    MAX_DISPLAY_SUV,
    PET_PALETTE,
    SOFT_TISSUE_WINDOW,
    Display,
    FieldOfView,
    Scene,
    choose_display,
    render_plane,
)
from dicomnode.rendering.fonts import Colour, TextStyle
from dicomnode.rendering.theme import BLACK, MARK_COLOUR, READER_COLOUR, WHITE

type _Size = tuple[int, int]  # of an image: width and height, in pixels

_TEXT_BACKGROUND = (0, 0, 0, 170)  # keeps text legible on bone and in a lung window

_OUTLINE_GAP_MM = 1.5  # between a lesion's box and its outline, so that its margin stays in view
_FOCUS_FRAME_MM = 64.0
_MIN_WHOLE_SLICE_MM = 150.0  # anything narrower is a crop
_BODY_HU = -500
_SUPERSAMPLING = 3
_CLICK_ARM_PX = (3, 9)  # where each arm of a click's cross starts and ends
_SCALE_BAR_LENGTHS_MM = (1, 2, 5, 10, 20, 50, 100, 200)
_MIN_SIZE_FOR_TEXT_PX, _MIN_SIZE_FOR_MARK_PX = 120, 256  # on a smaller image they cover too much


def draw_panel(
    scene: Scene,
    size_px: int,
    display: Display | None = None,
    *,
    locator: bool = False,
    height_px: int | None = None,
) -> Image.Image:
    """Return `scene` in RGB, `size_px` a side, with outline, mark, PET, side letters and scale.

    `display` defaults to `choose_display(scene)`. `locator` insets the whole slice. `height_px`
    crops the top and bottom equally, at the same scale.
    """
    display = display or choose_display(scene)
    width_mm = display.width_mm
    view = FieldOfView(width_mm) if scene.case.box else _centre_on_body(scene, width_mm)
    image = render_plane(scene, view, display.window, size_px)
    if scene.outline_paths:
        _draw_paths(image, view, scene.outline_paths, MARK_COLOUR)
    else:
        frame = _compute_frame_px(scene, view, size_px)
        _draw_corners(ImageDraw(image), frame, max(round(size_px / 150), 1))
    if size_px >= _MIN_SIZE_FOR_MARK_PX:
        _draw_paths(image, view, scene.mark_paths, READER_COLOUR)
    if height_px:
        top = (size_px - height_px) // 2
        image = image.crop((0, top, size_px, top + height_px))
    if size_px >= _MIN_SIZE_FOR_TEXT_PX:
        style = TextStyle(max(round(size_px / 21), 10), WHITE)
        canvas = ImageDraw(image, "RGBA")
        _draw_side_letters(canvas, style, scene.side_letters, image.size)
        _draw_scale_bar(canvas, style, size_px / view.width_mm, image.size)
        if scene.suv is not None:
            _draw_suv_bar(image, canvas, style)
    if locator and (inset := draw_locator(scene, image.height // 4)):
        image.paste(inset)
    return image


def draw_locator(scene: Scene, size_px: int) -> Image.Image | None:
    """Return the whole slice, `size_px` a side, with the lesion circled; None for a cropped CT."""
    if scene.case.box is None or scene.full_view.width_mm < _MIN_WHOLE_SLICE_MM:
        return None
    view = _centre_on_body(scene, min(scene.full_view.width_mm, 380))
    image = render_plane(scene, view, SOFT_TISSUE_WINDOW, 2 * size_px)  # supersampled
    left, top, right, bottom = _compute_frame_px(scene, view, image.width)
    radius = max(right - left, bottom - top) / 2 + size_px / 14
    centre = ((left + right) / 2, (top + bottom) / 2)
    ImageDraw(image).circle(centre, radius, outline=MARK_COLOUR, width=max(size_px // 26, 2))
    return image.reduce(2)


def draw_tag(panel: Image.Image, style: TextStyle, text: str, align: int) -> None:
    """Draw `text` in the upper left (`align` 0) or right (1) corner of `panel`."""
    canvas, margin = ImageDraw(panel, "RGBA"), style.size_px // 3
    width = round(style.measure_width(text)) + 2 * margin
    left = align * (panel.width - width)
    canvas.rectangle((left, 0, left + width, style.size_px + margin), _TEXT_BACKGROUND)
    style.draw_text(canvas, left + margin, style.size_px, text)


def draw_key(canvas: ImageDraw, style: TextStyle, x: float, baseline: int, scene: Scene) -> None:
    """Draw one line that names the colours of the mark and the outline, if `scene` has them."""
    measured = scene.case.measurements if scene.case.kind == "lesion" else None
    origin = "Automatic" if measured and measured.is_segmented_by_node else "Supplied"
    entries = [
        (scene.mark_paths, READER_COLOUR, "Mark"),
        (scene.outline_paths, MARK_COLOUR, f"{origin} outline"),
    ]
    for paths, colour, name in entries:
        if paths:
            canvas.rectangle((x, baseline - 7, x + 18, baseline - 5), colour)
            style.draw_text(canvas, x + 25, baseline, name)
            x += style.measure_width(name) + 45


def _draw_paths(
    image: Image.Image, view: FieldOfView, paths: list[NDArray[np.float64]], colour: Colour
) -> None:
    """Draw antialiased `paths`, in mm, with a faint dark rim. A single point becomes a cross."""
    if not paths:
        return
    size_px, lines = image.width * _SUPERSAMPLING, []
    for path in paths:
        points_px = ((path - (view.right_mm, view.down_mm)) / view.width_mm + 0.5) * size_px - 0.5
        if np.ptp(points_px, axis=0).any():
            lines.append(points_px)
        else:
            arm_px = np.multiply(_CLICK_ARM_PX, _SUPERSAMPLING)
            directions = (1, 0), (-1, 0), (0, 1), (0, -1)
            lines += [points_px[0] + np.outer(arm_px, direction) for direction in directions]
    width = max(round(size_px / 220), _SUPERSAMPLING + 1)
    for fill, opacity, border in ((BLACK, 110, _SUPERSAMPLING + 1), (colour, 255, 0)):
        coverage = Image.new("L", (size_px, size_px))
        for line in lines:
            ImageDraw(coverage).line(line.ravel().tolist(), opacity, width + border, "curve")
        image.paste(fill, mask=coverage.reduce(_SUPERSAMPLING))


def _centre_on_body(scene: Scene, width_mm: float) -> FieldOfView:
    """Return a view centred on the body, or as near to that as keeps the case visible."""
    full_view = scene.full_view
    body_mask = Image.fromarray(np.uint8(scene.sample_plane(scene.ct, full_view, 64) > _BODY_HU))
    body_bounds = body_mask.filter(ImageFilter.MinFilter(3)).getbbox()  # without the thin table
    if body_bounds is None:
        return FieldOfView(width_mm)
    fractions = np.reshape(body_bounds, (2, 2)).mean(axis=0) / body_mask.width - 0.5
    max_offset_mm = max(width_mm - _FOCUS_FRAME_MM, 0) / 2
    centre_mm = fractions * full_view.width_mm + (full_view.right_mm, full_view.down_mm)
    return FieldOfView(width_mm, *np.clip(centre_mm, -max_offset_mm, max_offset_mm).tolist())


def _compute_frame_px(scene: Scene, view: FieldOfView, size_px: int) -> list[int]:
    """Return left, top, right and bottom, in pixels, of a frame around the lesion or focus."""
    gap_mm = _OUTLINE_GAP_MM if scene.case.box else _FOCUS_FRAME_MM / 2
    half_mm = np.divide(scene.lesion_size_mm, 2) + gap_mm
    corners_mm = np.array([-half_mm, half_mm]) - (view.right_mm, view.down_mm)
    return [round(fraction * size_px) for fraction in (corners_mm / view.width_mm + 0.5).ravel()]


def _draw_corners(canvas: ImageDraw, frame: list[int], width_px: int) -> None:
    """Draw the frame's corners only, which leaves the lesion's edges and spicules in view."""
    left, top, right, bottom = frame
    length = max(min(right - left, bottom - top) // 5, 3)
    for colour, border in ((BLACK, 1), (MARK_COLOUR, 0)):
        for x, inward_x in ((left, 1), (right, -1)):
            for y, inward_y in ((top, 1), (bottom, -1)):
                outer_x, outer_y = x - inward_x * (width_px - 1), y - inward_y * (width_px - 1)
                for end_x, end_y in ((x + inward_x * length, y), (x, y + inward_y * length)):
                    (x0, x1), (y0, y1) = sorted((outer_x, end_x)), sorted((outer_y, end_y))
                    canvas.rectangle((x0 - border, y0 - border, x1 + border, y1 + border), colour)


def _draw_side_letters(canvas: ImageDraw, style: TextStyle, letters: str, size: _Size) -> None:
    half, (width, height) = style.size_px * 0.65, size
    positions = [(half, height / 2), (width - half, height / 2), (width / 2, half)]
    for letter, (x, y) in zip(letters[:3], positions, strict=True):
        canvas.rectangle((x - half, y - half, x + half, y + half), _TEXT_BACKGROUND)
        style.draw_text(canvas, x, y + style.size_px * 0.37, letter, align=0.5)


def _draw_scale_bar(canvas: ImageDraw, style: TextStyle, px_per_mm: float, size: _Size) -> None:
    fitting_lengths_mm = (mm for mm in _SCALE_BAR_LENGTHS_MM if mm * px_per_mm <= size[0] / 3.5)
    length_mm = max(fitting_lengths_mm, default=1)
    length_px = round(length_mm * px_per_mm)
    rectangle = _draw_legend(canvas, style, f"{length_mm} mm", length_px, size, align=0)
    canvas.rectangle(rectangle, WHITE)


def _draw_suv_bar(image: Image.Image, canvas: ImageDraw, style: TextStyle) -> None:
    text = f"SUV 0–{MAX_DISPLAY_SUV:g}"
    length_px = style.measure_width(text)
    left, top, right, bottom = _draw_legend(canvas, style, text, length_px, image.size, align=1)
    bar = Image.fromarray(PET_PALETTE[np.newaxis]).resize((right - left + 1, bottom - top + 1))
    image.paste(bar, (left, top), bar)


def _draw_legend(
    canvas: ImageDraw, style: TextStyle, text: str, bar_px: float, size: _Size, align: int
) -> tuple[int, int, int, int]:
    """Draw `text` in the lower left (`align` 0) or right (1); return the rectangle for its bar."""
    margin = round(style.size_px * 0.35)
    width = round(max(style.measure_width(text), bar_px)) + 2 * margin
    left, bottom = align * (size[0] - width), size[1] - margin
    top = bottom - max(style.size_px // 5, 2)
    canvas.rectangle((left, top - style.size_px - margin, left + width, size[1]), _TEXT_BACKGROUND)
    style.draw_text(canvas, left + margin, top - style.size_px * 0.25, text)
    return left + margin, top, left + margin + round(bar_px) - 1, bottom
