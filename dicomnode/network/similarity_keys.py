"""The private keys of the similarity C-FIND."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite

from dicomnode.dicom.matching import is_universal
from dicomnode.dicom.provenance import derive_instance_uid
from dicomnode.models import Answer, Hit
from dicomnode.network.codec import FlatElement
from dicomnode.search.query import DEFAULT_COUNT, SimilarityQuery
from retrieval.errors import InputError
from retrieval.geometry import Box

GROUP = 0x0077
CREATOR = "DICOMNODE SIMILARITY 1"

SIMILARITY_KEYS = {  # by name: the element within the block, and its VR
    "SimilarTo": (0x01, "UI"),
    "Box": (0x02, "DS"),
    "Method": (0x03, "CS"),
    "Count": (0x04, "IS"),
    "SamePatient": (0x05, "CS"),
    "Label": (0x06, "LO"),
    "Site": (0x07, "LO"),
    "Unconfirmed": (0x08, "CS"),
    "KnownOutcome": (0x0A, "CS"),
    "Words": (0x0B, "LT"),
    "Rank": (0x10, "IS"),
    "Distance": (0x11, "DS"),
    "HitSeries": (0x12, "UI"),
    "HitBox": (0x13, "DS"),
    "HitKOSSeries": (0x14, "UI"),
    "HitKOSInstance": (0x15, "UI"),
    "AnswerStudy": (0x16, "UI"),
    "AnswerSeries": (0x17, "UI"),
    "AnswerKOSInstance": (0x18, "UI"),
    "CardSeries": (0x19, "UI"),
    "CardInstance": (0x1A, "UI"),
    "SummarySeries": (0x1B, "UI"),
    "SummaryInstance": (0x1C, "UI"),
    "Closeness": (0x20, "DS"),
    "Close": (0x21, "CS"),
    "CaseCode": (0x22, "SH"),
    "LabelSource": (0x23, "CS"),
    "HitSource": (0x24, "CS"),
    "HitConfirmed": (0x25, "CS"),
    "Outcome": (0x2A, "LO"),
    "OutcomeClass": (0x2B, "CS"),
    "OutcomeBasis": (0x2C, "CS"),
}
_ECHOED_KEYS = ("SimilarTo", "Box", "Count", "SamePatient", "Unconfirmed", "KnownOutcome", "Words")


@dataclass(frozen=True)
class SimilarityBlock:
    """The private block that a caller reserved, and the keys in it, by name."""

    number: int
    keys: Mapping[str, str]

    @property
    def has_query(self) -> bool:
        return bool(self.keys.get("SimilarTo"))

    def build_query(self, filters: Mapping[str, str]) -> SimilarityQuery:
        keys = {name: key for name, key in self.keys.items() if not is_universal(key)}
        if "\\" in self.keys["SimilarTo"]:
            raise InputError("SimilarTo must be one UID")
        return SimilarityQuery(
            self.keys["SimilarTo"],
            box=_parse_box(keys["Box"]) if "Box" in keys else None,
            method=keys.get("Method", ""),
            count=_parse_count(keys["Count"]) if "Count" in keys else DEFAULT_COUNT,
            same_patient=_parse_flag(keys, "SamePatient"),
            unconfirmed=_parse_flag(keys, "Unconfirmed"),
            known_outcome=_parse_flag(keys, "KnownOutcome"),
            words=keys.get("Words", ""),
            label=keys.get("Label", ""),
            keys=filters,
            site=keys.get("Site", ""),
        )

    def build_elements(self, answer: Answer, hit: Hit) -> list[FlatElement]:
        """Return the private part of a hit's response."""
        values = {name: self.keys[name] for name in _ECHOED_KEYS if name in self.keys}
        values |= _format_hit_values(answer, hit)
        if not hit.case.box and "HitBox" not in self.keys:
            del values["HitBox"]
        base_tag = GROUP << 16 | self.number << 8
        elements = [
            (base_tag | SIMILARITY_KEYS[name][0], SIMILARITY_KEYS[name][1], value)
            for name, value in values.items()
        ]
        return [(GROUP << 16 | self.number, "LO", CREATOR), *elements]


def find_similarity_block(private: Mapping[int, str]) -> SimilarityBlock | None:
    """Return the node's block among the `private` keys, by tag. Raises InputError if malformed."""
    group = {tag & 0xFFFF: text for tag, text in private.items() if tag >> 16 == GROUP}
    creators = {number: text.upper() for number, text in group.items() if number <= 0xFF}
    own_blocks = [number for number, creator in creators.items() if creator == CREATOR]
    used_blocks = {number >> 8 for number, text in group.items() if number > 0xFF and text}
    # Ignoring such keys would answer a query about one lesion with a list of all studies.
    if used_blocks - {number for number, creator in creators.items() if creator and own_blocks}:
        raise InputError(f"private creator {CREATOR} is missing")
    if len(own_blocks) > 1:
        raise InputError("the private creator reserves more than one block")
    if not own_blocks:
        return None
    numbers = {name: own_blocks[0] << 8 | element for name, (element, _) in SIMILARITY_KEYS.items()}
    keys = {name: group[number] for name, number in numbers.items() if number in group}
    return SimilarityBlock(own_blocks[0], keys)


def _format_hit_values(answer: Answer, hit: Hit) -> dict[str, str]:
    lesion = hit.case if hit.case.kind == "lesion" else None
    box, summary_series_uid = hit.case.box, answer.derive_series_uid("summary")
    return {
        "Method": answer.method.upper(),
        "Label": hit.label.text.replace("\\", "/")[:64] if hit.label else "",
        "Site": hit.case.site,
        "Rank": str(hit.rank),
        "Distance": _format_decimals(hit.distance),
        "HitSeries": hit.case.series_uid,
        "HitBox": _format_decimals(*box.low, *box.high) if box else "",
        "HitKOSSeries": hit.kos_series_uid,
        "HitKOSInstance": hit.kos_uid,
        "AnswerStudy": answer.query.study_uid,
        "AnswerSeries": answer.kos_series_uid,
        "AnswerKOSInstance": answer.kos_uid,
        "CardSeries": answer.card_series_uid,
        "CardInstance": hit.card_uid,
        "SummarySeries": summary_series_uid,
        "SummaryInstance": derive_instance_uid(summary_series_uid),
        "Closeness": "" if hit.closeness is None else _format_decimals(hit.closeness),
        "Close": {True: "YES", False: "NO", None: ""}[hit.is_close],
        "CaseCode": hit.case_code,
        "LabelSource": hit.label.source.upper() if hit.label else "",
        "HitSource": lesion.source.upper() if lesion else "",
        "HitConfirmed": ("YES" if lesion.confirmed else "NO") if lesion else "",
        "Outcome": hit.outcome.term.replace("\\", "/")[:64] if hit.outcome else "",
        "OutcomeClass": hit.outcome.outcome_class.upper() if hit.outcome else "",
        "OutcomeBasis": hit.outcome.basis.upper().replace("-", "_") if hit.outcome else "",
    }


def _format_decimals(*numbers: float) -> str:
    return "\\".join([f"{number:.9g}" for number in numbers])  # within a DS's 16 characters


def _parse_flag(keys: Mapping[str, str], name: str) -> bool:
    if (value := keys.get(name, "NO").upper()) not in ("YES", "NO"):
        raise InputError(f"{name} must be YES or NO")
    return value == "YES"


def _parse_box(key: str) -> Box:
    try:
        x0, y0, z0, x1, y1, z1 = numbers = [float(part) for part in key.split("\\")]
    except ValueError:
        raise InputError("Box must be six numbers: x, y, z low, then high") from None
    if not all(map(isfinite, numbers)):
        raise InputError("Box must be six finite numbers")
    return Box((x0, y0, z0), (x1, y1, z1))


def _parse_count(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        raise InputError("Count must be a whole number") from None
