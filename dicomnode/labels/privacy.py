"""Removes identifiers from a free-text label, so that another patient's study may show it.

A name has more spellings than its header's, so only known medical words are shown. Dropping an
unknown word might drop a negation, so one unknown word withholds the whole label.
"""

import re
import unicodedata

from dicomnode.reports.model import Report
from dicomnode.storage.catalogue import Study

_IDENTIFIER_PREFIXES = frozenset(
    "mr mrs ms miss patient pt name mrn id pid acc accession dob born".split()  # noqa: SIM905
)
"""Words that only introduce a name or an ID, and are removed with it."""

_MEDICAL_WORDS = frozenset(
    """
    a after and as at by due for from in is no non not of on or out over post pre prior the to vs
    with without consistent confirmed excluded favour favor follow followup likely negative positive
    possible probable proven rule ruled suspected suspicious unlikely unknown unchanged up evidence
    cm mm ml hu suv suvmax day days week weeks month months year years stage grade type class group
    category low intermediate high early late acute chronic primary secondary recurrent recurrence
    residual stable growing growth resolved resolving regression progression response partial
    complete new old small large giant multiple solitary single diffuse focal local distant mixed
    pure simple complex typical atypical normal abnormal well moderately poorly differentiated
    undifferentiated invasive minimally situ indeterminate incidental benign malignant malignancy
    cancer tumor tumour lesion lesions mass nodule nodules nodular node nodes lymph met mets cyst
    cysts cystic abscess scar scarring polyp plaque infarct infection infectious inflammation
    inflammatory organising organizing consolidation opacity ground glass solid subsolid semisolid
    part spiculated lobulated smooth round rounded cavitary cavity cavitating calcified
    calcification necrotic fatty fat sparing effusion oedema edema embolism thrombus haemorrhage
    hemorrhage aneurysm artefact artifact vessel vascular mucus plug reactive regenerative cell
    cells squamous clear acinar papillary lepidic mucinous ductal lobular neuroendocrine germ
    spindle fungal bacterial viral tb sarcoid amyloid radiation treated treatment therapy ablation
    biopsy resection resected surgery surgical histology pathology cytology diagnosis finding
    disease enhancing hypodense hyperdense hypervascular avid uptake fdg pet ct target origin
    mutation mutant left right bilateral upper middle lower central peripheral apical basal anterior
    posterior lobe segment lung lungs pulmonary pleura pleural subpleural hilum hilar mediastinum
    mediastinal chest wall liver hepatic biliary kidney renal adrenal pancreas pancreatic spleen
    splenic colon colorectal rectal rectum gastric stomach bowel oesophageal esophageal breast
    prostate ovary ovarian uterine cervical bladder thyroid thymic bone skin brain head neck soft
    tissue rul rml rll lul lll nsclc sclc lcnec ais mia aah ggo ggn hcc icc fnh rcc crc gist net
    dlbcl gtv nos egfr alk kras ros1 braf pd l1 rads synthetic
    kein keine nicht links rechts lunge leber zyste benigne maligne gutartig bosartig
    """.split()  # noqa: SIM905
)
_MEDICAL_WORD_PATTERN = re.compile(
    r"""
      [a-z]{3,}(omas?|omata|omatous|itis|osis|plasia|plasm|plastic|pathy|ectasis|ectomy|oid)
    | [a-z]*(carcin|karzin|sarcom|sarkom|metasta|adeno|granulom|hamartom|angiom|lymphom|melanom
            |pneumon|tubercul|tuberkul|bronch|hepato|cholangi|pulmon|fibro|emphysem|mycobact)[a-z]*
    | [ycpr]{0,2}(t([0-4x]|is)[a-d]?|n[0-3x][a-c]?|m[01x][a-c]?)+  # TNM
    | (i{1,3}|iv)[a-c]?[1-3]? | g[1-4] | [0-4][abcx]  # stage, grade, Lung-RADS
    | [a-z][0-9]{2} | [0-9]{1,3}(mm|cm)?  # an ICD-10 category; a size or a count
    """,
    re.VERBOSE,
)


WITHHELD = "Free text, shown by case code"
HIDDEN_UNTIL_REVEALED = "Free text, shown on reveal"

_ID_KEYWORDS = ("PatientID", "AccessionNumber", "StudyID", "PatientBirthDate", "StudyDate")
_MIN_SUBSTRING_LENGTH = 4  # a shorter name or ID counts only as a whole word
_WORD = re.compile(r"[^\W_]+")
_DATE_OR_NUMBER = re.compile(r"(?<![^\W_])(\d+([-./ ]\d+){2,}|\d{4,})(?![^\W_])")
_NAMED_DATE = re.compile(
    r"(?i)\b(\d\d?[ .-]*)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
    r"[ .-]*(\d\d?(st|nd|rd|th)?,? )?\d{4}\b"
)
_MASK = "[…]"
_DANGLING_PUNCTUATION = re.compile(
    r" ?[(\[][\s,;:.#^/-]*[)\]]|[,;:\s][\s,;:.#^/-]*(?=[,;:]|\.(?!\d)|$)"
)


def remove_identifiers(text: str, study: Study, is_term: bool) -> str:
    """Return `text` without the names, IDs and dates of `study`; "" if one might remain.

    `is_term` states that `text` is a code meaning or a term common at the site.
    """
    names = set(_WORD.findall(_fold_text(study.attributes.get("PatientName", ""))))
    ids = [value for key in _ID_KEYWORDS if len(value := study.attributes.get(key, "")) > 2]
    remainder = text
    for value in sorted(ids, key=len, reverse=True):
        remainder = re.sub(rf"(?i)(?<![^\W_]){re.escape(value)}(?![^\W_])", "", remainder)
    remainder = _DATE_OR_NUMBER.sub("", remainder)
    name_words = {word for word in _list_words(remainder) if word in names and len(word) > 1}
    if any(map(_is_medical_word, name_words)):  # Mrs Small, with small cell carcinoma
        return ""
    if name_words or remainder != text:
        omitted = name_words | _IDENTIFIER_PREFIXES
        remainder = _WORD.sub(lambda w: "" if _fold_text(w[0]) in omitted else w[0], remainder)
        remainder = " ".join(_DANGLING_PUNCTUATION.sub("", remainder).split()).strip(" ,;:.#^/-")
    parts = [part for part in (*names, *map(_fold_text, ids)) if len(part) >= _MIN_SUBSTRING_LENGTH]
    if any(part in _fold_text(remainder) for part in parts):
        return ""
    return remainder if is_term or all(map(_is_medical_word, _list_words(remainder))) else ""


def redact_text(text: str, study: Study) -> str:
    """Remove the names, IDs and dates of `study` from text that is displayed, and not filed.

    Unlike on a card, unknown words stay: the viewer may reveal the patient anyway.
    """
    return text and (remove_identifiers(text, study, is_term=True) or HIDDEN_UNTIL_REVEALED)


def redact_sentence(text: str, study: Study, report: Report) -> str:
    """Mask the names, IDs and dates in a report's sentence, for a viewer who may reveal them."""
    patient = report.patient
    ids = [study.attributes.get(keyword, "") for keyword in _ID_KEYWORDS]
    ids += (patient.patient_id, report.identifier, report.accession_number)
    ids += (*report.other_accession_numbers, *(other_id for other_id, _ in patient.other_ids))
    for value in sorted((value for value in ids if len(value) > 2), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![^\W_]){re.escape(value)}(?![^\W_])", _MASK, text)
    names = set(_list_words(f"{patient.name} {study.attributes.get('PatientName', '')}"))
    text = _WORD.sub(lambda w: _MASK if w[0][1:] and _fold_text(w[0]) in names else w[0], text)
    return _DATE_OR_NUMBER.sub(_MASK, _NAMED_DATE.sub(_MASK, text))


def _is_medical_word(word: str) -> bool:
    return word in _MEDICAL_WORDS or bool(_MEDICAL_WORD_PATTERN.fullmatch(word))


def _list_words(text: str) -> list[str]:
    return [_fold_text(word) for word in _WORD.findall(text)]


def _fold_text(text: str) -> str:
    """Return `text` in lower case and without accents."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(c for c in letters if not unicodedata.combining(c))
