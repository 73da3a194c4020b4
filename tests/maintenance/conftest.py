import shutil
from types import SimpleNamespace

import pytest

from dicomnode.storage import outbox
from tests.maintenance.helpers import (
    METHOD_SETTINGS,
    InProcessService,
    create_marked_scan,
    take_snapshot,
)


@pytest.fixture(scope="session")
def _archive_template(tmp_path_factory):
    scans = [create_marked_scan(n) for n in range(4)]
    studies = [study for study, *_ in scans]
    with InProcessService(tmp_path_factory.mktemp("original")) as served:
        served.add_scans(*scans)
        served.add_labels_and_feedback(studies)
        answer = served.local.search_similar(studies[0].uid)
        with served.node.store.write() as txn:
            outbox.close_delivery(
                txn, outbox.enqueue_answer(txn, answer, "PACS", "test"), sent=True
            )
        return served.data, scans, studies, take_snapshot(served.node, studies)


@pytest.fixture
def archive(_archive_template, tmp_path):
    """A stopped node with four labelled studies, feedback and a sent answer."""
    template_directory, scans, studies, before = _archive_template
    data, config = tmp_path / "dicomnode-data", tmp_path / "dicomnode.toml"
    shutil.copytree(template_directory, data)
    config.write_text(f"[index]\nworkers = 1\n{METHOD_SETTINGS}")
    return SimpleNamespace(data=data, config=config, scans=scans, studies=studies, before=before)
