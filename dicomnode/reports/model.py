"""The types that report readers and extractors return. In each, an empty value means unknown.

They may be stored by field name: never rename a field, and add one only with a default.
"""

from dataclasses import dataclass, field
from typing import Literal

type ReportKind = Literal["radiology", "pathology"]
type ReportStatus = Literal["preliminary", "final", "corrected", "addendum", "cancelled"]
type OutcomeClass = Literal["malignant", "benign", "indeterminate"]


@dataclass(frozen=True, slots=True)
class ReportPatient:
    """A patient as a message names them, with values in DICOM's formats."""

    patient_id: str = ""
    issuer: str = ""
    name: str = ""  # Family^Given
    birth_date: str = ""  # YYYYMMDD
    sex: str = ""  # "F" or "M"
    other_ids: tuple[tuple[str, str], ...] = ()  # further (ID, issuer) pairs

    @property
    def attributes(self) -> dict[str, str]:
        """The values by DICOM keyword, for `PatientIdentity.from_attributes`."""
        return {
            "PatientID": self.patient_id,
            "IssuerOfPatientID": self.issuer,
            "PatientName": self.name,
            "PatientBirthDate": self.birth_date,
            "PatientSex": self.sex,
        }


@dataclass(frozen=True, slots=True)
class Report:
    """One version of a report.

    Versions share `kind`, patient and `identifier`, and `issued` orders them. An "addendum" holds
    only the added text, so it supplements its predecessor; any other status replaces it.
    """

    kind: ReportKind
    patient: ReportPatient
    identifier: str  # never empty
    status: ReportStatus
    text: str  # empty only if cancelled
    accession_number: str = ""
    other_accession_numbers: tuple[str, ...] = ()  # order numbers that may be the accession number
    study_uid: str = ""
    date: str = ""  # YYYYMMDD, of the examination or the specimen's collection
    issued: str = ""  # YYYYMMDDHHMMSS, when this version was written
    title: str = ""  # the procedure's name
    specimen_source: str = ""  # a pathology report's site, where a field states it
    replaces: tuple[str, ...] = ()  # identifiers of reports that this one supersedes
    is_confidential: bool = False  # the message restricts the use of its patient's data


@dataclass(frozen=True, slots=True)
class PatientMerge:
    """An ADT merge or change of identifier: the data of `former` now belongs to `current`."""

    former: ReportPatient
    current: ReportPatient


@dataclass(slots=True)
class ReportBatch:
    """What one message or file holds. Each entry of `skipped` is a cause, with no patient data."""

    reports: list[Report] = field(default_factory=list)
    merges: list[PatientMerge] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class CitedImage:
    """SeriesNumber and image number as a report cites them. A range ends at `last_image`."""

    series: int | None
    image: int
    last_image: int | None = None


@dataclass(frozen=True, slots=True)
class Mention:
    """A lesion that a radiology report asserts in the current study.

    `site` has the names of `LesionCase.site`, and `sentence` is `text[start:end]` on one line.
    """

    sentence: str
    start: int
    end: int
    finding: str = ""  # such as "nodule" or "mass"; empty in a language with no vocabulary
    size_mm: float | None = None  # the largest stated diameter
    site: str = ""
    side: str = ""  # "left" or "right"
    lobe: str = ""  # "upper", "middle" or "lower", in lung
    density: str = ""  # "solid", "part-solid" or "ground-glass"
    images: tuple[CitedImage, ...] = ()  # of the current study only
    prior_size_mm: float | None = None
    is_multiple: bool = False  # it describes several lesions and singles out none


@dataclass(frozen=True, slots=True)
class Specimen:
    """One specimen's final diagnosis. `term` is from the vocabulary, so it identifies nobody."""

    term: str
    outcome_class: OutcomeClass
    morphology: str = ""  # ICD-O-3, such as "8140/3"
    site: str = ""  # where the specimen was taken, also for a metastasis
    side: str = ""
    lobe: str = ""
    is_metastasis: bool = False
    is_ancillary: bool = False  # a margin, or a lymph node or other tissue beside the main specimen
    label: str = ""  # such as "A" or "2"
    text: str = ""  # the report's words, which may identify the patient
    size_mm: float | None = None  # the first size after a malignant diagnosis
