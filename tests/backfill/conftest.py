import pytest

from dicomnode.synthetic.datasets import save_datasets
from tests.backfill.helpers import list_all_datasets
from tests.orthanc import Orthanc
from tests.ports import find_free_port


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("archive")
    save_datasets(list_all_datasets(), path)
    return path


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    """An Orthanc that holds the archive, and gives no more than three results to any query."""
    port = find_free_port()
    with Orthanc(tmp_path_factory.mktemp("pacs"), {"DICOMNODE": port}, LimitFindResults=3) as pacs:
        pacs.upload(*list_all_datasets())
        yield pacs
