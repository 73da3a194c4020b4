"""Converts a PET's stored values to SUV by body weight. A missing input is never guessed."""

import re
from collections.abc import Callable, Sequence
from operator import itemgetter
from statistics import fmean

from pydicom import Dataset

from dicomnode.dicom.values import get_code_value, get_first_item, get_float, get_items, get_string
from dicomnode.imaging import decay
from dicomnode.imaging.frames import SkippedImage, get_rescale, require_float
from dicomnode.imaging.tracers import get_radiopharmaceutical
from retrieval.errors import InputError

_PHILIPS_CREATOR, _PHILIPS_TO_SUV, _PHILIPS_TO_BQML = 0x70530010, 0x70531000, 0x70531009

# The mass in kg that each SUVType divides by, for a man and for a woman of w kg and h cm.
type _MassFormula = Callable[[float, float], float]
_MASS_FORMULAS: dict[str, tuple[_MassFormula, _MassFormula]] = {
    "LBM": (lambda w, h: 1.10 * w - 120 * (w / h) ** 2, lambda w, h: 1.07 * w - 148 * (w / h) ** 2),
    "LBMJAMES128": (
        lambda w, h: 1.10 * w - 128 * (w / h) ** 2,
        lambda w, h: 1.07 * w - 148 * (w / h) ** 2,
    ),
    "LBMJANMA": (
        lambda w, h: 9270 * w / (6680 + 216 * w / (h / 100) ** 2),
        lambda w, h: 9270 * w / (8780 + 244 * w / (h / 100) ** 2),
    ),
    "IBW": (lambda w, h: 48 + 1.06 * (h - 152), lambda w, h: 45.5 + 0.91 * (h - 152)),
}

# Enhanced PET names its units by a UCUM code. These are the same as Units and SUVType.
_CODED_UNITS = {
    "BQ/ML": ("BQML", ""),
    "G/ML{SUVBW}": ("GML", "BW"),
    "G/ML{SUVLBM}": ("GML", "LBM"),
    "G/ML{SUVLBM(JAMES128)}": ("GML", "LBMJAMES128"),
    "G/ML{SUVLBM(JANMA)}": ("GML", "LBMJANMA"),
    "G/ML{SUVIBW}": ("GML", "IBW"),
    "CM2/ML{SUVBSA}": ("CM2ML", "BSA"),
}
_UNITS_WITHOUT_SUV = ("CPS", "PROPCNTS", "PROPCPS", "1CM", "NONE")
_NAC_DESCRIPTION = re.compile(r"(?<![A-Z])(NAC|NO[NT]?[ _-]?(AC|ATT\w*)|UNCORR\w*)(?![A-Z])", re.I)


def read_pet_rescale(header: Dataset) -> tuple[float, float]:
    """Return the slope and intercept that give the image's own units.

    Raises SkippedImage for a PET without attenuation correction.
    """
    if _is_uncorrected(header):
        raise SkippedImage("a PET without attenuation correction")
    if mapping := _find_mapping(header):
        slope = require_float(mapping, "RealWorldValueSlope", 0, 1e12)
        return slope, require_float(mapping, "RealWorldValueIntercept", -1e12, 1e12)
    return get_rescale(header)


def compute_suv_factors(headers: Sequence[Dataset]) -> tuple[list[float], list[str]]:
    """Return the factor from each image's own units to SUVbw, and messages on how it was derived.

    Raises InputError if the headers do not determine an SUV.
    """
    notes: list[str] = []
    try:
        _check_consistency(headers)
        factors = _compute_factors(headers, notes)
    except InputError as error:
        raise InputError(f"{error}, so the PET has no SUV") from None
    if is_correction_unstated(headers[0]):
        notes.append("CorrectedImage is empty; going by its units, the PET is corrected")
    return factors, [f"SUV: {line}" for line in dict.fromkeys(notes)]


def is_correction_unstated(header: Dataset) -> bool:
    """Return whether a PET has neither CorrectedImage nor AttenuationCorrected."""
    return not (get_string(header, "CorrectedImage") or get_string(header, "AttenuationCorrected"))


def _is_uncorrected(header: Dataset) -> bool:
    corrections = get_string(header, "CorrectedImage").upper()
    stated = get_string(header, "AttenuationCorrected").upper()
    if stated == "NO" or (corrections and "ATTN" not in corrections):
        return True
    # Some scanners claim ATTN for every series, so without real units the description decides.
    is_uncertain = is_correction_unstated(header) or _get_units(header)[0] in _UNITS_WITHOUT_SUV
    return is_uncertain and bool(_NAC_DESCRIPTION.search(get_string(header, "SeriesDescription")))


def _get_unit_code(mapping: Dataset) -> str:
    """Return a mapping's UCUM code. Earlier editions of CID 85 put the annotation first."""
    code = get_code_value(get_first_item(mapping, "MeasurementUnitsCodeSequence"))
    return re.sub(r"^(\{SUV.*\})(.+)", r"\2\1", code.upper())


def _find_mapping(header: Dataset) -> Dataset | None:
    """Return the real world value mapping that stands in for Units or SUVType, if one does."""
    units = get_string(header, "Units").upper()
    if units and (units != "GML" or get_string(header, "SUVType")):
        return None
    candidates = [
        (coded[1] not in ("", "BW"), mapping)
        for mapping in get_items(header, "RealWorldValueMappingSequence")
        if (coded := _CODED_UNITS.get(_get_unit_code(mapping))) and units in ("", coded[0])
    ]
    # The other SUV types need the patient's height and sex, so they come last.
    return min(candidates, key=itemgetter(0))[1] if candidates else None


def _get_units(header: Dataset) -> tuple[str, str]:
    """Return Units and SUVType."""
    if mapping := _find_mapping(header):
        return _CODED_UNITS[_get_unit_code(mapping)]
    units = (get_string(header, "Units") or get_string(header, "RescaleType")).upper()
    suv_type = get_string(header, "SUVType").upper()
    if units == "GML" and not suv_type:  # which means SUVbw, unless a mapping names another type
        codes = map(_get_unit_code, get_items(header, "RealWorldValueMappingSequence"))
        suv_type = next((code for code in codes if "SUV" in code and code not in _CODED_UNITS), "")
    return units, suv_type


def _check_consistency(headers: Sequence[Dataset]) -> None:
    """The first image's attributes apply to the series, so the others must have the same."""
    readers: dict[str, Callable[[Dataset], object]] = {
        "Units": _get_units,
        "DecayCorrection": lambda header: get_string(header, "DecayCorrection"),
        "PatientWeight": lambda header: get_float(header, "PatientWeight"),
    }
    for keyword, read in readers.items():
        if len(set(map(read, headers))) > 1:
            raise InputError(f"{keyword} differs between the images")


def _compute_factors(headers: Sequence[Dataset], notes: list[str]) -> list[float]:
    first = headers[0]
    units, suv_type = _get_units(first)
    if units in ("GML", "CM2ML"):
        return [_compute_suvbw_factor(first, units, suv_type, notes)] * len(headers)
    may_have_suv_factor = units == "CNTS" and suv_type in ("", "BW")
    if may_have_suv_factor and (to_suv := _get_philips_factors(headers, _PHILIPS_TO_SUV)):
        notes.append("counts, scaled to SUVbw by Philips' factor (7053,1000)")
        return to_suv
    to_bqml = _compute_bqml_factors(headers, units, notes)
    weight_kg, dose_bq = _get_weight_kg(first, notes), _get_dose_bq(first, notes)
    dose_mbq = dose_bq / 1e6
    notes.append(f"from Bq/ml, with a weight of {weight_kg:g} kg and a dose of {dose_mbq:.1f} MBq")
    pairs = zip(to_bqml, decay.compute_dose_fractions(headers, notes), strict=True)
    return [factor * weight_kg * 1000 / (dose_bq * fraction) for factor, fraction in pairs]


def _compute_bqml_factors(headers: Sequence[Dataset], units: str, notes: list[str]) -> list[float]:
    if units == "BQML":
        return [1.0] * len(headers)
    if units == "CNTS":
        if not (to_bqml := _get_philips_factors(headers, _PHILIPS_TO_BQML)):
            raise InputError(
                "Units is CNTS, without Philips' factor (7053,1009), or (7053,1000) for SUVbw"
            )
        notes.append("counts, scaled to Bq/ml by Philips' factor (7053,1009)")
        return to_bqml
    if units in _UNITS_WITHOUT_SUV:
        raise InputError(f"Units is {units}")
    raise InputError("Units is missing or not a measure of activity")


def _get_philips_factors(headers: Sequence[Dataset], tag: int) -> list[float]:
    """Return a private factor of each image, if all have one. Anonymisers drop its creator."""
    creator = get_string(headers[0], _PHILIPS_CREATOR).upper()
    factors = [get_float(header, tag) or 0.0 for header in headers]
    is_philips = not creator or "PHILIPS" in creator
    return factors if is_philips and all(0 < factor < 1e12 for factor in factors) else []


def _compute_suvbw_factor(header: Dataset, units: str, suv_type: str, notes: list[str]) -> float:
    """Return the factor from `suv_type` to SUVbw."""
    if units == "GML" and suv_type in ("", "BW"):
        notes.append("stored as SUVbw")
        return 1.0
    if suv_type not in (_MASS_FORMULAS if units == "GML" else ("", "BSA")):
        raise InputError(f"SUVType is unknown, or does not fit Units {units}")
    weight_kg, height_cm = _get_weight_kg(header, notes), _get_height_cm(header, notes)
    notes.append(f"stored as SUV by {suv_type or 'BSA'}, and turned into SUVbw")
    if units == "CM2ML":
        return float(1000 * weight_kg / (71.84 * weight_kg**0.425 * height_cm**0.725))  # Du Bois
    male, female = _MASS_FORMULAS[suv_type]
    sex = get_string(header, "PatientSex").upper()
    if not (formulas := {"M": [male], "F": [female], "O": [male, female]}.get(sex)):
        raise InputError(f"PatientSex is missing, which SUVType {suv_type} depends on")
    mass_kg = fmean(formula(weight_kg, height_cm) for formula in formulas)
    if mass_kg <= 0:
        raise InputError(f"PatientWeight and PatientSize give no mass by {suv_type}")
    return weight_kg / mass_kg


def _get_weight_kg(header: Dataset, notes: list[str]) -> float:
    weight = require_float(header, "PatientWeight", 0.01, 1e6)
    if weight <= 1000:
        return weight
    notes.append(f"PatientWeight {weight:g} is read as grams")
    return weight / 1000


def _get_height_cm(header: Dataset, notes: list[str]) -> float:
    height = require_float(header, "PatientSize", 0.2, 300)
    if height <= 3:
        return height * 100
    if height < 90:  # feet or inches, perhaps
        raise InputError(f"PatientSize {height:g} is neither metres nor centimetres")
    notes.append(f"PatientSize {height:g} is read as centimetres")
    return height


def _get_dose_bq(header: Dataset, notes: list[str]) -> float:
    dose = require_float(get_radiopharmaceutical(header), "RadionuclideTotalDose", 0.1, 1e11)
    if dose < 30:  # as an adult's dose in mCi, and a small child's in MBq
        raise InputError(f"RadionuclideTotalDose {dose:g} may be mCi or MBq; it should be in Bq")
    if dose < 1e4:
        notes.append(f"RadionuclideTotalDose {dose:g} is read as MBq")
        return dose * 1e6
    if dose < 1e6:  # kBq, perhaps
        raise InputError(f"RadionuclideTotalDose {dose:g} is too low for Bq and too high for MBq")
    return dose
