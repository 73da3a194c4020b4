import numpy as np
import pytest

import retrieval
from dicomnode.dicom.building import encode_file
from dicomnode.synthetic.archive import (
    LESION_TYPES,
    PETCT,
    TUMOURS,
    generate_lesion_case,
    generate_petct_case,
)
from retrieval.lesion.lung import is_in_lung
from tests.synthetic.marked_archive import ARCHIVE_SIZE, generate_marked_archive


@pytest.fixture(scope="module")
def cases():
    return generate_marked_archive()


def assert_found_by_hsm(case):
    description = retrieval.method("hsm").describe_study(case.ct, case.suv)
    assert description.has_focus
    assert (
        np.linalg.norm(np.subtract(description.origin, case.box.centre)) < max(case.box.widths) / 2
    )


def test_the_archive_is_small_and_called_synthetic(cases):
    instances = [instance for case in cases for instance in case.datasets]
    assert len({case.study.patient_id for case in cases}) == ARCHIVE_SIZE
    assert len({instance.SOPInstanceUID for instance in instances}) == len(instances) < 1500
    for case in cases:
        for keyword in ("PatientName", "StudyDescription", "SeriesDescription"):
            assert str(case.datasets[-1].get(keyword)).startswith("Synthetic")


def test_each_lesion_lies_in_its_organ_and_is_most_like_one_of_its_kind(cases):
    lesions = [case for case in cases if case.kind != PETCT]
    comb = retrieval.method("comb")
    vectors = np.array([comb.describe(case.ct, case.box) for case in lesions])
    nearest = [lesions[np.argsort(comb.distances(vector, vectors))[1]] for vector in vectors]
    assert np.mean([a.kind == b.kind for a, b in zip(lesions, nearest, strict=True)]) >= 0.9
    for case in lesions:
        assert is_in_lung(case.ct, case.box) == (LESION_TYPES[case.kind].site == "Lung")


def test_each_pet_ct_has_its_origin_in_the_tumour(cases):
    petcts = [case for case in cases if case.kind == PETCT]
    assert len(petcts) == len(TUMOURS)
    for case in [*petcts, generate_petct_case(1, small=True)]:
        assert_found_by_hsm(case)


@pytest.mark.parametrize("kind", LESION_TYPES)
def test_a_small_case_contains_its_lesion_and_is_determined_by_its_seed(kind):
    first, repeat, other = (
        generate_lesion_case(3, kind, seed=seed, small=True) for seed in (0, 0, 1)
    )
    assert first.ct.bounds.compute_intersection_mm3(first.box) == pytest.approx(
        np.prod(first.box.widths)
    )
    assert list(map(encode_file, first.datasets)) == list(map(encode_file, repeat.datasets))
    assert first.query_uid != other.query_uid and first.box != other.box
