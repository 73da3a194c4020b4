"""Finds a study's lung nodules and FDG-avid foci, and outlines them. Runs in a worker."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

import retrieval
from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.imaging.pairing import PetCtPair
from dicomnode.imaging.volume import load_slice, load_volume
from dicomnode.indexing.detection_series import list_detection_stacks, select_fdg_pair
from dicomnode.indexing.lesion_analysis import LesionAnalyser
from dicomnode.indexing.lesion_merging import are_coincident
from dicomnode.indexing.study_input import StoredDescriptors, StudyInput
from dicomnode.indexing.voxels import has_evicted_slices, thin_stack
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.storage.detections import Detection, DetectionResult
from dicomnode.storage.lesion_analyses import LesionSeed
from dicomnode.storage.user_labels import CaseLocator
from retrieval.detection import DEFAULT_MIN_SCORE
from retrieval.errors import InputError, ReportableError
from retrieval.geometry import Box, Volume
from retrieval.lesion.lung import is_in_lung
from retrieval.petct.foci import measure_foci
from retrieval.petct.lungs import NoChestError
from retrieval.sites.site_map import Location, compute_site_map

MIN_CANDIDATE_SCORE = 0.05  # weaker candidates are not stored, even for a report to cite
MAX_DETECTION_COUNT = 100
MAX_WEAK_CANDIDATE_COUNT = 25

_SAMPLE_STEP_MM, _SAMPLE_CELL_MM = 20.0, 6.0
_LUNG_HU = (-970, -500)  # of a cell's mean: room air is darker
_MIN_LUNG_AREA_MM2 = 1000.0  # of one slice
_MIN_LUNG_FRACTION = 0.85  # of the most lung that any stack of the study holds
_LUNG_MARGIN_MM = 45.0  # beyond the last sampled slice with lung: the apex, and a mass in it
_ABDOMINAL_SITES = ("liver", "spleen", "kidney")
_HALF_SCORE_SUV = 2.5  # the SUVmax of a focus whose score is 0.5


@dataclass(frozen=True)
class _LungExtent:
    stack: Stack
    volume_mm3: float
    sections: list[Box]  # of the sampled slices that show lung


def detect_study_lesions(study: StudyInput) -> tuple[DetectionResult, StoredDescriptors]:
    """Return new detections, and the former ones that have a review, a link or a label.

    It also returns their descriptors, so that the study job need not decode their slices again.
    """
    stacks = [stack for s in study.series if s.assembly for stack in s.assembly.stacks]
    digests = {series.uid: series.input_digest for series in study.series}
    analyser = LesionAnalyser(
        study.reader, study.method_specs, digests, study.analyses, study.descriptors
    )
    detections, series_uid = find_detections(stacks, study.reader, analyser)
    kept = [former for former in study.detections if _is_referenced(study, former)]
    detections = kept + [d for d in detections if not any(_is_same(d, other) for other in kept)]
    detections.sort(key=lambda detection: -detection.score)
    return DetectionResult(tuple(detections), series_uid, analyser.analyses), analyser.descriptors


def find_detections(
    stacks: Sequence[Stack], reader: InstanceReader, analyser: LesionAnalyser
) -> tuple[list[Detection], str]:
    """Return the candidates, and the UID of the series that was searched for nodules or "".

    `analyser` gets the outlines of those above the threshold, while their voxels are in memory.
    """
    stacks = [stack for stack in stacks if not has_evicted_slices(stack, reader)]
    detections, series_uid = [], ""
    if extent := _select_lung_extent(list_detection_stacks(stacks), reader):
        detections += _detect_nodules(extent, reader, analyser)
        series_uid = extent.stack.series_uid
    if pair := select_fdg_pair(stacks):
        with suppress(NoChestError):
            detections += _detect_foci(pair, reader, analyser)
    return detections, series_uid


def _select_lung_extent(stacks: Sequence[Stack], reader: InstanceReader) -> _LungExtent | None:
    """Return the first of `stacks` that holds nearly as much lung as any other."""
    extents, errors = list[_LungExtent](), []
    for stack in stacks:
        try:
            extents += filter(None, [_measure_lung_extent(stack, reader)])
        except ReportableError as error:
            errors.append(error)
    if errors and not extents:
        raise errors[0]
    min_mm3 = _MIN_LUNG_FRACTION * max((extent.volume_mm3 for extent in extents), default=0)
    return next((extent for extent in extents if extent.volume_mm3 >= min_mm3), None)


def _measure_lung_extent(stack: Stack, reader: InstanceReader) -> _LungExtent | None:
    """Estimate the lung from a few slices, so that a head or a leg is never loaded whole."""
    sampled = thin_stack(stack, _SAMPLE_STEP_MM)
    size = max(1, round(_SAMPLE_CELL_MM / max(stack.pixel_spacing)))
    rows, columns = stack.rows // size, stack.columns // size
    total_mm2, sections = 0.0, []
    for index in range(len(sampled.slices)):
        plane = load_slice(sampled, index, reader.read_image)
        pixels = plane.voxels[0, : rows * size, : columns * size]
        cells = pixels.reshape(rows, size, columns, size).mean(axis=(1, 3))
        is_lung = (cells > _LUNG_HU[0]) & (cells < _LUNG_HU[1])
        # Cells on the skin and the table have the same mean, but form no 2 × 2 block.
        is_block = is_lung[1:, 1:] & is_lung[:-1, 1:] & is_lung[1:, :-1] & is_lung[:-1, :-1]
        area_mm2 = float(is_block.sum() * size**2 * np.prod(stack.pixel_spacing))
        if area_mm2 >= _MIN_LUNG_AREA_MM2:
            total_mm2 += area_mm2
            sections.append(plane.bounds)
    if not sections:
        return None
    volume_mm3 = total_mm2 * layout.compute_step_mm(sampled)
    return _LungExtent(stack, volume_mm3, sections)


def _detect_nodules(
    extent: _LungExtent, reader: InstanceReader, analyser: LesionAnalyser
) -> list[Detection]:
    stack, centre = extent.stack, extent.sections[len(extent.sections) // 2].centre
    corners = np.concatenate([section.corners for section in extent.sections])
    # Around one point, since a missing slice matters only to the lesions that it cuts.
    margins_mm = np.abs(corners - centre).max(axis=0) + _LUNG_MARGIN_MM
    volume = load_volume(stack, reader.read_image, Box(centre, centre), margins_mm)
    candidates = retrieval.detect_nodules(volume, MIN_CANDIDATE_SCORE)
    count = sum(candidate.score >= DEFAULT_MIN_SCORE for candidate in candidates)
    detections = [
        Detection(stack.series_uid, stack.phase, c.box, c.score, c.score >= DEFAULT_MIN_SCORE)
        for c in candidates[: min(count + MAX_WEAK_CANDIDATE_COUNT, MAX_DETECTION_COUNT)]
    ]
    return _locate_and_outline(stack, volume, detections, analyser)


def _detect_foci(
    pair: PetCtPair, reader: InstanceReader, analyser: LesionAnalyser
) -> list[Detection]:
    ct, suv = (load_volume(stack, reader.read_image) for stack in (pair.ct, pair.pet))
    detections = [
        Detection(
            pair.ct.series_uid,
            pair.ct.phase,
            focus.box,
            score=focus.suv_max / (focus.suv_max + _HALF_SCORE_SUV),
            is_above_threshold=True,
            site="",
            suv_max=focus.suv_max,
            metabolic_volume_mm3=focus.metabolic_volume_mm3,
        )
        for focus in measure_foci(ct, suv)
    ]
    return _locate_and_outline(pair.ct, ct, detections, analyser)


def _locate_and_outline(
    stack: Stack, volume: Volume, detections: list[Detection], analyser: LesionAnalyser
) -> list[Detection]:
    if not detections:
        return []
    site_map, located = compute_site_map(volume, [d.box for d in detections]), []
    for detection in detections:
        try:
            location = site_map.locate(detection.box)
        except InputError:  # a focus outside the CT
            continue
        is_nodule, site = detection.site == "lung", location.site
        if site != "lung":
            is_aerated = is_in_lung(volume, detection.box)
            if is_nodule and site in _ABDOMINAL_SITES and not is_aerated:  # a dome of the diaphragm
                continue
            if is_nodule or (is_aerated and not site):
                location = Location("lung")
        located.append(replace(detection, **vars(location)))
        if detection.is_above_threshold:
            with suppress(ReportableError):  # the study job reports it
                seed = LesionSeed(detection.points_mm, detection.box)
                analyser.analyse_seed(stack, seed, is_located=True, loaded=volume)
    return located


def _is_referenced(study: StudyInput, detection: Detection) -> bool:
    locator = CaseLocator(study.study_uid, detection.series_uid, detection.box)
    return any(mark.box == detection.box for mark in study.stored_marks) or (
        detection.is_above_threshold and any(map(locator.compute_overlap, study.labelled))
    )


def _is_same(detection: Detection, other: Detection) -> bool:
    is_comparable = (detection.series_uid, bool(detection.suv_max)) == (
        other.series_uid,
        bool(other.suv_max),
    )
    return is_comparable and are_coincident(detection.box, other.box, is_mutual=True)
