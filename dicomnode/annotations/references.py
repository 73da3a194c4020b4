"""The images that an annotation references, and from them the target of each of its marks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import ceil

from pydicom import Dataset

from dicomnode.annotations.collector import MarkCollector
from dicomnode.annotations.model import MarkShape, MarkTarget
from dicomnode.dicom.sop_classes import ANNOTATION_CLASSES, IMAGE_CLASSES, MODALITY_BY_SOP_CLASS
from dicomnode.dicom.values import get_floats, get_items, get_string
from dicomnode.util.grouping import group_by

OTHER_MODALITY = "drawn on images other than CT or PET"

_SAMPLES_PER_SERIES = 5  # images of a series that are enough to identify its phase
_MAX_SAMPLES = 200


@dataclass(frozen=True, slots=True)
class ReferencedInstance:
    uid: str
    sop_class_uid: str = ""
    series_uid: str = ""
    study_uid: str = ""
    frames: tuple[int, ...] = ()

    @property
    def may_be_ct_or_pet(self) -> bool:
        return self.sop_class_uid in IMAGE_CLASSES or not self.sop_class_uid


def read_references(
    dataset: Dataset, keyword: str, series_uid: str = "", study_uid: str = ""
) -> list[ReferencedInstance]:
    """Return the instances that one sequence refers to."""
    items = get_items(dataset, keyword)
    references = (read_reference(item, series_uid, study_uid) for item in items)
    return [reference for reference in references if reference.uid]


def read_reference(item: Dataset, series_uid: str = "", study_uid: str = "") -> ReferencedInstance:
    uid = get_string(item, "ReferencedSOPInstanceUID")
    sop_class_uid = get_string(item, "ReferencedSOPClassUID")
    frames = tuple(map(int, get_floats(item, "ReferencedFrameNumber")))
    return ReferencedInstance(uid, sop_class_uid, series_uid, study_uid, frames)


def read_series_references(study: Dataset) -> list[ReferencedInstance]:
    """Return the instances under the Referenced Series Sequence of an item that names a study."""
    study_uid = get_string(study, "StudyInstanceUID")
    references = []
    for series in get_items(study, "ReferencedSeriesSequence"):
        series_uid = get_string(series, "SeriesInstanceUID")
        for keyword in ("ReferencedSOP", "ReferencedInstance", "ReferencedImage"):
            references += read_references(series, keyword + "Sequence", series_uid, study_uid)
    return references


def read_study_references(dataset: Dataset, keyword: str) -> list[ReferencedInstance]:
    """Return the instances under a sequence of studies."""
    studies = get_items(dataset, keyword)
    return [reference for study in studies for reference in read_series_references(study)]


def attach_to_frames(
    shape: MarkShape, image: ReferencedInstance, collector: MarkCollector
) -> list[MarkShape]:
    """Return `shape`, in pixels, once for each frame that `image` references."""
    frames: Sequence[int | None] = image.frames or [None]
    collector.count_work("figures", len(frames))
    return [replace(shape, image_uid=image.uid, frame=frame) for frame in frames]


def list_frames(images: Iterable[ReferencedInstance]) -> tuple[tuple[str, int], ...]:
    """Return each distinct pair of image UID and ReferencedFrameNumber."""
    return tuple(sorted({(image.uid, frame) for image in images for frame in image.frames}))


class EvidenceIndex:
    """The instances that an object lists with their series and studies."""

    def __init__(self, study_uid: str, listed: Iterable[ReferencedInstance]) -> None:
        self._study_uid = study_uid
        self._listed: dict[str, ReferencedInstance] = {}
        for same_image in group_by(listed, lambda reference: reference.uid):  # one per frame
            frames = tuple(frame for _, frame in list_frames(same_image))
            self._listed[same_image[-1].uid] = replace(same_image[-1], frames=frames)
        images = (r for r in self._listed.values() if r.sop_class_uid not in ANNOTATION_CLASSES)
        self._samples = {  # a few evenly spread images of each series
            series[0].series_uid: series[:: ceil(len(series) / _SAMPLES_PER_SERIES)]
            for series in group_by(images, lambda image: image.series_uid)
        }
        self._all_samples = list(chain.from_iterable(self._samples.values()))[:_MAX_SAMPLES]

    def resolve_reference(self, reference: ReferencedInstance) -> ReferencedInstance:
        """Return `reference` with the SOP Class, series and study from the evidence."""
        listed = self._listed.get(reference.uid, reference)
        sop_class_uid = reference.sop_class_uid or listed.sop_class_uid
        return replace(listed, sop_class_uid=sop_class_uid, frames=reference.frames)

    def build_target(
        self, references: Sequence[ReferencedInstance], frame_uid: str = "", series_uid: str = ""
    ) -> MarkTarget | None:
        """Return the target of a mark on `references`, else on `series_uid`, else on any image.

        Returns None if the images are neither CT nor PET.
        """
        images = [self.resolve_reference(reference) for reference in references] or (
            self._samples.get(series_uid, []) if series_uid else self._all_samples
        )
        supported = [image for image in images if image.may_be_ct_or_pet]
        if images and not supported:
            return None
        studies = {image.study_uid for image in supported} - {""}
        study_uid = min(studies) if studies and self._study_uid not in studies else self._study_uid
        series = {image.series_uid for image in supported} - {""}
        modalities = {MODALITY_BY_SOP_CLASS.get(image.sop_class_uid, "") for image in supported}
        listed = filter(None, map(self._listed.get, {image.uid for image in supported}))
        return MarkTarget(
            study_uid,
            series.pop() if len(series) == 1 else series_uid,
            frame_uid,
            tuple(dict.fromkeys(image.uid for image in supported)),
            modality=modalities.pop() if len(modalities) == 1 else "",
            image_frames=list_frames(supported) or list_frames(listed),
            is_sample=not references,
        )

    def build_segment_target(self, segmentation: ReferencedInstance) -> MarkTarget:
        """Return the target of a mark that points to a SEG or RTSTRUCT."""
        listed = self.resolve_reference(segmentation)
        study_uid = listed.study_uid or self._study_uid
        return MarkTarget(study_uid, listed.series_uid, segmentation_uid=segmentation.uid)
