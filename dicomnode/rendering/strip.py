"""A hit's lesion in its own scan and in its later ones, as a row of tiles at one scale."""

from collections.abc import Iterable, Sequence

from PIL import Image
from PIL.ImageDraw import ImageDraw

from dicomnode.models import Case, Hit
from dicomnode.rendering import track_wording
from dicomnode.rendering.display import CtWindow, Display, Scene
from dicomnode.rendering.fonts import TextStyle
from dicomnode.rendering.panel import draw_panel
from dicomnode.rendering.theme import AMBER, COLUMN_COLOUR, WHITE

STRIP_HEIGHT_PX = 116

_TILE_PX, _GAP_PX, _LINE_PX = 72, 3, 19
_INTERVAL_STYLE, _SIZE_STYLE = TextStyle(17, AMBER), TextStyle(17, WHITE)


def choose_strip_display(window: CtWindow, cases: Iterable[Case]) -> Display:
    """Return a display that the largest lesion nearly fills, since a tile is small."""
    return Display(window, 1.4 * max(max(case.box.widths) for case in cases if case.box) + 8)


def draw_strip(hit: Hit, scenes: Sequence[Scene], window: CtWindow, width_px: int) -> Image.Image:
    """Return the strip in RGB. `scenes` are of the hit, and then of its `later_scans`."""
    strip = Image.new("RGB", (width_px, STRIP_HEIGHT_PX), COLUMN_COLOUR)
    canvas = ImageDraw(strip)
    display = choose_strip_display(window, (scene.case for scene in scenes))
    intervals = [
        f"+{track_wording.format_interval(scan.interval_days, abbreviated=True)}"
        for scan in hit.later_scans
    ]
    for index, (interval, scene) in enumerate(zip(["Above", *intervals], scenes, strict=True)):
        assert scene.case.kind == "lesion"
        left, baseline = index * (_TILE_PX + _GAP_PX), _GAP_PX + _TILE_PX + _LINE_PX - 2
        strip.paste(draw_panel(scene, _TILE_PX, display), (left, _GAP_PX))
        size = track_wording.format_long_axis(scene.case)
        for row, (style, text) in enumerate(((_INTERVAL_STYLE, interval), (_SIZE_STYLE, size))):
            fitted = style.shrink_to_fit(text, _TILE_PX)
            fitted.draw_text(canvas, left + _TILE_PX / 2, baseline + row * _LINE_PX, text, 0.5)
    return strip
