"""The site map's geometry and rules, with a network that reads each class from the voxel value."""

import numpy as np
import pytest

import retrieval
from retrieval import Box, InputError, Location, Volume
from retrieval.sites.classes import CHANNEL_COUNT, LESION_CHANNEL, UNSCANNED_HU, Tissue
from retrieval.sites.context import OFFSETS, build_pyramid, sample_context

HU_PER_CLASS = 10
LESION_OFFSET = 20


class ValueNetwork:
    def run(self, inputs):
        codes = np.round(inputs[:, np.abs(OFFSETS).sum(axis=1).argmin()] / HU_PER_CLASS).astype(int)
        logits = np.full((len(codes), CHANNEL_COUNT), -10, np.float32)
        logits[np.arange(len(codes)), codes.clip(0) % LESION_OFFSET] = 10
        logits[codes >= LESION_OFFSET, LESION_CHANNEL] = 10
        return logits


def build_cube(centre, width_mm):
    return Box(centre, centre).padded(width_mm / 2)


def build_scan(*regions, shape=(32, 64, 80)):
    """Return a scan at 3 mm, starting at the origin, with each (box, class code) filled in."""
    affine = np.array([[0, 0, 3, 1.5], [0, 3, 0, 1.5], [3, 0, 0, 1.5], [0, 0, 0, 1]])
    volume = Volume(np.zeros(shape, np.float32), affine)
    points = volume.to_mm(np.moveaxis(np.indices(shape), 0, -1))
    for box, code in regions:
        volume.voxels[((points > box.low) & (points < box.high)).all(axis=-1)] = code * HU_PER_CLASS
    return volume


def build_map(*regions, **options):
    return retrieval.compute_site_map(build_scan(*regions, **options), network=ValueNetwork())


CENTRE = (90, 60, 48)
ORGAN = build_cube(CENTRE, 60)
LESION = build_cube(CENTRE, 18)


@pytest.mark.parametrize(
    ("tissue", "expected"),
    [
        (Tissue.RIGHT_MIDDLE_LOBE, Location("lung", "right", "middle")),
        (Tissue.LEFT_LOWER_LOBE, Location("lung", "left", "lower")),
        (Tissue.LEFT_KIDNEY, Location("kidney", "left")),
        (Tissue.LIVER, Location("liver")),
        (Tissue.HEART, Location()),
        (Tissue.OTHER, Location()),
    ],
)
def test_location_follows_the_class(tissue, expected):
    site_map = build_map((ORGAN, tissue))
    assert site_map.locate(LESION) == expected
    assert site_map.locate(Box(CENTRE, CENTRE)) == expected
    assert site_map.locate(build_cube((200, 150, 48), 18)) == Location()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (Tissue.LEFT_UPPER_LOBE, Tissue.LEFT_LOWER_LOBE, Location("lung", "left")),
        (Tissue.LEFT_UPPER_LOBE, Tissue.RIGHT_UPPER_LOBE, Location("lung")),
        (Tissue.LIVER, Tissue.RIGHT_KIDNEY, Location()),
    ],
)
def test_box_across_a_boundary_gets_only_what_both_halves_share(first, second, expected):
    site_map = build_map((ORGAN, first), (Box((90, 30, 18), ORGAN.high), second))
    assert site_map.locate(build_cube(CENTRE, 30)) == expected


def test_unlabelled_tumour_takes_the_site_of_the_enclosing_organ():
    site_map = build_map((ORGAN, Tissue.LIVER), (LESION, Tissue.OTHER))
    assert site_map.locate(LESION).site == "liver"


def test_vessel_inside_an_organ_does_not_take_its_site():
    site_map = build_map((ORGAN, Tissue.LIVER), (LESION, Tissue.GREAT_VESSEL))
    assert site_map.locate(LESION).site == ""


def test_single_slice_is_located():
    scan = build_scan((ORGAN, Tissue.LIVER))
    affine = scan.affine * [0.2, 1, 1, 1]
    affine[2, 3] = 49.5
    thin_slice = Volume(scan.voxels[16:17], affine)
    site_map = retrieval.compute_site_map(thin_slice, network=ValueNetwork())
    assert site_map.locate(build_cube((90, 60, 49.5), 18)).site == "liver"


def test_boxes_limit_the_map_to_a_slab():
    scan, network = build_scan((ORGAN, Tissue.SPLEEN), shape=(160, 64, 80)), ValueNetwork()
    site_map = retrieval.compute_site_map(scan, [LESION], network=network)
    assert site_map.locate(LESION).site == "spleen"
    with pytest.raises(InputError, match="outside the site map"):
        site_map.locate(build_cube((90, 60, 400), 10))


def test_context_marks_unscanned_voxels_and_never_averages_them():
    hu = np.full((9, 30, 30), UNSCANNED_HU)
    hu[4] = 70
    [context] = sample_context(build_pyramid(hu), np.array([[4, 15, 15]]))
    assert set(context) == {70, UNSCANNED_HU}
    assert (context[(OFFSETS[:, 0] == 0) & (np.abs(OFFSETS).max(axis=1) < 14)] == 70).all()
    assert (context[np.abs(OFFSETS).max(axis=1) > 16] == UNSCANNED_HU).all()


def test_box_in_the_air_around_the_body_has_no_site():
    scan = build_scan((ORGAN, Tissue.LIVER), shape=(32, 160, 160))
    scan.voxels[:, 60:], scan.voxels[:, :, 76:] = -1000, -1000
    site_map = retrieval.compute_site_map(scan, network=ValueNetwork())
    assert site_map.locate(LESION).site == "liver"
    assert site_map.locate(build_cube((400, 400, 48), 10)) == Location()


@pytest.mark.parametrize(
    ("code", "width_mm", "length_mm", "expected"),
    [
        (Tissue.GREAT_VESSEL, 30, 30, "great vessel"),
        (Tissue.LEFT_KIDNEY, 60, 60, "kidney"),
        (Tissue.LEFT_KIDNEY, 90, 48, ""),
        (Tissue.LEFT_KIDNEY + LESION_OFFSET, 60, 60, ""),
        (Tissue.LIVER, 60, 60, ""),
        (Tissue.GREAT_VESSEL, 30, 80, ""),
        (Tissue.GREAT_VESSEL, 30, 0, ""),
    ],
)
def test_mark_must_span_a_structure_without_a_lesion(code, width_mm, length_mm, expected):
    site_map = build_map((Box(CENTRE, CENTRE).padded((width_mm / 2, width_mm / 2, 48)), code))
    line = np.add(CENTRE, [(-length_mm / 2, 0, 0), (length_mm / 2, 0, 0)])
    rectangle = Box(CENTRE, CENTRE).padded((length_mm / 2, length_mm / 2, 0))
    assert site_map.find_normal_structure(line) == expected
    assert site_map.find_normal_structure(rectangle.corners) == expected


def test_ball_that_resembles_a_vessel_is_a_lesion():
    site_map = build_map((build_cube(CENTRE, 15), Tissue.GREAT_VESSEL))
    assert site_map.find_normal_structure(np.add(CENTRE, [(-12, 0, 0), (12, 0, 0)])) == ""


def test_crop_never_gives_a_normal_structure():
    vessel = build_cube(CENTRE, 30)
    site_map = build_map((vessel, Tissue.GREAT_VESSEL), shape=(32, 32, 48))
    assert site_map.find_normal_structure(vessel.corners) == ""


def test_invalid_input_is_refused():
    scan, outside = build_scan(), build_cube((-100, 0, 0), 10)
    with pytest.raises(InputError, match="outside the scan"):
        retrieval.identify_site(scan, outside)
    with pytest.raises(InputError, match="outside the scan"):
        build_map().locate(outside)
    with pytest.raises(InputError, match="shape"):
        build_map().find_normal_structure([1, 2, 3])
    for spacing_mm, message in ((1000, "larger than a patient"), (200, "voxels at 3 mm")):
        with pytest.raises(InputError, match=message):
            retrieval.compute_site_map(Volume(np.zeros((9, 9, 9)), np.diag([spacing_mm] * 3 + [1])))
