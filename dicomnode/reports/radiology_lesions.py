"""Groups the clauses of a radiology report by the lesion that they describe."""

from dataclasses import dataclass, field, replace

from dicomnode.reports.anatomy import LYMPH_NODE, Location, combine_locations
from dicomnode.reports.model import CitedImage, Mention
from dicomnode.reports.radiology_clauses import Clause
from dicomnode.reports.radiology_phrases import RadiologyText
from dicomnode.reports.tokens import Phrase

_MAX_ITEMS = 50  # locations or images of one lesion
_MEMBER_CUES = frozenset({"exemplar", "other_lesion"})


@dataclass(slots=True, eq=False)
class Lesion:
    """A mention while its clauses are collected. `first` and `stop` are token indexes."""

    first: int
    stop: int
    context: Location  # from a sub-heading, or from its group
    group: Lesion | None = None  # the mention that it continues: "nodules, the largest ..."
    finding: str = ""
    location_keys: list[str] = field(default_factory=list)
    density: str = ""
    size_mm: float | None = None
    prior_size_mm: float | None = None
    images: list[CitedImage] = field(default_factory=list)
    cues: set[str] = field(default_factory=set)
    is_plural: bool = False
    is_denied: bool = False
    is_past: bool = False
    is_itemised: bool = False  # later mentions describe its members

    @property
    def location(self) -> Location:
        stated = combine_locations(self.location_keys)
        if self.finding == LYMPH_NODE:
            is_in_lung = stated.site == "lung" and (stated.lobe or len(self.location_keys) == 1)
            return stated if is_in_lung else Location(LYMPH_NODE, stated.side)
        if not stated.site:
            stated = combine_locations([*self.location_keys, self.context.site])
        return stated if "/both" in self.location_keys else stated.complete_from(self.context)

    @property
    def is_list(self) -> bool:
        return self.is_plural or self.group is not None

    def accepts(self, clause: Clause) -> bool:
        """Return whether `clause` can describe this lesion further."""
        if not self.finding and clause.finding:  # what came before was an opening phrase
            is_coordinated = clause.separator in ("and", "with")
            has_other_subject = self.size_mm or self.images or "non_lesion" in self.cues
            if clause.separator == ";" or (is_coordinated and has_other_subject):
                return False
        elif clause.finding or ("other_lesion" in clause.cues and self.finding):
            return False
        if self.is_plural and clause.separator == ":" and (clause.locations or clause.has_values):
            return False
        if (self.is_plural and "exemplar" in clause.cues) or (clause.sizes_mm and self.size_mm):
            return False
        cited_series = {image.series for image in self.images}
        if any(image.series in cited_series for image in clause.images):
            return not (clause.locations or self.is_plural or clause.has_subject)
        is_moved = _locate(clause.locations).conflicts_with(combine_locations(self.location_keys))
        is_own_statement = self.is_list or clause.has_values or clause.separator == "and"
        return not (is_moved and is_own_statement and self.finding != LYMPH_NODE)

    def add_clause(self, clause: Clause) -> None:
        position = clause.finding.first if clause.finding else clause.first
        nearest_first = sorted(clause.locations, key=lambda phrase: abs(phrase.first - position))
        if not _locate(nearest_first).conflicts_with(combine_locations(self.location_keys)):
            self.location_keys += [phrase.value for phrase in nearest_first]
        self.density = self.density or clause.density
        self.size_mm = self.size_mm or max(clause.sizes_mm, default=None)
        self.prior_size_mm = self.prior_size_mm or next(iter(clause.prior_sizes_mm), None)
        self.images += clause.images
        del self.location_keys[_MAX_ITEMS:], self.images[_MAX_ITEMS:]
        self.cues |= clause.cues
        self.is_denied |= clause.is_denied or clause.is_withdrawn
        self.is_past = clause.is_past or (self.is_past and not clause.has_values)


class LesionCollector:
    """Takes the sentences of one section in order."""

    def __init__(self, text: RadiologyText) -> None:
        self._text, self._lesions = text, list[Lesion]()
        self.context = Location()
        self.previous: Lesion | None = None  # what the next sentence may continue

    def add_sentence(self, clauses: list[Clause], first: int, stop: int) -> None:
        cues = {cue for clause in clauses for cue in clause.cues}
        sizes_mm = [size_mm for clause in clauses for size_mm in clause.sizes_mm]
        images = [image for clause in clauses for image in clause.images]
        if "respectively" in cues:
            clauses = [replace(clause, sizes_mm=[], images=[]) for clause in clauses]
        lesion = self._find_continued_lesion(clauses, cues)
        earlier_count = len(self._lesions)
        for clause, following in zip(clauses, [*clauses[1:], None], strict=True):
            if _starts_new_topic(clause, following):
                lesion = None
            if lesion and lesion.finding and "non_lesion" in clause.cues and not clause.finding:
                lesion.images += [] if clause.separator in ("and", ",") else clause.images
                continue
            if lesion is None or not lesion.accepts(clause):
                self._lesions.append(lesion := self._start_lesion(clause, first, lesion))
            if clause.finding:
                lesion.finding = clause.finding.value
                lesion.is_plural = self._is_plural(clause, clause.finding)
            lesion.add_clause(clause)
            lesion.stop = stop
        if "respectively" in cues:
            members = self._lesions[earlier_count:] or self._lesions[-1:]
            self._lesions[-len(members) :] = _distribute_values(members, sizes_mm, images)
        self.previous = lesion

    def list_mentions(self) -> list[Mention]:
        return [self._build_mention(item) for item in self._lesions if self._is_reportable(item)]

    def _is_plural(self, clause: Clause, finding: Phrase) -> bool:
        tokens = self._text.tokens
        noun = tokens.quote(finding.stop - 1, finding.stop).lower()
        if noun in ("foci", "noduli") or (
            noun.endswith("s") and not noun.endswith(("ss", "us", "is"))
        ):
            return (
                "of" not in tokens.words[clause.first : finding.first]
                or "exemplar" not in clause.cues
            )
        return False

    def _find_continued_lesion(self, clauses: list[Clause], cues: set[str]) -> Lesion | None:
        """Return the previous lesion if the sentence goes on about it, or lists its members."""
        previous, opening = self.previous, clauses[0]
        if not previous or previous.is_denied or not self._text.is_english:
            return None
        location = _locate([phrase for clause in clauses for phrase in clause.locations])
        if opening.finding and self._is_repeated(opening, opening.finding, previous, location):
            opening.finding, opening.sizes_mm = None, [] if previous.size_mm else opening.sizes_mm
            return previous
        if any(clause.finding for clause in clauses):
            return previous if cues & _MEMBER_CUES and not location.site else None
        if "non_lesion" in cues:
            return None
        if cues & {"anaphor", *_MEMBER_CUES}:
            return previous
        is_same_site = (
            previous.location.site in ("", location.site) or previous.finding == LYMPH_NODE
        )
        if previous.is_list and any(location) and is_same_site:
            opening.separator = ":"
            return previous
        return None if location.site or opening.has_subject else previous

    def _is_repeated(
        self, clause: Clause, finding: Phrase, lesion: Lesion, location: Location
    ) -> bool:
        """Recognise "The nodule measures ..." after the sentence that introduced the nodule."""
        is_definite = self._text.tokens.words[clause.first : finding.first] in (["the"], ["this"])
        return (
            is_definite
            and not lesion.is_plural
            and finding.value in (lesion.finding, "lesion")
            and not location.conflicts_with(lesion.location)
            and (not lesion.size_mm or clause.sizes_mm in ([], [lesion.size_mm]))
        )

    def _start_lesion(self, clause: Clause, first: int, previous: Lesion | None) -> Lesion:
        lesion = Lesion(first, first, self.context)
        is_listed = previous is not None and previous.is_list and clause.separator == ":"
        if not previous or (clause.finding and not (clause.cues & _MEMBER_CUES or is_listed)):
            return lesion
        group = lesion.group = previous.group or previous
        is_member = group.is_plural and "other_lesion" not in clause.cues
        context = group.location
        if not is_member or _locate(clause.locations).conflicts_with(context):
            context = Location(context.site)
        lesion.context = context if context.site else self.context
        if not clause.finding:
            lesion.finding, lesion.is_denied = group.finding, group.is_denied
            lesion.is_past = group.is_past
        group.is_itemised |= is_member and ("exemplar" in clause.cues or is_listed)
        return lesion

    def _is_reportable(self, lesion: Lesion) -> bool:
        has_values = bool(lesion.size_mm or lesion.images)
        if lesion.is_denied or lesion.is_past or (lesion.is_itemised and not has_values):
            return False
        if lesion.finding:
            is_vague = lesion.is_plural and lesion.finding in ("opacity", "tumor", LYMPH_NODE)
            is_located = bool(lesion.location.site) and not is_vague
            return has_values or is_located or lesion.finding == "nodule"
        is_lesion = lesion.images or lesion.density or lesion.location.lobe
        return (
            has_values
            and "non_lesion" not in lesion.cues
            and bool(is_lesion or not self._text.is_english)
        )

    def _build_mention(self, lesion: Lesion) -> Mention:
        tokens, group = self._text.tokens, lesion.group
        density = lesion.density or (group.density if group and group.is_plural else "")
        if "component" in lesion.cues and density in ("ground-glass", "unknown"):
            density = "part-solid"
        is_unsized_member = group is not None and group.is_plural and not lesion.size_mm
        is_singled_out = len(lesion.images) == 1 or "exemplar" in lesion.cues
        return Mention(
            tokens.quote(lesion.first, lesion.stop),
            tokens.starts[lesion.first],
            tokens.ends[lesion.stop - 1],
            lesion.finding,
            lesion.size_mm,
            *lesion.location,
            "" if density == "unknown" else density,
            tuple(dict.fromkeys(lesion.images)),
            lesion.prior_size_mm,
            (lesion.is_plural or is_unsized_member) and not is_singled_out,
        )


def _locate(phrases: list[Phrase]) -> Location:
    return combine_locations(phrase.value for phrase in phrases)


def _starts_new_topic(clause: Clause, following: Clause | None) -> bool:
    """Recognise "... and in the left lung, a nodule" and "... and the trachea measures 2 cm"."""
    if clause.separator not in ("and", ";") or clause.finding or clause.cues & _MEMBER_CUES:
        return False
    if clause.has_values:
        return clause.has_subject and not clause.locations and clause.separator == ";"
    return following is not None and following.finding is not None and following.separator == ","


def _distribute_values(
    lesions: list[Lesion], sizes_mm: list[float], images: list[CitedImage]
) -> list[Lesion]:
    """Pair the lesions of "in the RUL and LLL, 8 and 5 mm respectively" with their values."""
    if len(lesions) == 1:
        lesions = lesions + [replace(lesions[0]) for _ in sizes_mm[1:]]
    has_sizes, has_images = len(sizes_mm) == len(lesions), len(images) == len(lesions)
    for index, lesion in enumerate(lesions):
        lesion.is_plural &= not (has_sizes or has_images)
        lesion.size_mm = sizes_mm[index] if has_sizes else None
        lesion.images = [images[index]] if has_images else []
    if images and not has_images:
        first = lesions[0]
        lesions.append(
            Lesion(first.first, first.stop, Location(first.location.site), images=images)
        )
    return lesions
