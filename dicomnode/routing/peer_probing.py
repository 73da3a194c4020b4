"""Calls each peer periodically, so that an outage shows before an answer depends on the peer."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from pydicom.uid import generate_uid

from dicomnode.dicom.building import build_dataset
from dicomnode.jobs.scheduler import PeriodicTask
from dicomnode.network import stow_client
from dicomnode.network.client import (
    RequestRefusedError,
    connect_for_probe,
    get_probe_timeout_seconds,
)
from dicomnode.network.negotiation import STUDY_FIND, VERIFICATION
from dicomnode.node import Node
from dicomnode.settings import Settings
from dicomnode.storage import contact_gaps, tasks
from dicomnode.storage.peer_states import record_peer_check, retain_peer_states
from dicomnode.util.errors import PeerError

PROBE_INTERVAL_SECONDS = 20.0
OUTAGE_PROBE_INTERVAL_SECONDS = 3.0
_DCMTK_UID_ROOT = "1.2.276.0.7230010."  # Orthanc sends DCMTK's Implementation Class UID


def resume_forwarding(settings: Settings, ae_title: str) -> None:
    """Make an Orthanc that runs config/orthanc/forward.lua send its queue, by a C-FIND for nothing.

    Orthanc before 1.11.1 gives a script no timer, and a C-ECHO runs no callback. A peer that
    cannot be Orthanc is not queried, and one that is down or refuses is left to the next call.
    """
    peer = settings.peers[ae_title]
    if not (peer.port and "store" in peer.may):
        return
    keys = build_dataset(QueryRetrieveLevel="STUDY", StudyInstanceUID=generate_uid())
    with suppress(PeerError), connect_for_probe(settings, ae_title, STUDY_FIND) as connection:
        class_uid = connection.association.acceptor.implementation_class_uid or ""
        if class_uid.startswith(_DCMTK_UID_ROOT):
            list(connection.send_find(keys))


def create_probes(node: Node) -> Iterator[PeriodicTask]:
    """Yield one task for each peer with a port or a url, so that none waits for another."""
    in_contact: set[str] = set()
    for ae_title in list_callable_peers(node.settings):
        yield PeriodicTask(f"probe {ae_title}", partial(probe_peer, node, ae_title, in_contact))


def list_callable_peers(settings: Settings) -> list[str]:
    return [ae_title for ae_title, peer in settings.peers.items() if peer.port or peer.url]


def list_catch_up_peers(settings: Settings) -> list[str]:
    """Return the archives that may forward or, if the settings name no archive, all that may."""
    archives, from_peers = settings.list_archives(), settings.fetch.from_peers
    return [
        ae_title
        for ae_title in list_callable_peers(settings)
        if "store" in settings.peers[ae_title].may
        and settings.peers[ae_title].catch_up
        and (ae_title in archives or not archives)
        and (from_peers is None or ae_title in from_peers)
    ]


def remove_unlisted_peers(node: Node) -> None:
    with node.store.write() as txn:
        retain_peer_states(txn, list_callable_peers(node.settings))
        contact_gaps.retain_contacts(txn, list_catch_up_peers(node.settings))


def probe_peer(node: Node, ae_title: str, in_contact: set[str] | None = None) -> float:
    """Record whether a peer responds, and return the seconds until the next probe.

    `in_contact` holds the peers that could forward at this process's previous probe. Any other
    that responds has had a gap, which is caught up.
    """
    error_message = check_reachability(node.settings, ae_title)
    is_required = _is_required(node.settings, ae_title)
    can_forward = not (error_message or node.store.disk_guard.has_write_failed)
    in_contact = set() if in_contact is None else in_contact
    was_interrupted = ae_title not in in_contact
    in_contact.discard(ae_title)  # until the commit has succeeded
    with node.store.write(notify=False) as txn:
        if record_peer_check(txn, ae_title, is_required, error_message):
            for lane in [lane for lane in tasks.LANES.values(txn) if lane.peer == ae_title]:
                tasks.request_lane_retry(txn, lane)
        if ae_title in list_catch_up_peers(node.settings):
            if can_forward:
                contact_gaps.record_contact(txn, ae_title, was_interrupted)
            else:
                contact_gaps.record_first_contact(txn, ae_title)
    if can_forward:
        in_contact.add(ae_title)
    if not error_message:
        resume_forwarding(node.settings, ae_title)
    is_urgent = error_message and is_required
    return OUTAGE_PROBE_INTERVAL_SECONDS if is_urgent else PROBE_INTERVAL_SECONDS


def check_reachability(settings: Settings, ae_title: str) -> str:
    """Call `ae_title`, and return the error message if it is unreachable, or ""."""
    try:
        if settings.peers[ae_title].url:
            with stow_client.connect_stow(settings, ae_title) as server:
                server.client.timeout = get_probe_timeout_seconds(settings)
                server.check()
        if settings.peers[ae_title].port:
            with connect_for_probe(settings, ae_title, VERIFICATION) as connection:
                connection.send_echo()
    except RequestRefusedError:  # it responds, though it offers no C-ECHO
        pass
    except PeerError as error:
        return str(error)
    return ""


def _is_required(settings: Settings, ae_title: str) -> bool:
    """A viewer that is only a C-MOVE destination may be switched off."""
    worklist_servers = {worklist.peer for worklist in settings.worklists}
    return ae_title in settings.list_archives() | worklist_servers
