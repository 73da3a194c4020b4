"""Imports the cases of `retrieval.load_cases` into a node, as a named reference collection."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydicom import Dataset

from dicomnode.annotations.collector import MarkCollector
from dicomnode.annotations.components import FrameCrop, SegmentComponent, find_components
from dicomnode.annotations.model import Mark, MarkShape, MarkTarget
from dicomnode.annotations.vocabulary import identify_site
from dicomnode.dicom.building import encode_file
from dicomnode.indexing.file_import import FileImport
from dicomnode.labels.diagnoses import normalize_label
from dicomnode.research.collection_images import build_collection_image, orient_axially
from dicomnode.storage.stored_marks import StoredMark, list_stored_marks, set_stored_marks
from dicomnode.storage.tables import Txn
from dicomnode.storage.user_labels import CaseLocator, set_diagnosis
from dicomnode.util.grouping import group_by
from retrieval.cases.loading import Case
from retrieval.errors import InputError
from retrieval.geometry import Volume
from retrieval.progress import ProgressCallback, track_items

_ORIGIN = "collection"
_NAME_PATTERN = re.compile(r"\w[\w .,'()&+-]{0,47}")  # it fits an IssuerOfPatientID


@dataclass(frozen=True)
class Collection:
    """Both values are shown on the card of each hit from the collection."""

    name: str
    labelled_by: str = ""

    def __post_init__(self) -> None:
        options = {"--collection": self.name, "--labelled-by": self.labelled_by or self.name}
        for option, value in options.items():
            if not _NAME_PATTERN.fullmatch(value) or len(value.encode()) > 50:
                limits = "up to 48 letters, digits, spaces and .,'()&+-_"
                raise InputError(f"{option} must be {limits}, not {value!r}")


def import_collection(
    batch: FileImport, collection: Collection, cases: Sequence[Case], progress: ProgressCallback
) -> int:
    """Store each image once, with its lesions and labels; return how many lesions that is.

    An image that was imported before gets these lesions in place of its earlier ones. A case that
    cannot be stored goes to `batch.failures`.
    """
    by_image = group_by(cases, lambda case: (case.image_path, case.patient))
    stored_count = 0
    for image_cases in track_items(by_image, "Storing cases", progress):
        try:
            stored_count += _import_image(batch, collection, image_cases)
        except InputError as error:
            cause = str(error).removesuffix(f" ({image_cases[0].name})")
            batch.failures += dict.fromkeys(f"{cause} ({case.name})" for case in image_cases)
    return stored_count


def _import_image(batch: FileImport, collection: Collection, cases: Sequence[Case]) -> int:
    image = build_collection_image(cases[0].volume, collection.name, cases[0].patient)
    marks, labels = [], []
    for case in cases:
        try:
            label = normalize_label(case.label.replace("_", " "))
            marks.append(_build_stored_mark(case, image, collection))
            labels.append(label)
        except InputError as error:
            batch.failures.append(f"{error} ({case.name})")
    if not (marks and batch.import_content(encode_file(image))):
        return 0
    with batch.node.store.write() as txn:
        _replace_lesions(txn, image, marks, labels)
    return len(marks)


def _replace_lesions(
    txn: Txn, image: Dataset, marks: Sequence[StoredMark], labels: Sequence[str]
) -> None:
    study_uid, series_uid = str(image.StudyInstanceUID), str(image.SeriesInstanceUID)
    earlier = [(mark, "") for mark in list_stored_marks(txn, study_uid) if mark.origin == _ORIGIN]
    for mark, label in [*earlier, *zip(marks, labels, strict=True)]:
        set_diagnosis(txn, CaseLocator(study_uid, series_uid, mark.box), label)
    set_stored_marks(txn, study_uid, _ORIGIN, marks)


def _build_stored_mark(case: Case, image: Dataset, collection: Collection) -> StoredMark:
    uids = image.StudyInstanceUID, image.SeriesInstanceUID, image.FrameOfReferenceUID
    target = MarkTarget(str(uids[0]), str(uids[1]), str(uids[2]), modality="CT")
    corners = MarkShape("solid", tuple(map(tuple, case.box.corners.tolist())))
    mark = Mark(target, site=identify_site(case.site), shapes=(corners,))
    if case.mask is not None:
        mark = _convert_mask(case.mask).build_mark(mark)
    return StoredMark(
        mark,
        "collection",
        collection=collection.name,
        labelled_by=collection.labelled_by,
        box=case.box,
    )


def _convert_mask(mask: Volume) -> SegmentComponent:
    """Return all of `mask` as one component, as if it were read from a SEG."""
    mask = orient_axially(mask)
    steps = mask.affine[:3, 2], mask.affine[:3, 1]
    crops = [
        FrameCrop(plane, (0, 0), np.column_stack([*steps, mask.to_mm((index, 0, 0))]), [])
        for index, plane in enumerate(mask.voxels)
        if plane.any()
    ]
    components = find_components(crops, 1, None, MarkCollector("", "mask"))
    return SegmentComponent([region for part in components for region in part.regions])
