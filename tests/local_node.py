"""A node inside the test's own process: the store, pipeline and search, without the network."""

from contextlib import contextmanager

from dicomnode.dicom.building import encode_file
from dicomnode.maintenance.status import get_status
from dicomnode.node import Node
from dicomnode.routing.triggers import create_pipeline
from dicomnode.search.engine import search_similar
from dicomnode.search.query import SimilarityQuery
from dicomnode.settings import Settings
from dicomnode.storage.cases import list_study_lesions
from dicomnode.storage.generations import GENERATIONS
from dicomnode.storage.job_queue import JOBS
from dicomnode.synthetic.archive import generate_lesion_case
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report


def create_marked_study(
    name, look=1, kind="spiculated", finding="Nodule", site="Lung", **study_fields
):
    """Return a small synthetic study, its images, its report and its box. `look` seeds the scan."""
    case, study = (
        generate_lesion_case(look, kind, small=True),
        SyntheticStudy.from_name(name, **study_fields),
    )
    images = build_ct_series(case.ct, study)
    return study, images, build_report(images, case.box, finding=finding, site=site), case.box


class LocalNode:
    def __init__(self, node, pipeline=None):
        self.node, self.store, self.pipeline = node, node.store, pipeline

    def send(self, *datasets, source="PACS", settle=True, live=True):
        receipts = [self.node.receive(encode_file(d), source=source, live=live) for d in datasets]
        if settle:
            self.wait_until_idle()
        return [receipt.outcome for receipt in receipts]

    def add_marked_study(self, *arguments, **keywords):
        """Send the result of `create_marked_study`, and return it."""
        _, images, marks, _ = marked_study = create_marked_study(*arguments, **keywords)
        self.send(*images, marks)
        return marked_study

    def wait_until_idle(self):
        def is_idle():
            self.pipeline.raise_startup_error()
            with self.store.read() as txn:
                return GENERATIONS.has(txn, "current") and not JOBS.count(txn)

        assert self.store.wait_until(is_idle, 200)

    def search_similar(self, to, **keywords):
        return search_similar(self.node, SimilarityQuery(str(to), **keywords), actor="test")

    def find_hit_studies(self, to, **keywords):
        return [hit.case.study_uid for hit in self.search_similar(to, **keywords).hits]

    def list_lesions(self, study):
        with self.store.read() as txn:
            return list_study_lesions(txn, study.uid)

    def list_problems(self, *uids):
        """Return the problems that name any of these UIDs."""
        return [
            line for line in get_status(self.store).problems if any(uid in line for uid in uids)
        ]


def create_settings(data_directory, methods=("nodule", "comb", "hsm"), **overrides):
    index = {"workers": 1, "methods": methods}
    return Settings(
        **{
            "data": data_directory,
            "dicom": {"quiet_seconds": 0.1},
            "index": index,
            "detection": {"enabled": False},
            **overrides,
        }
    )


@contextmanager
def start_local_node(data_directory, **settings):
    with (
        Node(create_settings(data_directory, **settings)) as node,
        create_pipeline(node) as pipeline,
    ):
        yield LocalNode(node, pipeline)
