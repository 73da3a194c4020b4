from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from dicomnode.imaging.model import ImageReference
from dicomnode.models import DISCLAIMER, Label, Outcome
from dicomnode.rendering import fonts, wording
from dicomnode.rendering.card import CARD_PX, draw_card, draw_contact_sheet
from dicomnode.rendering.display import (
    BONE_WINDOW,
    LUNG_WINDOW,
    SOFT_TISSUE_WINDOW,
    Display,
    Scene,
    choose_display,
    get_display_region,
)
from dicomnode.rendering.fonts import TextStyle
from dicomnode.rendering.panel import MARK_COLOUR, draw_locator, draw_panel
from dicomnode.rendering.summary import SUMMARY_WIDTH_PX, draw_summary
from dicomnode.rendering.theme import READER_COLOUR
from dicomnode.synthetic.archive import generate_lesion_case, generate_petct_case
from retrieval.geometry import Box, Volume
from tests.rendering.factories import (
    make_answer,
    make_hit,
    make_lesion,
    make_outlined_lesion,
    make_petct,
)

BOX = Box((-10, -10, -10), (10, 10, 10))
IMAGE = ImageReference("1.2.3", "1.2", "1.2.3.4")
TWO_PX_PER_MM = Display(SOFT_TISSUE_WINDOW, 56)  # at 112 pixels, which is too small for text


def make_volume(steps, shape=(21, 61, 61)):
    """Return a ball 20 mm wide at the origin, and a brighter one to the patient's left front."""
    affine = np.eye(4)
    affine[:3, :3] = np.transpose(steps)
    affine[:3, 3] = -affine[:3, :3] @ (np.subtract(shape, 1) / 2)
    points = Volume(np.zeros(shape), affine).to_mm(np.moveaxis(np.indices(shape), 0, -1))
    ball = np.linalg.norm(points, axis=-1) <= 10
    marker = np.linalg.norm(points - (20, -20, 0), axis=-1) <= 6
    return Volume(np.select([ball, marker], [40, 1000], -160).astype(np.int16), affine)


AXIAL = make_volume([(0, 0, 2), (0, 1, 0), (1, 0, 0)])
SCENE = Scene(AXIAL, None, make_lesion(BOX))


def render_pixels(volume, suv=None):
    return np.asarray(draw_panel(Scene(volume, suv, make_lesion(BOX)), 112, TWO_PX_PER_MM)).astype(
        int
    )


def get_bounds(mask):
    """Return left, top, right and bottom."""
    return np.array([*np.argwhere(mask).min(axis=0)[::-1], *np.argwhere(mask).max(axis=0)[::-1]])


def rotate_vectors(degrees, axis, steps):
    return Rotation.from_euler(axis, degrees, degrees=True).apply(steps)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_the_image_is_independent_of_storage_order(order):
    for flips in product((1, -1), repeat=3):
        steps = AXIAL.affine[:3, :3].T[list(order)] * np.array(flips)[:, None]
        stored = make_volume(steps, np.take(AXIAL.voxels.shape, order))
        assert abs(render_pixels(stored) - render_pixels(AXIAL)).max() <= 1


@pytest.mark.parametrize(
    "volume",
    [
        AXIAL,
        make_volume([(0, 0, 2), (0, 0.5, 0), (1.5, 0, 0)], (5, 121, 41)),
        make_volume([(0, 0, 2), (0, 1, 0), (1, 0, 0)], (1, 61, 61)),
        make_volume([(0, 0, 2), *rotate_vectors(8, "x", [(0, 1, 0), (1, 0, 0)])]),
        make_volume(rotate_vectors(40, "z", AXIAL.affine[:3, :3].T), (3, 91, 91)),
        make_volume(rotate_vectors(50, "y", np.eye(3)[::-1]), (61, 61, 61)),
    ],
    ids=["plain", "oblong pixels", "one slice", "gantry tilt", "rotated", "oblique"],
)
def test_the_patients_left_is_on_the_right_and_a_ball_is_round(volume):
    image = render_pixels(volume)
    assert np.argwhere(image.min(axis=-1) > 250).mean(axis=0) == pytest.approx((16, 96), abs=2)
    ball = image[32:80, 32:80, 0] > 64
    assert get_bounds(ball) + 32 == pytest.approx((36, 36, 75, 75), abs=2)


def test_a_lone_coronal_slice_is_shown_as_one_with_the_head_up():
    voxels = np.full((1, 41, 41), -160)
    voxels[0, 30:] = 1000  # rows rise towards the head
    affine = np.array([(0, 0, 1, -20), (1, 0, 0, 0), (0, 1, 0, -20), (0, 0, 0, 1)])
    assert Scene(Volume(voxels, affine), None, make_lesion(BOX)).side_letters == "RLHF"
    assert np.argwhere(render_pixels(Volume(voxels, affine)).min(axis=-1) > 250)[:, 0].max() < 56


def test_the_outline_surrounds_the_lesion_and_covers_none_of_it():
    image = render_pixels(AXIAL)
    assert get_bounds((image == MARK_COLOUR).all(axis=-1)) == pytest.approx((33, 33, 79, 79), abs=1)
    assert np.ptp(image[36:76, 36:76], axis=-1).max() == 0


def select_slice(volume, index):
    return volume.crop_indices(np.array([index, 0, 0]), np.array([index + 1, 61, 61]))


def locate_colour(image, colour):
    return get_bounds(np.abs(np.asarray(image).astype(int) - colour).max(axis=-1) < 50)


@pytest.mark.parametrize(("index", "radius_mm"), [(10, 10), (13, 8)])
def test_the_marked_slice_shows_its_own_section_and_the_line(index, radius_mm):
    z_mm = 2 * (index - 10)
    line = ((-6, 3, z_mm), (5, 3, z_mm))
    case = make_outlined_lesion(AXIAL, AXIAL.voxels == 40, mark_lines=(line,), marked_image=IMAGE)
    image = draw_panel(Scene(select_slice(AXIAL, index), None, case), 448, TWO_PX_PER_MM)
    expected_px = 224 + 8 * np.array([-radius_mm, -radius_mm, radius_mm, radius_mm])
    assert locate_colour(image, MARK_COLOUR) == pytest.approx(expected_px, abs=5)
    assert locate_colour(image, READER_COLOUR) == pytest.approx((176, 248, 264, 248), abs=2)


def test_a_mark_from_another_slice_or_plane_is_not_drawn():
    lines = ((-6, 0, 4), (6, 0, 4)), ((0, 0, -8), (0, 0, 8)), ((1, 2, 0),)
    [path] = Scene(AXIAL, None, make_lesion(BOX, mark_lines=lines)).mark_paths
    assert path.tolist() == [[1, 2]]


def test_the_scale_bar_length_matches_its_label(drawn_lines):
    dark = Scene(Volume(AXIAL.voxels * 0 - 1000, AXIAL.affine), None, make_lesion(BOX))
    image = np.asarray(draw_panel(dark, 400, Display(LUNG_WINDOW, 80)))
    assert drawn_lines == ["R", "L", "A", "20 mm"]
    assert (image[392, :, 0] > 200).sum() == 100


def test_a_case_between_slices_shows_one_slice_not_a_blend():
    voxels = np.stack([np.full((61, 61), -160), np.full((61, 61), 240)])
    affine = np.array([(0, 0, 1, -30), (0, 1, 0, -30), (5, 0, 0, -3), (0, 0, 0, 1)])
    assert render_pixels(Volume(voxels, affine))[56, 56].tolist() == [255, 255, 255]


def test_pet_is_fused_where_it_lies_on_its_own_grid():
    pet = make_volume([(0, 0, -3), (0, -4, 0), (-4, 0, 0)], (5, 21, 21))
    fused = render_pixels(AXIAL, Volume(np.where(pet.voxels == 1000, 6.0, 0.3), pet.affine))
    warm = fused[..., 0] - fused[..., 2] > 60
    assert np.argwhere(warm).mean(axis=0) == pytest.approx((16, 96), abs=2)


def test_a_scan_that_misses_the_case_is_drawn_blank():
    far = Scene(AXIAL, None, make_lesion(Box((0, 0, 500), (9, 9, 509)), site=""))
    assert not np.asarray(draw_panel(far, 100))[45:55, 45:55].any()


def test_the_region_is_all_that_drawing_needs():
    synthetic = generate_petct_case(1, small=True)
    case = make_petct(synthetic.box.centre)
    ct, suv = (
        synthetic.ct.crop(get_display_region(case)),
        synthetic.suv.crop(get_display_region(case)),
    )
    assert max(len(ct.voxels), len(suv.voxels)) <= 2
    whole, part = (
        draw_panel(Scene(*scans, case), 200) for scans in [(synthetic.ct, synthetic.suv), (ct, suv)]
    )
    assert abs(np.subtract(whole, part, dtype=int)).max() <= 2
    assert draw_locator(Scene(ct, None, make_lesion(synthetic.box)), 96).size == (96, 96)
    assert draw_locator(SCENE, 96) is None


def test_the_window_follows_the_tissue_where_no_site_is_named():
    windows = {
        "solid": LUNG_WINDOW,
        "calcified": LUNG_WINDOW,
        "ground-glass": LUNG_WINDOW,
        "cyst": SOFT_TISSUE_WINDOW,
    }
    for kind, window in windows.items():
        synthetic = generate_lesion_case(1, kind, small=True)
        case = make_lesion(synthetic.box, site="")
        assert (
            choose_display(Scene(synthetic.ct.crop(get_display_region(case)), None, case)).window
            == window
        )
    sclerotic = Volume(AXIAL.voxels + 500, AXIAL.affine)
    assert choose_display(Scene(sclerotic, None, make_lesion(BOX, site=""))).window == BONE_WINDOW


def test_a_lung_window_needs_lung_in_view():
    for kind, window in {"solid": LUNG_WINDOW, "cyst": SOFT_TISSUE_WINDOW}.items():
        synthetic = generate_lesion_case(1, kind, small=True)
        assert (
            choose_display(
                Scene(synthetic.ct, None, make_lesion(synthetic.box, site="lung"))
            ).window
            == window
        )


def test_the_scale_is_the_querys_unless_the_hit_would_not_fit():
    small, large = (Scene(AXIAL, None, make_lesion(BOX.padded(mm))) for mm in (-5, 50))
    assert choose_display(SCENE, small) == choose_display(SCENE)
    assert choose_display(SCENE, large).width_mm > 120


@pytest.fixture
def drawn_lines(monkeypatch):
    """Collect each drawn line of text, and assert that it lies within its image."""
    lines, draw_text = [], TextStyle.draw_text

    def record_line(style, canvas, x, baseline, text, align=0):
        start = x - align * style.measure_width(text)
        assert 0 <= start <= start + style.measure_width(text) <= canvas.im.size[0]
        assert baseline < canvas.im.size[1]
        lines.append(text)
        draw_text(style, canvas, x, baseline, text, align)

    monkeypatch.setattr(TextStyle, "draw_text", record_line)
    return lines


def make_card(hit_fields=None, **answer_fields):
    hit = replace(make_hit(SCENE.case), **hit_fields or {})
    answer = make_answer(SCENE.case, hit, **answer_fields)
    return draw_card(answer, hit, SCENE, Scene(AXIAL, None, hit.case))


def test_a_card_shows_the_hit_details_and_only_the_deidentified_label(drawn_lines):
    identifying_label = Label("Carcinoma of Synthetic^Case007", "diagnosis", "study")
    make_card(
        {"label": identifying_label, "case": make_lesion(BOX, site="")}, subject="Lesion 2 of 3"
    )
    assert set(drawn_lines) >= {
        *("Similar case 1 of 1", "Very close in appearance", "OTHER PATIENT"),
        *("Lesion 2 of 3", "Solid nodule", "Reader's finding, lesion", "Box 20 × 20 × 20 mm"),
        *("Site", "Unknown", "Case K7M2-9QXD", DISCLAIMER),
    }
    text = " ".join(drawn_lines)
    assert "Method COMB" in text
    assert not any(part in text for part in ("Case007", wording.NONE_CLOSE, wording.REPLACES))


def test_a_card_marks_a_distant_hit_a_replacement_and_the_same_patient(drawn_lines):
    make_card({"is_close": False, "same_patient": True}, replaces="1.2.3")
    assert {"Not close", f"{wording.NONE_CLOSE} {wording.REPLACES}"} <= set(drawn_lines)
    assert "OTHER PATIENT" not in drawn_lines


OUTLINED = make_outlined_lesion(AXIAL, AXIAL.voxels == 40, side="left", lobe="lower")
MALIGNANT = Outcome("Adenocarcinoma", "malignant", "pathology")


def test_a_card_shows_the_outcome_and_the_facts_side_by_side(drawn_lines):
    make_card({"case": OUTLINED, "outcome": MALIGNANT})
    assert set(drawn_lines) >= {
        *("Adenocarcinoma", "Malignant, by pathology", "Reader's finding: Solid nodule"),
        *("Solid, mean 40 HU", "Smooth", "Left lower lobe", "Not measured: it has no outline."),
    }
    names = "Size", "Density", "Margin", "Site", "Source"
    assert [drawn_lines.count(name) for name in names] == [2] * 5
    assert "%" not in "".join(drawn_lines)


def make_summary(*hits):
    answer = make_answer(OUTLINED, *hits)
    scenes = [Scene(AXIAL, None, hit.case) for hit in wording.list_tile_hits(answer)]
    return draw_summary(answer, Scene(AXIAL, None, OUTLINED), scenes)


def test_a_summary_shows_ten_close_hits_and_counts_them_all(drawn_lines):
    hits = [make_hit(OUTLINED, n, outcome=MALIGNANT, case_code=f"C{n}") for n in range(1, 13)]
    hits[0] = make_hit(OUTLINED, 1, outcome=MALIGNANT, case_code="C1", closeness=0.2)
    hits[1] = make_hit(OUTLINED, 2, case_code="C2", card_label=Label("x " * 999, "model", "study"))
    assert make_summary(*hits).width == SUMMARY_WIDTH_PX
    codes = [line for line in drawn_lines if line.startswith("Case ")]
    assert codes == [f"Case C{n}" for n in range(2, 12)]
    assert set(drawn_lines) >= {
        "OTHER PATIENTS: 11 close cases, the first 10 shown",
        *("Outcomes: 10 malignant, 1 unknown", "Volume", "Automatic outline", DISCLAIMER),
    }


def test_a_summary_without_hits_has_the_measurements(drawn_lines):
    make_summary()
    assert {"No close earlier case was found.", "Left lower lobe"} <= set(drawn_lines)
    assert not any("OTHER" in line for line in drawn_lines)


def test_both_panels_share_window_and_scale():
    image = np.asarray(make_card({"case": make_lesion(BOX, site="liver")}))
    assert np.array_equal(image[130:470, 10:378], image[130:470, 390:758])


def test_a_long_label_is_truncated_within_the_hit_column(drawn_lines):
    long_card = make_card({"card_label": Label("Плоскоклеточный рак " * 500, "diagnosis", "study")})
    assert sum(line.endswith("…") for line in drawn_lines) == 1
    assert "Confirmed diagnosis, whole study" in drawn_lines
    assert np.array_equal(np.asarray(long_card)[:, :386], np.asarray(make_card())[:, :386])


def test_a_label_that_no_font_has_is_not_drawn_as_boxes(drawn_lines, monkeypatch):
    monkeypatch.setattr(fonts, "_find_system_fonts", list)
    make_card({"card_label": Label("\U00013000\U00013001", "finding", "lesion")})
    assert "Label: see the image comments" in " ".join(drawn_lines)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.text(st.sampled_from("iW é-Яس腺\n"), max_size=80), st.integers(1, 3))
def test_wrapped_lines_fit_and_truncation_is_marked(text, max_lines):
    style = TextStyle(20, MARK_COLOUR)
    lines = style.wrap_text(text, 200, max_lines)
    assert len(lines) <= max_lines
    assert all(style.measure_width(line) <= 202 for line in lines)
    assert lines[-1].endswith("…") or "".join("".join(lines).split()) == "".join(text.split())


@pytest.mark.parametrize(("count", "columns", "rows"), [(1, 1, 1), (3, 3, 1), (4, 2, 2), (5, 3, 2)])
def test_a_sheet_holds_every_card(count, columns, rows):
    image = make_card()
    sheet = draw_contact_sheet([image] * count)
    assert (sheet.width // CARD_PX, sheet.height // CARD_PX) == (columns, rows)
    assert sheet.crop((0, 0, CARD_PX, CARD_PX)) == image


def test_an_empty_sheet_has_a_notice(drawn_lines):
    draw_contact_sheet([])
    assert drawn_lines == [wording.NO_HITS, DISCLAIMER]
