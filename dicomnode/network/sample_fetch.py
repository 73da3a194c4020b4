"""Retrieves a few instances of a series into memory, by C-GET or C-MOVE. They are not stored."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from pydicom import Dataset

from dicomnode.dicom.header import read_header, split_file_meta
from dicomnode.network import series_fetch
from dicomnode.network.client import ConnectionLostError, RequestRefusedError
from dicomnode.network.negotiation import STUDY_GET, STUDY_MOVE
from dicomnode.network.remote_series import (
    ExcludedStudyError,
    RemoteSeries,
    check_study_may_be_fetched,
)
from dicomnode.storage import samples
from dicomnode.storage.screening import is_banned
from dicomnode.util.errors import wrap_input_errors
from retrieval.errors import InputError
from retrieval.paths import exists


def fetch_samples(series: RemoteSeries, uids: Sequence[str]) -> list[bytes]:
    """Return the files of the instances `uids`; none if the peer does not send them all.

    Raises ExcludedStudyError if the study is never stored, and PeerError in an outage.
    """
    node, retrievers = series.node, {STUDY_GET: _get_samples, STUDY_MOVE: _move_samples}
    check_study_may_be_fetched(node, series.ae_title, series.study_uid)
    try:
        contents = series_fetch.try_each_model(
            node.settings, series.ae_title, lambda model: retrievers[model](series, uids)
        )
    except ConnectionLostError, RequestRefusedError:
        return []
    node.store.audit.record(
        series.ae_title, "sample", study=series.study_uid, series=series.series_uid
    )
    header = Dataset()
    with suppress(InputError), wrap_input_errors("not readable as DICOM"):
        header = read_header(*split_file_meta(contents[0]))
    if is_banned(node.store, header):
        raise ExcludedStudyError(series.study_uid)
    return contents


@dataclass
class _SampleMonitor:
    timeout_seconds: float
    has_excess: Callable[[], bool] = lambda: False
    start_time: float = field(default_factory=time.monotonic)

    def record_response(self, status: Dataset) -> None:
        """Pending responses do not extend the timeout."""

    def get_abort_reason(self) -> str:
        if self.has_excess():
            return "it sends more than the requested instance"
        is_late = time.monotonic() - self.start_time >= self.timeout_seconds
        return f"no instance arrived within {self.timeout_seconds:g} s" if is_late else ""


def _get_samples(series: RemoteSeries, uids: Sequence[str]) -> list[bytes]:
    """One request per instance, since some peers take only the first UID of a list."""
    settings, contents = series.node.settings, list[bytes]()
    for encodings in series_fetch.ENCODING_BATCHES:
        contents.clear()
        with series_fetch.connect_for_model(
            STUDY_GET, settings, series.ae_title, encodings
        ) as connection:
            for count, uid in enumerate(uids, 1):
                monitor = _SampleMonitor(settings.dicom.timeout_seconds)
                monitor.has_excess = lambda count=count: len(contents) > count  # type: ignore[misc]
                with suppress(RequestRefusedError):  # the next batch may have its encoding
                    keys = series.build_keys("IMAGE", SOPInstanceUID=uid)
                    connection.send_get(keys, contents.append, monitor)
                if len(contents) != count:
                    break
            else:
                return contents
    raise RequestRefusedError(f"{series.ae_title} does not send single instances by C-GET")


def _move_samples(series: RemoteSeries, uids: Sequence[str]) -> list[bytes]:
    settings, store = series.node.settings, series.node.store
    timeout_seconds, initial_uids = settings.dicom.timeout_seconds, series.get_stored_uids()
    location = series.study_uid, series.series_uid, series.ae_title
    expiry_time = time.time() + timeout_seconds * (len(uids) + 1)
    requests = [samples.SampleRequest(uid, *location, expiry_time) for uid in uids]
    paths = [samples.get_sample_path(store, uid) for uid in uids]
    with store.write(notify=False) as txn:
        was_expected = samples.add_sample_requests(txn, requests)
    may_deliver_more = True
    try:
        with series_fetch.connect_for_model(STUDY_MOVE, settings, series.ae_title) as connection:
            for uid in (uid for uid, path in zip(uids, paths, strict=True) if not exists(path)):
                keys = series.build_keys("IMAGE", SOPInstanceUID=uid)
                series_fetch.request_move(
                    settings, connection, keys, _SampleMonitor(timeout_seconds)
                )
        if not store.wait_until(lambda: all(map(exists, paths)), timeout_seconds):
            raise ConnectionLostError(f"{series.ae_title} reported Success, and sent no instance")
        may_deliver_more = was_expected or series.get_stored_uids() != initial_uids
        return [path.read_bytes() for path in paths]
    except RequestRefusedError:
        may_deliver_more = was_expected
        raise
    finally:
        samples.remove_sample_requests(store, requests, may_deliver_more)
