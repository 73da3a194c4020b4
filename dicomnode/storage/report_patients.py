"""Matches reports to the studies of their patients, by the two rules of patient identity."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

from msgspec.structs import replace

from dicomnode.storage import patients, reports
from dicomnode.storage.case_codes import list_studies_with_accession
from dicomnode.storage.catalogue import STUDIES, Study
from dicomnode.storage.conflicts import disputes_patient
from dicomnode.storage.patients import PatientIdentity, are_compatible, get_identity
from dicomnode.storage.report_links import get_links, list_study_report_ids
from dicomnode.storage.reports import StoredReport
from dicomnode.storage.tables import Txn


@dataclass(frozen=True)
class MatchedReport:
    stored: StoredReport
    studies: dict[str, Study]  # that may be its patient's, by UID
    certain_uids: frozenset[str]  # of the studies that must be its patient's
    examined_uids: tuple[str, ...]  # of the studies that a radiology report is about


class PatientMatcher:
    """Caches its lookups, so it is valid only while no report, study or merge is written."""

    def __init__(self, txn: Txn) -> None:
        self._txn = txn
        self._list_studies = cache(partial(patients.list_studies_with_id, txn))
        self._list_reports = cache(partial(reports.list_reports, txn, "patient"))
        self._list_aliases = cache(partial(patients.list_aliases, txn))
        self._list_certain_studies = cache(self._find_certain_studies)
        self._list_possible_studies = cache(self._find_possible_studies)
        self._identities: dict[str, PatientIdentity] = {}  # by study UID
        self._matches: dict[int, MatchedReport] = {}  # by report ID

    def collect_patients(self, study_uids: Iterable[str]) -> tuple[set[str], list[MatchedReport]]:
        """Return `study_uids` with all studies and reports that are, or were, connected to them."""
        visited_uids, pending_uids = set(), set(study_uids)
        matched: dict[int, MatchedReport] = {}
        while pending_uids:
            visited_uids.add(study_uid := pending_uids.pop())
            for stored in self._iterate_study_reports(study_uid, matched):
                if stored.id not in matched:
                    matched[stored.id] = report = self.match_report(stored)
                    former = (
                        u for link in get_links(self._txn, stored.id) for u in link.study_uids
                    )
                    pending_uids |= {*report.studies, *former} - visited_uids
        return visited_uids, [matched[report_id] for report_id in sorted(matched)]

    def match_report(self, stored: StoredReport) -> MatchedReport:
        matched = self._matches.get(stored.id)
        if matched is None or matched.stored != stored:
            matched = self._matches[stored.id] = self._compute_match(stored)
        return matched

    def _compute_match(self, stored: StoredReport) -> MatchedReport:
        report, txn = stored.report, self._txn
        identities = [patients.resolve_merges(txn, identity) for identity in stored.identities]
        named = STUDIES.get(txn, report.study_uid)
        is_misfiled = named and disputes_patient(txn, named, stored.instance_uid, identities[0])
        anchors = [named] if named else []
        if not (named or identities[0].patient_id):
            uids = list_studies_with_accession(txn, report.accession_number)
            anchors = [STUDIES.require(txn, uid) for uid in uids]
        studies = {study.uid: study for study in anchors}
        certain_uids: set[str] = set()
        is_anonymous = not identities[0].patient_id
        # A laboratory's accession number may equal that of another patient's scan by chance.
        names_scan = named or report.kind == "radiology"
        follows_study = (is_anonymous and names_scan) or (stored.instance_uid and not is_misfiled)
        if anchors and follows_study and self._have_one_patient(anchors):
            identities, certain_uids = [get_identity(anchors[0])], set(studies)
        for index, identity in enumerate(identities):
            possible = {
                study.uid: study
                for study in self._list_possible_studies(identity)
                if not index
                or _has_shared_attribute(identity, self._get_identity(study))
                or _has_accession_number(stored, study)
            }
            if possible:
                studies |= possible
                certain_uids |= possible.keys() & self._list_certain_studies(identity)
        if certain_uids:  # the lesions of another person with this ID are no rivals
            distinct = set(map(self._get_identity, studies.values()))
            rivals = {other for other in distinct if _conflicts_under_same_id(identities, other)}
            others = (s for s in studies.values() if rivals and self._get_identity(s) in rivals)
            for uid in {study.uid for study in others} - {*certain_uids, report.study_uid}:
                del studies[uid]
        examined = _select_examined(stored, list(studies.values()), named)
        if len(examined) == 1 and report.kind == "radiology" and _names_study(stored, examined[0]):
            # The order number tells this patient from any other with the same ID.
            known = (get_identity(examined[0]), *self._list_merged(examined[0]))
            if any(are_compatible(identity, other) for identity in identities for other in known):
                certain_uids.add(examined[0].uid)
        if certain_uids and self._is_refiled(stored, identities):
            certain_uids.clear()
        examined_uids = tuple(sorted(study.uid for study in examined))
        return MatchedReport(stored, studies, frozenset(certain_uids), examined_uids)

    def _get_identity(self, study: Study) -> PatientIdentity:
        if study.uid not in self._identities:
            self._identities[study.uid] = get_identity(study)
        return self._identities[study.uid]

    def _find_possible_studies(self, identity: PatientIdentity) -> list[Study]:
        """Return the studies that may be of `identity`, under any of its aliases."""
        aliases = self._list_aliases(identity)
        studies = (study for alias in aliases for study in self._list_studies(alias.patient_id))
        return [study for study in studies if patients.may_share_patient(aliases, study)]

    def _is_refiled(self, stored: StoredReport, identities: list[PatientIdentity]) -> bool:
        """Return whether a later correction files the same report under another patient."""
        digest = reports.compute_content_digest(stored.report)
        corrections = reports.list_reports(self._txn, "correction", digest)
        later = [other for other in corrections if other.report.issued > stored.report.issued]
        ids = {a.patient_id for i in identities for a in self._list_aliases(i)} if later else set()
        return any(ids.isdisjoint(i.patient_id for i in other.identities) for other in later)

    def _iterate_study_reports(
        self, study_uid: str, known_ids: Container[int]
    ) -> Iterator[StoredReport]:
        """Yield the reports that may be about a study. Some of `known_ids` are left out."""
        txn = self._txn
        report_ids = (i for i in list_study_report_ids(txn, study_uid) if i not in known_ids)
        yield from filter(None, (reports.get_report(txn, i) for i in report_ids))
        yield from reports.list_reports(txn, "study", study_uid)
        if study := STUDIES.get(txn, study_uid):
            accession_number = study.attributes.get("AccessionNumber", "").upper()
            yield from reports.list_reports(txn, "accession", accession_number)
            for alias in self._list_aliases(self._get_identity(study)):
                yield from self._list_reports(alias.patient_id)

    def _find_certain_studies(self, identity: PatientIdentity) -> set[str]:
        """Return the studies that must be of `identity`, also after a PACS has changed their ID."""
        known, same_id = (
            self.list_known_identities(identity),
            self._list_studies(identity.patient_id),
        )
        uids = {
            s.uid for s in same_id if patients.must_be_same(identity, self._get_identity(s), known)
        }
        for uid in patients.STUDIES_BY_FORMER_ID.list_members(self._txn, identity.patient_id):
            study = STUDIES.get(self._txn, uid)
            if study is None or not study.attributes.get("PatientBirthDate"):
                continue  # only an equal birth date tells a merge from a move to another person
            merged = (old for old in self._list_merged(study) if old.birth_date)
            if any(patients.must_be_same(identity, old, known) for old in merged):
                others = self._list_studies(study.patient[0])
                uids.update(s.uid for s in others if self._have_one_patient([study, s]))
        return uids

    def list_known_identities(self, identity: PatientIdentity) -> set[PatientIdentity]:
        """Return the patients with this ID. Two systems may spell one issuer differently."""
        known = set(map(self._get_identity, self._list_studies(identity.patient_id)))
        for stored in self._list_reports(identity.patient_id):
            other = stored.identities[0]
            known.add(replace(other, issuer="") if patients.may_be_same(other, identity) else other)
        return known

    def _list_merged(self, study: Study) -> list[PatientIdentity]:
        former, current = patients.get_former_identities(self._txn, study.uid), get_identity(study)
        return [old for old in former if patients.has_same_demographics(old, current)]

    def _have_one_patient(self, studies: list[Study]) -> bool:
        return all(patients.must_share_patient(self._txn, studies[0], study) for study in studies)


def _conflicts_under_same_id(identities: list[PatientIdentity], other: PatientIdentity) -> bool:
    """Return whether `other` has one of these IDs, and another issuer, birth date or sex."""
    same_id = [identity for identity in identities if identity.patient_id == other.patient_id]
    return bool(same_id) and not any(are_compatible(identity, other) for identity in same_id)


def _has_shared_attribute(a: PatientIdentity, b: PatientIdentity) -> bool:
    """A secondary ID may equal another patient's record number by chance."""
    return a.issuer == b.issuer != "" or a.birth_date == b.birth_date != ""


def _has_accession_number(stored: StoredReport, study: Study) -> bool:
    numbers = stored.report.accession_number, *stored.report.other_accession_numbers
    expected = study.attributes.get("AccessionNumber", "").upper()
    return bool(expected) and expected in map(str.upper, numbers)


def _names_study(stored: StoredReport, study: Study) -> bool:
    return stored.report.study_uid == study.uid or _has_accession_number(stored, study)


def _select_examined(
    stored: StoredReport, studies: list[Study], named: Study | None
) -> list[Study]:
    """Select by UID, or else accession number. The date decides only where a number is missing."""
    report = stored.report
    if report.kind != "radiology":
        return []
    if named and named.from_images:
        return [named]
    scans = [study for study in studies if study.from_images]
    if numbered := [study for study in scans if _has_accession_number(stored, study)]:
        return numbered
    if report.study_uid or not report.date:
        return []
    same_day = [study for study in scans if study.attributes.get("StudyDate") == report.date]
    unnumbered = [study for study in same_day if not study.attributes.get("AccessionNumber")]
    return unnumbered if report.accession_number else same_day
