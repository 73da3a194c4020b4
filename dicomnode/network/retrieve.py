"""C-GET and C-MOVE SCP.

pynetdicom's own loop takes only parsed datasets, and cannot report why a retrieve failed.
"""

import logging
import time
from dataclasses import dataclass, field
from functools import partial

from dicomnode.dicom.matching import get_exact_values
from dicomnode.network import dimse
from dicomnode.network.c_store import Transcoder
from dicomnode.network.client import PeerConnection, RequestRefusedError, connect_to_peer
from dicomnode.network.codec import encode_elements, parse_identifier
from dicomnode.network.dimse import DimseError, DimseRequest, DimseStatus, StatusCode
from dicomnode.network.negotiation import PATIENT_ROOT
from dicomnode.network.prefetching import RequestPrefetcher
from dicomnode.node import Node
from dicomnode.search.outgoing import OutgoingInstance, find_outgoing_instances, transcode_in_worker
from dicomnode.storage.audit import AuditLog
from dicomnode.util.errors import PeerError
from retrieval.errors import InputError

MAX_INSTANCES = 0xFFFF  # the sub-operation counts are of VR US

_UNIQUE_KEYS = {
    "PATIENT": "PatientID",
    "STUDY": "StudyInstanceUID",
    "SERIES": "SeriesInstanceUID",
    "IMAGE": "SOPInstanceUID",
}
_PROGRESS_SECONDS = 0.02  # between Pending responses
_FAILED_UID_LIST_TAG = 0x00080058
_MAX_FAILED_UIDS = 1000  # as many as fit an element under Explicit VR

logger = logging.getLogger(__name__)


def handle_get(node: Node, request: DimseRequest) -> None:
    operations = _SubOperations(request, _select_instances(node, request))
    connection = PeerConnection(request.calling_ae_title, request.association)
    operations.send_instances(connection, partial(transcode_in_worker, node))
    operations.send_final_response(node.store.audit, request.calling_ae_title)


def handle_move(node: Node, request: DimseRequest) -> None:
    ae_title = request.message.MoveDestination or ""
    peer = node.settings.peers.get(ae_title)
    if peer is None or not peer.port:
        reason = "has no port in the settings" if peer else "is not among the node's [peers]"
        raise DimseError(StatusCode.UNKNOWN_DESTINATION, f"{ae_title} {reason}")
    instances = _select_instances(node, request)
    operations = _SubOperations(
        request, instances, (request.calling_ae_title, request.message.MessageID)
    )
    try:
        with connect_to_peer(node.settings, ae_title, outgoing_instances=instances) as connection:
            operations.send_instances(connection, partial(transcode_in_worker, node))
    except PeerError as error:  # only connecting raises it
        operations.record_failure(instances, str(error))
    operations.send_final_response(node.store.audit, ae_title)


def _select_instances(node: Node, request: DimseRequest) -> list[OutgoingInstance]:
    """Select by the unique keys alone. That of the query level must have exact values."""
    identifier = parse_identifier(request.identifier, request.is_implicit)
    if identifier.level not in _UNIQUE_KEYS:
        raise InputError("QueryRetrieveLevel must be PATIENT, STUDY, SERIES or IMAGE")
    unique_key = _UNIQUE_KEYS[identifier.level]
    if not get_exact_values(identifier.keys.get(unique_key, "")):
        raise InputError(f"{unique_key} must be given, without wildcards")
    keywords = list(_UNIQUE_KEYS.values())
    keywords = keywords[: keywords.index(unique_key) + 1]
    if request.sop_class in PATIENT_ROOT or identifier.level == "PATIENT":
        keywords.append("IssuerOfPatientID")
    else:
        keywords.remove("PatientID")
    keys = {keyword: identifier.keys.get(keyword, "") for keyword in keywords}
    instances = find_outgoing_instances(node, keys)
    if not instances:
        raise InputError(f"nothing is stored under that {unique_key}")
    if len(instances) > MAX_INSTANCES:
        raise InputError(f"over {MAX_INSTANCES} objects match: retrieve them in parts")
    return instances


@dataclass
class _SubOperations:
    """The C-STORE sub-operations of one C-GET or C-MOVE `request`."""

    request: DimseRequest
    instances: list[OutgoingInstance]
    originator: tuple[str, int] | None = None  # of a C-MOVE: its AE title and message ID
    sent: list[OutgoingInstance] = field(default_factory=list)
    warning_count: int = 0
    failed_uids: list[str] = field(default_factory=list)
    first_error: str = ""

    @property
    def remaining_count(self) -> int:
        return len(self.instances) - len(self.sent) - len(self.failed_uids)

    def record_failure(self, instances: list[OutgoingInstance], error_message: str) -> None:
        self.failed_uids += [instance.uid for instance in instances]
        self.first_error = self.first_error or error_message

    def send_instances(self, connection: PeerConnection, transcode: Transcoder) -> None:
        encode = partial(connection.encode_store, transcode=transcode, originator=self.originator)
        with RequestPrefetcher(self.instances, encode) as prefetcher:
            self._send_requests(connection, prefetcher)

    def _send_requests(self, connection: PeerConnection, prefetcher: RequestPrefetcher) -> None:
        progress_due = 0.0
        for index, instance in enumerate(self.instances):
            if self.request.is_cancelled():
                return
            if index and time.monotonic() >= progress_due:
                self._send_counts(DimseStatus(StatusCode.PENDING))
                progress_due = time.monotonic() + _PROGRESS_SECONDS
            try:
                connection.association.send_pdus(prefetcher.pop_request())
                prefetcher.prefetch_requests()
                status = connection.receive_store_status(instance)
            except RequestRefusedError as error:
                self.record_failure([instance], str(error))
            except PeerError as error:
                self.record_failure(self.instances[index:], str(error))
                return
            except Exception as error:  # this object cannot be read or rendered; the others go on
                failure = dimse.report_failure(error, self.request.calling_ae_title)
                self.record_failure([instance], failure.error_message)
            else:
                self.sent.append(instance)
                self.warning_count += status.code != StatusCode.SUCCESS

    def send_final_response(self, audit: AuditLog, destination: str) -> None:
        sent, failed, actor = self.sent, self.failed_uids, self.request.calling_ae_title
        if sent:
            studies = sorted({instance.study_uid for instance in sent})
            audit.record(actor, "retrieve", to=destination, studies=studies, objects=len(sent))
        identifier, code = b"", StatusCode.SUCCESS
        if failed:
            logger.warning(
                "%d objects not sent to %s: %s", len(failed), destination, self.first_error
            )
            element = _FAILED_UID_LIST_TAG, "UI", "\\".join(failed[:_MAX_FAILED_UIDS])
            identifier = encode_elements([element], self.request.is_implicit)
        if failed and not sent:
            code = StatusCode.ALL_SUBOPERATIONS_FAILED
        elif failed or self.warning_count:
            code = StatusCode.SOME_SUBOPERATIONS_FAILED
        if self.remaining_count:
            self._send_counts(DimseStatus(StatusCode.CANCELLED), identifier)
        else:
            self._send_counts(DimseStatus(code, self.first_error), identifier)

    def _send_counts(self, status: DimseStatus, identifier: bytes = b"") -> None:
        self.request.send_response(
            status,
            identifier,
            NumberOfRemainingSuboperations=self.remaining_count or None,
            NumberOfCompletedSuboperations=len(self.sent) - self.warning_count,
            NumberOfFailedSuboperations=len(self.failed_uids),
            NumberOfWarningSuboperations=self.warning_count,
        )
