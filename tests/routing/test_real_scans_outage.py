"""Real scans go from Orthanc to their answers across a node outage, with nothing done by hand."""

from collections import Counter

import pytest
from pydicom import dcmread

from dicomnode.dicom.files import find_dicom_files
from dicomnode.routing import listing
from dicomnode.storage.contact_gaps import CONTACT_GAPS, PEER_CONTACTS
from dicomnode.synthetic.archive import generate_petct_case
from dicomnode.synthetic.datasets import save_datasets
from tests.backfill.helpers import list_received_uids
from tests.local_node import create_marked_study
from tests.network.helpers import format_peer_settings
from tests.orthanc import Orthanc
from tests.prerequisites import require_data
from tests.routing.helpers import (
    FORWARD_SCRIPT,
    count_answer_modalities,
    create_modalities,
    format_rule,
    is_idle,
)
from tests.running_node import RunningNode

pytestmark = pytest.mark.usefixtures("new_interpreters")


def test_a_real_ct_and_petct_are_answered_after_the_node_was_killed(tmp_path):
    ct_paths = list(find_dicom_files([require_data("ct/nlst-sybil")]))
    petct_paths = list(find_dicom_files([require_data("petct/acrin-nsclc-042")]))
    pacs = Orthanc(tmp_path / "orthanc", lua=FORWARD_SCRIPT)
    settings = format_peer_settings("PACS", pacs.port) + format_rule("PACS", Modality="SR\\\\PT")
    node = RunningNode(tmp_path / "node", more=settings, quiet_seconds=5, workers=2)
    pacs.modalities = create_modalities(node.port)
    _, images, marks, _ = create_marked_study("Earlier")
    save_datasets(
        [*images, marks, *generate_petct_case(1, small=True).datasets], tmp_path / "earlier"
    )
    node.run_command("import", tmp_path / "earlier")
    with pacs:
        node.start()
        node.wait_until(lambda txn: PEER_CONTACTS.has(txn, "PACS"))
        node.kill()
        pacs.upload(*ct_paths, *petct_paths)
        with node:
            node.wait_until(
                lambda txn: [row.state for row in listing.list_outbox_rows(txn)] == ["sent"] * 2,
                300,
            )
            node.wait_until(lambda txn: is_idle(txn) and not CONTACT_GAPS.count(txn))
            status = node.get_status()
        assert (status["problems"], status["outbox"], status["petct_studies"]) == ([], 0, 2)
        for paths in (ct_paths, petct_paths):
            study_uid = dcmread(paths[0], stop_before_pixels=True).StudyInstanceUID
            assert count_answer_modalities(pacs.list_instances(study_uid)) == {"KO": 1, "OT": 2}
    with node.open_store() as store:
        assert set(Counter(list_received_uids(store)).values()) == {1}
