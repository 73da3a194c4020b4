import pytest

from dicomnode.storage.migrations import open_store
from tests.labels.catalogue_builder import CatalogueBuilder


@pytest.fixture
def archive(tmp_path):
    with open_store(tmp_path / "data") as store:
        yield CatalogueBuilder(store)
