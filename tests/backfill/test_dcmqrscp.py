"""DCMTK's dcmqrscp: no relational queries, no ModalitiesInStudy, and no counts of objects."""

from contextlib import contextmanager
from datetime import date

from dicomnode.backfill.runner import run_backfill
from dicomnode.backfill.throttle import Throttle
from dicomnode.maintenance.status import get_status
from dicomnode.node import Node
from dicomnode.storage.backfills import BackfillRequest
from dicomnode.synthetic.datasets import SyntheticStudy, save_datasets
from tests.backfill.helpers import (
    copy_to_new_series,
    create_marked_study,
    get_instance_uids,
    get_stored_uids,
)
from tests.local_node import create_settings
from tests.ports import find_free_port
from tests.routing.helpers import run_dcmtk_server
from tests.running_node import run_dcmtk

CONFIGURATION = """
HostTable BEGIN
node = (DICOMNODE, localhost, 1)
HostTable END
AETable BEGIN
PACS {directory} R (100, 64mb) node
AETable END
"""


@contextmanager
def run_dcmqrscp(directory, datasets):
    run_dcmtk("dcmqridx", directory, *save_datasets(datasets, directory))
    (directory / "cfg").write_text(CONFIGURATION.format(directory=directory))
    port = find_free_port()
    with run_dcmtk_server("dcmqrscp", "-c", directory / "cfg", port=port):
        yield port


def test_mark_in_a_separate_study_fetches_its_series_once(tmp_path):
    *images, marks = create_marked_study("Scan", date="20200101")
    marks = copy_to_new_series(
        marks, "filed apart", StudyInstanceUID=SyntheticStudy.from_name("Apart").uid
    )
    marks.StudyDate = "20210101"
    unmarked = [
        copy_to_new_series(images[0], "unmarked"),
        create_marked_study("Plain", date="20210102")[0],
    ]
    request = BackfillRequest("PACS", date(2021, 1, 1), date(2021, 1, 2))
    with (
        run_dcmqrscp(tmp_path / "pacs", [*images, marks, *unmarked]) as port,
        Node(create_settings(tmp_path / "data", ("size",), peers={"PACS": {"port": port}})) as node,
    ):
        first, second = (run_backfill(node, request, Throttle()) for _ in range(2))

        assert (first.study_count, first.failure_count, second.instance_count) == (2, 0, 0)
        assert (get_stored_uids(node.store), get_status(node.store).lesions) == (
            get_instance_uids([*images, marks]),
            1,
        )


def test_a_study_without_a_date_is_found_when_no_dates_are_given(tmp_path):
    undated = create_marked_study("Undated")
    for instance in undated:
        instance.StudyDate = ""
    with (
        run_dcmqrscp(tmp_path / "pacs", undated) as port,
        Node(create_settings(tmp_path / "data", ("size",), peers={"PACS": {"port": port}})) as node,
    ):
        run_backfill(node, BackfillRequest("PACS"), Throttle())
        assert get_stored_uids(node.store) == get_instance_uids(undated)
