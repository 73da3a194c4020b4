"""The record of every answer sent to a peer, and the outbox of unsent answers.

These cannot be derived from received files, so every rebuild keeps them.
"""

import hashlib
import time
from collections.abc import Collection
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from dicomnode.models import Answer, MeasurementKind
from dicomnode.storage import answers, tasks
from dicomnode.storage.cases import add_to_total
from dicomnode.storage.patients import get_identity_revision
from dicomnode.storage.tables import SecondaryIndex, Table, Txn
from dicomnode.storage.triggers import schedule_evaluation
from dicomnode.storage.user_labels import CaseLocator
from retrieval.errors import InputError

_MIN_REISSUE_SECONDS = 2.0

type UnfiledReason = Literal["", "withheld", "shadow"]
"""Why a rule's answer is never sent: it has nothing to show, or the rule is in shadow mode."""


class RuleTrigger(Struct, frozen=True, array_like=True):
    """What a rule answered, so that the same case is not answered twice."""

    uid: str  # the UID of the object with the mark, or of the PET-CT's study
    content_digest: str  # of the indexed case
    tracking_uids: tuple[str, ...]
    has_prior: bool = False  # the answer compares the lesion with an earlier scan


class ShownDiagnosis(Struct, frozen=True, array_like=True):
    """The diagnosis on a card, by which a later correction finds the answer."""

    locator: CaseLocator
    digest: str


class Delivery(Struct, frozen=True, array_like=True):
    """One answer for one peer. It holds UIDs and digests alone."""

    id: str  # ascending
    peer: str
    kos_uid: str
    card_uids: tuple[str, ...]
    locator: CaseLocator
    hit_studies: tuple[str, ...]  # those that its images show, other than the query's
    replaces: str
    actor: str
    trigger: RuleTrigger | None  # None if a user sent it
    queued: float
    is_started: bool = False  # the peer may hold some of it
    sent: float | None = None  # when the peer acknowledged the last instance
    identity_revision: int = 0  # of the query's study, when it was queued
    shown_diagnoses: tuple[ShownDiagnosis, ...] = ()
    summary_uid: str = ""
    measurement_kinds: tuple[MeasurementKind, ...] = ()  # that the rule asked for
    unfiled_reason: UnfiledReason = ""


class OutboxItem(Struct, frozen=True, array_like=True):
    """What is left to do for a delivery."""

    id: str
    acknowledged_count: int = 0  # of `list_instances_to_send`


DELIVERIES = Table("deliveries", Delivery, rebuild="recover", erase="custom")
OUTBOX = Table("outbox-items", OutboxItem, rebuild="recover", erase="custom")
# Unlike `ANSWERS`, they never expire.
QUEUED_ANSWERS = Table("parcel-answers", Answer, rebuild="recover", erase="custom")
# The query's study, and each hit's.
_DELIVERIES_BY_STUDY = SecondaryIndex("study-deliveries", rebuild="recover", erase="custom")


def enqueue_answer(
    txn: Txn,
    answer: Answer,
    peer: str,
    actor: str,
    trigger: RuleTrigger | None = None,
    measurement_kinds: tuple[MeasurementKind, ...] = (),
) -> Delivery:
    """Queue `answer` for `peer`. `actor` is audited; `trigger` is None unless a rule sends it."""
    answer = answers.put_answer(txn, answer)
    delivery = _add_delivery(txn, answer, peer, actor, trigger, measurement_kinds)
    _add_outbox_item(txn, delivery, answer)
    return delivery


def record_unfiled_answer(
    txn: Txn,
    answer: Answer,
    peer: str,
    actor: str,
    trigger: RuleTrigger,
    measurement_kinds: tuple[MeasurementKind, ...],
    reason: UnfiledReason,
) -> None:
    """List `answer` without queuing it. That of a shadow rule is stored, to be looked at."""
    if reason == "shadow":
        answer = answers.put_answer(txn, answer)
    _add_delivery(txn, answer, peer, actor, trigger, measurement_kinds, reason)


def _add_delivery(
    txn: Txn,
    answer: Answer,
    peer: str,
    actor: str,
    trigger: RuleTrigger | None,
    measurement_kinds: tuple[MeasurementKind, ...],
    unfiled_reason: UnfiledReason = "",
) -> Delivery:
    first = list_instances_to_send(answer)[0]
    delivery = Delivery(
        id=f"{add_to_total(txn, 'delivery', 1):012}",
        peer=peer,
        kos_uid=answer.kos_uid,
        card_uids=tuple(hit.card_uid for hit in answer.hits),
        locator=CaseLocator.from_case(answer.query),
        hit_studies=tuple(case.study_uid for case in answer.list_other_cases()),
        replaces=answer.replaces,
        actor=actor,
        trigger=trigger,
        queued=time.time(),
        identity_revision=get_identity_revision(txn, answer.query.study_uid),
        shown_diagnoses=list_shown_diagnoses(answer),
        unfiled_reason=unfiled_reason,
        summary_uid=first.uid if first.kind == "summary" else "",
        measurement_kinds=measurement_kinds,
    )
    DELIVERIES.put(txn, delivery.id, delivery)
    for study_uid in (delivery.locator.study_uid, *delivery.hit_studies):
        _DELIVERIES_BY_STUDY.add(txn, study_uid, delivery.id)
    return delivery


def list_shown_diagnoses(answer: Answer) -> tuple[ShownDiagnosis, ...]:
    return tuple(
        ShownDiagnosis(CaseLocator.from_case(hit.case), compute_label_digest(hit.label.text))
        for hit in answer.hits
        if hit.label and hit.label.source == "diagnosis"
    )


def compute_label_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def get_delivery(txn: Txn, number: int, *, allow_unfiled: bool = False) -> Delivery:
    """Return the delivery that `dicomnode outbox` lists as `number`, or raise InputError."""
    if (delivery := DELIVERIES.get(txn, f"{number:012}")) is None:
        raise InputError(f"there is no answer {number}: `dicomnode outbox` lists them")
    if delivery.unfiled_reason and not allow_unfiled:
        raise InputError(
            f"answer {number} has the state {delivery.unfiled_reason}, and is never sent: "
            "`dicomnode answer` applies the rules to its study again"
        )
    return delivery


def list_instances_to_send(
    answer: Answer, measurement_kinds: Collection[MeasurementKind] = ()
) -> list[answers.VirtualInstance]:
    """Return the summary, the cards, those measurements, and last the KOS. No hit KOS is sent."""
    instances = list(answers.iterate_virtual_instances(answer))
    kinds = ("summary", "card", *measurement_kinds, "answer")
    return [instance for kind in kinds for instance in instances if instance.kind == kind]


def list_study_deliveries(txn: Txn, study_uid: str) -> list[Delivery]:
    """Return the answers that are about a study or show it, oldest first."""
    delivery_ids = _DELIVERIES_BY_STUDY.list_members(txn, study_uid)
    return [DELIVERIES.require(txn, delivery_id) for delivery_id in delivery_ids]


def close_delivery(txn: Txn, delivery: Delivery, *, sent: bool) -> None:
    """Remove `delivery` from the outbox. Its record stays if it was `sent` or started."""
    OUTBOX.delete(txn, delivery.id)
    QUEUED_ANSWERS.delete(txn, delivery.id)
    tasks.remove_task(txn, "deliver", delivery.id)
    if sent:
        DELIVERIES.put(txn, delivery.id, replace(delivery, sent=time.time()))
    elif not delivery.is_started:
        _delete_delivery(txn, delivery)


def delete_unfiled_answer(txn: Txn, delivery_id: str) -> None:
    if delivery := DELIVERIES.get(txn, delivery_id):
        _delete_delivery(txn, delivery)


def _delete_delivery(txn: Txn, delivery: Delivery) -> None:
    DELIVERIES.delete(txn, delivery.id)
    for study_uid in (delivery.locator.study_uid, *delivery.hit_studies):
        _DELIVERIES_BY_STUDY.remove(txn, study_uid, delivery.id)


def mark_started(txn: Txn, delivery: Delivery) -> None:
    DELIVERIES.put(txn, delivery.id, replace(delivery, is_started=True))


def record_acknowledgement(txn: Txn, delivery_id: str) -> None:
    count = OUTBOX.require(txn, delivery_id).acknowledged_count
    OUTBOX.put(txn, delivery_id, OutboxItem(delivery_id, count + 1))


def request_reissue(txn: Txn, cancelled: Delivery) -> None:
    """If a rule queued the `cancelled` delivery, have that rule evaluated again."""
    if cancelled.trigger:
        is_recent = 0 <= time.time() - cancelled.queued < _MIN_REISSUE_SECONDS
        delay_seconds = _MIN_REISSUE_SECONDS if is_recent else 0  # prevents a busy loop
        study_uid, uids = cancelled.locator.study_uid, [cancelled.trigger.uid]
        schedule_evaluation(txn, study_uid, uids, is_checked=False, delay_seconds=delay_seconds)


def is_sent_or_queued(txn: Txn, delivery: Delivery) -> bool:
    return delivery.sent is not None or OUTBOX.has(txn, delivery.id)


def is_replaced(txn: Txn, delivery: Delivery) -> bool:
    """Tell whether the peer has, or will get, an answer that supersedes this one."""
    return any(
        (later.peer, later.replaces) == (delivery.peer, delivery.kos_uid)
        and is_sent_or_queued(txn, later)
        for later in list_study_deliveries(txn, delivery.locator.study_uid)
    )


def requeue_delivery(txn: Txn, delivery: Delivery) -> None:
    """Queue the same instances again. The answer must not have expired."""
    _add_outbox_item(txn, delivery, answers.ANSWERS.require(txn, delivery.kos_uid).answer)


def _add_outbox_item(txn: Txn, delivery: Delivery, answer: Answer) -> None:
    OUTBOX.put(txn, delivery.id, OutboxItem(delivery.id))
    QUEUED_ANSWERS.put(txn, delivery.id, answer)
    study_uid = delivery.locator.study_uid
    tasks.schedule_task(txn, "deliver", delivery.id, peer=delivery.peer, study_uid=study_uid)


def withdraw_study_deliveries(txn: Txn, study_uid: str) -> list[Delivery]:
    """Stop the answers that are about a study or show it, and return those that peers may hold."""
    for delivery in list_study_deliveries(txn, study_uid):
        if OUTBOX.has(txn, delivery.id):
            close_delivery(txn, delivery, sent=False)
            request_reissue(txn, delivery)
        elif delivery.unfiled_reason:
            _delete_delivery(txn, delivery)
    return list_study_deliveries(txn, study_uid)


def erase_study_from_delivery(txn: Txn, delivery: Delivery, study_uid: str) -> None:
    """Remove a study from a closed delivery's record, or delete that if the study was its query."""
    if delivery.locator.study_uid == study_uid:
        _delete_delivery(txn, delivery)
    else:
        shown_studies = tuple(uid for uid in delivery.hit_studies if uid != study_uid)
        diagnoses = tuple(d for d in delivery.shown_diagnoses if d.locator.study_uid != study_uid)
        erased = replace(delivery, hit_studies=shown_studies, shown_diagnoses=diagnoses)
        DELIVERIES.put(txn, delivery.id, erased)
        _DELIVERIES_BY_STUDY.remove(txn, study_uid, delivery.id)
