"""Content items and instance references for structured reports and Key Object Selections."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pydicom import Dataset

from dicomnode.dicom.building import build_dataset
from dicomnode.imaging.model import ImageReference


class CodedEntry(NamedTuple):
    value: str
    scheme: str
    meaning: str


def build_code_sequence(code: CodedEntry) -> list[Dataset]:
    """Return a code sequence of one item."""
    return [
        build_dataset(
            CodeValue=code.value, CodingSchemeDesignator=code.scheme, CodeMeaning=code.meaning
        )
    ]


def build_content_item(
    relationship: str, value_type: str, name: CodedEntry | None, **attributes: Any
) -> Dataset:
    """Return an SR content item, with `name` as its concept name if there is one."""
    result = build_dataset(RelationshipType=relationship, ValueType=value_type, **attributes)
    if name:
        result.ConceptNameCodeSequence = build_code_sequence(name)
    return result


def build_root_container(title: CodedEntry, template: str, content: list[Dataset]) -> Dataset:
    """Return the root container of a document that follows `template`, a TID of PS3.16."""
    return build_dataset(
        ValueType="CONTAINER",
        ConceptNameCodeSequence=build_code_sequence(title),
        ContinuityOfContent="SEPARATE",
        ContentTemplateSequence=[
            build_dataset(MappingResource="DCMR", TemplateIdentifier=template)
        ],
        ContentSequence=content,
    )


def build_sop_reference(sop_class_uid: str, sop_instance_uid: str) -> Dataset:
    return build_dataset(
        ReferencedSOPClassUID=sop_class_uid, ReferencedSOPInstanceUID=sop_instance_uid
    )


def build_image_item(relationship: str, image: ImageReference) -> Dataset:
    """Return a content item that references `image`, and its frame if it has one."""
    target = build_sop_reference(image.sop_class_uid, image.sop_instance_uid)
    if image.frame is not None:
        target.ReferencedFrameNumber = image.frame
    return build_content_item(relationship, "IMAGE", None, ReferencedSOPSequence=[target])


def build_evidence_sequence(study_uid: str, images: Iterable[ImageReference]) -> list[Dataset]:
    """Return an evidence sequence that lists each instance of `images` once, by series."""
    series: dict[str, dict[str, str]] = {}
    for image in images:
        series.setdefault(image.series_uid, {})[image.sop_instance_uid] = image.sop_class_uid
    series_items = [
        build_dataset(
            SeriesInstanceUID=series_uid,
            ReferencedSOPSequence=[
                build_sop_reference(class_uid, uid) for uid, class_uid in instances.items()
            ],
        )
        for series_uid, instances in series.items()
    ]
    return [build_dataset(StudyInstanceUID=study_uid, ReferencedSeriesSequence=series_items)]
