"""Normalises the name of a PET's tracer, so that only scans with the same one are compared."""

import re

from pydicom import Dataset

from dicomnode.dicom.values import get_code_value, get_first_item, get_float, get_string

_FDG_CODES = {"C-B1031", "35321007", "Y-X1743"}  # SNOMED RT, SNOMED CT and GE's own
# Matched against the name in capitals, without spaces or punctuation.
_PATTERN_BY_TRACER = {
    "FDG": r"FDG|D[EÉ]S?OX[YI]D?GL[UY][CK]OS|FLUORO?D?GLUCOS|GLUCOTRACE|GLUSCAN|EFDEGE",
    "PSMA": r"PSMA|DCFPYL|PIFLUFOLASTAT|GOZETOTIDE|FLOTUFOLASTAT|PYLARIFY",
    "DOTATATE": r"DOTA.*TATE",
    "DOTATOC": r"DOTA.*TOC|EDOTREOTIDE",
    "NAF": r"^(18F|F18)?NAF|SODIUMFLUORIDE",
    "FLT": r"^(18F|F18)?FLT|FLUOROTHYMIDINE",
    "CHOLINE": r"CHOLIN",
    "FLUCICLOVINE": r"FLUCICLOVIN|FACBC|AXUMIN",
    "FAPI": r"FAPI",
    "FDOPA": r"DOPA",
    "FMISO": r"MISO",
    "AMYLOID": r"FLORBETA|FLUTEMETAMOL",
}
_FLUORINE_HALF_LIFE_S = (6300, 6900)
_UNNAMED = r"|UNKNOWN|NONE|OTHER|NA|SOLUTION|ANONYMI[SZ]ED|ANONYMOUS|REMOVED|(18)?F(LUORINE)?(18)?"


def get_radiopharmaceutical(header: Dataset) -> Dataset:
    """Return the first item of RadiopharmaceuticalInformationSequence."""
    return get_first_item(header, "RadiopharmaceuticalInformationSequence")


def identify_tracer(header: Dataset) -> str:
    """Return the tracer's name, such as "FDG", or "OTHER"; empty if the header does not state it.

    It is never the header's own text, which may hold a batch or a date and is shown on cards.
    """
    drug = get_radiopharmaceutical(header)
    code = get_first_item(drug, "RadiopharmaceuticalCodeSequence")
    if get_code_value(code).upper() in _FDG_CODES:
        return "FDG"
    raw_names = get_string(code, "CodeMeaning"), get_string(drug, "Radiopharmaceutical")
    names = [re.sub(r"[\W_]", "", name.upper())[:64] for name in raw_names]
    for name in names:
        for tracer, pattern in _PATTERN_BY_TRACER.items():
            if re.search(pattern, name):
                return tracer
    low_s, high_s = _FLUORINE_HALF_LIFE_S
    may_be_fdg = low_s <= (get_float(drug, "RadionuclideHalfLife") or low_s) <= high_s
    nuclide = get_string(get_first_item(drug, "RadionuclideCodeSequence"), "CodeMeaning")
    may_be_fdg &= set(re.findall(r"\d+", nuclide)) <= {"18"}
    is_unnamed = all(re.fullmatch(_UNNAMED, name) for name in names)
    return "" if may_be_fdg and is_unnamed else "OTHER"
