"""Applies the rules to the triggers of a study, and queues the answers in the outbox."""

from dataclasses import dataclass

from dicomnode.imaging.model import Diagnostic
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.models import Answer
from dicomnode.node import Node
from dicomnode.routing import missing_series, rules
from dicomnode.routing.priors import should_await_prior
from dicomnode.routing.state_machine import Event, advance_evaluation
from dicomnode.search.engine import build_answer, rank_studies
from dicomnode.search.query import SimilarityQuery
from dicomnode.settings.sections import Rule
from dicomnode.storage import cases, job_queue, outbox, tasks, triggers
from dicomnode.storage.catalogue import INSTANCES, STUDIES, find_instance
from dicomnode.storage.conflicts import is_patient_disputed
from dicomnode.storage.diagnostics import set_diagnostics
from dicomnode.storage.tables import Txn
from dicomnode.storage.triggers import ALL_TRIGGERS, RULE_EVALUATIONS, PendingRuleEvaluation
from dicomnode.storage.user_labels import CaseLocator
from dicomnode.tracks.planning import list_lesion_tracking_uids, prioritize_unfinished_jobs
from dicomnode.tracks.timeline import find_prior
from dicomnode.util.logs import describe_error
from retrieval.table import METHODS, list_applicable_methods


def evaluate_rules(node: Node, task: tasks.Task) -> None:
    """Run one step of an "evaluate" task: postpone it, complete a series, or apply the rules.

    The scheduler runs the task again after each step, until the rules have been applied.
    """
    peer, series_uids = "", set[str]()
    with node.store.read() as txn:
        evaluation = RULE_EVALUATIONS.get(txn, task.subject)
        ready = evaluation if evaluation and not _get_blocked_state(txn, evaluation) else None
        if ready:
            peer, series_uids = missing_series.find_series_to_check(txn, node.settings, ready)
        awaits_prior = ready and not series_uids and should_await_prior(node.store, txn, task)
    if awaits_prior:
        with node.store.write() as txn:
            if should_await_prior(node.store, txn, task):  # else it would miss being woken
                prioritize_unfinished_jobs(txn, task.subject)
                tasks.poll_task(txn, task)
        return
    if ready and peer == task.peer:
        if series_uids:
            missing_series.complete_series(node, peer, task.subject, series_uids)
        else:
            _answer_study(node, task, ready)
        return
    with node.store.write() as txn:
        if (evaluation := RULE_EVALUATIONS.get(txn, task.subject)) is None:
            tasks.remove_task(txn, task.kind, task.subject)
        elif state := _get_blocked_state(txn, evaluation):
            tasks.postpone_task(txn, task, state)
        else:  # a call to a peer runs in that peer's lane, where it delays no other study
            tasks.move_task(txn, task, peer)


def _get_blocked_state(txn: Txn, evaluation: PendingRuleEvaluation) -> tasks.TaskState | None:
    """Return the state in which to postpone the task; None if it can run."""
    uid = evaluation.study_uid
    study = STUDIES.get(txn, uid)
    if triggers.is_awaiting_series(txn, uid) or (study and is_patient_disputed(txn, study)):
        return "waiting"
    may_have_grown = ALL_TRIGGERS in evaluation.trigger_uids or evaluation.is_checked
    return "pending" if may_have_grown and job_queue.find_job(txn, "study", uid) else None


def _answer_study(node: Node, task: tasks.Task, evaluation: PendingRuleEvaluation) -> None:
    """Queue the answers in the transaction that removes `evaluation`."""
    uid, error_message = evaluation.study_uid, ""
    with node.store.read() as txn:
        plan = _AnswerPlan(node, txn, uid)
        is_for_all = ALL_TRIGGERS in evaluation.trigger_uids
        for trigger_uid in plan.list_all_triggers() if is_for_all else evaluation.trigger_uids:
            try:
                plan.add_trigger(trigger_uid)
            except Exception as error:
                error_message = describe_error(error)
    hit_uids = {c.study_uid for new in plan.new_answers for c in new.answer.list_other_cases()}
    with node.store.write() as txn:
        is_hit_erased = not all(STUDIES.has(txn, hit_uid) for hit_uid in hit_uids)
        if is_hit_erased or RULE_EVALUATIONS.get(txn, uid) != evaluation:
            return  # the snapshot is outdated, and the task runs again
        triggers.set_capped_lesions(txn, uid, plan.capped)
        for delivery_id in plan.superseded_ids:
            outbox.delete_unfiled_answer(txn, delivery_id)
        for new in plan.new_answers:
            fields = new.answer, new.rule.send_to, new.actor, new.trigger, new.rule.measurements
            if new.unfiled_reason:
                outbox.record_unfiled_answer(txn, *fields, new.unfiled_reason)
            else:
                outbox.enqueue_answer(txn, *fields)
        set_diagnostics(txn, f"rules {uid}", plan.diagnostics)
        if error_message:
            tasks.record_task_failure(txn, task, error_message)
        else:
            advance_evaluation(txn, uid, Event.RULES_APPLIED)


@dataclass(frozen=True)
class _RuleAnswer:
    """A rule's answer that a peer has received, or that is queued or planned for it."""

    peer: str  # with a suffix for a shadow rule, whose answers affect no other rule
    locator: CaseLocator
    trigger: outbox.RuleTrigger
    kos_uid: str
    replaces: str


@dataclass(frozen=True)
class _NewAnswer:
    answer: Answer
    rule: Rule
    actor: str  # the rule's name
    trigger: outbox.RuleTrigger

    @property
    def unfiled_reason(self) -> outbox.UnfiledReason:
        """An answer without hits may still show a prior or measurements, or supersede another."""
        measurement_kinds = set(self.rule.measurements) & set(self.answer.list_derived_kinds())
        has_content = self.answer.list_other_cases() or measurement_kinds or self.answer.replaces
        if self.rule.min_closeness and not has_content:
            return "withheld"
        return "shadow" if self.rule.shadow else ""


class _AnswerPlan:
    """The answers that the rules give for one study, computed on one read snapshot."""

    def __init__(self, node: Node, txn: Txn, study_uid: str) -> None:
        self._node, self._txn, self._study_uid = node, txn, study_uid
        self._lesions = cases.list_study_lesions(txn, study_uid)
        deliveries = outbox.list_study_deliveries(txn, study_uid)
        own_deliveries = [row for row in deliveries if row.locator.study_uid == study_uid]
        self._answers = [  # oldest first
            _RuleAnswer(row.peer, row.locator, row.trigger, row.kos_uid, row.replaces)
            for row in own_deliveries
            if row.trigger and outbox.is_sent_or_queued(txn, row)
        ]
        self._unfiled = [row for row in own_deliveries if row.unfiled_reason]
        self.new_answers: list[_NewAnswer] = []
        self.superseded_ids: set[str] = set()  # of unfiled answers that have been computed again
        self.diagnostics: list[Diagnostic] = []
        # Stored, so that a lesion stays capped when its report is saved again.
        self.capped = set(triggers.CAPPED_LESIONS.get(txn, study_uid) or ())

    def list_all_triggers(self) -> list[str]:
        """Return every possible trigger UID of the study, and reset the `max_lesions` cap."""
        self.capped.clear()
        uids = dict.fromkeys(uid for lesion in self._lesions for uid in lesion.mark_uids)
        return [*(uid for uid in uids if cases.ANNOTATIONS.has(self._txn, uid)), self._study_uid]

    def add_trigger(self, uid: str) -> None:
        """Plan answers for the lesions of annotation `uid` or, given the study's, its PET-CT."""
        if uid == self._study_uid:
            case_ids = cases.get_study_case_ids(self._txn, uid).petct[:1]
            queries = [cases.get_indexed_case(self._txn, case_id) for case_id in case_ids]
        else:
            queries = [lesion for lesion in self._lesions if uid in lesion.mark_uids]
        if not queries:
            return
        # Rules match the annotation or, of a PET-CT, the PET image.
        case = queries[0].case
        matching_rules = self._select_rules(uid if case.box else case.images[-1].sop_instance_uid)
        if not matching_rules:
            self.diagnostics.append(Diagnostic(uid, "not answered: no rule matches it"))
        for number, rule in matching_rules.items():
            for query in queries:
                if reason := self._add_answer(query, uid, f"rule {number}", rule):
                    message = f"not answered by rule {number}: {reason}"
                    self.diagnostics.append(Diagnostic(uid, message))

    def _select_rules(self, uid: str) -> dict[int, Rule]:
        instance = find_instance(self._txn, uid) or INSTANCES.require(self._txn, uid)
        configured = self._node.settings.rules
        reader = InstanceReader.from_instances(self._node.store, self._txn, [instance])
        header, study = reader.read_header(uid), STUDIES.require(self._txn, self._study_uid)
        attributes = rules.collect_attributes(configured, header, instance.source, study.attributes)
        return rules.select_rules(configured, attributes)

    def _add_answer(self, query: cases.IndexedCase, uid: str, actor: str, rule: Rule) -> str:
        """Plan an answer unless the peer has it. Return the reason if none may be sent, or ""."""
        if query.case.kind != "lesion":
            if query.case.tracer not in rules.SUPPORTED_TRACERS:
                return "the PET's tracer is not FDG"
            if not cases.get_study_case_ids(self._txn, self._study_uid).has_focus:
                return "the PET-CT has no focus in the chest"
        peer, digest = rule.send_to + ("\\shadow" if rule.shadow else ""), query.content_digest
        tracking_uids = list_lesion_tracking_uids(self._txn, query)
        has_prior = find_prior(self._txn, query) is not None
        trigger = outbox.RuleTrigger(uid, digest, tracking_uids, has_prior)
        locator = CaseLocator.from_case(query.case)
        earlier = [answer for answer in self._answers if answer.peer == peer]
        previous = self._find_previous(earlier, locator, trigger)
        is_answered = previous and previous.trigger.content_digest == digest
        if previous and is_answered and (previous.trigger.has_prior or not has_prior):
            return ""
        original_count = sum(old.trigger.uid == uid and not old.replaces for old in earlier)
        if not previous and (original_count >= rule.max_lesions or (peer, digest) in self.capped):
            self.capped.add((peer, digest))
            return f"the lesions after the {rule.max_lesions} largest (max_lesions)"
        answer = self._search(query, rule, previous.kos_uid if previous else "")
        self._answers.append(_RuleAnswer(peer, locator, trigger, answer.kos_uid, answer.replaces))
        self.new_answers.append(_NewAnswer(answer, rule, actor, trigger))
        self._supersede_unfiled(rule.send_to, query)
        return ""

    def _supersede_unfiled(self, peer: str, query: cases.IndexedCase) -> None:
        """Select the unfiled answers of `peer` for `query`, and for cases that no longer exist."""
        other_digests = {lesion.content_digest for lesion in self._lesions} - {query.content_digest}
        self.superseded_ids.update(
            row.id
            for row in self._unfiled
            if row.peer == peer and bool(row.locator.box) == bool(query.case.box)
            if row.trigger and row.trigger.content_digest not in other_digests
        )

    def _find_previous(
        self, earlier: list[_RuleAnswer], locator: CaseLocator, trigger: outbox.RuleTrigger
    ) -> _RuleAnswer | None:
        """Return the peer's current answer for this lesion or PET-CT or its earlier version."""
        digest, replaced_uids = trigger.content_digest, {old.replaces for old in earlier}
        # Adjacent lesions may overlap, so an answer stays with its lesion while that exists.
        other_digests = {lesion.content_digest for lesion in self._lesions} - {digest}

        def rank_match(old: _RuleAnswer) -> tuple[bool, bool, float]:
            is_tracked = not set(old.trigger.tracking_uids).isdisjoint(trigger.tracking_uids)
            overlap = locator.compute_overlap(old.locator)
            return old.trigger.content_digest == digest, is_tracked, overlap

        current = (old for old in earlier if old.kos_uid not in replaced_uids)
        unclaimed = (old for old in current if old.trigger.content_digest not in other_digests)
        return max((old for old in unclaimed if any(rank_match(old))), key=rank_match, default=None)

    def _search(self, indexed: cases.IndexedCase, rule: Rule, replaces: str) -> Answer:
        kind = "lesion" if indexed.case.box else "petct"
        is_applicable = rule.method in list_applicable_methods(kind, indexed.case.site, METHODS)
        method = rule.method if is_applicable else ""
        query = SimilarityQuery(
            self._study_uid, method=method, count=rule.count, known_outcome=rule.known_outcome
        )
        ranking = rank_studies(
            self._node, self._txn, query, indexed, min_closeness=rule.min_closeness
        )
        return build_answer(self._node.store, self._txn, ranking, replaces)
