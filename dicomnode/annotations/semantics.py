"""Classifies a mark by its codes and name: lesion or not, finding, site, and reader or model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydicom import Dataset
from pydicom.sr.coding import snomed_mapping  # type: ignore[attr-defined]

from dicomnode.annotations import vocabulary
from dicomnode.annotations.model import Mark, MarkShape, MarkSource, MarkTarget
from dicomnode.annotations.vocabulary import identify_site, normalise_name
from dicomnode.dicom.values import get_first_item, get_items, get_string

type _Category = Literal["lesion", "node", "nodes", "organ", "anatomy", "aid", "nothing", "unknown"]

ANATOMY = "normal anatomy or a device, not a lesion"
AUXILIARY = "a margin, body outline, couch or other aid, not a lesion"
UNNAMED = "not typed, coded or named as a lesion"

_STANDARD_SCHEMES = {"SCT", "DCM", "NCIT", "RADLEX", "LN", "UMLS", "FMA", "I10", "I10C", "ICDO3"}
_SNOMED_RT_SCHEMES = {"SRT", "SNM3", "99SDM"}
# A SNOMED RT identifier begins with its position in the hierarchy. The first match wins.
_CATEGORY_BY_SNOMED_PREFIX: dict[str, _Category] = {
    "T-D0050": "nothing",  # tissue, which editors give to every new segment
    "T-C4": "node",
    "T-": "anatomy",
    "A-": "anatomy",  # physical objects
    "F-61002": "anatomy",  # substance
    "R-42018": "aid",  # spatial and relational concept
    "M-": "lesion",  # morphology
}
_SITE_BY_SNOMED_PREFIX = {"T-C4": "lymph node", "T-28": "lung", "T-62": "liver", "T-71": "kidney"}
_ANATOMY_CATEGORIES = {"123037004", "91723000", "260787004", "91720002", "105590001"}
_AUXILIARY_TYPES = {
    *("EXTERNAL", "SUPPORT", "FIXATION", "BOLUS", "MARKER", "ISOCENTER", "REGISTRATION"),
    *("DOSE_REGION", "DOSE_MEASUREMENT", "CONTROL", "AVOIDANCE", "CONTRAST_AGENT"),
}
_MARGIN_TYPES = {"PTV", "CTV", "ITV", "TREATED_VOLUME", "IRRAD_VOLUME"}

_CAD_CLASSES = {"1.2.840.10008.5.1.4.1.1.88.65", "1.2.840.10008.5.1.4.1.1.88.69"}  # chest, colon
_OBSERVER_TYPE, _ALGORITHM_NAME = "121005", "111001"
_PERSON_CONCEPTS = {"121006", "121008"}  # Person, Person Observer Name
_DEVICE_CONCEPTS = {"121007", "121012", "121013"}  # Device, Device Observer UID and Name
# The Device Observer UID in the reports of `dicomnode.synthetic`, which simulate a reader's.
_SIMULATED_READER_UID = "2.25.324920822275328087881774180593668945599"


@dataclass(frozen=True, slots=True)
class ConceptCode:
    """A coded concept, with SNOMED RT identifiers mapped to SNOMED CT. Empty where absent."""

    value: str = ""
    scheme: str = ""
    meaning: str = ""

    @property
    def is_standard(self) -> bool:
        return self.scheme in _STANDARD_SCHEMES or self.scheme in _SNOMED_RT_SCHEMES

    @property
    def snomed_rt_id(self) -> str:
        if self.scheme == "SCT":
            return snomed_mapping["SCT"].get(self.value, "")
        return self.value if self.scheme in _SNOMED_RT_SCHEMES else ""


def read_code(dataset: Dataset, keyword: str) -> ConceptCode:
    item = get_first_item(dataset, keyword)
    value = get_string(item, "CodeValue") or get_string(item, "LongCodeValue")
    scheme = get_string(item, "CodingSchemeDesignator").upper()
    if scheme in _SNOMED_RT_SCHEMES and value in snomed_mapping["SRT"]:
        value, scheme = snomed_mapping["SRT"][value], "SCT"
    return ConceptCode(value, scheme, get_string(item, "CodeMeaning"))


@dataclass(frozen=True, slots=True)
class MarkDescription:
    """All that an object states about one of its marks."""

    category: ConceptCode = ConceptCode()
    finding: ConceptCode = ConceptCode()
    site: ConceptCode = ConceptCode()
    name: str = ""  # as someone typed it
    is_normal: bool = False
    source: MarkSource = "reader"

    def get_measurement_skip_reason(self) -> str:
        """Return why a reader's drawing is not a lesion, or "". An undescribed one is a lesion."""
        coded, named = _classify_code(self.finding), _classify_name(self.name, is_prose=True)
        if coded == "lesion":
            return ""
        if "aid" in (coded, named):
            return AUXILIARY
        if self.is_normal or coded == "anatomy":
            return ANATOMY
        if named == "lesion":
            return ""
        is_on_vessel = vocabulary.CIRCULATION.search(normalise_name(self.site.meaning))
        is_node = {coded, named, _classify_code(self.site)} & {"node", "nodes"}
        is_anatomy = self._is_anatomy or named == "anatomy" or (is_on_vessel and not is_node)
        return ANATOMY if is_anatomy else ""

    def get_segment_skip_reason(self, *, among_organs: bool = False) -> str:
        """Return why a segment is not a lesion, or "". Its name or its type may make it one.

        An undescribed one is a lesion, unless it is `among_organs` in an atlas. A model's uncoded
        class with an unknown name is not, since most such classes are anatomy.
        """
        coded, named = _classify_code(self.finding), _classify_name(self.name)
        category = _classify_code(self.category)
        if "aid" in (coded, named, category):
            return AUXILIARY
        if "lesion" in (named, coded):
            return ""
        if category == "lesion" and coded != "anatomy":
            return ANATOMY if named == "anatomy" else ""
        if self._is_anatomy or {coded, named} & {"organ", "anatomy"}:
            return ANATOMY
        if {coded, named} & {"node", "nodes"}:
            return ""
        name = normalise_name(self.name)
        if coded == "nothing" and named == "unknown" and not vocabulary.DISEASE.search(name):
            if vocabulary.ATLAS_STRUCTURES.search(name):
                return ANATOMY
            if self.source == "model" and not vocabulary.MODEL_OUTPUT.search(name):
                return UNNAMED
        return UNNAMED if among_organs else ""

    def get_roi_skip_reason(self, interpreted_type: str, *, is_in_plan: bool = True) -> str:
        """Return why an ROI is not a lesion, or "". In a plan, an undescribed one is not."""
        is_tumour = bool(vocabulary.LESION.search(normalise_name(interpreted_type)))  # GTV, TUMOR
        named = _classify_name(self.name, is_tumour=is_tumour)
        is_gross = vocabulary.GROSS_TUMOUR.search(normalise_name(self.name))
        is_margin = interpreted_type in _MARGIN_TYPES and not is_gross
        if named == "aid" or interpreted_type in _AUXILIARY_TYPES or is_margin:
            return AUXILIARY
        coded = _classify_code(self.finding)
        if is_tumour or named in ("lesion", "node") or coded == "lesion":
            return ""
        if not (is_in_plan or interpreted_type) and named == coded == "nothing":
            return ""
        is_undescribed = named in ("nothing", "unknown") and interpreted_type != "ORGAN"
        return UNNAMED if is_undescribed else ANATOMY

    def get_organ(self) -> tuple[str, str]:
        """Return the site and the normalised names of a segment that is an organ, or two ""."""
        categories = {_classify_code(self.finding), _classify_name(self.name)}
        names = [name for name in (self.finding.meaning, self.name) if identify_site(name)]
        is_organ = names and all(_classify_name(name) == "organ" for name in names)
        if not is_organ or "lesion" in categories or self.get_segment_skip_reason() != ANATOMY:
            return "", ""
        return identify_site(*names), " ".join(map(normalise_name, names))

    def build_mark(
        self,
        target: MarkTarget,
        shapes: Sequence[MarkShape],
        tracking_uids: Sequence[str] = (),
        segment: int | None = None,
    ) -> Mark:
        finding, is_coded = self._get_finding()
        return Mark(
            target=target,
            tracking_uids=tuple(sorted(set(tracking_uids) - {""})),
            finding=finding[:64],
            site=self._get_site(),
            finding_is_coded=is_coded,
            shapes=tuple(shapes),
            segment=segment,
            source=self.source,
        )

    @property
    def _is_anatomy(self) -> bool:
        return self.category.value in _ANATOMY_CATEGORIES

    def _get_finding(self) -> tuple[str, bool]:
        if self.finding.meaning and _classify_code(self.finding) not in ("nothing", "anatomy"):
            return self.finding.meaning, self.finding.is_standard
        is_specific = _classify_name(self.name, is_prose=True) in ("lesion", "node", "nodes")
        return (self.name if is_specific else ""), False

    def _get_site(self) -> str:
        for prefix, site in _SITE_BY_SNOMED_PREFIX.items():
            if self.site.snomed_rt_id.startswith(prefix):
                return site
        if self.site.meaning:
            return identify_site(self.site.meaning)
        # "Metastasis from colon" names where a lesion came from, not where it is.
        names = (self.finding.meaning, self.name)
        return identify_site(*(re.split(r"(?i)\bfrom\b|metasta\w+ ", n)[0] for n in names))


def rank_finding(mark: Mark) -> tuple[bool, ...]:
    """Return a sort key: coded over free text, specific over "Lesion", and reader over model."""
    is_generic = vocabulary.GENERIC_FINDING.fullmatch(normalise_name(mark.finding))
    return bool(mark.finding), mark.finding_is_coded, not is_generic, mark.source == "reader"


def _classify_code(concept: ConceptCode) -> _Category:
    named = _classify_name(concept.meaning, is_prose=True)
    if not concept.is_standard:
        return named
    for prefix, category in _CATEGORY_BY_SNOMED_PREFIX.items():
        if concept.snomed_rt_id.startswith(prefix):
            is_diffuse = category == "lesion" and named == "anatomy"  # such as an effusion
            return "anatomy" if is_diffuse else category
    if named == "organ":  # "Liver" is anatomy, but "Pulmonary infarct" is not
        is_disease = concept.snomed_rt_id.startswith(("D", "F"))
        return "lesion" if is_disease else "anatomy"
    return named


def _classify_name(name: str, *, is_prose: bool = False, is_tumour: bool = False) -> _Category:
    """Classify a structure's name, or with `is_prose` a reader's text or a code's meaning."""
    name = normalise_name(name)
    is_located = is_prose and bool(identify_site(name) or vocabulary.LOCATION.search(name))
    if is_located:  # the "body" of the pancreas is no body outline
        name = " ".join(vocabulary.ORGAN_PART.sub("", name).split())
    matches = list(vocabulary.LESION.finditer(name))
    if is_prose:  # the noun comes last: a "non-neoplastic lesion" is one
        matches = matches[-1:] or list(vocabulary.DISEASE.finditer(name))
    lesion = matches[0] if matches else None
    is_derived = vocabulary.DERIVED.search(name) and not (is_prose and lesion)
    if is_derived or vocabulary.TREATMENT_VOLUME.search(name):
        return "aid"
    if lesion:
        before, gross = name[: lesion.start()], vocabulary.GROSS_TUMOUR.search(name)
        # "Lung-GTV" is the lung without its tumour, whereas "Lung-Met" is a metastasis.
        has_minus = re.search(r"- \w*$|\blungs\b" if gross else r"\blungs - $", before)
        is_organ_minus = has_minus and _classify_name(before) in ("organ", "anatomy")
        is_excluded = (is_organ_minus and not is_tumour) or vocabulary.NEGATION.search(before)
        is_margin = not is_prose and vocabulary.EXPANSION.search(name)
        is_margin = is_margin or (gross and vocabulary.DISTANCE.search(name))
        return "aid" if is_excluded or is_margin else "lesion"
    if vocabulary.EQUIPMENT.search(name):
        return "aid"
    if vocabulary.NODE.search(name):
        return "nodes" if vocabulary.SINGLE_NODE.sub("", name).strip(" -+") else "node"
    is_anatomy = vocabulary.CIRCULATION.search(name) or vocabulary.OTHER_ANATOMY.search(name)
    if is_anatomy and not (is_prose and vocabulary.PROXIMITY.search(name)):
        return "anatomy"
    if is_located or identify_site(name):
        return "organ"
    return "unknown" if vocabulary.PLACEHOLDER.sub("", name).strip(" -+") else "nothing"


def get_source(item: Dataset, keyword: str) -> MarkSource:
    """Return the source by the algorithm type in `keyword`. A reader guides a SEMIAUTOMATIC one."""
    return "model" if get_string(item, keyword).upper() == "AUTOMATIC" else "reader"


def find_document_source(document: Dataset) -> MarkSource | None:
    """Return the source that a report's header and root observer context state, if any."""
    if get_string(document, "SOPClassUID") in _CAD_CLASSES:
        return "model"
    authors = get_items(document, "AuthorObserverSequence")
    author_types = {get_string(author, "ObserverType") for author in authors}
    device: MarkSource | None = "model" if "DEV" in author_types else None
    return find_context_source(document, "reader" if "PSN" in author_types else device)


def find_context_source(container: Dataset, inherited: MarkSource | None) -> MarkSource | None:
    """Return the source that a container's observer context (TID 1002) states, or `inherited`.

    A person outranks a device beside them, which is their workstation. An algorithm counts only
    where no observer is stated, since it may just have measured a reader's region.
    """
    concepts = set()
    for child in get_items(container, "ContentSequence"):
        if get_string(child, "UID") == _SIMULATED_READER_UID:
            return "reader"
        name = read_code(child, "ConceptNameCodeSequence").value
        is_type = name == _OBSERVER_TYPE
        concepts.add(read_code(child, "ConceptCodeSequence").value if is_type else name)
    if concepts & _PERSON_CONCEPTS:
        return "reader"
    if concepts & _DEVICE_CONCEPTS:
        return "model"
    return inherited or ("model" if _ALGORITHM_NAME in concepts else None)
