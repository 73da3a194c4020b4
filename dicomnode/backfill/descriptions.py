"""What descriptions and BodyPartExamined say of a CT. Any other text is decided by its images."""

import re
import unicodedata
from typing import Literal

type BodyRegion = Literal["chest", "adjacent", "distant", "unknown"]
"""adjacent: a scan of it may continue through the chest."""


def _compile_terms(stems: str, words: str) -> re.Pattern[str]:
    """A stem matches anywhere, as in a compound, and a word only as a whole."""
    whole_words = rf"(?<![^\W\d_])({'|'.join(words.split())})(?![^\W\d_])"
    return re.compile("|".join([*stems.split(), whole_words]))


_PATTERNS: dict[BodyRegion, re.Pattern[str]] = {
    "chest": _compile_terms(
        "chest thora thrx torax torac torak lung pulm polmon poumon pluc plic klatk hrudn mellkas "
        "keuhko akciger mediastin whole.?body ganzk corps.?entier trauma "
        "грудн легк огк θωρακ 胸 肺 흉부",
        "thx long longen cap tap tab ctpa hrct ldct pe body rumpf stam torso",
    ),
    "adjacent": _compile_terms(
        "abdom addom liver leber hepat kidney renal pancrea pankrea urogra brzuch bauch "
        "neck spine rachis wirbels брюш 腹 복부",
        "abd buik foie higado fegato hals cou cuello collo hws lws",
    ),
    "distant": _compile_terms(
        "brain skull crani crane cereb encef enceph schadel schaedel schedel hersen cabeza cabeca "
        "sinus orbit mandib maxill dental extremit ankle wrist elbow pelvi becken bekken "
        "голов 头 頭 두부",
        "head kopf cct nnh tete hoofd glowy knee knie genou rodilla ginocchio foot fuss hand hip",
    ),
}
_NON_AXIAL_PATTERN = _compile_terms(
    "scout topogra localizer surview scanogra coronal koronar sagit", "cor sag mip minip vrt"
)


def _normalise_text(text: str) -> str:
    decomposed = unicodedata.normalize("NFD", text.casefold().replace("ł", "l"))
    return unicodedata.normalize(
        "NFC", "".join(c for c in decomposed if not unicodedata.combining(c))
    )


def find_body_region(*texts: str) -> BodyRegion:
    """Return the region nearest the chest that any of `texts` names."""
    text = _normalise_text(" ".join(texts))
    return next((region for region, terms in _PATTERNS.items() if terms.search(text)), "unknown")


def is_described_as_non_axial(description: str) -> bool:
    return bool(_NON_AXIAL_PATTERN.search(_normalise_text(description)))
