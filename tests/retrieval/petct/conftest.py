import pytest

from dicomnode.research.scans import read_petct
from tests.prerequisites import require_data


@pytest.fixture(scope="session")
def acrin():
    directory = require_data("petct/acrin-nsclc-042")
    return read_petct(directory / "ct", directory / "pet")
