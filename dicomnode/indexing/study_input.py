"""Everything stored of a study, in the form that is sent to a worker."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass

from dicomnode.annotations.model import Annotation, OrganMask
from dicomnode.dicom.sop_classes import IMAGE_CLASSES, MODALITY_BY_SOP_CLASS
from dicomnode.imaging.model import SeriesAssembly
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.storage.annotation_index import list_study_annotations, list_study_organs
from dicomnode.storage.cases import ASSEMBLED_SERIES, CaseKey, get_indexed_case, get_study_case_ids
from dicomnode.storage.catalogue import Instance, is_rejected, list_instances, list_series
from dicomnode.storage.detections import Detection, list_detections
from dicomnode.storage.lesion_analyses import LESION_ANALYSES, LesionAnalysis
from dicomnode.storage.search_indexes import (
    MethodSpec,
    SearchIndexes,
    list_active_methods,
)
from dicomnode.storage.store import Store
from dicomnode.storage.stored_marks import StoredMark, list_stored_marks
from dicomnode.storage.tables import Txn
from dicomnode.storage.user_labels import DIAGNOSES, CaseLocator
from retrieval.geometry import Box
from retrieval.metrics import Descriptor

type StoredDescriptors = dict[tuple[CaseKey, Box], dict[str, Descriptor]]
"""By a lesion's key and the box of its outline, and then by index name."""


@dataclass(frozen=True)
class SeriesInput:
    uid: str
    input_digest: str
    image_uids: tuple[str, ...]
    assembly: SeriesAssembly | None  # where the same files have been assembled before


@dataclass(frozen=True)
class StudyInput:
    study_uid: str
    reader: InstanceReader
    series: tuple[SeriesInput, ...]
    known_uids: frozenset[str]  # of every object, in a stack or not
    annotations: tuple[Annotation, ...]
    method_specs: tuple[MethodSpec, ...]
    petct_digest: str  # of the PET-CT that is indexed now
    organs: tuple[OrganMask, ...]
    stored_marks: tuple[StoredMark, ...]
    detections: tuple[Detection, ...]
    labelled: tuple[CaseLocator, ...]  # the locations that have a diagnosis
    analyses: dict[str, LesionAnalysis]
    descriptors: StoredDescriptors
    has_pet: bool
    are_detections_described: bool = False  # in `descriptors`, by the detection job

    @property
    def needs_pixels(self) -> bool:
        """Whether describing the study is likely to read more than its headers."""
        has_marks = self.annotations or self.stored_marks or self.labelled
        return bool(
            has_marks or self.has_pet or (self.detections and not self.are_detections_described)
        )


def collect_study_input(
    store: Store, indexes: SearchIndexes, txn: Txn, study_uid: str
) -> StudyInput:
    instances, series_inputs, referable_uids = [], [], []
    for series in list_series(txn, study_uid):
        members = list_instances(txn, series.uid)
        instances += members
        referable_uids += [series.uid, series.attributes.get("FrameOfReferenceUID", "")]
        if images := [member for member in members if member.sop_class_uid in IMAGE_CLASSES]:
            series_inputs.append(_collect_series_input(txn, series.uid, images))
    known_uids = frozenset(instance.uid for instance in instances)
    specs = list_active_methods(store, txn)
    return StudyInput(
        study_uid,
        InstanceReader.from_instances(store, txn, instances),
        tuple(series_inputs),
        known_uids,
        list_study_annotations(txn, study_uid, {*referable_uids, *known_uids}),
        specs,
        get_study_case_ids(txn, study_uid).petct_digest,
        list_study_organs(txn, study_uid),
        list_stored_marks(txn, study_uid),
        list_detections(txn, study_uid),
        tuple(diagnosis.locator for diagnosis in DIAGNOSES.get(txn, study_uid) or ()),
        LESION_ANALYSES.get(txn, study_uid) or {},
        _collect_descriptors(indexes, indexes.open_for(*specs), txn, study_uid),
        has_pet=any(MODALITY_BY_SOP_CLASS.get(i.sop_class_uid) == "PT" for i in instances),
    )


def _collect_descriptors(
    indexes: SearchIndexes, names: Collection[str], txn: Txn, study_uid: str
) -> StoredDescriptors:
    ids, descriptors = get_study_case_ids(txn, study_uid), {}
    for entry in (get_indexed_case(txn, case_id) for case_id in ids.lesions + ids.detections):
        assert entry.case.kind == "lesion"
        stored = ((name, indexes.find_case_descriptor(txn, name, entry)) for name in names)
        descriptors[entry.key, entry.case.outline_box] = {n: d for n, d in stored if d is not None}
    return descriptors


def _collect_series_input(txn: Txn, series_uid: str, images: list[Instance]) -> SeriesInput:
    images = [image for image in images if not is_rejected(txn, image.uid)]
    input_digest = hashlib.sha256(" ".join(image.digest for image in images).encode()).hexdigest()
    assembled = ASSEMBLED_SERIES.get(txn, series_uid)
    assembly = assembled.assembly if assembled and assembled.input_digest == input_digest else None
    return SeriesInput(series_uid, input_digest, tuple(image.uid for image in images), assembly)
