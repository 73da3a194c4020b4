"""Storage Commitment Push Model SCP (PS3.4 annex J)."""

import logging

from pydicom import Dataset
from pynetdicom.dsutils import decode

from dicomnode.dicom.building import build_dataset
from dicomnode.dicom.values import get_items, get_string
from dicomnode.network.client import PeerConnection
from dicomnode.network.dimse import DimseError, DimseRequest, DimseStatus, StatusCode
from dicomnode.network.negotiation import COMMITMENT
from dicomnode.node import Node
from dicomnode.storage import commitments, tasks
from dicomnode.storage.commitments import CommitmentFailure, CommitmentRequest, SopReference
from dicomnode.util.errors import PeerError

logger = logging.getLogger(__name__)

WELL_KNOWN_INSTANCE = "1.2.840.10008.1.20.1.1"

_REQUEST_COMMITMENT = 1  # Action Type ID
_ALL_COMMITTED, _FAILURES_EXIST = 1, 2  # Event Type ID
_IDLE_SECONDS = 0.5  # a caller that is idle for this long is waiting for the report
_CALLBACK_DELAY_SECONDS = 600  # leaves the report to the caller's association while that lasts


def handle_commitment(node: Node, request: DimseRequest) -> None:
    """Persist `request`, respond, and report on this association or, if it ends, on a new one."""
    transaction_uid, references = _parse_action_information(request)
    commitment = CommitmentRequest(request.calling_ae_title, transaction_uid)
    with node.store.write(notify=False) as txn:
        commitments.add_commitment_request(txn, commitment, references, _CALLBACK_DELAY_SECONDS)
    request.send_response(DimseStatus(StatusCode.SUCCESS), ActionTypeID=_REQUEST_COMMITMENT)
    peer = node.settings.peers.get(request.calling_ae_title)
    try:
        if request.association.stays_idle(_IDLE_SECONDS if peer and peer.port else 0):
            connection = PeerConnection(request.calling_ae_title, request.association)
            send_commitment_report(node, commitment, connection)
    except (PeerError, OSError) as error:  # the request has had its response
        logger.info("A storage commitment is left to a new association: %s", error)
    with node.store.write() as txn:
        if tasks.get_task(txn, "commit", commitment.key):
            tasks.schedule_task(txn, "commit", commitment.key, peer=commitment.peer)


def send_commitment_report(
    node: Node, commitment: CommitmentRequest, connection: PeerConnection
) -> None:
    """Report which instances of `commitment` are stored now, or raise PeerError."""
    with node.store.read() as txn:
        references = commitments.COMMITMENT_REFERENCES.get(txn, commitment.key)
    if references is None:
        return
    failures = commitments.commit_instances(node.store, commitment.peer, references)
    event = _build_event(node.settings.dicom.ae_title, commitment, references, failures)
    event_type = _FAILURES_EXIST if failures else _ALL_COMMITTED
    association = connection.association
    if not (association.stays_idle(0) and association.get_context_ids(COMMITMENT)):
        raise PeerError(f"{connection.ae_title} did not wait for the report")
    status, _ = association.send_n_event_report(event, event_type, COMMITMENT, WELL_KNOWN_INSTANCE)
    connection.check_response("the report", status)
    with node.store.write(notify=False) as txn:
        commitments.remove_commitment_request(txn, commitment.key)


def _parse_action_information(request: DimseRequest) -> tuple[str, tuple[SopReference, ...]]:
    message, invalid = request.message, StatusCode.INVALID_ARGUMENT
    if message.RequestedSOPInstanceUID != WELL_KNOWN_INSTANCE:
        raise DimseError(StatusCode.NO_SUCH_INSTANCE, f"the instance must be {WELL_KNOWN_INSTANCE}")
    if message.ActionTypeID != _REQUEST_COMMITMENT:
        raise DimseError(StatusCode.NO_SUCH_ACTION, "the Action Type ID must be 1")
    try:
        action = decode(message.ActionInformation, request.is_implicit, True)
        transaction_uid = get_string(action, "TransactionUID")
        references = dict.fromkeys(
            (get_string(i, "ReferencedSOPClassUID"), get_string(i, "ReferencedSOPInstanceUID"))
            for i in get_items(action, "ReferencedSOPSequence")
        )
    except Exception as error:  # pydicom fails in many ways on bad bytes
        raise DimseError(invalid, "the Action Information is unreadable") from error
    uids = [transaction_uid, *(uid for reference in references for uid in reference)]
    if not references or not all(0 < len(uid) <= 64 and uid.isascii() for uid in uids):
        raise DimseError(invalid, "it needs a TransactionUID, and objects with UIDs")
    return transaction_uid, tuple(references)


def _build_event(
    ae_title: str,
    commitment: CommitmentRequest,
    references: tuple[SopReference, ...],
    failures: dict[SopReference, CommitmentFailure],
) -> Dataset:
    event = build_dataset(TransactionUID=commitment.transaction_uid)
    for sop_class, uid in references:
        item = build_dataset(ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=uid)
        if (sop_class, uid) in failures:
            item.FailureReason = int(failures[sop_class, uid])
            event.setdefault("FailedSOPSequence", []).value.append(item)
        else:
            event.RetrieveAETitle = ae_title
            event.setdefault("ReferencedSOPSequence", []).value.append(item)
    return event
