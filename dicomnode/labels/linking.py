"""Links a patient's reports to their lesions, as a function of what is stored.

It runs whenever a patient's reports, lesions or identity change, so arrival order has no effect.
A link confirms a detection through a stored mark. That runs the study's job, without rules, whose
commit links again: the lesion is then confirmed, and pathology can reach it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial

from msgspec.structs import replace

from dicomnode.labels.follow_up import iterate_follow_up_outcomes
from dicomnode.labels.lesion_words import index_lesion_words
from dicomnode.labels.mention_matching import MentionMatcher, resolve_rival_mentions
from dicomnode.labels.pathology_matching import SpecimenMatcher, resolve_rival_specimens
from dicomnode.labels.report_findings import create_outcome, list_findings
from dicomnode.labels.report_versions import is_version_of, select_current_reports
from dicomnode.storage import cases, job_queue, outcomes, report_links
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.report_links import LINK_ORIGIN, Decision, Link
from dicomnode.storage.report_patients import MatchedReport, PatientMatcher
from dicomnode.storage.report_words import remove_study_words
from dicomnode.storage.reports import (
    StoredReport,
    compute_content_digest,
    get_vocabulary,
    list_reports,
)
from dicomnode.storage.stored_marks import StoredMark, set_stored_marks
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import list_same_lesions
from dicomnode.storage.user_labels import CaseLocator, find_lesion_at
from dicomnode.tracks.planning import list_patient_studies

_CORRECTED = "An addendum corrects the report."
_CLASS_PRECEDENCE = ("indeterminate", "benign", "malignant")  # a biopsy can miss a cancer


def link_studies(txn: Txn, study_uids: Iterable[str]) -> set[str]:
    """Link the reports of these studies' patients. Return the UIDs of all studies concerned."""
    return _link_patients(txn, PatientMatcher(txn), study_uids)


def _link_patients(txn: Txn, matcher: PatientMatcher, study_uids: Iterable[str]) -> set[str]:
    concerned_uids: set[str] = set()
    for study_uid in study_uids:
        if not STUDIES.has(txn, study_uid):
            remove_study_words(txn, study_uid)
        if study_uid not in concerned_uids:
            own_uids = (study.uid for study in list_patient_studies(txn, study_uid))
            patient_uids, reports = matcher.collect_patients([study_uid, *own_uids])
            _PatientLinker(txn, patient_uids, reports).link_reports()
            concerned_uids |= patient_uids
    return concerned_uids


def link_reports(txn: Txn, reports: Iterable[StoredReport]) -> set[str]:
    """Link the patients of `reports`, which have just been stored. Return as `link_studies`."""
    matcher, changed = PatientMatcher(txn), list(reports)
    for stored in [stored for stored in changed if stored.report.status == "corrected"]:
        changed += list_reports(txn, "content", compute_content_digest(stored.report))
    study_uids = dict.fromkeys(uid for r in changed for uid in matcher.match_report(r).studies)
    return _link_patients(txn, matcher, study_uids)


class _PatientLinker:
    def __init__(self, txn: Txn, study_uids: set[str], reports: list[MatchedReport]) -> None:
        self._txn, self._reports = txn, reports
        self._study_uids = sorted(uid for uid in study_uids if STUDIES.has(txn, uid))
        self._current = {m.stored.id: m for m in select_current_reports(txn, reports)}
        self._decided = [m for m in reports if report_links.get_decisions(txn, m.stored.id)]
        self._get_mention_matcher = cache(partial(MentionMatcher, txn))

    def link_reports(self) -> None:
        txn, reports = self._txn, self._current.values()
        mentions = [link for matched in reports for link in self._match_mentions(matched)]
        specimens = [link for matched in reports for link in self._list_specimens(matched)]
        self._store_marks([*mentions, *specimens])
        mentions = list(map(self._resolve_lesion, mentions))
        # Matching drops a positive lymph node that fits no lesion, which counts here.
        has_malignancy = any(
            link.specimen and link.specimen.outcome_class == "malignant" for link in specimens
        )
        specimens = self._match_specimens(specimens, mentions)
        links_by_report = defaultdict(list)
        for link in (*mentions, *specimens):
            links_by_report[link.report_id].append(link)
        for matched in self._reports:
            report_links.put_links(txn, matched.stored.id, links_by_report[matched.stored.id])
        self._store_outcomes(specimens, has_malignancy)
        index_lesion_words(txn, self._study_uids, [*mentions, *specimens])

    def _match_mentions(self, matched: MatchedReport) -> list[Link]:
        if not (uids := matched.examined_uids):
            return []
        matcher, links = self._get_mention_matcher(uids), []
        for link in list_findings(self._txn, matched.stored):
            link = matcher.match_mention(replace(link, study_uids=uids))
            is_uncertain = matched.stored.needs_review or not matched.certain_uids.issuperset(uids)
            if is_uncertain and link.state != "vague":
                cause = "The report may be about another patient or study."
                link = replace(link, state="review", evidence=(cause,), locator=None, mark=None)
            if link.state == "linked" and self._is_corrected(matched):
                link = replace(
                    link, state="review", evidence=(_CORRECTED,), locator=None, mark=None
                )
            if not matcher.stacks or (link.state == "review" and self._is_indexing(uids)):
                link = replace(link, state="waiting", locator=None, mark=None)
            links.append(self._apply_decision(matched, link))
        return resolve_rival_mentions(links)

    def _list_specimens(self, matched: MatchedReport) -> Iterator[Link]:
        """Yield the specimens of a patient who has a scan, with the reviewers' decisions."""
        uids = tuple(sorted(uid for uid, study in matched.studies.items() if study.from_images))
        if uids and matched.stored.report.kind == "pathology":
            for link in list_findings(self._txn, matched.stored):
                yield self._apply_decision(matched, replace(link, study_uids=uids))

    def _match_specimens(self, links: Sequence[Link], mentions: Sequence[Link]) -> list[Link]:
        matcher, results = SpecimenMatcher(self._txn, mentions), []
        for link in links:
            matched = self._current[link.report_id]
            proposal = matcher.match_specimen(matched, link)
            if proposal.state == "linked" and self._is_corrected(matched):
                proposal = replace(proposal, state="review", evidence=(_CORRECTED,), locator=None)
            link = replace(link, candidates=proposal.candidates) if link.actor else proposal
            if link.actor or link.candidates or not (link.specimen and link.specimen.is_ancillary):
                results.append((matched.stored.report.identifier, self._resolve_lesion(link)))
        return resolve_rival_specimens(self._txn, results)

    def _is_corrected(self, matched: MatchedReport) -> bool:
        """Return whether an addendum, in its text or sent separately, corrects it in prose."""
        from dicomnode.reports.addenda import has_correction  # slow to import

        vocabulary = get_vocabulary(self._txn)
        versions = (m.stored.report for m in self._current.values() if is_version_of(m, matched))
        return any(has_correction(r.text, vocabulary, r.status == "addendum") for r in versions)

    def _apply_decision(self, matched: MatchedReport, link: Link) -> Link:
        """A decision that names a study which is no longer the patient's has lapsed."""
        if (decision := self._find_decision(matched, link.key)) is None:
            return link
        link = replace(link, state="review", locator=None, mark=None, actor=decision.actor)
        if decision.action == "dismiss":
            return replace(link, state="dismissed", evidence=("A reviewer dismissed it.",))
        if decision.locator and decision.locator.study_uid in link.study_uids:
            link = replace(link, locator=decision.locator, mark=decision.mark)
            return replace(link, state="linked", evidence=("A reviewer linked it.",))
        return replace(link, evidence=("Its link was undone.",))

    def _find_decision(self, matched: MatchedReport, key: str) -> Decision | None:
        versions = (other for other in self._decided if is_version_of(other, matched))
        decisions = (
            d for m in versions for d in report_links.get_decisions(self._txn, m.stored.id)
        )
        return max((d for d in decisions if d.key == key), key=lambda d: d.serial, default=None)

    def _store_marks(self, links: Sequence[Link]) -> None:
        marks_by_study: defaultdict[str, list[StoredMark]] = defaultdict(list)
        for link in links:
            if link.mark and link.locator:
                marks_by_study[link.locator.study_uid].append(link.mark)
        for study_uid in self._study_uids:
            if cases.STUDY_CASE_IDS.has(self._txn, study_uid):  # else a rebuild has yet to index it
                set_stored_marks(self._txn, study_uid, LINK_ORIGIN, marks_by_study[study_uid])

    def _resolve_lesion(self, link: Link) -> Link:
        """Give a link the ID of its lesion, which exists only once the study's job has run."""
        if link.state != "linked" or link.locator is None:
            return link
        entries = [find_lesion_at(self._txn, link.locator)]
        if link.mark:
            mark_uid = replace(link.mark, origin=LINK_ORIGIN).uid
            entries = [*cases.list_cases_by_mark(self._txn, mark_uid)]
        confirmed_ids = cases.get_study_case_ids(self._txn, link.locator.study_uid).lesions
        if entry := next((e for e in entries if e and e.id in confirmed_ids), None):
            return replace(link, locator=CaseLocator.from_case(entry.case), case_id=entry.id)
        if self._is_indexing([link.locator.study_uid]):
            return replace(link, state="waiting")
        return replace(link, state="review", evidence=("There is no lesion at that location.",))

    def _is_indexing(self, study_uids: Iterable[str]) -> bool:
        keys = (f"{kind} {uid}" for kind in ("study", "detection") for uid in study_uids)
        return any(job_queue.JOBS.has(self._txn, key) for key in keys)

    def _store_outcomes(self, links: Sequence[Link], has_malignancy: bool) -> None:
        """Give each track the outcome of its most decisive specimen, and among those the last.

        A track without a specimen gets that of its follow-up.
        """

        def get_precedence(link: Link) -> tuple[int, str, str, str]:
            assert link.specimen is not None
            report, specimen = self._current[link.report_id].stored.report, link.specimen
            class_index = _CLASS_PRECEDENCE.index(specimen.outcome_class)
            return class_index, report.date, report.issued, specimen.term

        rows: defaultdict[str, dict[int, outcomes.LesionOutcome]] = defaultdict(dict)
        for link in sorted(links, key=get_precedence):
            if link.case_id is not None and link.specimen:
                outcome = create_outcome(self._current[link.report_id].stored, link.specimen)
                lesion = cases.get_indexed_case(self._txn, link.case_id)
                for entry in list_same_lesions(self._txn, lesion):
                    rows[entry.case.study_uid][entry.id] = outcomes.LesionOutcome(entry.id, outcome)
        for entry, outcome in iterate_follow_up_outcomes(
            self._txn, self._study_uids, has_malignancy
        ):
            rows[entry.case.study_uid].setdefault(
                entry.id, outcomes.LesionOutcome(entry.id, outcome)
            )
        for study_uid in self._study_uids:
            by_id = rows[study_uid]
            outcomes.set_study_outcomes(self._txn, study_uid, (by_id[i] for i in sorted(by_id)))
