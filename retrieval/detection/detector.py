"""The detector: proposal, verification, masses, and one detection per lesion."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import isnan

import numpy as np
from scipy.special import expit

from retrieval.detection.lungs import compute_lung_distances
from retrieval.detection.scanning import Candidate, iterate_views, scan_region
from retrieval.detection.stages import MASS, PROPOSAL, VERIFICATION
from retrieval.errors import InputError
from retrieval.geometry import Box, Volume

_LUNG_MARGIN_MM = 6.0
_EDGE_MM = 3.0
_MASS_SEARCH_MARGIN_MM = 24.0
_MIN_CANDIDATE_LOGIT = -2.0

_MAX_VERIFIED_COUNT = 100
_MAX_VERIFIED_MASS_COUNT = 12
_MIN_AVERAGED_LOGIT = -1.2  # a candidate that falls below this gets no further views
_PROPOSAL_WEIGHT = 0.4
_WIDE_PROPOSAL_MM = 9.0
_WIDE_PROPOSAL_WEIGHT = 0.2
_REFIT_FACTOR = 1.15  # the networks underestimate the width of large nodules

# These logits become `DEFAULT_MIN_SCORE`.
_NODULE_THRESHOLD_LOGIT = 1.4
_MASS_THRESHOLD_LOGIT = 1.0

_MIN_MASS_WIDTH_MM = 28.0
_MAX_NODULE_WIDTH_MM = 32.0
_FRAGMENT_MARGIN_LOGIT = 1.5
_SAME_LESION_IOU = 0.35


@dataclass(frozen=True)
class Detection:
    """A possible nodule or mass. `score`, from 0 to 1, is a rank and not a calibrated risk."""

    box: Box
    score: float


def detect_nodules(volume: Volume, min_score: float = 0) -> list[Detection]:
    """Return the lung nodules and masses with at least `min_score`, best first.

    `volume` is a CT in HU, or a crop of one, in any orientation. Without lung it has none.
    """
    if isnan(min_score):
        raise InputError("min_score must be a number from 0 to 1, not NaN")
    lung_distances = compute_lung_distances(volume)
    if lung_distances is None:
        return []
    proposals = _propose_nodules(volume, lung_distances)[:_MAX_VERIFIED_COUNT]
    nodules = [_verify_nodule(volume, proposal) for proposal in proposals]
    proposals = _propose_masses(volume, lung_distances)[:_MAX_VERIFIED_MASS_COUNT]
    masses = [
        _combine_views(
            proposal, iterate_views(volume, proposal, MASS), _PROPOSAL_WEIGHT, _MASS_THRESHOLD_LOGIT
        )
        for proposal in proposals
    ]
    # In a crop, a mass wider than the scan is made of mirror images.
    max_width_mm = min(volume.bounds.widths[:2])
    masses = _suppress_duplicates(
        mass for mass in masses if _MIN_MASS_WIDTH_MM <= mass.width_mm <= max_width_mm
    )
    candidates = _merge_masses(nodules, masses)
    detections = [
        Detection(_clip_box(candidate.box, volume.bounds), float(expit(candidate.logit)))
        for candidate in _suppress_duplicates(candidates)
    ]
    return [detection for detection in detections if detection.score >= min_score]


def _propose_nodules(ct: Volume, lung_distances: Volume) -> list[Candidate]:
    region = Volume(lung_distances.voxels <= _LUNG_MARGIN_MM, lung_distances.affine)
    candidates = scan_region(ct, region, PROPOSAL, _MIN_CANDIDATE_LOGIT)
    candidates = [candidate for candidate in candidates if not _is_on_edge(candidate, ct.bounds)]
    return _suppress_duplicates(_keep_near_lung(candidates, lung_distances))


def _is_on_edge(candidate: Candidate, bounds: Box) -> bool:
    """Return whether two faces of the scan mirror `candidate`: there a cut vessel looks round."""
    distances_mm = np.abs(candidate.centre_mm - np.array([bounds.low, bounds.high])).min(axis=0)
    return bool(np.count_nonzero(distances_mm < _EDGE_MM) >= 2)


def _verify_nodule(ct: Volume, proposal: Candidate) -> Candidate:
    """Rescore `proposal`. A wide one may be part of a lesion, so its patch is first refitted."""
    views = iterate_views(ct, proposal, VERIFICATION)
    if proposal.width_mm < _WIDE_PROPOSAL_MM:
        return _combine_views(proposal, views, _PROPOSAL_WEIGHT, _NODULE_THRESHOLD_LOGIT)
    _, centre_mm, half_widths_mm = (np.mean(values, axis=0) for values in zip(*views, strict=True))
    refitted = Candidate(proposal.logit, centre_mm, _REFIT_FACTOR * half_widths_mm)
    views = iterate_views(ct, refitted, VERIFICATION)
    return _combine_views(proposal, views, _WIDE_PROPOSAL_WEIGHT, _NODULE_THRESHOLD_LOGIT)


def _combine_views(
    proposal: Candidate, views: Iterable[Candidate], proposal_weight: float, threshold_logit: float
) -> Candidate:
    """Return a weighted mean of `proposal` and `views`, with `threshold_logit` moved to 0."""
    used_views = []
    for view in views:
        used_views.append(view)
        logit, centre_mm, half_widths_mm = (
            proposal_weight * proposed + (1 - proposal_weight) * np.mean(verified, axis=0)
            for proposed, *verified in zip(proposal, *used_views, strict=True)
        )
        if logit - threshold_logit < _MIN_AVERAGED_LOGIT:
            break
    return Candidate(float(logit) - threshold_logit, centre_mm, half_widths_mm)


def _propose_masses(ct: Volume, lung_distances: Volume) -> list[Candidate]:
    region = Volume(lung_distances.voxels <= _MASS_SEARCH_MARGIN_MM, lung_distances.affine)
    candidates = scan_region(ct, region, MASS, _MIN_CANDIDATE_LOGIT)
    return _suppress_duplicates(_keep_near_lung(candidates, lung_distances))


def _keep_near_lung(candidates: Iterable[Candidate], lung_distances: Volume) -> list[Candidate]:
    """Keep those centred within the scan, whose surface is within `_LUNG_MARGIN_MM` of lung."""
    return [
        candidate
        for candidate in candidates
        for voxel in lung_distances.find_nearest_voxels([candidate.centre_mm])
        if lung_distances.voxels[*voxel] <= candidate.half_widths_mm.mean() + _LUNG_MARGIN_MM
    ]


def _merge_masses(nodules: Sequence[Candidate], masses: Sequence[Candidate]) -> list[Candidate]:
    """Give a lesion that both networks find the higher logit, and the box that suits its size.

    A mass above the threshold absorbs the candidates inside it, unless they are far likelier.
    """
    candidates = list(nodules)
    for mass in masses:
        parts = [part for part in candidates if _is_centred_in(part, mass)]
        twins = [part for part in parts if part.box.iou(mass.box) >= _SAME_LESION_IOU]
        fragments = [part for part in parts if 0 < mass.logit > part.logit - _FRAGMENT_MARGIN_LOGIT]
        absorbed = [*twins, *fragments]
        merged = twins[0] if twins and mass.width_mm <= _MAX_NODULE_WIDTH_MM else mass
        candidates = [other for other in candidates if all(other is not part for part in absorbed)]
        candidates.append(merged._replace(logit=max(part.logit for part in [mass, *absorbed])))
    return candidates


def _suppress_duplicates(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return `candidates` best first, without those centred inside a better one."""
    kept: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda candidate: -candidate.logit):
        if not kept or not _is_centred_in(candidate, *kept):
            kept.append(candidate)
    return kept


def _is_centred_in(candidate: Candidate, *others: Candidate) -> bool:
    """Return whether `candidate` is centred within 2 mm of the ellipsoid of any of `others`."""
    _, centres_mm, half_widths_mm = map(np.array, zip(*others, strict=True))
    offsets = (candidate.centre_mm - centres_mm) / (half_widths_mm + 2)
    return bool((np.linalg.norm(offsets, axis=1) <= 1).any())


def _clip_box(box: Box, bounds: Box) -> Box:
    return Box(*np.clip([box.low, box.high], bounds.low, bounds.high))
