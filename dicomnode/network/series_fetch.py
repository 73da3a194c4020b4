"""Retrieves a series from a peer, by C-GET or C-MOVE."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import batched

from pydicom import Dataset
from pydicom.uid import generate_uid

from dicomnode.dicom import sop_classes
from dicomnode.dicom.building import build_dataset
from dicomnode.dicom.sop_classes import ANNOTATION_CLASSES, CT_FOR_PROCESSING_CLASSES, IMAGE_CLASSES
from dicomnode.network import client
from dicomnode.network.c_store import StorageEncoding, batch_receive_encodings
from dicomnode.network.client import ConnectionLostError, PeerConnection, RequestRefusedError
from dicomnode.network.dimse import StatusCode
from dicomnode.network.negotiation import STUDY_GET, STUDY_MOVE
from dicomnode.network.remote_series import RemoteSeries, check_study_may_be_fetched
from dicomnode.network.series_transfer import GRACE_SECONDS, SeriesTransfer
from dicomnode.node import Node
from dicomnode.settings import Settings
from dicomnode.storage.expected_series import expect_series, is_expected, remove_expected_series
from dicomnode.util.errors import PeerError

MAX_UIDS_PER_REQUEST = 500  # an explicit VR element holds 64 KiB

_MODELS = {"get": (STUDY_GET,), "move": (STUDY_MOVE,), None: (STUDY_GET, STUDY_MOVE)}
# In order of priority, since the first batch has no room for every lossless encoding.
_RECEIVED_CLASSES = sorted(IMAGE_CLASSES | ANNOTATION_CLASSES) + sorted(
    CT_FOR_PROCESSING_CLASSES | sop_classes.DOCUMENT_CLASSES
)
_KINDS = sop_classes.ANNOTATION_KIND_BY_SOP_CLASS
_SEGMENTATION_CLASSES = {uid for uid, kind in _KINDS.items() if kind == "segmentation"}
_PIXEL_CLASSES = IMAGE_CLASSES | CT_FOR_PROCESSING_CLASSES | _SEGMENTATION_CLASSES
ENCODING_BATCHES = batch_receive_encodings(
    _RECEIVED_CLASSES, _PIXEL_CLASSES, service_count=len(_MODELS[None])
)
_FORBIDDEN_STATUSES = (StatusCode.NOT_AUTHORISED, StatusCode.UNKNOWN_DESTINATION)


def fetch_series(
    node: Node,
    ae_title: str,
    study_uid: str,
    series_uid: str,
    *,
    live: bool = False,
    skipped_uids: frozenset[str] = frozenset(),
) -> int:
    """Retrieve a series from `ae_title`, and return how many of its instances are then catalogued.

    Only missing instances are requested, except `skipped_uids`. They trigger rules only if `live`.
    Raises ExcludedStudyError if the study is never stored, and otherwise PeerError unless all
    instances arrive. A C-MOVE succeeds only while the node is serving.
    """
    check_study_may_be_fetched(node, ae_title, study_uid)
    series = RemoteSeries(node, ae_title, str(study_uid), str(series_uid), live, skipped_uids)
    retrievers = {STUDY_GET: _get_series, STUDY_MOVE: _move_series}
    try_each_model(node.settings, ae_title, lambda model: retrievers[model](series))
    node.store.audit.record(ae_title, "fetch", study=study_uid, series=series_uid)
    return len(series.get_catalogued_uids())


def detect_retrieve_model(
    settings: Settings, ae_title: str, timeout_seconds: float | None = None
) -> str:
    """Return the retrieve SOP class that `ae_title` accepts, by requesting a nonexistent series."""
    uids = {"StudyInstanceUID": generate_uid(), "SeriesInstanceUID": generate_uid()}
    keys = build_dataset(QueryRetrieveLevel="SERIES", **uids)

    def probe_model(model: str) -> str:
        with connect_for_model(model, settings, ae_title, (), timeout_seconds) as connection:
            monitor = _ProbeMonitor(timeout_seconds or settings.dicom.timeout_seconds)
            try:
                if model == STUDY_GET:
                    connection.send_get(keys, lambda _: None, monitor=monitor)
                else:
                    request_move(settings, connection, keys, monitor)
            except RequestRefusedError as refusal:  # most refuse what they do not hold
                if refusal.code in _FORBIDDEN_STATUSES:
                    raise
            except ConnectionLostError:
                if not monitor.has_response:
                    raise
        return model

    return try_each_model(settings, ae_title, probe_model)


@dataclass
class _ProbeMonitor:
    """Any response shows that the peer offers the model, so a final one is not waited for long."""

    timeout_seconds: float
    has_response: bool = False
    start_time: float = field(default_factory=time.monotonic)

    def record_response(self, status: Dataset) -> None:
        self.has_response = True

    def get_abort_reason(self) -> str:
        limit_seconds = GRACE_SECONDS if self.has_response else self.timeout_seconds
        is_late = time.monotonic() - self.start_time >= limit_seconds
        return f"no answer within {limit_seconds:g} s" if is_late else ""


class _ModelNotOfferedError(client.UnsupportedSopClassError):
    """The peer accepted no presentation context for this retrieve model."""


def _get_models(settings: Settings, ae_title: str) -> tuple[str, ...]:
    peer = settings.peers.get(ae_title)
    return _MODELS[peer.fetch_by if peer else None]


def try_each_model[T](settings: Settings, ae_title: str, retrieve: Callable[[str], T]) -> T:
    """Each model gets an association of its own, since Orthanc forbids one by aborting."""
    failures: list[PeerError] = []
    for model in _get_models(settings, ae_title):
        try:
            return retrieve(model)
        except _ModelNotOfferedError:
            continue
        except (ConnectionLostError, RequestRefusedError) as failure:
            failures.append(failure)
    if not failures:
        message = f"{ae_title} offers no Study Root retrieval that the settings allow"
        raise client.UnsupportedSopClassError(message)
    is_lost = any(isinstance(error, ConnectionLostError) for error in failures)
    error_type = ConnectionLostError if is_lost else RequestRefusedError
    raise error_type("; ".join(dict.fromkeys(map(str, failures))))


@contextmanager
def connect_for_model(
    model: str,
    settings: Settings,
    ae_title: str,
    encodings: Sequence[StorageEncoding] = (),
    timeout_seconds: float | None = None,
) -> Iterator[PeerConnection]:
    models = _get_models(settings, ae_title)  # all, so that the peer has a context to accept
    try:
        with client.connect_to_peer(
            settings,
            ae_title,
            *models,
            receive_classes=_RECEIVED_CLASSES if model == STUDY_GET else (),
            encodings=encodings,
            timeout_seconds=timeout_seconds,
        ) as connection:
            if connection.association.get_context_ids(model):
                yield connection
                return
    except client.UnsupportedSopClassError as error:
        if error.code is not None:
            raise
    raise _ModelNotOfferedError(f"{ae_title} does not offer {model}")


def _get_series(series: RemoteSeries) -> None:
    """What the peer fails to send may be in an encoding that the next batch proposes."""
    for encodings in ENCODING_BATCHES:
        retrieval = _Retrieval(series, STUDY_GET, encodings)
        try:
            retrieval.retrieve_missing()
        except _ModelNotOfferedError:
            raise
        except RequestRefusedError as refusal:
            if (
                encodings is ENCODING_BATCHES[-1]
                or refusal.code in _FORBIDDEN_STATUSES
                or retrieval.transfers[-1].has_stalled
                or series.inventory.instance_count == 0
            ):
                raise
        else:
            return


def _move_series(series: RemoteSeries) -> None:
    """The series stays expected, and so triggers no rule, while more of it may still arrive."""
    store, retrieval = series.node.store, _Retrieval(series, STUDY_MOVE)
    if series.is_live:
        retrieval.retrieve_missing()
        return
    with store.write(notify=False) as txn:
        was_expected = is_expected(txn, series.series_uid)  # by a move that may yet deliver
        expect_series(txn, series.series_uid)
    is_settled = False
    try:
        retrieval.retrieve_missing()
        is_settled = not retrieval.transfers or retrieval.transfers[-1].is_verified()
    except PeerError:
        is_settled = not was_expected and all(t.was_refused for t in retrieval.transfers)
        raise
    finally:
        if is_settled:
            with store.write(notify=False) as txn:
                remove_expected_series(txn, series.series_uid)


@dataclass
class _Retrieval:
    """The requests for one series under one model, each on an association of its own."""

    series: RemoteSeries
    model: str
    encodings: Sequence[StorageEncoding] = ()
    transfers: list[SeriesTransfer] = field(default_factory=list)  # that were requested, in order

    def retrieve_missing(self) -> None:
        """Request the missing objects by UID where the peer allows it, or else the series."""
        stored_uids = self.series.get_stored_uids()
        listed_uids = self.series.inventory.instance_uids if stored_uids else frozenset()
        if not (listed_uids and self._retrieve_instances(sorted(listed_uids - stored_uids))):
            self._run_transfer(())

    def _retrieve_instances(self, instance_uids: list[str]) -> bool:
        """Return False if the peer cannot retrieve at IMAGE level."""
        refusals = []
        for batch in batched(instance_uids, MAX_UIDS_PER_REQUEST, strict=False):
            try:
                self._run_transfer(batch)
            except _ModelNotOfferedError:
                raise
            except (ConnectionLostError, RequestRefusedError) as error:
                transfer = self.transfers[-1]
                if transfer.may_lack_image_level:
                    return False
                if isinstance(error, ConnectionLostError) or not transfer.failed_count:
                    raise
                refusals.append(error)  # a failed instance must not block later batches
        if refusals:
            raise refusals[0]
        return True

    def _run_transfer(self, requested_uids: Sequence[str]) -> None:
        series, settings = self.series, self.series.node.settings
        with connect_for_model(self.model, settings, series.ae_title, self.encodings) as connection:
            transfer = SeriesTransfer(series, requested_uids, is_move=self.model == STUDY_MOVE)
            self.transfers.append(transfer)
            transfer.run_request(partial(self._send_request, connection, transfer))
        transfer.finish()

    def _send_request(self, connection: PeerConnection, transfer: SeriesTransfer) -> None:
        node = self.series.node

        def store_object(content: bytes) -> None:
            node.receive(
                content, source=connection.ae_title, live=self.series.is_live, may_spool=True
            )
            transfer.record_arrival()

        if transfer.requested_uids:
            keys = self.series.build_keys("IMAGE", SOPInstanceUID=sorted(transfer.requested_uids))
        else:
            keys = self.series.build_keys("SERIES")
        if self.model == STUDY_GET:
            connection.send_get(keys, store_object, monitor=transfer)
        else:
            request_move(node.settings, connection, keys, transfer)


def request_move(
    settings: Settings, connection: PeerConnection, keys: Dataset, monitor: client.RetrieveMonitor
) -> None:
    own_ae_title = settings.dicom.ae_title
    try:
        connection.send_move(keys, own_ae_title, monitor=monitor)
    except RequestRefusedError as refusal:
        if refusal.code == StatusCode.UNKNOWN_DESTINATION:
            message = f"{connection.ae_title} does not know {own_ae_title} as a C-MOVE destination"
            raise RequestRefusedError(message, refusal.code) from refusal
        raise
