"""Combines the anatomical phrases of a text into one site, side and lobe."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from dicomnode.reports.vocabulary import Vocabulary

LYMPH_NODE = "lymph node"

# Sites whose names also say where in or beside another organ a lesion lies.
_REGIONS = frozenset({"pleura", "mediastinum", "soft tissue", "peritoneum", "bile duct"})


class Location(NamedTuple):
    """Each part is "" where the text names none, or several."""

    site: str = ""
    side: str = ""
    lobe: str = ""

    def conflicts_with(self, other: Location) -> bool:
        return any(a and b and a != b for a, b in zip(self, other, strict=True))

    def complete_from(self, other: Location) -> Location:
        """Fill the unknown parts from `other`, unless that is another location."""
        if self.conflicts_with(other):
            return self
        return Location(*(a or b for a, b in zip(self, other, strict=True)))


def _split_key(key: str) -> Location:
    return Location(*key.removeprefix("?").split("/"))


def combine_locations(keys: Iterable[str]) -> Location:
    """Return the location that vocabulary keys describe together. The first organ is the site.

    A key that starts with ? applies only where the others do not contradict it.
    """
    return _combine_keys(tuple(dict.fromkeys(keys)))


@lru_cache(maxsize=4096)
def _combine_keys(keys: tuple[str, ...]) -> Location:
    parts = [_split_key(key) for key in keys if not key.startswith("?")]
    sides, lobes = {p.side for p in parts} - {""}, {p.lobe for p in parts} - {""}
    named = [p.site for p in parts if p.site]
    organs = [site for site in named if site not in _REGIONS]
    site = next(iter(organs or (["lung"] if lobes else named)), "")
    side = sides.pop() if len(sides) == 1 and "both" not in sides else ""
    lobe = lobes.pop() if len(lobes) == 1 and site == "lung" and "several" not in lobes else ""
    if lobe == "middle" and not sides:
        side = side or "right"
    location = Location(site, side, "" if (side, lobe) == ("left", "middle") else lobe)
    for key in keys:
        if key.startswith("?") and not lobes:
            location = location.complete_from(_split_key(key))
    return location


def parse_location(text: str, vocabulary: Vocabulary) -> Location:
    """Return the site, side and lobe that a short text such as "RUL" or "Kidney, left" names."""
    words = [
        {"l": "left", "r": "right"}.get(word, word) for word in vocabulary.tokenize(text).words
    ]
    keys = [p.value for p in vocabulary.anatomy.find_phrases(words) if p.category == "location"]
    return combine_locations(sorted(keys, key=lambda key: key != LYMPH_NODE))
