"""A nodule's density class and margin."""

import numpy as np
import pytest

import retrieval
from retrieval import Volume
from tests import prerequisites
from tests.retrieval.balls import make_ball, reorient_volume
from training.margin import load_nodules


def make_nodule(radius_mm, hu, core_radius_mm=0, core_hu=40):
    """Return the CT and the outline of a ball, which may have a core of another density."""
    ct, _ = make_ball(radius_mm, hu)
    voxels = ct.voxels
    if core_radius_mm:
        voxels = voxels + make_ball(core_radius_mm, core_hu - hu, 0, noise_hu=0)[0].voxels
    mask = make_ball(radius_mm, 100, -100, noise_hu=0)[0].voxels > 0
    return Volume(voxels, ct.affine), retrieval.measure_mask(ct, mask)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((10, 40), "solid"),
        ((2.5, 40), "solid"),
        ((8, 900), "solid"),
        ((16, 40, 8, -1000), "solid"),
        ((12, -550), "ground-glass"),
        ((3, -600), "ground-glass"),
        ((12, -600, 3.5), "part-solid"),
        ((12, -600, 7), "part-solid"),
    ],
)
def test_density_class_of_a_ball(arguments, expected):
    assert retrieval.classify_nodule(*make_nodule(*arguments)).density == expected


def test_a_crop_and_another_orientation_give_the_same_classes():
    ct, outline = make_nodule(6, 40)
    expected = retrieval.classify_nodule(ct, outline)
    assert expected.margin == "smooth"
    for other in (ct.crop(outline.box.padded(3)), reorient_volume(ct, (2, 0, 1), (0, 2))):
        assert retrieval.classify_nodule(other, outline) == expected


def test_one_voxel_can_be_classified():
    ct, _ = make_ball()
    mask = np.zeros(ct.voxels.shape)
    mask[9, 30, 30] = 1
    assert retrieval.classify_nodule(ct, retrieval.measure_mask(ct, mask)).density == "solid"


def test_classes_agree_with_the_ratings_of_held_out_patients():
    nodules = load_nodules(prerequisites.require_data("lidc-cubes"), is_held_out=True)
    results = [(n, retrieval.classify_nodule(n.ct, n.outline)) for n in nodules]
    assert np.mean([nodule.density == result.density for nodule, result in results]) > 0.85
    stated = [nodule.has_margin(result.margin) for nodule, result in results if result.margin]
    assert np.mean(stated) > 0.8 and len(stated) > len(nodules) / 2
