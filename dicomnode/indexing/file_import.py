"""Imports files from disk, through the same intake as C-STORE."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from dicomnode.dicom.sop_classes import ANNOTATION_CLASSES, DOCUMENT_CLASSES
from dicomnode.node import Node
from dicomnode.storage import job_queue
from dicomnode.storage.admission import IMPORT_SOURCE
from dicomnode.storage.annotation_index import STUDIES_BY_ANNOTATION
from dicomnode.storage.job_queue import JobKind
from dicomnode.storage.tables import Txn
from dicomnode.tracks.planning import list_unfinished_jobs
from retrieval.errors import InputError, ReportableError

MAX_FILE_BYTES = 4 << 30


@dataclass
class FileImport:
    node: Node
    live: bool  # whether rules answer what is imported
    outcomes: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    affected_study_uids: set[str] = field(default_factory=set)  # also those that marks reference
    stored_study_uids: set[str] = field(default_factory=set)  # the studies that the files name
    _pending_study_uids: set[str] = field(default_factory=set)
    _pending_jobs: list[tuple[JobKind, str]] = field(default_factory=list)

    def import_file(self, path: Path) -> None:
        """Store the file at `path`. Invalid input goes to `failures`; a write error is raised.

        The catalogue may lack it until `finish`, or `store.spool.commit()`.
        """
        try:
            self.import_content(_read_file(path), may_spool=True)
        except ReportableError as error:
            self.failures.append(f"{path}: {error}")

    def import_content(self, content: bytes, may_spool: bool = False) -> bool:
        """Store a DICOM file, and return False if it is excluded. Raises InputError if invalid."""
        receipt = self.node.receive(
            content, source=IMPORT_SOURCE, live=self.live, may_spool=may_spool
        )
        self.outcomes[receipt.outcome] += 1
        if receipt.outcome != "excluded":
            self.stored_study_uids.add(receipt.instance.study_uid)
            if receipt.outcome == "aside":
                self._pending_jobs.append(("aside", receipt.instance.file))
            if receipt.instance.sop_class_uid in ANNOTATION_CLASSES | DOCUMENT_CLASSES:
                self._pending_jobs.append(("annotation", receipt.instance.uid))
        return receipt.outcome != "excluded"

    def finish(self) -> None:
        """End the quiet period of the imported studies, since no more files follow."""
        self.node.store.spool.commit()
        with self.node.store.write() as txn:
            for study_uid in self.stored_study_uids:
                job_queue.end_quiet_period(txn, study_uid)
        self._pending_study_uids |= self.stored_study_uids

    def count_pending_jobs(self, txn: Txn) -> int:
        """Count the unfinished jobs that this import has caused, ignoring all others."""
        while self._pending_jobs and not job_queue.find_job(txn, *self._pending_jobs[-1]):
            _, uid = self._pending_jobs.pop()
            self._pending_study_uids.update(STUDIES_BY_ANNOTATION.get(txn, uid) or ())
        if not self._pending_jobs:
            self.affected_study_uids |= (uids := self._pending_study_uids)
            self._pending_study_uids = {u for u in uids if _is_being_indexed(txn, u)}
        return len(self._pending_jobs) + len(self._pending_study_uids)


def _is_being_indexed(txn: Txn, study_uid: str) -> bool:
    """Tracking searches the patient's other studies too, which the import may not have named."""
    jobs = (job_queue.find_job(txn, kind, study_uid) for kind in ("study", "detection", "link"))
    has_own_job = any(job and not job_queue.is_deferred(job) for job in jobs)
    return has_own_job or bool(list_unfinished_jobs(txn, study_uid))


def _read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"the file is over the limit of {MAX_FILE_BYTES >> 30} GiB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from error
