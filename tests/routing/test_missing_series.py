"""Sites that forward the mark alone."""

from contextlib import contextmanager

import pytest
from pynetdicom import AE, evt

from dicomnode.network.negotiation import STUDY_GET
from dicomnode.network.series_fetch import fetch_series
from dicomnode.storage import backlog
from dicomnode.storage.triggers import SERIES_FETCHES
from dicomnode.synthetic.datasets import save_datasets
from dicomnode.synthetic.reports import build_report
from tests.local_node import create_marked_study
from tests.network.helpers import create_images
from tests.routing.helpers import (
    ONE_ANSWER,
    count_answer_modalities,
    create_modalities,
    is_sent,
    run_dcmtk_server,
    wait_until,
)
from tests.running_node import run_dcmtk


@pytest.mark.parametrize("ae_title", ["BYMOVE", "BYGET"])
def test_orthanc_forwards_the_report_and_only_its_series_is_fetched(site, orthanc, ae_title):
    wait_until(lambda: all(job["State"] != "Running" for job in orthanc.call_rest("/jobs?expand")))
    entry = create_modalities(site.port)["DICOMNODE"] | {"LocalAet": ae_title}
    orthanc.call_rest("/modalities/DICOMNODE", entry, "PUT")
    study, images, marks, _ = create_marked_study(ae_title, 17, description="BYGET")
    other = create_images(study, number=2)
    orthanc.upload(*images, *other, marks)
    site.wait_until(is_sent(study))
    assert count_answer_modalities(orthanc.list_instances(study.uid)) == ONE_ANSWER
    assert other[0].SOPInstanceUID not in site.get_instances()
    assert (
        f'"who": "{ae_title}", "action": "fetch", "study": "{study.uid}"' in site.read_audit_log()
    )
    assert site.list_problems(study.uid) == site.list_problems(marks.SOPInstanceUID) == []


@pytest.mark.parametrize("part", ["Drawn", "Holed"])
def test_partial_series_is_completed_before_a_single_answer_is_sent(site, orthanc, part):
    study, images, _, box = create_marked_study(part, 23, description="SINK")
    marks = build_report(images, box, as_line=True)
    measured = marks.ContentSequence[-1]
    [marked_index] = (
        index for index, instance in enumerate(images) if instance.SOPInstanceUID in str(measured)
    )
    orthanc.upload(*images)
    received = (
        [images[marked_index]]
        if part == "Drawn"
        else images[: marked_index + 1] + images[marked_index + 2 :]
    )
    site.receive_live(*received, marks, sender="BYGET")
    assert {instance.SOPInstanceUID for instance in images} <= set(site.get_instances())
    site.run_command("answer", study.uid)  # which would replace an answer that was made of the part
    assert [row.state for row in site.list_outbox_rows(study)] == ["sent"]


def test_a_lesion_at_the_end_of_its_series_is_answered_though_the_archive_is_down(site):
    study, images, _, box = create_marked_study("Edge", 24, description="SINK")
    received = images[: len(images) // 2 + 1]
    site.receive_live(*received, build_report(received, box), sender="DOWN")
    assert [row.state for row in site.list_outbox_rows(study)] == ["sent"]


def test_a_mark_that_names_no_series_has_it_looked_up(site, orthanc):
    study, images, _, box = create_marked_study("Vague", 18, description="SINK")
    orthanc.upload(*images)
    marks = build_report(images, box)
    del marks.CurrentRequestedProcedureEvidenceSequence
    site.receive_live(marks, sender="BYGET")
    site.wait_until(is_sent(study))
    assert site.list_problems(marks.SOPInstanceUID) == []


def test_explicitly_fetched_series_triggers_no_rule(site, peers, tmp_path):
    """From DCMTK's archive, as a backfill would."""
    study, images, marks, _ = create_marked_study("Backfilled", 19, description="SINK")
    port, config = peers.ports["DCMTK"], tmp_path / "dcmqrscp.cfg"
    config.write_text(
        f"MaxPDUSize = 16384\nMaxAssociations = 4\n"
        f"HostTable BEGIN\nnode = (DICOMNODE, localhost, {site.port})\nHostTable END\n"
        f"AETable BEGIN\nDCMTK {tmp_path} RW (9, 64mb) node\nAETable END\n"
    )
    run_dcmtk("dcmqridx", tmp_path, *save_datasets([*images, marks], tmp_path))
    with run_dcmtk_server("dcmqrscp", "-c", config, port=port):
        for instance, count in ((marks, 1), (images[0], len(images))):
            assert fetch_series(site.node, "DCMTK", study.uid, instance.SeriesInstanceUID) == count
    site.wait_until_idle()
    assert site.list_outbox_rows(study) == []
    site.run_command("answer", study.uid)
    assert count_answer_modalities(peers.received, study) == ONE_ANSWER


@contextmanager
def run_failing_archive(failure_indices, port, images, status=None):
    """Run an archive whose C-GET fails at `failure_indices`: with `status`, or else by aborting."""

    def on_get(event):
        yield len(images)
        for index, image in enumerate(images):
            if index in failure_indices and status is None:
                event.assoc.abort()
                return
            yield (status, None) if index in failure_indices else (0xFF00, image)

    archive = AE("CALLER")
    archive.add_supported_context(STUDY_GET)
    archive.add_supported_context(images[0].SOPClassUID, scu_role=True, scp_role=True)
    server = archive.start_server(
        ("127.0.0.1", port), False, evt_handlers=[(evt.EVT_C_GET, on_get)]
    )
    try:
        yield
    finally:
        server.shutdown()


def clear_failures(site, failure_indices):
    failure_indices.clear()
    with site.node.store.write() as txn:
        backlog.retry_failed_tasks(txn)


def test_interrupted_fetch_is_resumed_before_a_single_answer_is_sent(site, peers):
    study, images, _, box = create_marked_study("Broken", 20, description="SINK")
    failure_indices = [len(images) // 2 + 2]
    with run_failing_archive(failure_indices, peers.ports["CALLER"], images):
        site.receive_live(build_report(images, box, as_line=True), sender="CALLER")
        site.wait_until(lambda txn: not SERIES_FETCHES.get(txn, study.uid).waiting)
        site.wait_until_idle()
        assert site.list_problems("CALLER broke off") and site.list_outbox_rows(study) == []
        clear_failures(site, failure_indices)
        site.wait_until(is_sent(study))
    assert {instance.SOPInstanceUID for instance in images} <= set(site.get_instances())
    site.wait_until_idle()
    assert count_answer_modalities(peers.received, study) == ONE_ANSWER and not site.list_problems(
        "fetched"
    )


def test_answer_on_a_partial_series_is_replaced_when_the_rest_arrives(site, peers):
    study, images, _, box = create_marked_study("Refused", 28, description="SINK")
    failure_indices = [len(images) // 2 + 1]
    with run_failing_archive(failure_indices, peers.ports["CALLER"], images, 0xA702):
        site.receive_live(build_report(images, box, as_line=True), sender="CALLER")
        site.wait_until(is_sent(study))
        clear_failures(site, failure_indices)
        site.wait_until(is_sent(study, 2))
    first, second = site.list_outbox_rows(study)
    assert second.replaces == first.kos


def test_forwarded_images_are_answered_while_the_source_is_down(site):
    study, images, marks, _ = create_marked_study("Unasked", 22, description="SINK")
    site.receive_live(marks, sender="DOWN")
    site.wait_until(lambda _: site.list_problems("cannot be fetched: DOWN is down"))
    site.receive_live(*images)
    site.wait_until(is_sent(study))
    assert site.list_problems("fetched") == []


def test_images_that_no_peer_has_are_a_problem_until_they_arrive(site, orthanc):
    study, images, marks, _ = create_marked_study("Absent", 21, description="SINK")
    site.receive_live(marks, sender="BYGET")
    site.wait_until(
        lambda _: site.list_problems(f"{study.uid}: marked images are not fetched: BYGET")
    )
    site.receive_live(*images)
    site.wait_until(is_sent(study))
    assert site.list_problems("fetched") == []
