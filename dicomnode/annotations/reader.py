"""Reads the marks, predecessors and rejections of any annotation, without its images."""

from pydicom import Dataset

from dicomnode.annotations.collector import MarkCollector
from dicomnode.annotations.limits import check_item_count
from dicomnode.annotations.model import Annotation
from dicomnode.annotations.presentation_state import read_presentation_state
from dicomnode.annotations.references import read_references, read_study_references
from dicomnode.annotations.semantics import read_code
from dicomnode.annotations.structure_set import read_structure_set
from dicomnode.annotations.structured_report import read_structured_report
from dicomnode.dicom.provenance import is_answer_object
from dicomnode.dicom.sop_classes import ANNOTATION_KIND_BY_SOP_CLASS
from dicomnode.dicom.values import get_items, get_string
from dicomnode.imaging.model import Diagnostic
from retrieval.errors import InputError

# The titles of IHE Imaging Object Change Management.
_REJECTION_REASONS = {
    "113001": "rejected for quality reasons",
    "113037": "rejected for patient safety reasons",
    "113038": "made under the wrong worklist entry",
    "113039": "past their retention period",
}
_REPLACED_REPORT, _ADDENDED_REPORT = "121360", "121361"  # CID 7009


def read_annotation(dataset: Dataset) -> Annotation:
    """Return the marks of `dataset`, and notes on its other parts. Never raises on content."""
    uid = get_string(dataset, "SOPInstanceUID")
    study_uid = get_string(dataset, "StudyInstanceUID")
    kind = ANNOTATION_KIND_BY_SOP_CLASS.get(get_string(dataset, "SOPClassUID"), "")
    no_mark_notes = (Diagnostic.for_skipped(uid, _NO_MARK_REASONS[kind]),)
    if kind != "selection" and is_answer_object(dataset):
        note = Diagnostic.for_skipped(uid, "automatic measurements from an answer are no mark")
        return Annotation(uid, study_uid, notes=(note,))
    if kind == "selection":
        title = read_code(dataset, "ConceptNameCodeSequence")
        if title.scheme == "DCM" and title.value in _REJECTION_REASONS:
            return _read_rejection_note(dataset, uid, study_uid, title.value)
    if kind not in _READERS:
        return Annotation(uid, study_uid, notes=no_mark_notes)
    read, name, part_name = _READERS[kind]
    collector = MarkCollector(uid, part_name)
    try:
        check_item_count(dataset)
        read(dataset, collector)
    except InputError as error:  # it replaces nothing, so the lesions before it are kept
        problem = Diagnostic(uid, f"could not read the {name}: {error}", problem=True)
        return Annotation(uid, study_uid, notes=(problem,))
    marks, (replaces, revises) = tuple(collector.marks), _read_predecessors(dataset)
    notes = collector.list_notes() or (() if marks else no_mark_notes)
    organs = tuple(collector.organs)
    return Annotation(uid, study_uid, marks, replaces, notes=notes, revises=revises, organs=organs)


def _read_predecessors(dataset: Dataset) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the UIDs for `Annotation.replaces` and `.revises` (PS3.3 C.17.2, C.8.8.5).

    An addended report is in neither, since an addendum withdraws nothing.
    """
    items = list(get_items(dataset, "PredecessorStructureSetSequence"))
    for study in get_items(dataset, "PredecessorDocumentsSequence"):
        for series in get_items(study, "ReferencedSeriesSequence"):
            items += get_items(series, "ReferencedSOPSequence")
    purposes: dict[str, set[str]] = {}
    for item in items:
        purpose = read_code(item, "PurposeOfReferenceCodeSequence")
        uid = get_string(item, "ReferencedSOPInstanceUID")
        purposes.setdefault(uid, set()).add(purpose.value if purpose.scheme == "DCM" else "")
    candidates = sorted(purposes.keys() - {"", get_string(dataset, "SOPInstanceUID")})
    uids = [uid for uid in candidates if _ADDENDED_REPORT not in purposes[uid]]
    replaces = tuple(uid for uid in uids if _REPLACED_REPORT in purposes[uid])
    return replaces, tuple(uid for uid in uids if _REPLACED_REPORT not in purposes[uid])


def _read_segmentation(dataset: Dataset, collector: MarkCollector) -> None:
    from dicomnode.annotations.segmentation import read_segmentation  # imports SciPy

    read_segmentation(dataset, collector)


# The reader, and the names of the object and of its parts.
_READERS = {
    "report": (read_structured_report, "report", "group"),
    "segmentation": (_read_segmentation, "segmentation", "segment"),
    "structures": (read_structure_set, "structure set", "ROI"),
    "presentation": (read_presentation_state, "presentation state", "annotation"),
}
_NO_MARK_REASONS = {
    "report": "a report without regions, such as a text report",
    "segmentation": "it has no segments",
    "structures": "it has no ROIs",
    "presentation": "it has no graphics",
    "selection": "a key object selection picks images and marks no lesion",
    "dose": "a dose report",
    "": "this kind of object holds no marks",
}


def _read_rejection_note(dataset: Dataset, uid: str, study_uid: str, title: str) -> Annotation:
    selected = [
        reference
        for item in get_items(dataset, "ContentSequence")
        for reference in read_references(item, "ReferencedSOPSequence")
    ] or read_study_references(dataset, "CurrentRequestedProcedureEvidenceSequence")
    rejects = tuple(sorted({reference.uid for reference in selected} - {uid}))
    text = f"a rejection note: {len(rejects)} objects were {_REJECTION_REASONS[title]}"
    notes = (Diagnostic(uid, text),)
    return Annotation(uid, study_uid, rejects=rejects, notes=notes, is_expiry=title == "113039")
