"""What the pipeline passes to each job."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from dicomnode.annotations.model import Annotation
from dicomnode.imaging.model import Diagnostic
from dicomnode.indexing.study_input import StoredDescriptors
from dicomnode.jobs.worker_pool import WorkerPool
from dicomnode.node import Node
from dicomnode.storage.cases import StudyCaseIds
from dicomnode.storage.job_queue import Job
from dicomnode.storage.tables import Txn


@dataclass(frozen=True)
class StudyChange:
    annotations: Sequence[Annotation]  # reduced to their marks on this study
    previous_ids: StudyCaseIds
    diagnostics: Sequence[Diagnostic]


class IndexingListener(Protocol):
    """Called in the transaction that commits a job, so that what it records is atomic with it."""

    def before_annotation_stored(self, txn: Txn, job: Job, annotation: Annotation) -> None: ...

    def after_study_stored(self, txn: Txn, job: Job, change: StudyChange) -> None: ...


@dataclass(frozen=True)
class JobContext:
    node: Node
    workers: WorkerPool
    listener: IndexingListener
    detected_descriptors: dict[str, StoredDescriptors] = field(default_factory=dict)
    """By study, from its detection job until its study job. That computes any that are lost."""
