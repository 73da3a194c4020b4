"""A series on a peer: what the node lacks of it, and whether the exclusion list allows a fetch."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from pydicom import Dataset

from dicomnode.dicom.building import build_dataset
from dicomnode.dicom.values import get_integer, get_string
from dicomnode.network import client
from dicomnode.network.negotiation import STUDY_FIND
from dicomnode.node import Node
from dicomnode.storage.catalogue import INSTANCES_BY_SERIES, PATIENT_KEYWORDS, STUDIES
from dicomnode.storage.eviction import EVICTED_INSTANCES
from dicomnode.storage.screening import is_banned
from dicomnode.storage.store import Store
from dicomnode.util.errors import PeerError
from retrieval.errors import InputError


@dataclass(frozen=True)
class SeriesInventory:
    """The instances of a series according to a peer's C-FIND."""

    instance_count: int | None = None  # 0 if the peer lacks the series, None if it does not say
    instance_uids: frozenset[str] = frozenset()  # empty unless the list is complete


@dataclass
class RemoteSeries:
    node: Node
    ae_title: str
    study_uid: str
    series_uid: str
    is_live: bool = False  # rules may answer what arrives
    skipped_uids: frozenset[str] = frozenset()  # not to be requested, and so counted as stored

    def get_stored_uids(self) -> set[str]:
        """Return the SOP Instance UIDs that the node has on disk, and so not the evicted ones."""
        with self.node.store.read() as txn:
            uids = INSTANCES_BY_SERIES.list_members(txn, self.series_uid)
            return {uid for uid in uids if not EVICTED_INSTANCES.has(txn, uid)} | self.skipped_uids

    def get_catalogued_uids(self) -> set[str]:
        with self.node.store.read() as txn:
            return set(INSTANCES_BY_SERIES.list_members(txn, self.series_uid))

    def build_keys(self, level: str, **keys: object) -> Dataset:
        uids = {"StudyInstanceUID": self.study_uid, "SeriesInstanceUID": self.series_uid}
        return build_dataset(QueryRetrieveLevel=level, **uids, **keys)

    @cached_property
    def inventory(self) -> SeriesInventory:
        """Queried on first use. A peer may refuse either query, and still send the series."""
        count, settings, ae_title = None, self.node.settings, self.ae_title
        with suppress(PeerError), client.connect_to_peer(settings, ae_title, STUDY_FIND) as peer:
            keys = self.build_keys("SERIES", NumberOfSeriesRelatedInstances=None)
            if not (series_matches := self._find(peer, keys)):
                return SeriesInventory(0)
            count = get_integer(series_matches[0], "NumberOfSeriesRelatedInstances") or None
            matches = self._find(peer, self.build_keys("IMAGE", SOPInstanceUID=""))
            uids = frozenset(get_string(match, "SOPInstanceUID") for match in matches)
            if uids and "" not in uids and not self._may_be_truncated(uids, count):
                return SeriesInventory(len(uids), uids)
        return SeriesInventory(count)

    def may_have_more_instances(self) -> bool:
        """Tell whether the peer lists this catalogued series with a higher count, or with none."""
        keys = self.build_keys("SERIES", NumberOfSeriesRelatedInstances=None)
        with client.connect_for_probe(self.node.settings, self.ae_title, STUDY_FIND) as connection:
            matches = self._find(connection, keys)
        stored_count = len(self.get_catalogued_uids())
        counts = (get_integer(match, "NumberOfSeriesRelatedInstances") for match in matches)
        return stored_count > 0 and any(not count or count > stored_count for count in counts)

    def _find(self, connection: client.PeerConnection, keys: Dataset) -> list[Dataset]:
        matches, uids = connection.send_find(keys), ("", self.series_uid)
        return [match for match in matches if get_string(match, "SeriesInstanceUID") in uids]

    def _may_be_truncated(self, uids: frozenset[str], instance_count: int | None) -> bool:
        """Some peers end with Success at their limit on results, which is a round number."""
        length = len(uids)
        if instance_count:
            return length < instance_count
        is_round = length % 50 == 0 or (length >= 64 and length.bit_count() == 1)
        return is_round or not uids >= self.get_catalogued_uids()


class ExcludedStudyError(InputError):
    """Not a failure of the peer: no retry and no other peer can change it."""

    def __init__(self, study_uid: str) -> None:
        super().__init__(f"study {study_uid} is on the exclusion list as never stored")


def is_study_banned(store: Store, study_uid: str) -> bool:
    """Judge by the catalogue and the list. Intake adds a study when it refuses its first object."""
    return is_banned(store, build_dataset(StudyInstanceUID=study_uid))


def check_study_may_be_fetched(node: Node, ae_title: str, study_uid: str) -> None:
    """Raise ExcludedStudyError if the node, or the peer's C-FIND, shows that a study is banned."""
    if is_study_banned(node.store, study_uid) or _has_banned_patient(node, ae_title, study_uid):
        raise ExcludedStudyError(study_uid)


def _has_banned_patient(node: Node, ae_title: str, study_uid: str) -> bool:
    """The peer is queried only if a patient is banned, and no stored image names this study's."""
    with node.store.read() as txn:
        study = STUDIES.get(txn, study_uid)
    entries = node.store.exclusions.load().entries.values()
    if (study and study.from_images) or all(entry.level != "never-stored" for entry in entries):
        return False
    keys = build_dataset(QueryRetrieveLevel="STUDY", StudyInstanceUID=study_uid)
    keys.update(build_dataset(**dict.fromkeys(PATIENT_KEYWORDS)))
    try:
        with client.connect_to_peer(node.settings, ae_title, STUDY_FIND) as connection:
            matches = list(connection.send_find(keys))
    except client.ConnectionLostError, client.RequestRefusedError:
        return False
    own = (match for match in matches if get_string(match, "StudyInstanceUID") == study_uid)
    return any(is_banned(node.store, match) for match in own)
