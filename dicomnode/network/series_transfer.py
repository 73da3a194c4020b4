"""Follows one C-GET or C-MOVE by the objects that arrive, since its responses are unreliable.

Pending responses are optional (PS3.4 C.4.2.3.1). A peer may send Success before the objects, fall
silent while they arrive, or send Pending without end after the last one.
"""

import math
import time
from collections.abc import Callable, Collection

from pydicom import Dataset

from dicomnode.dicom.values import get_integer
from dicomnode.network.association import WATCHDOG_SECONDS
from dicomnode.network.client import ConnectionLostError, RequestRefusedError
from dicomnode.network.dimse import StatusCode
from dicomnode.network.remote_series import ExcludedStudyError, RemoteSeries, is_study_banned
from dicomnode.storage.expected_series import get_last_repeat_time
from dicomnode.util.errors import PeerError

GRACE_SECONDS = 2.0  # for a final response or a late object, where neither is likely to come
KEEP_ALIVE_TIMEOUTS = 5  # that may pass without an object while the peer responds, as with tape

_PENDING_STATUSES = (StatusCode.PENDING, StatusCode.PENDING_KEYS_IGNORED)


class SeriesTransfer:
    """The RetrieveMonitor of one request, for `requested_uids` or else for the whole series."""

    def __init__(self, series: RemoteSeries, requested_uids: Collection[str], is_move: bool):
        self.requested_uids = frozenset(requested_uids)
        self.has_received_objects = False
        self.has_stalled = False
        self.failed_count = 0  # of sub-operations, as the peer reports them
        self._total_count = 0
        self._warning_count = 0
        self._series, self._is_move = series, is_move
        self._timeout_seconds = series.node.settings.dicom.timeout_seconds
        self._grace_seconds = min(GRACE_SECONDS, self._timeout_seconds)
        self._error: PeerError | None = None
        self._has_final_response = False
        self._is_banned = False
        self._stored_uids = series.get_stored_uids()
        self._initial_count = len(self._stored_uids)
        self._last_repeat_time = self._get_last_repeat_time()
        self._progress_time = self._sample_time = time.monotonic()
        self._response_time = -math.inf

    @property
    def was_refused(self) -> bool:
        """Whether the peer ended the request with a failure status, and sent nothing."""
        return isinstance(self._error, RequestRefusedError) and not self.has_received_objects

    @property
    def may_lack_image_level(self) -> bool:
        """Whether the peer refused or ignored a list of UIDs, or took only the first of them."""
        refusal = self._error if isinstance(self._error, RequestRefusedError) else None
        if refusal and refusal.code != StatusCode.ALL_SUBOPERATIONS_FAILED:
            return not self.has_received_objects
        if self._has_final_response:
            added_count = len(self._stored_uids) - self._initial_count
            return self._total_count < len(self.requested_uids) and added_count <= 1
        return not (self.has_stalled or self.has_received_objects or self._total_count)

    def record_arrival(self) -> None:
        self.has_received_objects = True
        self._progress_time = time.monotonic()

    def record_response(self, status: Dataset) -> None:
        self._response_time = time.monotonic()
        completed, failed, warning, remaining = (
            get_integer(status, f"NumberOf{kind}Suboperations") or 0
            for kind in ("Completed", "Failed", "Warning", "Remaining")
        )
        self.failed_count = max(self.failed_count, failed)
        self._warning_count = max(self._warning_count, warning)
        self._total_count = max(self._total_count, completed + failed + warning + remaining)
        if status.Status not in _PENDING_STATUSES:
            self._has_final_response = True
            self._progress_time = self._response_time

    def get_abort_reason(self) -> str:
        if time.monotonic() - self._sample_time >= WATCHDOG_SECONDS:
            self._sample_catalogue()
        if self._is_banned:
            return "the study is on the exclusion list"
        idle_seconds = self._get_idle_seconds()
        if idle_seconds >= self._grace_seconds and self.is_verified():
            return "no final response followed the last object"
        timeout_count = KEEP_ALIVE_TIMEOUTS if self._is_responding() else 1
        self.has_stalled = idle_seconds >= timeout_count * self._timeout_seconds
        return f"no object arrived for {idle_seconds:.0f} s" if self.has_stalled else ""

    def run_request(self, send_request: Callable[[], object]) -> None:
        """Call `send_request`, and keep its failure for `finish`."""
        try:
            send_request()
        except (ConnectionLostError, RequestRefusedError) as error:
            self._error = error

    def finish(self) -> None:
        """Wait for objects that may still arrive, and raise PeerError if any are then missing."""

        def is_finished() -> bool:
            self._sample_catalogue()
            if self._is_banned:
                raise ExcludedStudyError(self._series.study_uid)
            return self.is_verified() or self._get_idle_seconds() >= self._get_wait_seconds()

        self._series.node.store.spool.commit()
        self._series.node.store.wait_until(is_finished, math.inf)
        if not (self.is_verified() or self._is_presumably_complete()):
            raise self._build_error()

    def is_verified(self) -> bool:
        """Return whether the catalogue is known to hold all that was requested."""
        stored_count = len(self._stored_uids)
        if self.requested_uids:
            return self.requested_uids <= self._stored_uids
        if stored_count < max(self._total_count, 1):
            return False
        # An asynchronous C-MOVE may count the job that it has queued as its one sub-operation.
        if self._is_success() and (self._total_count > 1 or not self._is_move):
            return True
        inventory = self._series.inventory
        if inventory.instance_uids:
            return inventory.instance_uids <= self._stored_uids
        return stored_count >= (inventory.instance_count or math.inf)

    def _is_presumably_complete(self) -> bool:
        """Judge by the responses alone, for a peer whose C-FIND says nothing of the series.

        A sub-operation that failed may be for an object that an earlier request has brought.
        """
        return (
            not (self.requested_uids or self._error)
            and self._has_final_response
            and len(self._stored_uids) >= max(self._total_count, 1)
            and not self._series.inventory.instance_count
        )

    def _get_wait_seconds(self) -> float:
        """Return how long after the last progress an object may still arrive."""
        is_refused = isinstance(self._error, RequestRefusedError)
        if not self._is_move or is_refused or self.failed_count or self._warning_count:
            return 0
        if not self.has_received_objects:
            was_aborted_at_once = self._response_time == -math.inf
            if was_aborted_at_once or self._series.inventory.instance_count == 0:
                return self._grace_seconds
        elif self._is_presumably_complete():
            return max(self._series.node.settings.dicom.quiet_seconds, self._grace_seconds)
        return self._timeout_seconds

    def _build_error(self) -> PeerError:
        """A lost connection is retried soon, so a responding peer gets one only after progress."""
        ae_title, series_uid = self._series.ae_title, self._series.series_uid
        has_added_objects = len(self._stored_uids) > self._initial_count
        error_type = ConnectionLostError if has_added_objects else RequestRefusedError
        if self.has_stalled and self._is_responding():
            return error_type(f"{ae_title} responds Pending, but series {series_uid} has stalled")
        if self._error:
            return self._error
        if self.failed_count:
            message = f"could not send {self.failed_count} objects of series {series_uid}"
            return RequestRefusedError(f"{ae_title} {message}")
        if not (self._stored_uids or self._total_count):
            return RequestRefusedError(f"{ae_title} sent nothing of series {series_uid}")
        listed_count = self._series.inventory.instance_count or 0
        expected_count = max(listed_count, 0 if self.requested_uids else self._total_count)
        return (error_type if self._is_move else RequestRefusedError)(
            f"{ae_title} reported Success for series {series_uid}, but the node has "
            f"{len(self._stored_uids)} of its {expected_count} objects"
        )

    def _sample_catalogue(self) -> None:
        """The objects of a C-MOVE arrive on other associations, perhaps in another process."""
        stored_uids, last_repeat_time = self._series.get_stored_uids(), self._get_last_repeat_time()
        if stored_uids - self._stored_uids or last_repeat_time not in (0, self._last_repeat_time):
            self.record_arrival()
        self._stored_uids, self._last_repeat_time = stored_uids, last_repeat_time
        self._is_banned = is_study_banned(self._series.node.store, self._series.study_uid)
        self._sample_time = time.monotonic()

    def _get_last_repeat_time(self) -> float:
        with self._series.node.store.read() as txn:
            return get_last_repeat_time(txn, self._series.series_uid)

    def _get_idle_seconds(self) -> float:
        return time.monotonic() - self._progress_time

    def _is_responding(self) -> bool:
        return time.monotonic() - self._response_time < self._timeout_seconds

    def _is_success(self) -> bool:
        return self._has_final_response and not (self._error or self.failed_count)
