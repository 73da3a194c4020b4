import numpy as np
import pytest

from retrieval import Box


def test_overlap_equals_the_count_of_shared_unit_cells():
    rng = np.random.default_rng(0)
    for corners in np.sort(rng.integers(0, 6, (300, 2, 2, 3)), axis=2):
        masks = np.zeros((2, 6, 6, 6), bool)
        for mask, (low, high) in zip(masks, corners, strict=True):
            mask[*map(slice, low, high, strict=True)] = True
        first, second = (Box(*pair) for pair in corners)
        intersection, union = masks.all(axis=0).sum(), masks.any(axis=0).sum()
        assert first.compute_intersection_mm3(second) == intersection
        assert first.iou(second) == pytest.approx(intersection / max(union, 1))
