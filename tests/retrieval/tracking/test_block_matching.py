import numpy as np
import pytest
from skimage.feature import match_template

from retrieval.tracking.block_matching import correlate_template


@pytest.mark.parametrize("seed", range(20))
def test_correlation_equals_that_of_scikit_image(seed):
    rng = np.random.default_rng(seed)
    template = rng.normal(-500, 200, rng.integers(2, 8, 3))
    window = rng.normal(-500, 200, template.shape + rng.integers(0, 12, 3))

    actual = correlate_template(window, template)

    np.testing.assert_allclose(actual, match_template(window, template), atol=1e-9)


def test_correlation_is_zero_where_the_window_or_the_template_is_constant():
    window = np.random.default_rng(0).normal(0, 300, (15, 15, 15))
    window[:9] = -1000

    assert not correlate_template(window, window[-7:, :7, :7])[:3].any()
    assert not correlate_template(window, window[:7, :7, :7]).any()
