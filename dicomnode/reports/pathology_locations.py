"""Finds where a specimen was taken."""

from functools import cached_property

from dicomnode.reports.anatomy import LYMPH_NODE, Location, combine_locations, parse_location
from dicomnode.reports.pathology_cues import Statement
from dicomnode.reports.pathology_specimens import PathologyText, SpecimenText
from dicomnode.reports.tokens import Phrase
from dicomnode.reports.vocabulary import Vocabulary

_MAX_SOURCES = 50
_MAX_FIELD_TOKENS = 30
_UNPAIRED_SITES = frozenset({LYMPH_NODE, "liver", "gallbladder", "pancreas", "spleen"})
_TARGET_WORDS = frozenset({"in", "to", "involving", ","})


class SpecimenLocator:
    def __init__(self, text: PathologyText, vocabulary: Vocabulary, specimen_source: str) -> None:
        self._text = text
        sources = specimen_source.split(";")[:_MAX_SOURCES]
        self._sources = [parse_location(source, vocabulary) for source in sources if source]

    def is_listed_label(self, label: str) -> bool:
        return any(part.label == label for part in self._listed)

    def locate_specimen(self, part: SpecimenText, statement: Statement | None) -> Location:
        """Complete the header's location from the diagnosis, the specimen list and the fields."""
        text, is_metastasis = self._text, statement is not None and statement.is_metastatic
        location = text.locate(part.header)
        if statement:
            location = location.complete_from(text.locate(self._select_phrases(statement)))
        if part.sentences and not location.site and not is_metastasis:
            location = location.complete_from(text.locate(part.sentences[0].phrases))
        is_detailed = location.lobe or location.site not in ("", "lung")
        if (location.side and is_detailed) or location.site in _UNPAIRED_SITES:
            return location
        listed = [item for item in self._listed if item.label == part.label]
        if not listed and not (part.label and len(self._listed) > 1):
            listed = self._listed
        stops = ((item.first, min(item.stop, item.first + _MAX_FIELD_TOKENS)) for item in listed)
        location = _complete(location, [text.locate(text.list_phrases(*stop)) for stop in stops])
        location = _complete(location, [] if is_metastasis else self._field_locations)
        return _complete(location, self._sources)

    def _select_phrases(self, statement: Statement) -> list[Phrase]:
        """Return the phrases of the diagnosis's sentence that can name the specimen's site."""
        sentence, words = statement.sentence, self._text.tokens.words
        asides = ("margin", "attribute", "hypothetical", "possession", "negation")
        later = (p for p in sentence.phrases if p.first > statement.phrase.first)
        stop = next((p.first for p in later if p.category in asides), sentence.stop)
        phrases = [phrase for phrase in sentence.phrases if phrase.first < stop]
        if not statement.is_metastatic:
            return phrases
        # In "metastatic colon carcinoma in the liver, of rectal origin", only the liver counts.
        opening = next(p.first for p in phrases if p.category in ("metastatic", "diagnosis"))
        target = next((i for i in range(opening, stop) if words[i] in _TARGET_WORDS), stop)
        has_origin = any(
            p.category in ("origin", "affirmation", "qualifier")
            for p in phrases
            if p.first > target
        )
        is_adjective = statement.phrase.first == opening and words[opening - 1] not in (
            ",",
            ":",
            "-",
        )
        return [
            phrase
            for phrase in phrases
            if (phrase.first < opening and not is_adjective)
            or (phrase.first > target and not has_origin)
        ]

    @cached_property
    def _listed(self) -> list[SpecimenText]:
        """The entries of the report's list of specimens."""
        sections = (section for section in self._text.sections if section.kind == "specimen")
        return [part for s in sections for part in self._text.split_specimens(s)][:_MAX_SOURCES]

    @cached_property
    def _field_locations(self) -> list[Location]:
        """The values of synoptic fields such as "Tumor site:" and "Laterality:"."""
        text, words = self._text, self._text.tokens.words
        fields = [
            p
            for p in text.phrases
            if p.category == "location_field" and words[p.stop : p.stop + 1] == [":"]
        ]
        values = (
            text.list_sentences(field.stop + 1, min(field.stop + _MAX_FIELD_TOKENS, len(words)))
            for field in fields[:_MAX_SOURCES]
        )
        return [text.locate(sentences[0].phrases) for sentences in values if sentences]


def _complete(location: Location, candidates: list[Location]) -> Location:
    """Fill in what the candidates of this site agree on; nothing if they are of several sites."""
    fitting = [
        c for c in candidates if any(c) and (not location.site or c.site in ("", location.site))
    ]
    organs = [c for c in fitting if c.site != LYMPH_NODE] or fitting
    if len({c.site for c in organs} - {""}) > 1:
        return location
    return location.complete_from(combine_locations("/".join(c) for c in organs))
