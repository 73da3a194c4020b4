"""Chooses the one diagnosis that the statements about a specimen amount to."""

from typing import NamedTuple

from dicomnode.reports.anatomy import LYMPH_NODE, combine_locations
from dicomnode.reports.measurements import find_sizes
from dicomnode.reports.pathology_cues import Statement
from dicomnode.reports.tokens import TokenizedText
from dicomnode.reports.vocabulary import Vocabulary

NEGATIVE = "Negative for malignancy"
SUSPICIOUS = "Suspicious for malignancy"
INCONCLUSIVE = "Inconclusive"
UNRECOGNISED = "Other finding"
METASTASIS = "Metastasis"
BENIGN = "Benign lesion"

_MAX_QUALIFIER_DISTANCE = 30  # tokens after the diagnosis
_MAX_SIZE_DISTANCE = 250  # characters after the diagnosis
_MAX_TUMOURS = 10


class Verdict(NamedTuple):
    """A term, and the statement that supports it."""

    term: str
    statement: Statement | None = None


class DiagnosisSelector:
    def __init__(self, text: TokenizedText, vocabulary: Vocabulary) -> None:
        self._text, self._vocabulary, self._entries = text, vocabulary, vocabulary.diagnoses

    def select_diagnosis(self, statements: list[Statement], site: str) -> Verdict:
        """An asserted cancer comes first, then any doubt, a benign disease, and a negative."""
        named = [s for s in statements if s.phrase.category == "diagnosis" and self._counts(s)]
        asserted = [s for s in named if s.certainty == "asserted"]
        cancers = [s for s in asserted if self._get_class(s) == "malignant"]
        benign = [s for s in asserted if self._get_class(s) == "benign"]
        if cancers and self._is_contradicted(cancers, benign, named, site):
            return Verdict(INCONCLUSIVE, cancers[0])
        if cancers:
            main = self._select_main_cancer(cancers)
            main = main._replace(is_metastatic=main.is_metastatic or cancers[0].term == METASTASIS)
            return Verdict(self.refine_term(main.term, statements, site, main), main)
        if doubt := self._find_doubt(named, has_benign_disease=bool(benign)):
            return doubt
        if benign:
            return Verdict(self.refine_term(benign[0].term, statements, site, benign[0]), benign[0])
        return self._select_negative(named)

    def refine_term(
        self, term: str, statements: list[Statement], site: str, anchor: Statement | None = None
    ) -> str:
        """Return the most specific form of `term`. Qualifiers count near the `anchor`."""
        features = list[str]()
        for statement in statements:
            if statement.certainty not in ("asserted", "probable"):
                continue
            is_subtype = term in self._vocabulary.list_ancestors(statement.term)
            if statement.phrase.category == "diagnosis":
                if is_subtype and not statement.is_partial and statement.term != METASTASIS:
                    term = statement.term
                anchor = statement if statement.term == term else anchor
            elif is_subtype and self._names_type(statement, site):
                term = statement.term
            elif anchor and is_subtype and self._is_qualifier_of(statement, anchor, term, site):
                between = self._text.words[anchor.phrase.stop : statement.phrase.first]
                if not (statement.is_partial and "with" in between):
                    term = statement.term
                elif self._vocabulary.words["reservations"].isdisjoint(between):
                    features.append(statement.term)
        # "With chromophobe features" names the subtype where nothing else does.
        if len(set(features)) == 1 and term in self._vocabulary.list_ancestors(features[0]):
            term = features[0]
        return self._entries[term].by_site.get(site, term)

    def find_size_mm(self, statement: Statement) -> float | None:
        """Return the first size after a diagnosis, which is usually the tumour's."""
        start = self._text.ends[statement.phrase.stop - 1]
        sizes = find_sizes(self._text.folded[start : start + _MAX_SIZE_DISTANCE], self._vocabulary)
        return next((size.largest_mm for size in sizes), None)

    def _names_type(self, qualifier: Statement, site: str) -> bool:
        """In its own organ, "chromophobe type" needs no diagnosis before it."""
        following = self._text.words[qualifier.phrase.stop : qualifier.phrase.stop + 2]
        is_named = not {"type", "subtype", "variant"}.isdisjoint(following)
        return is_named and self._entries[qualifier.term].site == site != ""

    def _is_qualifier_of(
        self, qualifier: Statement, anchor: Statement, term: str, site: str
    ) -> bool:
        entry, distance = self._entries[qualifier.term], qualifier.phrase.first - anchor.phrase.stop
        is_in_organ = (
            entry.site == site
            if entry.site
            else "type" in self._text.words[anchor.phrase.stop : qualifier.phrase.stop]
        )
        return -8 <= distance <= _MAX_QUALIFIER_DISTANCE and (entry.parent == term or is_in_organ)

    def _get_class(self, statement: Statement) -> str:
        return self._entries[statement.term].outcome_class or ""

    def _counts(self, statement: Statement) -> bool:
        role = self._entries[statement.term].role
        if statement.certainty == "asserted":
            return role != "denied" and (role != "generic" or statement.is_plain)
        return statement.certainty != "unrelated"

    def _is_denial(self, statement: Statement) -> bool:
        """Return whether it denies cancer in the specimen, and not just at a margin."""
        entry = self._entries[statement.term]
        is_about_cancer = entry.outcome_class == "malignant" or entry.role in ("denied", "atypical")
        is_about_margin = any(phrase.category == "margin" for phrase in statement.sentence.phrases)
        return statement.certainty == "denied" and is_about_cancer and not is_about_margin

    def _is_contradicted(
        self, cancers: list[Statement], benign: list[Statement], named: list[Statement], site: str
    ) -> bool:
        """A cancer that is only named in passing does not overrule a benign or negative result."""
        first = cancers[0].phrase.first
        is_opening = first == named[0].phrase.first
        if any(s.is_plain and (is_opening or self._is_unqualified(s, site)) for s in cancers):
            return False
        return any(statement.phrase.first < first for statement in benign) or any(
            statement.phrase.first < first
            or not any(p.category in ("location", "attribute") for p in statement.sentence.phrases)
            for statement in filter(self._is_denial, named)
        )

    def _is_unqualified(self, statement: Statement, site: str) -> bool:
        """Return whether nothing in its sentence may make it another specimen's, or retract it."""
        words, sentence, phrase = self._text.words, statement.sentence, statement.phrase
        lists, phrases = self._vocabulary.words, sentence.phrases
        colons = [index for index in range(sentence.first, phrase.first) if words[index] == ":"]
        label = words[sentence.first : colons[-1]] if colons else []
        location = combine_locations(
            p.value for p in phrases if p.category == "location" and p.first < phrase.first + 6
        )
        is_elsewhere = (
            site and location.site not in ("", site, LYMPH_NODE) and not statement.is_metastatic
        )
        others = (
            p.first
            for p in phrases
            if p.category in ("attribute", "margin") and p.first > phrase.first
        )
        predicate = words[phrase.stop : next(others, sentence.stop + 2) - 2]
        is_labelled = len(label) > 1 or bool(label and len(label[0]) > 2)
        is_other_field = (
            is_labelled and lists["diagnosis_labels"].isdisjoint(label) and not location.site
        )
        return not (is_elsewhere or is_other_field) and lists["retractions"].isdisjoint(predicate)

    def _select_main_cancer(self, cancers: list[Statement]) -> Statement:
        """Return the first invasive one or, of several separate tumours, the largest."""
        specific = [s for s in cancers if self._entries[s.term].role != "generic"] or cancers
        invasive = [s for s in specific if not self._entries[s.term].morphology.endswith("/2")]
        main, *others = (invasive or specific)[:_MAX_TUMOURS]
        for other in others:
            lineages = (self._vocabulary.list_ancestors(s.term) for s in (main, other))
            is_related = main.term == other.term or any(
                {main.term, other.term} & set(x) for x in lineages
            )
            if not is_related and other.is_plain and other.sentence is not main.sentence:
                main_mm, other_mm = self.find_size_mm(main), self.find_size_mm(other)
                main = other if main_mm and other_mm and other_mm > main_mm else main
        return main

    def _find_doubt(self, named: list[Statement], has_benign_disease: bool) -> Verdict | None:
        doubts = []
        for statement in named:
            entry = self._entries[statement.term]
            if statement.certainty == "denied" or entry.role in ("negative", "denied"):
                continue
            if entry.outcome_class == "malignant":
                is_open = statement.certainty == "uncertain"
                doubts.append(
                    (
                        2 if is_open else 0,
                        Verdict(INCONCLUSIVE if is_open else SUSPICIOUS, statement),
                    )
                )
            elif entry.outcome_class == "indeterminate" and not entry.role:
                doubts.append((1, Verdict(statement.term, statement)))
            elif entry.outcome_class == "indeterminate" and (
                statement.is_plain or not has_benign_disease
            ):
                doubts.append((3, Verdict(statement.term, statement)))
        return min(doubts, key=lambda doubt: doubt[0])[1] if doubts else None

    def _select_negative(self, named: list[Statement]) -> Verdict:
        for statement in named:
            if self._get_class(statement) == "benign" and statement.certainty != "denied":
                return Verdict(INCONCLUSIVE, statement)
        if denial := next(filter(self._is_denial, named), None):
            return Verdict(NEGATIVE, denial)
        negatives = [
            s for s in named if s.certainty != "denied" and self._entries[s.term].role == "negative"
        ]
        if not negatives:
            return Verdict(UNRECOGNISED)
        first = negatives[0]
        words = self._text.words[first.phrase.first : first.sentence.stop]
        is_bare = words == ["benign"] and first.is_plain and first.certainty == "asserted"
        return Verdict(BENIGN if is_bare and len(named) == 1 else first.term, first)
