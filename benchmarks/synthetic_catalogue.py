"""Fills a catalogue with synthetic patients, through the storage layer's own functions.

Describing a million lesions would take days, so no pixel is read and no report is parsed. A patient
has one to four scans, and one to four lesions at one site that are tracked through all of them.
Each study has a series, a case code and a radiology report that is linked to its lesions. One in
ten patients has a pathology report, and one in eight studies an unconfirmed detection.

Unlike a real one, a series lists a single released image. Every lesion is a sphere in one real
chest CT, which its card is drawn from.
"""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache, partial
from hashlib import sha256

import numpy as np
from msgspec.structs import replace

from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.models import LesionCase, LesionMeasurements, Outcome, PackedMask
from dicomnode.reports.model import Mention, Report, ReportPatient, Specimen
from dicomnode.reports.vocabulary import load_vocabulary
from dicomnode.reports.words import list_asserted_words
from dicomnode.storage import cases, catalogue, report_links, reports
from dicomnode.storage.case_codes import assign_case_code
from dicomnode.storage.cases import IndexedCase, StudyCaseIds
from dicomnode.storage.catalogue import Instance, Series, Study
from dicomnode.storage.eviction import EVICTED_TO
from dicomnode.storage.lesion_analyses import ANALYSIS_VERSION, LesionSeed
from dicomnode.storage.outcomes import LesionOutcome, set_study_outcomes
from dicomnode.storage.report_links import Extraction, Link
from dicomnode.storage.report_words import LesionWords, set_words
from dicomnode.storage.store import Store
from dicomnode.storage.study_results import DescribedCase, replace_cases
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import Track, set_study_tracks
from dicomnode.storage.user_labels import CaseLocator, set_diagnosis
from retrieval import Box, Volume

LESIONS_PER_PATIENT = 6.25  # on average over any 16 consecutive patients
LABELS = {"Carcinoid": 10_006, "Hamartoma": 101, "Adenocarcinoma": 3}  # of one in so many patients
SITES = ("lung", "liver", "lung", "", "lung", "kidney")  # by patient, so an even one has the lung

_CT_CLASS, _JPEG_LS = "1.2.840.10008.5.1.4.1.1.2", "1.2.840.10008.1.2.4.80"
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_MARGINS = ("spiculated", "smooth", "lobulated", "calcified", "cavitating")
_SENTENCES = (
    "Axial images were acquired from the thoracic inlet through the upper abdomen.",
    "Intravenous contrast was given, and coronal reformats were reviewed.",
    "The heart is normal in size, with mild coronary calcification.",
    "The central airways are patent.",
    "There is moderate centrilobular emphysema.",
    "Dependent atelectasis is present at both bases.",
    "Degenerative changes are seen in the thoracic spine.",
    "A small hiatal hernia is noted.",
    "The thyroid gland is heterogeneous.",
    "Scattered subcentimetre mediastinal nodes appear reactive.",
    "Follow-up imaging is recommended in six months.",
    "Trace pericardial fluid is within physiological limits.",
)
_PATHOLOGY = (
    Outcome("Adenocarcinoma", "malignant", "pathology", "8140/3"),
    Outcome("Squamous cell carcinoma", "malignant", "pathology", "8070/3"),
    Outcome("Granuloma", "benign", "pathology"),
)
_FOLLOW_UP = Outcome("Grew", "indeterminate", "follow-up")


def get_study_uid(patient_number: int, scan_number: int = 0) -> str:
    return _derive_uid(f"study {patient_number} {scan_number}")


def get_patient_id(patient_number: int) -> str:
    return f"SYN-{patient_number:07}"


def get_accession_number(patient_number: int, scan_number: int = 0) -> str:
    return f"A{patient_number:07}{scan_number}"


def _derive_uid(name: str) -> str:
    return f"2.25.{int.from_bytes(sha256(name.encode()).digest()[:16])}"


@cache
def _list_words(sentence: str) -> set[str]:
    return list_asserted_words(sentence, load_vocabulary())


@dataclass(frozen=True)
class _Patient:
    number: int
    identity: ReportPatient
    lesions: list[LesionCase]
    rng: random.Random


class CatalogueWriter:
    def __init__(self, store: Store, stack: Stack, boxes: Sequence[Box]) -> None:
        self._store, self._vocabulary_version = store, load_vocabulary().version
        self._lesions = [_create_lesion(stack, box, index) for index, box in enumerate(boxes)]
        self._words_by_study: dict[str, dict[int, LesionWords]] = {}

    def add_patients(self, txn: Txn, patient_numbers: Iterable[int]) -> None:
        """A patient's data depends only on their number."""
        reports.set_vocabulary(txn, "version", self._vocabulary_version)
        for number in patient_numbers:
            self._add_patient(txn, number)
        set_words(txn, self._words_by_study)
        self._words_by_study.clear()

    def _add_patient(self, txn: Txn, number: int) -> None:
        rng, site = random.Random(number), SITES[number % len(SITES)]
        name = "^".join("".join(rng.choices(_SYLLABLES, k=k)).title() for k in (4, 3))
        birth_date = f"{date(1930, 1, 1) + timedelta(rng.randrange(20_000)):%Y%m%d}"
        identity = ReportPatient(get_patient_id(number), "SYN", name, birth_date, rng.choice("FM"))
        lesions = [replace(x, site=site) for x in rng.sample(self._lesions, number // 4 % 4 + 1)]
        patient = _Patient(number, identity, lesions, rng)
        first_day = date(2010, 1, 1) + timedelta(rng.randrange(4000))
        days = [f"{first_day + timedelta(200 * scan):%Y%m%d}" for scan in range(number % 4 + 1)]
        studies = [self._add_study(txn, patient, scan, day) for scan, day in enumerate(days)]
        outcome = rng.choice(_PATHOLOGY) if rng.random() < 0.1 else None
        if outcome:
            specimen = Specimen(outcome.term, outcome.outcome_class, site=site, text=outcome.term)
            text, entry = f"Biopsy: {outcome.term}.", studies[-1][0]
            report = Report("pathology", identity, f"S{number}", "final", text, date=days[-1])
            self._add_report(txn, report, Extraction("", specimens=(specimen,)), [entry])
        elif len(studies) > 1 and rng.random() < 0.2:
            outcome = _FOLLOW_UP
        label = next((text for text, every in LABELS.items() if number % every == 0), "")
        tracks = [Track((tuple(e.id for e in scans),)) for scans in zip(*studies, strict=True)]
        for entry, *_ in studies:
            uid = entry.case.study_uid
            if len(studies) > 1:
                set_study_tracks(txn, uid, tracks)
            if outcome:
                set_study_outcomes(txn, uid, [LesionOutcome(entry.id, outcome)])
            if label:
                set_diagnosis(txn, CaseLocator(uid), label)

    def _add_study(self, txn: Txn, patient: _Patient, scan: int, day: str) -> list[IndexedCase]:
        """Return its confirmed lesions."""
        uid, rng = get_study_uid(patient.number, scan), patient.rng
        attributes = patient.identity.attributes | {
            "StudyInstanceUID": uid,
            "StudyDate": day,
            "StudyTime": f"{rng.randrange(24):02}{rng.randrange(60):02}{rng.randrange(60):02}",
            "AccessionNumber": get_accession_number(patient.number, scan),
            "StudyID": str(rng.randrange(10**6)),
            "StudyDescription": rng.choice(("CT chest", "CT chest and abdomen with contrast")),
            "ReferringPhysicianName": "".join(rng.choices(_SYLLABLES, k=2)),
            "InstitutionName": "Synthetic",
        }
        series_uid, instance_uid = _derive_uid(f"series {uid}"), _derive_uid(f"image {uid}")
        series = Series(series_uid, uid, {"SeriesInstanceUID": series_uid, "Modality": "CT"})
        image = Instance(instance_uid, _CT_CLASS, series_uid, uid, _JPEG_LS, "", 0, "", "PACS", {})
        catalogue.put_instance(txn, image, series, Study(uid, attributes, from_images=True))
        catalogue.pack_instances(txn, series_uid, [image], ())
        EVICTED_TO.put(txn, series_uid, "PACS")
        assign_case_code(self._store, txn, uid)

        entries = [
            IndexedCase(
                replace(lesion, study_uid=uid),
                f"{patient.number} {scan} {index}",
                (_derive_uid(f"track {patient.number} {index}"),),
                finding="Nodule" if lesion.site == "lung" else "Mass",
            )
            for index, lesion in enumerate(patient.lesions)
        ]
        count = len(entries)
        if rng.random() < 1 / 8:
            fields = {"source": "detector", "confirmed": False, "score": rng.uniform(0.5, 1)}
            case = replace(rng.choice(self._lesions), study_uid=uid, site="lung", **fields)
            seed = LesionSeed((case.centre,), case.box)
            entries.append(IndexedCase(case, f"{patient.number} {scan}", seed=seed))
        ids = replace_cases(txn, {}, (), [DescribedCase(entry, {}) for entry in entries])
        case_ids = StudyCaseIds(ids[:count], detections=ids[count:])
        cases.put_study_case_ids(txn, uid, replace(case_ids, analysis_version=ANALYSIS_VERSION))
        entries = [replace(e, id=i) for e, i in zip(entries[:count], ids, strict=False)]
        self._add_radiology(txn, patient, attributes, entries)
        return entries

    def _add_radiology(
        self, txn: Txn, patient: _Patient, attributes: dict[str, str], entries: list[IndexedCase]
    ) -> None:
        """One report in twenty has a further mention, which is left to review."""
        rng, day = patient.rng, attributes["StudyDate"]
        sentences, rare_word = rng.sample(_SENTENCES, 7), "".join(rng.choices(_SYLLABLES, k=2))
        text, mentions = f"{' '.join(sentences)} {rare_word}.", []
        for lesion in [*patient.lesions, *patient.lesions[: rng.random() < 0.05]]:
            size_mm, lobe = round(lesion.long_axis_mm), rng.choice(("upper", "lower"))
            sentence = f"A {size_mm} mm {rng.choice(_MARGINS)} nodule in the right {lobe} lobe."
            start, text = len(text) + 1, f"{text} {sentence}"
            mentions.append(Mention(sentence, start, len(text), "nodule", size_mm, lesion.site))
        number = attributes["AccessionNumber"]
        report = Report("radiology", patient.identity, number, "final", text, number, date=day)
        report_ids = (self._add_report(txn, report, Extraction("", tuple(mentions)), entries),)
        context = {rare_word}.union(*map(_list_words, sentences))
        self._words_by_study[attributes["StudyInstanceUID"]] = {
            entry.id: LesionWords(
                report_ids, day, "", partial(tuple, (_list_words(mention.sentence), context))
            )
            for entry, mention in zip(entries, mentions, strict=False)
        }

    def _add_report(
        self, txn: Txn, report: Report, extraction: Extraction, entries: list[IndexedCase]
    ) -> int:
        """Link the findings of `extraction` to `entries`, in order, and return the report's ID."""
        report_id, uids = reports.allocate_report_id(txn), (entries[0].case.study_uid,)
        reports.put_report(txn, reports.StoredReport(report_id, report, "RIS"))
        extraction = replace(extraction, version=self._vocabulary_version)
        report_links.put_extraction(txn, report_id, extraction)
        findings = [(m, None) for m in extraction.mentions]
        findings += [(None, specimen) for specimen in extraction.specimens]
        links = [Link(report_id, str(n), *pair, study_uids=uids) for n, pair in enumerate(findings)]
        for index, entry in enumerate(entries):
            locator = CaseLocator.from_case(entry.case)
            links[index] = replace(links[index], state="linked", locator=locator, case_id=entry.id)
        report_links.put_links(txn, report_id, links)
        return report_id


def _create_lesion(stack: Stack, box: Box, index: int) -> LesionCase:
    width_mm, affine = box.widths[0], np.eye(4)
    affine[:3, 3], offsets = box.low, np.indices([round(width_mm)] * 3) - width_mm / 2
    sphere = Volume(np.linalg.norm(offsets, axis=0) <= width_mm / 2, affine)
    density = ("solid", "solid", "part-solid", "ground-glass")[index % 4]
    return LesionCase(
        *("", stack.series_uid, 0, box.centre, layout.find_images_in_box(stack, box)[:3], box),
        measurements=LesionMeasurements(
            width_mm, width_mm, float(sphere.voxels.sum()), 0, density=density
        ),
        outline=PackedMask.from_volume(sphere),
    )
