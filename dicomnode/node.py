"""The objects that every interface shares: settings, store, search indexes and worker pool."""

from typing import TYPE_CHECKING, Self

from dicomnode.jobs.health import HealthMonitor
from dicomnode.jobs.worker_pool import RestoringWorkerPool
from dicomnode.settings import Settings
from dicomnode.storage.cases import get_adoption_count
from dicomnode.storage.migrations import open_store
from dicomnode.storage.search_indexes import SearchIndexes
from dicomnode.storage.spool import Arrival

if TYPE_CHECKING:
    from dicomnode.storage.intake import Receipt


FOREGROUND_WORKERS = 2
_FOREGROUND_STALL_SECONDS = 90


class Node:
    """Opening a node starts no thread or process, so commands may do it while `serve` runs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = open_store(settings.data)
        self.health = HealthMonitor(self.store)  # which `serve` starts
        self.indexes = SearchIndexes(self.store)
        with self.store.read() as txn:
            self.adoption_count = get_adoption_count(txn)  # when these settings were read
        # For what a caller waits on, so that it never queues behind indexing.
        self.foreground_workers = RestoringWorkerPool(
            self.store, FOREGROUND_WORKERS, stall_seconds=_FOREGROUND_STALL_SECONDS
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.foreground_workers.close()
        self.store.__exit__()

    def receive(
        self, content: bytes, *, source: str, live: bool, may_spool: bool = False
    ) -> Receipt:
        """Durably store the DICOM file `content` from `source`. If `live`, it triggers rules.

        With `may_spool`, the catalogue may lack it until `store.spool.commit()`.
        """
        from dicomnode.storage.intake import Receipt, receive_instance
        from dicomnode.storage.spool_intake import try_spool_image

        store, seconds = self.store, self.settings.dicom.quiet_seconds
        if may_spool and (image := try_spool_image(store, content, Arrival(source, live, seconds))):
            return Receipt(image, "stored")
        return receive_instance(store, content, source=source, live=live, quiet_seconds=seconds)
