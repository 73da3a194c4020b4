"""The audit log: one JSON line per store, query, view or removal, in a file per day.

A record names objects by UID, and contains no patient name or ID.
"""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dicomnode.storage.catalogue import Instance
from dicomnode.storage.files import make_directory, write_all
from retrieval.paths import iterate_files

logger = logging.getLogger(__name__)


class AuditLog:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        make_directory(directory)

    def iterate_records(self, since: str = "", until: str = "") -> Iterator[dict[str, Any]]:
        """Yield the records from day `since` to day `until` (YYYY-MM-DD, inclusive), in order."""
        for path in sorted(iterate_files(self.directory, ".jsonl", depth=0)):
            if since <= path.stem <= (until or path.stem):
                with path.open("rb") as file:
                    for line in file:
                        with suppress(ValueError):  # truncated by a full disk
                            yield json.loads(line[max(line.rfind(b'{"time": '), 0) :])

    def record_store(self, instance: Instance, outcome: str) -> None:
        uids = {"study": instance.study_uid, "instance": instance.uid}
        self.record(instance.source, "store", **uids, outcome=outcome)

    def record(self, actor: str, action: str, **details: object) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"time": now, "who": actor, "action": action, **details}) + "\n"
        path = f"{self.directory}/{now[:10]}.jsonl"
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            try:
                write_all(descriptor, line.encode())
            finally:
                os.close(descriptor)
        except OSError as error:  # a full disk must not also block read access
            logger.error("The audit log cannot be written (%s): %s", error.strerror, line.strip())
