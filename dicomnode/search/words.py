"""Finds lesions by the words of their reports, alone or as a filter of a similarity query."""

from collections.abc import Iterator
from itertools import islice

from pydantic import BaseModel, Field

from dicomnode.labels.outcomes import get_card_outcome
from dicomnode.labels.privacy import redact_sentence
from dicomnode.rendering import wording
from dicomnode.search.summary import CaseSummary, summarise_case
from dicomnode.search.word_filter import parse_words
from dicomnode.storage import cases, report_links, report_words, reports
from dicomnode.storage.case_codes import CODE_BY_STUDY
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.exclusion_list import ExclusionList
from dicomnode.storage.screening import may_be_hit
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import list_same_lesions
from retrieval.errors import InputError

DEFAULT_COUNT = 20
MAX_COUNT = 200


class FoundCase(CaseSummary):
    """Its `attributes` hold PatientSex alone."""

    id: int
    lesion: str = Field(description="Its UID, which a similarity query takes")
    case_code: str
    outcome: dict[str, str] | None = Field(description="The lesion's `term`, `class` and `basis`")
    outcome_basis: str = Field(description="Its class and basis, in words")
    sentences: list[str] = Field(description="Of its reports, with names, IDs and dates masked")


class FoundCases(BaseModel):
    cases: list[FoundCase]
    more: bool = Field(description="Further lesions match")


def find_cases(store: Store, words: str, count: int, actor: str) -> FoundCases:
    """Return the lesions whose reports have all `words`, each track once, and audit it."""
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"count must be from 1 to {MAX_COUNT}, not {count}")
    with store.read() as txn:
        tracks = list(islice(_iterate_tracks(txn, store.exclusions.load(), words), count + 1))
        found = [_summarise_track(txn, track) for track in tracks[:count]]
    store.audit.record(actor, "words", studies=sorted({case.study for case in found}))
    return FoundCases(cases=found, more=len(tracks) > count)


def _iterate_tracks(txn: Txn, exclusions: ExclusionList, words: str) -> Iterator[list[IndexedCase]]:
    """Yield each matching track, without its excluded studies, and the matching lesion first."""
    seen_ids: set[int] = set()

    def is_admitted(entry: IndexedCase) -> bool:
        return may_be_hit(txn, exclusions, STUDIES.require(txn, entry.case.study_uid))

    for case_id in report_words.iterate_case_ids(txn, parse_words(txn, words)):
        if case_id not in seen_ids and is_admitted(entry := cases.get_indexed_case(txn, case_id)):
            others = [other for other in list_same_lesions(txn, entry) if other.id != case_id]
            seen_ids.update(other.id for other in others)
            yield [entry, *filter(is_admitted, others)]


def _summarise_track(txn: Txn, track: list[IndexedCase]) -> FoundCase:
    entry = track[0]
    study = STUDIES.require(txn, entry.case.study_uid)
    outcome, sentences = get_card_outcome(txn, entry, study), []
    for link in (link for member in track for link in report_links.list_lesion_links(txn, member)):
        text = (
            link.mention.sentence if link.mention else link.specimen.text if link.specimen else ""
        )
        sentences.append(
            redact_sentence(text, study, reports.require_report(txn, link.report_id).report)
        )
    return FoundCase(
        **dict(summarise_case(txn, entry.case))
        | {"attributes": {"PatientSex": study.attributes.get("PatientSex", "")}},
        id=entry.id,
        lesion=cases.compute_lesion_uid(entry),
        case_code=CODE_BY_STUDY.get(txn, study.uid) or "",
        outcome=outcome and outcome.to_json(),
        outcome_basis=wording.format_outcome_basis(outcome) if outcome else "",
        sentences=sentences,
    )
