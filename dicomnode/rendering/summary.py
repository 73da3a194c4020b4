"""The summary image that leads an answer: the query case, its prior, and its close hits.

It is a stack of bands. Each `_draw_*_band` function returns an image `SUMMARY_WIDTH_PX` wide, of
the height that it needs, and `draw_summary` lists them from top to bottom.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

from PIL import Image
from PIL.ImageDraw import ImageDraw

from dicomnode.models import DISCLAIMER, Answer, Hit, Prior
from dicomnode.rendering import track_wording, wording
from dicomnode.rendering.display import Display, Scene, choose_display
from dicomnode.rendering.fonts import Colour, TextStyle, has_glyphs
from dicomnode.rendering.panel import draw_key, draw_locator, draw_panel, draw_tag
from dicomnode.rendering.theme import (
    AMBER,
    BACKGROUND_COLOUR,
    BLACK,
    BLUE,
    COLUMN_COLOUR,
    GREY,
    WHITE,
)

SUMMARY_WIDTH_PX = 1024

_TITLE_STYLE = TextStyle(30, WHITE, bold=True)
_HEADLINE_STYLE = TextStyle(27, WHITE, bold=True)
_BANNER_STYLE = TextStyle(21, BLACK, bold=True)
_FACT_STYLE = TextStyle(24, WHITE)
_NAME_STYLE = TextStyle(21, GREY)
_NOTICE_STYLE = TextStyle(22, AMBER)
_TERM_STYLE = TextStyle(18, WHITE, bold=True)
_BASIS_STYLE = TextStyle(15, WHITE)
_SMALL_STYLE = TextStyle(17, GREY)

_MARGIN, _INDENT, _BANNER_PX = 8, 10, 32
_LEFT, _RIGHT = _MARGIN + _INDENT, SUMMARY_WIDTH_PX - _MARGIN - _INDENT
_PANEL_PX, _LOCATOR_PX, _FACT_ROW_PX, _FACT_NAME_PX = 368, 204, 37, 112
_HEADLINE_PX, _PAIR_PANEL_PX, _PAIR_CAPTION_PX = 72, 320, 62
_TILE_COLUMNS, _TILE_PX, _TILE_LINE_PX = 5, 191, 21


def draw_summary(
    answer: Answer,
    query_scene: Scene,
    hit_scenes: Sequence[Scene],
    prior_scene: Scene | None = None,
) -> Image.Image:
    """Return the RGB summary. `hit_scenes` are of `list_tile_hits`. It names no patient."""
    display = choose_display(query_scene, *filter(None, (*hit_scenes, prior_scene)))
    if answer.prior and prior_scene:
        query_band = _draw_comparison_band(answer.prior, prior_scene, query_scene, display)
    else:
        query_band = _draw_query_band(query_scene, display)
    bands = [
        _draw_title_band(answer),
        query_band,
        _draw_hits_band(answer, hit_scenes, display),
        _draw_footer_band(answer, display),
    ]
    summary, top = _create_band(sum(band.height for band in bands)), 0
    for band in bands:
        summary.paste(band, (0, top))
        top += band.height
    return summary


def _create_band(height_px: int) -> Image.Image:
    return Image.new("RGB", (SUMMARY_WIDTH_PX, height_px), BACKGROUND_COLOUR)


def _create_framed_band(banner: str, colour: Colour, content_height_px: int) -> Image.Image:
    """Return a band with a frame in `colour`. Its content starts at y = `_BANNER_PX`."""
    band = _create_band(_BANNER_PX + content_height_px + _MARGIN)
    canvas, right = ImageDraw(band), SUMMARY_WIDTH_PX - _MARGIN - 1
    canvas.rectangle((_MARGIN, 0, right, band.height - _MARGIN), COLUMN_COLOUR, outline=colour)
    canvas.rectangle((_MARGIN, 0, right, _BANNER_PX - 1), colour)
    _BANNER_STYLE.draw_fitted(canvas, _LEFT, _BANNER_PX - 8, banner, _RIGHT - _LEFT)
    return band


def _draw_title_band(answer: Answer) -> Image.Image:
    band = _create_band(56)
    canvas = ImageDraw(band)
    _TITLE_STYLE.draw_text(canvas, _LEFT, 39, f"Summary: {wording.format_subject(answer)}")
    if answer.replaces:
        _NOTICE_STYLE.draw_text(canvas, _RIGHT, 39, wording.REPLACES, align=1)
    return band


def _draw_query_band(scene: Scene, display: Display) -> Image.Image:
    band = _create_framed_band("THIS STUDY", BLUE, _PANEL_PX)
    canvas = ImageDraw(band)
    band.paste(draw_panel(scene, _PANEL_PX, display), (_MARGIN + 1, _BANNER_PX))
    left, right = _MARGIN + _PANEL_PX + 2 * _INDENT, _RIGHT
    if locator := draw_locator(scene, _LOCATOR_PX):
        right -= _LOCATOR_PX
        band.paste(locator, (right, _BANNER_PX + _INDENT))
    baseline = _BANNER_PX + 2
    for name, text in wording.list_details(scene.case).items():
        baseline += _FACT_ROW_PX
        is_beside_locator = baseline - _FACT_STYLE.size_px < _BANNER_PX + _INDENT + _LOCATOR_PX
        x, end = left + _FACT_NAME_PX, right - _INDENT if is_beside_locator else _RIGHT
        _NAME_STYLE.draw_text(canvas, left, baseline, name)
        _FACT_STYLE.draw_fitted(canvas, x, baseline, wording.capitalize_first(text), end - x)
    bottom = _BANNER_PX + _PANEL_PX - 14
    note = wording.format_measurement_note(scene.case)
    _SMALL_STYLE.draw_fitted(canvas, left, bottom - 27, note, _RIGHT - left)
    draw_key(canvas, _SMALL_STYLE, left, bottom, scene)
    return band


def _draw_comparison_band(
    prior: Prior, prior_scene: Scene, scene: Scene, display: Display
) -> Image.Image:
    """Return the change, above the prior and the current lesion side by side."""
    assert scene.case.kind == "lesion"
    height_px = _HEADLINE_PX + _PAIR_PANEL_PX + _PAIR_CAPTION_PX
    band = _create_framed_band("THIS PATIENT: the prior and this study", BLUE, height_px)
    canvas, top = ImageDraw(band), _BANNER_PX + _HEADLINE_PX
    change = track_wording.format_change(prior.change, prior.case, scene.case)
    headline = wording.capitalize_first(change)
    _HEADLINE_STYLE.draw_fitted(canvas, _LEFT, _BANNER_PX + 33, headline, _RIGHT - _LEFT)
    interval = f"The prior is {track_wording.format_prior_interval(prior)}."
    _NAME_STYLE.draw_text(canvas, _LEFT, top - 12, interval)
    if prior.is_automatic:
        notice = f"{wording.capitalize_first(track_wording.AUTOMATIC_MATCH)}."
        x = _LEFT + _NAME_STYLE.measure_width(f"{interval} ")
        replace(_NAME_STYLE, colour=AMBER).draw_text(canvas, x, top - 12, notice)
    left, bottom = _LEFT, top + _PAIR_PANEL_PX
    for title, case, shown in (
        (f"Prior, {prior.study_date}", prior.case, prior_scene),
        (f"This study, {prior.query_date}", scene.case, scene),
    ):
        band.paste(draw_panel(shown, _PAIR_PANEL_PX, display, locator=True), (left, top))
        replace(_BANNER_STYLE, colour=BLUE).draw_text(canvas, left, bottom + 25, title)
        size = wording.capitalize_first(track_wording.format_size_and_volume(case))
        _FACT_STYLE.draw_fitted(canvas, left, bottom + 53, size, _PAIR_PANEL_PX)
        left += _PAIR_PANEL_PX + _MARGIN
    _draw_side_facts(canvas, left + _MARGIN, top, scene)
    return band


def _draw_side_facts(canvas: ImageDraw, left: int, top: int, scene: Scene) -> None:
    """Draw, in a narrow column, the facts of `scene` that its panel's caption lacks."""
    details, width_px = wording.list_details(scene.case), _RIGHT - left
    baseline = top + _SMALL_STYLE.size_px
    for name in (name for name in details if name not in ("Size", "Volume")):
        _SMALL_STYLE.draw_text(canvas, left, baseline, name)
        text = wording.capitalize_first(details[name])
        replace(_NAME_STYLE, colour=WHITE).draw_fitted(canvas, left, baseline + 25, text, width_px)
        baseline += 56
    bottom = top + _PAIR_PANEL_PX + 53
    note_lines = _SMALL_STYLE.wrap_text(wording.format_measurement_note(scene.case), width_px, 2)
    for number, line in enumerate(reversed(note_lines)):
        _SMALL_STYLE.draw_text(canvas, left, bottom - 28 - number * _TILE_LINE_PX, line)
    draw_key(canvas, _SMALL_STYLE, left, bottom, scene)


def _draw_hits_band(answer: Answer, scenes: Sequence[Scene], display: Display) -> Image.Image:
    hits = wording.list_tile_hits(answer)
    if not hits:
        band = _create_band(52)
        _NOTICE_STYLE.draw_text(ImageDraw(band), _LEFT, 30, wording.format_no_close_hit(answer))
        return band
    tiles = list(batched(zip(hits, scenes, strict=True), _TILE_COLUMNS, strict=False))
    rows = [_draw_tile_row(row, display) for row in tiles]
    colour = BLUE if all(hit.same_patient for hit in hits) else AMBER
    banner = wording.format_grid_title(answer, len(hits))
    top = _BANNER_PX + 72
    band = _create_framed_band(banner, colour, top - _BANNER_PX + sum(r.height for r in rows))
    canvas, width_px = ImageDraw(band), _RIGHT - _LEFT
    counts, note = wording.format_outcome_counts(answer), wording.format_count_note(answer)
    replace(_FACT_STYLE, bold=True).draw_fitted(canvas, _LEFT, _BANNER_PX + 33, counts, width_px)
    _SMALL_STYLE.draw_fitted(canvas, _LEFT, _BANNER_PX + 59, note, width_px)
    for row in rows:
        band.paste(row, (_LEFT, top))
        top += row.height
    return band


def _draw_tile_row(tiles: Sequence[tuple[Hit, Scene]], display: Display) -> Image.Image:
    """Return the hits side by side, with each kind of fact at one height in all."""
    captions = [(_wrap_result(hit), wording.list_tile_facts(hit)) for hit, _ in tiles]
    facts_top = _TILE_PX + max(len(result) for result, _ in captions) * _TILE_LINE_PX + 7
    height_px = facts_top + max(len(facts) for _, facts in captions) * _TILE_LINE_PX + 14
    row = Image.new("RGB", (_RIGHT - _LEFT, height_px), COLUMN_COLOUR)
    canvas = ImageDraw(row)
    for index, ((hit, scene), (result, facts)) in enumerate(zip(tiles, captions, strict=True)):
        left, panel = index * (_TILE_PX + _MARGIN), draw_panel(scene, _TILE_PX, display)
        draw_tag(panel, _TERM_STYLE, str(hit.rank), align=0)
        row.paste(panel, (left, 0))
        for number, (style, line) in enumerate(result, 1):
            style.draw_text(canvas, left, _TILE_PX + number * _TILE_LINE_PX, line)
        for number, fact in enumerate(facts, 1):
            baseline = facts_top + number * _TILE_LINE_PX
            _SMALL_STYLE.draw_fitted(canvas, left, baseline, fact, _TILE_PX)
    return row


def _wrap_result(hit: Hit) -> list[tuple[TextStyle, str]]:
    """Return the lines of a hit's outcome or label, and then of its basis, with their styles."""
    term, basis = wording.describe_hit_result(hit)
    if not has_glyphs(term):
        term = wording.SEE_COMMENTS
    style = _TERM_STYLE if basis else replace(_TERM_STYLE, colour=GREY, bold=False)
    style = style.shrink_to_fit(max(term.split(), key=len, default="")[:40], _TILE_PX - 4)
    lines = [(style, line) for line in style.wrap_text(term, _TILE_PX, 3)]
    basis_lines = _BASIS_STYLE.wrap_text(basis, _TILE_PX, 2) if basis else []
    return lines + [(_BASIS_STYLE, line) for line in basis_lines]


def _draw_footer_band(answer: Answer, display: Display) -> Image.Image:
    band = _create_band(54)
    window = wording.format_window(display.window)
    has_several = answer.prior or wording.list_tile_hits(answer)
    scale = " and same field of view in all" if has_several else ""
    line = f"{wording.format_method(answer)}. {window}{scale}."
    _SMALL_STYLE.draw_text(ImageDraw(band), _LEFT, 19, line)
    _SMALL_STYLE.draw_text(ImageDraw(band), _LEFT, 42, DISCLAIMER)
    return band
