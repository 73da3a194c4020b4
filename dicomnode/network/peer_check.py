"""Tests each peer in every service that the settings require of it, and stores nothing."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import chain

from pydicom.uid import UID, generate_uid

from dicomnode.dicom.building import build_dataset
from dicomnode.dicom.provenance import CARD_CLASS, KOS_CLASS, MEASUREMENT_CLASSES
from dicomnode.network import client, stow_client
from dicomnode.network.negotiation import STUDY_FIND, STUDY_GET, VERIFICATION, WORKLIST_FIND
from dicomnode.network.series_fetch import detect_retrieve_model
from dicomnode.settings import Settings
from retrieval.errors import InputError, ReportableError

_STORAGE_CLASSES = (CARD_CLASS, KOS_CLASS, *MEASUREMENT_CLASSES.values())
_SERVICES = (VERIFICATION, *_STORAGE_CLASSES, STUDY_FIND, WORKLIST_FIND)
_FETCH_ADVICE = "; if it forwards whole studies, set from_peers = [] under [fetch]"


@dataclass(frozen=True)
class PeerCheckResult:
    peer: str
    service: str
    ok: bool
    text: str


def check_peers(settings: Settings, ae_titles: Sequence[str] = ()) -> list[PeerCheckResult]:
    """Check the peers in `ae_titles`, or all, concurrently. An unlisted one is an InputError."""
    if unknown_titles := [ae_title for ae_title in ae_titles if ae_title not in settings.peers]:
        raise InputError(f"{unknown_titles[0]} is not among the [peers]")
    with ThreadPoolExecutor(16) as pool:
        checks = (_check_peer(settings, ae_title) for ae_title in ae_titles or settings.peers)
        return list(chain.from_iterable(pool.map(list, checks)))


def _check_peer(settings: Settings, ae_title: str) -> Iterator[PeerCheckResult]:
    peer = settings.peers[ae_title]
    if peer.url:
        yield _run_check(ae_title, "STOW-RS", partial(_check_stow, settings, ae_title))
    elif not peer.port:
        yield PeerCheckResult(ae_title, "none", True, "it has no port, so it is never called")
    if not peer.port:
        return

    def run_check(check: Callable[[client.PeerConnection], str]) -> str:
        """Each check has its own association, since a peer may refuse one by aborting."""
        with client.connect_for_probe(settings, ae_title, *_SERVICES) as connection:
            return check(connection)

    try:
        run_check(lambda _: "")
    except ReportableError as error:
        yield PeerCheckResult(ae_title, "connect", False, str(error))
        return
    yield _run_check(ae_title, "echo", partial(run_check, _check_echo))
    rules = [rule for rule in settings.rules if rule.send_to == ae_title]
    if rules and not peer.url:
        classes = sorted({MEASUREMENT_CLASSES[k] for rule in rules for k in rule.measurements})
        yield _run_check(ae_title, "store", partial(run_check, partial(_check_store, classes)))
    if any(worklist.peer == ae_title for worklist in settings.worklists):
        yield _run_check(ae_title, "worklist", partial(run_check, _check_worklist))
    archives = (settings.disk.source, *(worklist.fetch_from for worklist in settings.worklists))
    if ae_title in (*settings.list_fetch_sources(""), *archives):
        yield _run_check(ae_title, "query", partial(run_check, _check_query))
        advice = "" if ae_title in archives else _FETCH_ADVICE
        yield _run_check(ae_title, "fetch", partial(_check_fetch, settings, ae_title), advice)


def _run_check(
    ae_title: str, service: str, check: Callable[[], str], advice: str = ""
) -> PeerCheckResult:
    try:
        return PeerCheckResult(ae_title, service, True, check())
    except ReportableError as error:
        if isinstance(error, client.ConnectionLostError):
            advice = "; does it know the node, and allow this?"
        return PeerCheckResult(ae_title, service, False, f"{error}{advice}")


def _check_stow(settings: Settings, ae_title: str) -> str:
    with stow_client.connect_stow(settings, ae_title) as server:
        server.check()
    return "it answers, and does not refuse the credentials"


def _check_echo(connection: client.PeerConnection) -> str:
    connection.send_echo()
    return "it answers"


def _check_store(measurement_classes: list[str], connection: client.PeerConnection) -> str:
    for sop_class in (CARD_CLASS, KOS_CLASS, *measurement_classes):
        if not connection.association.get_context_ids(sop_class):
            name = UID(sop_class).name
            raise client.RequestRefusedError(f"{connection.ae_title} does not accept {name}")
    return "it accepts cards and key object selections"


def _check_query(connection: client.PeerConnection) -> str:
    keys = build_dataset(QueryRetrieveLevel="STUDY", StudyInstanceUID=generate_uid())
    list(connection.send_find(keys))
    return "it answers a Study Root C-FIND"


def _check_worklist(server: client.PeerConnection) -> str:
    step = build_dataset(Modality="CT", ScheduledProcedureStepStartDate=f"{date.today():%Y%m%d}")
    keys = build_dataset(PatientID="", ScheduledProcedureStepSequence=[step])
    list(server.send_find(keys, WORKLIST_FIND))
    return "it answers a Modality Worklist C-FIND"


def _check_fetch(settings: Settings, ae_title: str) -> str:
    if (
        detect_retrieve_model(settings, ae_title, client.get_probe_timeout_seconds(settings))
        == STUDY_GET
    ):
        return "it takes a C-GET"
    return f"it takes a C-MOVE, for which it must know {settings.dicom.ae_title}'s address"
