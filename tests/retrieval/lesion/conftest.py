import pytest

from benchmarks.grow import iterate_outlined_nodules
from dicomnode.research.scans import open_ct
from retrieval import Box
from tests import prerequisites


@pytest.fixture(scope="session")
def outlined_nodules():
    """Every tenth LIDC nodule, padded with lung."""
    return list(iterate_outlined_nodules(prerequisites.require_data("lidc-nodules"), every=10))


@pytest.fixture(scope="session")
def chest_ct_and_box():
    """A whole chest CT, and the box of its nodule, which lies against the spine."""
    box = Box((-7.4, -6.5, 1173), (14.2, 11.8, 1189))
    return open_ct(prerequisites.require_data("ct/nlst-sybil/ct"))(box, 1000), box
