"""A small archive with every kind of primary data, and snapshots to compare it with later."""

import json
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np

import retrieval
from dicomnode.labels.diagnoses import assign_diagnosis
from dicomnode.maintenance.status import get_status
from dicomnode.service import start_service
from dicomnode.settings import load_settings
from dicomnode.storage import backlog
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.generations import GENERATIONS
from dicomnode.storage.job_queue import JOBS
from dicomnode.storage.outbox import DELIVERIES
from dicomnode.storage.user_labels import FEEDBACK, CaseLocator, set_feedback
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report
from tests.local_node import LocalNode
from tests.routing.helpers import run_command
from tests.running_node import RunningNode

METHOD_SETTINGS = 'methods = ["hist", "size"]\n'


def create_marked_scan(name, slices=6, size=24, **fields):
    """Return a tiny synthetic study with one marked ball: the study, its images and its report."""
    study = SyntheticStudy.from_name(name, **fields)
    generator = np.random.default_rng(list(study.uid.encode()))
    affine = np.array([[0, 0, 1.5, 0], [0, 1.5, 0, 0], [3.0, 0, 0, 0], [0, 0, 0, 1]])
    volume = retrieval.Volume(generator.normal(-800, 30, (slices, size, size)).astype("i2"), affine)
    centre, radius = np.array(volume.bounds.centre), generator.uniform(3, 7)
    positions_mm = volume.to_mm(np.moveaxis(np.indices(volume.voxels.shape), 0, -1))
    volume.voxels[np.linalg.norm(positions_mm - centre, axis=-1) < radius] += generator.integers(
        500, 1000
    )
    images = build_ct_series(volume, study)
    box = retrieval.Box(tuple(centre - radius), tuple(centre + radius))
    return study, images, build_report(images, box, finding="Nodule", site="Lung")


def make_diagnosis(study):
    return f"kind {study.accession[:0:-1]}"


def is_idle(txn):
    return (
        GENERATIONS.has(txn, "current")
        and not JOBS.count(txn)
        and not backlog.count_in_progress(txn)
    )


class InProcessService(RunningNode):
    """All of `serve`, inside the test's process. `local` reaches it without the network.

    Its workers start on demand.
    """

    def __init__(self, directory, extra_settings="", methods=METHOD_SETTINGS, **options):
        super().__init__(directory, methods + extra_settings, quiet_seconds=0.05, **options)
        self.data = self.directory / "dicomnode-data"

    def start(self):
        self._stack = ExitStack()
        with patch("dicomnode.service._warm_up"):
            service = self._stack.enter_context(start_service(load_settings(self.config)))
        self.node, self.local = service.node, LocalNode(service.node, service.pipeline)
        return self

    def stop(self):
        self._stack.close()

    def add_scans(self, *scans, source="PACS"):
        for _, images, marks in scans:
            self.local.send(*images, marks, source=source, settle=False)
        self.wait_until(is_idle)

    def add_labels_and_feedback(self, studies):
        """Label each study's lesion, and give feedback on it as a query for the previous one."""
        lesions = [self.local.list_lesions(study)[0] for study in studies]
        with self.node.store.write() as txn:
            for index, lesion in enumerate(lesions):
                assign_diagnosis(txn, lesion, make_diagnosis(studies[index]))
                set_feedback(
                    txn,
                    CaseLocator.from_case(lesion.case),
                    CaseLocator.from_case(lesions[index - 1].case),
                    index % 2 == 0,
                )

    def list_problems(self):
        return get_status(self.node.store).problems


def run_json_command(config, *arguments, exit_code=0):
    """Run a command in this process, and return its JSON."""
    result = run_command(config, *arguments, "--json")
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)


def take_snapshot(node, studies):
    """Return the user-visible state: instances, answers with their UIDs and labels, and records."""
    answers = [LocalNode(node).search_similar(study.uid) for study in studies]
    with node.store.read() as txn:
        return {
            "answers": [(answer.kos_uid, answer.hits) for answer in answers],
            "objects": {row.uid: (row.digest, row.source) for row in INSTANCES.values(txn)},
            "feedback": list(FEEDBACK.values(txn)),
            "sent": list(DELIVERIES.values(txn)),
        }


def is_private(directory):
    return not any(path.stat().st_mode & 0o077 for path in (directory, *directory.rglob("*")))
