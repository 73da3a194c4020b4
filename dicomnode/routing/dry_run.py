"""Reports how the rules would treat a file, for `try-rules`. Nothing is stored or sent."""

from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset

from dicomnode.annotations.reader import read_annotation
from dicomnode.dicom.files import read_dicom_file
from dicomnode.dicom.provenance import is_answer_object
from dicomnode.dicom.sop_classes import ANNOTATION_CLASSES
from dicomnode.dicom.values import get_string
from dicomnode.imaging.tracers import identify_tracer
from dicomnode.routing import rules
from dicomnode.settings import Settings
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.migrations import open_store
from retrieval.errors import InputError
from retrieval.paths import exists


@dataclass(frozen=True)
class RuleOutcome:
    rule: int
    send_to: str
    matches: bool
    sends: bool
    text: str


@dataclass(frozen=True)
class DryRunReport:
    file: str
    holds: str
    rules: list[RuleOutcome]


def try_rules(settings: Settings, path: Path, sender: str = "") -> DryRunReport:
    """Match the file at `path`, as if AE title `sender` sent it. May raise InputError."""
    header = _read_header(path)
    description, is_trigger = _classify_instance(header)
    study = _get_study_attributes(settings, header)
    attributes = rules.collect_attributes(settings.rules, header, sender, study)
    matching_rules, outcomes = rules.select_rules(settings.rules, attributes), []
    for number, rule in enumerate(settings.rules, start=1):
        if mismatches := rules.list_mismatches(rule, attributes):
            texts = (f"{key} is {attributes[key]!r}, not {rule.when[key]!r}" for key in mismatches)
            reason = "; ".join(texts)
        elif number not in matching_rules:
            reason = f"an earlier rule already sends to {rule.send_to}"
        elif not is_trigger:
            reason = "it matches, but there is nothing to answer"
        elif rule.shadow:
            reason = "shadow mode files nothing; it matches, and `dicomnode outbox` would list it"
        else:
            reason = f"each answer would go to {rule.send_to}, with up to {rule.count} cards"
        sends = is_trigger and number in matching_rules and not rule.shadow
        outcomes.append(RuleOutcome(number, rule.send_to, not mismatches, sends, reason))
    return DryRunReport(str(path), description, outcomes)


def _read_header(path: Path) -> Dataset:
    try:
        header = read_dicom_file(path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if not get_string(header, "SOPClassUID"):
        raise InputError(f"{path} is not a DICOM object")
    return header


def _classify_instance(header: Dataset) -> tuple[str, bool]:
    """Return a description of the instance, and whether it can trigger an answer."""
    if is_answer_object(header):
        return "a part of an answer, which starts nothing", False
    if get_string(header, "SOPClassUID") in ANNOTATION_CLASSES:
        annotation = read_annotation(header)
        details = "".join(f"; {diagnostic.text}" for diagnostic in annotation.notes)
        return f"marks: {len(annotation.marks)}{details}", bool(annotation.marks)
    if get_string(header, "Modality") != "PT":
        return "neither a mark nor a PET image, so it starts no answer", False
    if identify_tracer(header) not in rules.SUPPORTED_TRACERS:
        return "a PET image of another tracer than FDG", False
    return "a PET image, answered once its CT is there if the chest has a focus", True


def _get_study_attributes(settings: Settings, header: Dataset) -> dict[str, str]:
    if not exists(settings.data):
        return {}
    with open_store(settings.data) as store, store.read() as txn:
        study = STUDIES.get(txn, get_string(header, "StudyInstanceUID"))
    return study.attributes if study else {}
