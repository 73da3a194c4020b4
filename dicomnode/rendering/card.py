"""The hit card: the query case on the left, one similar case on the right."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, isqrt

from PIL import Image
from PIL.ImageDraw import ImageDraw

from dicomnode.models import DISCLAIMER, Answer, Hit
from dicomnode.rendering import wording
from dicomnode.rendering.display import Display, Scene, choose_display
from dicomnode.rendering.fonts import Colour, TextStyle, has_glyphs
from dicomnode.rendering.panel import draw_key, draw_panel, draw_tag
from dicomnode.rendering.strip import STRIP_HEIGHT_PX, draw_strip
from dicomnode.rendering.theme import (
    AMBER,
    BACKGROUND_COLOUR,
    BLACK,
    BLUE,
    COLUMN_COLOUR,
    GREY,
    GRID_COLOUR,
    WHITE,
)

CARD_PX = 768
"""A card's width and height. Its smallest text is still 11 pixels in a viewport of 512."""

_TITLE_STYLE = TextStyle(26, WHITE, bold=True)
_HEADING_STYLE = TextStyle(23, WHITE, bold=True)
_BANNER_STYLE = TextStyle(20, BLACK, bold=True)
_FACT_STYLE = TextStyle(20, WHITE)
_NOTICE_STYLE = TextStyle(21, AMBER)
_SMALL_STYLE = TextStyle(17, GREY)

_MARGIN, _PANEL_PX, _FACT_NAME_PX, _FACT_ROW_PX = 8, 372, 78, 26
_LEFT, _RIGHT = _MARGIN, CARD_PX - _MARGIN - _PANEL_PX
_INDENT = 10  # of text from a panel's edge
_TEXT_PX = _PANEL_PX - 2 * _INDENT
# The y coordinate at which each band starts.
_BANNER_Y, _PANEL_Y, _HEADING_Y, _FACTS_Y, _FOOTER_Y = 70, 100, 474, 578, 716

_SHEET_COLUMNS = 3


def draw_card(
    answer: Answer, hit: Hit, query_scene: Scene, hit_scene: Scene, *later_scenes: Scene
) -> Image.Image:
    """Return the RGB card of `hit`, with its `later_scans`. It identifies no other patient."""
    card = Image.new("RGB", (CARD_PX, CARD_PX), BACKGROUND_COLOUR)
    canvas = ImageDraw(card)
    display = choose_display(query_scene, hit_scene)
    height_px = _PANEL_PX - (STRIP_HEIGHT_PX if later_scenes else 0)  # of the hit's panel
    if later_scenes:
        min_width_mm = 1.1 * hit_scene.lesion_size_mm[1] * _PANEL_PX / height_px
        display = replace(display, width_mm=max(display.width_mm, min_width_mm))
    _draw_title(canvas, answer, hit)

    _draw_column(canvas, _LEFT, "THIS STUDY", BLUE)
    card.paste(draw_panel(query_scene, _PANEL_PX, display, locator=True), (_LEFT, _PANEL_Y))
    _draw_query_heading(canvas, answer, query_scene)
    _draw_facts(canvas, _LEFT, query_scene)

    colour = BLUE if hit.same_patient else AMBER
    _draw_column(canvas, _RIGHT, wording.format_patient_relation(hit), colour)
    hit_panel = draw_panel(hit_scene, _PANEL_PX, display, locator=True, height_px=height_px)
    draw_tag(hit_panel, replace(_SMALL_STYLE, colour=WHITE), f"Case {hit.case_code}", align=1)
    card.paste(hit_panel, (_RIGHT, _PANEL_Y))
    if later_scenes:
        strip = draw_strip(hit, [hit_scene, *later_scenes], display.window, _PANEL_PX)
        card.paste(strip, (_RIGHT, _PANEL_Y + height_px))
    _draw_hit_result(canvas, hit)
    _draw_facts(canvas, _RIGHT, hit_scene)

    _draw_footer(canvas, answer, display)
    return card


def draw_contact_sheet(cards: Sequence[Image.Image]) -> Image.Image:
    """Tile equally sized `cards` in reading order. Without cards, return a "no hits" notice."""
    if not cards:
        sheet = Image.new("RGB", (CARD_PX, 96), BACKGROUND_COLOUR)
        _TITLE_STYLE.draw_text(ImageDraw(sheet), CARD_PX / 2, 44, wording.NO_HITS, align=0.5)
        _SMALL_STYLE.draw_text(ImageDraw(sheet), CARD_PX / 2, 76, DISCLAIMER, align=0.5)
        return sheet
    row_count = ceil(len(cards) / max(_SHEET_COLUMNS, isqrt(len(cards))))
    column_count = ceil(len(cards) / row_count)
    width, height = (side + _MARGIN for side in cards[0].size)
    size = column_count * width - _MARGIN, row_count * height - _MARGIN
    sheet = Image.new("RGB", size, GRID_COLOUR)
    for index, card in enumerate(cards):
        sheet.paste(card, (index % column_count * width, index // column_count * height))
    return sheet


def _draw_title(canvas: ImageDraw, answer: Answer, hit: Hit) -> None:
    left, right = _LEFT + _INDENT, CARD_PX - _MARGIN - _INDENT
    notices = [wording.format_caution(answer), wording.REPLACES if answer.replaces else ""]
    notice = " ".join(filter(None, notices))
    title, baseline = wording.format_rank(answer, hit), 32 if notice else 45
    closeness = wording.capitalize_first(wording.format_closeness(hit))
    colour = WHITE if hit.is_close else AMBER
    style = replace(_FACT_STYLE, colour=colour, bold=not hit.is_close)
    title_width_px = right - left - style.measure_width(closeness) - 16
    _TITLE_STYLE.shrink_to_fit(title, title_width_px).draw_text(canvas, left, baseline, title)
    style.draw_text(canvas, right, baseline, closeness, align=1)
    _NOTICE_STYLE.shrink_to_fit(notice, right - left).draw_text(canvas, left, 60, notice)


def _draw_column(canvas: ImageDraw, x: int, text: str, colour: Colour) -> None:
    """Draw the frame of one case's column, with `text` as its banner."""
    canvas.rectangle((x - 1, _BANNER_Y, x + _PANEL_PX, _FOOTER_Y), COLUMN_COLOUR, outline=colour)
    canvas.rectangle((x, _BANNER_Y, x + _PANEL_PX, _PANEL_Y), colour)
    _BANNER_STYLE.draw_text(canvas, x + _PANEL_PX / 2, _PANEL_Y - 8, text, align=0.5)


def _draw_facts(canvas: ImageDraw, x: int, scene: Scene) -> None:
    """Draw a case's facts, each at the same height as in the other column."""
    start = x + _INDENT
    canvas.line((start, _FACTS_Y, start + _TEXT_PX, _FACTS_Y), GRID_COLOUR)
    for number, (name, text) in enumerate(wording.list_facts(scene.case).items(), 1):
        baseline, text = _FACTS_Y + _FACT_ROW_PX * number - 1, wording.capitalize_first(text)
        _SMALL_STYLE.draw_text(canvas, start, baseline, name)
        width_px = _TEXT_PX - _FACT_NAME_PX
        _FACT_STYLE.draw_fitted(canvas, start + _FACT_NAME_PX, baseline, text, width_px)


def _draw_query_heading(canvas: ImageDraw, answer: Answer, scene: Scene) -> None:
    x, baseline = _LEFT + _INDENT, _HEADING_Y + 28
    _HEADING_STYLE.draw_text(canvas, x, baseline, wording.format_subject(answer))
    if scene.case.kind == "lesion" and not scene.case.measurements:
        note = wording.format_measurement_note(scene.case)
        style = replace(_SMALL_STYLE, colour=AMBER)
        for line in style.wrap_text(note, _TEXT_PX, 2):
            baseline += 22
            style.draw_text(canvas, x, baseline, line)
    draw_key(canvas, _SMALL_STYLE, x, baseline + 25, scene)


def _draw_hit_result(canvas: ImageDraw, hit: Hit) -> None:
    """Draw the outcome or label under the hit only, so that it is not taken for the query's."""
    term, basis = wording.describe_hit_result(hit)
    label = wording.get_additional_label(hit)
    style = _HEADING_STYLE if basis else replace(_HEADING_STYLE, colour=GREY)
    if not has_glyphs(term):
        term = wording.SEE_COMMENTS
    if style.measure_width(term) > _TEXT_PX:
        style = replace(style, size_px=19)
    x, baseline = _RIGHT + _INDENT, _HEADING_Y
    for line in style.wrap_text(term, _TEXT_PX, 2 if label else 3):
        baseline += round(style.size_px * 1.22)
        style.draw_text(canvas, x, baseline, line)
    replace(_FACT_STYLE, size_px=19).draw_fitted(canvas, x, baseline + 25, basis, _TEXT_PX)
    if label and has_glyphs(label.text):  # the provenance comes first, so that it is never cut
        text = f"{wording.format_short_provenance(hit.case, label)}: {label.text}"
        _SMALL_STYLE.draw_fitted(canvas, x, baseline + 49, text, _TEXT_PX)


def _draw_footer(canvas: ImageDraw, answer: Answer, display: Display) -> None:
    window = wording.format_window(display.window)
    line = f"{wording.format_method(answer)}. {window} and same scale in both."
    x = _LEFT + _INDENT
    _SMALL_STYLE.shrink_to_fit(line, CARD_PX - 2 * x).draw_text(canvas, x, _FOOTER_Y + 22, line)
    _SMALL_STYLE.draw_text(canvas, x, _FOOTER_Y + 44, DISCLAIMER)
