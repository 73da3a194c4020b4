"""Applies an administrator's decisions on conflicts and deferred tasks."""

from collections.abc import Iterable
from itertools import batched
from typing import Literal

from dicomnode.indexing import quarantine_job
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.node import Node
from dicomnode.storage import admission, backlog, catalogue, conflicts, patients, tasks
from dicomnode.storage.catalogue import SERIES, STUDIES
from dicomnode.storage.conflicts import QUARANTINE, Conflict, QuarantinedInstance
from dicomnode.storage.removal import remove_instances
from dicomnode.storage.report_links import enqueue_linking
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.storage.tasks import TASKS, Task
from dicomnode.tracks.planning import list_patient_studies
from dicomnode.util.errors import NotFoundError
from retrieval.errors import InputError

type ConflictDecision = Literal["accept", "discard"]

_INSTANCES_PER_COMMIT = 50  # so that senders do not wait for a large study


def resolve_conflict(
    node: Node, conflict_id: str, decision: ConflictDecision, actor: str
) -> Conflict:
    """Accept the conflicting objects in place of what is stored, or discard them."""
    with node.store.read() as txn:
        by_id = {conflict.id: conflict for conflict in conflicts.list_conflicts(txn)}
        if (conflict := by_id.get(conflict_id.strip().lower())) is None:
            hint = "`dicomnode conflicts list` shows them"
            raise NotFoundError(f"there is no conflict {conflict_id}: {hint}")
        quarantined = conflicts.iterate_quarantined(txn, conflict.study)
        members = [member for member in quarantined if member.cause == conflict.cause]
        if decision == "accept":
            _check_acceptable(txn, conflict, members)
    if conflict.cause == "excluded":
        with node.store.exclusions.edit() as exclusions:
            derived = (e for e in exclusions.find_entries((), conflict.study) if e.parent_id)
            exclusions.remove([entry.id for entry in derived])
    if conflict.cause in ("report", "excluded"):
        with node.store.write() as txn:
            _resolve_claims(txn, conflict, decision)
    for batch in batched(members, _INSTANCES_PER_COMMIT, strict=False):
        with node.store.write() as txn:
            for member in (m for m in batch if QUARANTINE.has(txn, m.instance.file)):
                if decision == "accept":
                    _accept_instance(node, txn, member, actor)
                else:
                    admission.discard_quarantined(txn, member.instance)
            tasks.wake_study_tasks(txn, conflict.study)
    with node.store.write() as txn:
        if len(list_patient_studies(txn, conflict.study)) > 1:  # a disputed study is in no track
            enqueue_linking(txn, conflict.study)
    node.store.audit.record(actor, decision, study=conflict.study, instances=conflict.instances)
    return conflict


def _check_acceptable(txn: Txn, conflict: Conflict, members: list[QuarantinedInstance]) -> None:
    """Raise InputError if accepting would delete a stored object that no new copy replaces."""
    if conflict.cause == "excluded":
        raise InputError(
            f"the patient is excluded: run `dicomnode forget --study {conflict.study}`"
        )
    if len(conflict.claimed_patient_ids) > 1:
        raise InputError(
            "the objects name several patients: discard them, and resend the right ones"
        )
    series_uids = {member.instance.series_uid for member in members}
    for series in filter(None, (SERIES.get(txn, uid) for uid in series_uids)):
        unreplaced = set(catalogue.list_instance_uids(txn, series.uid)) - {*conflict.instances}
        if series.study_uid != conflict.study and unreplaced:
            raise InputError(
                f"accepting would delete {len(unreplaced)} objects of study {series.study_uid}, "
                f"which holds series {series.uid}: discard the conflict, or forget that study first"
            )


def _resolve_claims(txn: Txn, conflict: Conflict, decision: ConflictDecision) -> None:
    """The reports stay indexed. Accepting files the study under the last one's patient."""
    study = STUDIES.get(txn, conflict.study)
    resolved = conflicts.remove_patient_claims(txn, conflict.study, conflict.instances)
    if study and resolved and decision == "accept":
        quarantine_job.correct_patient(txn, study, resolved[-1].attributes)
    tasks.wake_study_tasks(txn, conflict.study)


def _accept_instance(node: Node, txn: Txn, quarantined: QuarantinedInstance, actor: str) -> None:
    """Remove whatever the quarantined instance conflicts with, and catalogue it."""
    new = quarantined.instance
    header = InstanceReader.from_instances(node.store, txn, [new]).read_header(new.uid)
    stored = catalogue.find_instance(txn, new.uid, new.series_uid)
    displaced = {stored.uid: stored} if stored and quarantined.cause == "series" else {}
    if admission.find_conflict_cause(txn, new, header) == "study":
        displaced |= {i.uid: i for i in catalogue.list_instances(txn, new.series_uid)}
    remove_instances(node.indexes, txn, displaced.values())
    for instance in displaced.values():
        admission.discard_quarantined(txn, instance)
    study = STUDIES.get(txn, new.study_uid)
    identity = admission.get_header_identity(header)
    if study and patients.names_other_patient(identity, patients.get_identity(study)):
        attributes = admission.get_attributes(header, catalogue.PATIENT_KEYWORDS)
        quarantine_job.correct_patient(txn, study, attributes)
    quarantine_job.admit_quarantined(node, txn, quarantined, header, actor)


def retry_tasks(store: Store, task_ids: Iterable[str], actor: str) -> list[Task]:
    """Make the tasks `task_ids` due now or, if there are none, all that have failed."""
    with store.write() as txn:
        requested = _require_tasks(txn, task_ids)
        for task in requested:
            tasks.request_retry(txn, task)
        retried = requested or backlog.retry_failed_tasks(txn)
    job_count = sum(task.kind == "job" for task in retried)
    store.audit.record(actor, "retry", jobs=job_count, tasks=len(retried))
    return retried


def dismiss_tasks(store: Store, task_ids: Iterable[str], actor: str) -> list[Task]:
    """Abandon the named tasks. If any ID is unknown, none is dismissed."""
    with store.write() as txn:
        requested = _require_tasks(txn, task_ids)
        if any(task.kind == "poll" for task in requested):
            raise InputError("a worklist is polled while it is in the settings: remove it there")
        for task in requested:
            backlog.dismiss_task(txn, task)
    for task in requested:
        store.audit.record(actor, "dismiss", kind=task.kind, study=task.study_uid)
    return requested


def _require_tasks(txn: Txn, task_ids: Iterable[str]) -> list[Task]:
    matches = []
    for task_id in dict.fromkeys(task_id.strip().lower() for task_id in task_ids):
        if (task := TASKS.get(txn, task_id)) is None:
            raise NotFoundError(f"there is no task {task_id}: `dicomnode tasks list` shows them")
        matches.append(task)
    return matches
