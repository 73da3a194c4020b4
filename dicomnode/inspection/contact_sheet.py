"""The contact sheet of an inspection: each lesion in its box, then the middle of each CT."""

from collections.abc import Iterator
from itertools import islice

from PIL import Image, ImageDraw

from dicomnode.imaging import layout
from dicomnode.inspection.report import InspectionReport
from dicomnode.models import DISCLAIMER, Case, LesionCase, PetCtCase
from dicomnode.rendering import wording
from dicomnode.rendering.card import draw_contact_sheet
from dicomnode.rendering.display import SOFT_TISSUE_WINDOW, render_plane
from dicomnode.rendering.fonts import TextStyle
from dicomnode.rendering.panel import draw_panel
from dicomnode.search.answer_objects import RenderInput
from retrieval.errors import ReportableError

MAX_PANELS = 64
_PANEL_PX, _CAPTION_PX, _FOOTER_PX, _MARGIN_PX = 448, 30, 22, 6
_CAPTION_STYLE, _FOOTER_STYLE = TextStyle(17, (240, 240, 240)), TextStyle(11, (165, 172, 182))


def draw_inspection_sheet(report: InspectionReport) -> Image.Image:
    """Return the sheet. Lesions and volumes are numbered as the report lists them."""
    panels = [_render_panel(*item) for item in islice(_iterate_panel_inputs(report), MAX_PANELS)]
    grid = draw_contact_sheet(panels or [_add_caption(None, "No lesion or CT to draw")])
    sheet = Image.new("RGB", (grid.width, grid.height + _FOOTER_PX))
    sheet.paste(grid)
    baseline = sheet.height - _MARGIN_PX
    _FOOTER_STYLE.draw_text(ImageDraw.Draw(sheet), _MARGIN_PX, baseline, DISCLAIMER)
    return sheet


def _iterate_panel_inputs(report: InspectionReport) -> Iterator[tuple[str, RenderInput]]:
    for number, (ct, lesion) in enumerate(report.lesions, start=1):
        box, location = lesion.box, (ct.study_uid, ct.series_uid, ct.phase)
        case: Case = LesionCase(*location, box.centre, (), box, lesion.site)
        source = lesion.finding_source if lesion.finding else lesion.source
        source_text = wording.MODEL_MADE if source == "model" else ""
        caption = ", ".join(filter(None, (wording.format_size(box), source_text, lesion.finding)))
        render_input = RenderInput(case, ct, None, report.create_stack_reader(ct))
        yield f"Lesion {number}: {caption}", render_input
    for number, (ct, detection) in enumerate(report.detections or (), start=1):
        render_input = RenderInput(detection, ct, None, report.create_stack_reader(ct))
        yield f"Detection {number}: {wording.format_measurements(detection)}", render_input
    for number, volume in enumerate(report.volumes, start=1):
        if (ct := volume.stack).modality == "CT":
            pets = [pair.pet for pair in report.pairs if pair.ct is ct]
            middle = ct.slices[len(ct.slices) // 2]
            x, y, z = layout.convert_pixels_to_mm(ct, middle, (ct.columns / 2, ct.rows / 2))
            case = PetCtCase(ct.study_uid, ct.series_uid, ct.phase, (x, y, z), ())
            reader = report.create_stack_reader(ct, *pets)
            render_input = RenderInput(case, ct, pets[0] if pets else None, reader)
            yield f"Volume {number}: middle slice{', with its PET' if pets else ''}", render_input


def _render_panel(caption: str, render_input: RenderInput) -> Image.Image:
    try:
        scene = render_input.load_scene()
    except ReportableError as error:
        return _add_caption(None, f"{caption} is not drawn: {error}")
    if scene.case.box:
        return _add_caption(draw_panel(scene, _PANEL_PX, locator=True), caption)
    plane = render_plane(scene, scene.full_view, SOFT_TISSUE_WINDOW, _PANEL_PX)
    return _add_caption(plane, caption)


def _add_caption(image: Image.Image | None, caption: str) -> Image.Image:
    panel = Image.new("RGB", (_PANEL_PX, _CAPTION_PX + _PANEL_PX))
    if image:
        panel.paste(image, (0, _CAPTION_PX))
    lines = _CAPTION_STYLE.wrap_text(caption, _PANEL_PX - 2 * _MARGIN_PX, 1 if image else 8)
    for row, line in enumerate(lines, start=1):
        _CAPTION_STYLE.draw_text(ImageDraw.Draw(panel), _MARGIN_PX, row * _CAPTION_PX - 9, line)
    return panel
