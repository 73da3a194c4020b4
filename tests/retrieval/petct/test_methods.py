import re
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from scipy import ndimage

import retrieval
from retrieval.errors import InputError
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.geometry import Volume
from retrieval.learning.cases import LazyCase
from retrieval.model import ModelSource
from retrieval.petct.thorax import find_thorax
from tests.retrieval.petct.phantom import IN_LUNG, make_chest, mirror_volume, translate_volume

NAMES = [name for name, entry in retrieval.METHODS.items() if entry.kind == "petct"]
AT_WALL = (-118, 10, 10)


@cache
def make_thorax(tumour=IN_LUNG, radius=15, seed=0):
    return find_thorax(*make_chest(tumour, radius, seed=seed))


def compute_distances(query, *others):
    hsm = retrieval.method("hsm")
    return hsm.distances(hsm.describe(*query), [hsm.describe(*other) for other in others])


@pytest.mark.parametrize("name", NAMES)
def test_method_describes_study_and_slices(name):
    method = retrieval.method(name)
    study, again, other = map(
        method.describe_thorax, (make_thorax(), make_thorax(seed=1), make_thorax(AT_WALL, 35))
    )
    assert re.fullmatch("[A-Z0-9_]{1,16}", name.upper())
    assert method.name == name
    assert method.version != method.slice_space.version
    assert study.has_focus
    for descriptor in study.descriptor, *(description.descriptor for description in study.slices):
        assert descriptor.dtype == np.float32
        assert descriptor.shape == (method.metric.dimensions,)
        assert np.isfinite(descriptor).all()
    same, near, far = method.distances(
        study.descriptor, [s.descriptor for s in (study, again, other)]
    )
    assert same == 0
    assert near < far


def restack_volume(volume, order, flips):
    voxels, affine = volume.voxels.transpose(order), volume.affine[:, [*order, 3]]
    for axis in flips:
        affine[:, 3] += affine[:, axis] * (voxels.shape[axis] - 1)
        affine[:, axis] *= -1
    return Volume(np.flip(voxels, flips), affine)


def test_descriptor_depends_on_the_anatomy_alone():
    ct, suv = make_chest()
    distances = compute_distances(
        (ct, suv),
        (restack_volume(ct, (0, 1, 2), (1, 2)), restack_volume(suv, (0, 1, 2), (0, 2))),
        (restack_volume(ct, (1, 0, 2), (0,)), restack_volume(suv, (2, 1, 0), ())),
        (Volume(ct.voxels.astype(float), ct.affine), suv),
        (translate_volume(ct, (31, -17, 803)), translate_volume(suv, (31, -17, 803))),
        (mirror_volume(ct), mirror_volume(suv)),
    )
    assert distances.max() < 0.5


def test_tilted_gantry_changes_little():
    ct, suv = make_chest()
    shear = np.eye(4)
    shear[1, 0], shear[1, 3] = 0.3, -20
    voxels = ndimage.affine_transform(
        ct.voxels, shear, output_shape=(70, 90, 120), order=1, cval=-1000
    )
    tilted, other = compute_distances(
        (ct, suv), (Volume(voxels, ct.affine @ shear), suv), make_chest(AT_WALL)
    )
    assert tilted < other / 2


def test_tumour_matches_mirrored_tumour_in_other_lung():
    opposite, elsewhere = compute_distances(
        make_chest((-80, 20, 50)), make_chest((80, 20, 50)), make_chest((-70, -45, 50))
    )
    assert opposite < elsewhere


def test_real_study_is_nearer_its_mirror_image_than_any_shifted_pet(acrin):
    ct, suv = acrin
    shifts_mm = 25 * np.vstack([np.eye(3), -np.eye(3)])
    mirror, *shifted = compute_distances(
        acrin, map(mirror_volume, acrin), *((ct, translate_volume(suv, s)) for s in shifts_mm)
    )
    assert mirror < min(shifted) / 50


def test_lines_cross_at_the_origin_and_end_at_the_midline():
    key = (
        retrieval.method("hsm")
        .describe_thorax(make_thorax())
        .slices[make_thorax().layout.key_slice]
    )
    lines = retrieval.method("hsm").list_partition_lines(key.half, key.origin)
    assert [level for level, *_ in lines] == [0] * 4 + [1] * 2 + [2] * 4
    assert key.half.high[0] == pytest.approx(0, abs=2)
    (_, across, _), (_, down, _) = lines[4:6]
    assert (down[0], across[1], down[2]) == pytest.approx(key.origin)


def test_describing_imports_no_heavy_library():
    code = "import sys, retrieval; retrieval.method('hsm'); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"sklearn", "skimage", "numba"} & set(loaded.stdout.split())


def test_model_of_another_method_is_refused():
    for other in "bow", "bosw", "region":
        with pytest.raises(InputError, match="another method"):
            retrieval.method("hsm", ModelSource(fitted={"hsm": ModelSource()[other]}))


def test_shipped_weights_are_learned_and_tied_per_block():
    shipped = retrieval.method("hsm")
    for space in shipped.space, shipped.slice_space:
        blocks = space.metric.weights.reshape(21, 16)
        assert not np.ptp(blocks, axis=1).any() and np.ptp(blocks) > 1
    assert (retrieval.method("hsm_uniform").metric.weights == 1).all()


def test_fitting_learns_a_codebook_and_both_weights():
    centres = [IN_LUNG, AT_WALL] * 3
    cases = [
        LazyCase(lambda p=centre, s=seed: make_chest(p, seed=s))
        for seed, centre in enumerate(centres)
    ]
    truth = GroundTruth(np.arange(6), np.array(["lung", "wall"] * 3))
    shipped = retrieval.method("hsm")
    hsm = retrieval.method("hsm", ModelSource(fitted=shipped.fit(cases, truth, ModelSource())))

    assert hsm.version != shipped.version
    for space in hsm.space, hsm.slice_space:
        assert space.metric.weights.min() == 0
        assert space.metric.weights.mean() == pytest.approx(1)
    distances = hsm.distances(
        hsm.describe(*make_chest(seed=9)), list(map(hsm.describe_case, cases))
    )
    assert distances[::2].max() < distances[1::2].min()
