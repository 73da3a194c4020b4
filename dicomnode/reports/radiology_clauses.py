"""Splits a radiology sentence into clauses, and decides which phrases are denied or past."""

from dataclasses import dataclass, field, replace
from typing import Literal

from dicomnode.reports.model import CitedImage
from dicomnode.reports.radiology_phrases import RadiologyText
from dicomnode.reports.tokens import Phrase

_SEPARATORS = frozenset({",", ";", "and", "with", ":", "plus"})
_ARTICLES = frozenset({"a", "an", "there"})
_PAST_CUES = frozenset({"prior", "prior_study", "date"})


@dataclass(slots=True)
class Clause:
    """What the tokens from `first` to the next separator state. `separator` precedes them."""

    first: int
    separator: str = ""
    finding: Phrase | None = None
    is_denied: bool = False  # by a cue before its finding
    is_withdrawn: bool = False  # by a cue after it: "has resolved"
    is_past: bool = False  # its finding is that of a prior study
    has_subject: bool = False  # a word that is not in the vocabulary precedes its values
    locations: list[Phrase] = field(default_factory=list)
    density: str = ""
    sizes_mm: list[float] = field(default_factory=list)
    prior_sizes_mm: list[float] = field(default_factory=list)
    images: list[CitedImage] = field(default_factory=list)
    cues: set[str] = field(default_factory=set)

    @property
    def has_values(self) -> bool:
        return bool(self.sizes_mm or self.images)


@dataclass(slots=True)
class _Scope:
    """The cues in force. A closing parenthesis restores those from before it opened."""

    denial: Phrase | None = None
    past: Literal["", "size", "study", "sentence"] = ""  # how much is about a prior study
    is_comparison: bool = False  # "unchanged since ...", which says nothing about the prior
    is_neighbour: bool = False  # locations are of another structure
    is_interpretation: bool = False  # findings name the lesion just described


def read_clauses(text: RadiologyText, first: int, stop: int) -> list[Clause]:
    return _SentenceReader(text, first, stop).read()


class _SentenceReader:
    def __init__(self, text: RadiologyText, first: int, stop: int) -> None:
        self._text, self._first, self._stop = text, first, stop
        self._get_word, self._words = text.tokens.get_word, text.vocabulary.words
        self._clauses, self._scope, self._outer_scopes = [Clause(first)], _Scope(), list[_Scope]()

    def read(self) -> list[Clause]:
        index, words, fillers = self._first, self._text.tokens.words, self._words["fillers"]
        while index < self._stop:
            word, phrase, clause = words[index], self._text.phrases.get(index), self._clauses[-1]
            if phrase:
                self._read_phrase(phrase, clause)
            elif word in ("(", "["):
                self._outer_scopes.append(replace(self._scope))
            elif word in (")", "]") and self._outer_scopes:
                self._scope = self._outer_scopes.pop()
            elif word in _SEPARATORS:
                self._start_clause(index + 1, word)
            elif word in ("in", "within") and not any(c.locations for c in self._clauses):
                self._scope.is_neighbour = False  # "abuts the trachea in the right upper lobe"
            elif word not in fillers and word.isalpha() and not clause.has_values:
                clause.has_subject = True
            index = phrase.stop if phrase else index + 1
        return self._clauses

    def _start_clause(self, first: int, separator: str) -> None:
        self._clauses.append(Clause(first, separator))
        scope, has_article = self._scope, self._get_word(first) in _ARTICLES
        scope.is_neighbour &= separator == "and" and not has_article
        scope.is_interpretation &= separator == "," and not has_article
        scope.is_comparison = False
        if scope.denial:
            is_local = self._get_word(scope.denial.first) == "without" and separator != ","
            is_over = separator == "with" and scope.denial.category == "hypothetical"
            if separator == ";" or has_article or is_local or is_over:
                scope.denial = None
        is_citation_next = first in self._text.citations
        if separator == ";" or not (
            scope.past == "sentence" or separator == ":" or is_citation_next
        ):
            scope.past = ""

    def _read_phrase(self, phrase: Phrase, clause: Clause) -> None:
        scope = self._scope
        match phrase.category:
            case "size":
                self._read_size(phrase, clause)
            case "citation" if not self._is_prior_citation(phrase):
                clause.images += self._text.citations[phrase.first].images
            case "finding":
                self._read_finding(phrase, clause)
            case "location" if not scope.is_neighbour and not scope.is_interpretation:
                clause.locations.append(phrase)
            case "density" if not scope.denial or scope.denial.first < clause.first:
                clause.density = clause.density or phrase.value
            case "component" if not scope.denial and self._get_word(phrase.first) == "solid":
                clause.cues.add("component")
            case "negation" | "hypothetical":
                scope.denial = phrase
                clause.is_withdrawn |= self._get_word(phrase.first) == "resolved" and bool(
                    clause.finding
                )
            case "negation_after" if (
                self._text.find_next(phrase, {"on", "in"}).category in _PAST_CUES
            ):
                scope.is_comparison = True  # "not seen on the prior study" means new
            case "negation_after" | "resolution":
                is_elsewhere = clause.has_subject or "non_lesion" in clause.cues
                clause.is_withdrawn |= bool(clause.finding or clause.locations) or not is_elsewhere
            case "termination":
                self._scope = _Scope()
            case "comparison":
                scope.is_comparison = self._get_word(phrase.first) not in ("was", "were")
            case "prior" | "prior_study" | "date" if not scope.is_comparison:
                self._read_past_cue(phrase)
            case "current":
                scope.past = ""
                scope.denial = None if phrase.first == clause.first else scope.denial
            case "relation":
                scope.is_neighbour = self._has_finding()
            case "interpretation":
                scope.is_interpretation = self._has_finding()
            case "exemplar" | "other_lesion":
                scope.is_neighbour = scope.is_interpretation = False
                clause.cues.add(phrase.category)
            case "anaphor" if phrase.first <= self._first + 2:
                clause.cues.add("anaphor")
            case "respectively" | "non_lesion":
                clause.cues.add(phrase.category)

    def _has_finding(self) -> bool:
        return any(clause.finding and not clause.is_denied for clause in self._clauses)

    def _read_past_cue(self, phrase: Phrase) -> None:
        is_opening = len(self._clauses) == 1 and phrase.first <= self._first + 1
        if phrase.category == "date":
            is_opening &= self._get_word(phrase.first - 1) in ("on", "in")
        if phrase.category == "prior":
            self._scope.past = self._scope.past or "size"
        elif self._scope.past != "sentence":
            self._scope.past = "sentence" if is_opening else "study"

    def _read_finding(self, phrase: Phrase, clause: Clause) -> None:
        scope = self._scope
        if clause.finding:
            if len(clause.sizes_mm) < 2 and not (clause.is_denied and not scope.denial):
                is_compound = (
                    phrase.value == "lymph node" and phrase.first <= clause.finding.stop + 1
                )
                clause.finding = phrase if is_compound else clause.finding
                return
            clause = self._split_clause(clause, clause.finding)
        elif scope.is_interpretation and not clause.sizes_mm:
            return
        # A size sets a finding apart from a list that is denied: "no effusion, 5 mm nodule".
        is_apart = scope.denial and scope.denial.first < clause.first and clause.sizes_mm
        clause.finding, clause.is_past = phrase, scope.past == "sentence"
        clause.is_denied = bool(scope.denial) and not is_apart
        if not clause.is_past and not clause.prior_sizes_mm:
            scope.past = ""
        scope.is_neighbour = scope.is_interpretation = False

    def _split_clause(self, clause: Clause, finding: Phrase) -> Clause:
        """Start a clause for a second finding that no separator precedes, with its values."""
        second = Clause(finding.stop, ";", sizes_mm=clause.sizes_mm[-1:])
        del clause.sizes_mm[-1:]
        if clause.is_denied:
            second.locations = [
                phrase for phrase in clause.locations if phrase.first > finding.first
            ]
        self._clauses.append(second)
        return second

    def _read_size(self, phrase: Phrase, clause: Clause) -> None:
        if not self._is_diameter(phrase):
            return
        size, scope = self._text.sizes[phrase.first], self._scope
        is_compared = self._is_compared_size(phrase)
        before = self._text.tokens.words[max(phrase.first - 2, 0) : phrase.first]
        is_end_of_change = before[-1:] == ["to"] and before[0] != "up"
        scope.is_comparison = False
        if is_compared and size.link == "range":  # "from 6 to 8 mm"
            clause.prior_sizes_mm += size.other_mm
            clause.sizes_mm.append(size.largest_mm)
        elif is_compared or self._is_dated_size(phrase) or (scope.past and not is_end_of_change):
            clause.prior_sizes_mm.append(size.largest_mm)
            scope.past = scope.past or "size"
        else:
            if size.link == "list":
                clause.sizes_mm += size.other_mm
                clause.cues.add("respectively")
            clause.sizes_mm.append(size.largest_mm)
            scope.past = ""

    def _is_diameter(self, phrase: Phrase) -> bool:
        """Tell a lesion's size from a limit, a distance and the size of a component."""
        text = self._text
        previous = text.find_previous(phrase, self._words["size_links"])
        following, next_word = text.find_next(phrase), self._get_word(phrase.stop)
        if next_word == "from":  # "8 mm from the pleura", but not "to 8 mm from 6 mm"
            is_comparison = following.stop - following.first > 1
            return is_comparison or text.find_next(following).category == "size"
        return not (
            previous.category in ("threshold", "component")
            or following.category == "component"
            or next_word in self._words["distances"]
            or self._get_word(phrase.first - 1) == "within"
        )

    def _is_compared_size(self, phrase: Phrase) -> bool:
        cue = self._text.find_previous(phrase, self._words["size_links"])
        if cue.category != "comparison":
            return False
        if self._get_word(cue.first) not in ("was", "were"):
            return True
        size_count = sum(index in self._text.sizes for index in range(self._first, self._stop))
        return size_count > 1 and self._get_word(cue.first - 1) != "there"

    def _is_dated_size(self, phrase: Phrase) -> bool:
        """Recognise "6 mm on the prior study", but not the first size of "8 mm previously 6 mm"."""
        cue = self._text.find_next(phrase, {"in", "size", "diameter", "on"})
        if cue.category == "prior":
            return self._text.find_next(cue, self._words["size_links"]).category != "size"
        return cue.category in _PAST_CUES

    def _is_prior_citation(self, phrase: Phrase) -> bool:
        text, past = self._text, self._scope.past
        if text.find_previous(phrase, {"on", ":", "seen"}).category == "prior":
            return True
        if self._scope.is_comparison and any(clause.images for clause in self._clauses):
            return True  # "(4:87), unchanged from the prior (3:80)"
        cue = text.find_next(phrase, {",", "on", "of", "from"})
        is_attached = self._get_word(phrase.stop) != "," or self._get_word(cue.stop) == ")"
        names_study = cue.category in _PAST_CUES or (
            cue.category == "comparison" and self._get_word(cue.first) == "from"
        )
        has_own_value = text.find_next(cue, self._words["size_links"]).category in (
            "size",
            "citation",
        )
        if names_study and is_attached and not has_own_value:
            return True
        if past != "size":
            return bool(past)
        # In "8 mm, previously 6 mm (3:45)", the only citation is of the study at hand.
        is_inside_aside = bool(self._outer_scopes) and not self._outer_scopes[-1].past
        has_size = any(clause.sizes_mm for clause in self._clauses)
        return is_inside_aside or not has_size or any(clause.images for clause in self._clauses)
