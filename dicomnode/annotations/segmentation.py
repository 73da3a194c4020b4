"""Marks in a DICOM Segmentation: each connected component of each segment that is a lesion."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from scipy import ndimage

from dicomnode.annotations import references
from dicomnode.annotations.collector import MarkCollector, require_items
from dicomnode.annotations.components import FrameCrop, create_mask, find_components
from dicomnode.annotations.limits import check_limit
from dicomnode.annotations.model import MarkTarget, OrganMask
from dicomnode.annotations.organs import create_organ_mask
from dicomnode.annotations.references import OTHER_MODALITY, EvidenceIndex, ReferencedInstance
from dicomnode.annotations.semantics import ANATOMY, MarkDescription, get_source, read_code
from dicomnode.dicom.decoder import decode_greyscale_frame
from dicomnode.dicom.functional_groups import get_frame_group, require_frame_count
from dicomnode.dicom.one_bit import decode_one_bit_frames
from dicomnode.dicom.values import get_floats, get_integer, get_items, get_string
from dicomnode.util.errors import wrap_input_errors
from retrieval.errors import InputError

type _Segments = dict[int, tuple[MarkDescription, str]]
"""The description and Tracking UID of each segment, by its number."""

_MIN_ATLAS_ORGANS = 3
_OTHER_STUDIES = "StudiesContainingOtherReferencedInstancesSequence"


@dataclass(frozen=True)
class _SegmentFrame:
    dataset: Dataset
    index: int

    def get_group(self, keyword: str) -> Dataset:
        return get_frame_group(self.dataset, self.index, keyword)

    @property
    def segment(self) -> int | None:
        group = self.get_group("SegmentIdentificationSequence")
        return get_integer(group, "ReferencedSegmentNumber")

    @property
    def sources(self) -> list[ReferencedInstance]:
        derivation = self.get_group("DerivationImageSequence")
        return references.read_references(derivation, "SourceImageSequence")

    def list_aligned_sources(self) -> list[ReferencedInstance]:
        """Return the source images that the frame covers pixel for pixel."""
        items = get_items(self.get_group("DerivationImageSequence"), "SourceImageSequence")
        listed = get_items(self.dataset, "SourceImageSequence")
        if not items and len(listed) == require_frame_count(self.dataset):
            items = [listed[self.index]]
        aligned = (i for i in items if get_string(i, "SpatialLocationsPreserved") in ("YES", ""))
        return [source for source in map(references.read_reference, aligned) if source.uid]

    def compute_affine(self) -> NDArray[np.float64] | None:
        """Return the 3×3 matrix that takes a pixel's (column, row, 1) to patient mm, if stated."""
        position = get_floats(self.get_group("PlanePositionSequence"), "ImagePositionPatient", 3)
        orientation = self.get_group("PlaneOrientationSequence")
        cosines = get_floats(orientation, "ImageOrientationPatient", 6)
        spacing = get_floats(self.get_group("PixelMeasuresSequence"), "PixelSpacing", 2)
        if not (position and cosines and spacing):
            return None
        across, down = np.reshape(cosines, (2, 3))
        affine = np.column_stack([across * spacing[1], down * spacing[0], position])
        if np.abs(affine).max() > 1e5 or not np.cross(affine[:, 0], affine[:, 1]).any():
            raise InputError("its frames have an impossible position or pixel spacing")
        return affine


def read_segmentation(dataset: Dataset, collector: MarkCollector) -> None:
    listed = references.read_series_references(dataset)
    listed += references.read_study_references(dataset, _OTHER_STUDIES)
    evidence = EvidenceIndex(get_string(dataset, "StudyInstanceUID"), listed)
    frame_uid = get_string(dataset, "FrameOfReferenceUID")
    is_label_map = get_string(dataset, "SegmentationType") == "LABELMAP"
    described = _describe_segments(dataset, is_label_map, collector)
    segments = _select_lesion_segments(described, collector)
    if evidence.build_target([]) is None:
        for number in segments:
            collector.skip_part(number, OTHER_MODALITY)
        return
    with suppress(InputError):  # past a limit, the scan itself gives the sites
        collector.organs += _read_organs(dataset, described, is_label_map)
    if not segments:
        return
    shape = get_integer(dataset, "Rows") or 0, get_integer(dataset, "Columns") or 0
    crops, has_geometry = _crop_frames(dataset, set(segments), is_label_map, collector)
    for number, (description, tracking_uid) in segments.items():
        threshold = _choose_threshold(dataset, crops[number])
        marked = [crop for crop in crops[number] if crop.pixels.max() >= threshold]
        if not marked:
            collector.skip_part(number, "empty")
            continue
        template = description.build_mark(MarkTarget(), (), [tracking_uid], number)
        if has_geometry:
            ends = np.array([(0, 0, 1), (shape[1] - 1, shape[0] - 1, 1)])  # first and last pixel
            corners = tuple(map(tuple, (ends @ marked[0].affine.T).round(4).tolist()))
            mark = replace(template, frame_corners=corners)
            components = find_components(crops[number], threshold, number, collector)
            collector.count_work("figures", sum(len(component.regions) for component in components))
            parts = [(component.sources, component.build_mark(mark)) for component in components]
        else:
            collector.count_work("figures", len(marked))
            masks = tuple(create_mask(crop, threshold, shape) for crop in marked)
            parts = [([crop.sources[0] for crop in marked], replace(template, masks=masks))]
        for sources, mark in parts:
            if target := evidence.build_target(sources, frame_uid):
                collector.add_mark(replace(mark, target=target))
            else:
                collector.skip_part(number, OTHER_MODALITY)


def _read_organs(dataset: Dataset, described: _Segments, is_label_map: bool) -> list[OrganMask]:
    organs = {number: description.get_organ() for number, (description, _) in described.items()}
    numbers = {number for number, (site, _) in organs.items() if site}
    if not numbers or not (frame_uid := get_string(dataset, "FrameOfReferenceUID")):
        return []
    crops, has_geometry = _crop_frames(dataset, numbers, is_label_map, MarkCollector("", ""))
    masks = []
    for number, frames in sorted(crops.items()) if has_geometry else ():
        threshold = _choose_threshold(dataset, frames)
        with suppress(InputError):
            binary = [replace(crop, pixels=crop.pixels >= threshold) for crop in frames]
            masks.append(create_organ_mask(frame_uid, *organs[number], binary))
    return masks


def _describe_segments(dataset: Dataset, is_label_map: bool, collector: MarkCollector) -> _Segments:
    items = require_items(dataset, "SegmentSequence")
    check_limit("marks", len(items))
    background = get_integer(dataset, "PixelPaddingValue") or 0
    described = {}
    for position, item in enumerate(items, 1):
        number = get_integer(item, "SegmentNumber")
        number = position if number is None else number
        description = MarkDescription(
            category=read_code(item, "SegmentedPropertyCategoryCodeSequence"),
            finding=read_code(item, "SegmentedPropertyTypeCodeSequence"),
            site=read_code(item, "AnatomicRegionSequence"),
            name=get_string(item, "SegmentLabel"),
            source=get_source(item, "SegmentAlgorithmType"),
        )
        if is_label_map and number == background:
            collector.skip_part(number, "the background")
        else:
            described[number] = description, get_string(item, "TrackingUID")
    return described


def _select_lesion_segments(segments: _Segments, collector: MarkCollector) -> _Segments:
    described = dict(segments)
    organ_count = [item.get_segment_skip_reason() for item, _ in described.values()].count(ANATOMY)
    is_atlas = organ_count >= _MIN_ATLAS_ORGANS
    for number, (description, _) in list(described.items()):
        if reason := description.get_segment_skip_reason(among_organs=is_atlas):
            collector.skip_part(number, reason)
            del described[number]
    return described


def _crop_frames(
    dataset: Dataset, segment_numbers: set[int], is_label_map: bool, collector: MarkCollector
) -> tuple[dict[int, list[FrameCrop]], bool]:
    """Decode the frames that may hold one of `segment_numbers`, and crop each to its segment.

    Also return whether all those frames state their geometry. If not, each crop has an identity
    affine, and only the sources that it covers pixel for pixel.
    """
    check_limit("frames", get_integer(dataset, "NumberOfFrames") or 0)
    frames = [_SegmentFrame(dataset, index) for index in range(require_frame_count(dataset))]
    indices = [frame.index for frame in frames if is_label_map or frame.segment in segment_numbers]
    candidates = []
    for index, pixels in zip(indices, _decode_frames(dataset, indices), strict=False):
        if not pixels.any():
            continue
        frame = frames[index]
        if is_label_map:  # labels count from 1 in `find_objects`, and 0 may be a segment
            windows = dict(enumerate(ndimage.find_objects(pixels.astype(np.int32) + 1)))
        else:
            windows = {frame.segment or 0: ndimage.find_objects((pixels > 0).view(np.uint8))[0]}
        for number, window in windows.items():
            if window and number in segment_numbers:
                collector.count_work("pixels around its lesions", pixels[window].size)
                cropped = pixels[window] == number if is_label_map else pixels[window].copy()
                start = (window[0].start, window[1].start)
                candidates.append((number, cropped, start, frame, frame.compute_affine()))
    has_geometry = all(affine is not None for *_, affine in candidates)
    crops: dict[int, list[FrameCrop]] = defaultdict(list)
    for number, cropped, start, frame, affine in candidates:
        if has_geometry and affine is not None:
            crops[number].append(FrameCrop(cropped, start, affine, frame.sources))
        else:
            crops[number].append(FrameCrop(cropped, start, np.eye(3), frame.list_aligned_sources()))
    return crops, has_geometry


def _decode_frames(dataset: Dataset, indices: Sequence[int]) -> Iterator[NDArray[Any]]:
    rows, columns = (get_integer(dataset, key) or 0 for key in ("Rows", "Columns"))
    check_limit("pixels in a frame", rows * columns)
    check_limit("pixels to decode", rows * columns * len(indices))
    with wrap_input_errors("its pixel data is cut short or cannot be decoded"):
        if dataset.BitsAllocated == 1:
            yield from decode_one_bit_frames(dataset, indices)
        elif dataset.BitsAllocated > 16 or dataset.PixelRepresentation:
            raise InputError("its pixels are signed or have over 16 bits")
        else:
            yield from (decode_greyscale_frame(dataset, i, (rows, columns)) for i in indices)


def _choose_threshold(dataset: Dataset, crops: Sequence[FrameCrop]) -> float:
    """Return the minimum value inside a segment. Some writers store a 0 or 1 mask as fractions."""
    is_mask = all(crop.pixels.max() <= 1 for crop in crops)
    if is_mask or get_string(dataset, "SegmentationType") != "FRACTIONAL":
        return 1
    return max(1, (get_integer(dataset, "MaximumFractionalValue") or 255) / 2)
