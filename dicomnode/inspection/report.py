"""The result of an inspection, and its JSON form."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dicomnode.annotations.model import MarkedLesion
from dicomnode.dicom.files import DicomFile
from dicomnode.imaging import layout
from dicomnode.imaging.model import Diagnostic, Stack
from dicomnode.imaging.pairing import PetCtPair
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.models import LesionCase
from dicomnode.search.lesions import serialise_lesion_values


@dataclass(frozen=True)
class InspectedVolume:
    stack: Stack
    description: str
    minimum: float | None  # None where no slice could be decoded
    maximum: float | None


@dataclass
class InspectionReport:
    files: dict[str, DicomFile]  # by SOP Instance UID
    notes: list[Diagnostic]
    volumes: list[InspectedVolume] = field(default_factory=list)
    pairs: list[PetCtPair] = field(default_factory=list)
    lesions: list[tuple[Stack, MarkedLesion]] = field(default_factory=list)
    quarantined: dict[str, str] = field(default_factory=dict)  # the reason, by UID
    reports: list[dict[str, object]] = field(default_factory=list)  # radiology and pathology
    detections: list[tuple[Stack, LesionCase]] | None = None  # None unless they were requested

    def create_reader(self, uids: Iterable[str]) -> InstanceReader:
        paths = {uid: str(self.files[uid].path) for uid in uids}
        return InstanceReader(Path(), paths, self.quarantined)

    def create_stack_reader(self, *stacks: Stack) -> InstanceReader:
        return self.create_reader(item.image.sop_instance_uid for s in stacks for item in s.slices)

    def format_notes(self, problem: bool) -> list[str]:
        """Return the problems or the other notes, each naming its file or series."""
        return [
            f"{self.files[note.uid].path if note.uid in self.files else note.uid}: {note.text}"
            for note in dict.fromkeys(self.notes)
            if note.problem == problem
        ]

    def to_json(self) -> dict[str, object]:
        detections = [_serialise_detection(case) for _, case in self.detections or ()]
        return {
            "volumes": [_serialise_volume(volume) for volume in self.volumes],
            "pairs": [_serialise_pair(item) for item in self.pairs],
            "lesions": [_serialise_lesion(*item) for item in self.lesions],
            **({} if self.detections is None else {"detections": detections}),
            "reports": self.reports,
            "notes": self.format_notes(problem=False),
            "problems": self.format_notes(problem=True),
        }


def _serialise_volume(volume: InspectedVolume) -> dict[str, object]:
    stack = volume.stack
    return {
        "modality": stack.modality,
        "shape": [len(stack.slices), stack.rows, stack.columns],
        "spacing_mm": [round(layout.compute_step_mm(stack), 4), *stack.pixel_spacing],
        "min": volume.minimum,
        "max": volume.maximum,
        "units": "HU" if stack.modality == "CT" else "SUVbw",
        "tracer": stack.tracer,
        "description": volume.description,
        "study": stack.study_uid,
        "series": stack.series_uid,
        "phase": stack.phase,
    }


def _serialise_pair(pair: PetCtPair) -> dict[str, object]:
    ct, pet = pair.ct, pair.pet
    return {
        "study": ct.study_uid,
        "ct_series": ct.series_uid,
        "ct_phase": ct.phase,
        "pet_series": pet.series_uid,
        "pet_phase": pet.phase,
    }


def _serialise_detection(case: LesionCase) -> dict[str, object]:
    return {
        **serialise_lesion_values(case),
        "study": case.study_uid,
        "series": case.series_uid,
        "phase": case.phase,
    }


def _serialise_lesion(stack: Stack, lesion: MarkedLesion) -> dict[str, object]:
    return {
        "box": [round(mm, 3) for mm in (*lesion.box.low, *lesion.box.high)],
        "finding": lesion.finding,
        "finding_source": lesion.finding_source if lesion.finding else None,
        "source": lesion.source,
        "site": lesion.site,
        "study": stack.study_uid,
        "series": lesion.series_uid,
        "phase": lesion.phase,
        "annotations": list(lesion.annotation_uids),
        "tracking_uids": list(lesion.tracking_uids),
    }
