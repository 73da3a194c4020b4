"""Delivers an answer from the outbox: its summary, cards and measurements, and last its KOS.

Each object is rendered just before it is sent, so a queued answer takes no disk beyond its row.
An outdated answer is rebuilt: a queued one before it is sent, and a sent one on request.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pydicom.uid import ExplicitVRLittleEndian

from dicomnode.dicom.provenance import KOS_CLASS
from dicomnode.labels.diagnoses import shows_outdated_diagnosis
from dicomnode.models import Answer
from dicomnode.network.client import connect_to_peer
from dicomnode.network.stow_client import connect_stow
from dicomnode.node import Node
from dicomnode.routing.state_machine import Event, advance_delivery
from dicomnode.search.answer_objects import render_instance
from dicomnode.search.engine import build_answer, describe_query_box, rank_studies
from dicomnode.search.outgoing import OutgoingInstance, transcode_in_worker
from dicomnode.search.prior_search import search_prior
from dicomnode.search.query import SimilarityQuery
from dicomnode.storage import cases, job_queue, outbox, patients, tasks
from dicomnode.storage.answers import ANSWER_RETENTION_DAYS, ANSWERS
from dicomnode.storage.catalogue import STUDIES, is_rejected
from dicomnode.storage.conflicts import is_patient_disputed
from dicomnode.storage.outbox import DELIVERIES, OUTBOX, QUEUED_ANSWERS, Delivery
from dicomnode.storage.screening import has_ineligible_hit
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.storage.user_labels import find_lesion_at
from dicomnode.tracks.timeline import is_still_prior
from retrieval.errors import InputError


def deliver_answer(node: Node, task: tasks.Task) -> None:
    """Send the objects that the peer has not acknowledged, for as long as the answer is valid."""
    if not _validate_delivery(node, task):
        return
    with node.store.read() as txn:
        if (item := OUTBOX.get(txn, task.subject)) is None:
            return
        delivery, answer = DELIVERIES.require(txn, item.id), QUEUED_ANSWERS.require(txn, item.id)
    study_uid, syntax = delivery.locator.study_uid, ExplicitVRLittleEndian
    instances = outbox.list_instances_to_send(answer, delivery.measurement_kinds)
    objects = [
        OutgoingInstance(
            row.uid, row.sop_class_uid, syntax, study_uid, partial(render_instance, node, row)
        )
        for row in instances[item.acknowledged_count :]
    ]
    audit = partial(node.store.audit.record, delivery.actor, "send", peer=delivery.peer)
    with _open_peer(node, delivery.peer, objects) as send_object:
        with node.store.write() as txn:
            if not advance_delivery(txn, item.id, Event.PEER_CONNECTED):
                return
        for outgoing in objects:
            send_object(outgoing)
            audit(study=study_uid, instance=outgoing.uid, hits=delivery.hit_studies)
            is_last = outgoing.sop_class_uid == KOS_CLASS
            event = Event.KOS_ACKNOWLEDGED if is_last else Event.CARD_ACKNOWLEDGED
            with node.store.write() as txn:
                tasks.record_response(txn, task)
                advance_delivery(txn, item.id, event)
            if not is_last and not _validate_delivery(node, task):
                return


@contextmanager
def _open_peer(
    node: Node, ae_title: str, objects: list[OutgoingInstance]
) -> Iterator[Callable[[OutgoingInstance], object]]:
    """Yield a function that returns once the peer acknowledges an object, or raises PeerError."""
    peer = node.settings.peers.get(ae_title)
    if peer and peer.url:
        with connect_stow(node.settings, ae_title) as client:
            yield client.store
    else:
        transcode = partial(transcode_in_worker, node)
        with connect_to_peer(node.settings, ae_title, outgoing_instances=objects) as connection:
            yield lambda outgoing: connection.send_store(outgoing, transcode)


def _validate_delivery(node: Node, task: tasks.Task) -> bool:
    """Return whether the answer of `task` may be sent now. If not, postpone or replace it."""
    with node.store.read() as txn:
        delivery = DELIVERIES.get(txn, task.subject) if OUTBOX.has(txn, task.subject) else None
        is_disputed = _is_disputed(txn, task.study_uid)
        is_withdrawn = delivery is not None and _is_withdrawn(txn, delivery)
        is_stale = delivery and not is_withdrawn and _is_stale(node.store, txn, delivery)
    if delivery and not (is_withdrawn or is_disputed):
        if not is_stale:
            return True
        if not delivery.trigger:  # a rule searches again by itself, once its answer is cancelled
            replace_answer(node, delivery, delivery.actor)
            return False
    with node.store.write() as txn:
        if not OUTBOX.has(txn, task.subject):
            tasks.remove_task(txn, task.kind, task.subject)
        elif _is_disputed(txn, task.study_uid) and not is_withdrawn:
            tasks.postpone_task(txn, task, "waiting")
        elif delivery and (is_withdrawn or (is_stale and delivery.trigger)):
            advance_delivery(txn, delivery.id, Event.CANCELLED)
            outbox.request_reissue(txn, delivery)
    return False


def reopen_answer(node: Node, txn: Txn, delivery: Delivery) -> None:
    """Queue a sent answer again. Raises InputError if it has expired or is outdated."""
    number = int(delivery.id)
    if not (OUTBOX.has(txn, delivery.id) or ANSWERS.has(txn, delivery.kos_uid)):
        raise InputError(
            f"answer {number} is no longer kept: it is over {ANSWER_RETENTION_DAYS} days old, "
            "or showed a case that has been forgotten"
        )
    if not advance_delivery(txn, delivery.id, Event.RESEND_REQUESTED):
        return  # it is still in the outbox
    if outbox.is_replaced(txn, delivery):
        raise InputError(f"answer {number} has been replaced: resend its replacement")
    if _is_withdrawn(txn, delivery) or _is_stale(node.store, txn, delivery):
        raise InputError(
            f"the patient, a label or a hit of answer {number} has changed since: "
            f"`dicomnode resend {number} --replace` sends it as it is now"
        )


def replace_answer(node: Node, delivery: Delivery, actor: str) -> Delivery:
    """Queue an answer with the same hits, as they are now, in place of `delivery`.

    Hits that may no longer be shown are left out. Raises InputError if the query's case is gone.
    """
    with node.store.read() as txn:
        if outbox.is_replaced(txn, delivery):
            raise InputError(f"answer {int(delivery.id)} has already been replaced")
        query, query_case = _create_query(txn, delivery)
    described_box = describe_query_box(node, query)
    prior = search_prior(node, query, described_box)
    replaces = delivery.kos_uid if delivery.sent else delivery.replaces
    with node.store.read() as txn:
        ranking = rank_studies(node, txn, query, query_case, described_box)
        answer = build_answer(node.store, txn, ranking, replaces, prior)
    with node.store.write() as txn:
        advance_delivery(txn, delivery.id, Event.CANCELLED)
        kinds = () if delivery.sent else delivery.measurement_kinds  # else the peer has them
        return outbox.enqueue_answer(txn, answer, delivery.peer, actor, delivery.trigger, kinds)


def _create_query(txn: Txn, delivery: Delivery) -> tuple[SimilarityQuery, cases.IndexedCase | None]:
    stored, locator = ANSWERS.get(txn, delivery.kos_uid), delivery.locator
    old = QUEUED_ANSWERS.get(txn, delivery.id) or (stored.answer if stored else None)
    query_case = _find_query_case(txn, delivery, old)
    query = SimilarityQuery(
        locator.study_uid if query_case else locator.series_uid,
        box=None if query_case else locator.box,
        phase=old.query.phase if old else None,
        method=old.method if old else "",
        count=max(len(delivery.hit_studies), 1),
        same_patient=old is not None and any(hit.same_patient for hit in old.hits),
        keys={"StudyInstanceUID": "\\".join(delivery.hit_studies) or locator.study_uid},
        searches_prior=bool(old and old.prior),
    )
    return query, query_case


def _find_query_case(txn: Txn, delivery: Delivery, old: Answer | None) -> cases.IndexedCase | None:
    """Return the indexed case that `delivery` answers; None for a drawn box that is not stored."""
    if box := delivery.locator.box:
        lesion = find_lesion_at(txn, delivery.locator)
        return lesion if lesion and (delivery.trigger or lesion.case.box == box) else None
    case_ids = cases.get_study_case_ids(txn, delivery.locator.study_uid).petct
    if not case_ids:
        raise InputError(f"the PET-CT of answer {int(delivery.id)} is no longer indexed")
    study, *slices = (cases.get_indexed_case(txn, case_id) for case_id in case_ids)
    if old is None or old.query.kind == "study":
        return study
    return min(slices, key=lambda indexed: abs(indexed.case.centre[2] - old.query.centre[2]))


def _is_disputed(txn: Txn, study_uid: str) -> bool:
    study = STUDIES.get(txn, study_uid)
    return study is not None and is_patient_disputed(txn, study)


def _is_stale(store: Store, txn: Txn, delivery: Delivery) -> bool:
    """Tell whether the patient, a label or a hit's eligibility has changed since it was queued."""
    answer = QUEUED_ANSWERS.require(txn, delivery.id)
    study = STUDIES.require(txn, delivery.locator.study_uid)
    if has_ineligible_hit(txn, store.exclusions.load(), answer):
        return True
    aliases = patients.list_aliases(txn, patients.get_identity(study))
    other_uids = (hit.case.study_uid for hit in answer.hits if not hit.same_patient)
    return (
        delivery.identity_revision != patients.get_identity_revision(txn, study.uid)
        or any(patients.may_share_patient(aliases, STUDIES.require(txn, uid)) for uid in other_uids)
        or shows_outdated_diagnosis(txn, delivery)
        or bool(answer.prior and not is_still_prior(txn, answer.query, answer.prior.case))
    )


def _is_withdrawn(txn: Txn, delivery: Delivery) -> bool:
    """Tell whether images that the answer shows, or its only mark, are rejected or gone."""
    answer, trigger = QUEUED_ANSWERS.require(txn, delivery.id), delivery.trigger
    for case in (answer.query, *answer.list_other_cases()):
        if any(is_rejected(txn, image.sop_instance_uid) for image in case.images):
            return True
        phases = {stack.phase for stack in cases.list_series_stacks(txn, case.series_uid)}
        if case.phase not in phases and not job_queue.find_job(txn, "study", case.study_uid):
            return True
    if trigger is None or not is_rejected(txn, trigger.uid):
        return False
    lesions = cases.list_study_lesions(txn, delivery.locator.study_uid)
    return all(lesion.content_digest != trigger.content_digest for lesion in lesions)
