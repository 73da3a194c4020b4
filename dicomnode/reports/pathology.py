"""Extracts each specimen's final diagnosis from a pathology report, as a coded term and class."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dicomnode.reports.addenda import has_correction
from dicomnode.reports.anatomy import LYMPH_NODE, Location
from dicomnode.reports.model import Specimen
from dicomnode.reports.pathology_cues import Sentence, Statement, read_statements
from dicomnode.reports.pathology_diagnosis import (
    INCONCLUSIVE,
    METASTASIS,
    SUSPICIOUS,
    UNRECOGNISED,
    DiagnosisSelector,
)
from dicomnode.reports.pathology_locations import SpecimenLocator
from dicomnode.reports.pathology_specimens import PathologyText, SpecimenText
from dicomnode.reports.sentences import Section
from dicomnode.reports.vocabulary import Vocabulary

MAX_SPECIMENS = 100
MAX_QUOTE_LENGTH = 600

_MAX_REFERRAL_TOKENS = 15
_UNSPECIFIC_MORPHOLOGIES = ("8000", "8010", "8046", "8312")
_METASTATIC_SITES = frozenset({"lung", "liver", "bone", "brain"})
_EPONYMS = ("Ewing", "Hodgkin")


def extract_specimens(
    text: str, vocabulary: Vocabulary, specimen_source: str = ""
) -> list[Specimen]:
    """Return the specimens in the report's order. History and gross description give no diagnosis.

    `specimen_source` locates a specimen whose own text does not.
    """
    return _Extractor(text, vocabulary, specimen_source).extract_specimens()


def select_primary_specimen(specimens: Sequence[Specimen]) -> Specimen | None:
    """Return the specimen that stands for a report: the primary malignant one, if there is one.

    Of several different cancers it is the largest, where each has a size.
    """

    def compute_rank(specimen: Specimen) -> tuple[bool, ...]:
        return (
            specimen.outcome_class != "malignant",
            specimen.is_ancillary,
            specimen.is_metastasis,
            specimen.term != SUSPICIOUS,
            specimen.outcome_class != "benign",
            specimen.morphology.endswith("/2"),
            specimen.morphology.startswith(_UNSPECIFIC_MORPHOLOGIES),
            specimen.term == UNRECOGNISED,
        )

    best_rank = min(map(compute_rank, specimens), default=None)
    best = [specimen for specimen in specimens if compute_rank(specimen) == best_rank]
    if len({specimen.term for specimen in best}) > 1 and all(specimen.size_mm for specimen in best):
        return max(best, key=lambda specimen: specimen.size_mm or 0)
    return next(iter(best), None)


def parse_diagnosis(text: str, vocabulary: Vocabulary) -> Specimen | None:
    """Code a short typed diagnosis such as "RUL adenocarcinoma"; None if it names no known one."""
    specimen = select_primary_specimen(extract_specimens(f"Final diagnosis:\n{text}", vocabulary))
    return specimen if specimen and specimen.term != UNRECOGNISED else None


class _Extractor:
    def __init__(self, text: str, vocabulary: Vocabulary, specimen_source: str) -> None:
        self._text, self._vocabulary = PathologyText(text, vocabulary), vocabulary
        self._selector = DiagnosisSelector(self._text.tokens, vocabulary)
        self._locator = SpecimenLocator(self._text, vocabulary, specimen_source)

    def extract_specimens(self) -> list[Specimen]:
        specimens = self._read_diagnosis_sections()
        if revised := _list_recognised(self._read_sections(self._select_sections("revision"))):
            specimens = revised + [s for s in specimens if not any(_is_same(s, r) for r in revised)]
        if all(specimen.outcome_class == "indeterminate" for specimen in specimens):
            fields = self._read_sections(self._select_sections("synopsis"))
            specimens = _substitute(
                [s for s in fields if s.outcome_class != "indeterminate"][:1], specimens
            )
        if not _list_recognised(specimens):
            specimens = _substitute(self._read_other_sections(bool(specimens)), specimens)
        if primary := select_primary_specimen(specimens):
            is_alone = not any(s is not primary and _is_rival(s, primary) for s in specimens)
            specimens[specimens.index(primary)] = self._complete(primary) if is_alone else primary
        if not revised and self._is_diagnosis_corrected():
            specimens = [
                self._assign_term(s, INCONCLUSIVE) if s.outcome_class != "indeterminate" else s
                for s in specimens
            ]
        has_organ = any(specimen.site != LYMPH_NODE for specimen in specimens)
        return [
            replace(s, is_ancillary=True) if has_organ and s.site == LYMPH_NODE else s
            for s in specimens
        ]

    def _select_sections(self, *kinds: str) -> list[Section]:
        return [section for section in self._text.sections if section.kind in kinds]

    def _is_diagnosis_corrected(self) -> bool:
        """Return whether an addendum names a diagnosis, and corrects the report in prose."""
        text = self._text
        return any(
            any(phrase.category == "diagnosis" for phrase in text.list_phrases(first, stop))
            and has_correction(text.tokens.quote(first, stop), self._vocabulary, is_addendum=True)
            for first, stop, _ in self._select_sections("addendum")
        )

    def _read_diagnosis_sections(self) -> list[Specimen]:
        """A plain "Diagnosis" before a "Final diagnosis" is the referring doctor's.

        So is a short one that names no procedure, if another follows the specimen's description.
        """
        first = next((section.first for section in self._select_sections("final")), 0)
        plain = self._select_sections("diagnosis")
        if len(plain) > 1 and not first and plain[0].stop - plain[0].first <= _MAX_REFERRAL_TOKENS:
            descriptions = self._select_sections("specimen", "ignored", "microscopy")
            is_early = any(plain[0].first < s.first < plain[1].first for s in descriptions)
            if is_early and not any(p.has_procedure for p in self._text.split_specimens(plain[0])):
                first = plain[1].first
        sections = [s for s in self._select_sections("final", "diagnosis") if s.first >= first]
        return self._read_sections(sections) or self._read_sections(
            self._select_sections("conclusion")
        )

    def _read_other_sections(self, has_diagnosis_section: bool) -> list[Specimen]:
        """Return the specimens of the first kind of section that has a diagnosis."""
        kinds = ["conclusion", "microscopy", "addendum"]
        for kind in kinds if has_diagnosis_section else ["unclear", "untitled", *kinds]:
            if specimens := _list_recognised(self._read_sections(self._select_sections(kind))):
                return specimens
        # Lines such as "Lung, biopsy: ..." may follow another section with no heading in between.
        parts = [
            part
            for section in self._select_sections("specimen", "history", "ignored")
            for part in self._text.split_specimens(section)[section.kind != "specimen" :]
            if part.has_procedure and not has_diagnosis_section
        ]
        return _list_recognised(map(self._read_specimen, parts[:MAX_SPECIMENS]))

    def _read_sections(self, sections: list[Section]) -> list[Specimen]:
        parts: list[SpecimenText] = []
        for section in sections:
            found = self._text.split_specimens(section, self._locator.is_listed_label)
            has_preamble = len(found) > 1 and not (found[0].label or found[0].header)
            is_history = section.kind == "untitled" and has_preamble and found[1].has_procedure
            parts += found[is_history:]
        specimens = [self._read_specimen(part) for part in parts[:MAX_SPECIMENS]]
        named = [s for s in specimens if s.term != UNRECOGNISED or s.label or s.site]
        return list(dict.fromkeys(named or specimens[:1]))

    def _list_statements(self, sentences: Iterable[Sentence]) -> list[Statement]:
        tokens, vocabulary = self._text.tokens, self._vocabulary
        return [s for sentence in sentences for s in read_statements(tokens, sentence, vocabulary)]

    def _read_specimen(self, part: SpecimenText) -> Specimen:
        entries, header_site = self._vocabulary.diagnoses, self._text.locate(part.header).site
        term, statement = self._selector.select_diagnosis(
            self._list_statements(part.sentences), header_site
        )
        if term == UNRECOGNISED and part.header:  # "Adenocarcinoma of the lung, resection:"
            opening = self._list_statements(
                [Sentence(part.first, part.header[-1].stop, part.header)]
            )
            if (
                opening
                and opening[0].phrase is part.header[0]
                and not entries[opening[0].term].role
            ):
                term, statement = self._selector.select_diagnosis(opening, header_site)
        location = self._locator.locate_specimen(part, statement)
        entry = entries[term := entries[term].by_site.get(location.site, term)]
        is_metastasis, size_mm = False, None
        if statement and entry.outcome_class == "malignant":
            is_carcinoma = "Carcinoma" in (term, *self._vocabulary.list_ancestors(term))
            is_metastasis = (
                statement.is_metastatic
                or (is_carcinoma and location.site == LYMPH_NODE)
                or (header_site in _METASTATIC_SITES and entry.site not in ("", header_site))
            )
            size_mm = self._selector.find_size_mm(statement)
        specimen = Specimen(
            term,
            "indeterminate",
            site=location.site or ("" if is_metastasis else entry.site),
            side=location.side,
            lobe=location.lobe,
            is_metastasis=is_metastasis,
            is_ancillary=self._is_margin(part),
            label=part.label,
            text=self._quote(part, statement),
            size_mm=size_mm,
        )
        return self._assign_term(specimen, term)

    def _is_margin(self, part: SpecimenText) -> bool:
        margin = next((phrase for phrase in part.header if phrase.category == "margin"), None)
        words = self._text.tokens.words
        return margin is not None and {"with", "and"}.isdisjoint(words[part.first : margin.first])

    def _quote(self, part: SpecimenText, statement: Statement | None) -> str:
        """Quote from the header on, unless that would not reach the diagnosis."""
        is_distant = statement and statement.phrase.stop - part.first > MAX_QUOTE_LENGTH // 8
        first = statement.sentence.first if statement and is_distant else part.first
        return self._text.tokens.quote(first, min(part.stop, first + MAX_QUOTE_LENGTH))[
            :MAX_QUOTE_LENGTH
        ]

    def _assign_term(self, specimen: Specimen, term: str) -> Specimen:
        entry = self._vocabulary.diagnoses[term]
        morphology, outcome_class = entry.morphology, entry.outcome_class or "indeterminate"
        if specimen.is_metastasis and outcome_class == "malignant":
            morphology = morphology and f"{morphology[:4]}/6"
            name = term if term.startswith(_EPONYMS) else term[0].lower() + term[1:]
            term = METASTASIS if entry.role == "generic" else f"Metastatic {name}"
        return replace(specimen, term=term, outcome_class=outcome_class, morphology=morphology)

    def _complete(self, specimen: Specimen) -> Specimen:
        """Take a cancer's subtype from other sections, and a pending result from an addendum."""
        text, term = self._text, specimen.term
        if specimen.outcome_class == "indeterminate":
            for section in reversed(self._select_sections("addendum")):
                statements = self._list_statements(text.list_sentences(section.first, section.stop))
                term, statement = self._selector.select_diagnosis(statements, specimen.site)
                if statement and statement.is_plain and not self._vocabulary.diagnoses[term].role:
                    quote = text.tokens.quote(statement.sentence.first, statement.sentence.stop)
                    specimen = replace(
                        specimen,
                        is_metastasis=statement.is_metastatic,
                        text=quote[:MAX_QUOTE_LENGTH],
                    )
                    return self._assign_term(specimen, term)
        if specimen.outcome_class != "malignant" or specimen.is_metastasis:
            return specimen
        for kind in (
            "synopsis",
            "final",
            "diagnosis",
            "conclusion",
            "unclear",
            "addendum",
            "comment",
            "microscopy",
        ):
            for section in self._select_sections(kind):
                phrases = text.list_phrases(section.first, section.stop)
                terms = {p.value for p in phrases if p.category in ("diagnosis", "qualifier")}
                if any(term in self._vocabulary.list_ancestors(other) for other in terms):
                    statements = self._list_statements(
                        text.list_sentences(section.first, section.stop)
                    )
                    anchor = statements[0] if kind == "synopsis" and statements else None
                    term = self._selector.refine_term(term, statements, specimen.site, anchor)
        return self._assign_term(specimen, term)


def _list_recognised(specimens: Iterable[Specimen]) -> list[Specimen]:
    return [specimen for specimen in specimens if specimen.term != UNRECOGNISED]


def _get_location(specimen: Specimen) -> Location:
    return Location(specimen.site, specimen.side, specimen.lobe)


def _is_same(a: Specimen, b: Specimen) -> bool:
    if a.label and b.label:
        return a.label == b.label
    return not _get_location(a).conflicts_with(_get_location(b))


def _is_rival(other: Specimen, primary: Specimen) -> bool:
    """Return whether a section about the whole report may describe `other` instead."""
    if other.is_ancillary or other.is_metastasis or other.site == LYMPH_NODE:
        return False
    is_elsewhere = _get_location(other).conflicts_with(_get_location(primary))
    return other.outcome_class == primary.outcome_class and is_elsewhere


def _substitute(found: list[Specimen], specimens: list[Specimen]) -> list[Specimen]:
    """Let a diagnosis from another section stand for the one specimen that it can be of."""
    if not found:
        return specimens
    fitting = [
        s
        for s in specimens
        if not s.is_ancillary and s.site != LYMPH_NODE and _is_same(s, found[0])
    ]
    if len(found) == len(fitting) == 1:
        site, side, lobe = _get_location(fitting[0]).complete_from(_get_location(found[0]))
        found = [replace(found[0], site=site, side=side, lobe=lobe, label=fitting[0].label)]
    return found + [s for s in _list_recognised(specimens) if s not in fitting]
