"""A serving node automatically receives what Orthanc stored while it was down."""

from dicomnode.storage.catalogue import INSTANCES
from tests.local_node import create_marked_study
from tests.network.helpers import format_peer_settings
from tests.orthanc import Orthanc
from tests.routing.helpers import (
    FORWARD_SCRIPT,
    count_answer_modalities,
    create_modalities,
    format_rule,
    is_sent,
    wait_until,
)
from tests.running_node import RunningNode


def test_mark_stored_during_an_outage_is_answered_after_both_have_restarted(tmp_path):
    study, images, marks, _ = create_marked_study("Outage")
    pacs = Orthanc(tmp_path / "orthanc", lua=FORWARD_SCRIPT)
    settings = (
        'methods = ["size"]\n' + format_peer_settings("PACS", pacs.port) + format_rule("PACS")
    )
    node = RunningNode(tmp_path / "node", more=settings, quiet_seconds=1)
    pacs.modalities = create_modalities(node.port)
    with pacs:
        pacs.upload(*images, marks)
        wait_until(lambda: "Connection refused" in pacs.read_log())
    failure_count = pacs.read_log().count("Connection refused")
    with pacs:
        wait_until(lambda: pacs.read_log().count("Connection refused") > failure_count)
        with node:
            node.wait_until(lambda txn: INSTANCES.has(txn, marks.SOPInstanceUID), 40)
            node.wait_until(is_sent(study))
        assert count_answer_modalities(pacs.list_instances(study.uid)) == {"KO": 1, "OT": 1}
