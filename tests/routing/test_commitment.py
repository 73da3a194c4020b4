"""Storage commitment, requested by stock pynetdicom."""

from contextlib import contextmanager
from copy import deepcopy
from queue import Queue

import pytest
from pydicom.uid import generate_uid
from pynetdicom import AE, evt

from dicomnode.dicom.building import build_dataset
from dicomnode.network.commitment import WELL_KNOWN_INSTANCE
from dicomnode.network.negotiation import COMMITMENT
from dicomnode.storage import backlog
from dicomnode.storage.commitments import COMMITMENT_REQUESTS, is_committed
from tests.network.helpers import create_images


def create_request(*objects):
    references = [
        build_dataset(
            ReferencedSOPClassUID=instance.SOPClassUID,
            ReferencedSOPInstanceUID=instance.SOPInstanceUID,
        )
        for instance in objects
    ]
    return build_dataset(TransactionUID=generate_uid(), ReferencedSOPSequence=references)


def create_report_queue():
    reports = Queue()

    def on_report(event):
        [context] = event.assoc.accepted_contexts
        reports.put((event.event_type, event.event_information, context.as_scu))
        return 0, None

    return reports, [(evt.EVT_N_EVENT_REPORT, on_report)]


@contextmanager
def request_commitment(
    site, information, calling_ae_title, action=1, instance=WELL_KNOWN_INSTANCE, **options
):
    with site.associate(COMMITMENT, calling=calling_ae_title, **options) as association:
        yield association.send_n_action(information, action, COMMITMENT, instance)[0].Status


@pytest.mark.parametrize("calling_ae_title", ["VIEWER", "CALLER"])  # without a port, and with one
def test_only_instances_stored_unchanged_are_committed(site, calling_ae_title):
    objects = intact, absent, deleted, corrupt, disputed, wrong_class = create_images(
        f"Kept{calling_ae_title}", 6
    )
    other_pixels = deepcopy(disputed)
    other_pixels.PixelData = bytes(len(disputed.PixelData))
    site.store_datasets([intact, deleted, corrupt, disputed, wrong_class, other_pixels])
    site.wait_until_idle()
    wrong_class.SOPClassUID = "1.2.840.10008.5.1.4.1.1.4"
    paths = {
        uid: site.node.store.files.get_path(instance.file)
        for uid, instance in site.get_instances().items()
    }
    paths[deleted.SOPInstanceUID].unlink()
    paths[corrupt.SOPInstanceUID].write_bytes(
        paths[corrupt.SOPInstanceUID].read_bytes()[:-1] + b"!"
    )

    reports, handlers = create_report_queue()
    with request_commitment(
        site,
        commitment_request := create_request(*objects),
        calling_ae_title,
        evt_handlers=handlers,
    ) as status:
        event, report, _ = reports.get(timeout=60)
        site.wait_until(lambda txn: not COMMITMENT_REQUESTS.count(txn))
    assert (status, event, report.TransactionUID) == (0, 2, commitment_request.TransactionUID)
    assert report.ReferencedSOPSequence == create_request(intact).ReferencedSOPSequence
    reasons = [item.FailureReason for item in report.FailedSOPSequence]
    assert reasons == [0x0112, 0x0112, 0x0110, 0x0110, 0x0119]
    with site.node.store.read() as txn:
        assert [instance for instance in objects if is_committed(txn, instance.SOPInstanceUID)] == [
            intact
        ]
        assert not is_committed(txn, absent.SOPInstanceUID)


def test_report_is_retried_on_a_new_association_until_the_requester_listens(site, peers):
    site.store_datasets(objects := create_images("CalledBack"))
    with request_commitment(
        site, commitment_request := create_request(*objects), "CALLER"
    ) as status:
        assert status == 0
    site.wait_until(
        lambda _: site.list_problems("a storage commitment is not reported: CALLER is down")
    )

    reports, handlers = create_report_queue()
    caller = AE("CALLER")
    caller.add_supported_context(COMMITMENT, scu_role=False, scp_role=True)
    server = caller.start_server(("127.0.0.1", peers.ports["CALLER"]), False, evt_handlers=handlers)
    try:
        with site.node.store.write() as txn:  # as a restart does
            backlog.retry_failed_tasks(txn)
        event, report, node_is_provider = reports.get(timeout=60)
        site.wait_until(lambda txn: not COMMITMENT_REQUESTS.count(txn))
    finally:
        server.shutdown()
    assert (event, node_is_provider) == (1, True)
    assert report.ReferencedSOPSequence == commitment_request.ReferencedSOPSequence
    assert "FailedSOPSequence" not in report


@pytest.mark.parametrize(
    ("information", "options", "code"),
    [
        (create_request(), {}, 0x0115),
        (None, {}, 0x0115),
        (create_request(*create_images("Wrong")), {"action": 2}, 0x0123),
        (create_request(*create_images("Wrong")), {"instance": "2.25.1"}, 0x0112),
    ],
)
def test_malformed_request_is_refused_and_not_stored(site, information, options, code):
    with request_commitment(site, information, "VIEWER", **options) as status:
        assert status == code
    with site.node.store.read() as txn:
        assert not COMMITMENT_REQUESTS.count(txn)
