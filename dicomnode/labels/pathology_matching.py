"""Matches the specimens of pathology reports to confirmed lesions. It never picks one of two."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date

from msgspec.structs import replace

from dicomnode.labels.link_candidates import Candidate, differ
from dicomnode.reports.model import Mention, Specimen
from dicomnode.storage import cases
from dicomnode.storage.catalogue import Study, get_study_date
from dicomnode.storage.report_links import Link
from dicomnode.storage.report_patients import MatchedReport
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import list_same_lesions

MAX_DAYS_BEFORE_COLLECTION = 180
MIN_SAMPLED_MM = 8.0  # an unlocated lesion of this size may be the one that was sampled


@dataclass(frozen=True)
class SpecimenMatcher:
    txn: Txn
    mention_links: Sequence[Link]  # of the same patients, in any state

    def match_specimen(self, matched: MatchedReport, link: Link) -> Link:
        """Return `link` with the single lesion that fits its specimen, or in state "review"."""
        specimen, collected = link.specimen, matched.stored.report.date
        assert specimen is not None
        days_by_uid = {uid: _count_days(s, collected) for uid, s in matched.studies.items()}
        uids = [
            u for u, days in days_by_uid.items() if 0 <= (days or 0) <= MAX_DAYS_BEFORE_COLLECTION
        ]
        fitting = [c for c in self._list_lesions(sorted(uids)) if c.may_be_at(specimen)]
        link = replace(link, candidates=tuple(candidate.locator for candidate in fitting))
        if cause := self._find_review_cause(matched, specimen, fitting, days_by_uid):
            return replace(link, state="review", evidence=(cause,))
        latest = min(fitting, key=lambda candidate: days_by_uid[candidate.study_uid] or 0)
        location = " ".join(filter(None, (specimen.side, specimen.site)))
        evidence = (
            f"The only confirmed lesion of the {location} in the "
            f"{MAX_DAYS_BEFORE_COLLECTION} days before collection.",
            f"Days from scan to collection: {days_by_uid[latest.study_uid]}.",
        )
        return replace(link, state="linked", evidence=evidence, locator=latest.locator)

    def _find_review_cause(
        self,
        matched: MatchedReport,
        specimen: Specimen,
        fitting: list[Candidate],
        days_by_uid: dict[str, int | None],
    ) -> str:
        if not specimen.site:
            return "The specimen's site is not stated."
        if not fitting:
            window = f"{MAX_DAYS_BEFORE_COLLECTION} days before collection"
            return f"No confirmed lesion of that site and side is in the {window}."
        if matched.stored.needs_review:
            return "A study that it may be about was erased."
        if any(candidate.study_uid not in matched.certain_uids for candidate in fitting):
            return "The report may be another patient's: their IDs agree, but not all else."
        if any(days_by_uid[candidate.study_uid] is None for candidate in fitting):
            return "The date of the collection or of the scan is unknown."
        if specimen.is_ancillary:
            return "The specimen was taken beside the main one."
        if not self._is_one_track(fitting):
            return "Several confirmed lesions fit."
        if not any(candidate.is_certainly_at(specimen) for candidate in fitting):
            return "The lesion's site or side is unknown."
        if all(differ(candidate.lobe, specimen.lobe) for candidate in fitting):
            return "The lesion is in another lobe."
        if self._has_unlocated_rival(specimen, fitting):
            return "The radiology report mentions another lesion there, which is not located."
        return ""

    def _list_lesions(self, study_uids: Iterable[str]) -> list[Candidate]:
        lesions = []
        for entry in (e for uid in study_uids for e in cases.list_study_lesions(self.txn, uid)):
            candidate = Candidate.from_lesion(entry)
            for link in self.mention_links:
                if link.case_id == entry.id and link.mention:
                    candidate = candidate.with_anatomy_of(link.mention)
            lesions.append(candidate)
        return lesions

    def _is_one_track(self, candidates: list[Candidate]) -> bool:
        first, *others = filter(None, (candidate.entry for candidate in candidates))
        track_ids = {entry.id for entry in list_same_lesions(self.txn, first)}
        return all(entry.id in track_ids for entry in others)

    def _has_unlocated_rival(self, specimen: Specimen, fitting: list[Candidate]) -> bool:
        """Return whether an unlinked mention of the lesion's study may be what was sampled."""

        def is_rival(mention: Mention, lesion: Candidate) -> bool:
            is_located = mention.site == specimen.site and not differ(mention.side, specimen.side)
            is_large = (mention.size_mm or 0) >= min(MIN_SAMPLED_MM, lesion.long_axis_mm)
            is_sampled = is_large or (mention.size_mm is None and mention.finding == "mass")
            return is_located and is_sampled and not differ(mention.lobe, specimen.lobe)

        return any(
            link.mention and lesion.study_uid in link.study_uids and is_rival(link.mention, lesion)
            for lesion in fitting
            for link in self.mention_links
            if link.state in ("review", "waiting", "vague")
        )


def resolve_rival_specimens(txn: Txn, links: Sequence[tuple[str, Link]]) -> list[Link]:
    """Send to review the specimens that fit one lesion, and cannot all be from it.

    Each link comes with its report's identifier. Two samples of one lesion, such as a biopsy and a
    resection, may disagree, but not in their side or lobe; two specimens of one sample may not.
    """
    track_by_id = {
        link.case_id: min(
            e.id for e in list_same_lesions(txn, cases.get_indexed_case(txn, link.case_id))
        )
        for _, link in links
        if link.case_id is not None
    }

    def has_rival(identifier: str, link: Link) -> bool:
        return any(
            _are_different_lesions(link.specimen, other.specimen, identifier == other_identifier)
            for other_identifier, other in links
            if other.case_id is not None
            and track_by_id[other.case_id] == track_by_id[link.case_id or 0]
        )

    cause = "Another specimen, which differs from this one, fits the same lesion."
    return [
        replace(link, state="review", evidence=(cause,), locator=None, case_id=None)
        if link.case_id is not None and not link.actor and has_rival(identifier, link)
        else link
        for identifier, link in links
    ]


def _are_different_lesions(
    first: Specimen | None, second: Specimen | None, is_one_sample: bool
) -> bool:
    assert first is not None and second is not None
    are_definite = "indeterminate" not in (first.outcome_class, second.outcome_class)
    has_other_side = differ(first.side, second.side) and first.site != "liver"
    has_other_term = is_one_sample and are_definite and first.term != second.term
    return has_other_side or has_other_term or differ(first.lobe, second.lobe)


def _count_days(study: Study, collected: str) -> int | None:
    """Return the days from `study` to the date `collected`; None if either is unknown."""
    scanned = get_study_date(study)
    try:
        return (date.fromisoformat(collected) - scanned).days if scanned else None
    except ValueError:
        return None
