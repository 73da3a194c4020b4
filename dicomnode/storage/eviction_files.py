"""Deletes the files of evicted images, and leaves a stub from which a rebuild restores rows."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from dicomnode.storage.cases import ASSEMBLED_SERIES, AssembledSeries
from dicomnode.storage.catalogue import Instance, list_instances
from dicomnode.storage.eviction import EVICTED_TO, is_evicted, mark_evicted
from dicomnode.storage.files import ObjectFiles, iterate_object_paths
from dicomnode.storage.store import META, Store
from dicomnode.storage.tables import Txn

STUB_SUFFIX = ".evicted"


class EvictionStub(msgspec.Struct, frozen=True, array_like=True):
    series_uid: str
    peer: str
    instances: tuple[Instance, ...]  # the evicted ones; some may since have been restored
    assembled: AssembledSeries | None


def list_evicted_instances(txn: Txn, series_uid: str) -> list[Instance]:
    return [i for i in list_instances(txn, series_uid) if is_evicted(txn, i)]


def evict_instances(files: ObjectFiles, txn: Txn, instances: list[Instance], peer: str) -> None:
    """Evict `instances` of one series. Call `delete_evicted_files` after the commit."""
    for instance in instances:
        mark_evicted(txn, instance)
    uid = instances[0].series_uid
    evicted = tuple(list_evicted_instances(txn, uid))
    stub = EvictionStub(uid, peer, evicted, ASSEMBLED_SERIES.get(txn, uid))
    name = hashlib.sha256(uid.encode()).hexdigest()[:32] + STUB_SUFFIX
    files.write(f"{evicted[0].file.rpartition('/')[0]}/{name}", msgspec.msgpack.encode(stub))
    EVICTED_TO.put(txn, uid, peer)
    META.put(txn, "evicting", uid)


def delete_evicted_files(store: Store) -> None:
    """Delete the files of the last committed eviction, which a kill may have interrupted."""
    with store.write(notify=False) as txn:
        if series_uid := META.get(txn, "evicting"):
            for instance in list_evicted_instances(txn, series_uid):
                store.files.remove(instance.file)
            META.delete(txn, "evicting")


def read_stubs(files: ObjectFiles) -> Iterator[EvictionStub]:
    for path in iterate_object_paths(files.objects_directory, STUB_SUFFIX):
        with suppress(msgspec.DecodeError):  # its images are then unknown, and safe in the PACS
            yield msgspec.msgpack.decode(path.read_bytes(), type=EvictionStub)
