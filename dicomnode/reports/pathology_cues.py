"""Decides how a pathology sentence states each diagnosis: as fact, denied, doubted or past."""

from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import Literal, NamedTuple

from dicomnode.reports.sentences import BULLETS
from dicomnode.reports.tokens import Phrase, TokenizedText
from dicomnode.reports.vocabulary import Vocabulary

type Certainty = Literal["asserted", "probable", "suspected", "uncertain", "denied", "unrelated"]

LEADING_CUES: dict[str, Certainty] = {  # the most restrictive first
    "negation": "denied",
    "hypothetical": "unrelated",
    "possession": "unrelated",
    "uncertainty": "uncertain",
    "suspicion": "suspected",
    "probability": "probable",
}
_TRAILING_CUES: dict[str, Certainty] = {
    "negation_after": "denied",
    "history_after": "unrelated",
    "uncertainty_after": "uncertain",
    "probability_after": "probable",
}
_CLAUSE_ENDS = frozenset({":", ";", *BULLETS})
_OTHER_SUBJECTS = frozenset({"attribute", "margin", "termination", "diagnosis"})
_AUXILIARIES = frozenset({"is", "are", "was", "were", "has", "have"})
_MAX_METASTATIC_GAP = 8  # tokens, as in "metastatic poorly differentiated carcinoma"
_MAX_CONTEXT_PHRASES = 16


class Sentence(NamedTuple):
    first: int
    stop: int
    phrases: list[Phrase]


class Statement(NamedTuple):
    """A diagnosis or qualifier phrase, and how the report states it."""

    phrase: Phrase
    sentence: Sentence
    certainty: Certainty
    is_plain: bool  # it opens its clause, or follows a phrase such as "positive for"
    is_metastatic: bool
    is_partial: bool  # it describes a component or pattern

    @property
    def term(self) -> str:
        return self.phrase.value


def read_statements(
    text: TokenizedText, sentence: Sentence, vocabulary: Vocabulary
) -> Iterator[Statement]:
    for index, phrase in enumerate(sentence.phrases):
        if phrase.category in ("diagnosis", "qualifier"):
            yield _StatementReader(text, sentence, index, vocabulary).read()


class _StatementReader:
    def __init__(
        self, text: TokenizedText, sentence: Sentence, index: int, vocabulary: Vocabulary
    ) -> None:
        self._text, self._sentence, self._vocabulary = text, sentence, vocabulary
        self._phrase = sentence.phrases[index]
        self._before = sentence.phrases[:index]
        self._after = sentence.phrases[index + 1 : index + 1 + _MAX_CONTEXT_PHRASES]
        self._rest = text.words[self._phrase.stop : sentence.stop]
        self._entry = vocabulary.diagnoses[self._phrase.value]

    def read(self) -> Statement:
        phrase, is_metastatic = self._phrase, self._is_metastatic()
        certainty = self._read_leading_cues()
        if certainty not in ("denied", "unrelated"):
            certainty = (
                self._read_trailing_cues(is_metastatic) or self._read_field_value() or certainty
            )
        if certainty == "asserted" and (
            self._is_alternative() or self._has_hedged_predicate() or self._has_hedged_opening()
        ):
            certainty = "uncertain"
        is_partial = any(
            p.category == "pattern" and p.first - phrase.stop <= 1 for p in self._after[:1]
        )
        return Statement(
            phrase, self._sentence, certainty, self._is_plain(), is_metastatic, is_partial
        )

    def _is_metastatic(self) -> bool:
        cues = (p for p in (*self._before[-4:], *self._after[:1]) if p.category == "metastatic")
        is_undecided = any(
            p.category == "alternative" for p in (*self._before[-4:], *self._after[:3])
        )
        return not is_undecided and any(
            self._phrase.first - _MAX_METASTATIC_GAP <= cue.first <= self._phrase.stop + 1
            for cue in cues
        )

    def _has_hedged_predicate(self) -> bool:
        """Catch what no cue covers, as in "carcinoma can be neither confirmed nor excluded"."""
        rest = [word for word in self._rest if word != "\n"]
        is_negated = rest[1:2] in (["not"], ["neither"], ["never"]) and rest[0] in _AUXILIARIES
        return (
            rest[-1:] == ["?"]
            or (rest[:-1] in ([], [","]) and not self._vocabulary.words["hedges"].isdisjoint(rest))
            or is_negated
            or not self._vocabulary.words["modals"].isdisjoint(rest[:1])
        )

    def _has_hedged_opening(self) -> bool:
        """Catch what no cue covers, as in "a negative biopsy for carcinoma"."""
        words = self._text.words[self._sentence.first : self._phrase.first]
        clause = takewhile(lambda word: word != "," and word not in _CLAUSE_ENDS, reversed(words))
        return not self._vocabulary.words["hedges"].isdisjoint(clause) and not self._is_plain()

    def _is_alternative(self) -> bool:
        """Recognise either side of "adenocarcinoma versus squamous cell carcinoma"."""
        words = self._text.words
        follows = any(p.category == "alternative" for p in self._before[-1:])
        precedes = any(
            p.category == "alternative" and "," not in words[self._phrase.stop : p.first]
            for p in self._after[:1]
        )
        return follows or precedes

    def _read_leading_cues(self) -> Certainty:
        """Return the most restrictive certainty among the cues whose scope reaches the phrase."""
        categories = set()
        for index in range(
            len(self._before) - 1, max(len(self._before) - 3 * _MAX_CONTEXT_PHRASES, 0) - 1, -1
        ):
            cue = self._before[index]
            is_negation = self._is_negative_diagnosis(cue) or self._is_negative_label(cue)
            category = "negation" if is_negation else cue.category
            if category == "termination":
                break
            if category in LEADING_CUES and self._is_in_scope(cue) and not self._is_shown(index):
                categories.add(category)
            if (
                category in ("affirmation", "probability")
                and self._text.get_word(cue.first - 1) == ","
            ):
                break
        return next(
            (value for name, value in LEADING_CUES.items() if name in categories), "asserted"
        )

    def _is_negative_diagnosis(self, cue: Phrase) -> bool:
        """A phrase such as "no diagnostic abnormality" or "insufficient" denies what follows."""
        if cue.category != "diagnosis" or self._text.get_word(cue.stop) not in (
            "of",
            "for",
            "or",
            "to",
        ):
            return False
        return (
            self._text.words[cue.first] == "no"
            or self._vocabulary.diagnoses[cue.value].role == "inadequate"
        )

    def _is_negative_label(self, cue: Phrase) -> bool:
        """Recognise the opening of "Not identified: carcinoma, granulomas"."""
        is_label = cue.first == self._sentence.first and self._text.get_word(cue.stop) == ":"
        return is_label and cue.category == "negation_after"

    def _is_in_scope(self, cue: Phrase) -> bool:
        gap = self._text.words[cue.stop : self._phrase.first]
        if self._text.words[cue.first] == "non":
            return not gap
        if gap[:1] == [":"]:  # it introduces a list
            return True
        if cue.category == "hypothetical" and cue.first == self._sentence.first and len(gap) <= 4:
            return True  # it is part of a label: "Previous specimen: ..."
        words = [*gap, *self._rest]
        if _CLAUSE_ENDS.intersection(gap) == {";"} and (";", "or") in pairwise(words):
            return True  # "negative for A; B; or C"
        is_wrapped = gap[:1] in (["-"], ["•"]) and _CLAUSE_ENDS.isdisjoint(gap[1:])
        if not (is_wrapped or _CLAUSE_ENDS.isdisjoint(gap)) or gap.count(")") > gap.count("("):
            return False
        if "," in gap and self._entry.outcome_class != "malignant":
            # A list that is denied as a whole has a conjunction, or three items and no other word.
            has_conjunction = not self._vocabulary.words["conjunctions"].isdisjoint(words)
            return has_conjunction or (words.count(",") > 1 and self._is_bare_list(cue.stop))
        return True

    def _is_bare_list(self, first: int) -> bool:
        """Return whether the sentence has only diagnoses, attributes and commas from `first` on."""
        items = (p for p in self._sentence.phrases if p.category in ("diagnosis", "attribute"))
        item_token_count = sum(p.stop - p.first for p in items if p.first >= first)
        words = self._text.words[first : self._sentence.stop]
        return item_token_count + words.count(",") == len(words)

    def _is_shown(self, index: int) -> bool:
        """Tell "consistent with the known melanoma" from "scar, consistent with the known ..."."""
        cue, before = self._before[index], self._before[:index]
        if cue.category != "possession" or not before or cue.first - before[-1].stop > 2:
            return False
        entries = (self._vocabulary.diagnoses[p.value] for p in before if p.category == "diagnosis")
        is_affirmed = before[-1].category in ("affirmation", "metastatic")
        return is_affirmed and all(entry.outcome_class == "malignant" for entry in entries)

    def _read_trailing_cues(self, is_metastatic: bool) -> Certainty | None:
        conjunctions = self._vocabulary.words["conjunctions"]
        subject_stop = self._phrase.stop  # of the list of things that share a predicate
        for cue in self._after:
            gap = self._text.words[subject_stop : cue.first]
            is_listed = (
                bool(gap)
                and len(gap) <= 4
                and (
                    gap[0] in conjunctions
                    or (
                        gap[0] == ","
                        and cue.category == "diagnosis"
                        and not conjunctions.isdisjoint(self._rest)
                    )
                )
            )
            if cue.category in ("diagnosis", "attribute") and is_listed:
                subject_stop = cue.stop
            elif cue.category == "zero_count" and (is_metastatic or self._entry.role):
                return "denied"
            elif cue.category in _TRAILING_CUES:
                subject = gap[:-1] if gap[-1:] in ([":"], ["-"], [","], ["("]) else gap
                if {",", "with", *_CLAUSE_ENDS}.isdisjoint(subject) and subject.count(
                    "("
                ) == subject.count(")"):
                    return _TRAILING_CUES[cue.category]
            elif cue.category in _OTHER_SUBJECTS:
                break
        return None

    def _read_field_value(self) -> Certainty | None:
        """Read "Carcinoma: no". A generic term before a colon is otherwise only a field's name."""
        rest, words = self._rest, self._vocabulary.words
        position = next((i for i, word in enumerate(rest[:6]) if word in (":", "-", "?")), None)
        if position is None or not {",", "with"}.isdisjoint(rest[:position]):
            return None
        value_first = self._phrase.stop + position + 1
        value = next((w for w in self._text.words[value_first : value_first + 3] if w != "\n"), "")
        is_other_subject = any(
            cue.category in ("attribute", "margin") and cue.first < value_first + 5
            for cue in self._after
        )
        if (
            value in words["denials"]
            and not is_other_subject
            and (position == 0 or rest[position] == ":")
        ):
            return "denied"
        is_field_name = rest[position] == ":" and self._entry.role == "generic"
        return "unrelated" if is_field_name and value not in words["affirmations"] else None

    def _is_plain(self) -> bool:
        nearest = self._before[-_MAX_CONTEXT_PHRASES:]
        cue_stops = {p.stop for p in nearest if p.category in ("affirmation", "probability")}
        described = {
            index
            for p in nearest
            if p.category in ("location", "qualifier")
            for index in range(p.first, p.stop)
        }
        modifiers = self._vocabulary.words["modifiers"]
        for index in reversed(range(self._sentence.first, self._phrase.first)):
            word = self._text.words[index]
            if index + 1 in cue_stops or word in _CLAUSE_ENDS:
                return True
            if (
                len(word) > 2
                and word.isalpha()
                and word not in modifiers
                and index not in described
            ):
                return False
        return True
